"""The real transport: one socket for each connection, worked from a thread."""

import contextlib
import functools
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import hiredis
import redis
import trio

from ffscan._errors import Error, NodeError
from ffscan._io import faults
from ffscan._io.connection import Link, Transport
from ffscan._io.dialling import Line, line_to
from ffscan._io.endpoint import Endpoint
from ffscan._tasks import Owner, acquire, in_thread
from ffscan.state._topology import SOCKET_MARK

T = TypeVar("T")

_SLOWEST = 1 << 16
"""Bytes a second. A reply has the timeout, and as long again as its bytes take at this rate."""
_IDLE = 0.05
"""Seconds of silence after which the server may have hung up unnoticed."""


class SocketConnection:
    """Connects on demand. Whoever holds a cursor must compare `Link.name`, or the process."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        self.address = address
        self._endpoint = endpoint
        self._lock = trio.StrictFIFOLock()
        self._link: SocketLink | None = None
        self._owner = Owner()

    async def converse(self, talk: Callable[[Link], T]) -> T:
        """Let `talk` have the socket, in one trip to a thread.

        Cancelling hangs up, which ends the thread at once. The commands may still run.
        """
        self._owner.require()
        await acquire(self._lock)
        try:
            if self._link is None or self._link.has_gone_stale():
                self.close()
                self._link = SocketLink(self._endpoint, self.address)
            return await in_thread(functools.partial(talk, self._link), interrupt=self.close)
        finally:
            self._lock.release()

    def close(self) -> None:
        if self._link and not self._owner.is_elsewhere:
            self._link.hang_up()
            self._link = None


class SocketLink(Link):
    """A redis-py connection that another thread can interrupt, once it has been dialled.

    Replies are read in bulk with hiredis, which is faster than `read_response` and keeps in step
    with the server after any error reply.
    """

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        self.name = SOCKET_MARK + uuid.uuid4().hex
        """Names the socket, and with it one server process."""
        self.address = address
        self._endpoint = endpoint
        self._replies = hiredis.Reader(
            replyError=functools.partial(faults.from_reply, address), notEnoughData=...
        )
        self._line: Line | None = None
        self._last_used = time.monotonic()
        self._guard = threading.Lock()  # for the three below
        self._duplicate: socket.socket | None = None
        self._working = self._hung_up = False

    def has_gone_stale(self) -> bool:
        """Whether it has failed, or the server has closed it when idle, as `timeout` makes it."""
        if self._hung_up:
            return True
        if self._duplicate is None or time.monotonic() - self._last_used < _IDLE:
            return False
        try:
            self._duplicate.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def hang_up(self) -> None:
        """End the link for good, and wake the thread that waits on it. Any thread may call this."""
        with self._guard:
            self._hung_up = True
            if self._duplicate:
                with contextlib.suppress(OSError):
                    self._duplicate.shutdown(socket.SHUT_RDWR)
                self._duplicate.close()
            if self._line and not self._working:
                self._line.disconnect()  # type: ignore[no-untyped-call]

    def exchange(self, packed: bytes, count: int) -> list[Any]:
        """Send packed commands and read `count` replies. An error reply is returned, not raised."""
        if not count:
            return []
        sent = answered = False
        with self._guard:
            self._working = True
        try:
            if self._hung_up:  # redis-py would connect again, perhaps to another process.
                raise ConnectionAbortedError
            line = self._line or self._log_in()
            sent = True
            line.send_packed_command([packed], check_health=False)  # type: ignore[no-untyped-call]
            values = self._read(line.stream, count)
            answered = True
            return values
        except (OSError, UnicodeError, redis.RedisError, hiredis.HiredisError) as error:
            failure: Error = faults.from_exception(self.address, error, self._endpoint, sent=sent)
        finally:
            self._last_used = time.monotonic()
            with self._guard:
                self._working = False
            if self._hung_up or not answered:
                self.hang_up()
        raise failure  # Out here it is chained to nothing that could quote a password.

    def _read(self, stream: socket.socket, count: int) -> list[Any]:
        values: list[Any] = []
        timeout = self._endpoint.timeout
        deadline = time.monotonic() + timeout
        data = _receive(stream)
        while data:
            replies = self._parse(data)
            values += replies
            if len(values) > count or (len(values) == count and self._replies.has_data()):
                raise hiredis.ProtocolError("more replies than commands")
            if len(values) == count:
                return values
            now = time.monotonic()
            if replies:
                deadline = now + timeout
            else:
                deadline += len(data) / _SLOWEST
            data = _receive_within(stream, deadline - now, timeout)
        # A server that turns a client away says why before it hangs up, and has run nothing.
        match values:
            case [NodeError(code="NOAUTH" | "DENIED" | faults.UNREACHABLE) as reason, *_]:
                raise faults.without_words(reason)
        raise BrokenPipeError

    def _parse(self, data: bytes) -> list[Any]:
        """The replies that `data` completes."""
        self._replies.feed(data)
        try:
            return list(iter(self._replies.gets, ...))
        except (TypeError, ValueError, MemoryError):  # such as a map with a list for a key
            raise hiredis.ProtocolError("no Python value") from None

    def _log_in(self) -> Line:
        line = self._line = line_to(self._endpoint, self.address, self._keep_duplicate)
        try:
            line.connect()  # type: ignore[no-untyped-call]
        except (redis.InvalidResponse, TypeError):
            raise hiredis.ProtocolError("no reply to a login") from None
        return line

    def _keep_duplicate(self, stream: socket.socket) -> None:
        """Keep a second descriptor: shutting it down wakes this thread, where closing would not."""
        with self._guard:
            if self._hung_up:
                stream.close()
                raise ConnectionAbortedError
            self._duplicate = stream.dup()
            self._duplicate.setblocking(False)


SOCKETS: Transport = SocketConnection


def _receive(stream: socket.socket) -> bytes:
    """The next bytes, or none if the server has hung up."""
    try:
        return stream.recv(1 << 18)
    except ConnectionResetError:
        return b""


def _receive_within(stream: socket.socket, seconds: float, usual_timeout: float) -> bytes:
    if seconds >= usual_timeout:
        return _receive(stream)
    if seconds > 0:
        stream.settimeout(seconds)
        with contextlib.suppress(TimeoutError):
            data = _receive(stream)
            stream.settimeout(usual_timeout)
            return data
    raise faults.SlowReplyError
