"""`ffscan check`: audit FlowFabric's indexes once, and print what was found."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from ffscan._cli import options
from ffscan._cli.logs import log_to_stderr, say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._cli.summary import failure_lines, planned_lines, status_of
from ffscan._findings import Finding
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._runner.results import Report
from ffscan._service.config import Config
from ffscan._service.run import run_with_progress
from ffscan._service.url import require_url
from ffscan._text import plural, printable

_MEANINGS = {
    "missing_entry": "absent from an index that its state calls for",
    "surplus_entry": "in an index against its state",
    "wrong_score": "in the right index with the wrong score",
    "unlisted": "a core that all_executions lacks",
    "missing_core": "listed in all_executions, without a core",
    "orphan_entry": "in an index, without a core",
    "unknown_state": "a state or key that ffscan does not know, and never touches",
}


@click.command()
@click.option("--repair", is_flag=True, help="Fix what is found.")
@click.option(
    "--max-repairs",
    type=int,
    default=IndexReconciler().max_repairs,
    show_default=True,
    help="Stop repairing after so many.",
)
@click.option("--format", "style", type=click.Choice(["table", "jsonl"], False), default="table")
@options.flowfabric
@options.connection
def check(
    url: str | None,
    repair: bool,
    max_repairs: int,
    style: str,
    namespace: str | None,
    instance_tag: str | None,
    dry_run: bool | None,
    **flags: Any,
) -> Status:
    """Audit FlowFabric's indexes once, both ways."""
    # What the runner would log about the cycle is this command's output.
    log_to_stderr().addFilter(lambda record: not hasattr(record, "scanner"))
    scanner = IndexReconciler(
        repair=repair or bool(dry_run),
        max_repairs=max_repairs,
        scan_keyspace=True,
        namespace=namespace,
        instance_tag=instance_tag,
    )
    cfg = Config(require_url(url), scanners=[scanner], cycles=1, dry_run=bool(dry_run), **flags)

    out = Stdout()

    async def work() -> Status:
        with ProgressBar() as bar:
            summary = await run_with_progress(
                cfg, lambda done, total: bar.show(done / total, f"{done} of {total} parts")
            )
        report = summary[scanner.name]
        if style == "table":
            await out.write(_as_bytes(_tables(report.findings)) + planned_lines(report))
        else:
            await out.write(_as_bytes(map(_json_line, report.findings)))
            # The plan is not JSON, so it stays out of stdout.
            click.echo(planned_lines(report), nl=False, err=True)
        for line in failure_lines(report):
            say(f"error: {line}")
        if report.complete and not report.outcomes["checked"] and not report.findings:
            whose = " that matches the filter" if namespace or instance_tag else ""
            say(f"error: found no data: not one execution{whose}; check the URL and the options")
            return Status.FAILED
        if not report.no_data:
            say(_closing_line(report, scanner.repair))
        return status_of(summary)

    return run_until_signal(work)


def _as_bytes(lines: Iterable[str]) -> bytes:
    return "".join(line + "\n" for line in lines).encode()


def _json_line(finding: Finding) -> str:
    """Programs read these fields, so they are named here and do not follow the class."""
    return json.dumps(
        {
            "kind": finding.kind,
            "partition": finding.partition,
            "execution_id": finding.execution_id,
            "key": finding.key,
            "detail": finding.detail,
            "repaired": finding.repaired,
        }
    )


def _tables(findings: Sequence[Finding]) -> Iterator[str]:
    """The lines of one table for each kind that was found."""
    by_kind: dict[str, list[Finding]] = {kind: [] for kind in _MEANINGS}
    for finding in findings:
        by_kind[finding.kind].append(finding)
    for kind, group in by_kind.items():
        if not group:
            continue
        group.sort(key=lambda each: (each.partition, each.key, each.execution_id or ""))
        rows = [("EXECUTION", "KEY", "DETAIL", ""), *map(_row, group)]
        widths = [min(80, max(map(len, column))) for column in zip(*rows, strict=True)]
        yield f"{kind} ({len(group):,}): {_MEANINGS[kind]}"
        for row in rows:
            yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
        yield ""


def _row(finding: Finding) -> tuple[str, str, str, str]:
    return (
        printable(finding.execution_id or "-"),
        printable(finding.key),
        printable(finding.detail),
        "repaired" if finding.repaired else "",
    )


def _closing_line(report: Report, repair: bool) -> str:
    counts = report.outcomes
    parts = [
        f"{plural(counts['checked'], 'execution')} checked",
        plural(len(report.findings), "finding"),
    ]
    for name, words in {
        "repaired": "repaired",
        "capped": "left for --max-repairs",
        "foreign": "of other tenants",
        "unattributed": "without a tenant",
    }.items():
        if counts[name]:
            parts.append(f"{counts[name]:,} {words}")
    if report.clean:
        state = "clean"
    elif report.complete:
        state = "not clean"
    else:
        state = "INCOMPLETE"
    line = f"{state}: {', '.join(parts)}"
    if not repair and any(each.kind != "unknown_state" for each in report.findings):
        line += "; see --repair"
    return line
