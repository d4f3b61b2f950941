"""Parsing replies. A malformed one raises. The parsers that a scan needs are the pure core's."""

import functools
import math
from typing import Any

from ffscan.state._replies import MalformedReplyError, expect, parse_keys, parse_number


def parse_list(reply: Any, length: int, node: str = "") -> list[Any]:
    """A reply that must be a list of this length, as that to EXEC."""
    values = expect(reply, list, node)
    if len(values) != length:
        raise MalformedReplyError(f"{len(values)} results in place of {length}", node)
    return values


def parse_time(reply: Any, node: str = "") -> int:
    """A reply to TIME, in milliseconds."""
    match expect(reply, list, node):
        case [bytes() as seconds, bytes() as microseconds]:
            return _milliseconds(seconds, microseconds, node)
    raise MalformedReplyError("a time that is not two strings", node)


@functools.lru_cache(maxsize=64)
def _milliseconds(seconds: bytes, microseconds: bytes, node: str) -> int:
    """All tasks in one flush share a reply to TIME, so it is parsed once for them."""
    return parse_number(seconds, node) * 1000 + parse_number(microseconds, node) // 1000


def parse_score(reply: Any, node: str = "") -> float:
    """A reply that must be a sorted set's score."""
    try:
        score = float(expect(reply, bytes, node))
    except ValueError:
        score = math.nan
    if math.isnan(score):
        raise MalformedReplyError("a score that is no number", node)
    return score


def parse_scored(reply: Any, node: str = "") -> tuple[list[float], list[bytes]]:
    """The scores and the members of a reply to ZRANGE ... WITHSCORES."""
    flat = parse_keys(reply, node)
    if len(flat) % 2:
        raise MalformedReplyError("a member without a score", node)
    try:
        scores = list(map(float, flat[1::2]))
    except ValueError:
        scores = [math.nan]
    if any(map(math.isnan, scores)):
        raise MalformedReplyError("a score that is no number", node)
    return scores, flat[::2]
