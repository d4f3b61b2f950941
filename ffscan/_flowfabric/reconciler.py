"""`IndexReconciler`: an audit of each partition, and the work that belongs to no partition."""

import collections
import re
from collections.abc import Iterable
from typing import ClassVar

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError, Error, NodeError
from ffscan._findings import Finding
from ffscan._flowfabric.audit import Audit, AuditPosition
from ffscan._flowfabric.examine import CycleState, Examiner
from ffscan._flowfabric.layout import DEFAULT_LANE, LANES_KEY, WHOLE, Layout, find_layout
from ffscan._flowfabric.requirements import require_scripts
from ffscan._flowfabric.rules import LANE_KINDS
from ffscan._flowfabric.site import Site
from ffscan._flowfabric.tenancy import Tenancy, tenant_of
from ffscan._jobs.keys.pages import scan
from ffscan._runner.context import ScanContext
from ffscan._runner.results import ScanResult
from ffscan._runner.site import Partitioning
from ffscan._tasks import for_each
from ffscan._text import log

_PARTITIONS_AT_ONCE = 64


def _parse_lanes(lanes: Iterable[str]) -> tuple[str, ...]:
    if isinstance(lanes, Iterable) and not isinstance(lanes, str):
        names = tuple(lanes)
        if all(isinstance(name, str) and re.fullmatch("[ -~]{1,64}", name) for name in names):
            return names
    raise ConfigError(
        f"lanes must be a list of names of 1 to 64 printable ASCII characters, not {lanes!r}"
    )


@attrs.frozen(kw_only=True)
class IndexReconciler(Tenancy):
    """Finds FlowFabric index entries that disagree with their execution, and can repair them.

    It runs on Redis or Valkey, and writes nothing unless `repair` is set. A suspect is read again
    in one transaction before it is reported, so an execution that changes raises no false alarm.

    Args:
        interval: Seconds between audits, at least 0.01.
        lanes: Lanes to audit beside those that are registered or that a core names.
        repair: Whether to mend what it finds. This needs Redis 7.0 or later, or Valkey.
        max_repairs: The most repairs per cycle and process. With 0, all count as `capped`.
        scan_keyspace: Whether to scan all keys each cycle too, for cores and lane indexes that
            nothing points to.
        namespace: Only executions whose core has this namespace. None: all.
        instance_tag: Only executions with this tag, as `(key, value)` or `"key=value"`. None: all.
        name: Its name in reports, logs and metrics.

    Raises:
        ConfigError: An argument is wrong.

    Cancelling the run leaves no repair half done, since each is one script. A repair that was on
    its way may have been made without being reported.
    """

    interval: float = _checks.field(_checks.number(0.01, "seconds"), 45.0)
    lanes: tuple[str, ...] = attrs.field(default=(), converter=_parse_lanes)
    repair: bool = _checks.field(_checks.flag, False)
    max_repairs: int = _checks.field(_checks.whole(0, 10**9), 1000)
    scan_keyspace: bool = _checks.field(_checks.flag, False)
    name: str = _checks.field(_checks.text, "index_reconciler")

    runs_on_trio: ClassVar[bool] = True
    supports_dry_run: ClassVar[bool] = True
    supported_backends: ClassVar[tuple[str, ...]] = ("redis",)
    quiet_outcomes: ClassVar[frozenset[str]] = frozenset(
        {"checked", "foreign", "unattributed", "planned", "capped"}
    )

    async def find_partitioning(self, site: Site) -> Partitioning:
        """Find the deployment's key layout and partition count. It only reads.

        Raises:
            NoDataError: There is no sign of FlowFabric.
            ConfigError: The settings contradict the deployment, or the server cannot repair.
        """
        if self.repair and not site.dry_run:
            await require_scripts(
                site.client, scanner=self.name, purpose="repair", alternative="audit without repair"
            )
        layout = await find_layout(site.client, site.partitions, site.tag_prefix)
        return Partitioning(layout.partitions, layout=layout, whole=True)

    async def scan_partition(self, ctx: ScanContext) -> None:
        """Audit one partition, going on from where a cancelled visit stopped.

        Raises the error of a repair that failed, but only once the rest has been audited.
        """
        lanes = ctx.shared("lanes", lambda: _Lanes({DEFAULT_LANE, *map(str.encode, self.lanes)}))
        cycle = await ctx.once_per_cycle("state", lambda: CycleState(self.max_repairs))
        visit = _Visit(self, ctx, lanes, cycle)
        if ctx.partition == WHOLE:
            with ctx.without_deadline():  # Each step has a time limit of its own.
                await visit.look_across_partitions()
        else:
            await visit.audit_partition()
        if ctx.partition in cycle.repair_errors:
            raise cycle.repair_errors[ctx.partition]


@attrs.define
class _Lanes:
    """The lanes that a run has learnt of. No key lists them all."""

    known: set[bytes]
    audited: dict[int, frozenset[bytes]] = attrs.field(factory=dict)
    """For each partition whose latest audit has ended well, the lanes that it knew of."""


@attrs.frozen
class _Visit:
    """One call of `scan_partition`."""

    scanner: IndexReconciler
    ctx: ScanContext
    lanes: _Lanes
    cycle: CycleState

    async def audit_partition(self) -> None:
        ctx = self.ctx
        self.lanes.audited.pop(ctx.partition, None)
        audit = self._audit_of(ctx.partition)
        progress = ctx.position or AuditPosition()
        while further := await audit.step(progress):
            progress = further
            ctx.record(position=progress)
        ctx.record(position=None)
        self.lanes.audited[ctx.partition] = progress.lanes

    async def look_across_partitions(self) -> None:
        """Look for more lanes, and audit them in the partitions that were through too soon."""
        registered = await self._registered_lanes()
        self.lanes.known |= registered
        highest = await self._search_keyspace() if self.scanner.scan_keyspace else 0
        await self.ctx.wait_for_partitions()
        behind = [each for each in self.lanes.audited.items() if each[1] != self.lanes.known]
        await for_each(behind, lambda each: self._catch_up(*each), at_once=_PARTITIONS_AT_ONCE)
        if highest >= self.ctx.partitions:
            raise Error(
                f"there are keys of partition {highest}, but only {self.ctx.partitions} "
                "partitions were audited; raise partitions"
            )

    async def _catch_up(self, partition: int, audited: frozenset[bytes]) -> None:
        """Audit the lanes that have become known beside those that were `audited`."""
        audit = self._audit_of(partition)
        progress: AuditPosition | None = AuditPosition(queue=(), lanes=audited)
        while progress:
            progress = await audit.step(progress)

    async def _registered_lanes(self) -> set[bytes]:
        replies = await self.ctx.client.batch([("SMEMBERS", LANES_KEY)], key=LANES_KEY)
        (reply,) = replies.checked(NodeError)
        if isinstance(reply, list):
            return set(reply)
        finding = Finding(
            kind="unknown_state",
            partition=WHOLE,
            key=LANES_KEY.decode(),
            detail="the key is not a set",
        )
        self.ctx.record(ScanResult(findings=[finding]), unknown_state=1)
        return set()

    async def _search_keyspace(self) -> int:
        """Check that each core is listed, and learn the lane of each index.

        Returns the highest partition that has keys, or 0 if none has.
        """
        layout: Layout = self.ctx.layout
        tag = re.escape(b"{%s:" % layout.prefix.encode()) + rb"(0|[1-9]\d{0,8})\}"
        kinds = b"|".join(LANE_KINDS)
        core_key = re.compile(rb"ff:exec:%s:((?:\{[^}]*\}:)?[^:]+):core" % tag, re.DOTALL)
        index_key = re.compile(rb"ff:idx:%s:lane:(.+):(?:%s)" % (tag, kinds), re.DOTALL)
        other_layout = b"ff:exec:{p:" if layout.prefix == "fp" else b"ff:exec:{fp:"
        ids = collections.defaultdict[int, list[bytes]](list)
        highest = 0
        in_other_layout = 0

        async def check_listed(partition: int) -> None:
            await self._audit_of(partition).check_listed(ids.pop(partition))

        async with scan(self.ctx.client, match=b"ff:[ei][xd]*") as pages:
            async for page in pages:
                for key in page.keys:
                    found = core_key.fullmatch(key) or index_key.fullmatch(key)
                    if found:
                        partition = int(found[1])
                        highest = max(highest, partition)
                        if found.re is index_key:
                            self.lanes.known.add(found[2])
                        elif self.ctx.owns(partition):
                            ids[partition].append(found[2])
                    elif key.endswith(b":core") and key.startswith(other_layout):
                        in_other_layout += 1
                await for_each(list(ids), check_listed, at_once=_PARTITIONS_AT_ONCE)
        if in_other_layout:
            log.warning(
                "%d executions of the other layout were not audited; see tag_prefix",
                in_other_layout,
            )
        return highest

    def _audit_of(self, partition: int) -> Audit:
        examiner = Examiner(
            ctx=self.ctx,
            partition=partition,
            keys=self.ctx.layout.keys(partition),
            tenant=tenant_of(self.scanner),
            cycle=self.cycle,
            repair=self.scanner.repair,
        )
        return Audit(examiner, self.lanes.known)
