"""Keeping a wrong template from emptying indexes: some member of a family must have a key.

Most members being dead is normal, and no sign of a mistake. That all of them are is one.
"""

import functools
import re
from typing import Self

import attrs

from ffscan._jobs.prune.members import MemberReader, indexes_among
from ffscan._jobs.prune.result import IndexFamily
from ffscan._jobs.prune.target import References, Target
from ffscan._jobs.stats.families import Families, FamilyRow
from ffscan._jobs.stats.families.globs import Globs
from ffscan._jobs.stats.families.shapes import ID
from ffscan._keyspace.facts import read_facts
from ffscan._keyspace.presence import glance
from ffscan._keyspace.selector import Selector
from ffscan._keyspace.walk import WalkHints, open_walk
from ffscan._scan.options import Options
from ffscan.state import ScanState

_LATECOMERS = "*"
"""The pattern for indexes that are made during the job, and fit no family from before it."""


@attrs.define
class FamilyFindings:
    """What is known of the indexes of one pattern and type."""

    indexes: int = 0
    members: int = 0
    dead: int = 0
    resolves: bool = False
    example: tuple[bytes, bytes, bytes] | None = None
    is_left_alone: bool = False


class FamilyGuard:
    """The families of a job's indexes. Indexes of another type are another family."""

    def __init__(self, rows: list[FamilyRow], *, force: bool) -> None:
        self._force = force
        self._examples = [key for row in rows for key in row.totals.examples]
        self._globs = Globs(_shape_of(row.pattern) for row in rows)
        self._families = {
            (row.pattern, type.decode()): FamilyFindings(indexes=count)
            for row in rows
            for type, count in row.totals.types.items()
        }
        self._family_of = functools.lru_cache(maxsize=1024)(self._find_family)

    @classmethod
    async def begin(
        cls, selector: Selector, options: Options, target: Target, *, force: bool
    ) -> Self:
        """Name the families, and look in each until a member resolves. It writes nothing."""
        table, start = Families(), selector.selection.start
        unspoken = WalkHints(selector.selection, start)  # The job's own walk gives the hints.
        async with open_walk(selector, start, options, ["type"], hints=unspoken) as walk:
            async for batch in walk:
                table.add(indexes_among(batch.facts))
        guard = cls(table.rows(), force=force)
        if not force:
            await guard._search(selector, options, target, unspoken)
        return guard

    def admits(self, looked_up: References, dead: References, *, resolves: bool) -> bool:
        """Count what a first look has shown, and say whether the `dead` may be removed."""
        family = self._family_of(looked_up.index, looked_up.type)
        family.members += len(looked_up)
        family.resolves |= resolves
        if not dead:
            return True
        family.dead += len(dead)
        family.example = family.example or (dead.index, dead.members[0], dead.keys[0])
        is_admitted = self._force or family.resolves
        family.is_left_alone |= not is_admitted
        return is_admitted

    @property
    def families(self) -> tuple[IndexFamily, ...]:
        rows = (
            IndexFamily(
                pattern=pattern,
                type=type,
                **attrs.asdict(each, recurse=False, filter=attrs.filters.exclude("is_left_alone")),
            )
            for (pattern, type), each in self._families.items()
        )
        return tuple(sorted(rows, key=lambda row: (-row.dead, row.pattern)))

    @property
    def unresolved(self) -> tuple[str, ...]:
        return tuple(sorted({name for (name, _), f in self._families.items() if f.is_left_alone}))

    async def _search(
        self, selector: Selector, options: Options, target: Target, hints: WalkHints
    ) -> None:
        """The first page of a few examples settles most families, and spares a second scan."""
        client, tried = selector.client, set[bytes]()

        def is_open(index: bytes, type: str) -> bool:
            return not self._family_of(index, type).resolves

        async def look(some: References) -> None:
            if is_open(some.index, some.type) and (await glance(client, some.keys)).present:
                self._family_of(some.index, some.type).resolves = True

        async def look_once(some: References) -> None:
            tried.add(some.index)
            await look(some)

        def is_untried(index: bytes, type: str) -> bool:
            return index not in tried and is_open(index, type)

        def is_settled() -> bool:
            return all(each.resolves or not each.indexes for each in self._families.values())

        examples = indexes_among(await read_facts(client, self._examples, ["type"]))
        await MemberReader(client, target, options.patience, look_once, is_untried).read(examples)
        if is_settled():
            return
        reader = MemberReader(client, target, options.patience, look, is_open)
        all_shards = ScanState(filter=selector.selection.start.filter)
        async with open_walk(selector, all_shards, options, ["type"], hints=hints) as walk:
            async for batch in walk:
                walk.note_gone(await reader.read(indexes_among(batch.facts)))
                if is_settled():
                    return

    def _find_family(self, index: bytes, type: str) -> FamilyFindings:
        pattern = next(iter(self._globs.fitting(index)), _LATECOMERS)
        return self._families.setdefault((pattern, type), FamilyFindings())


def _shape_of(pattern: str) -> str:
    return re.sub(r"\\(.)|\*", lambda found: found[1] or ID, pattern, flags=re.DOTALL)
