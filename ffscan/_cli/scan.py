"""`ffscan scan`: print every key, and keep a checkpoint from which the command can go on."""

import functools
import re
import time
from pathlib import Path
from typing import Any

import click

from ffscan._cli import formats, options
from ffscan._cli.checkpoint import Checkpoint, claim
from ffscan._cli.job import Job
from ffscan._cli.logs import say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import OutputError, Stdout
from ffscan._errors import ScanError, describe
from ffscan._io.client import open_client
from ffscan._io.endpoint import Endpoint
from ffscan._keyspace.facts import Column
from ffscan._keyspace.primaries import Primaries
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.selector import Selector, open_selector
from ffscan._keyspace.walk import open_walk
from ffscan._scan.options import Options
from ffscan._tasks import background
from ffscan._text import plural, suggest
from ffscan.state import ScanState
from ffscan.state._model import UNSHARDED


def _columns(_: click.Context, __: click.Parameter, lists: tuple[str, ...]) -> list[str]:
    names = re.findall(r"[^,\s]+", ",".join(lists).lower())
    for name in names:
        if name not in formats.COLUMNS:
            raise click.BadParameter(f"{name!r} is no column; {suggest(name, formats.COLUMNS)}")
    return list(dict.fromkeys(names))


@click.command()
@options.selection
@click.option(
    "--with",
    "columns",
    metavar="type,ttl,bytes",
    multiple=True,
    callback=_columns,
    help="Add some of these to each record.",
)
@options.checkpoint
@options.key_format
@click.option("--read-from", type=click.Choice(["primary", "replica"], False), default="primary")
@options.tuning
@options.endpoint
def scan(
    endpoint: Endpoint,
    selection: Selection,
    columns: list[Column],
    checkpoint: Path | None,
    style: str,
    **tuning: Any,
) -> Status:
    """Print every selected key of a server or a cluster, at least once."""
    if checkpoint:
        click.get_current_context().with_resource(claim(checkpoint))
    export = _Export(selection, columns, style, checkpoint)
    try:
        status = run_until_signal(functools.partial(export.run, endpoint, Options(**tuning)))
    except (ScanError, OutputError) as error:
        say(f"error: {describe(error)}")
        status = Status.FAILED
    finally:
        if export.checkpoint:
            export.checkpoint.save()
    if export.primaries:
        say(str(export.primaries.surroundings))
    say(export.closing_line())
    return status


class _Export:
    """One run of the command: its output, its checkpoint, and what to say at the end."""

    def __init__(
        self, selection: Selection, columns: list[Column], style: str, path: Path | None
    ) -> None:
        self._selection = selection
        self._state = selection.start
        self._columns = columns
        self._style = style
        self._keys = 0
        self._out = Stdout(formats.terminator(style))
        self._started = time.monotonic()
        self._was_complete = False
        self._read_replicas = False
        self._resumed_from_replicas = False
        self.primaries: Primaries | None = None
        job = Job("scan", selection.where, selection.start.shard)
        self.checkpoint = Checkpoint(path, self._out, job, ScanState) if path else None
        if self.checkpoint:
            if saved := self.checkpoint.load():
                self._state = selection.state_from(saved)
                self._was_complete = saved.complete
                self._resumed_from_replicas = bool(saved.replica_slots and saved.progress)
                self._out.end_torn_record()
            self.checkpoint.write(self._state)

    async def run(self, endpoint: Endpoint, tuning: Options) -> Status:
        async with (
            open_client(endpoint, tuning.patience) as client,
            open_selector(client, self._selection) as selector,
        ):
            await selector.require(self._columns)
            self.primaries = selector.primaries
            await self._print_keys(selector, tuning)
        return Status.CLEAN if self._state.complete else Status.UNCLEAN

    async def _print_keys(self, selector: Selector, tuning: Options) -> None:
        out = self._out
        async with (
            open_walk(selector, self._state, tuning, self._columns) as walk,
            background() as nursery,
        ):
            if self.checkpoint:
                nursery.start_soon(self.checkpoint.keep_saving)
            with ProgressBar() as bar:
                async for batch in walk:
                    records = formats.render_facts(
                        batch.facts, self._columns, self._style, terminal=out.is_terminal
                    )
                    with bar.aside(out.is_terminal and bool(records)):
                        await out.write(records)
                    state = self._state = walk.state
                    self._keys += len(batch.facts.keys)
                    self._read_replicas |= _shows_replica_pages(state)
                    self._was_complete &= state.complete
                    if self.checkpoint:
                        self.checkpoint.note(state)
                    rate = self._keys / (time.monotonic() - self._started)
                    bar.show(state.progress, f"{plural(self._keys, 'key')}, {rate:,.0f}/s")
            if self.checkpoint:
                await out.wait_until_taken()

    def closing_line(self) -> str:
        state = self.checkpoint.saved if self.checkpoint else self._state
        work = f"{plural(self._keys, 'key')} in {time.monotonic() - self._started:.1f} s"
        if state.shard != UNSHARDED:
            work += f" (shard {state.shard[0]}/{state.shard[1]})"
        if self._read_replicas:
            work += " (replicas were read)"
        elif self._resumed_from_replicas:
            work += " (an earlier run may have read replicas)"
        if self._was_complete:
            return "the checkpoint's scan is already complete; delete the file to scan again"
        if state.complete:
            return f"complete: {work}{formats.assumptions(state.assumed)}"
        again = "; the same command goes on from the checkpoint" if self.checkpoint else ""
        missing = str(state.gaps | state.remaining)
        if not state.finished and len(missing) > 200:
            missing = missing[:200].rpartition(",")[0] + " and more"
        return f"incomplete: {work}, slots {missing} are missing{again}"


def _shows_replica_pages(state: ScanState) -> bool:
    """Whether a replica has answered a page, and has not merely been chosen for a pass."""
    for each in state.passes:
        under_way = each.slots and each.cursor not in ("0", str(each.slots.lowest))
        if each.replica and (each.read or under_way):
            return True
    return False
