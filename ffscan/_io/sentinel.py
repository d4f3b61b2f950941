"""Finding the primary through sentinels, and keeping commands away from any other server.

`Sentinels.connection` is a transport that refuses to talk to a server unless the sentinels have
just named it. To the router and the scan a demoted primary is then a node that cannot be reached,
so they ask for a survey, which finds the new one. `state/_sentinels.py` decides whom to believe.
"""

import contextlib
import math
import threading
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import attrs
import trio

from ffscan._errors import AccessError, ConfigError, Error, NodeError, ServerError
from ffscan._io import faults
from ffscan._io.connection import Connection, Link, Transport
from ffscan._io.endpoint import Endpoint
from ffscan._tasks import acquire, shielded_background
from ffscan._text import log, printable
from ffscan.state._replies import MalformedReplyError, raise_first_error
from ffscan.state._sentinels import Opinion, parse_fields, parse_opinion, questions, verdict

T = TypeVar("T")

_MAX_AGE = 0.25
"""Seconds for which an answer lets commands through, counted from when it was asked for."""
_ASK_EVERY = 0.1
"""Seconds. A busy client asks again before the answers are too old, and so need not wait."""
_GRACE = 0.25
"""Seconds to wait for a slow sentinel, if the others' answers are enough."""
_MEMORY = 30.0
"""Seconds for which a silent sentinel's epoch counts. Epochs start over when sentinels are new."""


@attrs.define
class _Informant:
    address: str
    connection: Connection
    busy_since: float | None = None
    asked_at: float = -math.inf
    """When the question was sent that has last been answered, or has last failed."""
    error: Error | None = None
    """Why that question failed."""
    opinion: Opinion | None = None
    opinion_at: float = -math.inf


class Sentinels:
    """The sentinels of a URL. They are all asked at once, and only while the client is in use."""

    def __init__(self, endpoint: Endpoint, transport: Transport, nursery: trio.Nursery) -> None:
        assert endpoint.sentinel
        self._endpoint = endpoint
        self._transport = transport
        self._nursery = nursery
        self._service = endpoint.sentinel.service
        self._name = repr(printable(self._service))
        their_own = attrs.evolve(
            endpoint,
            db=0,
            credentials=endpoint.sentinel.credentials,
            has_answered=threading.Event(),
        )
        self._has_answered = their_own.has_answered
        self._all = [_Informant(seed, transport(their_own, seed)) for seed in endpoint.seeds]
        self._news = trio.Event()
        self._latest = ""
        self._closed = False

    def connection(self, endpoint: Endpoint, address: str) -> Connection:
        """The `Transport` for data servers."""
        return _PrimaryConnection(self._transport(endpoint, address), address, self)

    def close(self) -> None:
        """Close the connections. Whoever waits for an answer, or asks later, gets an `Error`."""
        self._closed = True
        self._news.set()
        for each in self._all:
            each.connection.close()

    @property
    def replica_count(self) -> int:
        """The most replicas that any sentinel has said that it knows of, linked or not."""
        return max((each.opinion.replicas for each in self._all if each.opinion), default=0)

    async def primary(self, max_age: float = 0) -> tuple[str, int]:
        """The primary's address and epoch, from questions sent at most `max_age` seconds ago.

        A promotion is waited for, as long as a reply would be. Raises `NodeError` if no primary is
        confirmed or, if none has ever been, `ConfigError` for a URL that cannot work.
        """
        deadline = trio.current_time() + self._endpoint.timeout
        while (opinion := await self._hear(trio.current_time() - max_age)).promoting:
            if trio.current_time() >= deadline:
                raise self._no_primary("a failover is under way; wait for it to end")
            await trio.sleep(_ASK_EVERY)
        host, port, epoch = opinion.primary
        address = self._endpoint.locate(host, port)
        if self._latest not in ("", address):
            log.warning("the primary of %s is now %s, not %s", self._name, address, self._latest)
        self._latest = address
        return address, epoch

    async def _hear(self, since: float) -> Opinion:
        """What the sentinels say to questions that were sent no earlier than `since`."""
        while True:
            if self._closed:
                raise faults.client_closed()
            now = trio.current_time()
            self._ask_again(max(since, now - _ASK_EVERY))
            heard = [(each.opinion, each.opinion_at) for each in self._all if each.opinion]
            opinion = verdict(
                fresh=[said for said, when in heard if when >= since],
                earlier=[said for said, when in heard if when >= now - _MEMORY],
            )
            awaited = [each for each in self._all if each.asked_at < since]
            deadline = math.inf
            if opinion:
                began = (each.busy_since or now for each in awaited if not each.error)
                deadline = max(began, default=-math.inf) + _GRACE
                if now >= deadline:
                    return opinion
            elif not awaited:
                raise self._why_no_verdict()
            with trio.move_on_at(deadline):
                await self._news.wait()

    def _ask_again(self, if_before: float) -> None:
        for each in self._all:
            if each.busy_since is None and each.asked_at < if_before:
                each.busy_since = trio.current_time()
                self._nursery.start_soon(self._ask, each, each.busy_since)

    async def _ask(self, sentinel: _Informant, now: float) -> None:
        try:
            sentinel.opinion = await sentinel.connection.converse(self._question)
        except Error as error:
            sentinel.error = _as_sentinels_fault(sentinel.address, error)
        else:
            sentinel.error, sentinel.opinion_at = None, now
            self._has_answered.set()
        sentinel.asked_at, sentinel.busy_since = now, None
        self._news.set()
        self._news = trio.Event()

    def _question(self, link: Link) -> Opinion:
        replies = link.ask(*questions(self._service))
        refusal = replies[0].words if isinstance(replies[0], ServerError) else ""
        if "unknown command" in refusal:
            raise ConfigError(
                f"{link.address} is no sentinel; list the sentinels in the URL (their usual port "
                "is 26379), or start it with redis:// or rediss:// to use this server itself"
            )
        if "No such master" in refusal:
            (listed,) = link.ask(("SENTINEL", "MASTERS"))
            entries = listed if isinstance(listed, list) else []
            names = [printable(parse_fields(each).get(b"name", b"")) for each in entries[:20]]
            raise ConfigError(
                f"the sentinel {link.address} watches no service {self._name}; correct the name in "
                f"the URL (it lists {', '.join(sorted(names)) or 'none'})"
            )
        return parse_opinion(raise_first_error(replies))

    def _why_no_verdict(self) -> Error:
        if answered := [each.address for each in self._all if not each.error]:
            return self._no_primary(
                f"the sentinels that answer ({', '.join(answered)}) are out of date or cut off "
                "from the others, so they may have missed a failover; bring the others back, or "
                "run SENTINEL RESET if they are gone for good"
            )
        errors = [each.error for each in self._all if each.error]
        lasting = [each for each in errors if isinstance(each, ConfigError | AccessError)]
        if lasting and not self._latest:
            return lasting[0]
        # Later on, a sentinel that turns us away may just be starting, and the others may be back.
        return self._no_primary(f"no sentinel can be asked: {(lasting or errors)[0]}")

    def _no_primary(self, reason: str) -> NodeError:
        message = f"cannot tell the primary of {self._name}: {reason}"
        return NodeError(message, code=faults.UNREACHABLE, node=self._latest)


class _PrimaryConnection:
    """A connection that works only while the sentinels and its server agree on who is primary."""

    def __init__(self, connection: Connection, address: str, sentinels: Sentinels) -> None:
        self._connection = connection
        self._address = address
        self._sentinels = sentinels
        self._lock = trio.StrictFIFOLock()
        self._checked_link = ""
        self._checked_at = -math.inf

    async def converse(self, talk: Callable[[Link], T]) -> T:
        def checked_talk(link: Link) -> T:
            if link.name != self._checked_link:
                self._check_role(link)
            return talk(link)

        await acquire(self._lock)  # So that no wait for the link comes after the confirmation.
        try:
            await self._confirm(faults.UNREACHABLE)
            if trio.current_time() - self._checked_at > _MAX_AGE:
                await self._connection.converse(self._check_role)
                self._checked_at = trio.current_time()
                await self._confirm(faults.UNREACHABLE)
            sent_at = trio.current_time()
            result = await self._connection.converse(checked_talk)
            if trio.current_time() - sent_at > _MAX_AGE:
                await self._confirm(faults.LOST)  # It may have hung, and been replaced meanwhile.
            return result
        finally:
            self._lock.release()

    def close(self) -> None:
        self._connection.close()

    async def _confirm(self, code: str) -> None:
        """Raise an error with this code, unless the sentinels name this server."""
        try:
            primary, _ = await self._sentinels.primary(_MAX_AGE)
        except NodeError as error:
            raise NodeError(str(error), code=code, node=self._address) from None
        if primary != self._address:
            self.close()
            message = f"{self._address} is no longer the primary; try again, to reach {primary}"
            raise NodeError(message, code=code, node=self._address)

    def _check_role(self, link: Link) -> None:
        """A replica answers reads, and may be one before the sentinels know. HELLO needs no ACL."""
        self._checked_link = ""
        try:
            (hello,) = link.ask(("HELLO", 2))
        except NodeError as error:
            raise faults.never_sent(error) from None
        if isinstance(hello, list) and parse_fields(hello).get(b"role") == b"replica":
            raise NodeError(
                f"the sentinels name {self._address} as the primary, but it is a replica; "
                "wait for their failover",
                code=faults.UNREACHABLE,
                node=self._address,
            )
        self._checked_link = link.name


@contextlib.asynccontextmanager
async def open_sentinels(
    endpoint: Endpoint, transport: Transport
) -> AsyncIterator[Sentinels | None]:
    """The URL's sentinels, or None if it names none."""
    if endpoint.sentinel is None:
        yield None
        return
    async with shielded_background() as nursery:
        with contextlib.closing(Sentinels(endpoint, transport, nursery)) as sentinels:
            yield sentinels


def _as_sentinels_fault(address: str, error: Error) -> Error:
    """Complete the errors that are made from a reply alone, with no idea of who sent it."""
    if isinstance(error, MalformedReplyError):
        return MalformedReplyError(error.what, address)
    if isinstance(error, AccessError) and error.code == "NOAUTH":
        message = f"the sentinel {address} wants a password; {faults.SENTINEL_PASSWORD_CURE}"
        return AccessError(message, code=error.code, node=address)
    return error
