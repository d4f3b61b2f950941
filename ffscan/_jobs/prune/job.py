"""A prune, as a job on the walk.

Looking for a key and then removing its member is not enough. An application that caches the key in
between adds a member that is still there, which changes nothing, and then the member is lost. So:

1. A member whose key is absent moves into a journal in its index's slot, in one script.
2. Its key is looked for again at once, and a last time after a grace. If it is there, or cannot be
   shown not to be, the member is put back.
3. Only then is the journal's entry deleted. Every run finishes the entries that it finds.

An application that adds the member after step 1 puts it back itself. One that has added it before
writes the key within the grace, and step 2 sees it. `tests/exhaustive/pruning.py` checks this.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator

import attrs
import trio

from ffscan import _checks
from ffscan._errors import ConfigError, ScanError, ServerError, StallError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._jobs.backup.file import BackupFile, FileName, check_choice
from ffscan._jobs.cleaning.job import takes_every_key
from ffscan._jobs.prune.finisher import Finisher
from ffscan._jobs.prune.guard import FamilyGuard
from ffscan._jobs.prune.journal import Journals
from ffscan._jobs.prune.ledger import Ledger
from ffscan._jobs.prune.members import COUNT_COMMANDS, MemberReader, indexes_among
from ffscan._jobs.prune.remover import Remover
from ffscan._jobs.prune.result import Pruned
from ffscan._jobs.prune.target import Target, check_target
from ffscan._jobs.prune.workshop import Removals, Workshop
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.presence import Presence
from ffscan._keyspace.primaries import refuse_replica
from ffscan._keyspace.rounds import write_until_it_lasts
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.selector import open_selector
from ffscan._keyspace.walk import KeyWalk, open_walk
from ffscan._scan.hints import check_excludes
from ffscan._scan.options import Options
from ffscan._tasks import background
from ffscan.state import ALL_SLOTS, ScanState, SlotSet

GRACE = 3.0
"""Seconds within which an application that writes the index first is expected to write the key."""
OnPruned = Callable[[Pruned], object]


@attrs.frozen(kw_only=True)
class Pruning:
    """Which indexes to mend, and how. Making one checks it, and raises `ConfigError`."""

    selection: Selection
    target: Target = _checks.field(check_target)
    options: Options
    limit: int | None = _checks.field(_checks.whole(0, 10**18), None)
    members_per_second: float | None = _checks.field(_checks.number(0.001, "members"), None)
    dry_run: bool = _checks.field(_checks.flag, False)
    all_keys: bool = _checks.field(_checks.flag, False)
    force: bool = _checks.field(_checks.flag, False)
    grace: float = _checks.field(_checks.number(0, "seconds"), GRACE)
    backup: FileName | None = _checks.field(check_choice, None)

    def __attrs_post_init__(self) -> None:
        wanted = self.selection.start.filter
        if b"" in wanted.patterns + wanted.exclude:
            raise ConfigError("a pattern is empty; is it a variable that is not set?")
        if wanted.type and wanted.type not in COUNT_COMMANDS:
            raise ConfigError(f"a {wanted.type} has no members to prune; choose set, zset or hash")
        if not self.dry_run:
            check_excludes(wanted.exclude, writes=True)
        if takes_every_key(self.selection) and not self.all_keys:
            raise ConfigError(
                "this would prune every key; narrow it with a pattern, a type or a condition, or "
                "set all_keys to true"
            )

    async def run(
        self,
        client: Client,
        resume: ScanState | None = None,
        on_progress: OnPruned | None = None,
        pace: Pace | None = None,
        *,
        file: BackupFile | None = None,
    ) -> Pruned:
        """Do it. Unless it is a dry run, a job with a `backup` needs that as an open `file`."""
        assert file or self.dry_run or not self.backup
        state, writes = resume or self.selection.start, not self.dry_run
        async with open_selector(client, self.selection) as selector:
            if writes and not client.is_cluster:
                for server in list(selector.primaries.latest.values()):
                    await refuse_replica(client, server)
            await selector.require(["type"])
            async with open_walk(selector, state, self.options, ["type"], writes=writes) as walk:
                ledger = Ledger(walk.state)
                with _resumable(ledger):
                    presence = await Presence.begin(client, self.options.patience)
                    mending = _Mending(self, walk, ledger, presence, on_progress, file)
                    return await mending.run(pace or Pace(self.members_per_second))


@contextlib.contextmanager
def _resumable(ledger: Ledger) -> Iterator[None]:
    """A fault that ends the job carries the job's state, and not that of some walk within it."""
    try:
        yield
    except ScanError as error:
        error.state = ledger.state
        raise
    except ServerError as error:
        if not faults.may_pass(error):
            raise
        raise StallError(f"cannot prune: {error}", ledger.state) from error


class _Mending:
    """One run of a `Pruning`."""

    def __init__(
        self,
        job: Pruning,
        walk: KeyWalk,
        ledger: Ledger,
        presence: Presence,
        on_progress: OnPruned | None,
        file: BackupFile | None,
    ) -> None:
        self._job, self._walk, self._ledger = job, walk, ledger
        self._on_progress, self._file = on_progress, file
        self._reporting = trio.StrictFIFOLock()
        client, patience = walk.selector.client, job.options.patience
        self._shop = Workshop(
            client=client,
            patience=patience,
            presence=presence,
            journal=Journals(client, patience),
            ledger=ledger,
            report=self._report,
        )
        self._finisher = None if job.dry_run else Finisher(self._shop, file)

    async def run(self, pace: Pace) -> Pruned:
        job, walk, finisher = self._job, self._walk, self._finisher
        try:
            async with background() as nursery:
                if finisher:
                    nursery.start_soon(finisher.keep_finishing)
                    await self._adopt(ALL_SLOTS)
                guard = await FamilyGuard.begin(
                    walk.selector, job.options, job.target, force=job.force
                )
                remover = Remover(
                    shop=self._shop,
                    nursery=nursery,
                    guard=guard,
                    finisher=finisher,
                    pace=pace,
                    limit=job.limit,
                    grace=job.grace,
                    note_gone=walk.note_gone,
                )
                await self._mend(remover)
        except BaseException as error:
            if finisher:
                await finisher.undo()
            if not isinstance(error, Exception):  # Cancelled, and what went back is not spent.
                with trio.move_on_after(1, shield=True):
                    await self._report([])
            raise
        await walk.selector.primaries.hear_all()
        result = attrs.evolve(
            self._so_far([]), families=guard.families, unresolved=guard.unresolved
        )
        await self._tell(result)
        return result

    async def _mend(self, remover: Remover) -> None:
        walk, ledger, shop = self._walk, self._ledger, self._shop
        reader = MemberReader(
            shop.client,
            self._job.target,
            shop.patience,
            remover.take,
            lambda _index, _type: not ledger.limit_reached,
        )
        walk.before_review = self._drain
        async for batch in walk:
            walk.note_gone(await reader.read(indexes_among(batch.facts)))
            await remover.flush()
            if ledger.limit_reached:
                break
            if not walk.state.finished:  # The end is not claimed before the journals are empty.
                ledger.end_batch(walk.state)
            await self._report([])
        await self._drain()
        if self._finisher:  # A failover can bring back an entry that was closed.
            await write_until_it_lasts(shop.client, self._finish_leftovers, shop.patience)
        if not ledger.limit_reached:
            ledger.end_batch(walk.state)

    async def _drain(self) -> None:
        await self._shop.load.wait_until_within(0)

    async def _adopt(self, slots: SlotSet) -> SlotSet:
        """Returns the slots whose journals it has looked for."""
        assert self._finisher
        if self._job.options.allow_non_covered_slots:
            slots -= self._shop.presence.unserved
        await self._finisher.adopt(slots, self._job.grace)
        return slots

    async def _finish_leftovers(self, slots: SlotSet) -> bool:
        slots = await self._adopt(slots)
        await self._drain()
        return bool(slots)

    def _so_far(self, removals: Removals) -> Pruned:
        ledger = self._ledger
        return Pruned(
            state=ledger.state,
            removals=removals,
            removed=ledger.removed,
            put_back=ledger.put_back,
            examined=ledger.examined,
            spent=ledger.spent,
            limit_reached=ledger.limit_reached,
            backup_id=self._file.id if self._file else None,
            surroundings=self._walk.selector.primaries.surroundings,
        )

    async def _report(self, removals: Removals) -> None:
        if self._on_progress:
            async with self._reporting:
                await self._tell(self._so_far(removals))

    async def _tell(self, progress: Pruned) -> None:
        if self._on_progress and inspect.isawaitable(result := self._on_progress(progress)):
            await result
