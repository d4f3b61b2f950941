"""How a run that has ended is told: a few lines, and an exit status."""

import collections

from ffscan._cli.status import Status
from ffscan._errors import describe
from ffscan._runner.results import Report, ScanResult, Summary
from ffscan._runner.shared import WHOLE
from ffscan._text import plural, printable


def status_of(summary: Summary) -> Status:
    if not summary.complete:
        return Status.FAILED
    return Status.CLEAN if summary.clean else Status.UNCLEAN


def planned_lines(result: ScanResult) -> bytes:
    return "".join(
        f"would {printable(step.action)} {printable(step.target)}\n" for step in result.planned
    ).encode()


def summary_line(report: Report) -> str:
    counts = ", ".join(f"{n:,} {name}" for name, n in sorted(report.outcomes.items()))
    if report.no_data:
        return f"{report.scanner}: no data"
    stuck = f", {report.stuck_count:,} stuck" if report.stuck_count else ""
    state = "clean" if report.clean else "complete" if report.complete else "INCOMPLETE"
    return printable(f"{report.scanner}: {state}: {counts or 'nothing done'}{stuck}")


def failure_lines(report: Report) -> list[str]:
    causes = collections.defaultdict(list)
    for partition, error in report.errors.items():
        causes[describe(error)].append(partition)
    return [
        cause if where == [WHOLE] else f"{plural(len(where), 'partition')} not covered: {cause}"
        for cause, where in list(causes.items())[:10]
    ]
