"""What keeps a delete or an expire from starting, or from going on."""

import zlib
from collections.abc import Iterable

import attrs

from ffscan._errors import ServerError, TokenError
from ffscan._io.client import Client, internals
from ffscan._io.connection import Link
from ffscan._io.endpoint import Endpoint
from ffscan._io.touching import count_uses
from ffscan._keyspace.vitals import Vitals
from ffscan._text import log
from ffscan.state import ScanState, Topology, reopen
from ffscan.state._resume import origin_of
from ffscan.state._topology import SOCKET_MARK


async def refuse_replica(client: Client, server: Vitals) -> None:
    is_read_only = server.is_replica and server.number("slave_read_only")
    cure = f"use its primary, {server.text('master_host')}:{server.text('master_port')}"
    if not server.fields:  # HELLO needs no permission.
        (hello,) = await internals(client).nodes.ask(server.address, ("HELLO", 2))
        is_read_only, cure = isinstance(hello, list) and b"replica" in hello, "use its primary"
    if is_read_only:
        message = f"{server.address} is a replica and takes no writes; {cure}"
        raise ServerError(message, code="READONLY", node=server.address)


def refuse_eviction(server: Vitals) -> None:
    """Raise unless giving keys a TTL can be seen not to make this server evict them at once."""
    cure = "set allow_eviction (--allow-eviction) if the keys may go at once"
    if not server.policy:
        raise ServerError(
            f"{server.address} does not tell its maxmemory-policy, under which a TTL may let it "
            f"evict a key; grant +info, or {cure}",
            node=server.address,
        )
    if server.evicts_keys_with_ttls and server.is_full:
        raise ServerError(
            f"{server.address} is full, and under {server.policy} it would evict keys as soon as "
            f"they have a TTL; make room first, or {cure}",
            node=server.address,
        )


async def warn_of_eviction(client: Client, servers: Iterable[Vitals]) -> None:
    """Say how giving keys a TTL changes what these servers will evict, once they are full."""
    limited = [each for each in servers if each.number("maxmemory")]
    if server := next((each for each in limited if each.evicts_keys_with_ttls), None):
        log.warning(
            "these keys become evictable: once %s is full, %s lets it evict any key with a TTL",
            server.address,
            server.policy,
        )
    server = next((each for each in limited if each.policy.endswith(("-lru", "-lfu"))), None)
    if server and not await internals(client).nodes.converse(server.address, _can_leave_idle_times):
        log.warning(
            "these keys will seem freshly used, so %s will evict others first; avoiding that "
            "takes a server of version 7.2 or later, and the grant +client|no-touch",
            server.address,
        )


def _can_leave_idle_times(link: Link) -> bool:
    count_uses(link, False)
    return not link.counts_uses


def place_of(endpoint: Endpoint) -> int:
    """A number, never 0, that stands for the addresses, the service and the database of a URL."""
    service = endpoint.sentinel and endpoint.sentinel.service
    return 1 + zlib.crc32(repr((sorted(endpoint.seeds), service, endpoint.db)).encode())


def refuse_elsewhere(
    state: ScanState, topology: Topology, *, is_same_place: bool, are_same_primaries: bool
) -> None:
    """Raise `TokenError` unless a job that has begun can be seen to have begun on this deployment.

    A standalone server has no name that outlasts a restart, so then its address has to do.
    """
    reopen(state, topology)
    if state.origin:
        is_known = bool(state.origin.ids & origin_of(topology).ids)
    else:
        has_names = not any(node.process.startswith(SOCKET_MARK) for node in topology.nodes)
        is_known = are_same_primaries and (topology.cluster or has_names)
    if not (is_known or is_same_place):
        raise TokenError(
            "the saved job was begun on another server or database, or cannot be shown to have "
            "been begun on this one; connect to where it came from, or start a new job"
        )


def bound_to(state: ScanState, topology: Topology) -> ScanState:
    """A state that has yet to meet a deployment, as one that belongs to this."""
    return attrs.evolve(state, origin=state.origin or origin_of(topology))
