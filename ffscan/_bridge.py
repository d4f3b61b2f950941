"""Trio on a thread of its own, for callers that use asyncio or no event loop at all."""

import collections
import contextlib
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

import trio

from ffscan._io.faults import client_closed
from ffscan._tasks import Owner, own_threads, refuse_gevent

T = TypeVar("T")

_MOST_AHEAD = 8
"""Pages. A trip between threads costs as much as a small page, so they go over in batches."""


class Bridge:
    """A Trio run that takes work from other threads, from when it has `started` until `close`.

    A forked child has no such run. There it refuses work, and there is nothing to close.

    Given a `nursery`, it starts no run of its own, and takes work there until that nursery ends.
    """

    def __init__(self, nursery: trio.Nursery | None = None) -> None:
        refuse_gevent()
        self.owner = Owner()
        self.started = Future[None]()
        self.ended = Future[None]()
        self._is_closed = False
        self._closing = threading.Lock()
        """Work that has found the bridge open must reach Trio before the order to close does."""
        if nursery is None:
            self._thread = threading.Thread(target=self._run, name="ffscan", daemon=True)
            self._thread.start()
        else:
            self._thread = threading.current_thread()
            self._take_work_into(nursery)

    def _run(self) -> None:
        try:
            trio.run(self._serve)
        except BaseException as error:
            self.ended.set_exception(error)
            if not self.started.done():
                self.started.set_exception(error)
        else:
            self.ended.set_result(None)

    async def _serve(self) -> None:
        with own_threads():
            async with trio.open_nursery() as nursery:
                self._take_work_into(nursery)
                await trio.sleep_forever()

    def _take_work_into(self, nursery: trio.Nursery) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._nursery = nursery
        self.started.set_result(None)

    @property
    def is_this_thread(self) -> bool:
        return self._thread is threading.current_thread()

    @property
    def _has_lost_its_threads(self) -> bool:
        """Python's exit and a fork both stop the other threads, perhaps within a lock."""
        return sys.is_finalizing() or self.owner.is_elsewhere

    def soon(self, action: Callable[..., object], *args: object) -> None:
        """Have Trio call `action`, which must not raise. Actions keep their order."""
        if self.owner.is_elsewhere:
            return
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(action, *args)

    def start(self, work: Callable[[], Awaitable[T]]) -> "Crossing[T]":
        """Run `work` as a Trio task. Raises `Error` once the bridge is closed."""
        self.owner.require()
        crossing = Crossing(self, work)
        with self._closing:
            if self._is_closed:
                raise client_closed()
            self.soon(self._nursery.start_soon, crossing.run)
        return crossing

    def hold_open(
        self, make: Callable[[], contextlib.AbstractAsyncContextManager[T]]
    ) -> "tuple[Future[T], Crossing[None]]":
        """Enter `make()` on Trio. Returns what it gives, and the crossing to cancel to leave it."""
        entered = Future[T]()

        async def hold() -> None:
            async with make() as value:
                entered.set_result(value)
                await trio.sleep_forever()

        def pass_on_failure(result: Future[None]) -> None:
            if not entered.done():
                entered.set_exception(result.exception())

        holder = self.start(hold)
        holder.result.add_done_callback(pass_on_failure)
        return entered, holder

    def close(self) -> None:
        """Cancel all work. It has `ended` when that work has unwound."""
        if self._has_lost_its_threads:
            return
        with self._closing:
            self._is_closed = True
        self.started.add_done_callback(self._cancel_all)

    def _cancel_all(self, started: Future[None]) -> None:
        if not started.exception():
            self.soon(self._nursery.cancel_scope.cancel)

    def join(self) -> None:
        """Block until the thread has ended, unless it is this thread or is gone already."""
        if not self._has_lost_its_threads and not self.is_this_thread:
            self._thread.join()


class Crossing(Generic[T]):
    """One piece of work on a bridge."""

    def __init__(self, bridge: Bridge, work: Callable[[], Awaitable[T]]) -> None:
        self.result = Future[T]()
        """Done when the work has really ended. If it was cancelled, it says that all is closed."""
        self.was_cancelled = False
        self._bridge = bridge
        self._work = work
        self._scope = trio.CancelScope()

    async def run(self) -> None:
        try:
            with self._scope:
                self.result.set_result(await self._work())
        except BaseException as error:
            if BaseExceptionGroup("", [error]).subgroup(trio.Cancelled):
                raise
            self.result.set_exception(error)
        finally:
            if not self.result.done():
                self.was_cancelled = True
                self.result.set_exception(client_closed())

    def cancel(self) -> None:
        self._bridge.soon(self._scope.cancel)


class ReadAhead(Generic[T]):
    """Trio's pages for another thread, which waits for `next_page` and then calls `take`.

    It reads one page ahead at first, and a few more as the other thread keeps coming back.
    """

    def __init__(self, bridge: Bridge, pages: AsyncIterator[T]) -> None:
        self._bridge = bridge
        self._queue = collections.deque([Future[T | None]()])
        """The last of them is the page that is being read."""
        self._taken = 0
        self._room: trio.Event | None = None
        """What the reader waits for, while it is far enough ahead."""
        self.reader = bridge.start(lambda: self._read(pages))
        self.reader.result.add_done_callback(self._hand_over_the_end)

    @property
    def next_page(self) -> Future[T | None]:
        self._bridge.owner.require()
        return self._queue[0]

    def take(self) -> T | None:
        """Return the next page, or None at the end, or raise the error that ended the pages."""
        page = self.next_page.result()
        if page is not None:
            self._queue.popleft()
            self._taken += 1
            if (room := self._room) is not None:
                self._bridge.soon(room.set)
        return page

    async def _read(self, pages: AsyncIterator[T]) -> None:
        async for page in pages:
            awaited = self._queue[-1]
            self._queue.append(Future())
            awaited.set_result(page)
            while self._is_far_ahead():
                self._room = trio.Event()
                if self._is_far_ahead():  # A page may have been taken before there was an event.
                    await self._room.wait()
                self._room = None

    def _is_far_ahead(self) -> bool:
        return len(self._queue) > min(_MOST_AHEAD, 1 + self._taken // 4)

    def _hand_over_the_end(self, ending: Future[None]) -> None:
        if error := ending.exception():
            self._queue[-1].set_exception(error)
        else:
            self._queue[-1].set_result(None)
