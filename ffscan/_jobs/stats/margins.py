"""Scaling a sample up, and how far off the result may be. There is no I/O here.

Each database of each node is a *stratum*, which is drawn from by itself and has its own weight.
The textbook margin of two standard errors fails where few keys were hit, and where sizes have a
long tail: a sample that misses the biggest keys looks both smaller and surer than it should. So
each margin also allows for what the sample is likely to have missed.
"""

import collections
import heapq
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import attrs

CONFIDENCE = 0.95
_STANDARD_ERRORS = 2.06
"""1.96, and a twentieth more because Redis draws some keys more often than others."""
_BIAS = 0.03
"""How much more often a new key may be drawn than an old one, as measured on Redis 6.2."""
_MISSED = 3
"""One sample in twenty misses a kind of key that it should have hit this often."""
_TAIL = 20
_LONGEST_TAIL = 0.9


@attrs.frozen(eq=False, kw_only=True)
class Stratum:
    db: int
    address: str
    draws: int
    """With those that hit a key which had expired, or is not selected."""
    weight: float
    """How many keys each draw stands for."""
    is_whole: bool = False
    """Whether each of its keys was taken once, so that nothing is left to chance."""


class Scaled(NamedTuple):
    value: int
    margin: int | None
    """None if nothing was hit from which to tell."""


def scaled_keys(hits: Iterable[Stratum], strata: Collection[Stratum]) -> Scaled:
    """How many keys of some kind there are in `strata`, given the stratum of each hit."""
    counts = collections.Counter(hits)
    total, error = _total_and_error((each, count, count) for each, count in counts.items())
    return Scaled(round(total), math.ceil(error + _MISSED * _greatest_weight(strata)))


def scaled_bytes(hits: Iterable[tuple[Stratum, int]], strata: Collection[Stratum]) -> Scaled:
    """How many bytes they take, given the stratum and the size of each hit."""
    sizes = collections.defaultdict[Stratum, list[int]](list)
    for stratum, size in hits:
        sizes[stratum].append(size)
    total, error = _total_and_error(
        (each, sum(some), sum(size * size for size in some)) for each, some in sizes.items()
    )
    weight = _greatest_weight(strata)
    drawn = [size for each, some in sizes.items() if not each.is_whole for size in some]
    if not weight:
        return Scaled(round(total), 0)
    if not drawn:
        return Scaled(round(total), None)
    return Scaled(round(total), math.ceil(error + _MISSED * weight * _missed_size(drawn)))


def _total_and_error(sums: Iterable[tuple[Stratum, int, int]]) -> tuple[float, float]:
    """From each stratum's sum of values and sum of their squares."""
    total = variance = bias = 0.0
    for stratum, plain, squares in sums:
        total += stratum.weight * plain
        if squares and not stratum.is_whole:
            spread = max(0, squares - plain**2 / stratum.draws)
            variance += stratum.weight**2 * spread
            bias += _BIAS * stratum.weight * plain * spread / squares  # None among equal keys.
    return total, _STANDARD_ERRORS * math.sqrt(variance) + bias


def _greatest_weight(strata: Iterable[Stratum]) -> float:
    return max((each.weight for each in strata if not each.is_whole), default=0)


def _missed_size(sizes: list[int]) -> float:
    """The mean size of keys beyond the biggest that was hit, if the tail goes on as it began.

    The tail's length is Hill's estimate, which is raised where it rests on few keys.
    """
    biggest = [max(1, each) for each in heapq.nlargest(_TAIL + 1, sizes)]
    *tail, base = biggest
    length = (1 + sum(math.log(each / base) for each in tail)) / max(1, len(tail))
    return biggest[0] / (1 - min(length, _LONGEST_TAIL))
