"""`ffscan compare`: name every key that differs between two deployments."""

import contextlib
import functools
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import attrs
import click
import trio

from ffscan._cli import formats, options, other_side
from ffscan._cli.checkpoint import Checkpoint, claim
from ffscan._cli.job import Job
from ffscan._cli.logs import say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_job
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._errors import Error
from ffscan._io.client import open_client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.compare.bookmark import Bookmark
from ffscan._jobs.compare.job import TTL_TOLERANCE, Comparison
from ffscan._jobs.compare.result import Compared, Difference
from ffscan._keyspace.selection import Selection
from ffscan._reports import differences
from ffscan._scan.options import Options
from ffscan._tasks import background
from ffscan._text import plural

_MOST_WAITING_RECORDS = 2000
_SECONDS_BETWEEN_UPDATES = 0.1


@click.command()
@options.selection
@click.option("--names-only", is_flag=True, help="Find only missing and extra keys, quickly.")
@click.option(
    "--ttl-tolerance",
    type=options.SECONDS,
    default=TTL_TOLERANCE,
    show_default=True,
    help="How far apart two expiries may be.",
)
@options.checkpoint
@click.option("--format", "style", type=click.Choice(["table", "jsonl"], False), default="table")
@options.tuning
@options.endpoint
@other_side.endpoint
def compare(
    endpoint: Endpoint,
    other: Endpoint,
    selection: Selection,
    names_only: bool,
    ttl_tolerance: float,
    checkpoint: Path | None,
    style: str,
    **tuning: Any,
) -> Status:
    """Name every key that is missing from OTHER_URL, extra there, or different. Writes nothing.

    If neither URL names a database, all databases are compared. FFSCAN_PASSWORD is sent to URL
    alone, and FFSCAN_OTHER_PASSWORD to OTHER_URL.
    """
    out, tuned = Stdout(), Options(**tuning)
    settings: dict[str, Any] = {"names_only": names_only, "ttl_tolerance": ttl_tolerance}
    saving = None
    if checkpoint:
        click.get_current_context().with_resource(claim(checkpoint))
        job = Job("compare", selection.where, settings=settings)
        saving = Checkpoint(checkpoint, out, job, Bookmark)
    resume = saving.load() if saving else None
    every_db = not (endpoint.names_db or other.names_db)
    comparison = Comparison(selection, tuned, every_db=every_db, resume=resume, **settings)
    if saving:
        if resume:
            out.end_torn_record()
        saving.write(resume or comparison.so_far().state)

    command = _CompareCommand(comparison, out, style, saving)
    status = command.carry_out(endpoint, other, tuned.patience)
    found = attrs.evolve(command.found, complete=status in (Status.CLEAN, Status.UNCLEAN))
    scope = _scope(found, selection, endpoint, other, names_only=names_only)
    say(command.closing_line(found, scope))
    return status


class _CompareCommand:
    """One run of the command: its output, its checkpoint, and what to say at the end."""

    def __init__(
        self, job: Comparison, out: Stdout, style: str, checkpoint: Checkpoint[Bookmark] | None
    ) -> None:
        self._job, self._out, self._checkpoint = job, out, checkpoint
        self._streams = style == "jsonl"
        self._bar = ProgressBar()
        self._records: list[bytes] = []
        self._printing = trio.Lock()
        self._touched: set[str] = set()
        self._started = time.monotonic()
        self._at_start = self.found = job.so_far()

    def carry_out(self, endpoint: Endpoint, other: Endpoint, patience: float) -> Status:
        try:
            status = run_job(functools.partial(self._run, endpoint, other, patience))
        finally:
            if self._checkpoint:
                self._checkpoint.save()
        self.found = self._job.result()
        if not self._streams:
            trio.run(self._out.write, differences.as_table(self.found).encode())
        elif status is Status.FAILED:
            with contextlib.suppress(Error):  # The output may be what has failed.
                trio.run(self._out.write, b"".join(self._records))
        for line in self.found.left_out:
            say(line)
        return status

    async def _run(self, endpoint: Endpoint, other: Endpoint, patience: float) -> Status:
        async with contextlib.AsyncExitStack() as stack:
            first = await stack.enter_async_context(open_client(endpoint, patience))
            with other_side.naming_the_other_side():
                second = await stack.enter_async_context(open_client(other, patience))
            with self._bar:
                async with background() as nursery:
                    nursery.start_soon(self._keep_updating)
                    if self._checkpoint:
                        nursery.start_soon(self._checkpoint.keep_saving)
                    found = await self._job.run(
                        first, second, self._take if self._streams else None
                    )
                    await self._update()
        if self._checkpoint:
            await self._out.wait_until_taken()
        if not found.complete:
            return Status.FAILED
        return Status.CLEAN if found.same else Status.UNCLEAN

    def _take(self, difference: Difference) -> Awaitable[None] | None:
        """A reader that is behind holds the job up, so that few records wait."""
        self._records.append(differences.as_json(difference))
        return self._update() if len(self._records) >= _MOST_WAITING_RECORDS else None

    async def _keep_updating(self) -> None:
        while True:
            await self._update()
            await trio.sleep(_SECONDS_BETWEEN_UPDATES)

    async def _update(self) -> None:
        """Print the records that wait, and only then note the state that is past them."""
        async with self._printing:
            so_far = self._job.so_far()
            records, self._records = b"".join(self._records), []
            with self._bar.aside(self._out.is_terminal and bool(records)):
                await self._out.write(records)
            # If the task before this one has failed to print, no state may pass its records.
            await trio.lowlevel.checkpoint_if_cancelled()
            if self._checkpoint:
                self._checkpoint.note(so_far.state)
        if servers := [each for each in so_far.touched if each not in self._touched]:
            self._touched.update(servers)
            say(
                f"reading a value resets its key's idle time on {', '.join(servers)}; "
                "to avoid that, grant +client|no-touch (from 7.2 on) or use --names-only"
            )
        keys = so_far.keys + so_far.other_keys - self._at_start.keys - self._at_start.other_keys
        rate = keys / (time.monotonic() - self._started)
        words = f"{_sides(so_far)}, {sum(so_far.counts.values()):,} reported, {rate:,.0f}/s"
        self._bar.show(so_far.progress, words)

    def closing_line(self, found: Compared, scope: str) -> str:
        parts = [differences.tally(found.counts)] if found.counts else []
        if found.complete and not self._at_start.state.due:
            parts.append("that is the checkpoint's verdict; delete the file to compare again")
        else:
            parts.append(f"compared {scope} in {time.monotonic() - self._started:.1f} s")
        if earlier := sum(found.earlier.values()):
            parts.append(f"this output leaves out the {earlier:,} that earlier runs found")
        if self._checkpoint and found.state.due and not found.complete:
            parts.append("the same command goes on from the checkpoint")
        assumed = formats.assumptions(found.assumed)
        return f"{differences.verdict(found)}: {'; '.join(parts)}{assumed}"


def _sides(found: Compared) -> str:
    return f"{plural(found.keys, 'key')} with {found.other_keys:,}"


def _scope(
    found: Compared, selection: Selection, first: Endpoint, second: Endpoint, *, names_only: bool
) -> str:
    """What was compared, so that no verdict is taken for a wider one."""
    words = "the names of " * names_only + _sides(found)
    if first.db != second.db:
        words += f" (database {first.db} with database {second.db})"
    elif found.dbs:
        words += f" (database{'s' * (len(found.dbs) > 1)} {', '.join(map(str, found.dbs))})"
    index, count = selection.start.shard
    return words + f" (shard {index}/{count})" * (count > 1)
