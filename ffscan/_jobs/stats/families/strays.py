"""Returning to its family the odd random id that passed for a word, or for an id and a word.

Such a key gives itself away by being rare, and just as wide as all the others.
"""

import collections
import re
from typing import NamedTuple

from ffscan._jobs.stats.families.crowds import Names
from ffscan._jobs.stats.families.shapes import ID, PRONOUNCEABLE, WILD
from ffscan._jobs.stats.families.tree import merged

_LEAST_KEYS = 6
_LONG_ID = 16
_MARK = re.compile(f"[{WILD}]")
_WORDS = re.compile(r"[a-z]{1,15}(?:[_.-][a-z]{1,15})*")
_WORDS_AND_IDS = re.compile(rf"(?![a-f]+$)(?:(?:{PRONOUNCEABLE.pattern}|[{WILD}])(?:[_.-]|$))++")


class _Haven(NamedTuple):
    shape: str
    ids: re.Pattern[str]
    """Finds what another shape has in the place of this one's ids."""
    tidy: re.Pattern[str]
    """What may stand there and yet be another family."""


def without_strays(names: Names) -> Names:
    keys = {shape: sum([leaf.keys for leaf in leaves]) for shape, leaves in names.items()}
    homes = collections.defaultdict[int, list[_Haven]](list)
    for shape in sorted(names, key=lambda each: (-len(each), each)):
        parts = _MARK.split(shape)
        widths = collections.Counter[int]()
        for leaf in names[shape]:
            widths[leaf.width] += leaf.keys
        [(width, count)] = widths.most_common(1)
        if width and len(parts) > 1 and count >= max(_LEAST_KEYS, keys[shape] * 0.8):
            ids = rf"((?:{ID}[^:]*+:)?[^:]*+)" if shape == ID else "([^:]+)"
            tidy = _WORDS if width - len("".join(parts)) >= _LONG_ID else _WORDS_AND_IDS
            homes[width].append(_Haven(shape, re.compile(ids.join(map(re.escape, parts))), tidy))

    def home_of(shape: str) -> str:
        for home in homes.get(names[shape][0].width, ()):
            if keys[shape] <= max(2, keys[home.shape] / 500):
                found = home.ids.fullmatch(shape)
                if found and not all(map(home.tidy.fullmatch, found.groups())):
                    return home_of(home.shape)
        return shape

    return merged((home_of(shape), leaves) for shape, leaves in names.items())
