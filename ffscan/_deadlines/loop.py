"""The deadline loop. It joins a source, which says what is due, to an action that does the work."""

import collections
import math
from collections.abc import Sequence
from typing import Protocol

import attrs
import trio

from ffscan import _checks
from ffscan._deadlines.sweep import (
    RESTING,
    Due,
    Entry,
    EntryResult,
    EntryStatus,
    Sweep,
    advance,
    begin,
    is_resting,
    left_behind,
    ours_among,
    reopen,
    sleep_before,
    stops_at,
)
from ffscan._deadlines.workers import RateLimit
from ffscan._errors import ConfigError
from ffscan._runner.context import ScanContext
from ffscan._runner.results import Planned, ScanResult

_NO_SWEEP_YET = Sweep()
_check_batch = _checks.whole(1, 10**6)


class Source(Protocol):
    """One partition's deadlines, in the order of their scores."""

    @property
    def unit_ms(self) -> int:
        """Milliseconds per unit of score. Scores count from the start of 1970."""

    async def fetch(self, sweep: Sweep, limit: int) -> Due:
        """Up to `limit` entries that come after `sweep.after`, or the first ones if that is None.

        They must be due by `sweep.cutoff_ms` or, if that is None, by the server's present time.
        """


class Action(Protocol):
    """The work to do for entries that are due."""

    async def act(self, entries: Sequence[Entry]) -> Sequence[EntryResult]:
        """Handle the entries, and return a result for each, in their order.

        An entry that is `DONE` must be out of the source, or no longer due, by then. The visit's
        deadline is held off, so this needs time limits of its own. A dry run must write nothing.
        """


async def drain(
    ctx: ScanContext, source: Source, action: Action, *, batch: int = 50, rate: float | None = None
) -> None:
    """Give `action` everything that is due in `source`, and record the results and the backlog.

    `batch` is the most entries in one call of the action. `rate` is the most per second over all
    of the scanner's partitions, and None means no cap. The loop keeps its place in `ctx.position`,
    so a visit can drain one source only, and must record no position of its own. If the source
    gives `Due.next_due_ms`, the loop asks for an extra visit at that time.

    Raises what the source or the action raises, and the fault of any result. The visit's deadline
    takes effect between batches, and the next visit goes on from there. If the run is cancelled,
    the batch under way is not recorded.
    """
    _check_batch("batch", batch)
    rate_limit = None
    if rate is not None:
        _checks.per_second("rate", rate)
        rate_limit = ctx.shared(RateLimit, lambda: RateLimit(rate))
        batch = min(batch, rate_limit.burst)
    await _Sweeper(ctx, source).run(action, batch, rate_limit)


class _Sweeper:
    """Runs one partition's sweep, and reports its backlog."""

    def __init__(self, ctx: ScanContext, source: Source) -> None:
        self._ctx = ctx
        self._source = source
        self._clock_offset = 0.0
        """The server's time less Trio's."""
        self._ahead = 0
        """How many due entries of ours the sweep has yet to reach."""
        self._frontier: Entry | None = None
        """None of those is older than this."""

    @property
    def _sweep(self) -> Sweep:
        return self._ctx.position or _NO_SWEEP_YET

    async def run(self, action: Action, batch: int, rate_limit: RateLimit | None) -> None:
        """One visit, as `drain` describes it."""
        ctx = self._ctx
        if self._sweep.cutoff_ms is not None and not self._sweep.seen:
            # It failed before it had dealt with anything, so there is nothing to carry over.
            ctx.record(position=attrs.evolve(self._sweep, cutoff_ms=None))
        while True:
            due = await self._fetch(batch)
            if self._sweep.cutoff_ms is None:
                self._look_ahead(due, 0, None)
                self._wake_for(due)
                return
            if due.entries:
                self._look_ahead(due, due.total, due.entries[0])

            with ctx.without_deadline():
                results = await _act(ctx, action, self._sweep, due.entries, rate_limit)
                # A rest counts from now: a handler that hung may have taken many ticks to fail.
                sweep = advance(self._sweep, due, results, ctx.tick, ctx.partition)
                ctx.record(_scan_result(ctx, due.entries, results), position=sweep)

            if due.last:
                self._look_ahead(due, 0, None)
            else:
                self._look_ahead(due, max(0, due.total - len(results)), due.entries[-1])
            for result in results:
                if result.fault and stops_at(result.fault, due):
                    raise result.fault
            # A sweep that a fault carried over from an earlier cycle is followed by a whole one.
            if due.last and sweep.cycle == ctx.cycle:
                if sweep.fault:
                    raise sweep.fault
                self._wake_for(due)
                return

    def _report_backlog(self) -> None:
        """Report what the sweep has left behind, and what it has yet to reach."""
        sweep = self._sweep
        if sweep is _NO_SWEEP_YET and not self._ahead:
            self._ctx.report_backlog(0)
            return
        stuck_count = len(sweep.tracked) + sweep.untracked
        scores = [each.score for each in sweep.tracked.values()]
        if sweep.oldest_left is not None:
            scores.append(sweep.oldest_left)
        if self._frontier is not None:
            scores.append(self._frontier.score)
        overdue = None
        if scores:
            due_at = max(0, min(scores)) * self._source.unit_ms / 1000
            overdue = trio.current_time() + self._clock_offset - due_at
        self._ctx.report_backlog(
            max(left_behind(sweep) + self._ahead, stuck_count),
            overdue=overdue,
            stuck=[each.stuck for each in sweep.tracked.values()],
            stuck_count=stuck_count,
        )

    async def _fetch(self, batch: int) -> Due:
        """The next entries. If no sweep is under way and some are due, it begins or extends one."""
        ctx = self._ctx
        reopened = reopen(self._sweep, ctx.cycle)
        due = await self._source.fetch(reopened or self._sweep, batch)
        self._clock_offset = due.now_ms / 1000 - trio.current_time()
        sweep = self._sweep
        if sweep.cutoff_ms is not None:
            return due
        if due.entries and reopened:
            ctx.record(
                position=attrs.evolve(reopen(sweep, ctx.cycle) or sweep, cutoff_ms=due.now_ms)
            )
        elif due.entries:
            ctx.record(position=begin(sweep, ctx.cycle, due.now_ms))
        elif not reopened and ctx.position is not None:
            ctx.record(position=None)
        return due

    def _look_ahead(self, due: Due, count: int, frontier: Entry | None) -> None:
        self._ahead = ours_among(self._sweep, due, count)
        self._frontier = frontier if self._ahead else None
        self._report_backlog()

    def _wake_for(self, due: Due) -> None:
        if due.next_due_ms is not None and math.isfinite(due.next_due_ms):
            now_ms = (trio.current_time() + self._clock_offset) * 1000
            self._ctx.wake_in(sleep_before(due.next_due_ms, now_ms))


async def _act(
    ctx: ScanContext,
    action: Action,
    sweep: Sweep,
    entries: Sequence[Entry],
    rate_limit: RateLimit | None,
) -> list[EntryResult]:
    """A result for each entry. Those that rest are kept from the action."""
    awake = list(entries)
    if sweep.tracked:
        awake = [entry for entry in entries if not is_resting(sweep, entry, ctx.cycle)]
    if not awake:
        return [RESTING] * len(entries)
    if rate_limit:
        await rate_limit.take(len(awake))
    results = await action.act(awake)
    if not isinstance(results, Sequence) or len(results) != len(awake):
        raise ConfigError("an action must return a list with one EntryResult for each entry")
    if rate_limit:
        rate_limit.give_back(sum(each.status is EntryStatus.FOREIGN for each in results))
    if len(awake) == len(entries):
        return list(results)
    by_entry = dict(zip(awake, results, strict=True))
    return [by_entry.get(entry, RESTING) for entry in entries]


def _scan_result(
    ctx: ScanContext, entries: Sequence[Entry], results: list[EntryResult]
) -> ScanResult:
    return ScanResult(
        outcomes=collections.Counter([each.outcome for each in results if each.outcome]),
        planned=[
            Planned(
                partition=ctx.partition,
                action=result.detail,
                target=entry.member,
                detail=result.note,
            )
            for entry, result in zip(entries, results, strict=True)
            if result.status is EntryStatus.PLANNED
        ],
    )
