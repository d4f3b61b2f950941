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
_PENDING_BYTES = 64
"""About what a pending entry takes in a reply."""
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


@attrs.define
class _Stride:
    """How many items to ask for next.

    The items ahead may be far larger than those behind. What is left of the key's size shows that.
    """

    budget: int
    items_left: int
    bytes_left: int
    _by_last_piece: int = FIRST_COUNT

    @property
    def count(self) -> int:
        return min(self._by_last_piece, self.by_average)

    @property
    def by_average(self) -> int:
        return max(1, min(_MOST_ITEMS, self.budget * self.items_left // max(1, self.bytes_left)))

    def advance(self, words: Sequence[bytes]) -> None:
        """Take in all the strings of a piece of `count` items."""
        count, weight = self.count, weight_of(words)
        self._by_last_piece = next_count(count, weight, self.budget)
        self.items_left -= count
        self.bytes_left -= weight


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
        return await (self._compare_list if self.type == "list" else self._compare_string)(one)

    async def _compare_string(self, length: int) -> Disparity | None:
        step = self.sides.bytes_per_trip(self.key)
        for start in range(0, length, step):
            one, other = await self._read_piece(("GETRANGE", KEY, start, start + step - 1))
            if one != other:
                return meaning.disparity("string", one, other, start)
        return None

    async def _compare_list(self, length: int) -> Disparity | None:
        stride = self._stride(length)
        while stride.items_left > 0:
            start = length - stride.items_left
            one, other = await self._read_piece(("LRANGE", KEY, start, start + stride.count - 1))
            if one != other:
                return meaning.disparity("list", one, other, start)
            stride.advance(one)
        return None

    async def _compare_stream(self) -> Disparity | None:
        async def read_head(client: Client) -> StreamContent:
            info = await self._ask(client, ("XINFO", "STREAM"))
            return meaning.stream_head(info, await self._ask(client, ("XINFO", "GROUPS")))

        head, other = await self._read_until_equal(read_head)
        found = meaning.disparity("stream", head, other)
        found = found or await self._compare_entries(head.last_id)
        for group in head.groups:
            found = found or await self._compare_pending(group)
        return found

    async def _compare_entries(self, last_id: bytes) -> Disparity | None:
        start, stride = b"-", self._stride(await self._ask(self.sides.first, ("XLEN",)))
        while True:
            question = "XRANGE", KEY, start, last_id, "COUNT", stride.count
            one, other = await self._read_piece(question)
            if one != other:
                pieces = StreamContent(entries=one), StreamContent(entries=other)
                return meaning.disparity("stream", *pieces)
            if len(one) < stride.count or one[-1][0] == last_id:
                return None
            start = b"(" + one[-1][0]
            stride.advance([word for id, words in one for word in (id, *words)])

    async def _compare_pending(self, group: bytes) -> Disparity | None:
        start = b"-"
        count = min(_MOST_ITEMS, self.sides.bytes_per_trip(self.key) // _PENDING_BYTES)

        async def read(client: Client) -> StreamContent:
            rows = await self._ask(client, ("XPENDING", KEY, group, start, "+", count))
            return StreamContent(pending=[(group, id, consumer) for id, consumer, *_ in rows])

        while True:
            one, other = await self._read_until_equal(read)
            if one != other or len(one.pending) < count:
                return meaning.disparity("stream", one, other)
            start = b"(" + one.pending[-1][1]

    async def _compare_members(self, length: int) -> Disparity | None:
        """Walk each side, and look its members up on the other."""
        count = self._stride(length).by_average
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

    async def _read_piece(self, question: Command) -> tuple[Any, Any]:
        return await self._read_until_equal(lambda client: self._ask(client, question))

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

    def _stride(self, length: int) -> _Stride:
        return _Stride(self.sides.bytes_per_trip(self.key), length, self.size)
