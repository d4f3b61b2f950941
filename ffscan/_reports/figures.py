"""Spelling the figures of a row, each as an estimate with its margin if it is one."""

import math
from typing import NamedTuple

from ffscan._jobs.stats.result import Expiry, Family, KeyStats, Margins, NodeLoad, SlotLoad
from ffscan._units import format_size

Row = KeyStats | Family | Expiry | NodeLoad | SlotLoad


class Subtotal(NamedTuple):
    """The figures of a row that has no class of its own."""

    keys: int
    bytes: int | None
    margins: Margins | None


def lasting(row: KeyStats | Family) -> Subtotal:
    """A row's keys without a TTL."""
    given = row.margins
    margins = given and Margins(keys=given.without_ttl or 0, bytes=given.without_ttl_bytes)
    return Subtotal(row.without_ttl or 0, row.without_ttl_bytes, margins)


def keys(row: Row | Subtotal) -> str:
    text = f"{row.keys:,}"
    if not row.margins:
        return text
    return estimate(text, row.keys, row.margins.keys) if row.keys else f"~0 ±{row.margins.keys:,}"


def size(row: Row | Subtotal) -> str:
    if row.bytes is None:
        return ""
    text = format_size(row.bytes)
    return estimate(text, row.bytes, row.margins.bytes) if row.margins else text


def estimate(text: str, value: int, margin: int | None) -> str:
    """Such as "~1.2 GB ±4%". The margin is rounded up."""
    if margin is None or (margin and not value):
        return f"~{text} ±?"
    times = margin / (abs(value) or 1)
    return (
        f"~{text} ±{math.ceil(100 * times)}%" if times < 9.99 else f"~{text} ±{math.ceil(times)}x"
    )


def share(part: int, whole: int, *, is_estimate: bool) -> str:
    """The margins of an estimated share are those of its figures."""
    return f"~{part / (whole or 1):.0%}" if is_estimate else percent(part, whole)


def percent(part: int, whole: int) -> str:
    """It says 0% and 100% only when they are exact."""
    text = f"{part / (whole or 1):.0%}"
    if text == "0%" and part:
        return "<1%"
    if text == "100%" and part < whole:
        return ">99%"
    return text


def lasting_share(row: KeyStats | Family) -> str:
    """The share of a row's keys that have no TTL. Its margin is in points."""
    if row.without_ttl is None:
        return ""
    text = share(row.without_ttl, row.keys, is_estimate=bool(row.margins))
    if not row.margins:
        return text
    return f"{text} ±{_points(row.keys, row.margins.without_ttl)}"


def lasting_bytes_share(row: KeyStats) -> str:
    part, whole = row.without_ttl_bytes or 0, row.bytes or 0
    text = share(part, whole, is_estimate=bool(row.margins))
    if not row.margins:
        return text
    # Either the bytes without a TTL or the others may be what the sample has missed.
    margin = max(row.margins.without_ttl_bytes or 0, row.margins.bytes or 0)
    return f"{text} ±{_points(whole, margin)}"


def _points(whole: int, margin: int | None) -> int:
    return min(100, math.ceil(100 * (margin or 0) / (whole or 1)))
