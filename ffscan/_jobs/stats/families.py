"""Sorting keys into families such as `user:*:cart`, in a table of bounded size.

Two things become `*`. A word that looks like an id does so at once. Any other word does so when it
turns out to be one of many in its place, as names are. Rows are merged and never dropped, so the
table's totals stay exact.
"""

import collections
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from ffscan._keyspace.facts import Facts

MAX_ROWS = 10_000
"""The table is folded when it has more rows than this, down to half as many or fewer."""
_CROWDS = (100, 25, 6)
"""How many different words make a crowd. Each is tried if the one before leaves too many rows."""
_FEW_KEYS = 4
_SMALL_CROWD = 20
"""In the final table, more words than this with only a few keys each are a crowd too."""
_MAX_LENGTH = 120
_STEM_LENGTH = 4
_SAMPLE = 100

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_HEX = re.compile(
    rb"[0a-f](?<![0a-zA-Z].)[0a-f]{7}(?:(?:-[0a-f]{4}){3}-[0a-f]{12}|[0a-f]{8,}+)(?![0a-zA-Z])"
)
"""UUIDs and hashes. `_IDS` finds them too, but this is quicker on a page that is full of them."""
_IDS = re.compile(
    r"""
    # A UUID.
      [0a-fA-F]{8} (?: -[0a-fA-F]{4} ){3} -[0a-fA-F]{12}
    # Base64: a long segment in mixed case, with many capitals or with a digit before one.
    | (?<=[:/|{=]) (?=[\w-]*[a-z]) (?= (?:[a-z0_-]*+[A-Z]){5} | [\w-]*0[A-Z] ) [\w-]{20,}
    # A word that is a hash.
    | (?<![^\W_]) (?: (?=[a-fA-F]*0) [0a-fA-F]{6,} | [a-f]{8,} ) (?![^\W_])
    # A long word, other than the first, with a digit among its letters.
    | (?<=[:/|{=_.]) (?=[^\W_]*0[a-zA-Z]) [^\W_]{16,}
    # A hash at the end of a word, or a number.
    | 0 [0a-f]{7,} (?![^\W_]) | 0+
    """,
    re.VERBOSE,
)
_ADDRESSES = re.compile(r"(?<![\w.+*-])[\w.+*-]+@[\w.*-]+")
_NEIGHBOURING_STARS = re.compile(r"\*(?:[._-]?\*)+")
_SEPARATOR = re.compile(r"[:/|{}#=._ -]")
_EXAMPLES = 3


@attrs.define
class Totals:
    """What some keys add up to. `types` counts keys by the name of their type."""

    keys: int = 0
    size: int = 0
    without_ttl: int = 0
    without_ttl_size: int = 0
    types: dict[bytes, int] = attrs.field(factory=dict)
    examples: list[bytes] = attrs.field(factory=list)

    def add(self, other: "Totals") -> None:
        self.keys += other.keys
        self.size += other.size
        self.without_ttl += other.without_ttl
        self.without_ttl_size += other.without_ttl_size
        self.examples += other.examples[: _EXAMPLES - len(self.examples)]
        for name, count in other.types.items():
            self.types[name] = self.types.get(name, 0) + count


Rows = dict[str, Totals]


class FamilyRow(NamedTuple):
    pattern: str
    exclude: tuple[str, ...]
    totals: Totals


def outlines_of(keys: list[bytes]) -> list[bytes]:
    """Each key with its digits as 0. That is cheap, and leaves few different keys in a page."""
    if not keys:
        return []
    page = b"\n".join(keys).translate(_DIGITS_TO_ZERO)
    outlines = page.split(b"\n")
    if len(outlines) != len(keys):
        return outlines_of([key.replace(b"\n", b"\0") for key in keys])
    sample = outlines[:_SAMPLE]
    if len(set(sample)) > len(sample) / 4:
        return _LONG_HEX.sub(b"0", page).split(b"\n")
    return outlines


def patterns_of(outlines: Iterable[bytes]) -> list[str]:
    """For each outline, printable text in which ids are `*`."""
    text = "\n".join(map(_readable_part, outlines))
    text = _IDS.sub("*", text)
    if "@" in text:
        text = _ADDRESSES.sub("*", text)
    return _NEIGHBOURING_STARS.sub("*", text).split("\n")


def _readable_part(outline: bytes) -> str:
    """The outline up to the segment in which it turns binary or grows too long."""
    text = outline[:_MAX_LENGTH].decode(errors="surrogateescape")
    if text.isprintable() and len(outline) <= _MAX_LENGTH:
        return text
    end = next((i for i, char in enumerate(text) if not char.isprintable()), len(text))
    return text[: text.rfind(":", 0, end) + 1] + "*"


class Families:
    """The table. Which words it folds depends a little on the order in which keys arrive."""

    def __init__(self) -> None:
        self._rows: Rows = {}
        self._crowded: set[str] = set()
        """The beginnings of patterns after which a crowd has been folded."""

    def add(self, facts: Facts) -> None:
        """Count some keys. Without sizes, each weighs 1."""
        for i, pattern in enumerate(patterns_of(outlines_of(facts.keys))[: len(facts.keys)]):
            size = facts.sizes[i] if facts.sizes else 1
            lasts = int(not facts.ttls_ms or facts.ttls_ms[i] < 0)
            types = {facts.types[i] if facts.types else b"": 1}
            totals = Totals(1, size, lasts, lasts * size, types, [facts.keys[i]])
            _merge(self._rows, pattern, totals)
        if len(self._rows) > MAX_ROWS:
            self._shrink()

    def rows(self) -> list[FamilyRow]:
        """Each family's glob and totals, heaviest first."""
        self._fold_all(_CROWDS[0], final=True)
        return [
            FamilyRow(re.sub(r"[\\?\[]", r"\\\g<0>", name), (), row)
            for name, row in _ranked(self._rows)
        ]

    def _shrink(self) -> None:
        room = MAX_ROWS // 2
        for crowd in _CROWDS:
            self._fold_all(crowd, final=False)
            if len(self._rows) <= room:
                return
        ranked = _ranked(self._rows)
        self._rows = dict(ranked[:room])
        for _, totals in ranked[room:]:
            _merge(self._rows, "*", totals)

    def _fold_all(self, crowd: int, *, final: bool) -> None:
        folded: Rows = {}

        def descend(prefix: str, tails: Rows) -> None:
            if len(tails) == 1 and prefix not in self._crowded:
                ((tail, totals),) = tails.items()
                _merge(folded, _NEIGHBOURING_STARS.sub("*", prefix + tail), totals)
                return
            words = _by_first_word(tails)
            if len(words) > crowd and len(self._crowded) < MAX_ROWS:
                self._crowded.add(prefix)
            if len(words) > crowd or prefix in self._crowded:
                words = _fold(words, _commonplace(words, crowd, first=not prefix), prefix)
            elif final:
                words = _fold(words, _scattered(words), prefix)
            for word, rests in words.items():
                branches = collections.defaultdict[str, Rows](dict)
                for rest, totals in rests.items():
                    branches[rest[:1]][rest[1:]] = totals
                for separator, branch in branches.items():
                    if separator:
                        descend(prefix + word + separator, branch)
                    else:
                        _merge(folded, _NEIGHBOURING_STARS.sub("*", prefix + word), branch[""])

        descend("", self._rows)
        self._rows = folded


def _merge(rows: Rows, pattern: str, totals: Totals) -> None:
    row = rows.setdefault(pattern, totals)
    if row is not totals:
        row.add(totals)


def _ranked(rows: Rows) -> list[tuple[str, Totals]]:
    return sorted(rows.items(), key=lambda row: (-row[1].size, -row[1].keys, row[0]))


def _by_first_word(tails: Rows) -> dict[str, Rows]:
    """For each first word, the rows by what follows it, which begins with a separator."""
    words = collections.defaultdict[str, Rows](dict)
    for tail, totals in tails.items():
        word = _SEPARATOR.split(tail, maxsplit=1)[0]
        words[word][tail[len(word) :]] = totals
    return words


def _keys_in(rows: Rows) -> int:
    return sum([each.keys for each in rows.values()])


def _heavy(words: dict[str, Rows], share: float) -> set[str]:
    """The words that have more than `share` of the bytes."""
    sizes = {word: sum([each.size for each in rows.values()]) for word, rows in words.items()}
    enough = sum(sizes.values()) * share
    return {word for word, size in sizes.items() if size > enough}


def _commonplace(words: dict[str, Rows], crowd: int, *, first: bool) -> set[str]:
    """The words of a crowd that do not stand out, by their share or by what follows them."""
    counts = {word: _keys_in(rows) for word, rows in words.items()}
    enough = max(_FEW_KEYS, sum(counts.values()) * 2 / crowd)
    uses = collections.Counter(rest for rows in words.values() for rest in rows)
    kept = {word for word, count in counts.items() if count > enough}
    if first:
        kept |= _heavy(words, 2 / crowd)
    peculiar = [
        word
        for word, count in counts.items()
        if count > _FEW_KEYS and all(uses[rest] < _FEW_KEYS for rest in words[word])
        if words[word].keys().isdisjoint(words.get("*", ()))
    ]
    kept.update(sorted(peculiar, key=counts.__getitem__)[-crowd:])
    return words.keys() - kept - {""}


def _scattered(words: dict[str, Rows]) -> set[str]:
    """The words with few keys and few bytes each, if there are many such words."""
    small = {word for word, rows in words.items() if word and _keys_in(rows) <= _FEW_KEYS}
    return small - _heavy(words, 1 / 4) if len(small) > _SMALL_CROWD else set()


def _fold(words: dict[str, Rows], chosen: set[str], prefix: str) -> dict[str, Rows]:
    """Turn the chosen words into `*`. At the start of a key, a common stem is kept."""
    stems = {} if prefix else _stems(words, chosen)
    folded = collections.defaultdict[str, Rows](dict)
    for word, rows in words.items():
        name = stems.get(word[:_STEM_LENGTH], "*") if word in chosen else word
        for rest, totals in rows.items():
            _merge(folded[name], rest, totals)
    return folded


def _stems(words: dict[str, Rows], chosen: set[str]) -> dict[str, str]:
    """Patterns such as `session*` for keys with no separator, by their first letters."""
    groups = collections.defaultdict[str, list[str]](list)
    for word in words:
        if word in chosen or word.endswith("*"):
            groups[word[:_STEM_LENGTH]].append(word)
    counts = {
        start: sum([_keys_in(words[word]) for word in group]) for start, group in groups.items()
    }
    enough = max(_SMALL_CROWD, sum(counts.values()) / 50)
    return {
        start: _common_start(group).partition("*")[0] + "*"
        for start, group in groups.items()
        if counts[start] > enough
    }


def _common_start(words: list[str]) -> str:
    return os.path.commonprefix(words)  # noqa: RUF071 (letter by letter is what is wanted)
