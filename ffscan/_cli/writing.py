"""What `delete`, `expire` and `prune` share: the cap, the checkpoint, the backup and the output."""

import abc
import functools
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs
import click

from ffscan._cli import formats, options
from ffscan._cli.checkpoint import Checkpoint, claim
from ffscan._cli.job import Job, with_work
from ffscan._cli.lock import is_open_as
from ffscan._cli.logs import say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_job
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._errors import ConfigError, TokenError
from ffscan._io.client import Client, open_client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.backup.file import BackupFile, open_backup
from ffscan._jobs.cleaning.job import Changes, Cleaning, takes_every_key
from ffscan._jobs.prune.job import Pruning
from ffscan._jobs.prune.result import Pruned
from ffscan._keyspace.primaries import Surroundings
from ffscan._keyspace.selection import Selection
from ffscan._tasks import background
from ffscan._text import plural
from ffscan.state import ScanState

JobT = TypeVar("JobT", Cleaning, Pruning)
ProgressT = TypeVar("ProgressT", Changes, Pruned)


def cap_and_pace(verb: str, things: str) -> Callable[[Any], Any]:
    """Gives a command `yes`, `all_keys`, `limit`, and `keys_per_second` or the like."""
    return options.all_of(
        click.option("--yes", is_flag=True, help="Do it. Without this, it is a preview."),
        click.option("--all", "all_keys", is_flag=True, help="Allow a selection of every key."),
        click.option(
            "--max",
            "limit",
            type=click.IntRange(0, 10**18),
            metavar="N",
            help=f"{verb} at most N {things}, in all runs from one checkpoint together.",
        ),
        click.option(
            f"--{things}-per-second", type=float, metavar="N", help="At most N in any second."
        ),
    )


class StrictCommand(click.Command):
    """Refuses a flag that is given twice. Dropping the first one could widen what is changed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if given.count(flag) > 1 and not flag.multiple:
                raise click.UsageError(f"{flag.opts[0]} is given twice; give it once", ctx)
        return super().parse_args(ctx, args)


def claim_files(backup: Path | None, checkpoint: Path | None) -> None:
    """Refuse files that would overwrite each other, and lock the checkpoint for this command."""
    if backup and (is_open_as(backup, 1) or is_open_as(backup, 2)):
        raise ConfigError(f"the output goes to backup {backup}; send it to another file")
    if backup and checkpoint and backup.resolve() == checkpoint.resolve():
        raise ConfigError("the backup and the checkpoint are one file; name two")
    if checkpoint:
        click.get_current_context().with_resource(claim(checkpoint))


def require_narrowing(verb: str, selection: Selection, all_keys: bool) -> None:
    if takes_every_key(selection) and not all_keys:
        raise ConfigError(
            f"this would {verb} every key; narrow it with --match, --type or a condition, "
            "or add --all"
        )


class WritingCommand(abc.ABC, Generic[JobT, ProgressT]):
    """One run of a job that writes: its output, its checkpoint, and what to say at the end."""

    noun: str
    """What the job counts, such as "key"."""
    past: str
    """What it does to each, such as "deleted"."""

    def __init__(self, job: JobT, start: ProgressT, style: str) -> None:
        self._job: JobT = job
        self._so_far: ProgressT = start
        self._style = style
        self._out = Stdout(formats.terminator(style))
        self._is_for_reading = job.dry_run and self._out.is_terminal and style == "lines"
        self._bar = ProgressBar()
        self._started = time.monotonic()
        self._surroundings: Surroundings | None = None
        self._printed = 0
        self._spent_before = self._fingerprint = 0
        self._was_complete = False
        self._checkpoint: Checkpoint[ScanState] | None = None
        """None in a preview, which reads the file and never writes it."""
        self._backup: BackupFile | None = None

    @property
    @abc.abstractmethod
    def _changed(self) -> int:
        """How many the job has changed so far."""

    @abc.abstractmethod
    def _identity(self) -> tuple[str, dict[str, Any]]:
        """The command's name, and those of its own settings that a resume must repeat."""

    @abc.abstractmethod
    async def _run_job(
        self,
        job: JobT,
        client: Client,
        state: ScanState,
        on_progress: Callable[[ProgressT], Awaitable[None]],
    ) -> ProgressT:
        """`job` has what is left of the cap."""

    @abc.abstractmethod
    async def _show(self, client: Client, progress: ProgressT) -> int:
        """Print what was just changed, or keep it for the table. Returns how many that is."""

    @abc.abstractmethod
    def _table(self) -> str:
        """What to print once the job has ended."""

    @abc.abstractmethod
    def _tally(self) -> str:
        """The counts that follow that of the changes in the closing line."""

    @abc.abstractmethod
    def _shortfall(self) -> str | None:
        """The job's own reason for being incomplete, if it has one."""

    def carry_out(self, endpoint: Endpoint, checkpoint: Path | None) -> Status:
        if checkpoint:
            self._open_checkpoint(checkpoint)
        else:
            self._open_backup(None)
        try:
            status = run_job(functools.partial(self._run, endpoint))
        finally:
            if self._checkpoint:
                self._checkpoint.write_counters()
                self._checkpoint.save()
        if self._surroundings:
            say(str(self._surroundings))
        say(self._closing_line())
        return status

    def _open_backup(self, resumed: int | None) -> None:
        if self._job.backup and not self._job.dry_run:
            opening = open_backup(self._job.backup, resumed)
            self._backup = click.get_current_context().with_resource(opening)

    def _open_checkpoint(self, path: Path) -> None:
        job, selection = self._job, self._job.selection
        command, settings = self._identity()
        settings["backup"] = bool(job.backup)
        identity = Job(command, selection.where, selection.start.shard, settings)
        checkpoint = Checkpoint(path, self._out, identity, ScanState)
        if job.limit is not None and path.exists() and not path.stat().st_size:
            raise TokenError(
                f"checkpoint {path} is empty, so it does not say how much of --max is spent; "
                "restore it, or remove it to begin again with the whole of --max"
            )
        if saved := checkpoint.load():
            self._so_far = attrs.evolve(self._so_far, state=selection.state_from(saved))
            self._fingerprint = checkpoint.counters.get("primaries", 0)
            self._spent_before = checkpoint.counters.get("spent", 0)
            self._was_complete = saved.complete
            self._out.end_torn_record()
        self._open_backup(checkpoint.counters.get("backup_id"))
        if self._backup:
            checkpoint.counters["backup_id"] = self._backup.id
        if not job.dry_run:
            checkpoint.write(self._so_far.state)
            self._checkpoint = checkpoint

    async def _run(self, endpoint: Endpoint) -> Status:
        job = self._job
        if job.limit is not None:
            job = attrs.evolve(job, limit=max(0, job.limit - self._spent_before))
        async with open_client(endpoint, job.options.patience) as client, background() as nursery:
            if self._checkpoint:
                nursery.start_soon(self._checkpoint.keep_saving)
            topology = client.parts.discovery.view.topology
            state = with_work(self._so_far.state, self._fingerprint, topology)
            with self._bar:
                done = await self._run_job(
                    job, client, state, functools.partial(self._take, client)
                )
            self._so_far = done
            if table := self._table():
                await self._out.write(table.encode())
            if self._checkpoint:
                await self._out.wait_until_taken()
        return Status.CLEAN if done.complete else Status.UNCLEAN

    async def _take(self, client: Client, progress: ProgressT) -> None:
        self._so_far, self._surroundings = progress, progress.surroundings
        self._was_complete &= progress.state.complete
        self._note_spent()
        shown = await self._show(client, progress)
        self._printed += shown
        if self._checkpoint:
            self._checkpoint.note(progress.state)
            if not self._checkpoint.saved.work:  # It must name its server before any write is sent.
                self._checkpoint.counters.pop("primaries", None)
                await self._out.wait_until_taken()
                self._checkpoint.save()
        rate = self._changed / (time.monotonic() - self._started)
        self._bar.show(progress.state.progress, f"{self._work()}, {rate:,.0f}/s")

    async def _print(self, records: bytes) -> None:
        if records:
            with self._bar.aside(self._out.is_terminal):
                await self._out.write(records)

    def _note_spent(self) -> None:
        """Under --max, a chunk is on disk before it is sent, so that no kill can hide it."""
        if not self._checkpoint:
            return
        spent = self._spent_before + self._so_far.spent
        if self._job.limit is None:
            self._checkpoint.counters["spent"] = spent
        elif spent != self._checkpoint.counters.get("spent", 0):
            self._checkpoint.write_counters(spent=spent)

    def _work(self) -> str:
        count = plural(self._changed, self.noun)
        return f"{count} would be {self.past}" if self._job.dry_run else f"{count} {self.past}"

    def _closing_line(self) -> str:
        # A checkpoint's word is not enough before the servers have been heard.
        is_complete = self._so_far.complete and self._surroundings is not None
        if is_complete and self._was_complete:
            return "the checkpoint's job is already complete; delete the file to run it again"
        so_far = self._so_far
        seconds = time.monotonic() - self._started
        parts = [f"{self._work()} and {self._tally()} in {seconds:.1f} s"]
        if unlisted := self._changed - self._printed:
            parts.append(f"the output may lack the last {unlisted:,}")
        # A prune also counts what it finishes for an earlier run, on which it has spent nothing.
        if (unsure := so_far.spent - self._changed) > 0:
            parts.append(f"{unsure:,} more may have been, and are not listed")
        if so_far.limit_reached:
            parts.append(f"--max {self._job.limit} is reached, and {self.noun}s are left")
        elif shortfall := self._shortfall():
            parts.append(shortfall)
        elif so_far.state.gaps:
            parts.append(f"slots {so_far.state.gaps} are missing")
        if self._backup:
            parts.append(f"the backup is {self._backup.path}")
        if self._job.dry_run:
            parts.append("nothing was changed; add --yes to do it")
        elif self._checkpoint and so_far.limit_reached:
            parts.append("a higher --max goes on from the checkpoint")
        elif self._checkpoint and not is_complete:
            parts.append("the same command goes on from the checkpoint")
        standing = "complete" if is_complete else "incomplete"
        if self._job.dry_run:
            standing = "preview" if is_complete else "incomplete preview"
        return f"{standing}: {'; '.join(parts)}{formats.assumptions(so_far.state.assumed)}"
