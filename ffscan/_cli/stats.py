"""`ffscan stats`: show what fills a server or a cluster."""

import time
from typing import Any

import attrs
import click
import trio

from ffscan._cli import formats, options
from ffscan._cli.logs import say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_until_signal
from ffscan._cli.stats_screen import caveats, render
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._errors import Error, describe
from ffscan._io.client import open_client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.stats.census import TOP, Census
from ffscan._jobs.stats.result import KeyStats
from ffscan._keyspace.facts import Facts
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from ffscan._text import plural


@click.command()
@options.selection
@click.option(
    "--top",
    type=int,
    default=TOP,
    metavar="N",
    show_default=True,
    help="How many families and big keys to list.",
)
@click.option("--format", "style", type=click.Choice(["table", "json"], False), default="table")
@options.tuning
@options.endpoint
def stats(
    endpoint: Endpoint,
    selection: Selection,
    top: int,
    style: str,
    **tuning: Any,
) -> Status:
    """Show what fills a server or a cluster: key families, big keys, expiries and balance."""
    tuned = Options(**tuning)
    census = Census(selection, selection.start, tuned, top)
    out = Stdout()
    started = time.monotonic()

    async def count() -> Status:
        def show(_db: int, _facts: Facts) -> None:
            rate = census.keys / (time.monotonic() - started)
            bar.show(census.progress, f"{plural(census.keys, 'key')}, {rate:,.0f}/s")

        async with open_client(endpoint, tuned.patience) as client:
            with ProgressBar() as bar:
                await census.run(client, show)
        return Status.CLEAN

    try:
        status = run_until_signal(count)
    except Error as error:
        if census.result() is None:
            raise
        say(f"error: {describe(error)}")
        status = Status.FAILED
    result = census.result()
    if result is None:
        say("stopped before any key was counted")
        return status
    text = _as_json(result) if style == "json" else render(result, terminal=out.is_terminal)
    trio.run(out.write, text.encode())
    if style == "json" or not out.is_terminal:
        for line in caveats(attrs.evolve(result, unvouched=())):  # Those have been logged.
            say(line)
    if style == "json":
        say(str(result.surroundings))
    if status is Status.CLEAN and not result.complete:
        return Status.UNCLEAN
    return status


def _as_json(result: KeyStats) -> str:
    record = attrs.asdict(result)
    for rows, name in ("biggest", "key"), ("slots", "tag"):
        for row in record[rows]:
            if row[name] is not None:
                field = formats.json_field(name, row[name])
                if name not in field:
                    del row[name]
                row.update(field)
    return formats.to_json(record, indent=2) + "\n"
