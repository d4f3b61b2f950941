"""The differences of one run, by family and kind, in bounded memory."""

import collections
import itertools

from ffscan._jobs.compare.result import Difference, DifferingFamily
from ffscan._jobs.stats.families import Families, FamilyRow
from ffscan._jobs.stats.families.shapes import alike, shapes_of
from ffscan._keyspace.facts import Facts
from ffscan.state import KeyFilter

_EXAMPLES = 3
_MAX_SHAPES = 500
"""Examples are kept for so many shapes of key, for each kind."""
_MAX_REMEMBERED = 2_000_000
_BUCKETS = 1 << 15


class Reported:
    """The keys that were reported, up to a limit, as 8 bytes of a hash each."""

    def __init__(self) -> None:
        self._buckets = collections.defaultdict[int, bytearray](bytearray)
        self._room = _MAX_REMEMBERED

    def is_new(self, difference: Difference) -> bool:
        """It is not the next time."""
        number = hash((difference.db, difference.key))
        bucket, mark = self._buckets[number % _BUCKETS], number.to_bytes(8, signed=True)
        if mark in bucket:
            return False
        if self._room:
            self._room -= 1
            bucket += mark
        return True


class DifferenceTable:
    def __init__(self) -> None:
        self._families = Families()
        self._examples = collections.defaultdict[str, dict[str, list[Difference]]](dict)
        """By kind, and then by shape."""

    def add(self, differences: list[Difference]) -> None:
        by_kind = collections.defaultdict[str, list[Difference]](list)
        for each in differences:
            by_kind[each.kind].append(each)
        for kind, some in by_kind.items():
            keys = [each.key for each in some]
            self._families.add(Facts(keys, types=[kind.encode()] * len(keys)))
            groups, by_shape = alike(keys), self._examples[kind]
            shapes = shapes_of([keys[group[0]] for group in groups])
            for shape, group in zip(shapes, groups, strict=True):
                if shape in by_shape or len(by_shape) < _MAX_SHAPES:
                    kept = by_shape.setdefault(shape, [])
                    kept += [some[i] for i in group[: _EXAMPLES - len(kept)]]

    def families(self) -> tuple[DifferingFamily, ...]:
        return tuple(map(self._family, self._families.rows())) if self._examples else ()

    def _family(self, row: FamilyRow) -> DifferingFamily:
        counts = {kind.decode(): count for kind, count in sorted(row.totals.types.items())}
        fitting = KeyFilter(row.pattern, exclude=row.exclude)
        examples: list[Difference] = []
        for kind in counts:
            kept = list(itertools.chain.from_iterable(self._examples[kind].values()))
            keys = set(fitting.among([each.key for each in kept]))
            examples += [each for each in kept if each.key in keys][:_EXAMPLES]
        return DifferingFamily(
            pattern=row.pattern, exclude=row.exclude, counts=counts, examples=tuple(examples)
        )
