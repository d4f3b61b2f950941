"""How many bytes one round trip to a node may carry, and how many keys that comes to.

A server's query and reply buffers count towards its `maxmemory`, so a full one evicts keys to make
room for them. And a name can be of any length, so a number of keys is no bound on anyone's memory.
"""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence

LEAST_BYTES = 512
"""A dozen commands or so, as valkey-cli sends at once."""
_LEAST_REPLY = 4096
"""A reply of this size fits in the buffer that every connection has anyway."""
USUAL_BYTES = 1 << 20
"""The most bytes of names to ask for, or to pack, at once. More gains no speed."""
UNBOUNDED = 1 << 62
FIRST_COUNT = 16
"""How many names to ask for while nothing is known of their length."""
GROWTH = 8
"""Long names that so many keys did not show are rare, so this many times more keys have few."""

_SHARE_OF_ROOM = 32
"""A parsed command takes several times its bytes, and other clients need room too."""
_JOINED = 128
_FRAMING = 8
"""The bytes that a name takes in a reply, on top of its own."""
_FIGURES = re.compile(rb"^(maxmemory|used_memory|mem_not_counted_for_evict):(\d{1,20})\r", re.M)


def budget_of(info: bytes) -> int:
    """The bytes that a round trip may carry, given the node's reply to INFO memory."""
    figures = {name: int(digits) for name, digits in _FIGURES.findall(info)}
    if not figures.get(b"maxmemory"):
        return UNBOUNDED
    used = figures.get(b"used_memory", 0) - figures.get(b"mem_not_counted_for_evict", 0)
    return max(LEAST_BYTES, (figures[b"maxmemory"] - used) // _SHARE_OF_ROOM)


def size_of(items: Sequence[bytes]) -> int:
    """Their bytes in all. Raises `TypeError` unless all are strings.

    Joining is the quickest way to both. It copies, so it takes a few at a time.
    """
    return sum(len(b"".join(items[i : i + _JOINED])) for i in range(0, len(items), _JOINED))


def weight_of(names: Sequence[bytes]) -> int:
    """About how many bytes these names take in a reply."""
    return size_of(names) + _FRAMING * len(names)


def next_count(count: int, weight: int, budget: int) -> int:
    """How many names to ask for, after asking for `count` has brought `weight` bytes."""
    fitting = count * min(max(budget, _LEAST_REPLY), USUAL_BYTES) // max(1, weight)
    return max(1, min(count * GROWTH, fitting))


def spans(items: Sequence[bytes], most: int, size: int = USUAL_BYTES) -> Iterator[slice]:
    """Cut `items` into pieces of up to `most`. A piece ends with the item that fills `size`."""
    for start in range(0, len(items), most):
        piece = items[start : start + most]
        if size_of(piece) <= size:
            yield slice(start, start + len(piece))
            continue
        offsets = list(itertools.accumulate(map(len, piece), initial=0))
        first = 0
        while first < len(piece):
            end = min(len(piece), bisect.bisect_left(offsets, offsets[first] + size))
            yield slice(start + first, start + end)
            first = end
