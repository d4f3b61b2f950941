"""Helpers for Trio tasks and threads."""

import contextlib
import functools
import itertools
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import outcome
import trio

from ffscan._errors import Error, NodeError
from ffscan._text import log
from ffscan._workers import DaemonThreads

T = TypeVar("T")

JITTER = random.Random()
"""The source of every pause's jitter. A simulated run seeds it."""

_WORKERS = trio.lowlevel.RunVar[DaemonThreads | None]("the threads of in_thread", default=None)


def require_trio() -> None:
    """Raise `RuntimeError`, with the cure, under any other event loop. See also `refuse_gevent`."""
    refuse_gevent()
    if not trio.lowlevel.in_trio_run():
        raise RuntimeError(
            "this call needs Trio; under asyncio, use the one of the same name in ffscan.aio, "
            "such as ffscan.aio.connect, ffscan.aio.scan or ffscan.aio.run_scanners"
        )


def refuse_gevent() -> None:
    """Raise `Error` if gevent has replaced a part of Python on which Trio or its threads depend."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and any(map(monkey.is_module_patched, ["threading", "queue", "socket", "select"])):
        raise Error(
            "gevent has monkey-patched this process, and ffscan needs Python's own threads, "
            "queues, sockets and select; use ffscan in a process that is not patched, such as the "
            "ffscan command in a subprocess"
        )


class Owner:
    """The process that made something with threads or sockets.

    A forked child has none of the threads, and whatever it does to a socket reaches its parent.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_elsewhere(self) -> bool:
        """Whether this process has only inherited the thing, and so must not even close it."""
        return self._pid != os.getpid()

    def require(self) -> None:
        """Raise `Error` in any other process."""
        if self.is_elsewhere:
            raise Error(
                f"this client or scan was opened in process {self._pid} and inherited through "
                "fork, so its threads and connections are not here; open a new one after the fork"
            )


@contextlib.asynccontextmanager
async def open_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery from which a single error comes out bare, not as a group of one."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        # Tasks that share a connection meet the same failure at the same moment.
        if len(group.exceptions) > 1 and not all(isinstance(e, Error) for e in group.exceptions):
            raise
        error = group.exceptions[0]
    else:
        return
    # Raising it here must not replace its context, nor keep it alive through this frame.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


@contextlib.asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """Like `open_nursery`, for tasks that are cancelled when the block ends."""
    async with open_nursery() as nursery:
        yield nursery
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def shielded_background() -> AsyncIterator[trio.Nursery]:
    """Like `background`, but a cancellation from outside reaches only the block, not its tasks.

    So the tasks keep serving the block's clean-up code, and are cancelled once that has ended.
    """

    async def host(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        async with open_nursery() as nursery:
            nursery.cancel_scope.shield = True
            task_status.started(nursery)
            await trio.sleep_forever()

    async with open_nursery() as outer:
        with trio.CancelScope(shield=True):
            inner = await outer.start(host)
        assert isinstance(inner, trio.Nursery)
        try:
            yield inner
        finally:
            inner.cancel_scope.cancel()


async def for_each(
    items: Sequence[T], work: Callable[[T], Awaitable[object]], *, at_once: int
) -> None:
    """Work through `items`, several at a time.

    After an error no more are begun. Those under way finish, and the first error is raised.
    """
    queue = iter(items)
    errors: list[Exception] = []

    async def worker() -> None:
        try:
            for item in queue:
                await work(item)
                if errors:
                    break
        except Exception as error:
            errors.append(error)

    if items:
        async with open_nursery() as nursery:
            for _ in range(min(at_once, len(items))):
                nursery.start_soon(worker)
    if errors:
        raise errors[0]


class Throttle:
    """Lets a few tasks at a time work on one server.

    When that many have met a `NodeError` in a row, those in the queue get it too. They would
    only wait out the same timeout, a few at a time.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._room = trio.Semaphore(size)
        self._misses = 0
        self._outage: NodeError | None = None

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """Wait for a place, and hold it for the block."""
        earlier = self._outage
        async with self._room:
            if self._outage and self._outage is not earlier:
                raise self._outage.with_traceback(None)
            try:
                yield
            except NodeError as error:
                self._misses += 1
                if self._misses >= self._size:
                    self._outage = error
                raise
            self._misses = 0


async def acquire(lock: trio.StrictFIFOLock | trio.Semaphore) -> None:
    """Take a lock that is free without a trip through the scheduler."""
    with contextlib.suppress(trio.WouldBlock):
        lock.acquire_nowait()
        return
    await lock.acquire()


async def in_thread(
    work: Callable[[], T], *, interrupt: Callable[[], object], grace: float = 0.25
) -> T:
    """Run `work` in a thread. If cancelled, call `interrupt` and wait a moment for it to end.

    A thread that outlasts `grace`, in a name lookup say, is left to clean up after itself.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    token = trio.lowlevel.current_trio_token()
    done = trio.Event()
    results: list[outcome.Outcome[T]] = []

    def deliver(result: outcome.Outcome[T]) -> None:
        results.append(result)
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    for misses in itertools.count(1):
        try:
            (_WORKERS.get() or trio.lowlevel).start_thread_soon(work, deliver)
            break
        except RuntimeError:
            await trio.sleep(pause_for_a_thread(misses))
    try:
        await done.wait()
    except BaseException:
        interrupt()
        with trio.move_on_after(grace, shield=True):
            await done.wait()
        raise
    return results.pop().unwrap()


@contextlib.contextmanager
def own_threads() -> Iterator[None]:
    """While any such block is open, `in_thread` keeps threads apart from Trio's shared ones.

    Else handlers could take the last threads there are, and then wait for a client that has none.
    """
    workers = _WORKERS.get() or DaemonThreads()
    _WORKERS.set(workers)
    workers.users += 1
    try:
        yield
    finally:
        workers.users -= 1
        if not workers.users:
            _WORKERS.set(None)
            workers.close()


async def run_in_thread(work: Callable[[], T], limiter: Any = None) -> T:
    """`trio.to_thread.run_sync`, which waits for a thread, and abandons it if cancelled."""
    misses = 0
    while True:
        try:
            result = await trio.to_thread.run_sync(
                outcome.capture, work, abandon_on_cancel=True, limiter=limiter
            )
        except RuntimeError:  # It is not one of `work`, whose errors are captured.
            misses += 1
            if workers := _WORKERS.get():
                workers.make_room()
            await trio.sleep(pause_for_a_thread(misses))
        else:
            return result.unwrap()


def pause_for_a_thread(misses: int) -> float:
    """Seconds to wait after so many threads in a row could not be started."""
    _warn_of_threads(minute=time.monotonic() // 60)
    return back_off(misses)


@functools.lru_cache(maxsize=1)
def _warn_of_threads(minute: float) -> None:
    log.warning(
        "no more threads can be started, so work is waiting for one; "
        "raise the limit on threads or memory, or lower concurrency"
    )


def back_off(misses: int) -> float:
    """Seconds to wait after so many failures in a row. Jittered, so that clients spread out."""
    if not misses:
        return 0
    longest = min(0.5, 0.005 * 2.0 ** min(misses, 10))
    return JITTER.uniform(0.5, 1) * longest
