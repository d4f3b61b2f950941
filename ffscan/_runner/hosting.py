"""Where a run's handlers are called: their nursery, their threads and their event loop."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import trio

from ffscan._tasks import shielded_background

MAX_THREADS = 1000
"""The most plain handlers of a run at once, including those that were left behind."""


class OtherLoop(Protocol):
    """An asyncio loop, on which async handlers run in place of Trio."""

    def context_for(self, ctx: Any) -> Any:
        """The `ScanContext` that works on that loop."""

    async def call(self, function: Callable[..., object], *args: object) -> Any:
        """Return `await function(*args)`, run on that loop."""


class Handlers:
    """What the handlers of one run have in common."""

    def __init__(self) -> None:
        self.limiter = trio.CapacityLimiter(MAX_THREADS)
        self.left_behind = 0
        """How many were cancelled and still run."""
        self.other_loop: OtherLoop | None = None
        self.nursery: trio.Nursery | None = None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Keep a nursery for the handlers. Of nested blocks, the outermost owns it.

        Its end abandons plain handlers' threads, but has to wait for an async handler that does
        not yield to cancellation. So whoever must act before that opens a block around the run.
        """
        if self.nursery is not None:
            yield
            return
        async with shielded_background() as self.nursery:
            yield
