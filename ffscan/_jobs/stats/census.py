"""`key_stats`: what fills a server or a cluster."""

from collections.abc import Callable

import attrs

from ffscan import _checks
from ffscan._io.client import PATIENCE, Client
from ffscan._jobs.stats.result import KeyStats
from ffscan._jobs.stats.tally import Tally
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.selection import Keys, Resume, Selection, resumed_selection
from ffscan._keyspace.selector import open_selector
from ffscan._keyspace.walk import KeyWalk, open_walk
from ffscan._keyspace.where import Where
from ffscan._scan.options import Options
from ffscan.state import ScanState
from ffscan.state._filter import Patterns

TOP = 10
_COLUMNS: tuple[Column, ...] = ("type", "ttl", "bytes")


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
        top: How many families, big keys and heavy slots to list, from 1 to 10,000.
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
    census = Census(selection, state, options, top, every_db)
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
        top: int | None,
        every_db: bool = False,
    ) -> None:
        _checks.optional(_checks.whole(1, 10_000))("top", top)
        self.keys = 0
        self.progress = 0.0
        self._every_db = every_db
        self._state = state
        self._selection = selection
        self._options = options
        self._top = top
        self._begun: tuple[KeyWalk, Tally] | None = None

    async def run(
        self, client: Client, on_batch: Callable[[int, Facts], None] = lambda _db, _facts: None
    ) -> None:
        async with open_selector(client, self._selection) as selector:
            unavailable = await selector.unanswerable(_COLUMNS)
            columns = [each for each in _COLUMNS if each not in unavailable]
            tally = Tally(
                self._state, top=self._top, cluster=client.is_cluster, unavailable=unavailable
            )
            async with open_walk(selector, self._state, self._options, columns) as walk:
                async for batch in walk:
                    tally.add(batch.facts, batch.scanned)
                    self._begun = walk, tally
                    self.keys, self.progress = tally.keys, tally.state.progress
                    on_batch(selector.primaries.db, batch.facts)

    def result(self) -> KeyStats | None:
        """The figures so far, or None before the first page."""
        if self._begun is None:
            return None
        walk, tally = self._begun
        earlier = self._state.slots.done | self._state.in_passes
        state = walk.state.without(earlier)  # What an earlier call has read is not counted here.
        primaries = walk.selector.primaries
        return attrs.evolve(
            tally.result(state, primaries.owners(), primaries.addresses),
            surroundings=primaries.surroundings,
            unvouched=walk.selector.unvouched,
        )
