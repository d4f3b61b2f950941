"""Running one scanner: a task per partition, one shared tick, and a report for each tick."""

import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable

import attrs
import trio
from trio_util import periodic

from ffscan._errors import AccessError, NoDataError, NodeError
from ffscan._runner.context import ScanContext, Scanner
from ffscan._runner.journal import Journal
from ffscan._runner.results import Report, Summary, add_up, summarize
from ffscan._runner.shared import WHOLE, Countdown, Memo, Placement, Shared, Tally
from ffscan._tasks import background, open_nursery
from ffscan._text import log

_LOOK_AGAIN = 2.0
"""The most seconds between looks for a scanner's data, while there is none."""


@attrs.frozen(kw_only=True)
class Run:
    """What all scanners of a run have in common."""

    backend: object
    place: Callable[[Scanner], Awaitable[Placement]]
    """Raises `NoDataError` if there is nothing for that scanner yet."""
    cycles: int | None
    timeout: float
    dry_run: bool
    shard: tuple[int, int]
    on_report: Callable[[Report], object] | None
    on_progress: Callable[[int, int], object] | None = None
    """Called with the partitions that are through with this cycle, and their total."""
    journal: Journal = attrs.field(factory=Journal)


async def run_all(run: Run, scanners: tuple[Scanner, ...]) -> Summary:
    loops = [_Loop(run, scanner) for scanner in scanners]
    async with open_nursery() as nursery:
        for loop in loops:
            nursery.start_soon(loop.run)
    return summarize([loop.total for loop in loops if loop.total])


class _Loop:
    def __init__(self, run: Run, scanner: Scanner) -> None:
        self.total: Report | None = None
        self._run, self._scanner = run, scanner
        self._timeout = getattr(scanner, "timeout", None) or run.timeout
        self._contexts: dict[int, ScanContext] = {}
        self._cycle, self._cycle_memo = 0, Memo()
        self._tick, self._busy = trio.Event(), Countdown(())
        self._uncovered: set[int] = set()
        self._unrepaired = 0

    async def run(self) -> None:
        if not (shared := await self._find_data()):
            return
        mine = [each for each in range(shared.placement.partitions) if shared.is_mine(each)]
        if not mine:
            log.warning("%s: this shard has none of its partitions", self._scanner.name)
        self._uncovered = {*mine, *[WHOLE] * shared.placement.whole}
        self._contexts = {each: ScanContext(shared, each) for each in sorted(self._uncovered)}
        interval, cycles = self._scanner.interval, self._run.cycles
        async with background() as nursery, contextlib.aclosing(periodic(interval)) as ticks:
            for ctx in self._contexts.values():
                nursery.start_soon(self._keep_covering, ctx, self._tick)
            async for _ in ticks:
                started = trio.current_time()
                self._begin_cycle(shared)
                with trio.move_on_after(math.inf if cycles else interval):
                    await self._busy.done.wait()
                tally, shared.tally = shared.tally, Tally()
                await self._publish(self._report(tally, started), tally.covered)
                if self._cycle == cycles:
                    break

    async def _find_data(self) -> Shared | None:
        """A run without end keeps looking. Any other has one look per cycle."""
        run = self._run
        while self._cycle != run.cycles:
            try:
                placement = await run.place(self._scanner)
                return Shared(run.backend, placement, run.dry_run, run.shard)
            except (NoDataError, NodeError) as error:
                no_data = isinstance(error, NoDataError)
                if not no_data and (run.cycles or isinstance(error, AccessError)):
                    raise
                self._cycle += 1
                name, errors = self._scanner.name, {WHOLE: error}
                report = Report(scanner=name, cycle=self._cycle, no_data=no_data, errors=errors)
            await self._publish(report, set())
            if self._cycle != run.cycles:
                await trio.sleep(min(self._scanner.interval, _LOOK_AGAIN))
        return None

    def _begin_cycle(self, shared: Shared) -> None:
        if WHOLE not in self._busy.left:
            shared.awaited = Countdown(self._contexts.keys() - {WHOLE})
        self._cycle, self._cycle_memo = self._cycle + 1, Memo()
        self._busy, shared.tick = Countdown(self._contexts), self._cycle
        self._tick.set()
        self._tick = trio.Event()

    async def _keep_covering(self, ctx: ScanContext, tick: trio.Event) -> None:
        """A partition that is still at work misses the tick, so its passes never overlap."""
        while True:
            await tick.wait()
            ctx.cycle, ctx._cycle_memo = self._cycle, self._cycle_memo
            try:
                await self._cover(ctx)
            except Exception as error:
                ctx._shared.tally.errors[ctx.partition] = error
            else:
                ctx._shared.tally.covered.add(ctx.partition)
            tick = self._tick
            self._busy.discard(ctx.partition)
            ctx._shared.awaited.discard(ctx.partition)
            if self._run.on_progress:
                self._run.on_progress(
                    len(self._contexts) - len(self._busy.left), len(self._contexts)
                )

    async def _cover(self, ctx: ScanContext) -> None:
        while True:
            before = ctx.position
            with trio.CancelScope(deadline=trio.current_time() + self._timeout) as ctx._deadline:
                if (result := await self._scanner.scan_partition(ctx)) is not None:
                    ctx.record(result)
                return
            if ctx.position == before:
                raise TimeoutError(f"no progress in {self._timeout:g} s, the timeout for a pass")

    def _report(self, tally: Tally, started: float) -> Report:
        self._uncovered = (self._uncovered - tally.covered) | tally.errors.keys()
        complete = not self._uncovered
        unrepaired = self._unrepaired + sum(not each.repaired for each in tally.findings)
        if complete or self._run.cycles:
            self._uncovered, self._unrepaired = set(self._contexts), 0
        else:
            self._unrepaired = unrepaired
        now = trio.current_time()
        backlogs = [ctx._backlog for ctx in self._contexts.values() if ctx._backlog]
        due = [each.oldest_due for each in backlogs if each.oldest_due is not None]
        return Report(
            scanner=self._scanner.name,
            cycle=self._cycle,
            duration=now - started,
            outcomes=tally.outcomes,
            findings=tally.findings,
            planned=tally.planned,
            complete=complete,
            unrepaired=unrepaired,
            errors=tally.errors,
            pending=tuple(sorted(self._busy.left)),
            backlog=sum(each.count for each in backlogs),
            oldest_overdue=max(0.0, now - min(due, default=now)),
            stuck=tuple(item for each in backlogs for item in each.stuck),
            stuck_count=sum(each.stuck_count for each in backlogs),
        )

    async def _publish(self, report: Report, covered: set[int]) -> None:
        self._run.journal.write(report, covered)
        if self._run.cycles:
            self.total = add_up(self.total, report) if self.total else report
        if self._run.on_report and inspect.isawaitable(result := self._run.on_report(report)):
            await result
