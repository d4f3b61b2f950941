"""`compare_keys`: the library's call for comparing two deployments."""

from ffscan import _checks
from ffscan._awaiting import must_be_awaited
from ffscan._errors import ConfigError
from ffscan._io.client import PATIENCE, Client
from ffscan._jobs.compare.bookmark import Bookmark
from ffscan._jobs.compare.job import TTL_TOLERANCE, Comparison, OnCompared, OnDifference
from ffscan._jobs.compare.result import Compared
from ffscan._keyspace.selection import Keys, Selection
from ffscan._keyspace.where import Where
from ffscan._scan.options import Options
from ffscan.state._filter import Patterns


@must_be_awaited
async def compare_keys(
    client: Client,
    other: Client,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    keys: Keys = None,
    type: str | None = None,
    where: Where | None = None,
    shard: tuple[int, int] | None = None,
    every_db: bool = False,
    names_only: bool = False,
    ttl_tolerance: float = TTL_TOLERANCE,
    resume: Compared | Bookmark | str | None = None,
    on_difference: OnDifference | None = None,
    on_progress: OnCompared | None = None,
    count: int | None = None,
    rate: float | None = None,
    patience: float = PATIENCE,
) -> Compared:
    """Find every selected key that is not the same on two deployments. It writes to neither.

    A difference is reported once the key has held still for three seconds. The result is `same`
    only if every selected key that lasted was compared, through reshards and failovers.

    Args:
        client, other: The first and the second side, from `ffscan.connect`.
        match, exclude, keys, type, where, shard: The selection, as for `scan`. A key is taken if
            it is selected on either side. One of `keys` may be a pair, `(db, key)`.
        every_db: Compare each database that holds keys on either side with its namesake, and not
            just the two of the clients.
        names_only: Only find the keys that are missing or extra.
        ttl_tolerance: The seconds by which two expiry times may differ.
        resume: The `Compared` of a call with the same arguments, its `state`, or that one's token.
        on_difference: Called with each `Difference`, and awaited if need be.
        on_progress: Likewise, with a `Compared` after each page. An error from either ends the job.
        count, rate, patience: As for `scan`.

    Raises:
        ConfigError: An argument is wrong, or both clients lead to the same server and database.
            `TokenError` if `resume` is of another comparison.
        ServerError: A server denies a command, a key or a database that holds keys.
        ScanError: A fault outlasted `patience`. Its `state` resumes the job.
    """
    _checks.optional(_checks.function)("on_difference", on_difference)
    _checks.optional(_checks.function)("on_progress", on_progress)
    job = Comparison(
        Selection.of(match=match, exclude=exclude, keys=keys, type=type, where=where, shard=shard),
        Options(count=count, rate=rate, patience=patience),
        every_db=every_db,
        names_only=names_only,
        ttl_tolerance=ttl_tolerance,
        resume=_bookmark(resume),
    )
    return await job.run(client, other, on_difference, on_progress)


def _bookmark(resume: object) -> Bookmark | None:
    if isinstance(resume, Compared):
        return resume.state
    if isinstance(resume, str):
        return Bookmark.from_token(resume)
    if resume is None or isinstance(resume, Bookmark):
        return resume
    raise ConfigError("resume must be an earlier result of compare_keys, its state, or its token")
