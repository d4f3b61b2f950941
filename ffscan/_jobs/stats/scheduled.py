"""The scanner that a config file calls `stats`."""

import math
from typing import ClassVar

import attrs

from ffscan import _checks
from ffscan._errors import Error
from ffscan._findings import Finding
from ffscan._jobs.stats.census import Census
from ffscan._jobs.stats.policy import Inspection, Policy, Violation
from ffscan._jobs.stats.result import KeyStats
from ffscan._keyspace.selection import Selection
from ffscan._runner.context import ScanContext, check_interval
from ffscan._runner.results import ScanResult
from ffscan._scan.options import Options
from ffscan._text import printable
from ffscan.state._filter import Patterns

Gauges = dict[tuple[str, ...], float]
"""Values, by the name of their metric and then by its labels."""


@attrs.frozen(kw_only=True)
class StatsScanner:
    """Checks every key against a policy in each cycle. Each violation is a finding.

    A limit is for a whole family, so the work is not shared out: shard 0 does it all.
    """

    policy: Policy
    name: str = _checks.field(_checks.text, "stats")
    match: Patterns = None
    exclude: Patterns = None
    count: int | None = None
    rate: float | None = None
    interval: float = _checks.field(check_interval, 3600.0)
    _gauges: Gauges = attrs.field(factory=dict, init=False, eq=False, repr=False)

    partitions: ClassVar[int] = 1
    runs_on_trio: ClassVar[bool] = True
    supports_dry_run: ClassVar[bool] = True
    supported_backends: ClassVar[tuple[str, ...]] = ("redis",)
    quiet_outcomes: ClassVar[frozenset[str]] = frozenset({"keys"})

    def __attrs_post_init__(self) -> None:
        self._census(every_db=False)  # So that a mistake shows before the run.

    def ffscan_gauges(self) -> Gauges:
        """For `Monitor`: the figures of the last cycle that ended, or NaN unless it saw all."""
        return self._gauges.copy()

    async def scan_partition(self, ctx: ScanContext) -> None:
        """Raises, after recording what it found, if it could not check every key."""
        census = self._census(every_db=not ctx.client.parts.nodes.endpoint.names_db)
        inspection = Inspection(self.policy)
        gauges = dict.fromkeys(_gauges_of(inspection, None), math.nan)
        self._gauges.update(gauges | self._gauges)
        try:
            with ctx.without_deadline():  # The census has its own patience.
                await census.run(ctx.client, lambda _db, facts: inspection.add(facts))
            stats = census.result()
            assert stats
            verdict = inspection.verdict(stats)
            findings = [_as_finding(each, ctx.partition) for each in verdict.violations]
            ctx.record(ScanResult(findings=findings), keys=stats.keys)
            if verdict.unchecked:
                unread = [f"database {db}: {why}" for db, why in stats.unread_dbs.items()]
                assumed = [f"it assumes that {each}" for each in stats.assumed]
                causes = *unread, *assumed, *stats.unavailable.values()
                reasons = "; ".join([*verdict.unchecked, *causes])
                raise Error(f"the policy could not be checked in full: {reasons}")
            gauges = _gauges_of(inspection, stats)
        finally:
            self._gauges.update(gauges)

    def _census(self, *, every_db: bool) -> Census:
        selection = Selection.of(match=self.match, exclude=self.exclude)
        options = Options(count=self.count, rate=self.rate, allow_non_covered_slots=True)
        return Census(selection, selection.start, options, 1, every_db=every_db)


def _gauges_of(inspection: Inspection, stats: KeyStats | None) -> Gauges:
    def known(column: str, value: int) -> float:
        return value if stats and column not in stats.unavailable else math.nan

    gauges: Gauges = {
        ("undeclared_keys",): inspection.undeclared.keys.count,
        ("undeclared_bytes",): known("bytes", inspection.undeclared.size),
    }
    for usage in inspection.usages:
        family = usage.family.match
        gauges["family_keys", family] = usage.keys.count
        gauges["family_bytes", family] = known("bytes", usage.size)
        gauges["family_keys_without_ttl", family] = known("ttl", usage.lasting.count)
        gauges["family_violations", family] = usage.breaches
    return gauges


def _as_finding(violation: Violation, partition: int) -> Finding:
    examples = ", ".join(printable(each[:120]) for each in violation.examples)
    return Finding(
        kind=violation.rule,
        partition=partition,
        key=violation.pattern,
        detail=f"has {violation.detail}, such as {examples}",
    )
