"""The JSON of `ffscan stats`. Reports outlive releases: fields may be added, never changed."""

from typing import Any

import attrs

from ffscan._jobs.stats.policy import Violation
from ffscan._reports.growth import Growth
from ffscan._reports.names import json_field, shown, to_json
from ffscan._reports.report import StatsReport, flags


def render_json(report: StatsReport) -> str:
    record = attrs.asdict(report.stats)
    for rows, name in ("biggest", "key"), ("slots", "tag"):
        for row in record[rows]:
            if row[name] is not None:
                field = json_field(name, row[name])
                if name not in field:
                    del row[name]
                row.update(field)
    for row, family in zip(record["families"], report.stats.families, strict=True):
        row["flags"] = flags(family)
    # These are what a later comparison needs.
    record["selection"] = attrs.asdict(report.purview)
    record["more_families"] = [
        {"pattern": each.pattern, "db": each.db, "keys": each.keys, "bytes": each.bytes}
        | ({"margins": attrs.asdict(each.margins)} if each.margins else {})
        for each in report.whole.families[report.top :]
    ]
    record["unlisted"] = report.whole.others and attrs.asdict(report.whole.others)
    if report.growth:
        record["growth"] = attrs.asdict(report.growth)
        _add_changes([*record["families"], *record["more_families"]], report.growth)
    if report.verdict:
        record["passed"] = report.verdict.passed
        record["unchecked"] = report.verdict.unchecked
        record["violations"] = [_violation(each) for each in report.verdict.violations]
    return to_json(record, indent=2) + "\n"


def _add_changes(rows: list[dict[str, Any]], growth: Growth) -> None:
    """A group's change goes to its heaviest family, if that has kept its name or is alone."""
    changes = {(each.db, pattern): each for each in growth.changes for pattern in each.patterns}
    for row in rows:
        change = changes[row["db"], row["pattern"]]
        first, *others = change.patterns
        is_own = row["pattern"] == first and (not others or first in change.earlier_patterns)
        row["trend"] = change.trend
        row["keys_change"] = change.keys_change if is_own else None
        row["bytes_change"] = change.bytes_change if is_own else None
        if change.margins:
            row["change_margins"] = attrs.asdict(change.margins) if is_own else None


def _violation(violation: Violation) -> dict[str, Any]:
    return attrs.asdict(violation) | {"examples": [shown(key, 1000) for key in violation.examples]}
