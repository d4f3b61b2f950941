"""Threads for blocking work that end with their owner. Trio's own linger for ten seconds."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import outcome

_Work = Callable[[], Any]
_Deliver = Callable[[outcome.Outcome[Any]], object]
_Inbox = queue.SimpleQueue[tuple[_Work, _Deliver] | None]


class DaemonThreads:
    """As many threads as have been needed at once. One thread at a time may use it.

    They are daemons, unlike those of a `ThreadPoolExecutor`, so none keeps Python from exiting.
    """

    def __init__(self) -> None:
        self.users = 0
        self._threads: dict[_Inbox, threading.Thread] = {}
        self._idle: list[_Inbox] = []

    def start_thread_soon(self, work: _Work, deliver: _Deliver) -> None:
        """Call `work` in a thread, and then `deliver` with its outcome, as Trio's namesake does."""
        inbox = self._idle.pop() if self._idle else self._add_thread()
        inbox.put((work, deliver))

    def make_room(self) -> None:
        """End the idle threads, so that others can be started. One thread always stays."""
        while self._idle and len(self._threads) > 1:
            inbox = self._idle.pop()
            del self._threads[inbox]
            inbox.put(None)

    def close(self) -> None:
        """End the idle threads. A busy one, in a name lookup say, ends when its work does."""
        for inbox in self._threads:
            inbox.put(None)
        for inbox in self._idle:
            # It may be waiting for us, if the garbage collector ran there and closed a scan.
            self._threads[inbox].join(timeout=1)

    def _add_thread(self) -> _Inbox:
        inbox = _Inbox()
        thread = threading.Thread(target=self._serve, args=[inbox], name="ffscan I/O", daemon=True)
        thread.start()
        self._threads[inbox] = thread
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        for work, deliver in iter(inbox.get, None):
            result = outcome.capture(work)
            self._idle.append(inbox)  # First, so that the next work finds this thread.
            deliver(result)
            del work, deliver, result
