"""Comparing two reports, family by family.

A figure is given only where both reports saw all of a family's keys. Names follow the data, so
one report's `product:*` may be another's `product:v1:*` and `product:v2:*`. Such families are
compared as a group, and none of them is called new or gone.
"""

import bisect
import collections
import re
from collections.abc import Iterable, Iterator
from typing import Literal

import attrs

from ffscan._jobs.stats.result import Margins
from ffscan._reports.baseline import Baseline, FamilyTotal, Purview
from ffscan._reports.noise import sure_change
from ffscan._text import plural
from ffscan.state._patterns import matcher, matches

Trend = Literal["new", "gone", "kept", "renamed", "unknown"]


@attrs.frozen(kw_only=True)
class Change:
    """What became of a family, or of a group of them. None stands for what is not known."""

    db: int | None
    patterns: tuple[str, ...]
    earlier_patterns: tuple[str, ...]
    trend: Trend
    keys_change: int | None = None
    bytes_change: int | None = None
    least_bytes_change: int | None = None
    """The least that it has grown, if the earlier report may have left some of it unlisted."""
    margins: Margins | None = None
    """Those of the two changes, if a report is of a sample. A change that may be noise is None."""

    @property
    def growth(self) -> int:
        if self.bytes_change is not None:
            return self.bytes_change
        return self.least_bytes_change or self.keys_change or 0


@attrs.frozen(kw_only=True)
class Growth:
    since: str
    """When the earlier report was taken, if it says."""
    changes: tuple[Change, ...]
    """Greatest growth first."""
    notes: tuple[str, ...]
    """Each reason why some change is not known, or rests on an assumption."""


def compare(then: Baseline, now: Baseline) -> Growth:
    notes = []
    is_older = then.purview is None
    if is_older:
        db = _likeliest_db(then, now)
        families = tuple(attrs.evolve(each, db=db) for each in then.families)
        then = attrs.evolve(then, families=families, dbs=frozenset({db}), purview=Purview())
        notes.append(
            "The earlier report does not say which keys it counted, "
            f"so it is taken to be of all keys in database {db}."
        )
    is_sampled = bool(then.blind_spot or now.blind_spot)
    changes = [
        _change(db, old, new, then, now)
        for db in dict.fromkeys(each.db for each in (*now.families, *then.families))
        for old, new in _groups(_in(db, then), _in(db, now), is_older, is_sampled)
    ]
    changes.sort(key=lambda each: (-each.growth, -(each.keys_change or 0)))
    return Growth(since=then.taken_at, changes=tuple(changes), notes=(*notes, *_notes(then, now)))


def _notes(then: Baseline, now: Baseline) -> Iterator[str]:
    for name, one, other in ("The earlier report", then, now), ("This report", now, then):
        if not one.complete:
            yield f"{name} is partial, so no change is known."
        if one.blind_spot:
            yield f"{name} is of a sample, so a change that may be noise is left out."
        elif one.unlisted:
            yield f"{name} leaves {plural(one.unlisted.keys, 'key')} of small families unlisted."
        if unread := sorted({str(each.db) for each in other.families if not one.knows(each.db)}):
            yield f"{name} is not of database {', '.join(unread)}, so no change there is known."
    if then.purview != now.purview:
        yield "The reports select different keys, so only families that both take are compared."


def _in(db: int | None, report: Baseline) -> dict[str, FamilyTotal]:
    return {each.pattern: each for each in report.families if each.db == db}


def _likeliest_db(then: Baseline, now: Baseline) -> int:
    """The database that has the most of an older report's families, or else the first."""
    patterns = {each.pattern for each in then.families}
    shared = collections.Counter(each.db for each in now.families if each.pattern in patterns)
    return max(sorted(now.dbs), key=shared.__getitem__) if shared else 0


def _groups(
    old: dict[str, FamilyTotal], new: dict[str, FamilyTotal], is_older: bool, is_sampled: bool
) -> Iterable[tuple[list[FamilyTotal], list[FamilyTotal]]]:
    """The families of both reports, in the smallest groups that hold the same kinds of keys."""
    leaders = {pattern: pattern for pattern in (*new, *old)}

    def leader(pattern: str) -> str:
        while leaders[pattern] != pattern:
            leaders[pattern] = leaders[leaders[pattern]]
            pattern = leaders[pattern]
        return pattern

    left, came, stayed = old.keys() - new.keys(), new.keys() - old.keys(), old.keys() & new.keys()
    vague = {each for each in left | came if not each.strip("*:")}
    pairs = [*_inclusions(left - vague, came), *_inclusions(came - vague, left)]
    if is_older:  # ffscan 0.2 took every digit for an id.
        blurred = collections.defaultdict(list)
        for pattern in came - vague:
            blurred[re.sub(r"[0-9*]+", "*", pattern)].append(pattern)
        pairs += [(one, each) for name, one in _inclusions(blurred, left) for each in blurred[name]]
    # A pattern that stayed, or one such as `*`, is no evidence by its name alone.
    for wide, narrow in _inclusions(stayed | vague, (left | came).difference(*pairs)):
        apart, together = (new, old) if narrow in new else (old, new)
        if wide in together and (
            is_sampled or _may_hold(together[wide], apart.get(wide), apart[narrow])
        ):
            pairs.append((wide, narrow))
    for one, other in pairs:
        leaders[leader(one)] = leader(other)
    groups = collections.defaultdict[str, tuple[list[FamilyTotal], list[FamilyTotal]]](
        lambda: ([], [])
    )
    for side, report in (1, new), (0, old):
        for pattern, total in report.items():
            groups[leader(pattern)][side].append(total)
    return groups.values()


def _may_hold(wide: FamilyTotal, without: FamilyTotal | None, narrow: FamilyTotal) -> bool:
    """Whether `wide` may have the keys that the other report parts into `without` and `narrow`.

    `feed:ann` can stand alone in one report and be in `feed:*` in the other. A family of another
    shape, such as `user:*:cart` beside `user:*`, is its own unless the counts say otherwise.
    """
    if not without or wide.pattern.count(":") == narrow.pattern.count(":"):
        return narrow.keys <= 10 * wide.keys
    return abs(wide.keys - without.keys - narrow.keys) < narrow.keys / 2


def _inclusions(wide: Iterable[str], narrow: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each pair of patterns in which the first matches the very text of the second."""
    texts = sorted(each.encode() for each in narrow)
    joined = b"\n".join(texts)
    for pattern in wide:
        start = _fixed_start(pattern).encode()
        first, last = bisect.bisect_left(texts, start), bisect.bisect(texts, start + b"\xff")
        # Where a pattern begins with a star, the text after that rules most names out.
        if first < last and (start or _fixed_start(pattern.lstrip("*")).encode() in joined):
            for text in filter(matcher((pattern.encode(),)), texts[first:last]):
                yield pattern, text.decode()


def _change(
    db: int | None, old: list[FamilyTotal], new: list[FamilyTotal], then: Baseline, now: Baseline
) -> Change:
    patterns, earlier = tuple(each.pattern for each in new), tuple(each.pattern for each in old)
    unknown = Change(db=db, patterns=patterns, earlier_patterns=earlier, trend="unknown")
    if not (then.complete and now.complete and then.knows(db) and now.knows(db)):
        return unknown
    if not all(_both_take(each, then, now) for each in (*patterns, *earlier)):
        return unknown
    if then.blind_spot or now.blind_spot:
        return _sampled_change(unknown, old, new, then, now)
    if now.unlisted and not _all_within(patterns, earlier):
        return unknown
    size, size_then = _bytes(new), _bytes(old)
    if then.unlisted and not _all_within(earlier, patterns):
        most = _bytes([*old, then.unlisted])
        if size is None or most is None or size <= most:
            return unknown
        return attrs.evolve(unknown, least_bytes_change=size - most)
    trend: Trend = "kept" if set(patterns) == set(earlier) else "renamed"
    return attrs.evolve(
        unknown,
        trend="new" if not old else "gone" if not new else trend,
        keys_change=sum(each.keys for each in new) - sum(each.keys for each in old),
        bytes_change=None if size is None or size_then is None else size - size_then,
    )


def _sampled_change(
    unknown: Change, old: list[FamilyTotal], new: list[FamilyTotal], then: Baseline, now: Baseline
) -> Change:
    """Only a full count can show that a family is not there."""
    patterns, earlier = unknown.patterns, unknown.earlier_patterns
    for report, own, other in (then, earlier, patterns), (now, patterns, earlier):
        if report.unlisted and not report.blind_spot and not _all_within(own, other):
            return unknown
    keys, size, margins = sure_change(old, new, then, now)
    trend: Trend = "unknown"
    if old and new:
        trend = "kept" if set(patterns) == set(earlier) else "renamed"
    elif keys and not (now if old else then).blind_spot:
        trend = "gone" if old else "new"
    return attrs.evolve(unknown, trend=trend, keys_change=keys, bytes_change=size, margins=margins)


def _all_within(wide: tuple[str, ...], narrow: tuple[str, ...]) -> bool:
    return wide == narrow or {each for _, each in _inclusions(wide, narrow)} == set(narrow)


def _bytes(totals: list[FamilyTotal]) -> int | None:
    sizes = [each.bytes for each in totals if each.bytes is not None]
    return sum(sizes) if len(sizes) == len(totals) else None


def _both_take(pattern: str, then: Baseline, now: Baseline) -> bool:
    """Whether the two selections take the same keys of a family."""
    one, other = then.purview or Purview(), now.purview or Purview()
    if one == other:
        return True
    if one.conditions != other.conditions:
        return False
    if any(_may_overlap(pattern, each) for each in set(one.exclude) ^ set(other.exclude)):
        return False
    return one.match == other.match or all(
        any(matches(each.encode(errors="replace"), pattern.encode()) for each in purview.match)
        for purview in (one, other)
        if purview.match
    )


def _may_overlap(pattern: str, other: str) -> bool:
    """False only if their fixed beginnings differ."""
    start, other_start = _fixed_start(pattern), _fixed_start(other)
    return start.startswith(other_start) or other_start.startswith(start)


def _fixed_start(pattern: str) -> str:
    return re.split(r"[*?\[\\]", pattern)[0]
