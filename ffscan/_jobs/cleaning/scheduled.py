"""The scanners that a config file calls `delete` and `expire`."""

from typing import ClassVar

import attrs

from ffscan import _checks
from ffscan._findings import Finding
from ffscan._jobs.backup.file import backup_for_one_cycle
from ffscan._jobs.cleaning.job import BackupChoice, Changes, Cleaning
from ffscan._jobs.cleaning.saving import MAX_KEY_SIZE
from ffscan._jobs.cleaning.writes import Delete, Expire, Write
from ffscan._jobs.cycle import uncovered
from ffscan._jobs.dry_run import DryRun
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.where import Where
from ffscan._runner.context import ScanContext, check_interval
from ffscan._runner.results import ScanResult
from ffscan._runner.site import BaseSite, Partitioning
from ffscan._scan.options import Options
from ffscan._text import plural, printable
from ffscan.state._filter import Patterns

_UNSAVED = "is over max_key_size or keeps changing, so it cannot be backed up and is left alone"


@attrs.frozen(kw_only=True)
class _CleaningScanner:
    """Runs one job from its start in each cycle. What an earlier cycle did needs no doing again.

    The arguments are those of `delete_keys` and `Where`. `limit` is for each cycle.
    """

    match: Patterns = None
    exclude: Patterns = None
    type: str | None = None
    no_ttl: bool = False
    idle_for: float | None = None
    trust_idle_times: bool = False
    larger_than: int | None = None
    all_keys: bool = False
    backup: BackupChoice = None
    max_key_size: int = MAX_KEY_SIZE
    limit: int | None = None
    keys_per_second: float | None = None
    count: int | None = None
    rate: float | None = None
    interval: float = _checks.field(check_interval, 3600.0)

    outcome: ClassVar[str]
    runs_on_trio: ClassVar[bool] = True
    supports_dry_run: ClassVar[bool] = True
    supported_backends: ClassVar[tuple[str, ...]] = ("redis",)
    quiet_outcomes: ClassVar[frozenset[str]] = frozenset({"left_alone", "planned", "unlisted"})

    def __attrs_post_init__(self) -> None:
        self._job(shard=None, dry_run=False)  # So that a mistake shows before the run.

    def _write(self) -> Write:
        raise NotImplementedError

    def _job(self, *, shard: tuple[int, int] | None, dry_run: bool) -> Cleaning:
        return Cleaning(
            write=self._write(),
            selection=Selection.of(
                match=self.match,
                exclude=self.exclude,
                type=self.type,
                where=Where(**{name: getattr(self, name) for name in attrs.fields_dict(Where)}),
                shard=shard,
            ),
            options=Options(count=self.count, rate=self.rate, allow_non_covered_slots=True),
            all_keys=self.all_keys,
            backup=self.backup,
            max_key_size=self.max_key_size,
            limit=self.limit,
            keys_per_second=self.keys_per_second,
            dry_run=dry_run,
        )

    async def find_partitioning(self, site: BaseSite) -> Partitioning:
        """One partition for each shard."""
        _, shards = site.shard
        return Partitioning(shards)

    async def scan_partition(self, ctx: ScanContext) -> None:
        """Clean this shard's slots. Raises afterwards if nobody served some of them."""
        job = self._job(shard=ctx.shard, dry_run=ctx.dry_run)
        pace = ctx.shared("pace", lambda: Pace(self.keys_per_second))
        recorder = _Recorder(ctx, job.write.verb, self.outcome)
        # Trust is for the primaries of the first cycle. Nobody has vouched for a later failover.
        trusted = ctx.shared("trusted", set[str])
        # The job has its own patience.
        with ctx.without_deadline(), backup_for_one_cycle(job.backup, job.dry_run) as file:
            done = await job.run(ctx.client, None, recorder.record, pace, trusted, file=file)
        ctx.record(evicted=done.surroundings.evicted or 0)
        details = [("unvouched", reason) for reason in done.unvouched]
        if done.limit_reached:
            limit = f"the limit of {plural(done.spent, 'key')} for a cycle"
            details.append(("limit_reached", f"has more keys to {job.write.verb} than {limit}"))
        patterns = printable(b" ".join(done.state.filter.patterns)) or "*"
        findings = [
            Finding(kind=kind, partition=ctx.partition, key=patterns, detail=detail)
            for kind, detail in details
        ]
        findings += [
            Finding(kind="unsaved", partition=ctx.partition, key=printable(key), detail=_UNSAVED)
            for key in done.unsaved
        ]
        ctx.record(ScanResult(findings=findings))
        if done.state.gaps and not (done.unvouched or done.unsaved):
            raise uncovered(done.state)


@attrs.frozen(kw_only=True)
class DeleteScanner(_CleaningScanner):
    name: str = _checks.field(_checks.text, "delete")

    outcome: ClassVar[str] = "deleted"

    def _write(self) -> Write:
        return Delete()


@attrs.frozen(kw_only=True)
class ExpireScanner(_CleaningScanner):
    name: str = _checks.field(_checks.text, "expire")
    ttl: float
    jitter: float = 0
    allow_eviction: bool = False

    outcome: ClassVar[str] = "given_ttl"

    def _write(self) -> Write:
        return Expire(ttl=self.ttl, jitter=self.jitter)

    def _job(self, *, shard: tuple[int, int] | None, dry_run: bool) -> Cleaning:
        job = super()._job(shard=shard, dry_run=dry_run)
        return attrs.evolve(job, allow_eviction=self.allow_eviction)


class _Recorder:
    """Puts one cycle's progress into the report as it goes."""

    def __init__(self, ctx: ScanContext, action: str, outcome: str) -> None:
        self._ctx = ctx
        self._dry_run = DryRun(ctx, action)
        self._outcome = outcome
        self._left_alone = 0

    def record(self, progress: Changes) -> None:
        ctx, keys = self._ctx, progress.keys
        ctx.record(left_alone=progress.left_alone - self._left_alone)
        self._left_alone = progress.left_alone
        if ctx.dry_run:
            self._dry_run.plan(keys)
        else:
            ctx.record(ScanResult(outcomes={self._outcome: len(keys)}))
