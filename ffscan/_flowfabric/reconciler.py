"""The index reconciler."""

import collections
import re
from collections.abc import Iterable
from typing import ClassVar

import attrs

from ffscan import _checks
from ffscan._checks import checked
from ffscan._errors import ConfigError, Error, NodeError
from ffscan._flowfabric.audit import Audit, Walk
from ffscan._flowfabric.examine import Examiner, Ledger
from ffscan._flowfabric.layout import DEFAULT_LANE, LANES_KEY, Layout
from ffscan._flowfabric.rules import LANE_KINDS
from ffscan._flowfabric.tenancy import Tenancy
from ffscan._runner.context import WHOLE, ScanContext, check_interval
from ffscan._runner.results import Finding, ScanResult
from ffscan._scan.driver import scan
from ffscan._tasks import for_each


def _lanes(lanes: Iterable[str]) -> tuple[str, ...]:
    names = tuple(lanes) if isinstance(lanes, Iterable) and not isinstance(lanes, str) else ("",)
    if not all(isinstance(name, str) and re.fullmatch("[ -~]{1,64}", name) for name in names):
        raise ConfigError(
            f"lanes must be a list of names of 1 to 64 printable ASCII characters, not {lanes!r}"
        )
    return names


@attrs.frozen(kw_only=True)
class IndexReconciler(Tenancy):
    """Finds FlowFabric index entries that disagree with their execution, and can repair them."""

    interval: float = checked(check_interval, 45.0)
    lanes: tuple[str, ...] = attrs.field(default=(), converter=_lanes)
    """Lanes to audit beside those that are registered or that a core names."""
    repair: bool = checked(_checks.flag, False)
    max_repairs: int = checked(_checks.whole(0, 10**9), 1000)
    """Per cycle and process."""
    scan_keyspace: bool = checked(_checks.flag, False)
    """Also scan all keys each cycle, for cores and lane indexes that nothing points to."""
    name: str = checked(_checks.text, "index_reconciler")

    supports_dry_run: ClassVar[bool] = True

    async def scan_partition(self, ctx: ScanContext) -> None:
        lanes = ctx._shared.memo.get("lanes", lambda: {DEFAULT_LANE, *map(str.encode, self.lanes)})
        if ctx.partition == WHOLE:
            with ctx._overtime():  # The scan has its own patience.
                await self._search_keyspace(ctx, lanes)
            return
        audit = Audit(self._examiner(ctx, ctx.partition), lanes)
        walk = await _walk_on(ctx, audit, ctx.position or Walk())
        # The registry comes last: it may lie on another node, whose trouble must stop no audit.
        try:
            lanes |= await ctx._cycle_memo.load("registry", lambda: _registered_lanes(ctx))
        except NodeError:
            ctx.record(position=None)
            raise
        await _walk_on(ctx, audit, walk)
        ctx.record(position=None)

    async def _search_keyspace(self, ctx: ScanContext, lanes: set[bytes]) -> None:
        layout: Layout = ctx._shared.placement.layout
        tag = re.escape(b"{%s:" % layout.prefix.encode()) + rb"(0|[1-9]\d{0,8})\}"
        core = re.compile(rb"ff:exec:%s:((?:\{[^}]*\}:)?[^:]+):core" % tag, re.DOTALL)
        index = re.compile(rb"ff:idx:%s:lane:(.+):(?:%s)" % (tag, b"|".join(LANE_KINDS)), re.DOTALL)
        known, beyond = frozenset(lanes), set()
        hidden = collections.defaultdict[int, set[bytes]](set)
        cores = collections.defaultdict[int, list[bytes]](list)

        async def check_cores(partition: int) -> None:
            await Audit(self._examiner(ctx, partition), set()).check_listed(cores.pop(partition))

        async def walk_lanes(partition: int) -> None:
            rest = hidden[partition] - _lanes_taken(ctx).get(partition, frozenset())
            audit = Audit(self._examiner(ctx, partition), rest)
            walk: Walk | None = Walk(queue=())
            while walk:
                walk = await audit.step(walk)

        async with scan(ctx.client, match=b"ff:[ei][xd]*") as pages:
            async for page in pages:
                for key in page.keys:
                    if not (found := core.fullmatch(key) or index.fullmatch(key)):
                        continue
                    partition, name = int(found[1]), found[2]
                    if partition >= layout.partitions:
                        beyond.add(partition)
                    elif not ctx._shared.is_mine(partition):
                        continue
                    elif found.re is core:
                        cores[partition].append(name)
                    elif name not in known:
                        hidden[partition].add(name)
                await for_each(list(cores), check_cores, at_once=64)
        await for_each(list(hidden), walk_lanes, at_once=64)
        if beyond:
            raise Error(
                f"there are keys of partition {max(beyond)}, but only {layout.partitions} "
                "partitions were audited; raise partitions"
            )

    def _examiner(self, ctx: ScanContext, partition: int) -> Examiner:
        ledger = ctx._cycle_memo.get(Ledger, lambda: Ledger(self.max_repairs))
        keys = ctx._shared.placement.layout.keys(partition)
        return Examiner(ctx, partition, keys, self, ledger, self.repair)


async def _walk_on(ctx: ScanContext, audit: Audit, walk: Walk) -> Walk:
    while further := await audit.step(walk):
        walk = further
        ctx.record(position=walk)
        _lanes_taken(ctx)[ctx.partition] = walk.lanes
    return walk


def _lanes_taken(ctx: ScanContext) -> dict[int, frozenset[bytes]]:
    """The lanes that each partition's own task has taken on in this cycle."""
    return ctx._cycle_memo.get("taken", dict)


async def _registered_lanes(ctx: ScanContext) -> set[bytes]:
    (reply,) = (await ctx.client._router.send(LANES_KEY, [("SMEMBERS", LANES_KEY)])).checked(
        NodeError
    )
    if isinstance(reply, list):
        return set(reply)
    finding = Finding(
        kind="unknown_state",
        partition=WHOLE,
        execution_id=None,
        key=LANES_KEY.decode(),
        detail="the key is not a set",
    )
    ctx.record(ScanResult(findings=[finding]), unknown_state=1)
    return set()
