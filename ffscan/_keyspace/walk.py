"""The walk that every job shares. It scans, judges the keys, and repeats what has not counted.

A job loops over the walk's batches, and saves `walk.state` after each. `ffscan.state` decides what
is done, so a job needs to know nothing about migrations or failovers.
"""

import contextlib
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Self

import attrs
import trio

from ffscan._errors import Error, ScanError, ServerError, StallError, TokenError
from ffscan._io import faults
from ffscan._io.endpoint import Endpoint
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.selector import Selector
from ffscan._scan.driver import Page, open_scan
from ffscan._scan.hints import Hints, check_excludes
from ffscan._scan.observe import patient_survey
from ffscan._scan.options import Options
from ffscan._tasks import back_off, background
from ffscan._text import log, plural
from ffscan.state import ScanState, SlotSet, Topology, key_slot, review, seemed_gone, take_up
from ffscan.state._work import Repeats, give_up, merely_unanswered, placed

_PAGES_AHEAD = 8
"""How many pages wait for the job. Four in a row are of one node, and several nodes should work."""
_MAX_REMEMBERED = 50_000


@attrs.frozen
class KeyBatch:
    """What is left of one page, which may be nothing."""

    facts: Facts
    examined: int
    """How many keys the page had."""
    scanned: ScanState
    """Where the scan stood. To resume, save the walk's state and not this."""


@contextlib.asynccontextmanager
async def open_walk(
    selector: Selector,
    state: ScanState,
    options: Options,
    columns: Collection[Column] = (),
    *,
    writes: bool = False,
    hints: "WalkHints | None" = None,
) -> AsyncIterator["KeyWalk"]:
    """Walk from `state`, and read `columns` for each selected key.

    A job that makes several walks passes the same `hints` to each, and gives them after the last.

    Raises:
        ConfigError: It `writes`, and an exclude does not look like a glob.
        TokenError: `state` belongs elsewhere.
        ScanError: The walk cannot go on. Its `state` resumes it, and its `__cause__` may be an
            `UnanswerableError`.
    """
    if writes or not hints:
        check_excludes(state.filter.exclude, writes=writes)
    walk = KeyWalk(selector, state, options, columns, hints)
    if selector.columns or columns or writes or state.work:
        await walk.take_up(writes=writes)
    async with background() as nursery:
        nursery.start_soon(walk.read_ahead, nursery)
        try:
            yield walk
        finally:
            walk.close()


@attrs.define
class _Place:
    """The place of one batch in the order. Without a result, it marks the end."""

    is_awaited: trio.Event = attrs.field(factory=trio.Event)
    is_filled: trio.Event = attrs.field(factory=trio.Event)
    result: KeyBatch | Error | None = None
    gone: Collection[bytes] = ()
    is_review: bool = False


class _Missed:
    """The keys that have seemed gone. When their slots are repeated, no other needs a turn."""

    def __init__(self) -> None:
        self.hashes: set[int] = set()
        self.overflow = SlotSet()
        """The slots of those for which there was no room."""

    def note(self, keys: Collection[bytes], slots: SlotSet) -> None:
        if len(self.hashes) < _MAX_REMEMBERED:
            self.hashes.update(map(hash, keys))
        else:
            self.overflow |= slots


class WalkHints(Hints):
    """Also watches a list of keys, of which none may exist. A plain scan gives its own hints."""

    def __init__(self, selection: Selection, start: ScanState) -> None:
        super().__init__(start)
        self._may_miss_list = bool(selection.keys) and not start.origin
        self._has_looked = False
        self._keys = selection.keys

    def note_judged(self, keys: int, gone: int) -> None:
        self._has_looked |= keys > 0
        self._may_miss_list &= gone == keys

    def give(self) -> None:
        super().give()
        if self._may_miss_list and self._has_looked:
            log.warning("no listed key was found; check the database, and the form of the list")
        if self._keys and (dbs := self._keys.unread_dbs):
            log.warning(
                "the listed keys of database %s are left out; to take them, name it in the URL",
                " and ".join(map(str, dbs[:10])),
            )


class KeyWalk:
    """Gives the batches in their order. Cancelling the wait for one loses nothing."""

    def __init__(
        self,
        selector: Selector,
        state: ScanState,
        options: Options,
        columns: Collection[Column],
        hints: WalkHints | None,
    ) -> None:
        self.selector = selector
        self.options = options
        self.before_review: Callable[[], Awaitable[None]] | None = None
        """Set by a job whose work outlasts its batch. It returns when all work so far is done."""
        self._columns = columns
        self._saved = self._state = state
        self._send, self._receive = trio.open_memory_channel[_Place](_PAGES_AHEAD)
        self._next: _Place | None = None
        self._missed = _Missed()
        self._hints = hints or WalkHints(selector.selection, state)
        self._gives_hints = hints is None
        self._is_closed = False
        self._wait = trio.CancelScope()

    def close(self) -> None:
        self._is_closed = True
        self._wait.cancel()  # Another task may be waiting for a batch.

    @property
    def state(self) -> ScanState:
        """Resuming from here skips nothing, once each batch so far has been handled."""
        return self.selector.vouched_part(self._state)

    def note_gone(self, keys: Collection[bytes]) -> None:
        """Say that these keys of the latest batch were not there."""
        if keys:
            slots = SlotSet.of(map(key_slot, keys))
            self._state = seemed_gone(self._state, slots)
            self._missed.note(keys, slots)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> KeyBatch:
        if not self._is_closed:
            with trio.CancelScope() as self._wait:
                place = self._next = self._next or await self._receive.receive()
                if place.is_review and self.before_review:
                    await self.before_review()
                place.is_awaited.set()
                await place.is_filled.wait()
        if self._is_closed:
            raise faults.scan_closed()
        result = place.result
        if result is None:
            raise StopAsyncIteration
        if isinstance(result, ServerError):
            raise ScanError(str(result), self.state) from result
        if isinstance(result, ScanError):
            self._reach(result.state)
            result.state = self.state
        if isinstance(result, Error):
            raise result
        self._next = None
        self._reach(result.scanned)
        self.note_gone(place.gone)
        return result

    def _reach(self, scanned: ScanState) -> None:
        work = self._state.work
        self._state = attrs.evolve(scanned, work=work) if work and not scanned.work else scanned

    async def take_up(self, *, writes: bool) -> None:
        """Begin as a job, whose credit depends on its work."""
        saved, topology = self._saved, await self._survey()
        place = checksum_of(self.selector.client.parts.nodes.endpoint)
        keys = self.selector.selection.keys
        state = take_up(saved, topology, writes=writes, listed=keys.digest if keys else "")
        state = placed(state, saved, topology, place)
        assert state.work
        is_unbroken = not saved.origin or (saved.work and state.work.has_same_primaries)
        if self.selector.where.trust_idle_times and not is_unbroken:
            raise TokenError(
                "the saved job does not show that the primaries are still the same, and trust in "
                "idle times does not cover a failover during a job; resume it without that trust"
            )
        if again := saved.slots.done - state.slots.done:
            log.warning("going over %s again, in case that work is undone", _count(again))
        self._state = state
        await self.selector.begin(state)

    async def read_ahead(self, nursery: trio.Nursery) -> None:
        """Fill the places, ahead of the job, until the walk has finished or failed."""
        end = _Place()
        try:
            if self._state.work:
                await self._scan_until_reviewed(nursery)
                if self._gives_hints:
                    self._hints.give()
            else:
                await self._scan(nursery, SlotSet(), _Missed())
                await self.selector.primaries.hear_all()
        except Error as error:
            end.result = error
        end.is_filled.set()
        await self._send.send(end)

    async def _scan_until_reviewed(self, nursery: trio.Nursery) -> None:
        repeats, second_look, missed = Repeats(self.options.patience), SlotSet(), _Missed()
        while True:
            if self._state.remaining:
                await self._scan(nursery, second_look, missed)
            place = _Place(is_review=True)
            await self._send.send(place)
            await place.is_awaited.wait()  # The job has handled every batch.
            before = self.state
            try:
                topology = await self._survey()
            except Error as error:
                place.result = error
                place.is_filled.set()
                return
            missed, self._missed = self._missed, _Missed()
            second_look = merely_unanswered(before, topology) - missed.overflow
            state = review(before, topology)
            repeats = repeats.after(state, trio.current_time())
            if repeats.are_in_vain:
                state = _given_up(state)
            elif not state.finished and not repeats.misses:
                log.info("going over %s again, after a change", _count(state.remaining))
            self._state = state
            await self.selector.primaries.hear_all()
            place.result = KeyBatch(Facts([]), 0, state)
            place.is_filled.set()
            if state.finished:
                return
            await trio.sleep(back_off(repeats.misses))

    async def _scan(self, nursery: trio.Nursery, second_look: SlotSet, missed: _Missed) -> None:
        """In the slots of `second_look`, only the keys that were `missed` get a turn."""
        async with self._open_pages(attrs.evolve(self._state, work=None)) as pages:
            async for page in pages:
                self._hints.note(page.keys)
                if second_look:
                    page = Page(list(_due(page.keys, second_look, missed)), page.state)
                place = _Place()
                await self._send.send(place)
                nursery.start_soon(self._judge, page, place)
                if not self.selector.vouched_part(page.state).remaining:
                    break  # No key that is still to come would be taken.

    def _open_pages(self, start: ScanState) -> AbstractAsyncContextManager[AsyncIterator[Page]]:
        client, keys = self.selector.client, self.selector.selection.keys
        if keys:
            return contextlib.aclosing(keys.pages(client, start, self.options))
        return open_scan(client, start, self.options)

    async def _judge(self, page: Page, place: _Place) -> None:
        try:
            facts, place.gone = await self.selector.judge(page.keys, self._columns)
            place.result = KeyBatch(facts, len(page.keys), page.state)
            self._hints.note_judged(len(page.keys), len(place.gone))
        except Error as error:
            place.result = error
        place.is_filled.set()

    async def _survey(self) -> Topology:
        try:
            return await patient_survey(self.selector.client, self.options.patience)
        except ServerError as error:
            if not faults.may_pass(error):
                raise
            state = self.state if self._state.work else self._saved
            raise StallError(f"cannot hear from the nodes: {error}", state) from error


def _due(keys: list[bytes], second_look: SlotSet, missed: _Missed) -> Iterable[bytes]:
    return (key for key in keys if hash(key) in missed.hashes or key_slot(key) not in second_look)


def _given_up(state: ScanState) -> ScanState:
    log.warning(
        "slots %s have not settled, so keys may be left out in them; finish their migration or "
        "failover, and run the job again",
        state.remaining,
    )
    return give_up(state)


def _count(slots: SlotSet) -> str:
    return plural(len(slots), "slot")


def checksum_of(endpoint: Endpoint) -> int:
    """A number, never 0, that stands for the addresses, the service and the database of a URL."""
    service = endpoint.sentinel and endpoint.sentinel.service
    return 1 + zlib.crc32(repr((sorted(endpoint.seeds), service, endpoint.db)).encode())
