"""`ffscan delete` and `ffscan expire`: flags, output and the checkpoint around their job."""

import functools
import time
from pathlib import Path
from typing import Any

import attrs
import click

from ffscan._cli import formats, options
from ffscan._cli.checkpoint import Checkpoint, claim
from ffscan._cli.job import Job, with_work
from ffscan._cli.lock import is_open_as
from ffscan._cli.logs import say
from ffscan._cli.preview import Preview
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._errors import ConfigError, Error, TokenError, describe
from ffscan._io.client import Client, open_client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.backup.file import BackupFile, open_backup
from ffscan._jobs.cleaning.job import Changes, Cleaning, takes_every_key
from ffscan._jobs.cleaning.saving import MAX_KEY_SIZE
from ffscan._jobs.cleaning.writes import Delete, Expire, Write
from ffscan._keyspace.primaries import Surroundings
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from ffscan._tasks import background
from ffscan._text import plural

_common_flags = options.all_of(
    options.selection,
    click.option("--yes", is_flag=True, help="Do it. Without this, it is a preview."),
    click.option("--all", "all_keys", is_flag=True, help="Allow a selection of every key."),
    click.option(
        "--max",
        "limit",
        type=click.IntRange(0, 10**18),
        metavar="N",
        help="Change at most N keys, in all runs from one checkpoint together.",
    ),
    click.option("--keys-per-second", type=float, metavar="N", help="At most N in any second."),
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


class _Strict(click.Command):
    """Refuses a flag that is given twice. Dropping the first one could widen what is changed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag in given:
            if given.count(flag) > 1 and not flag.multiple:
                raise click.UsageError(f"{flag.opts[0]} is given twice; give it once", ctx)
        return super().parse_args(ctx, args)


@click.command(cls=_Strict)
@_common_flags
def delete(**flags: Any) -> Status:
    """Delete the selected keys, and print them. Without --yes, only preview."""
    return _clean(Delete(), **flags)


@click.command(cls=_Strict)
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
    if backup and (is_open_as(backup, 1) or is_open_as(backup, 2)):
        raise ConfigError(f"the output goes to backup {backup}; send it to another file")
    if backup and checkpoint and backup.resolve() == checkpoint.resolve():
        raise ConfigError("the backup and the checkpoint are one file; name two")
    if checkpoint:
        click.get_current_context().with_resource(claim(checkpoint))
    if takes_every_key(selection) and not all_keys:
        raise ConfigError(
            f"this would {write.verb} every key; narrow it with --match, --type or a condition, "
            "or add --all"
        )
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
    command = _Command(job, style, checkpoint)
    try:
        status = run_until_signal(functools.partial(command.run, endpoint))
    except ConfigError:
        raise
    except Error as error:
        say(f"error: {describe(error)}")
        status = Status.FAILED
    finally:
        command.save()
    if command.surroundings:
        say(str(command.surroundings))
    say(command.closing_line())
    return status


class _Command:
    """One run of either command: its output, its checkpoint, and what to say at the end."""

    def __init__(self, job: Cleaning, style: str, path: Path | None) -> None:
        self._job = job
        self._style = style
        self._out = Stdout(formats.terminator(style))
        is_for_reading = job.dry_run and self._out.is_terminal and style == "lines"
        self._preview = Preview() if is_for_reading else None
        self._bar = ProgressBar()
        self._started = time.monotonic()
        self._so_far = Changes(state=job.selection.start)
        self.surroundings: Surroundings | None = None
        self._printed = 0
        self._spent_before = self._fingerprint = 0
        self._was_complete = False
        self._checkpoint: Checkpoint | None = None
        """None in a preview, which reads the file and never writes it."""
        self._backup: BackupFile | None = None
        if path:
            self._open_checkpoint(path)
        else:
            self._open_backup(None)

    def _open_backup(self, resumed: int | None) -> None:
        if self._job.backup and not self._job.dry_run:
            opening = open_backup(self._job.backup, resumed)
            self._backup = click.get_current_context().with_resource(opening)

    def _open_checkpoint(self, path: Path) -> None:
        job, selection = self._job, self._job.selection
        settings = {**attrs.asdict(job.write), "backup": bool(job.backup)}
        identity = Job(job.write.verb, selection.where, selection.start.shard, settings)
        checkpoint = Checkpoint(path, self._out, identity)
        if job.limit is not None and path.exists() and not path.stat().st_size:
            raise TokenError(
                f"checkpoint {path} is empty, so it does not say how much of --max is spent; "
                "restore it, or remove it to begin again with the whole of --max"
            )
        if saved := checkpoint.load():
            self._so_far = Changes(state=selection.state_from(saved))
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

    async def run(self, endpoint: Endpoint) -> Status:
        job = self._job
        if job.limit is not None:
            job = attrs.evolve(job, limit=max(0, job.limit - self._spent_before))
        async with open_client(endpoint, job.options.patience) as client, background() as nursery:
            if self._checkpoint:
                nursery.start_soon(self._checkpoint.keep_saving)
            topology = client.parts.discovery.view.topology
            state = with_work(self._so_far.state, self._fingerprint, topology)
            with self._bar:
                done = await job.run(
                    client, state, functools.partial(self._take, client), file=self._backup
                )
            if self._preview:
                fate = "would be freed" if job.write == Delete() else f"would be {job.write.past}"
                await self._out.write(self._preview.render(fate).encode())
            if self._checkpoint:
                await self._out.wait_until_taken()
        return Status.CLEAN if done.complete else Status.UNCLEAN

    async def _take(self, client: Client, progress: Changes) -> None:
        self._so_far, self.surroundings = progress, progress.surroundings
        self._was_complete &= progress.state.complete
        self._note_spent()
        out = self._out
        if self._preview and progress.keys:
            await self._preview.measure(client, progress.keys)
        elif progress.keys:
            with self._bar.aside(out.is_terminal):
                await out.write(
                    formats.render(progress.keys, self._style, terminal=out.is_terminal)
                )
        self._printed += len(progress.keys)
        if self._checkpoint:
            self._checkpoint.note(progress.state)
            if not self._checkpoint.saved.work:  # It must name its server before any write is sent.
                self._checkpoint.counters.pop("primaries", None)
                await out.wait_until_taken()
                self._checkpoint.save()
        rate = progress.changed / (time.monotonic() - self._started)
        self._bar.show(progress.state.progress, f"{self._work()}, {rate:,.0f}/s")

    def _note_spent(self) -> None:
        """Under --max, a chunk is on disk before it is sent, so that no kill can hide it."""
        if not self._checkpoint:
            return
        spent = self._spent_before + self._so_far.spent
        if self._job.limit is None:
            self._checkpoint.counters["spent"] = spent
        elif spent != self._checkpoint.counters.get("spent", 0):
            self._checkpoint.write_counters(spent=spent)

    def save(self) -> None:
        if self._checkpoint:
            self._checkpoint.write_counters()
            self._checkpoint.save()

    def _work(self) -> str:
        keys, past = plural(self._so_far.changed, "key"), self._job.write.past
        return f"{keys} would be {past}" if self._job.dry_run else f"{keys} {past}"

    def closing_line(self) -> str:
        # A checkpoint's word is not enough before the servers have been heard.
        is_complete = self._so_far.complete and self.surroundings is not None
        if is_complete and self._was_complete:
            return "the checkpoint's job is already complete; delete the file to run it again"
        so_far = self._so_far
        seconds = time.monotonic() - self._started
        parts = [f"{self._work()} and {so_far.left_alone:,} left alone in {seconds:.1f} s"]
        if unlisted := so_far.changed - self._printed:
            parts.append(f"the output may lack the last {unlisted:,}")
        if unsure := so_far.spent - so_far.changed:
            parts.append(f"{unsure:,} more may have been, and are not listed")
        if so_far.limit_reached:
            parts.append(f"--max {self._job.limit} is reached, and keys are left")
        elif so_far.unvouched:
            parts.append(f"no server vouches for the idle times in slots {so_far.state.gaps}")
        elif so_far.unsaved:
            parts.append("the keys named above could not be backed up")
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
