"""Reading the members of many indexes: the small ones together, and each large one by a walk."""

import collections
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._io.lookup import KEY, look_up
from ffscan._io.touching import leaving_idle_times
from ffscan._jobs.prune.entry import is_journal
from ffscan._jobs.prune.target import References, Target
from ffscan._keyspace.facts import Facts
from ffscan._keyspace.rows import bytes_per_call
from ffscan._scan.members import scan_members
from ffscan.state._budget import weight_of
from ffscan.state._member_rule import SCAN_COMMANDS
from ffscan.state._replies import expect, parse_page

COUNT_COMMANDS = {"set": "SCARD", "zset": "ZCARD", "hash": "HLEN"}
"""For each type that can be an index, what tells its size."""
_LARGEST_PAGE = {"set": 4000, "zset": 2000, "hash": 1000}
_SMALLEST_PAGE = 50
_USUAL_WEIGHT = 64


def indexes_among(facts: Facts) -> Facts:
    """The keys that have members, less ffscan's own journals."""
    kinds = zip(facts.keys, facts.types or (), strict=True)
    return facts.only(
        kind.decode("latin-1") in COUNT_COMMANDS and not is_journal(key) for key, kind in kinds
    )


@attrs.frozen
class MemberReader:
    """Gives `take` each member that is in an index throughout, at least once."""

    client: Client
    target: Target
    patience: float
    take: Callable[[References], Awaitable[None]]
    is_wanted: Callable[[bytes, str], bool]
    """Is asked with an index and its type before each read, and can cut a walk short."""

    async def read(self, indexes: Facts) -> list[bytes]:
        """Returns those that seemed gone. It is fastest for indexes of one node."""
        by_type = collections.defaultdict[str, list[bytes]](list)
        for index, kind in zip(indexes.keys, indexes.types or (), strict=True):
            if self.is_wanted(index, kind.decode()):
                by_type[kind.decode()].append(index)
        gone: list[bytes] = []
        for type, some in by_type.items():
            gone += await self._read_all(some, type)
        return gone

    async def _read_all(self, indexes: list[bytes], type: str) -> list[bytes]:
        fitting = bytes_per_call(self.client, indexes[0]) // _USUAL_WEIGHT
        most = max(_SMALLEST_PAGE, min(_LARGEST_PAGE[type], fitting))
        gone, small, members = list[bytes](), list[bytes](), 0
        sizes = await self._ask(indexes, (COUNT_COMMANDS[type],))
        for index, size in zip(indexes, sizes, strict=True):
            if not size:
                gone.append(index)
            elif expect(size, int) >= most:
                await self._walk(index, type, most)
            else:
                small.append(index)
                members += size
            if members >= most:
                gone += await self._read_small(small, type, most)
                small, members = [], 0
        return gone + await self._read_small(small, type, most)

    async def _read_small(self, indexes: list[bytes], type: str, count: int) -> list[bytes]:
        """A reply that begins at cursor 0 and ends there is the whole index, whatever moves."""
        indexes, gone = [each for each in indexes if self.is_wanted(each, type)], []
        replies = await self._ask(indexes, (SCAN_COMMANDS[type], KEY, 0, "COUNT", count))
        for index, reply in zip(indexes, replies, strict=True):
            cursor, items = parse_page(reply) if reply else ("0", [])
            if cursor != "0":
                await self._walk(index, type, count)
            elif items:
                await self._give(index, type, items if type == "set" else items[::2], items)
            else:
                gone.append(index)
        return gone

    async def _walk(self, index: bytes, type: str, count: int) -> None:
        async with scan_members(self.client, index, count=count, patience=self.patience) as pages:
            while self.is_wanted(index, type) and (page := await anext(pages, None)):
                if page.members and page.state.type == type:
                    values: list[Any] = (page.values or []) if type == "hash" else []
                    await self._give(index, type, page.members, page.members + values)

    async def _give(
        self, index: bytes, type: str, members: list[bytes], items: list[bytes]
    ) -> None:
        weight = weight_of(items) // len(members)
        if references := References.of(self.target, index, type, members, weight):
            await self.take(references)

    async def _ask(self, indexes: list[bytes], question: tuple[Any, ...]) -> list[Any]:
        """A reply for each index, or None for one that has another type by now."""
        with leaving_idle_times():
            (replies,) = await look_up(self.client.parts.router, indexes, [question])
        for reply in replies:
            if isinstance(reply, ServerError) and reply.code != "WRONGTYPE":
                raise reply
        return [None if isinstance(reply, ServerError) else reply for reply in replies]
