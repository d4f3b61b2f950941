"""`delete_keys` and `expire_keys`: the library's calls for cleaning up."""

from typing import TypedDict, Unpack

from ffscan import _checks
from ffscan._awaiting import must_be_awaited
from ffscan._io.client import PATIENCE, Client
from ffscan._jobs.backup.file import ANY_BACKUP, backup_for_one_call
from ffscan._jobs.cleaning.job import BackupChoice, Changes, Cleaning, OnProgress
from ffscan._jobs.cleaning.saving import MAX_KEY_SIZE
from ffscan._jobs.cleaning.writes import Delete, Expire, Write
from ffscan._keyspace.selection import Keys, Selection
from ffscan._keyspace.where import Where
from ffscan._scan.options import Options
from ffscan.state import ScanState
from ffscan.state._filter import Patterns


class Arguments(TypedDict, total=False):
    """The keyword arguments that both calls take, for signatures."""

    match: Patterns
    exclude: Patterns
    keys: Keys
    type: str | None
    where: Where | None
    all_keys: bool
    backup: BackupChoice
    max_key_size: int
    limit: int | None
    keys_per_second: float | None
    dry_run: bool
    shard: tuple[int, int] | None
    resume: Changes | ScanState | str | None
    on_progress: OnProgress | None
    count: int | None
    rate: float | None
    patience: float
    allow_non_covered_slots: bool


@must_be_awaited
async def delete_keys(client: Client, **arguments: Unpack[Arguments]) -> Changes:
    """Delete every selected key that exists from start to finish, and no key that is not selected.

    Each write checks the type and `where` again, atomically. One that gets no reply is repeated.
    If cancelled, it waits up to a second for the writes that it has sent, and reports them.

    Args:
        client: A client from `ffscan.connect`.
        match, exclude, keys, type, where: The selection, as for `scan`.
        all_keys: Must be true if nothing but `exclude` narrows the selection.
        backup: A new file, in which each key is saved before it is changed, for `restore_keys`.
            With `resume`, the job's own file. To delete by `idle_for`, give a file or False.
        max_key_size: With a backup, a key of more bytes than this is left alone.
        limit: The most keys to change in this call. With 0, it finds out whether any is left.
        keys_per_second: The most writes within any one second.
        dry_run: Write nothing, and report what would be changed.
        shard: `(i, n)` takes the i-th of n shares of the slots, counted from 0.
        resume: The `Changes` of a call with the same arguments, their `state`, or its token.
        on_progress: Called with `Changes` after each chunk of writes and each page, and awaited if
            need be. With a `limit` it is also called before each chunk, with that chunk in `spent`.
            An error from it ends the job.
        count, rate, patience, allow_non_covered_slots: As for `scan`.

    Raises:
        ConfigError: An argument is wrong. `TokenError` if `resume` is of another scan or server.
        ServerError: A server denies a write, or cannot answer a condition.
        ScanError: A fault outlasted `patience`. Its `state` resumes the job.
    """
    return await _clean(client, Delete(), **arguments)


@must_be_awaited
async def expire_keys(
    client: Client,
    *,
    ttl: float,
    jitter: float = 0,
    allow_eviction: bool = False,
    **arguments: Unpack[Arguments],
) -> Changes:
    """Make every selected key expire. A key that would expire sooner anyway is left alone.

    All else is as for `delete_keys`.

    Args:
        ttl: The seconds that a key has left to live, from 0.001.
        jitter: Up to so many seconds are added to `ttl`. How many depends on the key's name alone.
        allow_eviction: Go ahead on a full server that evicts keys as soon as they have a TTL.
            Otherwise that is a `ServerError`.
    """
    write = Expire(ttl=ttl, jitter=jitter)
    return await _clean(client, write, allow_eviction=allow_eviction, **arguments)


async def _clean(
    client: Client,
    write: Write,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    keys: Keys = None,
    type: str | None = None,
    where: Where | None = None,
    all_keys: bool = False,
    backup: BackupChoice = None,
    max_key_size: int = MAX_KEY_SIZE,
    limit: int | None = None,
    keys_per_second: float | None = None,
    dry_run: bool = False,
    shard: tuple[int, int] | None = None,
    resume: Changes | ScanState | str | None = None,
    on_progress: OnProgress | None = None,
    count: int | None = None,
    rate: float | None = None,
    patience: float = PATIENCE,
    allow_non_covered_slots: bool = False,
    allow_eviction: bool = False,
) -> Changes:
    _checks.optional(_checks.function)("on_progress", on_progress)
    options = Options(
        count=count, rate=rate, patience=patience, allow_non_covered_slots=allow_non_covered_slots
    )
    job = Cleaning(
        write=write,
        selection=Selection.of(
            match=match, exclude=exclude, keys=keys, type=type, where=where, shard=shard
        ),
        options=options,
        all_keys=all_keys,
        backup=backup,
        max_key_size=max_key_size,
        limit=limit,
        keys_per_second=keys_per_second,
        dry_run=dry_run,
        allow_eviction=allow_eviction,
    )
    # A state does not hold `where`, so it is never allowed to stand in for the selection.
    saved = job.selection.state_from(resume.state if isinstance(resume, Changes) else resume)
    resumed = resume.backup_id if isinstance(resume, Changes) else ANY_BACKUP if resume else None
    with backup_for_one_call(backup, dry_run, resumed) as file:
        return await job.run(client, saved, on_progress, file=file)
