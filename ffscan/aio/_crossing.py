"""Awaiting Trio from asyncio, and asyncio from Trio.

Either way, cancelling the caller cancels the other side, and then waits until that has unwound.
"""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

import outcome
import trio

from ffscan._bridge import Bridge, ReadAhead
from ffscan._io.faults import scan_closed
from ffscan._runner.handlers import SetupError
from ffscan._tasks import pause_for_a_thread

T = TypeVar("T")

_LOOK_AT_THE_LOOP = 0.1
"""Seconds between looks at whether a loop has been closed, of which asyncio tells nobody."""


# From asyncio to Trio


async def open_bridge() -> Bridge:
    """A new bridge, once it has a thread. Raises `RuntimeError` under Trio, which needs none."""
    _refuse_trio()
    misses = 0
    while True:
        try:
            return Bridge()
        except RuntimeError:
            misses += 1
            await asyncio.sleep(pause_for_a_thread(misses))


async def enter_bridge(stack: contextlib.AsyncExitStack) -> Bridge:
    """A bridge that has started, and that ends when `stack` unwinds."""
    bridge = await open_bridge()
    stack.push_async_callback(close_and_join, bridge)
    await result_of(bridge.started)
    return bridge


def _refuse_trio() -> None:
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("ffscan.aio is for asyncio; under Trio, use the same names in ffscan")


async def result_of(future: Future[T]) -> T:
    """Cancelling the wait leaves `future` alone."""
    await _ending_of(future).wait()
    return future.result()


async def outlast(bridge: Bridge, future: Future[Any]) -> None:
    """Wait for the bridge's `future` even if cancelled, and be cancelled only then."""
    if bridge.owner.is_elsewhere:  # The work goes on in the parent, and never ends here.
        return
    ended = _ending_of(future)
    cancellation = None
    while not ended.is_set():
        try:
            await ended.wait()
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation


def _ending_of(future: Future[Any]) -> asyncio.Event:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def tell(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody waits.
            loop.call_soon_threadsafe(ended.set)

    future.add_done_callback(tell)
    return ended


async def on_trio(bridge: Bridge, work: Callable[[], Awaitable[T]]) -> T:
    """Return `await work()`, run on the bridge."""
    if bridge.is_this_thread:  # A plain handler has come here through `trio.from_thread.run`.
        return await work()
    _refuse_trio()
    crossing = bridge.start(work)
    try:
        return await result_of(crossing.result)
    except asyncio.CancelledError:
        crossing.cancel()
        await outlast(bridge, crossing.result)
        raise


class Block(Generic[T]):
    """An `async with` block that gives `await enter(stack)`, and unwinds that stack at its end.

    `asynccontextmanager` would not do. When asyncio shuts down, it closes all open generators at
    once, so a user's generator that holds such a block would find it "already running".
    """

    def __init__(self, enter: Callable[[contextlib.AsyncExitStack], Awaitable[T]]) -> None:
        self._enter = enter
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> T:
        async with contextlib.AsyncExitStack() as stack:
            value = await self._enter(stack)
            self._stack.push_async_exit(stack.pop_all())
        return value

    async def __aexit__(self, *failure: Any) -> None:
        await self._stack.__aexit__(*failure)


async def enter_on_trio(
    stack: contextlib.AsyncExitStack,
    bridge: Bridge,
    make: Callable[[], contextlib.AbstractAsyncContextManager[T]],
) -> T:
    """Enter `make()` on the bridge, and leave it there when `stack` unwinds."""
    entered, holder = bridge.hold_open(make)

    async def leave(_type: object, error: BaseException | None, _traceback: object) -> None:
        holder.cancel()
        await outlast(bridge, holder.result)
        if error is None and not holder.was_cancelled and not bridge.owner.is_elsewhere:
            holder.result.result()

    stack.push_async_exit(leave)
    return await result_of(entered)


async def close_and_join(bridge: Bridge) -> None:
    """End the bridge's threads, even if cancelled."""
    bridge.close()
    try:
        await outlast(bridge, bridge.ended)
    finally:
        if bridge.ended.done():
            bridge.join()


class BridgedPages(Generic[T]):
    """Trio's pages. One whose wait is cancelled is kept for the next."""

    def __init__(self, bridge: Bridge, pages: AsyncIterator[T]) -> None:
        self._bridge = bridge
        self._ahead = ReadAhead(bridge, pages)
        self._is_closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        await asyncio.sleep(0)  # A reader that never has to wait must still let others run.
        while not self._ahead.next_page.done():
            await _ending_of(self._ahead.next_page).wait()
        if self._is_closed:
            raise scan_closed()
        page = self._ahead.take()
        if page is None:
            raise StopAsyncIteration
        return page

    async def aclose(self) -> None:
        self._is_closed = True
        self._ahead.reader.cancel()
        await outlast(self._bridge, self._ahead.reader.result)


# From Trio to asyncio


class Home:
    """The caller's loop and context variables, as they are when this is made."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop or asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._waits: set[trio.Event] = set()

    @property
    def is_closed(self) -> bool:
        return self._loop.is_closed()

    async def wait_until_closed(self) -> None:
        """On Trio, wait for the loop to be closed, and then fail the calls that it left undone."""
        while not self.is_closed:  # noqa: ASYNC110
            await trio.sleep(_LOOK_AT_THE_LOOP)
        for ended in self._waits:
            ended.set()

    def _soon(self, *call: Any) -> bool:
        """Have the loop make the call. False if it is closed."""
        try:
            self._loop.call_soon_threadsafe(*call)
        except RuntimeError:
            return False
        return True

    async def call(self, function: Callable[..., object], *args: object) -> Any:
        """From Trio, call `function` in a task of the loop, and await its result if need be."""
        token, ended = trio.lowlevel.current_trio_token(), trio.Event()
        task: asyncio.Task[outcome.Outcome[object]] | None = None
        was_interrupted = False

        def tell(task: asyncio.Task[Any]) -> None:
            if not task.cancelled():
                task.exception()  # Else asyncio would log an error that came too late to count.
            token.run_sync_soon(ended.set)

        def begin() -> None:
            nonlocal task
            task = self._loop.create_task(_call(function, args), context=self._context.copy())
            task.add_done_callback(tell)

        def interrupt() -> None:
            nonlocal was_interrupted
            was_interrupted = task is not None and task.cancel()

        if not self._soon(begin):
            ended.set()
        self._waits.add(ended)
        try:
            await ended.wait()
        except BaseException as error:
            # As on Trio, the function runs up to its next wait, and may end without one.
            self._soon(self._loop.call_soon, interrupt)
            with trio.CancelScope(shield=True):
                await ended.wait()
            if was_interrupted or not isinstance(error, trio.Cancelled):
                raise
        finally:
            self._waits.remove(ended)
        if task is None or not task.done():
            raise SetupError("the asyncio loop has been closed; cancel run_scanners before that")
        if task.cancelled():
            raise RuntimeError("its asyncio task was cancelled, and not by ffscan")
        return task.result().unwrap()


async def _call(
    function: Callable[..., object], args: tuple[object, ...]
) -> outcome.Outcome[object]:
    try:
        result = function(*args)
        return outcome.Value(await result if inspect.isawaitable(result) else result)
    except SystemExit as error:  # Raised from a task, it would stop the caller's whole loop.
        return outcome.Error(error)
