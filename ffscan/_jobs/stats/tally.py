"""Adding pages up, in bounded memory and with no I/O.

A key may cost about a microsecond here. So a page is sorted into groups by the interpreter's own
loops (`map`, `zip`), and Python code runs once for each group.
"""

import binascii
import bisect
import collections
import heapq
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import attrs

from ffscan._jobs.stats.families import Families, FamilyRow, Totals
from ffscan._jobs.stats.overcount import Count, readings
from ffscan._jobs.stats.result import BigKey, Expiry, Family, KeyStats, NodeLoad, SlotLoad
from ffscan._keyspace.facts import Column, Facts
from ffscan._text import printable
from ffscan.state import ScanState
from ffscan.state._slots import SLOT_COUNT, hash_tag

K = TypeVar("K")
V = TypeVar("V")

_HORIZONS = (60, 3600, 86_400, 7 * 86_400, 30 * 86_400)
_LIMITS_MS = (0, *(seconds * 1000 for seconds in _HORIZONS))
"""A TTL's place among these is its group. Group 0 has the keys without one."""
_TAG_OR_KEY = re.compile(rb"(?:[^{\n]*+\{([^}\n]++)\}.*|(.*))\n")
_SLOT_MASK = SLOT_COUNT - 1


class Tally:
    """The figures so far. Give it the databases in turn, and every page of each in order."""

    state: ScanState

    def __init__(self, *, top: int, cluster: bool, all_families: bool = False) -> None:
        self.keys = 0
        self._db = 0
        self._estimated_keys = 0
        self._top = top
        self._all_families = all_families
        self._cluster = cluster
        self._unavailable: dict[Column, str] = {}
        self._families: dict[int, Families] = {}
        self._by_expiry = [Totals() for _ in range(len(_LIMITS_MS) + 1)]
        self._biggest: dict[tuple[int, bytes], BigKey] = {}
        self._slot_keys = collections.defaultdict[int, Count](Count)
        self._slot_bytes = collections.defaultdict[int, Count](Count)
        self._tags: dict[int, tuple[int, bytes | None]] = {}
        """For slots that led a page: their greatest weight in one, and the tag behind it."""
        self._unjudged = collections.defaultdict[int, list[int]](list)
        """By slot, the weights in the parts of a page whose last part is still to come."""

    def begin(self, db: int, state: ScanState, unavailable: Mapping[Column, str]) -> None:
        """The pages to come are those of this database, in a scan that starts from `state`."""
        self._db, self.state = db, state
        self._unavailable.update(unavailable)
        self._families[db] = Families()
        for count in *self._slot_keys.values(), *self._slot_bytes.values():
            count.begin_database()

    def add(self, facts: Facts, state: ScanState) -> None:
        """Count a page's selected keys. `state` is that page's."""
        # Without sizes each key weighs 1, so that whatever is ranked is ranked by keys.
        weights = facts.sizes or [1] * len(facts.keys)
        self._add_slots(facts.keys, weights, state)
        if facts.keys:
            self._families[self._db].add(facts)
            self._add_expiries(facts, weights)
            self._add_biggest(facts)
        self.keys += len(facts.keys)
        self._estimated_keys += sum(facts.estimated or ())
        self.state = state

    @property
    def big_keys(self) -> dict[bytes, str | None]:
        """The types of those of the biggest keys that are in the present database."""
        return {each.key: each.type for each in self._biggest.values() if each.db == self._db}

    def note_members(self, counts: Mapping[bytes, int]) -> None:
        """Take the member counts of some of `big_keys`."""
        for key, count in counts.items():
            self._biggest[self._db, key] = attrs.evolve(self._biggest[self._db, key], members=count)

    def _add_expiries(self, facts: Facts, weights: list[int]) -> None:
        groups = {0: weights}
        if facts.ttls_ms and max(facts.ttls_ms) >= 0:
            expiries = map(bisect.bisect, itertools.repeat(_LIMITS_MS), facts.ttls_ms)
            groups = _grouped(expiries, weights)
        for expiry, sizes in groups.items():
            self._by_expiry[expiry].keys += len(sizes)
            self._by_expiry[expiry].size += sum(sizes)

    def _add_biggest(self, facts: Facts) -> None:
        if not facts.sizes:
            return
        full = len(self._biggest) == self._top
        threshold = min(each.bytes for each in self._biggest.values()) if full else -1
        if max(facts.sizes) <= threshold:
            return
        for i in heapq.nlargest(self._top, range(len(facts.keys)), key=facts.sizes.__getitem__):
            ttl_ms = facts.ttls_ms[i] if facts.ttls_ms else -1
            self._biggest[self._db, facts.keys[i]] = BigKey(
                db=self._db,
                key=facts.keys[i],
                type=printable(facts.types[i]) if facts.types else None,
                bytes=facts.sizes[i],
                is_estimate=bool(facts.estimated and facts.estimated[i]),
                ttl=ttl_ms / 1000 if ttl_ms >= 0 else None,
            )
        kept = heapq.nlargest(self._top, self._biggest.values(), key=lambda each: each.bytes)
        self._biggest = {(each.db, each.key): each for each in kept}

    def _add_slots(self, keys: list[bytes], weights: list[int], state: ScanState) -> None:
        if self._cluster:
            hashed = _hashed_parts(keys)
            checksums = map(binascii.crc_hqx, hashed, itertools.repeat(0))
            slots = [checksum & _SLOT_MASK for checksum in checksums]
            groups = _grouped(slots, weights)
            if hashed is not keys:
                self._note_tags(groups, slots, keys, weights)
        else:
            groups = {0: weights}  # A standalone server's slots all fare alike.
        # A part of a page has the very state of the page before. A whole page's can be equal to it.
        if self._unjudged or state is self.state:
            for slot, sizes in groups.items():
                self._unjudged[slot] += sizes
            if state is self.state:
                return
            groups = dict(self._unjudged)
            self._unjudged.clear()
        begun, apart = readings(self.state, state, groups)
        if begun:
            for slot in self._slot_keys.keys() & set(begun):
                self._slot_keys[slot].begin_pass()
                self._slot_bytes[slot].begin_pass()
        digits = f"{apart.bits:0{SLOT_COUNT}b}"[::-1]  # Far quicker to ask than the set.
        for slot, sizes in groups.items():
            is_apart = digits[slot] == "1"
            self._slot_keys[slot].add(len(sizes), apart=is_apart)
            self._slot_bytes[slot].add(sum(sizes), apart=is_apart)

    def _note_tags(
        self, groups: dict[int, list[int]], slots: list[int], keys: list[bytes], weights: list[int]
    ) -> None:
        """Find the tags behind the page's heaviest slots."""
        loads = {slot: sum(sizes) for slot, sizes in groups.items()}
        leaders = heapq.nlargest(self._top, loads, key=loads.__getitem__)
        records = {slot for slot in leaders if loads[slot] > self._tags.get(slot, (0, None))[0]}
        by_tag = collections.Counter[tuple[int, bytes | None]]()
        for i in itertools.compress(range(len(keys)), map(records.__contains__, slots)):
            by_tag[slots[i], hash_tag(keys[i])] += weights[i]
        self._tags.update({slot: (loads[slot], None) for slot in records})
        for (slot, tag), weight in by_tag.items():
            if weight * 2 > loads[slot]:
                self._tags[slot] = loads[slot], tag

    def result(self, owners: Sequence[str], primaries: Iterable[str]) -> KeyStats:
        """The figures, given each slot's address and the addresses of all primaries.

        A tally cannot know how much is still unread, so it claims nothing.
        """
        rows = [(db, row) for db, families in self._families.items() for row in families.rows()]
        rows.sort(key=lambda each: -each[1].totals.size)
        listed = len(rows) if self._all_families else self._top
        others = Totals()
        for _, row in rows[listed:]:
            others.add(row.totals)
        lasting, *expiring = self._by_expiry
        knows_ttls = "ttl" not in self._unavailable
        expiries = [
            Expiry(within=within, keys=totals.keys, bytes=self._bytes(totals.size))
            for within, totals in zip((*_HORIZONS, None), expiring, strict=True)
        ]
        return KeyStats(
            complete=False,
            progress=0,
            missing_slots=SLOT_COUNT,
            estimated_keys=self._estimated_keys,
            keys=self.keys,
            bytes=self._bytes(sum(each.size for each in self._by_expiry)),
            without_ttl=lasting.keys if knows_ttls else None,
            without_ttl_bytes=self._bytes(lasting.size) if knows_ttls else None,
            overcount_keys=sum(each.excess for each in self._slot_keys.values()),
            overcount_bytes=self._bytes(sum(each.excess for each in self._slot_bytes.values())),
            families=tuple(self._family(*row) for row in rows[:listed]),
            other_families=len(rows[listed:]),
            others=self._family(None, FamilyRow("*", (), others)) if others.keys else None,
            biggest=tuple(self._biggest.values()),
            expiries=tuple(expiries) if knows_ttls else (),
            nodes=self._nodes(owners, primaries),
            slots=self._heaviest_slots(owners) if self._cluster else (),
            unavailable={str(column): why for column, why in self._unavailable.items()},
        )

    def _bytes(self, weight: int) -> int | None:
        return None if "bytes" in self._unavailable else weight

    def _family(self, db: int | None, row: FamilyRow) -> Family:
        totals, knows_ttls = row.totals, "ttl" not in self._unavailable
        types = collections.Counter(totals.types).most_common()
        return Family(
            pattern=row.pattern,
            exclude=row.exclude,
            db=db,
            keys=totals.keys,
            bytes=self._bytes(totals.size),
            without_ttl=totals.without_ttl if knows_ttls else None,
            without_ttl_bytes=self._bytes(totals.without_ttl_size) if knows_ttls else None,
            types={printable(name): count for name, count in types if name},
        )

    def _nodes(self, owners: Sequence[str], primaries: Iterable[str]) -> tuple[NodeLoad, ...]:
        slots = collections.Counter(owners)
        loads = {address: Totals() for address in (*slots, *primaries)}
        for slot, count in self._slot_keys.items():
            loads[owners[slot]].keys += count.total
            loads[owners[slot]].size += self._slot_bytes[slot].total
        return tuple(
            NodeLoad(
                address=address, slots=slots[address], keys=load.keys, bytes=self._bytes(load.size)
            )
            for address, load in loads.items()
        )

    def _heaviest_slots(self, owners: Sequence[str]) -> tuple[SlotLoad, ...]:
        weights = {slot: count.total for slot, count in self._slot_bytes.items()}
        return tuple(
            SlotLoad(
                slot=slot,
                node=owners[slot],
                keys=self._slot_keys[slot].total,
                bytes=self._bytes(weights[slot]),
                tag=self._tags.get(slot, (0, None))[1],
            )
            for slot in heapq.nlargest(self._top, weights, key=weights.__getitem__)
        )


def _grouped(labels: Iterable[K], values: Iterable[V]) -> dict[K, list[V]]:
    """The values that go with each label."""
    groups = collections.defaultdict[K, list[V]](list)
    collections.deque(map(list.append, map(groups.__getitem__, labels), values), maxlen=0)
    return groups


def _hashed_parts(keys: list[bytes]) -> list[bytes]:
    """What decides each key's slot: its hash tag, or all of it. `keys` itself if none has a tag."""
    if b"{" not in b"".join(keys):
        return keys
    parts = _TAG_OR_KEY.findall(b"\n".join(keys) + b"\n")
    if len(parts) == len(keys):
        return [tag or key for tag, key in parts]
    return [hash_tag(key) or key for key in keys]  # Some key has a newline in it.
