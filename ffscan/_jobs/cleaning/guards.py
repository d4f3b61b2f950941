"""What keeps a delete or an expire from starting, or from going on."""

from collections.abc import Iterable

from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Link
from ffscan._io.touching import count_uses
from ffscan._keyspace.vitals import Vitals
from ffscan._text import log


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
    if server and not await client.parts.nodes.converse(server.address, _can_leave_idle_times):
        log.warning(
            "these keys will seem freshly used, so %s will evict others first; avoiding that "
            "takes a server of version 7.2 or later, and the grant +client|no-touch",
            server.address,
        )


def _can_leave_idle_times(link: Link) -> bool:
    count_uses(link, False)
    return not link.counts_uses
