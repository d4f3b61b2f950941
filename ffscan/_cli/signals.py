"""Stopping on Ctrl-C and SIGTERM, by cancellation, so that everything is tidied up."""

import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, NoReturn

import attrs
import trio

from ffscan._cli.logs import say
from ffscan._cli.status import Status, status_of_error
from ffscan._errors import ConfigError, Error, describe
from ffscan._tasks import background
from ffscan._text import log, plural
from ffscan._units import format_duration

if TYPE_CHECKING:
    from ffscan._runner.hosting import Handlers  # A scan loads no runner.

_LAST_MOMENT = 0.8
"""Seconds after the grace, for clean-up and a last report. Then the process ends regardless."""


@attrs.frozen
class Grace:
    """The time that work may go on after a signal."""

    seconds: float
    handlers: "Handlers"
    hurry: trio.Event = attrs.field(factory=trio.Event)
    """Set when that time is over, or at a second signal."""


def run_job(work: Callable[[], Awaitable[Status]]) -> Status:
    """Like `run_until_signal`, but a failure is told and returned, so that a summary can follow."""
    try:
        return run_until_signal(work)
    except ConfigError:
        raise
    except Error as error:
        say(f"error: {describe(error)}")
        return Status.FAILED


def run_until_signal(
    work: Callable[[], Awaitable[Status]],
    *,
    on_sigterm: Status = Status.INTERRUPTED,
    grace: Grace | None = None,
) -> Status:
    """Run `work` under Trio, and return its status, or that for the signal that stopped it.

    Give a `grace` for work that runs users' code. If that code does not end, the process does.
    """
    status = Status.INTERRUPTED

    def blocked_handlers() -> int:
        return grace.handlers.left_behind if grace else 0

    async def watch(signals: AsyncIterator[int], working: trio.CancelScope) -> None:
        nonlocal status
        if await anext(signals) == signal.SIGTERM:
            status = on_sigterm
        working.cancel()
        if grace:
            await _wait_out(grace, signals)
            _leave(status, "a scanner that is still busy")

    async def main() -> None:
        async with grace.handlers.open() if grace else contextlib.nullcontext():
            await work_and_watch()
            if count := blocked_handlers():
                _leave(status, plural(count, "blocked handler"))

    async def work_and_watch() -> None:
        nonlocal status
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            try:
                async with background() as nursery:
                    with trio.CancelScope() as working:
                        nursery.start_soon(watch, signals, working)
                        status = await work()
            except Exception as error:
                if not blocked_handlers():
                    raise
                log.error("%s", describe(error))
                status = status_of_error(error)

    trio.run(main)
    return status


async def _wait_out(grace: Grace, signals: AsyncIterator[int]) -> None:
    """Wait until the grace is over or a second signal comes, and then for the last moment."""
    with trio.move_on_after(grace.seconds):
        with trio.move_on_after(1.5) as quiet:
            await anext(signals)
        if quiet.cancelled_caught:
            log.info(
                "stopping: running handlers have %s to finish; a second signal cancels them",
                format_duration(grace.seconds),
            )
            await anext(signals)
    grace.hurry.set()
    await trio.sleep(_LAST_MOMENT)


def _leave(status: Status, what: str) -> NoReturn:
    """End the process, because Trio or Python would wait for it."""
    log.warning("ending without waiting for %s", what)
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()  # Handlers may have printed.
    os._exit(status)
