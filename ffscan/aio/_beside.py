"""An asyncio loop beside Trio, for `ffscan run` with handlers that use asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import trio

from ffscan._bridge import Bridge
from ffscan._runner.hosting import Handlers
from ffscan._service.config import Config
from ffscan._tasks import run_in_thread, shielded_background
from ffscan.aio._crossing import Home
from ffscan.aio._host import Host

_WIND_UP = 0.25
"""Seconds that the loop gets for the tasks and threads that handlers have left in it."""


@contextlib.asynccontextmanager
async def asyncio_beside(cfg: Config, handlers: Handlers) -> AsyncIterator[Config]:
    """Run a loop in a thread, and give a `cfg` whose handlers and scanners are called on it."""
    loop = asyncio.new_event_loop()
    stop, ended = asyncio.Event(), trio.Event()

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            asyncio.set_event_loop(loop)
            runner.run(stop.wait())

    async def keep_loop() -> None:
        await run_in_thread(serve, trio.CapacityLimiter(1))
        ended.set()

    async with shielded_background() as nursery:
        nursery.start_soon(keep_loop)
        try:
            yield Host(Bridge(nursery), Home(loop)).take_in(cfg, handlers)
        finally:
            with contextlib.suppress(RuntimeError):  # A handler has ended the loop itself.
                loop.call_soon_threadsafe(stop.set)
            with trio.move_on_after(_WIND_UP, shield=True):
                await ended.wait()
            if not ended.is_set():  # As in `asyncio.to_thread`, for which Python's exit would wait.
                handlers.left_behind = max(1, handlers.left_behind)
