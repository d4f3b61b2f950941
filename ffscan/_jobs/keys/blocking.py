"""The scan as a plain iterator, for code without Trio."""

import contextlib
from collections.abc import AsyncIterator, Generator
from typing import Literal, Unpack

from ffscan._bridge import Bridge, ReadAhead
from ffscan._io.client import PATIENCE, open_client
from ffscan._io.credentials import Access
from ffscan._io.endpoint import Endpoint, parse_endpoint
from ffscan._jobs.keys.pages import open_pages
from ffscan._keyspace.selection import Keys, Resume, Selection, resumed_selection
from ffscan._keyspace.where import Where
from ffscan._scan.driver import Page
from ffscan._scan.options import Options
from ffscan._text import log
from ffscan.state import ScanState
from ffscan.state._filter import Patterns


def scan_pages(
    url: str,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    keys: Keys = None,
    type: str | None = None,
    where: Where | None = None,
    shard: tuple[int, int] | None = None,
    resume: Resume = None,
    count: int | None = None,
    allow_non_covered_slots: bool = False,
    read_from: Literal["primary", "replica"] = "primary",
    patience: float = PATIENCE,
    rate: float | None = None,
    **access: Unpack[Access],
) -> Generator[Page, None, None]:
    """Yield the pages of `scan`, blocking. It works in any thread, and beside any event loop.

    `url` and `access` are those of `connect`, and the other arguments those of `scan`. The scan
    runs on a thread of its own. Leaving the loop, or `close()`, ends that thread and closes every
    connection.

    Raises:
        ConfigError: At once, if an argument is wrong. `TokenError` if `resume` is no token or,
            at the first page, if it is of another cluster.
        ServerError: At the first page, if the server cannot be used.
        ScanError: If the scan cannot go on. Its `state` resumes it.
        Error: Under gevent's monkey patching, or in a child that was forked after the first page.
    """
    options = Options(
        count=count,
        allow_non_covered_slots=allow_non_covered_slots,
        read_from=read_from,
        patience=patience,
        rate=rate,
    )
    selection, state = resumed_selection(
        resume, match=match, exclude=exclude, keys=keys, type=type, where=where, shard=shard
    )
    return _pages(parse_endpoint(url, **access), selection, state, options)


def scan_keys(
    url: str,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    keys: Keys = None,
    type: str | None = None,
    where: Where | None = None,
    shard: tuple[int, int] | None = None,
    resume: Resume = None,
    count: int | None = None,
    allow_non_covered_slots: bool = False,
    read_from: Literal["primary", "replica"] = "primary",
    patience: float = PATIENCE,
    rate: float | None = None,
    **access: Unpack[Access],
) -> Generator[bytes, None, None]:
    """Yield the keys of `scan_pages` one by one. Its arguments and errors apply."""
    pages = scan_pages(
        url,
        match=match,
        exclude=exclude,
        keys=keys,
        type=type,
        where=where,
        shard=shard,
        resume=resume,
        count=count,
        allow_non_covered_slots=allow_non_covered_slots,
        read_from=read_from,
        patience=patience,
        rate=rate,
        **access,
    )
    return _keys(pages)


def _keys(pages: Generator[Page, None, None]) -> Generator[bytes, None, None]:
    with contextlib.closing(pages):
        for page in pages:
            yield from page.keys
            if page.state.finished and page.state.gaps:
                log.warning("the scan finished without slots %s", page.state.gaps)


def _pages(
    endpoint: Endpoint, selection: Selection, state: ScanState, options: Options
) -> Generator[Page, None, None]:
    @contextlib.asynccontextmanager
    async def connect_and_scan() -> AsyncIterator[AsyncIterator[Page]]:
        async with (
            open_client(endpoint, PATIENCE) as client,
            open_pages(client, selection, state, options) as pages,
        ):
            yield pages

    bridge = Bridge()
    try:
        bridge.started.result()
        opened, _ = bridge.hold_open(connect_and_scan)
        yield from iter(ReadAhead(bridge, opened.result()).take, None)
    finally:
        bridge.close()
        bridge.join()
