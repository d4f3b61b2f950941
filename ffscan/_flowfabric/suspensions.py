"""The scanner that times out FlowFabric's suspensions, and its action on Redis and Valkey."""

import contextlib
import functools
import importlib.resources
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import attrs

from ffscan import _checks
from ffscan._deadlines.sorted_set import seconds_until_due
from ffscan._errors import ConfigError, NodeError
from ffscan._flowfabric import expiry, requirements
from ffscan._flowfabric.layout import (
    CONFIG_KEY,
    SUSPENSION_TIMEOUT,
    WHOLE,
    Keys,
    Layout,
    default_partitions,
    find_layout,
)
from ffscan._flowfabric.postgres.index import SuspensionRows
from ffscan._flowfabric.site import Site
from ffscan._flowfabric.tenancy import Tenancy, tenant_of
from ffscan._flowfabric.turns import Turns
from ffscan._runner.context import ScanContext
from ffscan._runner.site import Partitioning
from ffscan.deadlines import GONE, Entry, EntryResult, EntryStatus, SortedSet, drain

_SCRIPT = importlib.resources.files(__package__).joinpath("expire.lua").read_bytes()
_BATCH = 50
_ROWS = 200
"""The batch on PostgreSQL, where each costs a transaction."""
_READS = 3
"""How often an execution is read again in one go, when it changes between read and write."""


class _IndexLookout:
    """The runner's `Lookout` on Redis and Valkey, where one read covers a node's indexes."""

    def group_of(self, ctx: ScanContext) -> str | None:
        return ctx.client.node_for(_index_key(ctx)) if ctx.backend == "redis" else None

    async def quiet_for(self, group: Sequence[ScanContext]) -> list[float]:
        return await seconds_until_due(group[0].client, list(map(_index_key, group)), unit_ms=1)

    def puts_off(self, ctx: ScanContext) -> bool:
        return ctx.backend == "redis" and _turns(ctx).puts_off(ctx)


@attrs.frozen(kw_only=True)
class SuspensionTimeoutScanner(Tenancy):
    """Applies its `timeout_behavior` to each FlowFabric suspension whose time is up.

    It runs on Redis 7.0 or later, on Valkey, and on PostgreSQL.

    Args:
        interval: Seconds between sweeps, at least 0.01. A deadline that a sweep has seen coming
            is met on time, so this bounds the lateness of those that are filed at short notice.
        rate: The most suspensions per second, over all partitions. None: no cap.
        via: "function" calls FlowFabric's `ff_expire_suspension`, and "script" runs ffscan's own
            script, which is safer. "auto" takes the script, unless the node has a version of the
            function that the script is not tested against. Leave it out on PostgreSQL.
        namespace: Only executions whose core has this namespace. None: all.
        instance_tag: Only executions with this tag, as `(key, value)` or `"key=value"`. None: all.
        name: Its name in reports, logs and metrics.

    Raises:
        ConfigError: An argument is wrong.

    Cancelling the run leaves no suspension half expired, since each is one atomic step. One that
    was on its way may have been expired without being reported.
    """

    interval: float = _checks.field(_checks.number(0.01, "seconds"), 2.0)
    rate: float | None = _checks.field(_checks.per_second, None)
    via: Literal["auto", "function", "script"] = _checks.field(
        _checks.one_of("auto", "function", "script"), "auto"
    )
    name: str = _checks.field(_checks.text, "suspension_timeout")

    _lookout: ClassVar[_IndexLookout] = _IndexLookout()
    runs_on_trio: ClassVar[bool] = True
    supports_dry_run: ClassVar[bool] = True
    quiet_outcomes: ClassVar[frozenset[str]] = frozenset(
        {
            *("foreign", "unattributed", "gone", "planned", "locked"),
            *("error", "malformed", "not_yet_due", "refused", "resting"),
        }
    )

    def check_run_config(self, *, backend: str, partitions: int | None) -> None:
        """Raise `ConfigError` if `via` is set for PostgreSQL."""
        if backend == "postgres" and self.via != "auto":
            raise ConfigError("via chooses between Lua routines; with PostgreSQL, leave it out")

    async def find_partitioning(self, site: Site) -> Partitioning:
        """Find the deployment's key layout and partition count. It only reads.

        Raises:
            NoDataError: There is no sign of FlowFabric.
            ConfigError: The settings contradict the deployment, or the server is too old.
        """
        if site.backend == "postgres":
            return Partitioning(await default_partitions(site), whole=True)
        client = site.client
        # A user who sweeps through the function need not be allowed EVAL, so FCALL is tried first.
        if not site.dry_run and requirements.lacks_fcall(
            await requirements.probe_function(client, CONFIG_KEY)
        ):
            await requirements.require_scripts(
                client,
                scanner=self.name,
                purpose="time out suspensions",
                alternative="leave this scanner out",
            )
        layout = await find_layout(client, site.partitions, site.tag_prefix)
        return Partitioning(layout.partitions, layout=layout)

    async def scan_partition(self, ctx: ScanContext) -> None:
        """Deal with what is due in one partition, going on from where a cancelled visit stopped."""
        if ctx.backend == "redis":
            action = ctx.shared(ctx.partition, functools.partial(_TimeOut, ctx, self))
            await drain(ctx, action.index, action, batch=_BATCH, rate=self.rate)
        elif ctx.partition == WHOLE:
            await SuspensionRows(ctx, self, self.interval).check_bounds()
        else:
            rows = ctx.shared(ctx.partition, lambda: SuspensionRows(ctx, self, self.interval))
            await drain(ctx, rows, rows, batch=_ROWS, rate=self.rate)


def _index_key(ctx: ScanContext) -> bytes:
    layout: Layout = ctx.layout
    name = SUSPENSION_TIMEOUT
    return ctx.shared((name, ctx.partition), lambda: layout.keys(ctx.partition).index(name))


def _turns(ctx: ScanContext) -> Turns:
    """Those of the node that holds the partition at present."""
    return ctx.shared((Turns, ctx.client.node_for(_index_key(ctx))), Turns)


class _TimeOut:
    """Times out one partition's due suspensions: it reads each execution, and then writes."""

    def __init__(self, ctx: ScanContext, scanner: SuspensionTimeoutScanner) -> None:
        self._ctx, self._client, self._via = ctx, ctx.client, scanner.via
        self._tenant = tenant_of(scanner)
        self._keys: Keys = ctx.layout.keys(ctx.partition)
        self._key = _index_key(ctx)
        self.index = SortedSet(ctx.client, self._key, unit_ms=1, all_ours=self._tenant.is_everyone)

    async def act(self, entries: Sequence[Entry]) -> list[EntryResult]:
        turns = _turns(self._ctx)
        async with turns.take(len(entries)):
            results = await self._act(entries)
            turns.learn(entries, results)
            fault = results[0].fault
            if fault and all(_is_outage(each.fault) for each in results):
                raise fault  # So that the queue behind need not wait for this node too.
            return results

    async def _act(self, entries: Sequence[Entry]) -> list[EntryResult]:
        results = dict.fromkeys((entry.member for entry in entries), expiry.STALE)
        for _ in range(_READS):
            stale = [id for id, result in results.items() if result is expiry.STALE]
            if stale:
                results.update(await self._expire(stale))
        # Losing a race to another scanner looks like failure: after an escalation, for one.
        unsuccessful = EntryStatus.FAILED, EntryStatus.EARLY
        failed = [entry for entry in entries if results[entry.member].status in unsuccessful]
        with contextlib.suppress(NodeError):
            for entry, filed in zip(failed, await self.index.still_filed(failed), strict=True):
                if not filed:
                    results[entry.member] = GONE
        return list(results.values())

    async def _expire(self, ids: list[bytes]) -> dict[bytes, EntryResult]:
        keys, tenant, dry_run = self._keys, self._tenant, self._ctx.dry_run
        if dry_run:
            purpose: expiry.Purpose = "preview"
        else:
            purpose = "function" if await self._uses_function() else "script"
        commands = [command for id in ids for command in expiry.pre_read(keys, id, tenant, purpose)]
        width = len(commands) // len(ids)
        # The scores come last, so that they show all that a rival did before the other reads.
        commands.append(("ZMSCORE", self._key, *ids))
        replies = await self._client.batch(commands, key=self._key, clock=dry_run)
        unfiled = expiry.no_longer_filed(ids, replies.values[-1])
        results, reads = {}, {}
        for i, id in enumerate(ids):
            read = expiry.screen(keys, id, tenant, replies.values[i * width : (i + 1) * width])
            if id in unfiled:
                results[id] = GONE
            elif isinstance(read, EntryResult):
                results[id] = read
            elif dry_run:
                results[id] = expiry.predict(read, replies.now_ms)
            else:
                reads[id] = read
        if reads:
            answers = await self._write(reads, by_function=purpose == "function")
            for (id, read), answer in zip(reads.items(), answers, strict=True):
                results[id] = expiry.conclude(answer, read.phase)
        return results

    async def _write(self, reads: dict[bytes, expiry.PreRead], *, by_function: bool) -> list[Any]:
        """Both routines check the execution again before they write, so both are repeatable."""
        keys, tenant = self._keys, self._tenant
        if by_function:
            commands = [expiry.function_call(keys, id, read) for id, read in reads.items()]
            return (await self._client.batch(commands, key=self._key, repeatable=True)).values
        calls = [expiry.script_call(keys, id, read, tenant) for id, read in reads.items()]
        return await self._client.eval_many(_SCRIPT, calls, repeatable=True)

    async def _uses_function(self) -> bool:
        if self._via != "auto":
            return self._via == "function"
        probe = functools.partial(requirements.needs_function, self._client, self._key)
        return await self._ctx.once_per_cycle(self._client.node_for(self._key), probe)


def _is_outage(fault: Exception | None) -> bool:
    return isinstance(fault, NodeError) and fault.code in ("LOST", "UNREACHABLE")
