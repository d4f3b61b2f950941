"""Calling users' handlers, so that one that fails or hangs affects only its own item.

Each handler has a task in the run's nursery for handlers. So its caller can go on without it, if
it is blocked in a thread or ignores its cancellation.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import trio

from ffscan._awaiting import CALLS, Calls
from ffscan._checks import is_async
from ffscan._errors import ConfigError
from ffscan._runner.again import Again
from ffscan._runner.context import ScanContext, handlers_of
from ffscan._runner.failures import as_failure
from ffscan._runner.hosting import Handlers
from ffscan._runner.wrong_loop import needs_asyncio, needs_trio
from ffscan._tasks import run_in_thread

T = TypeVar("T")

Result = str | Again | Exception | None
"""The text or the `Again` that a handler has returned, if any, or why it has failed."""

_UNWIND = 0.2
"""Seconds that a cancelled handler has to end, before it is left behind."""
_USES_ASYNCIO = (
    'the handler uses asyncio, but was run on Trio; put event_loop = "asyncio" at the top of the '
    "config file, or in a program, call ffscan.aio.run_scanners"
)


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
    results: list[Result] = []
    batch = CallGroup[T](
        ctx,
        seconds,
        on_result=lambda _, result: results.append(result),
        on_end=lambda _: on_end() if on_end else None,
    )
    await batch.call(handler, [item])
    [result] = results
    if isinstance(result, Exception):
        raise result
    return result


class CallGroup(Generic[T]):
    """Calls of a handler that start together, and so share one waiting task and one timeout.

    Each is as `call_handler` describes. As soon as its handler has ended or is left behind, an
    item goes to `on_result`, or to `on_cancel` if the batch was cancelled first. No callback may
    raise.
    """

    def __init__(
        self,
        ctx: ScanContext,
        seconds: float,
        *,
        on_result: Callable[[T, Result], object],
        on_cancel: Callable[[T], object] = lambda _: None,
        on_end: Callable[[T], object],
    ) -> None:
        self._ctx = ctx
        self._handlers = handlers_of(ctx)
        self._seconds = seconds
        self._on_result = on_result
        self._on_cancel = on_cancel
        self._on_end = on_end
        self._timeout = trio.move_on_after(seconds)
        self._awaited: dict[_HandlerCall, T] = {}
        self._caller: trio.lowlevel.Task | None = None
        self._was_stopped = False
        self._has_timed_out = False
        self._error: BaseException | None = None

    async def call(self, handler: Callable[..., Any], items: Iterable[T]) -> None:
        """Call the handler with all items at once, and wait until each has been reported."""
        assert self._handlers.nursery is not None
        for item in items:
            call = _HandlerCall(self._handlers)
            self._handlers.nursery.start_soon(self._run, call, handler, item, name="handler")
            self._awaited[call] = item
        try:
            with self._timeout:
                await self._wait()
        finally:
            if self._awaited:
                with trio.move_on_after(_UNWIND, shield=True):
                    await self._wait()
            for call in list(self._awaited):
                self._handlers.left_behind += 1
                self._report(call, None)
        if self._error is not None:
            raise self._error

    async def _run(self, call: "_HandlerCall", handler: Callable[..., Any], item: T) -> None:
        """The handler's task. An error that escaped from it would end all other handlers."""
        await call.run(handler, self._ctx, item)
        self._on_end(item)
        if call not in self._awaited:
            self._handlers.left_behind -= 1
            return
        try:
            result = None if self._was_stopped else call.result()
        except BaseException as error:  # Such as Ctrl-C, which is the caller's to raise.
            result, self._error = None, error
            self._stop()
            self._wake()
        self._report(call, result)
        if not self._awaited:
            self._wake()

    def _report(self, call: "_HandlerCall", result: Result) -> None:
        item = self._awaited.pop(call)
        if self._has_timed_out:
            self._on_result(item, call.timeout_error(self._seconds))
        elif self._was_stopped:
            self._on_cancel(item)
        else:
            self._on_result(item, result)

    async def _wait(self) -> None:
        """Park by hand, so that once this is cancelled, no handler takes another step."""
        if self._awaited:
            self._caller = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    def _wake(self) -> None:
        caller, self._caller = self._caller, None
        if caller is not None:
            trio.lowlevel.reschedule(caller)

    def _stop_waiting(self, _: object) -> trio.lowlevel.Abort:
        self._caller = None
        self._stop()
        return trio.lowlevel.Abort.SUCCEEDED

    def _stop(self) -> None:
        if not self._was_stopped:
            self._was_stopped = True
            self._has_timed_out = trio.current_time() >= self._timeout.deadline
            for call in self._awaited:
                call.scope.cancel()


class _HandlerCall:
    """One call of a handler, on whichever loop or thread it needs."""

    _outcome: str | Again | None = None
    _error: BaseException | None = None
    _has_begun = False
    _seat: "_Seat | None" = None

    def __init__(self, handlers: Handlers) -> None:
        self.scope = trio.CancelScope()
        self._handlers = handlers
        self._calls = Calls()

    async def run(self, handler: Callable[..., Any], ctx: ScanContext, item: object) -> None:
        """Return once the handler has really ended, or the run is over. It never raises."""
        CALLS.set(self._calls)
        try:
            with self.scope:
                if self.scope.cancel_called:
                    await trio.lowlevel.checkpoint()
                result = await self._result_of(handler, ctx, item)
                await _require_work(result, self._calls)
                if isinstance(result, str | Again):
                    self._outcome = result
            if self._seat and self._seat.is_taken:
                await self._seat.wait_until_free()
        except BaseException as error:
            self._error = error

    def result(self) -> Result:
        return self._outcome if self._error is None else as_failure(self._error)

    def timeout_error(self, seconds: float) -> Exception:
        if self._has_begun:
            return TimeoutError(f"the handler took longer than handler_timeout ({seconds:g} s)")
        return SetupError(
            f"the handler could not begin within handler_timeout ({seconds:g} s); let the process "
            "start more threads, or see that its event loop is running and not blocked"
        )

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
                raise SetupError(_USES_ASYNCIO) from error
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
        except Exception as error:
            if not self._handlers.other_loop and needs_trio(error):  # It has called asyncio.run.
                raise SetupError(_USES_ASYNCIO) from error
            raise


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
    if result is Again:
        raise ConfigError("the handler returned Again with no time; return Again(after=seconds)")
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
