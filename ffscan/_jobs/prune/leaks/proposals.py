"""From families and their templates to rules, each of which takes just the indexes that it fits."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from ffscan._jobs.prune.leaks import evidence
from ffscan._jobs.prune.leaks.result import Leak
from ffscan._jobs.prune.leaks.sampling import SampledFamily, SampledIndex
from ffscan._jobs.prune.leaks.templates import WHOLE_KEY, Template
from ffscan._jobs.stats.families.globs import as_exclude
from ffscan.state._patterns import escape, matcher

_DEAD_SHARE = 0.25
_FEWEST_DEAD = 20
"""Expiry leaves fewer dead members than these two in a healthy index."""
_MANY_DEAD = 1000
"""A family with so many leaks even if its healthy neighbours outweigh it."""
_MOST_NAMED = 20
"""A command excludes at most so many indexes of a family by their names."""


@attrs.frozen
class Proposal:
    match: str
    exclude: tuple[str, ...]
    template: Template
    families: list[SampledFamily]

    @property
    def live(self) -> dict[bytes, int]:
        each_family = (each.ttls.get(self.template, {}) for each in self.families)
        return {member: ttl for ttls in each_family for member, ttl in ttls.items()}

    @property
    def belief(self) -> evidence.Belief:
        indexes = sum(each.indexes for each in self.families)
        return evidence.belief(self.match, indexes, self.template, self.live)

    def leak(self, db: int, *, has_sizes: bool) -> Leak | None:
        """None if the indexes are healthy."""
        live, is_spared = self.live, _fits(self.exclude)
        members = dead = size = spared = 0.0
        dead_example, has_bad_family = None, False
        for family in self.families:
            its_members = its_dead = 0.0
            for index in family.sample:
                if is_spared(index.key):
                    spared += index.stands_for
                    continue
                gone = [member for member in index.members if member not in live]
                share = len(gone) / max(1, len(index.members))
                its_members += index.stands_for * index.count
                its_dead += index.stands_for * index.count * share
                size += index.stands_for * index.size * share
                dead_example = gone[0] if gone else dead_example
            its_dead -= sum(weight for member, weight in family.witnesses.items() if member in live)
            has_bad_family |= its_dead >= max(_MANY_DEAD, _DEAD_SHARE * its_members)
            members += its_members
            dead += its_dead
        is_bad = has_bad_family or dead >= max(_FEWEST_DEAD, _DEAD_SHARE * members)
        if dead_example is None or not is_bad:
            return None
        return Leak(
            db=db,
            match=self.match,
            exclude=self.exclude,
            type=self.families[0].type,
            target=self.template.text,
            indexes=sum(each.indexes for each in self.families) - round(spared),
            members=round(members),
            dead=round(dead),
            bytes=round(size) if has_sizes else None,
            live_example=next(iter(live)),
            dead_example=dead_example,
        )


def propose(families: list[SampledFamily]) -> Iterator[Proposal]:
    """One proposal for each run of like-named families that share a template."""
    is_index = {index.key for family in families for index in family.sample}.__contains__
    _forget_back_references(families)
    owned = {
        template
        for family in families
        for template, live in family.ttls.items()
        if live and template.prefix[:-1] == _raw(family.pattern) and not template.suffix
    }
    groups = collections.defaultdict[tuple[Template, object], list[SampledFamily]](list)
    for family in families:
        template = evidence.best_template(family, owned, is_index)
        if not (template and template.can_be_typed):
            continue
        if not evidence.lists_something_else(family.pattern, template):
            groups[template, _kinship(family)].append(family)
    for (template, _), group in groups.items():
        if together := _proposal(group, template, families):
            yield together
        elif len(group) > 1:
            yield from filter(None, (_proposal([each], template, families) for each in group))


def _kinship(family: SampledFamily) -> object:
    """What families must share to go under one glob. `zc:ids` stays apart from `zc:ti:*`."""
    parts = _parts(family.pattern)
    return family.type, family.scope, parts[0], min(3, len(parts))


def _forget_back_references(families: list[SampledFamily]) -> None:
    """A set that lists the indexes in which an id stands is no sign that the id is alive."""
    patterns = [each.pattern for each in families]
    fits_a_family = _fits(patterns)
    lists_indexes = _fits(
        each.pattern
        for each in families
        if "*" in each.pattern and evidence.mostly(fits_a_family, each.ttls.get(WHOLE_KEY, ()))
    )
    for family in families:
        family.ttls = {
            template: live
            for template, live in family.ttls.items()
            if not (template.suffix and evidence.mostly(lists_indexes, map(template.key, live)))
        }


def _proposal(
    group: list[SampledFamily], template: Template, families: list[SampledFamily]
) -> Proposal | None:
    """None if no glob and excludes can be shown to take these indexes and no others."""
    match, scope = _covering([each.pattern for each in group]), group[0].scope
    if not _fits([scope])(_raw(match)):
        match = scope
    is_taken = _fits([match])
    live = Proposal(match, (), template, group).live
    ours = [index for each in group for index in each.sample]
    proven = [index for index in ours if not live.keys().isdisjoint(index.members)]
    looks = {evidence.look_of(m) for m in itertools.chain(live, *(i.members for i in proven))}

    def is_foreign(index: SampledIndex) -> bool:
        """Whether its members look unlike those that resolve, or were too long to be read."""
        if not index.members:
            return index.count > 0
        return looks.isdisjoint(map(evidence.look_of, index.members))

    def takes_ours(glob: str) -> bool:
        return any(map(_fits([glob]), (index.key for index in ours)))

    parents = {tuple(_parts(each.pattern)[:-1]) for each in group}
    included, exclude = list(group), set[str]()
    for family in families:
        taken = [index for index in family.sample if is_taken(index.key)]
        if family.type != group[0].type or not taken:
            continue
        is_sibling = tuple(_parts(family.pattern)[:-1]) in parents and taken == family.sample
        if family in group:
            strangers = list(filter(is_foreign, taken))
        elif is_sibling and not any(family.ttls.values()) and not any(map(is_foreign, taken)):
            included.append(family)  # Such as a tag whose members have all died.
            continue
        elif not takes_ours(family.pattern):
            exclude.add(as_exclude(family.pattern))
            continue
        else:
            strangers = taken
        if strangers and (len(family.sample) < family.indexes or len(strangers) > _MOST_NAMED):
            return None
        exclude.update(as_exclude(_name_as_glob(index.key)) for index in strangers)
    kept = [index.key for each in included for index in each.sample]
    exclude.update(
        glob for each in group for glob in each.exclude if not any(map(_fits([glob]), kept))
    )
    return Proposal(match, tuple(sorted(exclude)), template, included)


def _covering(patterns: list[str]) -> str:
    """One glob for them all, which keeps the parts with which they all begin and end."""
    if len(patterns) == 1:
        return patterns[0]
    split = list(map(_parts, patterns))
    fewest = min(map(len, split))
    head = _shared_start(split)[: fewest - 1]
    rests = [each[len(head) + 1 :][::-1] for each in split]
    tail = _shared_start(rests)[::-1]
    separator = head[0][-1] if head else ""
    middle = "*" + separator if tail else "*"
    if len(head) == 1 and not tail and fewest > 2:
        middle = f"*{separator}*"  # A bare `people:*` would take the keys' own family too.
    elif label := re.match(r"\?\w+\?", "".join(_shared_start([each[len(head)] for each in split]))):
        middle = label[0] + middle  # A word between control characters, as in `shop:?tags?*`.
    return "".join([*head, middle, *tail])


def _shared_start(lists: Iterable[Sequence[str]]) -> list[str]:
    alike = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*lists, strict=False))
    return [parts[0] for parts in alike]


def _parts(pattern: str) -> list[str]:
    """The pattern, cut after each separator."""
    separator = next((each for each in ":/|._-" if each in pattern), ":")
    return re.split(f"(?<={re.escape(separator)})", pattern)


def _name_as_glob(key: bytes) -> str:
    return escape(key).replace(b"\0", b"?").decode(errors="surrogateescape")


def _raw(glob: str) -> bytes:
    return glob.encode(errors="surrogateescape")


def _fits(globs: Iterable[str]) -> Callable[[bytes], object]:
    raw = tuple(map(_raw, globs))
    return matcher(raw) if raw else lambda _key: False
