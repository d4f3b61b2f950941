"""The scanner that a config file calls `prune`."""

from typing import ClassVar

import attrs

from ffscan import _checks
from ffscan._findings import Finding
from ffscan._jobs.backup.file import FileName, backup_for_one_cycle
from ffscan._jobs.cycle import uncovered
from ffscan._jobs.dry_run import DryRun
from ffscan._jobs.prune.job import GRACE, Pruning
from ffscan._jobs.prune.result import Pruned
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.selection import Selection
from ffscan._runner.context import ScanContext, check_interval
from ffscan._runner.results import ScanResult
from ffscan._runner.site import BaseSite, Partitioning
from ffscan._scan.options import Options
from ffscan._text import plural, printable
from ffscan.state._filter import Patterns

_UNRESOLVED = "has no member whose key exists, and is left alone; check target, or set force"


@attrs.frozen(kw_only=True)
class PruneScanner:
    """Runs one prune from its start in each cycle.

    The arguments are those of `prune_members`. `limit` is for each cycle.
    """

    target: str
    match: Patterns = None
    exclude: Patterns = None
    type: str | None = None
    all_keys: bool = False
    force: bool = False
    grace: float = GRACE
    backup: FileName | None = None
    limit: int | None = None
    members_per_second: float | None = None
    count: int | None = None
    rate: float | None = None
    interval: float = _checks.field(check_interval, 3600.0)
    name: str = _checks.field(_checks.text, "prune")

    runs_on_trio: ClassVar[bool] = True
    supports_dry_run: ClassVar[bool] = True
    supported_backends: ClassVar[tuple[str, ...]] = ("redis",)
    quiet_outcomes: ClassVar[frozenset[str]] = frozenset({"examined", "planned", "unlisted"})

    def __attrs_post_init__(self) -> None:
        self._job(shard=None, dry_run=False)  # So that a mistake shows before the run.

    def _job(self, *, shard: tuple[int, int] | None, dry_run: bool) -> Pruning:
        return Pruning(
            selection=Selection.of(
                match=self.match, exclude=self.exclude, type=self.type, shard=shard
            ),
            target=self.target,
            options=Options(count=self.count, rate=self.rate, allow_non_covered_slots=True),
            all_keys=self.all_keys,
            force=self.force,
            grace=self.grace,
            backup=self.backup,
            limit=self.limit,
            members_per_second=self.members_per_second,
            dry_run=dry_run,
        )

    async def find_partitioning(self, site: BaseSite) -> Partitioning:
        """One partition for each shard."""
        return Partitioning(site.shard[1])

    async def scan_partition(self, ctx: ScanContext) -> None:
        """Prune the indexes in this shard's slots. Raises afterwards if some were out of reach."""
        job = self._job(shard=ctx.shard, dry_run=ctx.dry_run)
        pace = ctx.shared("pace", lambda: Pace(self.members_per_second))
        dry_run, last = DryRun(ctx, "remove"), Pruned(state=job.selection.start)

        def record(progress: Pruned) -> None:
            nonlocal last
            ctx.record(
                examined=progress.examined - last.examined,
                put_back=progress.put_back - last.put_back,
            )
            last, removals = progress, progress.removals
            if ctx.dry_run:
                dry_run.plan([b"%b from %b" % (it, key) for key, some in removals for it in some])
            else:
                ctx.record(removed=sum(len(members) for _, members in removals))

        # The job has its own patience.
        with ctx.without_deadline(), backup_for_one_cycle(job.backup, job.dry_run) as file:
            done = await job.run(ctx.client, None, record, pace, file=file)
        record(done)
        ctx.record(
            ScanResult(findings=_findings(done, ctx.partition)),
            evicted=done.surroundings.evicted or 0,
        )
        if done.state.gaps:
            raise uncovered(done.state)


def _findings(done: Pruned, partition: int) -> list[Finding]:
    found = [("unresolved", pattern, _UNRESOLVED) for pattern in done.unresolved]
    if done.limit_reached:
        patterns = printable(b" ".join(done.state.filter.patterns)) or "*"
        detail = f"has more to remove than the limit of {plural(done.spent, 'member')} for a cycle"
        found.append(("limit_reached", patterns, detail))
    return [
        Finding(kind=kind, partition=partition, key=key, detail=detail)
        for kind, key, detail in found
    ]
