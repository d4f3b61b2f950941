"""Comparing a value that is too large to be read whole. It stops at the first difference.

A busy key seldom holds still for a whole walk, and need not: each piece that differs is read again
a few times, and is the same if the two sides ever agree on it.
"""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs
import trio

from ffscan._errors import Error, ScanError
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.lookup import KEY
from ffscan._jobs.compare.values import meaning
from ffscan._jobs.compare.values.expiry import compare_fields, have_field_ttls
from ffscan._jobs.compare.values.meaning import CHANGED, Disparity, StreamContent
from ffscan._jobs.compare.values.sides import Sides, ask, types_of
from ffscan._scan.members import scan_members
from ffscan.state._budget import FIRST_COUNT, next_count, weight_of

COUNTERS = {
    "string": "STRLEN",
    "list": "LLEN",
    "set": "SCARD",
    "zset": "ZCARD",
    "hash": "HLEN",
    "stream": "XLEN",
}
_LOOKUPS = {"set": "SMISMEMBER", "zset": "ZMSCORE", "hash": "HMGET"}
_MOST_ITEMS = 1000
_PAUSES = (0, 0.002, 0.01, 0.03)
"""Seconds before each reading of a piece."""

_Members = dict[bytes, Any]


class _ReplacedError(Error):
    """The key is no longer of the type that it had."""


async def compare_in_pieces(sides: Sides, key: bytes, size: int) -> Disparity | None:
    """How the key differs, if it does. `size` is about how many bytes it takes."""

    async def read_types() -> tuple[str, str]:
        (one,), (other,) = await sides.on_both(lambda client: types_of(client, [key]))
        return one, other

    types = await read_types()
    if found := meaning.of_types(*types):
        return found
    try:
        return await _LargeKey(sides, key, types[0], size).compare()
    except _ReplacedError:
        return CHANGED
    except ScanError:
        if await read_types() == types:
            raise
        return CHANGED


@attrs.frozen
class _LargeKey:
    sides: Sides
    key: bytes
    type: str
    size: int

    async def compare(self) -> Disparity | None:
        if self.type == "stream":
            return await self._compare_stream()
        count = functools.partial(self._ask, question=(COUNTERS[self.type],))
        if self.type in _LOOKUPS:
            longest = max(await self.sides.on_both(count))
            return await self._compare_members(longest)
        one, other = await self._read_until_equal(count)
        if one != other:
            return Disparity("value", meaning.in_lengths(self.type, one, other), (one, other))
        return await self._compare_ranges(one)

    async def _compare_ranges(self, length: int) -> Disparity | None:
        is_list = self.type == "list"
        start, count = 0, FIRST_COUNT
        while start < length:
            question = "LRANGE" if is_list else "GETRANGE", KEY, start, start + count - 1
            one, other = await self._read_until_equal(
                functools.partial(self._ask, question=question)
            )
            if found := meaning.disparity(self.type, one, other, start):
                return found
            start += count
            count = self._next_count(count, one) if is_list else self.sides.bytes_per_trip(self.key)
        return None

    async def _compare_stream(self) -> Disparity | None:
        async def read_head(client: Client) -> StreamContent:
            info = await self._ask(client, ("XINFO", "STREAM"))
            return meaning.stream_head(info, await self._ask(client, ("XINFO", "GROUPS")))

        head, other = await self._read_until_equal(read_head)
        found = meaning.disparity("stream", head, other)
        for group in None, *head.groups:
            found = found or await self._compare_rows(group, head.last_id)
        return found

    async def _compare_rows(self, group: bytes | None, last_id: bytes) -> Disparity | None:
        """A group's pending entries, or with no group the stream's own."""
        start, count = b"-", FIRST_COUNT

        async def read(client: Client) -> list[Any]:
            if group is None:
                return list(
                    await self._ask(client, ("XRANGE", KEY, start, last_id, "COUNT", count))
                )
            rows = await self._ask(client, ("XPENDING", KEY, group, start, last_id, count))
            return [(id, [consumer]) for id, consumer, *_ in rows]

        def content(rows: list[Any]) -> StreamContent:
            if group is None:
                return StreamContent(entries=rows)
            return StreamContent(pending=[(group, id, consumer) for id, (consumer,) in rows])

        while True:
            one, other = await self._read_until_equal(read)
            if one != other:
                return meaning.disparity("stream", content(one), content(other))
            if len(one) < count or one[-1][0] == last_id:
                return None
            start = b"(" + one[-1][0]
            count = self._next_count(count, [word for _, words in one for word in words])

    async def _compare_members(self, length: int) -> Disparity | None:
        """Walk each side, and look its members up on the other."""
        fitting = self.sides.bytes_per_trip(self.key) * length // self.size
        count = max(1, min(_MOST_ITEMS, fitting))
        first, second = self.sides.first, self.sides.second
        for walked, asked in (first, second), (second, first):
            patience = walked.parts.patience
            async with scan_members(walked, self.key, count=count, patience=patience) as pages:
                async for page in pages:
                    if page.state.type not in (self.type, "", None):
                        raise _ReplacedError(CHANGED.detail)
                    values = page.values or [1] * len(page.members)
                    own: _Members = dict(zip(page.members, values, strict=True))
                    opposite = await self._look_up(asked, list(own))
                    pair = (own, opposite) if walked is first else (opposite, own)
                    if found := await self._settle(*pair):
                        return found
        return None

    async def _settle(self, first: _Members, second: _Members) -> Disparity | None:
        """How a page differs, once the members that differ have been read again."""
        one, other = first, second
        for pause in _PAUSES:
            if one == other:
                break
            await trio.sleep(pause)
            members = list({member for member, _ in one.items() ^ other.items()})
            one, other = await self.sides.on_both(functools.partial(self._look_up, members=members))
        agreed = dict(first.items() & second.items()) if first != second else first
        if one == other:
            one = other = {}
        if self.type == "hash" and await have_field_ttls(self.sides, self.key):
            return await compare_fields(self.sides, self.key, agreed | one, agreed | other)
        return meaning.disparity(self.type, one, other)

    async def _look_up(self, client: Client, members: list[bytes]) -> _Members:
        """Those of the members that a side has, as `meaning.content_of` gives them."""
        if not members:
            return {}
        replies = await self._ask(client, (_LOOKUPS[self.type], KEY, *members))
        pairs = zip(members, replies, strict=True)
        if self.type == "zset":
            return {member: float(score) for member, score in pairs if score is not None}
        return {member: value for member, value in pairs if value not in (None, 0)}

    async def _read_until_equal(self, read: Callable[[Client], Awaitable[Any]]) -> tuple[Any, Any]:
        for pause in _PAUSES:
            await trio.sleep(pause)
            one, other = await self.sides.on_both(read)
            if one == other:
                break
        return one, other

    async def _ask(self, client: Client, question: Command) -> Any:
        (reply,) = await ask(client, [self.key], question)
        if reply is None:
            raise _ReplacedError(CHANGED.detail)
        return reply

    def _next_count(self, count: int, words: Sequence[bytes]) -> int:
        budget = self.sides.bytes_per_trip(self.key)
        return min(_MOST_ITEMS, next_count(count, weight_of(words), budget))
