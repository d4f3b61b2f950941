"""One node's queue of requests. Whatever all tasks have put in it goes out together."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import trio

from ffscan._errors import NodeError, ServerError
from ffscan._io import faults
from ffscan._io.batch import Replies
from ffscan._io.connection import Connection, Link, pack
from ffscan._io.gauge import Gauge
from ffscan._io.nodes import Nodes
from ffscan._io.touching import IS_USE, count_uses
from ffscan.state._budget import LEAST_BYTES, USUAL_BYTES

T = TypeVar("T")

_MAX_FLUSH = 500
"""Requests are joined up to this many commands. More gains little, and others wait longer."""
_IDLE_LIFE = 120
"""Seconds after which an unused connection is closed, so that departed nodes leave none open."""
(_TIME,) = pack([("TIME",)])


@attrs.define(eq=False)
class _Request:
    """The packed commands of one task, which waits for their replies."""

    packed: bytes
    count: int
    wants_time: bool
    is_use: bool
    waiter: trio.lowlevel.Task | None
    """None once the task has been answered or cancelled."""
    replies: Replies = attrs.field(init=False)

    def answer(self, replies: Replies) -> None:
        if self.waiter:
            self.replies = replies
            trio.lowlevel.reschedule(self.waiter)
            self.waiter = None

    def withdraw(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self.waiter = None
        return trio.lowlevel.Abort.SUCCEEDED


class Outbox:
    """The queue for one address. A task must call `run` to have it flushed."""

    def __init__(
        self,
        connection: Connection,
        address: str,
        gauge: Gauge,
        *,
        lender: Callable[[], Nodes | None],
        surveyed: Callable[[], str | None],
    ) -> None:
        self._connection = connection
        self._gauge = gauge
        self._lender = lender
        self._surveyed = surveyed
        """Tells which process the latest survey has found at this address, if any."""
        self._process = surveyed()
        self._may_borrow = True
        """Until its own connection is opened: a change of link restarts member cursors."""
        self._address = address
        self._queue: collections.deque[_Request] = collections.deque()
        self._idle_flusher = trio.lowlevel.ParkingLot()

    async def send(self, packed: bytes, count: int, *, clock: bool) -> Replies:
        """Return the `count` replies. If the connection fails, each of them is that error.

        Cancelling withdraws commands that are still queued. Those on their way still run.
        """
        request = _Request(packed, count, clock, IS_USE.get(), trio.lowlevel.current_task())
        self._queue.append(request)
        if self._idle_flusher:
            self._idle_flusher.unpark()
        await trio.lowlevel.wait_task_rescheduled(request.withdraw)
        return request.replies

    async def run(self) -> None:
        """Flush the queue until cancelled. Then close the connection and fail what is left."""
        try:
            while True:
                if requests := self._take():
                    await self._flush(requests)
                else:
                    await self._wait_for_requests()
        finally:
            self._connection.close()
            self._fail_queue(self._closed())

    async def _wait_for_requests(self) -> None:
        with trio.move_on_after(_IDLE_LIFE) as idle:
            await self._idle_flusher.park()
        if idle.cancelled_caught and not self._queue:
            self._connection.close()
            self._may_borrow = True
            await self._idle_flusher.park()

    def _take(self) -> list[_Request]:
        requests: list[_Request] = []
        count, room = 0, min(USUAL_BYTES, self._gauge.turn)
        while self._queue:
            if requests and (count + self._queue[0].count > _MAX_FLUSH or room <= 0):
                break
            if requests and self._queue[0].is_use != requests[0].is_use:
                break
            request = self._queue.popleft()
            if request.waiter:
                requests.append(request)
                count += request.count
                room -= len(request.packed)
        return requests

    async def _flush(self, requests: list[_Request]) -> None:
        preamble = [_TIME] if any(request.wants_time for request in requests) else []
        packed = b"".join(preamble + [request.packed for request in requests])
        count = len(preamble) + sum(request.count for request in requests)

        def exchange(link: Link) -> tuple[list[Any], str]:
            return link.exchange(packed, count), link.name

        bounded = self._gauge.bound(exchange) if len(packed) > LEAST_BYTES else exchange

        def talk(link: Link) -> tuple[list[Any], str]:
            count_uses(link, requests[0].is_use)
            return bounded(link)

        self._follow_surveys()
        try:
            values, link_name = await self._converse(talk)
        except NodeError as error:
            self._fail(requests, error)
            # Those behind would only wait out the same timeout, one flush after another.
            self._fail_queue(error)
            return
        except ServerError as error:  # It has refused CLIENT NO-TOUCH OFF. The node is well.
            self._fail(requests, error)
            return
        except BaseException:
            self._fail(requests, self._closed())
            raise
        if _is_read_only(values[-1]):
            self._connection.close()  # The name may lead to the new primary by now.
            self._may_borrow = False
        start = len(preamble)
        for request in requests:
            own_values = values[start : start + request.count]
            time_reply = values[0] if request.wants_time else None
            request.answer(Replies(own_values, self._address, link_name, time_reply))
            start += request.count

    def _follow_surveys(self) -> None:
        """Hang up if the address now leads to another process. The old one may still be running."""
        process = self._surveyed()
        if process and process != self._process:
            self._connection.close()
            self._process = process

    async def _converse(self, talk: Callable[[Link], T]) -> T:
        """A node with little room is spared a second connection, if a scan has one to it."""
        if self._may_borrow and self._gauge.is_cramped and (nodes := self._lender()):
            return await nodes.converse(self._address, talk)
        self._may_borrow = False
        return await self._connection.converse(talk)

    def _fail(self, requests: list[_Request], error: ServerError) -> None:
        for request in requests:
            time_reply = error if request.wants_time else None
            request.answer(Replies([error] * request.count, self._address, "", time_reply))

    def _fail_queue(self, error: NodeError) -> None:
        self._fail(list(self._queue), faults.never_sent(error))
        self._queue.clear()

    def _closed(self) -> NodeError:
        return NodeError("the client was closed", code=faults.LOST, node=self._address)


def _is_read_only(reply: Any) -> bool:
    """Whether a command, or a script in its transaction, has met a replica."""
    result = reply[0] if isinstance(reply, list) and reply else reply
    return isinstance(result, NodeError) and result.code == "READONLY"
