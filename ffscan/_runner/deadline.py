"""The one deadline loop. An `Index` beneath it says what is due, and acts on it."""

import collections
from collections.abc import Sequence
from typing import Protocol

import trio

from ffscan._runner.context import ScanContext
from ffscan._runner.results import Backlog, Planned, ScanResult
from ffscan._runner.sweep import (
    RESTING,
    Due,
    Entry,
    Fate,
    Sweep,
    Verdict,
    advance,
    begin,
    is_resting,
    ours_among,
    stops_at,
)

_FRESH = Sweep()


class Index(Protocol):
    """One partition's deadlines."""

    @property
    def unit_ms(self) -> int:
        """Milliseconds per unit of score."""

    async def fetch(self, sweep: Sweep, limit: int) -> Due:
        """Up to `limit` entries past `sweep.after`, due by its cutoff or, lacking one, by now."""

    async def act(self, entries: Sequence[Entry]) -> list[Verdict]:
        """Handle entries, within time limits of its own. In a dry run, only say what would be."""


class Pace:
    """A cap on items per second, which partitions take turns to draw on."""

    def __init__(self, rate: float) -> None:
        self._rate, self._free_at, self._turn = rate, 0.0, trio.StrictFIFOLock()

    async def take(self, items: int) -> None:
        async with self._turn:
            await trio.sleep_until(self._free_at)
            self._free_at = trio.current_time() + items / self._rate

    def give_back(self, items: int) -> None:
        self._free_at -= items / self._rate


async def drain(ctx: ScanContext, index: Index, *, batch: int, rate: float | None) -> None:
    """Deal with everything that is due, going on from where the last pass stopped."""
    sweep: Sweep = ctx.position or _FRESH
    pace = ctx._shared.memo.get(Pace, lambda: Pace(rate)) if rate else None
    limit = min(batch, max(1, int(rate / 10))) if rate else batch
    while True:
        due = await index.fetch(sweep, limit)
        if sweep.cutoff_ms is None:
            if not due.entries:
                ctx._position = ctx._backlog = None
                return
            sweep = begin(sweep, ctx.cycle, due.now_ms)
        epoch = trio.current_time() - due.now_ms / 1000
        if ahead := ours_among(sweep, due, due.total):
            ctx._backlog = _backlog(sweep, epoch, index.unit_ms, ahead, due.entries[0].score)
        with ctx._overtime():
            verdicts = await _judge(ctx, index, sweep, due.entries, pace)
            # Rest counts from now: a handler that hung may have taken many ticks to fail.
            sweep = advance(sweep, due, verdicts, ctx._shared.tick, ctx.partition)
            ctx.record(_result(ctx, due.entries, verdicts), position=sweep)
        ahead = 0 if due.last else ours_among(sweep, due, max(0, due.total - len(verdicts)))
        ctx._backlog = _backlog(
            sweep, epoch, index.unit_ms, ahead, due.entries[-1].score if ahead else None
        )
        for fault in (each.fault for each in verdicts):
            if fault and stops_at(fault, due):
                raise fault
        # A sweep that a fault carried over from an earlier cycle is followed by a whole one.
        if due.last and sweep.cycle == ctx.cycle:
            if sweep.fault:
                raise sweep.fault
            return


async def _judge(
    ctx: ScanContext, index: Index, sweep: Sweep, entries: Sequence[Entry], pace: Pace | None
) -> list[Verdict]:
    awake = [entry for entry in entries if not is_resting(sweep, entry, ctx.cycle)]
    if pace and awake:
        await pace.take(len(awake))
    verdicts = dict(zip(awake, await index.act(awake), strict=True)) if awake else {}
    if pace:
        pace.give_back(sum(each.fate is Fate.FOREIGN for each in verdicts.values()))
    return [verdicts.get(entry, RESTING) for entry in entries]


def _result(ctx: ScanContext, entries: Sequence[Entry], verdicts: list[Verdict]) -> ScanResult:
    return ScanResult(
        outcomes=collections.Counter(each.outcome for each in verdicts if each.outcome),
        planned=[
            Planned(partition=ctx.partition, action=verdict.detail, target=entry.member)
            for entry, verdict in zip(entries, verdicts, strict=True)
            if verdict.outcome == "planned"
        ],
    )


def _backlog(sweep: Sweep, epoch: float, unit_ms: int, ahead: int, head: float | None) -> Backlog:
    """`epoch` is where the server's time 0 lies on Trio's clock."""
    records = sweep.table.values()
    passed = sum(each.seen_in == sweep.number for each in records) + sweep.untracked + sweep.waiting
    stuck_count = len(records) + sweep.untracked
    scores = [score for score in (sweep.oldest_left, head) if score is not None]
    return Backlog(
        count=max(passed + ahead, stuck_count),
        oldest_due=epoch + max(0, min(scores)) * unit_ms / 1000 if scores else None,
        stuck=tuple(each.stuck for each in records),
        stuck_count=stuck_count,
    )
