"""The handlers of one scanner: how many run at once, how fast they start, and whose turn it is."""

from collections.abc import Callable, Collection
from typing import Any

import attrs
import trio

from ffscan._runner.context import ScanContext
from ffscan._runner.handlers import CallGroup, Result


@attrs.frozen
class DueItem:
    """What a `DeadlineScanner` gives its handler: a member of the sorted set `key` that is due."""

    key: bytes
    member: bytes
    score: float
    """The deadline, in the scanner's `unit`."""
    attempt: int = 1
    """Which try this is, from 1."""


class RateLimit:
    """A cap on entries per second, which a scanner's partitions take turns to draw on."""

    def __init__(self, rate: float) -> None:
        self.burst = max(1, int(rate / 10))
        """The most entries to take at once, so that they are spread over each second."""
        self._rate = rate
        self._free_at = 0.0
        self._turn = trio.StrictFIFOLock()

    async def take(self, entries: int) -> None:
        async with self._turn:
            await trio.sleep_until(self._free_at)
            self._free_at = trio.current_time() + entries / self._rate

    def give_back(self, entries: int) -> None:
        self._free_at -= entries / self._rate


class Workers:
    """`concurrency` places for handlers, which partitions get in the order in which they ask."""

    def __init__(
        self, handler: Callable[..., Any], *, timeout: float, concurrency: int, rate: float | None
    ) -> None:
        self._handler = handler
        self._timeout = timeout
        self._concurrency = concurrency
        self._free = concurrency
        self._rate_limit = None if rate is None else RateLimit(rate)
        self._turn = trio.StrictFIFOLock()
        self._freed = trio.lowlevel.ParkingLot()
        self.running: set[tuple[bytes, bytes]] = set()
        """The key and the member of each handler that has yet to end, even if it timed out."""

    @property
    def busy(self) -> bool:
        """Whether any place is taken."""
        return self._free < self._concurrency

    @property
    def is_ready(self) -> bool:
        """Whether `reserve` would have no need to wait."""
        return bool(self._free) and not self._rate_limit and not self._turn.locked()

    async def reserve(self, wanted: int) -> int:
        """Wait for a free place, and take up to `wanted`. If cancelled, it has taken none."""
        async with self._turn:
            while not self._free:
                await self._freed.park()
            if self._rate_limit:
                wanted = min(wanted, self._free, self._rate_limit.burst)
                await self._rate_limit.take(wanted)
            count = min(wanted, self._free)
            self._free -= count
            return count

    def unreserve(self, count: int) -> None:
        """Give back places in which no handler was started."""
        self.release(count)
        if self._rate_limit:
            self._rate_limit.give_back(count)

    async def call(
        self,
        ctx: ScanContext,
        items: Collection[DueItem],
        on_result: Callable[[DueItem, Result], object],
        on_cancel: Callable[[DueItem], object],
    ) -> None:
        """Call the handler with each item, in places that are reserved."""
        self.running.update((item.key, item.member) for item in items)
        batch = CallGroup(
            ctx, self._timeout, on_result=on_result, on_cancel=on_cancel, on_end=self._note_end
        )
        await batch.call(self._handler, items)

    def _note_end(self, item: DueItem) -> None:
        self.running.discard((item.key, item.member))

    def release(self, count: int) -> None:
        """Free places, for whoever is next in line."""
        self._free += count
        if self._freed:
            self._freed.unpark()
