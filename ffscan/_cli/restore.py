"""`ffscan restore`: flags and output around `restore_keys`."""

import functools
import time
from pathlib import Path
from typing import Any

import click

from ffscan._cli import formats, options
from ffscan._cli.lock import is_open_as
from ffscan._cli.logs import say
from ffscan._cli.preview import Preview
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._errors import ConfigError, Error, describe
from ffscan._io.client import PATIENCE, open_client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.backup.restore import restore_keys
from ffscan._jobs.backup.result import Restored
from ffscan._text import plural


class _FileComesLast(click.Command):
    """Takes a lone argument for the file, since the URL may come from the environment."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given, *_ = self.make_parser(ctx).parse_args(list(args))
        first, second = given.get("url"), given.get("file")
        if isinstance(first, str) and not isinstance(second, str) and "://" not in first:
            url = next(each for each in self.params if each.name == "url")
            args = [url.resolve_envvar_value(ctx) or "", *args]
        return super().parse_args(ctx, args)


@click.command(cls=_FileComesLast)
@options.endpoint
@click.argument("file", type=options.PATH)
@options.patterns
@click.option("--yes", is_flag=True, help="Do it. Without this, it is a preview.")
@click.option("--replace", is_flag=True, help="Also overwrite what is different now.")
@click.option("--allow-eviction", is_flag=True, help="Even if a server has no room for the keys.")
@options.key_format
@click.option(
    "--patience",
    type=options.SECONDS,
    default=PATIENCE,
    show_default=True,
    help="How long to wait out a fault.",
)
def restore(
    endpoint: Endpoint, file: Path, match: tuple[str, ...], yes: bool, style: str, **flags: Any
) -> Status:
    """Put back a backup's keys or members, and print them. Without --yes, only preview."""
    if file.is_file() and is_open_as(file, 1):
        raise ConfigError(f"the output goes to backup {file}; send it to another file")
    command = _RestoreCommand(style, dry_run=not yes)
    try:
        status = run_until_signal(
            functools.partial(command.run, endpoint, file, match=match or None, **flags)
        )
    except ConfigError:
        raise
    except Error as error:
        say(f"error: {describe(error)}")
        status = Status.FAILED
    say(command.closing_line(is_complete=status == Status.CLEAN))
    return status


class _RestoreCommand:
    """One run: its output, and what to say at the end."""

    def __init__(self, style: str, *, dry_run: bool) -> None:
        self._style, self._dry_run = style, dry_run
        self._out = Stdout(formats.terminator(style))
        is_for_reading = dry_run and self._out.is_terminal and style == "lines"
        self._preview = Preview() if is_for_reading else None
        self._so_far = Restored()
        self._started = time.monotonic()

    async def run(self, endpoint: Endpoint, file: Path, patience: float, **flags: Any) -> Status:
        flags.update(dry_run=self._dry_run, on_progress=self._take, patience=patience)
        async with open_client(endpoint, patience) as client:
            self._so_far = await restore_keys(client, file, **flags)
        if self._preview:
            await self._out.write(self._preview.render("would be restored", self._noun).encode())
        return Status.UNCLEAN if self._so_far.newer or self._so_far.other_type else Status.CLEAN

    @property
    def _noun(self) -> str:
        return "member" if self._so_far.of_members else "key"

    async def _take(self, progress: Restored) -> None:
        self._so_far, out = progress, self._out
        if self._preview and progress.keys:
            self._preview.add(progress.keys, progress.sizes)
        elif progress.members:
            pairs = progress.keys, progress.members
            await out.write(formats.render_members(*pairs, self._style, terminal=out.is_terminal))
        elif progress.keys:
            await out.write(formats.render(progress.keys, self._style, terminal=out.is_terminal))

    def closing_line(self, *, is_complete: bool) -> str:
        so_far, seconds = self._so_far, time.monotonic() - self._started
        verb = "would be restored" if self._dry_run else "restored"
        parts = [f"{plural(so_far.restored, self._noun)} {verb} in {seconds:.1f} s"]
        if so_far.same:
            parts.append(f"{so_far.same:,} already as saved")
        if so_far.expired:
            parts.append(f"{so_far.expired:,} expired since")
        if so_far.newer:
            parts.append(f"{so_far.newer:,} different now, which only --replace overwrites")
        if so_far.other_type:
            parts.append(f"{so_far.other_type:,} of indexes that have another type now")
        standing = "complete" if is_complete else "incomplete"
        if self._dry_run:
            parts.append("nothing was changed; add --yes to do it")
            standing = "preview" if is_complete else "incomplete preview"
        return f"{standing}: {'; '.join(parts)}"
