"""Who the primaries of both sides are, and what follows when they are the same or change.

A failover on either side can undo a write that a comparison has seen. To the core that is the
fault that a job which writes must fear, so its rule for such a job tells what to compare again.
"""

import contextlib
import socket

import attrs
import trio

from ffscan._errors import ConfigError
from ffscan._io.client import Client
from ffscan._io.endpoint import split_address
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.walk import checksum_of
from ffscan.state import ALL_SLOTS, Node, ScanState, Topology, take_up
from ffscan.state._topology import SOCKET_MARK
from ffscan.state._work import placed


def begin_reign(
    client: Client, survey: Topology, selection: Selection, saved: ScanState | None
) -> ScanState:
    """A state in which every slot has credit, until a review takes some back.

    Raises `TokenError` if `saved` is of another deployment or list of keys.
    """
    listed = selection.keys.digest if selection.keys else ""
    state = take_up(saved or selection.start, survey, writes=True, listed=listed)
    place = checksum_of(client.parts.nodes.endpoint)
    state = placed(state, saved or selection.start, survey, place)
    return state if saved else with_full_credit(state)


def with_full_credit(state: ScanState) -> ScanState:
    return attrs.evolve(state, slots=state.slots.credit(ALL_SLOTS))


async def refuse_same_keys(first: Topology, second: Topology, *, every_db: bool) -> None:
    """Raise `ConfigError` if both surveys are of one process, and of one database in it."""
    if first.db != second.db and not every_db:
        return
    nodes = [*first.nodes, *second.nodes]
    if not any(node.process.startswith(SOCKET_MARK) for node in nodes):
        is_same = {n.process for n in first.nodes} & {n.process for n in second.nodes}
    else:  # A server that denies INFO does not name its process.
        is_same = await _places(first) & await _places(second)
    if is_same:
        what = "cluster" if first.cluster else "server"
        raise ConfigError(
            f"both URLs lead to the same {what} and database, which cannot differ from itself; "
            "check the second URL, or name two databases"
        )


async def _places(survey: Topology) -> set[str]:
    if survey.cluster:
        return set(survey.by_id)
    return {place for node in survey.nodes for place in await _addresses(node)}


async def _addresses(node: Node) -> set[str]:
    found = {node.address}
    if not node.address.startswith("/"):
        host, port = split_address(node.address)
        with contextlib.suppress(OSError):
            answers = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            found.update(str(answer[4][:2]) for answer in answers)
    return found
