"""A prune, as a job on the walk."""

from collections.abc import Callable

import attrs

from ffscan import _checks
from ffscan._io.client import Client
from ffscan._jobs.backup.file import BackupFile, FileName, check_choice
from ffscan._jobs.prune.result import Pruned
from ffscan._jobs.prune.target import Target, check_target
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from ffscan.state import ScanState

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
    force: bool = _checks.field(_checks.flag, False)
    grace: float = _checks.field(_checks.number(0, "seconds"), GRACE)
    backup: FileName | None = _checks.field(check_choice, None)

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
        raise NotImplementedError
