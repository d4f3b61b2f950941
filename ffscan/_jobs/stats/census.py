"""`key_stats`: what fills a server or a cluster."""

import contextlib
import datetime
from collections.abc import Callable

import attrs

from ffscan import _checks
from ffscan._errors import AccessError, ConfigError
from ffscan._io.client import PATIENCE, Client, check_client, in_database
from ffscan._jobs.stats.coverage import Coverage
from ffscan._jobs.stats.drawing import Drawing, keys_to_draw_from
from ffscan._jobs.stats.estimate import Estimator
from ffscan._jobs.stats.result import KeyStats
from ffscan._jobs.stats.tally import Tally
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.selection import Keys, Resume, Selection, resumed_selection
from ffscan._keyspace.selector import Selector, open_selector
from ffscan._keyspace.sizes import count_members
from ffscan._keyspace.walk import WalkHints, open_walk
from ffscan._keyspace.where import Where
from ffscan._scan.hints import check_excludes
from ffscan._scan.options import Options
from ffscan._text import log
from ffscan.state import ScanState
from ffscan.state._filter import Patterns

TOP = 10
_LARGEST_SAMPLE = 1_000_000
_COLUMNS: tuple[Column, ...] = ("type", "ttl", "bytes")

OnBatch = Callable[[int, Facts], None]
"""Takes a database's number, and some keys of it that have just been counted."""


async def key_stats(
    client: Client,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    keys: Keys = None,
    type: str | None = None,
    where: Where | None = None,
    shard: tuple[int, int] | None = None,
    resume: Resume = None,
    every_db: bool = False,
    sample: int | None = None,
    top: int | None = TOP,
    count: int | None = None,
    rate: float | None = None,
    patience: float = PATIENCE,
    allow_non_covered_slots: bool = False,
) -> KeyStats:
    """Look at every selected key, and add them up by family, expiry, node and slot.

    It writes nothing and changes no idle time. A column that the server will not tell is left out,
    and named in the result's `unavailable`. Cancelling the call discards what it has counted.

    Args:
        client: A client from `ffscan.connect`.
        match, exclude, keys, type, where, shard: The selection, as for `scan`.
        resume: The state of a `ScanError`, or its token. The figures are then those of the rest
            of the keys, and are not `complete`.
        every_db: Read each database that holds keys, and not just the client's. If one is denied
            to this user, it is in `unread_dbs`, and the result is not `complete`. Nor is it
            without INFO, which lists the databases.
        sample: Draw about so many keys at random, up to 1,000,000, and scale up. The result has
            `sample` and `margins`, and is not `complete`. If there are no more keys than that,
            they are all counted as usual. It cannot go with `keys` or `resume`.
        top: How many families, big keys and heavy slots to list, from 1 to 10,000. None lists
            all families, and ten of the others.
        count: As for `scan`, and so are `rate` and `patience`.
        allow_non_covered_slots: Finish without slots that nobody serves. The result is then not
            `complete`.

    Raises:
        ConfigError: An argument is wrong.
        ScanError: The scan cannot go on.
        Error: The server cannot answer a condition of `where`, or stops answering.
    """
    options = Options(
        count=count, rate=rate, patience=patience, allow_non_covered_slots=allow_non_covered_slots
    )
    selection, state = resumed_selection(
        resume, match=match, exclude=exclude, keys=keys, type=type, where=where, shard=shard
    )
    listed = TOP if top is None else top
    census = Census(
        selection,
        state,
        options,
        listed,
        every_db=every_db,
        all_families=top is None,
        sample=sample,
    )
    await census.run(client)
    result = census.result()
    assert result
    return result


class Census:
    """One count of the keys. It has a result also after it has failed or been cancelled."""

    def __init__(
        self,
        selection: Selection,
        state: ScanState,
        options: Options,
        top: int,
        *,
        every_db: bool = False,
        all_families: bool = False,
        sample: int | None = None,
    ) -> None:
        _checks.whole(1, 10_000)("top", top)
        _checks.flag("every_db", every_db)
        if every_db and state.origin:
            raise ConfigError(
                "a saved scan is of one database, so resume cannot go with every_db; "
                "name that database in the URL, or count them all afresh"
            )
        _checks.optional(_checks.whole(1, _LARGEST_SAMPLE))("sample", sample)
        if sample and (selection.keys or state.origin):
            raise ConfigError(
                "a sample is drawn from all keys, so it cannot go with a list of keys or with "
                "resume; leave one of them out"
            )
        self.keys = 0
        self.progress = 0.0
        self._state = state
        self._selection = selection
        self._options = options
        self._top, self._all_families = top, all_families
        self._coverage = Coverage(selection, state, every_db=every_db)
        self._hints = WalkHints(selection, state)
        self._trusted: set[str] = set()
        self._taken_at = ""
        self._tally: Tally | None = None
        self._has_begun = self._is_cluster = False
        self._every_db = every_db
        self._sample = sample or 0
        """How many keys to draw. 0 if all are counted."""
        self._population = self._draws = 0
        self._drawings: list[Drawing] = []

    async def run(self, client: Client, on_batch: OnBatch = lambda _db, _facts: None) -> None:
        """Count the client's database, and then with `every_db` each other that holds keys."""
        check_client(client)
        check_excludes(self._state.filter.exclude, writes=False)
        self._taken_at = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        await self._count(client, on_batch)
        while (db := self._coverage.next_db()) is not None:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    other = await stack.enter_async_context(in_database(client, db))
                except AccessError as error:
                    log.warning("database %d holds keys and cannot be read: %s", db, error)
                    self._coverage.refusals[db] = str(error)
                else:
                    await self._count(other, on_batch)
        if not self._sample:  # A sample that misses a pattern says little about it.
            self._hints.give()

    async def _count(self, client: Client, on_batch: OnBatch) -> None:
        async with open_selector(client, self._selection, self._trusted) as selector:
            db = selector.primaries.db
            unavailable = await selector.unanswerable(_COLUMNS)
            tally = self._tally = self._tally or self._begin(selector)
            tally.begin(db, self._state, unavailable)
            columns = [each for each in _COLUMNS if each not in unavailable]
            read = self._draw if self._sample else self._walk
            await read(selector, columns, tally, on_batch)
        tally.note_members(await count_members(client, tally.big_keys))

    def _begin(self, selector: Selector) -> Tally:
        """Decide whether a sample is worth drawing, and make the tally."""
        if self._sample:
            self._population = keys_to_draw_from(selector, every_db=self._every_db)
            if selector.primaries.have_all_told and self._population <= self._sample:
                self._sample = 0
        self._is_cluster = selector.client.is_cluster
        all_families = self._all_families or bool(self._sample)
        return Tally(top=self._top, all_families=all_families, cluster=self._is_cluster)

    async def _walk(
        self, selector: Selector, columns: list[Column], tally: Tally, on_batch: OnBatch
    ) -> None:
        state, options = self._state, self._options
        async with open_walk(selector, state, options, columns, hints=self._hints) as walk:
            self._coverage.begin(walk)
            async for batch in walk:
                tally.add(batch.facts, batch.scanned)
                self._has_begun, self.keys = True, tally.keys
                self.progress = max(self.progress, self._coverage.progress_at(tally.state))
                on_batch(selector.primaries.db, batch.facts)

    async def _draw(
        self, selector: Selector, columns: list[Column], tally: Tally, on_batch: OnBatch
    ) -> None:
        def on_run(draws: int, facts: Facts) -> None:
            tally.add(facts, self._state)
            self._draws += draws
            self.keys, self.progress = tally.keys, min(1, self._draws / self._sample)
            on_batch(selector.primaries.db, facts)

        drawing = Drawing(selector, self._options, self._sample, self._population)
        self._coverage.begin(drawing)
        await drawing.run(columns, on_run)
        self._drawings.append(drawing)
        self._has_begun = True

    def result(self) -> KeyStats | None:
        """The figures so far, or None before the first page, or a sample's first database."""
        if not (self._tally and self._has_begun):
            return None
        primaries = self._coverage.primaries
        owners = primaries.owners()
        figures = self._tally.result(owners, primaries.addresses)
        if self._sample:
            strata = [each for drawing in self._drawings for each in drawing.strata]
            hits = [each for drawing in self._drawings for each in drawing.hits]
            figures = Estimator(figures, strata, hits).figures(
                families=None if self._all_families else self._top,
                slots=self._top,
                owners=owners if self._is_cluster else (),
            )
        return attrs.evolve(self._coverage.added_to(figures), taken_at=self._taken_at)
