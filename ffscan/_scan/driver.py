"""The two ways to scan under Trio: all primaries at once, or one step at a time.

Both carry the requests of `ffscan.state` to the servers and hand the answers back to it. They
decide nothing themselves.
"""

import collections
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Self

import attrs
import trio

from ffscan._errors import Error, ScanError
from ffscan._io.client import Client
from ffscan._io.faults import scan_closed
from ffscan._scan.hints import Hints
from ffscan._scan.notices import Notices, report_missing_type
from ffscan._scan.observe import Observer
from ffscan._scan.options import Options
from ffscan._tasks import Owner, background
from ffscan.state import (
    KeyType,
    Observation,
    Request,
    ScanState,
    Survey,
    Watch,
    requests_due,
    step,
)
from ffscan.state._budget import USUAL_BYTES, spans
from ffscan.state._resume import use_replicas

_HEAVIEST_PAGE = 4 * USUAL_BYTES
_Answer = tuple[str, list[Observation] | Error]
"""A request's queue, and what came of it."""


@attrs.frozen
class Page:
    """Some keys of a scan, perhaps none.

    Resuming from `state` skips nothing that comes after this page. So handle `keys` first, and
    save `state` then.
    """

    keys: list[bytes]
    state: ScanState


async def take_step(client: Client, state: ScanState, options: Options) -> Page:
    """Survey the cluster, and then read from one node."""
    progress = _Progress(client, state, options)
    progress.start_waiting()

    async def answer(request: Request) -> Page | None:
        (observation,) = await progress.ask(request)  # Runs of pages need a longer scan.
        return progress.apply(observation)

    while True:
        # Credit from the survey goes out with the keys, and not as a step of its own.
        credited = await answer(Survey.of(progress.state))
        for request in progress.requests():
            if not isinstance(request, Survey) and (page := await answer(request)):
                return page
        if credited:
            return credited


@contextlib.asynccontextmanager
async def open_scan(
    client: Client, state: ScanState, options: Options
) -> AsyncIterator[AsyncIterator[Page]]:
    progress = _Progress(client, state, options)
    async with background() as nursery:
        with contextlib.closing(_Pages(progress, state, nursery)) as pages:
            yield pages


class _Progress:
    """Holds the latest of the pure values, and joins them to the servers and the clock."""

    def __init__(self, client: Client, state: ScanState, options: Options) -> None:
        self.state = use_replicas(state, options.read_from == "replica")
        self._watch = Watch(
            patience=options.patience, allow_non_covered_slots=options.allow_non_covered_slots
        )
        self._notices = Notices()
        self._hints = Hints(state)
        self._observer = Observer(client, state.filter, options, self._notices)
        name = state.filter.type
        self._unseen_type = None if state.origin or isinstance(name, KeyType) else name
        """A type that is not built in, for as long as no key has been found with it."""
        self._type_is_known: bool | None = None

    @property
    def finished(self) -> bool:
        """A saved state is not taken at its word before it has met the cluster."""
        return self._watch.topology is not None and self.state.finished

    def start_waiting(self) -> None:
        self._watch = self._watch.waiting(trio.current_time())

    def requests(self) -> tuple[Request, ...]:
        return requests_due(self.state, self._watch, trio.current_time())

    async def ask(self, request: Request) -> list[Observation]:
        if self._unseen_type and self._watch.topology is None:
            self._type_is_known = await self._observer.knows_type(self._unseen_type)
        return await self._observer.answer(request, self._watch.misses.get(request.queue, 0))

    def is_light(self, observation: Observation) -> bool:
        return self._observer.is_light(observation, _HEAVIEST_PAGE)

    def apply(self, observation: Observation) -> Page | None:
        """Returns a page if the scan got anywhere, and raises if it cannot go on."""
        try:
            taken = step(self.state, self._watch, observation, trio.current_time())
        except ScanError:
            self._watch = attrs.evolve(self._watch, waiting_since=None)  # The caller may go on.
            raise
        self._notices.note(self.state, observation, taken)
        self.state, self._watch = taken.state, taken.watch
        self._hints.note(taken.keys)
        if self.finished:
            self._hints.give()
        if taken.keys:
            self._unseen_type = None
        elif self._unseen_type and self.finished:
            report_missing_type(self._unseen_type, self._type_is_known)
        return Page(taken.keys, taken.state) if taken.progressed else None


def _parts(page: Page, before: ScanState) -> list[Page]:
    """A page of very long names as several, so that what is done with each needs little memory.

    All but the last repeat the state of the page before.
    """
    *others, last = spans(page.keys, len(page.keys), _HEAVIEST_PAGE)
    return [*(Page(page.keys[each], before) for each in others), Page(page.keys[last], page.state)]


class _Pages:
    """The pages of a parallel scan.

    Background tasks do nothing but fetch. The consumer's own task applies each answer, so the
    state is never ahead of the keys that it has been given.
    """

    def __init__(self, progress: _Progress, start: ScanState, nursery: trio.Nursery) -> None:
        self._progress, self._nursery = progress, nursery
        self._send, self._receive = trio.open_memory_channel[_Answer](math.inf)
        self._busy_queues: set[str] = set()
        self._unapplied = collections.deque[Observation]()
        """The rest of the latest answer, which belongs to `_answered_queue`."""
        self._answered_queue = ""
        self._ready = collections.deque[Page]()
        """The parts of the latest page that have not been given out."""
        self._latest = start
        """The state of that page."""
        self._closed = False
        self._owner = Owner()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Page:
        self._owner.require()
        if self._closed:
            await trio.lowlevel.checkpoint()
            raise scan_closed()
        if self._ready:
            await trio.lowlevel.checkpoint()
            return self._ready.popleft()
        if not self._unapplied:  # With an answer at hand, there is nothing to wait for yet.
            self._progress.start_waiting()
        if not self._busy_queues:
            self._dispatch()
        while not self._progress.finished:
            await self._apply_next()
            if self._ready:
                return self._ready.popleft()
        await trio.lowlevel.checkpoint()
        raise StopAsyncIteration

    def close(self) -> None:
        self._closed = True
        self._send.send_nowait(("", scan_closed()))  # Another task may be waiting for a page.

    async def _apply_next(self) -> None:
        if self._unapplied:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            self._answered_queue, answer = await self._receive.receive()
            if isinstance(answer, Error):
                self._busy_queues.discard(self._answered_queue)
                raise answer
            self._unapplied.extend(answer)
        observation = self._unapplied.popleft()
        if not self._unapplied:
            self._busy_queues.remove(self._answered_queue)
        page = self._progress.apply(observation)
        if not self._unapplied:
            self._dispatch()
        if page:
            is_light = not page.keys or self._progress.is_light(observation)
            self._ready.extend([page] if is_light else _parts(page, self._latest))
            self._latest = page.state

    def _dispatch(self) -> None:
        for request in self._progress.requests():
            if request.queue not in self._busy_queues:
                self._busy_queues.add(request.queue)
                self._nursery.start_soon(self._fetch, request)

    async def _fetch(self, request: Request) -> None:
        try:
            self._send.send_nowait((request.queue, await self._progress.ask(request)))
        except Error as error:
            self._send.send_nowait((request.queue, error))
