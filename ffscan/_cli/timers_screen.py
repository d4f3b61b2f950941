"""What `ffscan timers` prints: tables that cut no member short, and JSON."""

import datetime
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from ffscan._cli.timers_members import as_argument, for_shell
from ffscan._deadlines.overview import STATES, Overview, State, Timer, earliest
from ffscan._reports.names import json_field, to_json
from ffscan._text import plural
from ffscan._units import format_duration

_LATE_MS = 60_000
"""A timer that is overdue for longer than this is a sign of trouble."""
_WIDEST = 48
"""A longer cell pushes the rest of its own row aside, and widens no other."""
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TITLES = {
    "next": "Next deadlines",
    "running": "Running",
    "retrying": "Retrying",
    "held": "Held, because the score is in another unit",
    "dead": "Dead letters",
}


@attrs.frozen
class Screen:
    """How all partitions stand together."""

    now_ms: int
    counts: dict[State, int]
    exact: bool
    lists: dict[str, list[Timer]]
    """Under the names in `_TITLES`."""


def combine(parts: Sequence[Overview], dead: list[Timer], top: int, now_ms: int) -> Screen:
    lists = {"next": earliest([each for part in parts for each in part.upcoming], top)}
    examples = [each for part in parts for each in part.examples]
    for state in "running", "retrying", "held":
        lists[state] = earliest([each for each in examples if each.state == state], top)
    counts = {state: sum(part.counts[state] for part in parts) for state in STATES}
    return Screen(now_ms, counts, all(part.exact for part in parts), {**lists, "dead": dead})


def problems(screen: Screen) -> list[str]:
    """What needs attention, each with what to do about it."""
    counts, found = screen.counts, []
    late_ms = max((screen.now_ms - (each.due_ms or 0) for each in screen.lists["next"]), default=0)
    if late_ms > _LATE_MS:
        found.append(
            f"{plural(counts['overdue'], 'timer')} overdue, the first by more than a minute; "
            "check that a scanner runs and keeps up"
        )
    if counts["retrying"]:
        found.append(f"{plural(counts['retrying'], 'timer')} failed, and will be tried again")
    if counts["held"]:
        found.append(
            f"{plural(counts['held'], 'score')} in another unit, which no scanner with this unit "
            "will handle; check the unit here and in the program that files them"
        )
    if counts["dead"]:
        found.append(f"{plural(counts['dead'], 'dead letter')}; see `ffscan timers retry`")
    return found


def as_table(screen: Screen, title: str) -> str:
    lines = [f"{title}, at {_time(screen.now_ms)}", ""]
    for state, count in screen.counts.items():
        about = "" if screen.exact or state in ("overdue", "dead", "held") else "about "
        if count or state != "held":
            lines.append(f"  {state:9}{f'{about}{count:,}':>17}")
    totals = {str(state): count for state, count in screen.counts.items()}
    for name, timers in screen.lists.items():
        if timers:
            heading = _TITLES[name]
            if len(timers) < totals.get(name, 0):
                more = "; --all lists every one" if name == "dead" else ""
                heading += f" ({len(timers):,} of {totals[name]:,}{more})"
            lines += ["", heading, *(f"  {row}" for row in rows(timers, screen.now_ms))]
    return "\n".join(lines) + "\n"


def rows(timers: Sequence[Timer], now_ms: int) -> Iterator[str]:
    """The lines of a table, without the columns that would be empty."""
    cells = [
        (
            for_shell(each.member),
            each.state,
            "" if each.due_ms is None else when(each.due_ms, now_ms),
            str(each.attempts or ""),
            each.error,
        )
        for each in timers
    ]
    headings = "MEMBER", "STATE", "DUE", "ATTEMPTS", "ERROR"
    columns = [column for column in zip(headings, *cells, strict=True) if any(column[1:])]
    widths = [min(_WIDEST, max(map(len, column))) for column in columns]
    for row in zip(*columns, strict=True):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def when(due_ms: float, now_ms: int) -> str:
    """Such as "2026-03-01T09:00:00Z (in 5m)"."""
    time = _time(due_ms)
    if time is None:
        return "at once" if due_ms < 0 else "never"
    span = format_duration(round(abs(due_ms - now_ms) / 1000))
    return f"{time} (in {span})" if due_ms > now_ms else f"{time} ({span} ago)"


def screen_as_json(screen: Screen, troubles: list[str]) -> str:
    lists = {name: list(map(_record, timers)) for name, timers in screen.lists.items()}
    head = {"now": _time(screen.now_ms), "counts": screen.counts, "exact": screen.exact}
    return _dump({**head, "problems": troubles, **lists})


def members_as_json(timers: Sequence[Timer], missing: Sequence[bytes], now_ms: int) -> str:
    found, not_found = list(map(_record, timers)), list(map(_member, missing))
    return _dump({"now": _time(now_ms), "timers": found, "not_found": not_found})


def _dump(document: dict[str, Any]) -> str:
    return to_json(document, indent=2) + "\n"


def _record(timer: Timer) -> dict[str, Any]:
    due_ms = timer.due_ms
    return {
        **_member(timer.member),
        "key": timer.key.decode(),
        "state": timer.state,
        "due": None if due_ms is None else _time(due_ms),
        "due_ms": round(due_ms) if due_ms is not None and math.isfinite(due_ms) else None,
        "attempts": timer.attempts,
        "error": timer.error or None,
    }


def _member(member: bytes) -> dict[str, str]:
    return {**json_field("member", member), "argument": as_argument(member)}


def _time(ms: float) -> str | None:
    """As `--at` reads it. None for a time that no calendar holds."""
    try:
        moment = _EPOCH + datetime.timedelta(milliseconds=ms)
    except OverflowError:
        return None
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")
