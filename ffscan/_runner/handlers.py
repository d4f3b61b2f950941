"""Calling users' handlers, so that one that fails or hangs affects only its own item.

A thread cannot be cancelled, and a nursery waits for every task in it. So each handler runs in a
Trio system task, which belongs to no nursery of the run and can be left behind.
"""

import contextvars
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio

from ffscan._checks import is_async
from ffscan._errors import ConfigError
from ffscan._runner.again import Again
from ffscan._runner.context import ScanContext
from ffscan._runner.failures import as_failure

T = TypeVar("T")

MAX_THREADS = 1000
"""The most plain handlers at once, including those that were left behind."""
_UNWIND = 0.2
"""Seconds that a cancelled handler has to end, before it is left behind."""


class SetupError(ConfigError):
    """A handler has failed because this process is set up wrongly. It uses up no attempt."""


@attrs.define
class _Threads:
    """What the handlers of one `trio.run` have in common."""

    limiter: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(MAX_THREADS))
    left_behind: int = 0
    go_between: Callable[..., Awaitable[object]] | None = None


_THREADS = trio.lowlevel.RunVar[_Threads]("ffscan's handler threads")


def _threads() -> _Threads:
    try:
        return _THREADS.get()
    except LookupError:
        _THREADS.set(_Threads())
        return _THREADS.get()


def handlers_left_behind() -> int:
    """How many handlers were cancelled and still run. `trio.run` waits for them at its end."""
    return _threads().left_behind


def call_handlers_through(go_between: Callable[..., Awaitable[object]]) -> None:
    """For the rest of this `trio.run`, let `await go_between(handler, ctx, item)` call each."""
    _threads().go_between = go_between


async def call_handler(
    handler: Callable[[ScanContext, T], object],
    ctx: ScanContext,
    item: T,
    seconds: float,
    *,
    on_end: Callable[[], object] | None = None,
) -> str | Again | None:
    """Return the text or the `Again` that the handler returns, if any, or raise its failure.

    A plain function runs in a thread, and if it returns an awaitable, that is awaited.

    After `seconds` the handler is cancelled, and has failed with `TimeoutError` whatever it does
    next. Cancelling this call cancels it too. In both cases a handler that does not end within a
    moment is left behind. `on_end` is called exactly once, when it has really ended, and must
    not raise.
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
    has_ended = False
    _was_stopped = False
    _caller: trio.lowlevel.Task | None = None
    _is_left_behind = False
    _lent_thread = False

    def __init__(self, on_end: Callable[[], object] | None) -> None:
        self._on_end = on_end
        self.scope = trio.CancelScope()

    def start(self, handler: Callable[..., Any], ctx: ScanContext, item: object) -> None:
        context = contextvars.copy_context()
        trio.lowlevel.spawn_system_task(
            self._run, handler, ctx, item, name="handler", context=context
        )

    def failure(self, seconds: float) -> Exception | None:
        """Why it failed, given that only its timeout of `seconds` can have stopped it."""
        if self._was_stopped:
            return TimeoutError(f"the handler took longer than handler_timeout ({seconds:g} s)")
        return None if self.error is None else as_failure(self.error)

    def cancel(self) -> None:
        self._was_stopped = True
        self.scope.cancel()

    async def _run(self, handler: Callable[..., Any], ctx: ScanContext, item: object) -> None:
        """The handler's task. An error that escaped from it would crash Trio."""
        try:
            with self.scope:
                if self.scope.cancel_called:
                    await trio.lowlevel.checkpoint()
                if go_between := _threads().go_between:
                    result = await go_between(handler, ctx, item)
                elif is_async(handler):
                    result = await handler(ctx, item)
                else:
                    result = await call_in_thread(handler, ctx, item)
                    if inspect.isawaitable(result):
                        result = await result
                if isinstance(result, str | Again):
                    self.outcome = result
        except BaseException as error:
            self.error = error
        self.has_ended = True
        if self._caller is not None:
            trio.lowlevel.reschedule(self._caller)
        if self._is_left_behind:
            _threads().left_behind -= 1
        if self._lent_thread:
            limiter = trio.to_thread.current_default_thread_limiter()
            limiter.total_tokens = max(1, limiter.total_tokens - 1)
        on_end, self._on_end = self._on_end, None  # Keeping it would make a reference cycle.
        if on_end is not None:
            on_end()

    async def wait(self) -> None:
        self._caller = trio.lowlevel.current_task()
        await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    def _stop_waiting(self, _: object) -> trio.lowlevel.Abort:
        self._caller = None
        self._was_stopped = True
        return trio.lowlevel.Abort.SUCCEEDED

    async def stop(self) -> None:
        """Cancel the handler, and leave it behind if it does not end."""
        if self.has_ended:
            return
        self.cancel()
        with trio.move_on_after(_UNWIND, shield=True):
            await self.wait()
        if not self.has_ended:
            self._leave_behind()

    def _leave_behind(self) -> None:
        threads = _threads()
        threads.left_behind += 1
        self._is_left_behind = True
        # It probably holds one of Trio's 40 threads, which healthy handlers need.
        if threads.left_behind <= MAX_THREADS:
            trio.to_thread.current_default_thread_limiter().total_tokens += 1
            self._lent_thread = True


async def call_in_thread(handler: Callable[..., Any], ctx: ScanContext, item: object) -> object:
    """Return what a plain handler returns, which may be awaitable."""
    # Trio refuses a function that returns a coroutine, so the result travels in a list.
    (result,) = await trio.to_thread.run_sync(
        lambda: [handler(ctx, item)], limiter=_threads().limiter
    )
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise ConfigError("the handler made a generator, and so did no work; remove its yield")
    return result
