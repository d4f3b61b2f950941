"""Telling a change from the noise of a sample."""

import math
from typing import NamedTuple

from ffscan._jobs.stats.result import Margins
from ffscan._reports.baseline import Baseline, FamilyTotal

_SURELY = 2
"""A change must be so many times its margin, as one family in twenty may be off by its margin."""


class SureChange(NamedTuple):
    """A change is None if it may be noise."""

    keys: int | None
    bytes: int | None
    margins: Margins


def sure_change(
    old: list[FamilyTotal], new: list[FamilyTotal], then: Baseline, now: Baseline
) -> SureChange:
    """What became of a group of families, between reports of which one or both are of a sample."""
    totals = [*(old or _unseen(then, new)), *(new or _unseen(now, old))]
    keys = sum(each.keys for each in new) - sum(each.keys for each in old)
    keys_margin = math.ceil(math.hypot(*(each.keys_margin for each in totals)))
    sure_keys = keys if abs(keys) > _SURELY * keys_margin else None
    if any(each.bytes is None or each.bytes_margin is None for each in totals):
        return SureChange(sure_keys, None, Margins(keys=keys_margin))
    size = sum(each.bytes or 0 for each in new) - sum(each.bytes or 0 for each in old)
    margin = math.ceil(math.hypot(*(each.bytes_margin or 0 for each in totals)))
    # Unless the number of keys agrees, the lower report may just have missed some huge ones.
    blind_spot, missed = (then if size > 0 else now).blind_spot, 0.0
    if blind_spot and size * (sure_keys or 0) <= 0:
        missed = math.inf if blind_spot.bytes is None else blind_spot.bytes
    sure_size = size if abs(size) > _SURELY * margin + missed else None
    return SureChange(sure_keys, sure_size, Margins(keys=keys_margin, bytes=margin))


def _unseen(report: Baseline, others: list[FamilyTotal]) -> list[FamilyTotal]:
    """What a sample that does not list a family can say of it, if its keys are like `others`."""
    if not report.blind_spot:
        return []
    keys = report.blind_spot.keys + (report.unlisted.keys if report.unlisted else 0)
    size = sum(each.bytes or 0 for each in others) // max(1, sum(each.keys for each in others))
    return [FamilyTotal(None, "", 0, 0, keys, keys * size)]
