"""`ffscan delete` and `ffscan expire`: flags and output around their job."""

from pathlib import Path
from typing import Any

import attrs
import click

from ffscan._cli import formats, options
from ffscan._cli.preview import Preview
from ffscan._cli.status import Status
from ffscan._cli.writing import (
    StrictCommand,
    WritingCommand,
    cap_and_pace,
    claim_files,
    require_narrowing,
)
from ffscan._errors import ConfigError
from ffscan._io.client import Client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.cleaning.job import Changes, Cleaning, OnProgress
from ffscan._jobs.cleaning.saving import MAX_KEY_SIZE
from ffscan._jobs.cleaning.writes import Delete, Expire, Write
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from ffscan.state import ScanState

_common_flags = options.all_of(
    options.selection,
    cap_and_pace("Change", "keys"),
    click.option("--backup", type=options.PATH, help="Save each key here first, for `restore`."),
    click.option("--no-backup", is_flag=True, help="Delete by idle time without a backup."),
    click.option(
        "--max-key-size",
        type=options.SIZE,
        default=MAX_KEY_SIZE,
        help="With --backup, leave larger keys alone. The default is 10MB.",
    ),
    options.checkpoint,
    options.key_format,
    options.tuning,
    options.endpoint,
)


@click.command(cls=StrictCommand)
@_common_flags
def delete(**flags: Any) -> Status:
    """Delete the selected keys, and print them. Without --yes, only preview."""
    return _clean(Delete(), **flags)


@click.command(cls=StrictCommand)
@click.option("--ttl", type=options.DURATION, required=True, help="Their new life, such as 1d.")
@click.option("--jitter", type=options.DURATION, help="Add up to so much to each, such as 1h.")
@click.option(
    "--allow-eviction", is_flag=True, help="Even if a full server would then evict them at once."
)
@_common_flags
def expire(ttl: float, jitter: float | None, **flags: Any) -> Status:
    """Shorten the selected keys' lives, and print them. Without --yes, only preview."""
    return _clean(Expire(ttl=ttl, jitter=jitter or 0), **flags)


def _clean(
    write: Write,
    *,
    endpoint: Endpoint,
    selection: Selection,
    yes: bool,
    all_keys: bool,
    limit: int | None,
    keys_per_second: float | None,
    checkpoint: Path | None,
    style: str,
    backup: Path | None,
    no_backup: bool,
    max_key_size: int,
    allow_eviction: bool = False,
    **tuning: Any,
) -> Status:
    if backup and no_backup:
        raise ConfigError("--backup and --no-backup contradict each other; give one")
    claim_files(backup, checkpoint)
    require_narrowing(write.verb, selection, all_keys)
    job = Cleaning(
        write=write,
        selection=selection,
        options=Options(**tuning),
        all_keys=all_keys,
        limit=limit,
        keys_per_second=keys_per_second,
        dry_run=not yes,
        allow_eviction=allow_eviction,
        backup=False if no_backup else backup,
        max_key_size=max_key_size,
    )
    job.require_backup_choice()
    return _CleaningCommand(job, style).carry_out(endpoint, checkpoint)


class _CleaningCommand(WritingCommand[Cleaning, Changes]):
    noun = "key"

    def __init__(self, job: Cleaning, style: str) -> None:
        super().__init__(job, Changes(state=job.selection.start), style)
        self.past = job.write.past
        self._preview = Preview() if self._is_for_reading else None

    @property
    def _changed(self) -> int:
        return self._so_far.changed

    def _identity(self) -> tuple[str, dict[str, Any]]:
        return self._job.write.verb, attrs.asdict(self._job.write)

    async def _run_job(
        self, job: Cleaning, client: Client, state: ScanState, on_progress: OnProgress
    ) -> Changes:
        return await job.run(client, state, on_progress, file=self._backup)

    async def _show(self, client: Client, progress: Changes) -> int:
        keys = progress.keys
        if self._preview and keys:
            await self._preview.measure(client, keys)
        else:
            await self._print(formats.render(keys, self._style, terminal=self._out.is_terminal))
        return len(keys)

    def _table(self) -> str:
        fate = "freed" if self._job.write == Delete() else self.past
        return self._preview.render(f"would be {fate}") if self._preview else ""

    def _tally(self) -> str:
        return f"{self._so_far.left_alone:,} left alone"

    def _shortfall(self) -> str | None:
        if self._so_far.unvouched:
            return f"no server vouches for the idle times in slots {self._so_far.state.gaps}"
        return "the keys named above could not be backed up" if self._so_far.unsaved else None
