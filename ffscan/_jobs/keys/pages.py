"""The selected keys, page by page."""

import contextlib
from collections.abc import AsyncIterator
from typing import Self, Unpack

from ffscan._io.client import Client
from ffscan._keyspace.selection import Keys, Resume, Selection, resumed_selection, saved_state
from ffscan._keyspace.selector import open_selector
from ffscan._keyspace.walk import KeyWalk, open_walk
from ffscan._keyspace.where import Where
from ffscan._scan.driver import Page, open_scan, take_step
from ffscan._scan.hints import check_excludes
from ffscan._scan.options import Options, Tuning
from ffscan.state import ScanState
from ffscan.state._filter import Patterns
from ffscan.state._work import as_scan

Pages = contextlib.AbstractAsyncContextManager[AsyncIterator[Page]]


def scan(
    client: Client,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    keys: Keys = None,
    type: str | None = None,
    where: Where | None = None,
    shard: tuple[int, int] | None = None,
    resume: Resume = None,
    rate: float | None = None,
    **tuning: Unpack[Tuning],
) -> contextlib.AbstractAsyncContextManager[AsyncIterator[Page]]:
    """Scan all primaries at once. Use it as `async with scan(client) as pages`, and iterate.

    A key that exists from start to finish is delivered at least once. Each node is at most a
    few pages ahead of you. Cancelling the wait for a page loses nothing, and you
    may ask again. Leaving the block stops the scan, and `pages` cannot be used after that.

    Args:
        client: A client from `ffscan.connect`.
        match: A glob, as for SCAN, or several. None takes every name.
        exclude: A glob or several. No key that fits one is taken.
        keys: Look at just these keys, in place of a scan. It is read once, in a thread.
        type: A type's name, as for SCAN. None takes every type.
        where: Further conditions. None takes every key.
        shard: `(i, n)` takes the i-th of n shares of the slots, counted from 0.
        resume: The state of an earlier page or `ScanError`, or its token. It brings its own
            `match`, `exclude`, `type` and `shard`, but `keys` and `where` must be given again.
        rate: The most SCAN calls per second on each node. None means no cap.
        count: The most for SCAN's COUNT, which long names or a full server lower. None chooses one
            that holds a server for a millisecond or two.
        patience: How many seconds without progress to put up with.
        allow_non_covered_slots: Finish without slots that nobody serves. They become `state.gaps`.
        read_from: "replica" spares the primaries, at the price of a weaker guarantee.

    Raises:
        ConfigError: An argument is wrong. `TokenError` if `resume` is of another scan or cluster.
        ScanError: While you iterate, if the scan cannot go on. Its `state` resumes it.
    """
    selection, state = resumed_selection(
        resume, match=match, exclude=exclude, keys=keys, type=type, where=where, shard=shard
    )
    return open_pages(client, selection, state, Options(rate=rate, **tuning))


async def scan_step(client: Client, state: ScanState | str, **tuning: Unpack[Tuning]) -> Page:
    """Take one step from `state`, with no background task, and return its page.

    Each step surveys the cluster and then reads from one node, so `scan` is much faster. Begin with
    `ScanState.start()`, and go on until `page.state.finished`. The options and errors are those of
    `scan`. If a step is cancelled, `state` is still good.
    """
    return await take_step(client, as_scan(saved_state(state)), Options(**tuning))


def open_pages(client: Client, selection: Selection, state: ScanState, options: Options) -> Pages:
    """Without a condition or a list, no key is looked at."""
    if selection.where or selection.keys:
        return _open_selected(client, selection, state, options)
    check_excludes(state.filter.exclude, writes=False)
    return open_scan(client, as_scan(state), options)


@contextlib.asynccontextmanager
async def _open_selected(
    client: Client, selection: Selection, state: ScanState, options: Options
) -> AsyncIterator[AsyncIterator[Page]]:
    async with (
        open_selector(client, selection) as selector,
        open_walk(selector, state, options) as walk,
    ):
        yield _Selected(walk)


class _Selected:
    def __init__(self, walk: KeyWalk) -> None:
        self._walk = walk

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Page:
        batch = await anext(self._walk)
        return Page(batch.facts.keys, self._walk.state)
