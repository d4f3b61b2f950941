"""`run_scanners` for asyncio: the run is on Trio, and users' code is called on their own loop."""

import functools

import attrs
import trio

from ffscan._bridge import Bridge
from ffscan._runner.hosting import Handlers
from ffscan._runner.results import Summary, summarize
from ffscan._service.config import Config
from ffscan._service.run import run_with_progress
from ffscan._tasks import shielded_background
from ffscan._text import log
from ffscan.aio._crossing import Home, close_and_join, on_trio, open_bridge, result_of
from ffscan.aio._host import Host


async def run_scanners(cfg: Config) -> Summary:
    """`ffscan.run_scanners` for asyncio.

    Async handlers, `on_report` and your own scanners run on the caller's loop, with its context
    variables. A plain handler runs in a thread. A scanner that sets `runs_on_trio`, as the
    built-in ones do, stays on Trio.

    Cancelling it waits for the grace and the last report. Its thread ends with it, unless an async
    handler has had to be left behind. Then the thread ends when that handler does. If the loop is
    closed without cancelling it, the run stops by itself.
    """
    bridge = await open_bridge()
    home, handlers = Home(), Handlers()
    try:
        await result_of(bridge.started)
        entered, _ = bridge.hold_open(handlers.open)
        await result_of(entered)
        return await on_trio(bridge, functools.partial(_run, cfg, bridge, home, handlers))
    finally:
        if handlers.left_behind or home.is_closed:
            bridge.close()
        else:
            await close_and_join(bridge)


async def _run(cfg: Config, bridge: Bridge, home: Home, handlers: Handlers) -> Summary:
    """The run itself, on Trio."""

    async def stop_with_the_loop() -> None:
        await home.wait_until_closed()
        running.cancel()

    if isinstance(cfg, Config):  # The run refuses anything else.
        on_report = cfg.on_report and functools.partial(home.call, cfg.on_report)
        cfg = attrs.evolve(Host(bridge, home).take_in(cfg, handlers), on_report=on_report)
    running = trio.CancelScope()
    try:
        async with shielded_background() as nursery:
            nursery.start_soon(stop_with_the_loop)
            with running:
                return await run_with_progress(cfg, None, handlers=handlers)
        return summarize([])  # Nobody is left to read it.
    finally:
        if home.is_closed:
            log.error("the run has stopped, because its asyncio loop was closed")
            bridge.close()
