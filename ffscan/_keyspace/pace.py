"""A cap on writes that holds within any one second, and not merely on average."""

import collections
import contextlib
import math
from collections.abc import AsyncIterator

import trio

_STEPS_PER_SECOND = 20


class Pace:
    """Spreads writes evenly, at `per_second` or a little less. None means no cap."""

    def __init__(self, per_second: float | None) -> None:
        self._per_second = per_second or math.inf
        self.step = max(1, self._per_second / _STEPS_PER_SECOND)
        """The most keys to write in one turn."""
        self._next_start = -math.inf
        self._recent = collections.deque[tuple[float, int]]()
        """When each turn ended, and its keys. A write may run as late as the end of its turn."""
        self._recent_keys = 0

    @property
    def is_unlimited(self) -> bool:
        return self._per_second == math.inf

    @contextlib.asynccontextmanager
    async def turn(self, keys: int) -> AsyncIterator[None]:
        """Wait until so many keys may be written. The block writes them."""
        if self.is_unlimited:
            yield
            return
        while self._recent and self._recent_keys + keys > self._per_second:
            ended, count = self._recent.popleft()
            self._recent_keys -= count
            self._next_start = max(self._next_start, ended + 1)
        await trio.sleep_until(self._next_start)
        self._next_start = trio.current_time() + keys / self._per_second
        try:
            yield
        finally:
            self._recent.append((trio.current_time(), keys))
            self._recent_keys += keys
