"""`ffscan stats`: show what fills a server or a cluster."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import click
import trio

from ffscan._cli import options
from ffscan._cli.logs import say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._errors import ConfigError, Error, describe
from ffscan._io.client import open_client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.stats.census import TOP, Census
from ffscan._jobs.stats.policy import Inspection, Verdict
from ffscan._jobs.stats.policy_draft import PolicyDraft, open_draft
from ffscan._jobs.stats.result import KeyStats
from ffscan._keyspace.facts import Facts
from ffscan._keyspace.selection import Selection
from ffscan._reports.baseline import baseline_of, purview_of, read_baseline
from ffscan._reports.growth import compare
from ffscan._reports.record import render_json
from ffscan._reports.report import StatsReport, caveats, judgement, whereabouts
from ffscan._reports.screen import render_screen
from ffscan._scan.options import Options
from ffscan._service.policy_file import PolicyFile
from ffscan._text import plural, printable

_LONG_RUN = 60
_TIME_TO_JUDGE = 2
"""Seconds after which the pace of a run says how long it will take."""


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
@click.option(
    "--format", "style", type=click.Choice(["table", "json", "html"], False), default="table"
)
@click.option(
    "--sample", type=int, metavar="N", help="Estimate from about N random keys, in seconds."
)
@click.option("--since", type=options.PATH, help="Show the growth since this earlier JSON report.")
@click.option("--policy", type=options.PATH, help="Check every key against this policy file.")
@click.option("--write-policy", type=options.PATH, help="Write a policy that today's keys pass.")
@options.tuning
@options.endpoint
def stats(
    endpoint: Endpoint,
    selection: Selection,
    top: int,
    style: str,
    sample: int | None,
    since: Path | None,
    policy: Path | None,
    write_policy: Path | None,
    **tuning: Any,
) -> Status:
    """Show what fills a server or a cluster: key families, big keys, expiries and balance."""
    if policy and write_policy:
        raise click.UsageError("give --policy to check a policy, or --write-policy to draft one")
    if sample and write_policy:
        raise click.UsageError("a policy must allow for every key; write it without --sample")
    tuned = Options(**tuning)
    every_db = not endpoint.names_db
    census = Census(
        selection, selection.start, tuned, top, every_db=every_db, all_families=True, sample=sample
    )
    out = Stdout()
    earlier = read_baseline(since, os.fstat(sys.stdout.fileno())) if since else None
    inspection = Inspection(PolicyFile(policy).policy()) if policy else None
    if write_policy:
        _check_can_create(write_policy)

    with open_draft() if write_policy else contextlib.nullcontext() as draft:
        watcher = inspection or draft
        watch = watcher.add if watcher else lambda _: None
        could_sample = not (sample or watcher or selection.keys)
        status = _count(census, endpoint, tuned, watch, could_sample=could_sample)
        result = census.result()
        if result is None:
            say("stopped before any key was counted")
            return status
        if status is not Status.CLEAN:
            unfinished = result.sample and attrs.evolve(result.sample, finished=False)
            result = attrs.evolve(result, complete=False, sample=unfinished)
        purview = purview_of(selection)
        report = StatsReport(
            whole=result,
            top=top,
            purview=purview,
            growth=compare(earlier, baseline_of(result, purview)) if earlier else None,
            verdict=_verdict(inspection, result, sample) if inspection else None,
        )
        _show(report, style, out)
        is_clean = not result.is_partial and (not report.verdict or report.verdict.passed)
        if draft and write_policy:
            is_clean = _write_policy(write_policy, draft, result)
    return Status.UNCLEAN if status is Status.CLEAN and not is_clean else status


def _verdict(inspection: Inspection, result: KeyStats, sample: int | None) -> Verdict:
    """What a sample finds is true, but it passes nothing, even if it happens to take every key."""
    if not sample:
        return inspection.verdict(result)
    verdict = inspection.verdict(attrs.evolve(result, complete=not result.is_partial))
    reason = "--sample passes no policy, and counts violations only among the keys that it drew"
    return attrs.evolve(verdict, unchecked=(reason, *verdict.unchecked))


def progress_words(keys: int, share: float, seconds: float, *, could_sample: bool) -> str:
    """What the progress line says of a run that has come so far in so many seconds."""
    if could_sample and seconds > max(_TIME_TO_JUDGE, share * _LONG_RUN):
        return f"{plural(keys, 'key')}; try --sample 10000"
    return f"{plural(keys, 'key')}, {keys / seconds:,.0f}/s"


def _count(
    census: Census,
    endpoint: Endpoint,
    tuned: Options,
    watch: Callable[[Facts], None],
    *,
    could_sample: bool,
) -> Status:
    """Run the census. An error is raised only if it leaves no figures to show."""
    started = time.monotonic()

    async def count() -> Status:
        def on_batch(_db: int, facts: Facts) -> None:
            watch(facts)
            share, seconds = census.progress, time.monotonic() - started
            bar.show(share, progress_words(census.keys, share, seconds, could_sample=could_sample))

        async with open_client(endpoint, tuned.patience) as client:
            with ProgressBar() as bar:
                await census.run(client, on_batch)
        return Status.CLEAN

    try:
        return run_until_signal(count)
    except Error as error:
        if census.result() is None:
            raise
        say(f"error: {describe(error)}")
        return Status.FAILED


def _show(report: StatsReport, style: str, out: Stdout) -> None:
    if style == "html":
        from ffscan._reports.html import render_html  # No other format loads Jinja.

        text = render_html(report)
    elif style == "json":
        text = render_json(report)
    else:
        text = render_screen(report, terminal=out.is_terminal)
    trio.run(out.write, text.encode())
    if style != "table" or not out.is_terminal:
        for line in caveats(attrs.evolve(report.whole, unvouched=())):  # Those have been logged.
            say(line)
        if report.verdict:
            say(judgement(report))
    if style != "table":
        for line in *(report.growth.notes if report.growth else ()), whereabouts(report.whole):
            say(line)


def _check_can_create(path: Path) -> None:
    if os.path.lexists(path):
        problem = "it exists, and is left as it is; remove it, or give another name"
    elif not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        problem = "its folder is missing or cannot be written; check the path"
    else:
        return
    raise ConfigError(printable(f"--write-policy {path}: {problem}"))


def _write_policy(path: Path, draft: PolicyDraft, stats: KeyStats) -> bool:
    """Write the policy unless the scan has missed something, and say whether it did."""
    name = printable(str(path))
    if not stats.complete or "ttl" in stats.unavailable:
        missed = "TTLs" if stats.complete else "keys"
        say(f"{name} was not written: a policy could not allow for the {missed} that were not read")
        return False
    text = draft.text(stats)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            path.unlink(missing_ok=True)  # Half of a policy could pass for a whole one.
        raise Error(f"cannot write the policy to {name}: {error.strerror}") from None
    say(f"wrote {name}; look through its durable families, and then check it with --policy")
    return True
