"""Calling users' handlers."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from ffscan._runner.context import ScanContext

T = TypeVar("T")


async def call_handler(
    handler: Callable[[ScanContext, T], Awaitable[object]],
    ctx: ScanContext,
    item: T,
    seconds: float,
) -> str | None:
    """The outcome that the handler names, if any. One that takes too long is cancelled."""
    with trio.move_on_after(seconds):
        outcome = await handler(ctx, item)
        return outcome if isinstance(outcome, str) else None
    raise TimeoutError(f"the handler took longer than handler_timeout ({seconds:g} s)")
