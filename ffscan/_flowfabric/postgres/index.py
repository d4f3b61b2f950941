"""The deadline loop's adapter for `ff_suspension_current`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from uuid import UUID

import trio

from ffscan._errors import Error, NodeError, ServerError
from ffscan._flowfabric.postgres import expiry, sql
from ffscan._flowfabric.postgres.sharing import SharedTransactions
from ffscan._flowfabric.tenancy import Tenancy
from ffscan._runner.context import ScanContext
from ffscan.deadlines import Due, Entry, EntryResult, EntryStatus, Sweep

if TYPE_CHECKING:
    from ffscan._io.postgres.session import Query

_START = Entry(-(2**63), str(UUID(int=0)).encode())
_LONGEST_LOOK_AHEAD = 10**9
"""In seconds. It keeps the sum within a bigint."""
# A lock that was not to be had, or a race that was lost.
_CONFLICTS = ("55P03", "40001", "40P01")
_FIRST_PAUSE = 0.004
_PATIENCE = 1.0
"""Seconds for which a locked row is tried again, before it is left for the next tick."""
_LISTED = 100
"""The overview lists a partition's rows if no more than this are due, now or soon."""
_FRESH = 5.0
"""Seconds for which such a list is used. After that, the two clocks may have drifted apart."""


class _Counts(NamedTuple):
    ours: int = 0
    foreign: int = 0
    total: int = 0
    next_due_ms: int | None = None
    listed: str | None = None

    def entries(self) -> list[Entry]:
        pairs = (row.split() for row in self.listed.split(",")) if self.listed else ()
        return sorted(Entry(int(timeout), id.encode()) for timeout, id in pairs)


class _DueCounts(NamedTuple):
    partitions: dict[int, _Counts]
    clock_offset: float
    """The database's time less Trio's, in seconds."""
    asked_at: float

    def now_ms(self) -> int:
        return int((trio.current_time() + self.clock_offset) * 1000)


class SuspensionRows:
    """One partition's rows, as both the source and the action of the deadline loop."""

    unit_ms = 1

    def __init__(self, ctx: ScanContext, tenancy: Tenancy, interval: float) -> None:
        self._counted_in = 0
        self._patient_from = 0
        """The first cycle in which locked rows are tried again."""
        self._done, self._done_at = set[Entry](), 0.0
        """What the latest batch dealt with, and when. An overview from before may list it."""
        self._ctx, self._database = ctx, ctx.database
        tag, value = tenancy.instance_tag or (None, None)
        self._scope = {
            "partition": ctx.partition,
            "namespace": tenancy.namespace,
            "tag": tag,
            "tag_value": value,
            # Later deadlines are left to the next tick, which may itself come late.
            "horizon_ms": int(min(interval, _LONGEST_LOOK_AHEAD) * 2000),
            "listed": _LISTED,
        }
        self._shared = ctx.shared(SharedTransactions, lambda: SharedTransactions(self._transact))

    async def fetch(self, sweep: Sweep, limit: int) -> Due:
        ctx = self._ctx
        overview = await ctx.once_per_cycle("overview", self._overview)
        counts = overview.partitions.get(ctx.partition, _Counts())
        # The overview holds for a cycle's first sweep. A later one has to look for itself.
        if sweep.cutoff_ms is None and self._counted_in != ctx.cycle:
            self._counted_in = ctx.cycle
            others = counts.total - counts.ours
            if others:
                ctx.record(foreign=counts.foreign, unattributed=others - counts.foreign)
            if not counts.ours:
                return Due((), overview.now_ms(), last=True, next_due_ms=counts.next_due_ms)
        after, now_ms = sweep.after or _START, overview.now_ms()
        if counts.listed and trio.current_time() < overview.asked_at + _FRESH:
            done = self._done if self._done_at >= overview.asked_at else ()
            rows = [each for each in counts.entries() if each > after and each not in done]
        else:
            page = {
                "after_ms": after.score,
                "after_id": UUID(after.member.decode()),
                "limit": limit + 1,
            }
            # Waiting for a turn at the pool is no hang, and the query has a timeout of its own.
            with ctx.without_deadline():
                found = await self._database.read(sql.PAGE, {**self._scope, **page})
            rows = [Entry(timeout, str(id).encode()) for timeout, id, _ in found]
            now_ms = found[0][2] if found else overview.now_ms()
        cutoff_ms = sweep.cutoff_ms or now_ms
        due = [entry for entry in rows if entry.score <= cutoff_ms]
        return Due(
            due[:limit],
            now_ms,
            last=len(due) <= limit,
            total=max(len(due), counts.ours - sweep.seen) if len(due) > limit else len(due),
            next_due_ms=rows[len(due)].score if len(rows) > len(due) else None,
        )

    async def act(self, entries: Sequence[Entry]) -> list[EntryResult]:
        """FlowFabric and rival sweepers hold their locks for a moment, so those are waited out.

        A lock that lasts holds up its partition once, and not again in each cycle that meets it.
        """
        first = await self._shared.attempt(self._homes(entries)) or await self._attempt(entries)
        results = dict(zip(entries, first, strict=True))
        give_up_at = trio.current_time() + _PATIENCE
        pause = _FIRST_PAUSE
        while locked := [entry for entry in entries if results[entry] is expiry.LOCKED]:
            if self._ctx.cycle < self._patient_from or trio.current_time() >= give_up_at:
                self._patient_from = self._ctx.tick + 2
                break
            await trio.sleep_until(min(trio.current_time() + pause, give_up_at))
            pause *= 3
            results.update(zip(locked, await self._attempt(locked), strict=True))
        done = [entry for entry in entries if results[entry].status is EntryStatus.DONE]
        self._done, self._done_at = set(done), trio.current_time()
        return list(results.values())

    def _homes(self, entries: Sequence[Entry]) -> expiry.Homes:
        return {UUID(entry.member.decode()): self._ctx.partition for entry in entries}

    async def _transact(self, homes: expiry.Homes) -> dict[UUID, EntryResult]:
        writes = not self._ctx.dry_run

        def steps(query: "Query") -> dict[UUID, EntryResult]:
            if len(set(homes.values())) > 1:
                query(sql.IMPATIENT, {})
            return (expiry.expire if writes else expiry.preview)(query, self._scope, homes)

        return await self._database.transact(steps, writes=writes)

    async def _attempt(self, entries: Sequence[Entry]) -> list[EntryResult]:
        """In a transaction of this partition's own."""
        try:
            return list((await self._transact(self._homes(entries))).values())
        except NodeError as error:
            return [EntryResult.from_error(error)] * len(entries)
        except ServerError as error:
            if len(entries) == 1:
                return [
                    expiry.LOCKED if error.code in _CONFLICTS else EntryResult.from_error(error)
                ]
        # Some row is bad. Halving the batch finds it, and lets the others through.
        half = len(entries) // 2
        return await self._attempt(entries[:half]) + await self._attempt(entries[half:])

    async def check_bounds(self) -> None:
        """Rows of a partition that no task looks after must not be passed over in silence."""
        overview = await self._ctx.once_per_cycle("overview", self._overview)
        with_due = [number for number, counts in overview.partitions.items() if counts.total]
        if beyond := [each for each in with_due if not 0 <= each < self._ctx.partitions]:
            raise Error(
                f"there are due suspensions in partition {max(beyond)}, but only "
                f"{self._ctx.partitions} partitions are scanned; raise partitions"
            )

    async def _overview(self) -> _DueCounts:
        """One query per cycle says which partitions have anything due, now or soon."""
        asked_at = trio.current_time()
        rows = await self._database.read(sql.OVERVIEW, self._scope)
        return _DueCounts(
            {row[1]: _Counts(*row[2:]) for row in rows if row[1] is not None},
            clock_offset=rows[0][0] / 1000 - trio.current_time(),
            asked_at=asked_at,
        )
