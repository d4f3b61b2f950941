"""Running scanners. Each has a task per partition, one shared tick, and a report for each tick."""

import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable

import attrs
import outcome
import trio
from trio_util import periodic

from ffscan._errors import AccessError, ConfigError, NoDataError, NodeError
from ffscan._runner.context import Scanner
from ffscan._runner.hosting import Handlers
from ffscan._runner.journal import Journal
from ffscan._runner.results import Report, Summary, add_up, summarize
from ffscan._runner.shared import PartitionState, ScannerState, UnreportedWork
from ffscan._runner.site import WHOLE, BaseSite, Partitioning
from ffscan._runner.tasks import open_tasks
from ffscan._runner.visits import Visits
from ffscan._tasks import background, open_nursery
from ffscan._text import log

_LOOK_AGAIN = 2.0
"""The most seconds between looks for a scanner's data, while there is none."""
_SLOW_LOOK = 10.0
"""Seconds between reports while one such look goes on."""
_LAST_REPORT = 0.2
"""Seconds that `on_report` gets once the run is cancelled."""


@attrs.frozen(kw_only=True)
class RunSettings:
    """What all scanners of a run have in common."""

    site: BaseSite
    default_partitions: Callable[[], Awaitable[int]]
    """The count for a scanner without `find_partitioning`, when neither it nor the site has one."""
    cycles: int | None
    timeout: float
    on_report: Callable[[Report], object] | None
    on_progress: Callable[[int, int], object] | None = None
    """Called with the partitions that are through with this cycle, and their total."""
    grace: float = 1.0
    hurry: trio.Event = attrs.field(factory=trio.Event)
    """Setting it ends the grace."""
    handlers: Handlers = attrs.field(factory=Handlers)
    journal: Journal = attrs.field(factory=Journal)


async def run_all(run: RunSettings, scanners: tuple[Scanner, ...]) -> Summary:
    """Run the scanners side by side, for `run.cycles` or until cancelled."""
    loops = [_ScannerLoop(run, scanner) for scanner in scanners]
    async with run.handlers.open(), open_nursery() as nursery:
        for loop in loops:
            nursery.start_soon(loop.run)
    return summarize([loop.total for loop in loops if loop.total])


async def _locate(run: RunSettings, scanner: Scanner) -> Partitioning:
    find_partitioning = getattr(scanner, "find_partitioning", None)
    if find_partitioning is None:
        count = getattr(scanner, "partitions", None) or run.site.partitions
        return Partitioning(count or await run.default_partitions())
    found = await find_partitioning(run.site)
    if not isinstance(found, Partitioning):
        kind = type(found).__name__
        raise ConfigError(
            f"{scanner.name}: find_partitioning must return a Partitioning, not {kind}"
        )
    return found


class _ScannerLoop:
    """One scanner's ticks and reports."""

    def __init__(self, run: RunSettings, scanner: Scanner) -> None:
        self.total: Report | None = None
        """The reports so far added up, in a run with `cycles`."""
        self._run = run
        self._scanner = scanner
        self._quiet_outcomes = frozenset(getattr(scanner, "quiet_outcomes", None) or ())
        self._partitions: dict[int, PartitionState] = {}
        self._cycle = 0
        self._pending: set[int] = set()
        """The partitions that are not through with the latest cycle. The visits update it."""
        self._uncovered: set[int] = set()
        """The partitions that must still be covered before a report can be complete."""
        self._unrepaired = 0
        self._unexamined = 0
        self._planned = 0
        """Steps in the reports since the last complete one. Their items stay in the backlog."""

    async def run(self) -> None:
        partitioning = await self._find_data()
        if partitioning is None:
            return
        async with open_tasks(self._run.grace, self._run.hurry) as tasks:
            state = ScannerState(self._run.site, partitioning, tasks, self._run.handlers)
            try:
                await self._keep_ticking(state)
            except BaseException as error:
                await tasks.wind_down()
                # An `Exception` has come from `on_report`, which is then not called again.
                on_report = None if isinstance(error, Exception) else self._run.on_report
                await self._report_the_rest(state, on_report)
                raise

    async def _keep_ticking(self, state: ScannerState) -> None:
        partitioning = state.partitioning
        numbers = [number for number in range(partitioning.count) if state.owns(number)]
        if not numbers:
            log.warning("%s: this shard has none of its partitions", self._scanner.name)
        if partitioning.whole:
            numbers.insert(0, WHOLE)
        self._partitions = {number: PartitionState(number) for number in numbers}
        self._uncovered = set(numbers)

        interval, cycles = self._scanner.interval, self._run.cycles
        visits = Visits(
            self._scanner,
            state,
            self._partitions,
            timeout=getattr(self._scanner, "timeout", None) or self._run.timeout,
            last_cycle=cycles,
            on_progress=self._run.on_progress,
        )
        async with background() as nursery, contextlib.aclosing(periodic(interval)) as ticks:
            nursery.start_soon(state.tasks.watch_for_stop)
            visits.start(nursery)
            async for _ in ticks:
                started = trio.current_time()
                self._cycle += 1
                visits.begin_cycle(self._cycle, nursery)
                self._pending = visits.busy.left
                with trio.move_on_after(math.inf if cycles else interval):
                    await visits.busy.done.wait()
                if cycles:
                    await visits.wait_for_tasks()
                work, state.work = state.work, UnreportedWork()
                await self._publish(self._report(state, work, started), work.covered)
                if self._cycle == cycles:
                    break

    async def _report_the_rest(
        self, state: ScannerState, on_report: Callable[[Report], object] | None
    ) -> None:
        """Log the work since the last report. A scanner with tasks gets a last report too."""
        work = attrs.evolve(state.work, covered=set())
        if not (+work.outcomes or work.findings or work.planned or work.errors):
            return
        report = attrs.evolve(self._report(state, work, trio.current_time()), complete=False)
        self._run.journal.write(report, set(), self._quiet_outcomes)
        if on_report and state.tasks.were_used:
            with trio.move_on_after(_LAST_REPORT, shield=True):
                await _call(on_report, report)

    async def _find_data(self) -> Partitioning | None:
        """A run without end keeps looking. Any other has one look per cycle."""
        run = self._run
        began = trio.current_time()
        while self._cycle != run.cycles:
            look = await self._look(began)
            try:
                return look.unwrap()
            except (NoDataError, NodeError) as error:
                no_data = isinstance(error, NoDataError)
                if not no_data and (run.cycles or isinstance(error, AccessError)):
                    raise
                self._cycle += 1
                report = Report(
                    scanner=self._scanner.name,
                    cycle=self._cycle,
                    no_data=no_data,
                    errors={WHOLE: error},
                    unread=() if no_data else (WHOLE,),
                    unread_for=0.0 if no_data else trio.current_time() - began,
                )
            await self._publish(report, set())
            if self._cycle != run.cycles:
                await trio.sleep(min(self._scanner.interval, _LOOK_AGAIN))
        return None

    async def _look(self, began: float) -> outcome.Outcome[Partitioning]:
        """Look for the data once. A run without end keeps reporting, so as not to seem blocked."""
        results: list[outcome.Outcome[Partitioning]] = []
        ended = trio.Event()

        async def locate() -> None:
            try:
                results.append(outcome.Value(await _locate(self._run, self._scanner)))
            except Exception as error:
                results.append(outcome.Error(error))
            ended.set()

        async with background() as nursery:
            nursery.start_soon(locate)
            while True:
                with trio.move_on_after(math.inf if self._run.cycles else _SLOW_LOOK):
                    await ended.wait()
                if results:
                    return results[0]
                self._cycle += 1
                report = Report(
                    scanner=self._scanner.name,
                    cycle=self._cycle,
                    pending=(WHOLE,),
                    unread=(WHOLE,),
                    unread_for=trio.current_time() - began,
                )
                await self._publish(report, set())

    def _report(self, state: ScannerState, work: UnreportedWork, started: float) -> Report:
        self._uncovered = (self._uncovered - work.covered) | work.errors.keys()
        complete = not self._uncovered
        unrepaired = self._unrepaired + sum(not each.repaired for each in work.findings)
        unexamined = self._unexamined + work.unexamined
        planned_earlier = self._planned
        if complete or self._run.cycles:
            self._uncovered = set(self._partitions)
            self._unrepaired = 0
            self._unexamined = 0
            self._planned = 0
        else:
            self._unrepaired = unrepaired
            self._unexamined = unexamined
            self._planned += len(work.planned)
        now = trio.current_time()
        backlogs = [each.backlog for each in self._partitions.values() if each.backlog]
        due = [each.oldest_due for each in backlogs if each.oldest_due is not None]
        unread = self._unread(state, work)
        report = Report(
            scanner=self._scanner.name,
            cycle=self._cycle,
            duration=now - started,
            outcomes=work.outcomes,
            findings=work.findings,
            planned=work.planned,
            complete=complete,
            unrepaired=unrepaired,
            unexamined=unexamined,
            errors=work.errors,
            pending=tuple(sorted(self._pending)),
            backlog=sum(each.count for each in backlogs),
            oldest_overdue=max(0.0, now - min(due, default=now)),
            stuck=tuple(item for each in backlogs for item in each.stuck),
            stuck_count=sum(each.stuck_count for each in backlogs),
            dead=sum(each.dead for each in backlogs),
            unread=tuple(unread),
            unread_for=now - min(unread.values(), default=now),
        )
        return attrs.evolve(report, waiting=max(0, report.waiting - planned_earlier))

    def _unread(self, state: ScannerState, work: UnreportedWork) -> dict[int, float]:
        """The partitions whose backlog is unknown, and since when.

        A long visit means nothing for a scanner that has no backlog. Nor does an extra visit
        that merely happens to be under way.
        """
        unread = {}
        for number, partition in self._partitions.items():
            if partition.unread_since is None:
                continue
            is_behind = number in self._pending or number in work.errors
            if partition.is_silent or (state.has_backlog and is_behind):
                unread[number] = partition.unread_since
        return unread

    async def _publish(self, report: Report, covered: set[int]) -> None:
        self._run.journal.write(report, covered, self._quiet_outcomes)
        if self._run.cycles:
            self.total = add_up(self.total, report) if self.total else report
        if self._run.on_report:
            await _call(self._run.on_report, report)


async def _call(on_report: Callable[[Report], object], report: Report) -> None:
    result = on_report(report)
    if inspect.isawaitable(result):
        await result
