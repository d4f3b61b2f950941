"""Turning reports into log lines. Only news is logged, so an idle or unchanged run is quiet."""

import collections
from collections.abc import Iterable

from ffscan._errors import AccessError, Error, NodeError, describe
from ffscan._findings import about_finding
from ffscan._runner.results import Report, Stuck
from ffscan._runner.site import WHOLE
from ffscan._text import log, plural, printable

_MAX_LINES = 20
"""The most warnings about stuck items and findings for one report, which itself has them all."""
_MAX_REMEMBERED = 100_000
"""Past this many warnings without a complete report, new ones may be logged more than once."""
_LASTING_REFUSALS = ("NOPERM", "OOM", "MISCONF", "NOREPLICAS")
"""Each of these has its own cure."""


class Journal:
    """The log of one run. It remembers what it has said, and does not repeat it."""

    def __init__(self) -> None:
        self._troubles: dict[str, set[tuple[str, int]]] = {}
        """Each trouble that was logged, with the scanners and partitions that it still affects."""
        self._warned: dict[str, set[str]] = collections.defaultdict(set)
        """For each scanner, the warnings about stuck items and findings that still stand."""
        self._dead: dict[str, int] = {}
        """For each scanner, the dead letters in its latest report."""

    def write(self, report: Report, covered: set[int], quiet_outcomes: frozenset[str]) -> None:
        """Log the news in `report`. `covered` are the partitions whose visits went well."""
        self._log_new_troubles(report)
        self._log_recoveries(report, covered)
        self._log_warnings(report)
        self._log_dead_letters(report)
        # Findings have lines of their own, and a dry run plans the same steps in every cycle.
        quiet = quiet_outcomes | {"planned", *(finding.kind for finding in report.findings)}
        if report.outcomes.keys() - quiet:
            counts = ", ".join(_about_outcome(*each) for each in sorted(report.outcomes.items()))
            log.info("%s: %s", report.scanner, printable(counts), extra={"scanner": report.scanner})

    def _log_warnings(self, report: Report) -> None:
        name = report.scanner
        lines = [_about_stuck(item) for item in report.stuck]
        lines += [about_finding(finding) for finding in report.findings if not finding.repaired]
        warned = self._warned[name]
        news = [line for line in lines if line not in warned]
        if len(news) > _MAX_LINES:
            news[_MAX_LINES:] = [f"and {len(news) - _MAX_LINES:,} more like these"]
        for line in news:
            log.warning("%s: %s", name, printable(line), extra={"scanner": name})
        if report.complete:
            warned.clear()
        if len(warned) < _MAX_REMEMBERED:
            warned.update(lines)

    def _log_dead_letters(self, report: Report) -> None:
        name = report.scanner
        if report.dead > self._dead.get(name, 0):
            count = plural(report.dead, "dead letter")
            log.warning("%s: has %s; dead() lists them", name, count, extra={"scanner": name})
        self._dead[name] = report.dead

    def _log_new_troubles(self, report: Report) -> None:
        name = report.scanner
        by_subject = collections.defaultdict(list)
        for partition, error in report.errors.items():
            by_subject[_subject(name, error)].append(partition)
        for subject, partitions in by_subject.items():
            if subject not in self._troubles:
                self._troubles[subject] = set()
                _log_failure(name, partitions, report.errors[partitions[0]])
            self._troubles[subject] |= _pairs(name, partitions)

    def _log_recoveries(self, report: Report, covered: set[int]) -> None:
        if not self._troubles or not covered:
            return
        healed = _pairs(report.scanner, (covered | {WHOLE}) - report.errors.keys())
        for subject, affected in list(self._troubles.items()):
            affected -= healed
            if not affected:
                del self._troubles[subject]
                log.info("recovered: %s", subject, extra={"scanner": report.scanner})


def _log_failure(scanner: str, partitions: list[int], error: Exception) -> None:
    """An error that is not ffscan's own is likely a bug in the scanner, so it gets a traceback."""
    message = describe(error)
    if partitions != [WHOLE]:
        message = f"{plural(len(partitions), 'partition')} failed: {message}"
    traceback = None if isinstance(error, Error | TimeoutError) else error
    log.warning("%s: %s", scanner, message, exc_info=traceback, extra={"scanner": scanner})


def _about_outcome(name: str, count: int) -> str:
    """Work can be done well and have the outcome "failed", as when a suspension times out."""
    if name == "failed":
        return f"{count:,} processed with the outcome '{name}'"
    return f"{count:,} {name}"


def _about_stuck(item: Stuck) -> str:
    return f"{printable(item.member)} in partition {item.partition} is stuck: {item.error}"


def _pairs(scanner: str, partitions: Iterable[int]) -> set[tuple[str, int]]:
    return {(scanner, partition) for partition in partitions}


def _subject(scanner: str, error: Exception) -> str:
    """Errors with one subject are one trouble, however their wording changes while it lasts."""
    if isinstance(error, NodeError) and error.code == "CLUSTERDOWN":
        return "the cluster"
    if not isinstance(error, NodeError) or not error.node:
        return f"{scanner}, from {type(error).__name__}"
    partitions = f"the partitions on {error.node}"
    if isinstance(error, AccessError) and error.grant.startswith("~"):
        # Each partition is denied a key of its own, and one pattern would cure them all.
        return f"{partitions} that were denied a key"
    if isinstance(error, AccessError) and error.grant:
        return f"{partitions} that needed {printable(error.grant)}"
    if error.code in _LASTING_REFUSALS:
        return f"{partitions} that were refused with {error.code}"
    return partitions
