"""Telling scores that were filed in the wrong unit. No I/O and no clock.

A score is misfiled if, read in another unit, it is a date within ten years of now. In the scanner's
own unit it then lies in January 1970 or thousands of years ahead. Any other score, such as 0, 1,
a small counter or infinity, means what it says.
"""

import datetime
import functools
from typing import NamedTuple

UNIT_MS = {"seconds": 1000, "milliseconds": 1, "microseconds": 1e-3, "nanoseconds": 1e-6}
"""Milliseconds per unit of score."""

_DAY_MS = 86_400_000
_NEAR_DAYS = 3653
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Misfiled(NamedTuple):
    """The scores from `low` to `high`, both included, which are dates near now in `unit`."""

    low: float
    high: float
    unit: str


def misfiled_ranges(unit_ms: int, now_ms: float) -> tuple[Misfiled, ...]:
    """The scores that a scanner with this unit holds back, lowest first."""
    return _ranges(unit_ms, int(now_ms // _DAY_MS))


@functools.lru_cache(maxsize=8)
def _ranges(unit_ms: int, today: int) -> tuple[Misfiled, ...]:
    # The lower limit keeps small scores out of the ranges on a server whose clock was never set.
    earliest = max(today - _NEAR_DAYS, _NEAR_DAYS) * _DAY_MS
    latest = (today + _NEAR_DAYS) * _DAY_MS
    return tuple(
        Misfiled(earliest / size, latest / size, unit)
        for unit, size in UNIT_MS.items()
        if size != unit_ms
    )


def why_held(score: float, unit_ms: int, now_ms: float) -> str | None:
    """What is wrong with a misfiled score, and the cure. None for any other score."""
    for low, high, unit in misfiled_ranges(unit_ms, now_ms):
        if low <= score <= high:
            ours = "seconds" if unit_ms == 1000 else "milliseconds"
            cure = f"file it in {ours}"
            if unit in ("seconds", "milliseconds"):
                cure += f', or set unit="{unit}"'
            return (
                f"held, because its score {score:.0f} looks like {unit} "
                f"({due_date(score, UNIT_MS[unit])}) and unit is {ours}; {cure}"
            )
    return None


def due_date(score: float, unit_ms: float) -> str:
    """The time that a score stands for, in UTC. One that no calendar holds is shown as it is."""
    try:
        moment = _EPOCH + datetime.timedelta(milliseconds=score * unit_ms)
    except OverflowError:
        return f"{score:g}"
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
