"""What a `DeadlineScanner` would handle, found with reads alone."""

from ffscan._deadlines.sorted_set import SortedSet
from ffscan._deadlines.sweep import Entry, Sweep
from ffscan._deadlines.units import due_date, misfiled_ranges, why_held
from ffscan._runner.context import ScanContext
from ffscan._runner.results import Planned, ScanResult, Stuck

_PAGE = 1000
_LISTED_PER_UNIT = 20
"""How many of a partition's held members are named."""


async def list_what_is_due(ctx: ScanContext, source: SortedSet) -> None:
    """Record a step for each member that is due, and report those that are held as stuck."""
    partition, unit_ms = ctx.partition, source.unit_ms
    due = await source.fetch(Sweep(), _PAGE)
    now_ms = due.now_ms

    stuck, held = [], 0
    for low, high, _ in misfiled_ranges(unit_ms, now_ms):
        entries, total = await source.read_range(low, high, _LISTED_PER_UNIT)
        held += total
        for score, member in entries:
            why = why_held(score, unit_ms, now_ms) or ""
            stuck.append(Stuck(partition=partition, member=member, error=why))

    def step(entry: Entry) -> Planned:
        date = due_date(entry.score, unit_ms)
        return Planned(
            partition=partition, action="handle", target=entry.member, detail=f"due {date}"
        )

    count, overdue = held, None
    while True:
        ready = [each for each in due.entries if not why_held(each.score, unit_ms, now_ms)]
        ctx.record(ScanResult(planned=list(map(step, ready))), planned=len(ready))
        count += len(ready)
        if ready and overdue is None:
            overdue = (now_ms - max(0, ready[0].score) * unit_ms) / 1000
        if due.last:
            break
        rank = due.rank + len(due.entries)
        due = await source.fetch(Sweep(cutoff_ms=now_ms, after=due.entries[-1], rank=rank), _PAGE)
    ctx.report_backlog(count, overdue=overdue, stuck=stuck, stuck_count=held)
