"""The two deployments of a comparison, and what each of them can do."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

import attrs

from ffscan._errors import AccessError, ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command, Link
from ffscan._io.lookup import look_up
from ffscan._io.touching import count_uses
from ffscan._keyspace.primaries import PRIMARIES_AT_ONCE, Primaries
from ffscan._tasks import for_each, open_nursery
from ffscan.state._replies import has_errors, raise_first_error

T = TypeVar("T")

_MOST_BYTES = 1 << 18
"""Values of so many bytes hold a server for a few milliseconds."""
_LEAST_BYTES = 4096
"""A reply of this size fits in the buffer that every connection has anyway."""


@attrs.frozen
class Sides:
    """Made once for each database. Any number of tasks may look through it at once."""

    first: Client
    second: Client
    tolerance_ms: int
    names_only: bool
    touched: tuple[str, ...]
    """The addresses of the servers on which reading a value resets the key's idle time."""
    _refusals: dict[tuple[Client, str, object], ServerError | None] = attrs.field(
        factory=dict, init=False, eq=False, repr=False
    )

    @classmethod
    async def begin(
        cls, first: Client, second: Client, *, tolerance: float, names_only: bool = False
    ) -> Self:
        """`tolerance` is in seconds."""
        touched = [] if names_only else [*await _touched(first), *await _touched(second)]
        return cls(first, second, round(tolerance * 1000), names_only, tuple(touched))

    async def on_both(self, work: Callable[[Client], Awaitable[T]]) -> tuple[T, T]:
        """What `work` returns for each side. It runs on the two at the same time."""
        results: dict[int, T] = {}

        async def on_second() -> None:
            results[1] = await work(self.second)

        async with open_nursery() as nursery:
            nursery.start_soon(on_second)
            results[0] = await work(self.first)
        return results[0], results[1]

    async def refusal(self, client: Client, key: bytes, question: Command) -> ServerError | None:
        """Why the key's node lacks or denies this command, if it does. Each node is asked once."""
        place = client, client.node_for(key), question[0]
        if place not in self._refusals:
            ((reply,),) = await look_up(client.parts.router, [key], [question])
            is_denied = isinstance(reply, AccessError) and reply.grant.startswith("+")
            is_unknown = isinstance(reply, ServerError) and reply.code == "ERR"
            if not is_denied and not is_unknown:
                checked([reply])
            self._refusals[place] = reply if is_denied or is_unknown else None
        return self._refusals[place]

    def bytes_per_trip(self, key: bytes) -> int:
        """How much of values to ask for at once. It is less where a reply could cause evictions."""
        clients = self.first, self.second
        budget = min(each.parts.router.gauge(each.node_for(key)).budget for each in clients)
        return max(_LEAST_BYTES, min(_MOST_BYTES, budget))


async def ask(client: Client, keys: list[bytes], question: Command) -> list[Any]:
    """A reply for each key, as from `checked`."""
    (replies,) = await look_up(client.parts.router, keys, [question])
    return checked(replies)


async def types_of(client: Client, keys: list[bytes]) -> list[str]:
    return [each.decode(errors="replace") for each in await ask(client, keys, ("TYPE",))]


def checked(replies: list[Any]) -> list[Any]:
    """The replies, with None where a key is no longer what it was. Any other error is raised."""
    if not has_errors(replies):
        return replies
    return raise_first_error([None if _shows_change(each) else each for each in replies])


def _shows_change(reply: object) -> bool:
    if not isinstance(reply, ServerError):
        return False
    return reply.code in ("WRONGTYPE", "NOGROUP") or reply.words == "ERR no such key"


async def _touched(client: Client) -> list[str]:
    """The primaries that count our reads as uses. On the way, each tells how much room it has."""
    primaries = Primaries(client)
    await primaries.hear_all()
    touched = []

    def must_count_uses(link: Link) -> bool:
        count_uses(link, False)
        return link.counts_uses

    async def try_out(address: str) -> None:
        with contextlib.suppress(ServerError):  # The comparison itself will meet the fault.
            if await client.parts.nodes.converse(address, must_count_uses):
                touched.append(address)

    await for_each(primaries.addresses, try_out, at_once=PRIMARIES_AT_ONCE)
    return sorted(touched)
