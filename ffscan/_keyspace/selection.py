"""A scan that looks at its keys, and passes on those that meet the conditions."""

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Self

import attrs
import trio

from ffscan._errors import Error, ScanError, ServerError
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.selector import Selector
from ffscan._scan.driver import Page, open_scan
from ffscan._scan.options import Options
from ffscan._tasks import background
from ffscan.state import ScanState

_PAGES_AHEAD = 4
"""How many pages wait for the consumer, so that several nodes answer at once."""


@attrs.frozen
class Selected:
    """What is left of one page. Handle `facts.keys` first, and save `state` then."""

    facts: Facts
    examined: int
    """How many keys the page had."""
    state: ScanState
    gone: Collection[bytes] = ()
    """The keys of the page that were not there when they were looked at."""


@contextlib.asynccontextmanager
async def select(
    selector: Selector, state: ScanState, options: Options, columns: Collection[Column] = ()
) -> AsyncIterator[AsyncIterator[Selected]]:
    """Scan from `state`, and give a batch for each page, in order, with `columns` read.

    Cancelling the wait for a batch loses nothing.

    Raises:
        ScanError: While you iterate, if the scan cannot go on or a page cannot be looked at. Its
            `state` resumes it, and its `__cause__` may be an `UnanswerableError`.
    """
    await selector.begin(state)
    async with open_scan(selector.client, state, options) as pages:
        if not (selector.where or columns):
            yield _Unexamined(pages)
            return
        async with background() as nursery:
            batches = _Batches(selector, columns, state)
            nursery.start_soon(batches.read_ahead, pages, nursery)
            yield batches


class _Unexamined:
    """Pages as batches, when there is nothing to ask about their keys."""

    def __init__(self, pages: AsyncIterator[Page]) -> None:
        self._pages = pages

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Selected:
        page = await anext(self._pages)
        return Selected(Facts(page.keys), len(page.keys), page.state)


@attrs.define
class _Look:
    """The place of one page in the order. Without a result, it marks the end of the scan."""

    done: trio.Event = attrs.field(factory=trio.Event)
    result: Selected | Error | None = None


class _Batches:
    """Looks at several pages at once, and hands them over in their order."""

    def __init__(self, selector: Selector, columns: Collection[Column], state: ScanState) -> None:
        self._selector = selector
        self._columns = columns
        self._handed_state = state
        self._send, self._receive = trio.open_memory_channel[_Look](_PAGES_AHEAD)
        self._next: _Look | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Selected:
        if self._next is None:
            self._next = await self._receive.receive()
        await self._next.done.wait()
        result = self._next.result
        if result is None:
            raise StopAsyncIteration
        if isinstance(result, ServerError):
            raise ScanError(str(result), self._handed_state) from result
        if isinstance(result, ScanError):
            result.state = self._selector.vouched_part(result.state)
        if isinstance(result, Error):
            raise result
        self._next = None
        self._handed_state = self._selector.vouched_part(result.state)
        return attrs.evolve(result, state=self._handed_state)

    async def read_ahead(self, pages: AsyncIterator[Page], nursery: trio.Nursery) -> None:
        end = _Look()
        try:
            async for page in pages:
                look = _Look()
                await self._send.send(look)
                nursery.start_soon(self._look_at, page, look)
                if self._selector.vouched_part(page.state).finished:
                    break  # No key that is still to come would be taken.
        except Error as error:
            end.result = error
        end.done.set()
        await self._send.send(end)

    async def _look_at(self, page: Page, look: _Look) -> None:
        try:
            facts, gone = await self._selector.judge(page.keys, self._columns)
        except Error as error:
            look.result = error
        else:
            look.result = Selected(facts, len(page.keys), page.state, gone)
        look.done.set()
