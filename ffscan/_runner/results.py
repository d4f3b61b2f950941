"""What scanners tell the runner, and what the runner tells its caller."""

import collections
import types
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from ffscan._findings import Finding


def _counts(counts: Mapping[str, int]) -> Mapping[str, int]:
    """A read-only copy of the counts above 0, in which any other name reads as 0."""
    return types.MappingProxyType(+collections.Counter(counts))


def _tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


def _read_only(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return types.MappingProxyType(dict(mapping))


def _restore(kind: type["ScanResult"], arguments: dict[str, Any]) -> "ScanResult":
    return kind(**arguments)


@attrs.frozen(kw_only=True)
class Stuck:
    """An overdue item that could not be handled. It stays in its index."""

    partition: int
    member: bytes
    error: str
    """Why, the last time that it was tried."""


@attrs.frozen(kw_only=True)
class Planned:
    """What a dry run would have done."""

    partition: int
    action: str
    target: bytes
    detail: str = attrs.field(default="", eq=False)
    """More about it, such as when it was due."""


@attrs.frozen(kw_only=True)
class ScanResult:
    """Some work that was done.

    `outcomes` counts what happened, by name. Counts of 0 or less are dropped, and a name that is
    absent reads as 0. Results can be pickled, provided that any errors in them can.
    """

    outcomes: Mapping[str, int] = attrs.field(factory=dict, converter=_counts)
    findings: tuple[Finding, ...] = attrs.field(default=(), converter=_tuple)
    planned: tuple[Planned, ...] = attrs.field(default=(), converter=_tuple)
    unexamined: int = 0
    """Items that were found and not looked at, as in a dry run. They keep it from being clean.

    A report counts those since the last complete report.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # A read-only mapping cannot be pickled, so it travels as a dictionary.
        arguments = {}
        for field in attrs.fields(type(self)):
            value = getattr(self, field.name)
            is_read_only = isinstance(value, types.MappingProxyType)
            arguments[field.alias] = dict(value) if is_read_only else value
        return _restore, (type(self), arguments)


@attrs.frozen
class Backlog:
    """What is overdue in one partition at present."""

    count: int = 0
    oldest_due: float | None = None
    """On Trio's clock, so that the age goes on growing while the partition cannot be read."""
    stuck: tuple[Stuck, ...] = ()
    stuck_count: int = 0
    dead: int = 0


@attrs.frozen(kw_only=True)
class Report(ScanResult):
    """One cycle of one scanner: the work since its last report, and how things stand."""

    scanner: str
    cycle: int
    duration: float = 0.0
    """Seconds from the tick to this report."""
    complete: bool = False
    """Whether every partition was covered since the last complete report, and none failed now."""
    no_data: bool = False
    """Whether the scanner found nothing to work on, not even empty partitions."""
    errors: Mapping[int, Exception] = attrs.field(factory=dict, converter=_read_only)
    """The partitions that failed or hung. -1 stands for work that belongs to no partition."""
    pending: tuple[int, ...] = ()
    """The partitions that are still at work."""
    backlog: int = 0
    """Overdue items that are still waiting, stuck ones included."""
    oldest_overdue: float = 0.0
    """The age of the oldest of them, in seconds."""
    unrepaired: int = 0
    """Findings left unrepaired since the last complete report, which may be several ticks ago."""
    stuck: tuple[Stuck, ...] = ()
    stuck_count: int = 0
    """May exceed `len(stuck)`, which is bounded."""
    dead: int = 0
    """Dead letters: items that have used up their attempts, and wait to be revived."""
    unread: tuple[int, ...] = ()
    """The partitions whose backlog is unknown, because their visit failed or has no answer yet.

    `backlog`, `oldest_overdue`, `stuck` and `dead` hold only what was last known of them.
    """
    unread_for: float = 0.0
    """Seconds for which the longest of them has been unread. An item may be that much overdue."""
    waiting: int = attrs.field()
    """Overdue items that the cycle left, as for a lock, and that are neither stuck nor planned.

    It is 0 if the whole backlog fell due after the tick, as that is the next cycle's work.
    """

    @waiting.default
    def _count_waiting(self) -> int:
        if self.oldest_overdue <= self.duration:
            return 0
        return max(0, self.backlog - self.stuck_count - len(self.planned))

    @property
    def clean(self) -> bool:
        """Whether it is complete, with nothing waiting, stuck, dead, unrepaired or unexamined."""
        left = self.waiting or self.stuck_count or self.dead or self.unrepaired or self.unexamined
        return self.complete and not left


@attrs.frozen(kw_only=True)
class Summary(ScanResult):
    """A whole run. `summary[name]` is one scanner's reports added up."""

    scanners: Mapping[str, Report] = attrs.field(converter=_read_only)

    def __getitem__(self, name: str) -> Report:
        return self.scanners[name]

    @property
    def complete(self) -> bool:
        """Whether every cycle of every scanner covered all of its partitions."""
        return all(report.complete for report in self.scanners.values())

    @property
    def clean(self) -> bool:
        """Whether it is complete, with nothing waiting, stuck, dead, unrepaired or unexamined."""
        return all(report.clean for report in self.scanners.values())

    @property
    def no_data(self) -> bool:
        """Whether some scanner still had nothing to work on in its last cycle."""
        return any(report.no_data for report in self.scanners.values())


def add_up(earlier: Report, later: Report) -> Report:
    """The work of both reports, and how things stand in the later one."""
    return attrs.evolve(
        later,
        outcomes=_total(earlier, later),
        findings=earlier.findings + later.findings,
        planned=earlier.planned + later.planned,
        unrepaired=earlier.unrepaired + later.unrepaired,
        unexamined=earlier.unexamined + later.unexamined,
        duration=earlier.duration + later.duration,
        complete=earlier.complete and later.complete,
        errors={**earlier.errors, **later.errors},
    )


def summarize(reports: list[Report]) -> Summary:
    """The summary of a run, from one added-up report for each scanner."""
    return Summary(
        outcomes=_total(*reports),
        findings=[finding for report in reports for finding in report.findings],
        planned=[step for report in reports for step in report.planned],
        unexamined=sum(report.unexamined for report in reports),
        scanners={report.scanner: report for report in reports},
    )


def _total(*results: ScanResult) -> Mapping[str, int]:
    return sum((collections.Counter(each.outcomes) for each in results), collections.Counter())
