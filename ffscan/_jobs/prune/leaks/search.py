"""`find_leaks`: the indexes that name keys which no longer exist."""

import collections
import contextlib
import heapq
import itertools
import random
import re
import zlib
from collections.abc import Callable, Collection

import attrs

from ffscan import _checks
from ffscan._errors import AccessError, ConfigError
from ffscan._io.client import PATIENCE, Client, check_client, in_database
from ffscan._jobs.prune.leaks import evidence, sampling
from ffscan._jobs.prune.leaks.proposals import Proposal, propose
from ffscan._jobs.prune.leaks.result import Leak, Leaks
from ffscan._jobs.prune.leaks.sampling import IndexDraw, SampledFamily
from ffscan._jobs.prune.leaks.templates import Sightings, Template, splits
from ffscan._jobs.stats.families import Families, FamilyRow
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.primaries import Primaries
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.selector import open_selector
from ffscan._keyspace.walk import WalkHints, open_walk
from ffscan._scan.hints import check_excludes
from ffscan._scan.options import Options
from ffscan.state import ScanState
from ffscan.state._filter import Patterns
from ffscan.state._patterns import matcher, sorter

_INDEXES, _INDEXES_OF_A_FAMILY = 40_000, 4000
_MEMBERS, _MEMBERS_OF_A_FAMILY = 150_000, 12_000
_KEYS = 5000
"""The sizes of the samples."""
_ODD_SEPARATOR = re.compile(rb"[\x00-\x1f](?=[a-z]{3})|(?<=[a-z]{3})[\x00-\x1f]")
"""A control character beside a word is no binary id. In a glob it becomes `?`."""
_TEMPLATES_TRIED = 4
_ENOUGH_SIGHTINGS = 20
_MOST_KEYS = 0.5
"""The share of a template's keys that indexes must list, where the evidence asks for that."""


async def find_leaks(
    client: Client,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    type: str | None = None,
    every_db: bool = False,
    count: int | None = None,
    rate: float | None = None,
    patience: float = PATIENCE,
) -> Leaks:
    """Find the sets and sorted sets whose members name keys that no longer exist.

    It samples each family of indexes, and works out from the other keys what the members name. It
    writes nothing, and changes no idle time on a server that has `CLIENT NO-TOUCH`.

    Args:
        client: A client from `ffscan.connect`.
        match, exclude, type: Which indexes to look at. The keys that they name may be any. With
            the type `hash`, it looks at the fields of hashes.
        every_db: Search each database that holds keys, and not just the client's.
        count: As for `scan`, and so are `rate` and `patience`.

    Raises:
        ConfigError: An argument is wrong.
        Error: The scan cannot go on, or a server refuses a command.
    """
    _checks.flag("every_db", every_db)
    selection = Selection.of(match=match, exclude=exclude, type=type)
    search = LeakSearch(selection, Options(count=count, rate=rate, patience=patience))
    await search.run(client, every_db=every_db)
    return search.result()


class LeakSearch:
    """One search. What it has found stays if it fails or is cancelled."""

    def __init__(self, selection: Selection, options: Options) -> None:
        wanted = selection.start.filter
        if wanted.type and wanted.type not in sampling.COMMANDS:
            raise ConfigError(f"a {wanted.type} is no index; give the type set, zset or hash")
        self.on_progress: Callable[[float, str], None] = lambda _share, _step: None
        self._selection, self._options = selection, options
        self._types = [str(wanted.type)] if wanted.type else ["set", "zset"]
        self._hints = WalkHints(selection, selection.start)
        self._chance = random.Random(0)
        self._leaks: list[Leak] = []
        self._dbs: list[int] = []
        self._missed: dict[int | None, str] = {}
        self._indexes = 0

    def result(self) -> Leaks:
        leaks = sorted(self._leaks, key=lambda each: (-(each.bytes or each.dead), each.match))
        return Leaks(
            leaks=tuple(leaks), indexes=self._indexes, dbs=tuple(self._dbs), missed=self._missed
        )

    async def run(self, client: Client, *, every_db: bool) -> None:
        check_client(client)
        check_excludes(self._selection.start.filter.exclude, writes=False)
        primaries = Primaries(client)
        await primaries.hear_all()
        if every_db and not primaries.have_all_told:
            self._missed[None] = (
                "other databases may hold keys, since a server does not list them in INFO; "
                "grant +info, or name the database in the URL, as in redis://host/0"
            )
        for db in (every_db and primaries.keys_by_db) or [primaries.db]:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    other = await stack.enter_async_context(in_database(client, db))
                except AccessError as error:
                    self._missed[db] = str(error)
                else:
                    await self._search(other, db)
                    self._dbs.append(db)
        self._hints.give()

    async def _search(self, client: Client, db: int) -> None:
        async with open_selector(client, Selection()) as selector:
            has_sizes = not await selector.unanswerable(["bytes"])
        by_type = {kind: await self._families(client, kind) for kind in self._types}
        families = list(itertools.chain(*by_type.values()))
        if not families:
            return
        self._indexes += sum(each.indexes for each in families)
        room = max(2, min(_INDEXES_OF_A_FAMILY, _INDEXES // len(families)))
        for some in filter(None, by_type.values()):
            await self._draw_indexes(client, some, room, ["bytes"] if has_sizes else [])
        room = max(5, min(_MEMBERS_OF_A_FAMILY, _MEMBERS // len(families)))
        for family in families:
            await sampling.draw_members(client, family, room)
        await self._try_templates(client, families)
        proposals = [each for each in propose(families) if each.belief != "no"]
        leaks = [each.leak(db, has_sizes=has_sizes) for each in proposals]
        doubted = {
            proposal.template: proposal
            for proposal, leak in zip(proposals, leaks, strict=True)
            if leak and proposal.belief != "yes"
        }
        keys = await self._count_keys(client, doubted.values())
        spared = tuple(map(_text, self._selection.start.filter.exclude))
        for proposal, leak in zip(proposals, leaks, strict=True):
            if leak and (
                proposal.belief == "yes"
                or leak.members - leak.dead >= _MOST_KEYS * keys[proposal.template]
            ):
                self._leaks.append(attrs.evolve(leak, exclude=leak.exclude + spared))

    async def _families(self, client: Client, kind: str) -> list[SampledFamily]:
        """The families of the selected indexes of one type."""
        scopes = self._selection.start.filter.patterns or (b"*",)
        tables = [Families() for _ in scopes]

        def add(facts: Facts) -> None:
            numbers = list(sorter(scopes)(facts.keys))
            for number, table in enumerate(tables, 1):
                keys = facts.only(each == number for each in numbers).keys
                table.add(Facts([_ODD_SEPARATOR.sub(b" ", key) for key in keys]))

        def family(scope: bytes, row: FamilyRow) -> SampledFamily:
            pattern, *exclude = (each.replace(" ", "?") for each in (row.pattern, *row.exclude))
            return SampledFamily(kind, _text(scope), pattern, tuple(exclude), row.totals.keys)

        await self._walk(client, self._indexes_of(kind), f"listing each {kind}", add)
        return [
            family(scope, row)
            for scope, table in zip(scopes, tables, strict=True)
            for row in table.rows()
        ]

    async def _draw_indexes(
        self, client: Client, families: list[SampledFamily], room: int, columns: Collection[Column]
    ) -> None:
        families = sorted(families, key=lambda each: _vagueness(each.pattern))
        draws = [IndexDraw(room, self._chance) for _ in families]
        numbers_of = sorter(each.pattern.encode() for each in families)

        def add(facts: Facts) -> None:
            sizes = facts.sizes or itertools.repeat(1)
            for number, key, size in zip(numbers_of(facts.keys), facts.keys, sizes, strict=False):
                if number <= len(draws):  # Or else its family is newer than the list.
                    draws[number - 1].add(key, max(1, size))

        kind = families[0].type
        await self._walk(client, self._indexes_of(kind), f"sampling each {kind}", add, columns)
        for family, draw in zip(families, draws, strict=True):
            family.sample = draw.drawn()

    async def _try_templates(self, client: Client, families: list[SampledFamily]) -> None:
        """Look for the sampled members in every key's name, and try the likeliest templates."""
        sightings = Sightings({number: each.members for number, each in enumerate(families)})
        some_keys: list[bytes] = []
        total = 0

        def add(facts: Facts) -> None:
            nonlocal some_keys, total
            keys = [key for key in facts.keys if len(key) <= sampling.LONGEST_NAME]
            sightings.add(keys)
            some_keys = heapq.nsmallest(_KEYS, some_keys + keys, key=zlib.crc32)
            total += len(keys)

        await self._walk(client, Selection(), "matching members with keys", add)
        seen = sightings.by_family()
        for number, family in enumerate(families):
            if max(seen[number].values(), default=0) < _ENOUGH_SIGHTINGS:
                for member, template in await _witnesses(client, family, some_keys):
                    family.witnesses[member] = total / len(some_keys)
                    sightings.note(number, template)
        for number, templates in sightings.by_family().items():
            family = families[number]
            related = (each for each in templates if evidence.are_related(family.pattern, each))
            likeliest = (itertools.islice(each, _TEMPLATES_TRIED) for each in (templates, related))
            members = sorted(family.members)
            for template in dict.fromkeys(itertools.chain(*likeliest)):
                live = family.ttls[template] = await sampling.living(client, template, members)
                if evidence.mostly_expire(live):
                    continue
                if await sampling.are_collections(client, map(template.key, live)):
                    family.vanish_when_empty.add(template)

    async def _count_keys(
        self, client: Client, proposals: Collection[Proposal]
    ) -> collections.Counter[Template]:
        """How many keys each template has for ids like those of its indexes."""
        counts = collections.Counter[Template]()
        looks = {each.template: set(map(evidence.look_of, each.live)) for each in proposals}

        def add(facts: Facts) -> None:
            for template, known in looks.items():
                ids = map(template.member, filter(matcher((template.glob,)), facts.keys))
                counts[template] += sum(evidence.look_of(each) in known for each in ids)

        if looks:
            selection = Selection.of(match=[each.glob for each in looks])
            await self._walk(client, selection, "counting the keys", add)
        return counts

    def _indexes_of(self, kind: str) -> Selection:
        start = self._selection.start
        wanted = start.filter
        typed = ScanState.start(
            match=wanted.patterns or None, exclude=wanted.exclude, type=kind, shard=start.shard
        )
        return attrs.evolve(self._selection, start=typed)

    async def _walk(
        self,
        client: Client,
        selection: Selection,
        step: str,
        add: Callable[[Facts], None],
        columns: Collection[Column] = (),
    ) -> None:
        async with (
            open_selector(client, selection) as selector,
            open_walk(selector, selection.start, self._options, columns, hints=self._hints) as walk,
        ):
            async for batch in walk:
                add(batch.facts)
                self.on_progress(batch.scanned.progress, step)
        if not walk.state.complete:
            why = "; ".join(selector.unvouched) or f"slots {walk.state.gaps} were not read"
            self._missed[selector.primaries.db] = why


async def _witnesses(
    client: Client, family: SampledFamily, keys: list[bytes]
) -> list[tuple[bytes, Template]]:
    """Ask a huge index for parts of some keys' names, as its sample may have no live member."""
    index = max(family.sample, key=lambda each: each.count, default=None)
    if not index or index.count < max(_MEMBERS_OF_A_FAMILY, 2 * len(index.members)):
        return []
    if not sampling.COMMANDS[family.type].find:
        return []
    lengths = set(map(len, index.members))
    templates = collections.defaultdict[bytes, list[Template]](list)
    for key in keys:
        for start, end in splits(key):
            if end - start in lengths:
                templates[key[start:end]].append(Template(key[:start], key[end:]))
    found = await sampling.members_among(client, family.type, index.key, list(templates))
    return [(member, template) for member in found for template in templates[member]]


def _vagueness(pattern: str) -> tuple[int, bool, int]:
    """Of the families that fit a key, the least vague has it."""
    start, star, _ = pattern.partition("*")
    return -len(start), bool(star), -len(pattern)


def _text(pattern: bytes) -> str:
    return pattern.decode(errors="surrogateescape")
