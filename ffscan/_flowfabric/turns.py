"""When one process works on one node: the turns of its batches, and standing by for a rival."""

import contextlib
import random
from collections.abc import AsyncIterator, Sequence

import trio

from ffscan._flowfabric import pace
from ffscan._runner.context import ScanContext
from ffscan._tasks import Throttle
from ffscan.deadlines import Entry, EntryResult

_FEW = 5
"""A batch of no more than this is cheap enough to need no turn."""
_FIRST_GAP, _LONGEST_GAP = 0.1, 0.5
"""Seconds that a process which stands by leaves to its rival. Each gap is twice the last."""


class Turns:
    """The turns that batches take on one node.

    They bound memory, keep each read close to its write, and leave room for rival sweepers.
    """

    def __init__(self) -> None:
        self._pace = pace.Effort()
        self._rivalry = pace.Rivalry()
        self._queue = Throttle(pace.MAX_WIDTH)
        self._under_way = trio.CapacityLimiter(self._pace.width)
        self._pausing = trio.lowlevel.ParkingLot()
        self._put_off: dict[ScanContext, None] = {}
        """The partitions whose deadlines were left to a rival, the earliest first."""
        self._gap = _FIRST_GAP

    @contextlib.asynccontextmanager
    async def take(self, entries: int) -> AsyncIterator[None]:
        """Wait until a batch of so many entries may begin."""
        if entries <= _FEW:
            if self._rivalry.stands_by:
                # A rival that is late needs time to catch up, and no second contest.
                with trio.move_on_after(self._widen_gap() * random.uniform(1, 2)):
                    await self._pausing.park()
            yield
            return
        if self._pace.pause:
            await trio.sleep(self._pace.pause * random.uniform(0.5, 1))
        async with self._queue.take(), self._under_way:
            yield

    def learn(self, entries: Sequence[Entry], results: Sequence[EntryResult]) -> None:
        """Take in how a batch went. On taking the lead, catch up with all that was put off."""
        self._pace = pace.adjust(self._pace, results)
        self._under_way.total_tokens = self._pace.width
        self._rivalry = pace.contest(self._rivalry, entries, results)
        if not self._rivalry.stands_by:
            self._pausing.unpark_all()
            for ctx in self._put_off:
                ctx.wake_in(0)
            self._put_off.clear()
            self._gap = _FIRST_GAP

    def puts_off(self, ctx: ScanContext) -> bool:
        """Whether to leave this partition's deadline to a rival.

        Those that are put off are visited one by one, which shows when the rival has stopped.
        """
        if not self._rivalry.stands_by:
            return False
        is_next = ctx is next(iter(self._put_off), None)
        if is_next:
            del self._put_off[ctx]
            self._widen_gap()
        else:
            self._put_off[ctx] = None
        if self._put_off:
            next(iter(self._put_off)).wake_in(self._gap)
        return not is_next

    def _widen_gap(self) -> float:
        """Returns the gap as it was."""
        gap, self._gap = self._gap, min(2 * self._gap, _LONGEST_GAP)
        return gap
