"""Calling users' handlers, so that one that fails or hangs affects only its own item.

Each handler has a task in the run's nursery for handlers. So its caller can go on without it, if
it is blocked in a thread or ignores its cancellation.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from ffscan._awaiting import CALLS, Calls
from ffscan._checks import is_async
from ffscan._errors import ConfigError
from ffscan._runner.again import Again
from ffscan._runner.context import ScanContext, handlers_of
from ffscan._runner.failures import as_failure
from ffscan._runner.wrong_loop import needs_asyncio, needs_trio
from ffscan._tasks import run_in_thread

T = TypeVar("T")

_UNWIND = 0.2
"""Seconds that a cancelled handler has to end, before it is left behind."""


class SetupError(ConfigError):
    """A handler has failed because this process is set up wrongly. It uses up no attempt."""


async def call_handler(
    handler: Callable[[ScanContext, T], object],
    ctx: ScanContext,
    item: T,
    seconds: float,
    *,
    on_end: Callable[[], object] | None = None,
) -> str | Again | None:
    """Return the text or the `Again` that the handler returns, if any, or raise its failure.

    A plain function runs in a thread. If a handler returns an awaitable, that is awaited. One
    that returns a generator, or leaves a call of a client unawaited, fails with `ConfigError`.

    After `seconds` the handler is cancelled, and has failed with `TimeoutError` whatever it does
    next. Cancelling this call cancels it too. In both cases a handler that does not end within a
    moment is left behind. `on_end` is called exactly once, when it has really ended or the run is
    over, and must not raise.
    """
    call = Call(on_end)
    call.start(handler, ctx, item)
    try:
        with trio.CancelScope(deadline=trio.current_time() + seconds):
            await call.wait()
    finally:
        await call.stop()
    failure = call.failure(seconds)
    if failure is not None:
        raise failure
    return call.outcome


class Call:
    """One call of a handler. It is made for every item, so it parks its caller by hand."""

    outcome: str | Again | None = None
    error: BaseException | None = None
    _has_begun = False
    _has_ended = False
    _was_stopped = False
    _is_left_behind = False
    _caller: trio.lowlevel.Task | None = None
    _seat: "_Seat | None" = None

    def __init__(self, on_end: Callable[[], object] | None) -> None:
        self._on_end = on_end
        self.scope = trio.CancelScope()
        self._calls = Calls()

    def start(self, handler: Callable[..., Any], ctx: ScanContext, item: object) -> None:
        self._handlers = handlers_of(ctx)
        assert self._handlers.nursery is not None
        self._handlers.nursery.start_soon(self._run, handler, ctx, item, name="handler")

    def failure(self, seconds: float) -> Exception | None:
        """Why it failed, given that only its timeout of `seconds` can have stopped it."""
        if not self._was_stopped:
            return None if self.error is None else as_failure(self.error)
        if self._has_begun:
            return TimeoutError(f"the handler took longer than handler_timeout ({seconds:g} s)")
        return SetupError(
            f"the handler could not begin within handler_timeout ({seconds:g} s); let the process "
            "start more threads, or see that its event loop is running and not blocked"
        )

    def cancel(self) -> None:
        self._was_stopped = True
        self.scope.cancel()

    async def _run(self, handler: Callable[..., Any], ctx: ScanContext, item: object) -> None:
        """The handler's task. An error that escaped from it would end all other handlers."""
        CALLS.set(self._calls)
        try:
            with self.scope:
                if self.scope.cancel_called:
                    await trio.lowlevel.checkpoint()
                result = await self._result_of(handler, ctx, item)
                await _require_work(result, self._calls)
                if isinstance(result, str | Again):
                    self.outcome = result
            if self._seat and self._seat.is_taken:
                await self._seat.wait_until_free()
        except BaseException as error:
            self.error = error
        self._has_ended = True
        if self._caller is not None:
            trio.lowlevel.reschedule(self._caller)
        if self._is_left_behind:
            self._handlers.left_behind -= 1
        on_end, self._on_end = self._on_end, None  # Keeping it would make a reference cycle.
        if on_end is not None:
            on_end()

    async def _result_of(self, handler: Callable[..., Any], ctx: ScanContext, item: object) -> Any:
        loop = self._handlers.other_loop
        begin = functools.partial(
            self._begin, handler, loop.context_for(ctx) if loop else ctx, item
        )
        if is_async(handler):
            return await self._on_the_loop(begin)
        result = await self._in_thread(begin)
        return await self._on_the_loop(lambda: result) if inspect.isawaitable(result) else result

    def _begin(self, handler: Callable[..., Any], ctx: ScanContext, item: object) -> object:
        self._has_begun = True
        return handler(ctx, item)

    async def _on_the_loop(self, begin: Callable[[], object]) -> object:
        loop = self._handlers.other_loop
        try:
            if loop:
                return await loop.call(_await_all, begin, self._calls)
            return await _await_all(begin, self._calls)
        except Exception as error:
            if not loop and needs_asyncio(error):
                raise SetupError(
                    'the handler uses asyncio, but was run on Trio; put event_loop = "asyncio" at '
                    "the top of the config file, or in a program, call ffscan.aio.run_scanners"
                ) from error
            if loop and needs_trio(error):
                raise SetupError(
                    "the handler uses Trio, but was run on asyncio; take event_loop out of the "
                    "config file, or in a program, call ffscan.run_scanners"
                ) from error
            raise

    async def _in_thread(self, begin: Callable[[], object]) -> object:
        self._seat = _Seat(self._handlers.limiter)
        try:
            return await run_in_thread(begin, self._seat)
        except trio.Cancelled as cancellation:
            self._calls.cancellation = cancellation
            raise

    async def wait(self) -> None:
        self._caller = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    def _stop_waiting(self, _: object) -> trio.lowlevel.Abort:
        self._caller = None
        self.cancel()  # At once, or the handler could take another step after its lease has ended.
        return trio.lowlevel.Abort.SUCCEEDED

    async def stop(self) -> None:
        """Cancel the handler, and leave it behind if it does not end."""
        if self._has_ended:
            return
        self.cancel()
        with trio.move_on_after(_UNWIND, shield=True):
            await self.wait()
        if not self._has_ended:
            self._is_left_behind = True
            self._handlers.left_behind += 1


class _Seat:
    """The limiter for one handler's thread. Trio frees it when that ends, even if abandoned."""

    def __init__(self, limiter: trio.CapacityLimiter) -> None:
        self.is_taken = False
        self._limiter = limiter
        self._waiting = trio.lowlevel.ParkingLot()

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        await self._limiter.acquire_on_behalf_of(borrower)
        self.is_taken = True

    def release_on_behalf_of(self, borrower: object) -> None:
        self._limiter.release_on_behalf_of(borrower)
        self.is_taken = False
        self._waiting.unpark_all()

    async def wait_until_free(self) -> None:
        await self._waiting.park()


async def _await_all(begin: Callable[[], object], calls: Calls) -> object:
    """Await what the handler returns, and what that returns, on whichever loop this runs."""
    CALLS.set(calls)
    result = begin()
    while inspect.isawaitable(result):
        result = await result
    return result


async def _require_work(result: object, calls: Calls) -> None:
    """Raise if the handler has returned without doing what its code says."""
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise ConfigError(
            "the handler returned a generator, and so did no work; "
            "remove the yield, or loop over the generator in the handler"
        )
    if not calls.unawaited():
        return
    for _ in range(2):  # A call that was given to a new task begins within Trio's next round.
        await trio.lowlevel.cancel_shielded_checkpoint()
    if unawaited := calls.unawaited():
        for call in unawaited:
            call.close()
        name = getattr(unawaited[0], "__name__", "execute")
        raise ConfigError(
            f"the handler called {name}(...) and never awaited it, so nothing was sent; "
            "make the handler `async def`, and put `await` before the call"
        )
