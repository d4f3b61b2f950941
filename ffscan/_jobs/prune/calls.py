"""`prune_members`: the library's call for mending indexes."""

from ffscan import _checks
from ffscan._awaiting import must_be_awaited
from ffscan._io.client import PATIENCE, Client
from ffscan._jobs.backup.file import ANY_BACKUP, FileName, backup_for_one_call
from ffscan._jobs.prune.job import GRACE, OnPruned, Pruning
from ffscan._jobs.prune.result import Pruned
from ffscan._jobs.prune.target import Target
from ffscan._keyspace.selection import Keys, Selection
from ffscan._keyspace.where import Where
from ffscan._scan.options import Options
from ffscan.state import ScanState
from ffscan.state._filter import Patterns


@must_be_awaited
async def prune_members(
    client: Client,
    *,
    target: Target,
    match: Patterns = None,
    exclude: Patterns = None,
    keys: Keys = None,
    type: str | None = None,
    where: Where | None = None,
    all_keys: bool = False,
    force: bool = False,
    grace: float = GRACE,
    backup: FileName | None = None,
    limit: int | None = None,
    members_per_second: float | None = None,
    dry_run: bool = False,
    shard: tuple[int, int] | None = None,
    resume: Pruned | ScanState | str | None = None,
    on_progress: OnPruned | None = None,
    count: int | None = None,
    rate: float | None = None,
    patience: float = PATIENCE,
    allow_non_covered_slots: bool = False,
) -> Pruned:
    """Remove each member whose key does not exist from the selected sets, sorted sets and hashes.

    When it has ended, no member whose key exists is missing from its index, and none that was dead
    throughout is left. A member whose key is cached again meanwhile can be out of its index for up
    to `grace`, and is put back with its score or value. If cancelled, it puts back all that are
    undecided. After a crash, the next call on that database decides them, whatever its arguments.

    Args:
        client: A client from `ffscan.connect`.
        target: The name of a member's key, in which `{member}` stands for the member. Or a plain
            function of the index and the member, which returns the name, or None to keep it.
        match, exclude, keys, type, where: Select the indexes, as for `scan`.
        all_keys: Must be true if nothing but `exclude` narrows the selection.
        force: Also prune a family of indexes in which no member has a key. Otherwise it is left
            alone, and named in `unresolved`.
        grace: The most seconds that the application takes from adding a member to writing its key.
        backup: A new file, in which the removed members are saved for `restore_keys`. With
            `resume`, the job's own file.
        limit: The most members to take out in this call.
        members_per_second: The most to take out within any one second.
        dry_run: Write nothing, and report what would be removed.
        shard: `(i, n)` takes the indexes in the i-th of n shares of the slots, counted from 0.
        resume: The `Pruned` of a call with the same arguments, its `state`, or that one's token.
        on_progress: Called with a `Pruned` after each page and each group of removals, and awaited
            if need be. With a `limit` it is also called before each write, which is then in
            `spent`. An error from it ends the job.
        count, rate, patience, allow_non_covered_slots: As for `scan`.

    Raises:
        ConfigError: An argument is wrong. `TokenError` if `resume` is of another scan or server.
        ServerError: A server denies a command, or cannot answer a condition.
        ScanError: A fault outlasted `patience`. Its `state` resumes the job.
    """
    _checks.optional(_checks.function)("on_progress", on_progress)
    options = Options(
        count=count, rate=rate, patience=patience, allow_non_covered_slots=allow_non_covered_slots
    )
    job = Pruning(
        selection=Selection.of(
            match=match, exclude=exclude, keys=keys, type=type, where=where, shard=shard
        ),
        target=target,
        options=options,
        limit=limit,
        members_per_second=members_per_second,
        dry_run=dry_run,
        all_keys=all_keys,
        force=force,
        grace=grace,
        backup=backup,
    )
    saved = job.selection.state_from(resume.state if isinstance(resume, Pruned) else resume)
    resumed = resume.backup_id if isinstance(resume, Pruned) else ANY_BACKUP if resume else None
    with backup_for_one_call(backup, dry_run, resumed) as file:
        return await job.run(client, saved, on_progress, file=file)
