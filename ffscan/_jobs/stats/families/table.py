"""The totals of each shape. Rows are merged and never dropped, so the totals stay exact."""

import collections
import heapq
import re
from typing import NamedTuple

import attrs

from ffscan._jobs.stats.families import crowds, tree
from ffscan._jobs.stats.families.globs import Globs, as_exclude
from ffscan._jobs.stats.families.shapes import CROWD, GUESS, ID, WILD, alike, hides_text, shapes_of
from ffscan._jobs.stats.families.strays import without_strays
from ffscan._keyspace.facts import Facts

MAX_ROWS = 20_000
"""The table is folded when it has more rows than this, down to half as many or fewer."""
_EXAMPLES = 3
_SAMPLE = 10_000
"""Globs are checked against this many keys, and against the examples of every shape."""
_SAMPLE_BYTES = 2_000_000
_MAX_SHORTCUTS = 30
_INNER_NUMBER = re.compile(rb":\d+(?=:)")
_SEPARATOR = re.compile(f"[{crowds.SEPARATORS}]")
_ANY_ID = rf"(?:[{WILD}]|[a-zA-Z]*+{GUESS})"
_WORDS_OR_ID = rf"(?:{_ANY_ID}|[^{crowds.SEPARATORS}{WILD}{GUESS}]++)"
_WORDS_AND_IDS = rf"[^{crowds.SEPARATORS}]++"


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


class FamilyRow(NamedTuple):
    """A family. Its keys are those that fit `pattern` and none of `exclude`."""

    pattern: str
    exclude: tuple[str, ...]
    totals: Totals


class Families:
    """The table. Until it first fills, its families do not depend on the order of the keys."""

    def __init__(self) -> None:
        self._rows: dict[str, Totals] = {}
        self._sample = collections.defaultdict[str, list[bytes]](list)
        self._keys = self._sampled_bytes = 0
        self._hiding_text: set[str] = set()
        """The shapes for whose keys no sample can speak, since they may hold any text."""
        self._crowded: dict[str, str] = {}
        """The families that filled the table, by a regex that takes their keys straight to them."""
        self._targets: list[str] = []
        self._shortcut = re.compile("(?!)")

    def add(self, facts: Facts) -> None:
        """Count some keys. Without sizes, each weighs 1."""
        if not facts.keys:
            return
        groups = alike(facts.keys)
        by_shape = collections.defaultdict[str, list[int]](list)
        firsts = [facts.keys[group[0]] for group in groups]
        for key, shape, group in zip(firsts, shapes_of(firsts), groups, strict=True):
            found = None if shape in self._rows else self._shortcut.fullmatch(shape)
            if found and not (facts.sizes and facts.sizes[group[0]] >= crowds.HEAVY):
                home = self._targets[(found.lastindex or 0) - 1]
            else:
                home = shape
            by_shape[home] += group
            if home not in self._hiding_text and hides_text(home, key):
                self._hiding_text.add(home)
        for shape, group in by_shape.items():
            self._merge(shape, _totals(facts, group))
            if self._keys < _SAMPLE and self._sampled_bytes < _SAMPLE_BYTES:
                sample = [facts.keys[i] for i in group[:_SAMPLE]]
                self._sample[shape] += sample
                self._sampled_bytes += sum(map(len, sample))
            self._keys += len(group)
        if len(self._rows) > MAX_ROWS:
            self._shrink()

    def rows(self) -> list[FamilyRow]:
        """The families, heaviest first."""
        globs = Globs([ID, *without_strays(self._names())])
        samples = {
            shape: {*row.examples, *self._sample.get(shape, ())}
            for shape, row in self._rows.items()
        }
        fits = {shape: set(map(globs.fitting, keys)) for shape, keys in samples.items()}
        # A shape's totals cannot be divided, so a glob that would take some of its keys must go.
        unusable: set[str] = set()
        while dividing := {glob for each in fits.values() for glob in _dividing(each, unusable)}:
            unusable |= dividing
        totals = collections.defaultdict[str, Totals](Totals)
        intruders = collections.defaultdict[str, set[str]](set)
        checked = collections.defaultdict[str, set[bytes]](set)
        partly_checked = set()
        for shape, row in self._rows.items():
            for fitting in fits[shape]:
                home, *wider = (glob for glob in fitting if glob not in unusable)
                for glob in wider:
                    intruders[glob].add(home)
            totals[home].add(row)
            checked[home] |= samples[shape]
            if row.keys > len(samples[shape]):
                partly_checked.add(home)
                for glob in globs.wider_than(home) if shape in self._hiding_text else ():
                    intruders[glob].add(home)
        by_length = globs.chance_fits(checked, partly_checked)
        rows = [
            FamilyRow(
                glob, (*map(as_exclude, globs.fewest(intruders[glob])), *by_length[glob]), row
            )
            for glob, row in totals.items()
        ]
        return sorted(rows, key=lambda row: (-row.totals.size, -row.totals.keys, row.pattern))

    def _names(self) -> crowds.Names:
        rows = sorted(self._rows.items())
        return tree.name(crowds.Leaf(shape, row.keys, row.size, _width(row)) for shape, row in rows)

    def _merge(self, shape: str, totals: Totals) -> None:
        row = self._rows.setdefault(shape, totals)
        if row is not totals:
            row.add(totals)

    def _move(self, shape: str, to: str) -> None:
        self._merge(to, self._rows.pop(shape))
        if shape in self._hiding_text or CROWD in to:
            self._hiding_text.discard(shape)
            self._hiding_text.add(to)
        if sample := self._sample.pop(shape, None):
            self._sample[to] += sample

    def _shrink(self) -> None:
        """Fold the families with the most shapes, and leave the rest to be judged on all keys."""
        room = MAX_ROWS // 2
        for name, leaves in sorted(self._names().items(), key=lambda item: -len(item[1])):
            if len(self._rows) <= room and len(leaves) < MAX_ROWS / 100:
                break
            for leaf in leaves:
                self._move(leaf.shape, name)
            if len(leaves) >= MAX_ROWS / 100 and len(self._crowded) < _MAX_SHORTCUTS:
                self._crowded[_as_regex(name, leaves)] = name
        excess = len(self._rows) - room
        for shape in heapq.nsmallest(excess, self._rows, key=lambda each: self._rows[each].size):
            self._move(shape, CROWD)
        regexes = sorted(self._crowded, key=lambda regex: -len(self._crowded[regex]))
        self._targets = [self._crowded[regex] for regex in regexes]
        self._shortcut = re.compile("|".join(regexes) or "(?!)")


def _dividing(fits: set[tuple[str, ...]], unusable: set[str]) -> set[str]:
    """Given the globs that fit each of some keys, those that are first for some and miss others."""
    firsts = {next(glob for glob in fitting if glob not in unusable) for fitting in fits}
    return {glob for glob in firsts if not all(glob in fitting for fitting in fits)}


def _width(row: Totals) -> int:
    widths = {len(_INNER_NUMBER.sub(b"", key)) for key in row.examples}
    return widths.pop() if len(widths) == 1 else 0


def _as_regex(name: str, leaves: list[crowds.Leaf]) -> str:
    """A group that matches the shapes which surely belong to the family."""
    shapes = [leaf.shape for leaf in leaves[::10]]
    # One mark can stand for several parts. It does so here only as it has done for many keys.
    depths = collections.Counter(len(_SEPARATOR.findall(shape)) for shape in shapes)
    usual = [depth for depth, count in depths.items() if count * 10 >= max(depths.values())]
    least, most = (max(0, pick(usual) - len(_SEPARATOR.findall(name))) for pick in (min, max))

    def with_crowds_of(part: str) -> str:
        first = iter([f"{part}(?:{_SEPARATOR.pattern}{part}){{{least},{most}}}"])
        regex = "".join(
            next(first, part) if char == CROWD else _ANY_ID if char in WILD else re.escape(char)
            for char in name
        )
        if name.startswith(CROWD):  # Words joined by `_` or `.` may begin with another's prefix.
            regex = rf"(?![^{crowds.SEPARATORS}]*[-_. ]){regex}"
        return f"({regex})"

    # Words and ids may mix, as in `red-shoe-42`, only if they have done so in many keys.
    strict, loose = map(with_crowds_of, (_WORDS_OR_ID, _WORDS_AND_IDS))
    mixed = sum(
        bool(re.fullmatch(loose, each)) and not re.fullmatch(strict, each) for each in shapes
    )
    return loose if mixed > len(shapes) / 10 else strict


def _totals(facts: Facts, group: list[int]) -> Totals:
    """The totals of the keys at these indexes."""
    sizes = list(map(facts.sizes.__getitem__, group)) if facts.sizes else [1] * len(group)
    lasting = sizes
    if ttls := facts.ttls_ms:
        lasting = [size for i, size in zip(group, sizes, strict=True) if ttls[i] < 0]
    types = list(map(facts.types.__getitem__, group)) if facts.types else [b""] * len(group)
    counts = {name: types.count(name) for name in set(types)}
    examples = [facts.keys[i] for i in group[:_EXAMPLES]]
    return Totals(len(group), sum(sizes), len(lasting), sum(lasting), counts, examples)
