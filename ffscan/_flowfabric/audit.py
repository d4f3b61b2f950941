"""Walking one partition both ways: from `all_executions` to the indexes, and back."""

import contextlib
from collections.abc import AsyncIterator, Collection, Iterable, Mapping

import attrs
import trio

from ffscan._errors import NodeError
from ffscan._flowfabric import rules
from ffscan._flowfabric.examine import Examiner
from ffscan._flowfabric.layout import ALL_EXECUTIONS, lane_index
from ffscan._flowfabric.rules import Problem
from ffscan._flowfabric.screening import Screen
from ffscan._io.connection import Command
from ffscan._io.replies import parse_page
from ffscan._tasks import Turns, for_each

_PAGE = 200
_PAGES_PER_NODE = 8
_SMALL, _SMALL_AT_ONCE = 150, 20
"""An index with up to so many members comes in one page, and so many go in one trip."""
_AT_ONCE = 20
"""Suspects of one partition that are examined at the same time."""
_RETENTION_WAIT = 1.0
"""Seconds that retention gets to finish deleting an execution whose core is gone."""
_MAX_CORELESS = 5000


@attrs.frozen(kw_only=True)
class Walk:
    """How far an audit of one partition has got."""

    queue: tuple[bytes, ...] = (ALL_EXECUTIONS, *rules.DEADLINE_INDEXES)
    """The indexes still to be read. `cursor` is within the first."""
    cursor: str = "0"
    socket: str = ""
    """The connection, and with it the server process, that `cursor` came from."""
    lanes: frozenset[bytes] = frozenset()
    """The lanes whose indexes have been queued."""
    verified: Mapping[bytes, int] = attrs.field(factory=dict)
    """For each index, the digest of the entries that were found right from `all_executions`."""
    skimmed: int = 0
    """The digest of the first index's members up to `cursor`."""
    coreless: Mapping[bytes, tuple[bytes, ...]] = attrs.field(factory=dict)
    """Ids without a core that await a second look, with the indexes that they were seen in."""


def _digest(ids: Iterable[bytes]) -> int:
    """Equal for equal sets, however they are split into pages. Hashes have 64 random bits."""
    return sum(map(hash, zip(ids, strict=True)))  # In a tuple, as the empty id hashes to 0.


def _skim(walk: Walk, ids: list[bytes], cursor: str, socket: str) -> Walk:
    """If an index holds just the entries that were verified, no core needs a second read."""
    index, skimmed = walk.queue[0], walk.skimmed + _digest(ids)
    if cursor != "0":
        return attrs.evolve(walk, cursor=cursor, socket=socket, skimmed=skimmed)
    verified = dict(walk.verified)
    queue = walk.queue[1:] if verified.pop(index) == skimmed else walk.queue
    return attrs.evolve(walk, queue=queue, cursor="0", skimmed=0, verified=verified)


class Audit:
    def __init__(self, examiner: Examiner, lanes: set[bytes]) -> None:
        """`lanes` is shared by all partitions, and grows with each lane that a core names."""
        self._examiner, self._lanes = examiner, lanes
        self._ctx, self._keys = examiner.ctx, examiner.keys
        self._router = examiner.ctx.client._router
        self._screen = Screen(self._router, examiner.keys, examiner.tenancy)

    async def step(self, walk: Walk) -> Walk | None:
        """Do one bounded piece of work. Returns None when the partition is covered."""
        if len(walk.coreless) < _MAX_CORELESS:
            if walk.queue:
                return await self._turn_page(walk)
            if lanes := sorted(self._lanes - walk.lanes)[:20]:
                return await self._queue_lanes(walk, lanes)
        if not walk.coreless:
            return None
        with self._ctx._overtime():
            await trio.sleep(_RETENTION_WAIT)
            await self._examine(walk.coreless, waited=True)
        return attrs.evolve(walk, coreless={})

    async def check_listed(self, ids: list[bytes]) -> None:
        """Examine those of these cores that `all_executions` lacks."""
        await self._examine(dict.fromkeys(await self._screen.unlisted(ids), ()), waited=False)

    async def _queue_lanes(self, walk: Walk, lanes: list[bytes]) -> Walk:
        indexes = [lane_index(lane, kind) for lane in lanes for kind in rules.LANE_KINDS]
        commands = [("ZCARD", self._keys.index(index)) for index in indexes]
        sizes = (await self._router.send(self._keys.tag, commands)).checked(NodeError)
        filled = {index: size for index, size in zip(indexes, sizes, strict=True) if size}

        # Most indexes are small and healthy, and those are dealt with together.
        sized = {index: size for index, size in filled.items() if isinstance(size, int)}
        small = [i for i in sized if sized[i] <= _SMALL and i in walk.verified][:_SMALL_AT_ONCE]
        async with self._turn(sum(sized[index] for index in small)):
            pages = await self._router.send(self._keys.tag, [self._page(i, "0") for i in small])
            settled = {
                index
                for index, (cursor, items) in zip(small, map(parse_page, pages.values), strict=True)
                if cursor == "0" and _digest(items[::2]) == walk.verified.get(index)
            }
        queue = tuple(index for index in filled if index not in settled)
        return attrs.evolve(walk, queue=queue, lanes=walk.lanes.union(lanes))

    async def _turn_page(self, walk: Walk) -> Walk:
        index, forward = walk.queue[0], walk.queue[0] == ALL_EXECUTIONS
        answer = await self._router.send(self._keys.tag, [self._page(index, walk.cursor)])
        (reply,) = answer.checked(NodeError)
        if getattr(reply, "code", "") == "WRONGTYPE":
            detail = "the key is not a set" if forward else "the key is not a sorted set"
            self._examiner.report(None, Problem("unknown_state", index, detail))
            reply = [b"0", []]
        elif walk.cursor != "0" and answer.socket != walk.socket:
            # Another process accepts any cursor, and silently skips members.
            return attrs.evolve(walk, cursor="0", skimmed=0)
        cursor, items = parse_page(reply)
        ids = list(dict.fromkeys(items if forward else items[::2]))
        if index in walk.verified:
            return _skim(walk, ids, cursor, answer.socket)
        if ids:
            async with self._turn(len(ids)):
                walk = await self._look_at(walk, index, ids)
        queue = walk.queue[1:] if cursor == "0" else walk.queue
        return attrs.evolve(walk, queue=queue, cursor=cursor, socket=answer.socket)

    async def _look_at(self, walk: Walk, index: bytes, ids: list[bytes]) -> Walk:
        verified, coreless = dict(walk.verified), walk.coreless
        if index == ALL_EXECUTIONS:
            screened = await self._screen.listed(ids)
            self._lanes |= screened.lanes
            self._ctx.record(checked=screened.checked, foreign=screened.foreign)
            suspects = screened.suspects
            for each, members in screened.verified.items():
                verified[each] = verified.get(each, 0) + _digest(members)
        else:
            suspects = await self._screen.filed(index, ids)
        if later := await self._examine(dict.fromkeys(suspects, (index,)), waited=False):
            coreless = {**coreless, **{id: (*coreless.get(id, ()), index) for id in later}}
        return attrs.evolve(walk, verified=verified, coreless=coreless)

    def _page(self, index: bytes, cursor: str) -> Command:
        name = "SSCAN" if index == ALL_EXECUTIONS else "ZSCAN"
        return name, self._keys.index(index), cursor, "COUNT", _PAGE

    @contextlib.asynccontextmanager
    async def _turn(self, size: int) -> AsyncIterator[None]:
        """Bound how many pages' cores are in memory. Waiting for a turn is not hanging."""
        node = self._router.address(self._keys.tag)
        turns = self._ctx._shared.memo.get((Audit, node), lambda: Turns(_PAGES_PER_NODE))
        with self._ctx._overtime():
            async with turns.take() if size > _PAGE // 10 else contextlib.nullcontext():
                yield

    async def _examine(
        self, suspects: Mapping[bytes, Collection[bytes]], *, waited: bool
    ) -> list[bytes]:
        """Returns those that need a second look."""
        later = []

        async def examine(id: bytes) -> None:
            if not await self._examiner.examine(id, suspects[id], waited=waited):
                later.append(id)

        await for_each(sorted(suspects), examine, at_once=_AT_ONCE)
        return later
