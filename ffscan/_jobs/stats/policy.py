"""Checking every key against declared families, a batch at a time and with no I/O."""

import collections
from collections.abc import Iterator, Mapping

import attrs

from ffscan._jobs.stats.families import Families
from ffscan._jobs.stats.result import KeyStats
from ffscan._keyspace.facts import Facts
from ffscan._text import plural
from ffscan._units import format_duration, format_size
from ffscan.state._patterns import sorter

_EXAMPLES = 3


@attrs.frozen(kw_only=True)
class Declared:
    """One family of a policy. Its keys must expire, unless it is `durable`."""

    match: str
    durable: bool = False
    max_ttl: float | None = None
    max_keys: int | None = None
    max_bytes: int | None = None
    max_key_bytes: int | None = None


Policy = tuple[Declared, ...]
"""A key belongs to the first of these families that matches it, whatever its database."""


@attrs.frozen(kw_only=True)
class Violation:
    pattern: str
    """The declared family or, for keys that belong to none, the family that they form."""
    rule: str
    """`no_ttl`, `undeclared`, or the name of the limit that is broken."""
    keys: int
    """How many keys break the rule. For a limit on the whole family, how many it has."""
    detail: str
    examples: tuple[bytes, ...]


@attrs.frozen(kw_only=True)
class Verdict:
    violations: tuple[Violation, ...]
    unchecked: tuple[str, ...]
    """Each reason why there may be more violations than these."""

    @property
    def passed(self) -> bool:
        return not self.violations and not self.unchecked


@attrs.define
class _Examples:
    """How many keys there are of some kind, and the first few."""

    count: int = 0
    examples: list[bytes] = attrs.field(factory=list)

    def add(self, keys: list[bytes], places: list[int]) -> None:
        self.count += len(places)
        self.examples += [keys[i] for i in places[: _EXAMPLES - len(self.examples)]]


@attrs.define
class Usage:
    """What the keys of one declared family add up to."""

    family: Declared
    size: int = 0
    keys: _Examples = attrs.field(factory=_Examples)
    lasting: _Examples = attrs.field(factory=_Examples)
    too_long: _Examples = attrs.field(factory=_Examples)
    too_big: _Examples = attrs.field(factory=_Examples)

    def add(self, facts: Facts, places: list[int]) -> None:
        """Count the keys that are at these places of a batch."""
        keys, ttls, sizes, family = facts.keys, facts.ttls_ms, facts.sizes, self.family
        self.keys.add(keys, places)
        if ttls:
            self.lasting.add(keys, [i for i in places if ttls[i] < 0])
            if family.max_ttl is not None:
                longest = family.max_ttl * 1000
                self.too_long.add(keys, [i for i in places if ttls[i] > longest])
        if sizes:
            self.size += sum([sizes[i] for i in places])
            if (largest := family.max_key_bytes) is not None:
                self.too_big.add(keys, [i for i in places if sizes[i] > largest])

    @property
    def breaches(self) -> int:
        """One for each key and rule that it breaks, and one for each total that is too high."""
        totals = "max_keys", "max_bytes"
        return sum(1 if each.rule in totals else each.keys for each in self.violations())

    def violations(self) -> Iterator[Violation]:
        family = self.family

        def broken(rule: str, sample: _Examples, words: str) -> Violation:
            return Violation(
                pattern=family.match,
                rule=rule,
                keys=sample.count,
                detail=f"{plural(sample.count, 'key')} {words}",
                examples=tuple(sample.examples),
            )

        if self.lasting.count and not family.durable:
            yield broken("no_ttl", self.lasting, "without a TTL")
        if self.too_long.count and family.max_ttl is not None:
            limit = format_duration(family.max_ttl)
            yield broken("max_ttl", self.too_long, f"with a TTL of over {limit}")
        if self.too_big.count and family.max_key_bytes is not None:
            limit = format_size(family.max_key_bytes)
            yield broken("max_key_bytes", self.too_big, f"larger than {limit}")
        if family.max_keys is not None and self.keys.count > family.max_keys:
            yield broken("max_keys", self.keys, f"where the limit is {family.max_keys:,}")
        if family.max_bytes is not None and self.size > family.max_bytes:
            size, limit = format_size(self.size), format_size(family.max_bytes)
            yield broken("max_bytes", self.keys, f"of {size} in all, where the limit is {limit}")


class Inspection:
    """One check of a policy. Give it every batch of a census."""

    def __init__(self, policy: Policy) -> None:
        self.usages = [Usage(each) for each in policy]
        self.undeclared = Usage(Declared(match="*", durable=True))
        self._sort = sorter(each.match.encode() for each in policy)
        self._strangers = Families()

    def add(self, facts: Facts) -> None:
        numbers = list(self._sort(facts.keys))
        groups = collections.defaultdict[int, list[int]](list)
        for place, number in enumerate(numbers):
            groups[number].append(place)
        for number, places in groups.items():
            if number <= len(self.usages):
                self.usages[number - 1].add(facts, places)
            else:
                self.undeclared.add(facts, places)
                self._strangers.add(facts.only(map(number.__eq__, numbers)))

    def verdict(self, stats: KeyStats) -> Verdict:
        """`stats` is the result of the census, which says how much of the truth was seen."""
        violations = [each for usage in self.usages for each in usage.violations()]
        violations += [
            Violation(
                pattern=row.pattern,
                rule="undeclared",
                keys=row.totals.keys,
                detail=f"{plural(row.totals.keys, 'key')} of no declared family",
                examples=tuple(row.totals.examples[:_EXAMPLES]),
            )
            for row in self._strangers.rows()
        ]
        unchecked = [] if stats.complete else ["the scan is partial"]
        unchecked += self._unreadable(stats.unavailable)
        return Verdict(violations=tuple(violations), unchecked=tuple(unchecked))

    def _unreadable(self, unavailable: Mapping[str, str]) -> Iterator[str]:
        families = [each.family for each in self.usages]
        if "ttl" in unavailable and not all(each.durable for each in families):
            yield "the server does not tell TTLs"
        if "bytes" in unavailable and any(
            each.max_bytes is not None or each.max_key_bytes is not None for each in families
        ):
            yield "the server does not tell sizes"
