"""The figures of all keys, from the hits of a sample. There is no I/O here."""

import bisect
import collections
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs

from ffscan._jobs.stats.margins import CONFIDENCE, Scaled, Stratum, scaled_bytes, scaled_keys
from ffscan._jobs.stats.result import Family, KeyStats, Margins, NodeLoad, Sample, SlotLoad
from ffscan.state import key_slot
from ffscan.state._filter import KeyFilter
from ffscan.state._slots import SLOT_COUNT, hash_tag

K = TypeVar("K", bound=Hashable)

_LEAST_HITS_IN_A_SLOT = 30
_UNKNOWN = None, None


class Hit(NamedTuple):
    """A draw that found a selected key. A key that is drawn twice makes two."""

    stratum: Stratum
    key: bytes
    type: str | None
    ttl_ms: int | None
    size: int | None


@attrs.frozen
class Estimator:
    """Scales up `seen`, which is the tally of the keys that were hit, with every family listed."""

    seen: KeyStats
    strata: Sequence[Stratum]
    hits: Sequence[Hit]

    def figures(self, *, families: int | None, slots: int, owners: Sequence[str]) -> KeyStats:
        """With so many families, or all, and up to so many slots. `owners` has each slot's node."""
        ranked = sorted(self._families(), key=lambda each: -_weight(each[0]))
        # One key that was drawn by chance stands for many, of which its name says nothing.
        listed = [each for each in ranked if _is_named(*each)][:families]
        named = {(family.db, family.pattern) for family, _ in listed}
        rest = [hits for family, hits in ranked if (family.db, family.pattern) not in named]
        others = [hit for hits in rest for hit in hits]
        limits = [0, *(each.within * 1000 for each in self.seen.expiries if each.within)]
        by_expiry = _grouped(self.hits, lambda hit: bisect.bisect(limits, hit.ttl_ms or 0))
        return attrs.evolve(
            self.seen,
            **self._load(self.hits, self.strata, with_ttls=True),
            families=tuple(family for family, _ in listed),
            other_families=len(rest),
            others=self._family("*", (), None, others) if others else None,
            expiries=tuple(
                attrs.evolve(each, **self._load(by_expiry[place], self.strata))
                for place, each in enumerate(self.seen.expiries, 1)
            ),
            nodes=tuple(self._nodes()),
            slots=tuple(sorted(self._hot_slots(owners), key=lambda each: -_weight(each))[:slots]),
            sample=Sample(
                drawn=sum(each.draws for each in self.strata),
                selected=len(self.hits),
                confidence=CONFIDENCE,
                unseen_keys=scaled_keys((), self.strata).margin or 0,
            ),
        )

    def _families(self) -> Iterator[tuple[Family, list[Hit]]]:
        """Each family with its hits, which are those that its flags select."""
        for db, in_db in _grouped(self.hits, lambda hit: hit.stratum.db).items():
            left = _grouped(in_db, lambda hit: hit.key)
            for each in sorted(self.seen.families, key=lambda each: -each.keys):
                if each.db == db:
                    keys = KeyFilter(each.pattern, exclude=each.exclude).among(list(left))
                    if hits := [hit for key in keys for hit in left.pop(key)]:
                        yield self._family(each.pattern, each.exclude, db, hits), hits
            if hits := [hit for some in left.values() for hit in some]:
                yield self._family("", (), db, hits), hits

    def _family(
        self, pattern: str, exclude: tuple[str, ...], db: int | None, hits: list[Hit]
    ) -> Family:
        strata = [each for each in self.strata if db in (None, each.db)]
        types = {
            name: scaled_keys((hit.stratum for hit in some), strata)
            for name, some in _grouped(hits, lambda hit: hit.type).items()
            if name
        }
        load = self._load(hits, strata, with_ttls=True)
        margins = {name: each.margin or 0 for name, each in types.items()}
        load["margins"] = attrs.evolve(load["margins"], types=margins)
        counts = collections.Counter({name: each.value for name, each in types.items()})
        return Family(
            pattern=pattern, exclude=exclude, db=db, types=dict(counts.most_common()), **load
        )

    def _nodes(self) -> Iterator[NodeLoad]:
        slots = {each.address: each.slots for each in self.seen.nodes}
        hits = _grouped(self.hits, lambda hit: hit.stratum.address)
        for address in dict.fromkeys([*slots, *hits]):
            load = self._load(hits[address], [s for s in self.strata if s.address == address])
            yield NodeLoad(address=address, slots=slots.get(address, 0), **load)

    def _hot_slots(self, owners: Sequence[str]) -> Iterator[SlotLoad]:
        """The slots that surely have twice their share of keys. Others would lead by luck alone."""
        if not owners:
            return
        even_share = sum(hit.stratum.weight for hit in self.hits) / SLOT_COUNT
        for slot, hits in _grouped(self.hits, lambda hit: key_slot(hit.key)).items():
            if len(hits) < _LEAST_HITS_IN_A_SLOT:
                continue
            load = self._load(hits, {hit.stratum for hit in hits})
            if load["keys"] - load["margins"].keys > 2 * even_share:
                ((tag, count),) = collections.Counter(hash_tag(h.key) for h in hits).most_common(1)
                tag = tag if count * 2 > len(hits) else None
                yield SlotLoad(slot=slot, node=owners[slot], tag=tag, **load)

    def _load(
        self, hits: Sequence[Hit], strata: Collection[Stratum], *, with_ttls: bool = False
    ) -> dict[str, Any]:
        """The fields of a row, `margins` among them, whose keys can lie in these strata."""
        figures = dict(zip(("keys", "bytes"), self._scaled(hits, strata), strict=True))
        if with_ttls and self.seen.without_ttl is None:
            figures |= {"without_ttl": _UNKNOWN, "without_ttl_bytes": _UNKNOWN}
        elif with_ttls:
            lasting = self._scaled([hit for hit in hits if hit.ttl_ms == -1], strata)
            figures["without_ttl"], figures["without_ttl_bytes"] = lasting
        margins: dict[str, Any] = {name: margin for name, (_, margin) in figures.items()}
        return {name: value for name, (value, _) in figures.items()} | {
            "margins": Margins(**margins)
        }

    def _scaled(
        self, hits: Sequence[Hit], strata: Collection[Stratum]
    ) -> tuple[Scaled | tuple[None, None], Scaled | tuple[None, None]]:
        keys = scaled_keys((hit.stratum for hit in hits), strata)
        if self.seen.bytes is None:
            return keys, _UNKNOWN
        return keys, scaled_bytes(((hit.stratum, hit.size or 0) for hit in hits), strata)


def _is_named(family: Family, hits: list[Hit]) -> bool:
    is_exact = all(hit.stratum.is_whole for hit in hits)
    has_wildcard = "*" in family.pattern.replace("\\\\", "").replace("\\*", "")
    return has_wildcard or is_exact or (bool(family.pattern) and len({h.key for h in hits}) > 1)


def _weight(row: Family | SlotLoad) -> int:
    return row.keys if row.bytes is None else row.bytes


def _grouped(hits: Iterable[Hit], label: Callable[[Hit], K]) -> dict[K, list[Hit]]:
    groups = collections.defaultdict[K, list[Hit]](list)
    for hit in hits:
        groups[label(hit)].append(hit)
    return groups
