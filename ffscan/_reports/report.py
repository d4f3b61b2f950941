"""All that `ffscan stats` has to say, and the sentences that its formats share."""

import collections
import functools
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

import attrs

from ffscan._jobs.stats.policy import Verdict
from ffscan._jobs.stats.result import BigKey, Expiry, Family, KeyStats, Margins
from ffscan._reports import figures
from ffscan._reports.baseline import Purview
from ffscan._reports.figures import Subtotal, percent
from ffscan._reports.growth import Change, Growth
from ffscan._text import plural, printable
from ffscan._units import format_duration, format_size

_MUCH_IN_SETS = 100_000
_HORIZONS = {60: "a minute", 3600: "an hour", 86_400: "a day", 604_800: "a week"}


@attrs.frozen(kw_only=True)
class StatsReport:
    whole: KeyStats
    """The figures, with every family listed."""
    top: int
    purview: Purview = attrs.field(factory=Purview)
    growth: Growth | None = None
    verdict: Verdict | None = None

    @functools.cached_property
    def stats(self) -> KeyStats:
        """The figures, with their lists cut to `top`."""
        return shortened(self.whole, self.top)

    @property
    def has_many_dbs(self) -> bool:
        changes = self.growth.changes if self.growth else ()
        return len({*(f.db for f in self.whole.families), *(c.db for c in changes)}) > 1

    def changes(self) -> tuple[list[Change], int]:
        """The changes to list, and how many are left out.

        They are the `top` that grew most, and as many of the new, the gone and the shrunken.
        """
        changes = self.growth.changes if self.growth else ()
        lists = (
            [each for each in changes if each.growth > 0 or (each.keys_change and not each.growth)],
            [each for each in changes if each.trend == "new"],
            [each for each in reversed(changes) if each.trend == "gone"],
            [each for each in reversed(changes) if each.growth < 0],
        )
        chosen = {each for some in lists for each in some[: self.top]}
        return [each for each in changes if each in chosen], len(set().union(*lists) - chosen)


def shortened(stats: KeyStats, top: int) -> KeyStats:
    rest = stats.families[top:]
    parts = [*rest, *([stats.others] if stats.others else [])]
    return attrs.evolve(
        stats,
        families=stats.families[:top],
        other_families=stats.other_families + len(rest),
        others=_as_one(parts) if parts else None,
        biggest=stats.biggest[:top],
        slots=stats.slots[:top],
    )


def _as_one(families: Sequence[Family]) -> Family:
    def total(name: str) -> int | None:
        figures = [getattr(each, name) for each in families]
        return None if None in figures else sum(figures)

    types = collections.Counter[str]()
    for each in families:
        types.update(each.types)
    dbs = {each.db for each in families}
    return Family(
        pattern="*",
        db=dbs.pop() if len(dbs) == 1 else None,
        keys=sum(each.keys for each in families),
        bytes=total("bytes"),
        without_ttl=total("without_ttl"),
        without_ttl_bytes=total("without_ttl_bytes"),
        types=dict(types.most_common()),
        margins=_joint([each.margins for each in families if each.margins]),
    )


def _joint(margins: Sequence[Margins]) -> Margins | None:
    """The margins of a sum. Errors partly cancel, so it is their squares that add up."""

    def joint(parts: Iterable[int | None]) -> int:
        return math.ceil(math.hypot(*filter(None, parts)))

    if not margins:
        return None
    return Margins(
        keys=joint(each.keys for each in margins),
        bytes=joint(each.bytes for each in margins) or None,
        without_ttl=joint(each.without_ttl for each in margins) or None,
        without_ttl_bytes=joint(each.without_ttl_bytes for each in margins) or None,
        types={
            name: joint(each.types.get(name) for each in margins)
            for name in sorted({name for each in margins for name in each.types})
        },
    )


def flags(family: Family) -> str:
    """What selects just this family's keys in its database, quoted for a shell."""
    words = ["--match", family.pattern]
    for each in family.exclude:
        words += "--exclude", each
    return shlex.join(map(printable, words))


def leak_hint(stats: KeyStats) -> str:
    """A pointer to `prune` if sets and sorted sets take much of the memory, or else ""."""
    in_families = sum(
        (each.bytes or 0) * (each.types.get("set", 0) + each.types.get("zset", 0)) // each.keys
        for each in stats.families
        if each.keys
    )
    in_big_keys = sum(each.bytes for each in stats.biggest if each.type in ("set", "zset"))
    size = max(in_families, in_big_keys)
    if not stats.bytes or size < max(_MUCH_IN_SETS, stats.bytes / 4):
        return ""
    return (
        f"Sets and sorted sets take about {percent(size, stats.bytes)} of the keys' memory. "
        "`ffscan prune URL` looks for members whose keys are gone, and writes nothing."
    )


def memory(stats: KeyStats) -> str:
    """What the servers say of their memory, or "" if they do not."""
    if stats.used_memory is None:
        return ""
    line = f"Memory: {format_size(stats.used_memory)} used"
    if stats.maxmemory:
        share = percent(stats.used_memory, stats.maxmemory)
        line += f" of maxmemory {format_size(stats.maxmemory)} ({share})"
    elif stats.maxmemory == 0:
        line += ", no maxmemory"
    if stats.maxmemory_policy:
        line += f", policy {printable(stats.maxmemory_policy)}"
    return line + "."


def unexplained(stats: KeyStats) -> str:
    if stats.unexplained_bytes is None or not stats.used_memory:
        return ""
    size = max(0, stats.unexplained_bytes)
    if stats.margins:
        return (
            f"The sample does not explain ~{format_size(size)} "
            f"±{format_size(stats.margins.bytes or 0)} of it, "
            "such as buffers, the server's own tables and huge keys that it missed."
        )
    return (
        f"The keys do not explain {format_size(size)} of it ({percent(size, stats.used_memory)}), "
        "such as buffers and the server's own tables."
    )


def headline(stats: KeyStats) -> str:
    line = f"{figures.keys(stats)} keys" if stats.sample else plural(stats.keys, "key")
    if stats.bytes is not None:
        line += f", {figures.size(stats)}"
    line += f" on {plural(len(stats.nodes), 'node')}."
    if stats.keys and stats.without_ttl is not None:
        line += f" Without a TTL: {figures.lasting_share(stats)} of the keys"
        if stats.bytes and stats.without_ttl_bytes is not None:
            line += f", {figures.lasting_bytes_share(stats)} of the bytes"
        line += "."
    return line


def whereabouts(stats: KeyStats) -> str:
    """Which databases were read, and what else went on there."""
    first, *rest = str(stats.surroundings).split("; ")
    if len(stats.dbs) > 1:
        first = f"these are databases {', '.join(map(str, stats.dbs))}"
    return "; ".join([first, *rest])


def selected(purview: Purview) -> str:
    """A sentence that names the selection, or "" if it takes every key."""
    parts = [f"match {each}" for each in purview.match]
    parts += [f"exclude {each}" for each in purview.exclude]
    parts += [
        name if value is True else f"{name} {value}" for name, value in purview.conditions.items()
    ]
    return printable(f"Selection: {', '.join(parts)}.") if parts else ""


def caveats(stats: KeyStats) -> Iterator[str]:
    """Each reason why the figures are not the whole truth."""
    if sample := stats.sample:
        drawn = f"{plural(sample.drawn, 'key')} drawn at random"
        if sample.selected < sample.drawn:
            drawn += f", of which {sample.selected:,} were there and selected"
        yield (
            f"These are estimates (~) from {drawn}. Each margin (±) holds in at least "
            f"{sample.confidence:.0%} of samples. But a sample can miss a single huge key, "
            f"or any kind of key of which there are fewer than {sample.unseen_keys:,}, "
            "and no margin covers their bytes."
        )
    if stats.is_partial and not stats.missing_slots:
        yield "These figures are partial."
    elif stats.is_partial:
        yield (
            f"These figures are partial: about {min(stats.progress, 0.99):.0%} was scanned, "
            f"with {plural(stats.missing_slots, 'slot')} unfinished."
        )
    for db, why in stats.unread_dbs.items():
        yield f"Database {db} was not read: {printable(why)}"
    yield from stats.unvouched
    yield from (f"These figures assume that {each}." for each in stats.assumed)
    if stats.overcount_keys:
        amount = plural(stats.overcount_keys, "key")
        if stats.overcount_bytes is not None:
            amount += f" and {format_size(stats.overcount_bytes)}"
        yield (
            "A failover, a restart or a moving slot can make keys count twice: "
            f"the totals may be over by up to {amount}."
        )
    if stats.estimated_keys:
        yield (
            f"Sizes include an estimate (~) for {plural(stats.estimated_keys, 'key')} "
            "too big to measure without holding up the server."
        )
    for column, why in stats.unavailable.items():
        yield f"Left out: {column}, because {printable(why)}"


def banner(stats: KeyStats) -> str:
    """What must be read before any figure, or ""."""
    words = ["PARTIAL"] * stats.is_partial + ["ESTIMATE"] * bool(stats.sample)
    return f"{' '.join(words)}: " if words else ""


def biggest_title(stats: KeyStats) -> str:
    return "Biggest keys in the sample" if stats.sample else "Biggest keys"


def no_change(growth: Growth) -> str:
    beyond = " beyond the noise" if any(each.margins for each in growth.changes) else ""
    return f"No family that could be compared has changed{beyond}."


def judgement(report: StatsReport) -> str:
    """The policy's verdict in a sentence, or "" without a policy."""
    verdict = report.verdict
    if verdict is None:
        return ""
    if verdict.passed:
        return f"Policy: passed by {'all' if report.purview == Purview() else 'the selected'} keys."
    reasons = [plural(len(verdict.violations), "violation")] if verdict.violations else []
    return f"Policy: NOT PASSED: {'; '.join([*reasons, *verdict.unchecked])}."


def expiry_rows(stats: KeyStats) -> Iterator[tuple[str, Expiry | Subtotal]]:
    """The name and the figures of each group of expiry times that has keys."""
    for each in stats.expiries:
        if each.keys and each.within is None:
            yield "later", each
        elif each.keys and each.within:
            yield f"within {_HORIZONS.get(int(each.within), '30 days')}", each
    if stats.without_ttl:
        yield "never", figures.lasting(stats)


def change_cells(change: Change) -> tuple[str, str, str]:
    """The change in keys, that in bytes, and a remark."""
    keys = "" if not change.keys_change else f"{change.keys_change:+,}"
    size, remark = "", str(change.trend) if change.trend in ("new", "gone") else ""
    if change.bytes_change is not None:
        size = ("-" if change.bytes_change < 0 else "+") + format_size(abs(change.bytes_change))
    elif change.least_bytes_change:
        size, remark = f"+{format_size(change.least_bytes_change)}", "or more"
    if change.margins:
        keys = keys and figures.estimate(keys, change.keys_change or 0, change.margins.keys)
        size = size and figures.estimate(size, change.bytes_change or 0, change.margins.bytes)
    if change.trend == "renamed":
        remark = f"was {some_of(change.earlier_patterns)}"
    return keys, size, remark


def moment(taken_at: str) -> str:
    """A report's time, to the minute."""
    return re.sub(r"T(\d\d:\d\d):\d\d\+00:00$", r" \1 UTC", taken_at) or "the earlier report"


def some_of(patterns: Sequence[str]) -> str:
    named = " and ".join(printable(each) or '""' for each in patterns[:2])
    return named + (f" and {len(patterns) - 2:,} more" if len(patterns) > 2 else "")


def size_of(key: BigKey) -> str:
    return ("~" if key.is_estimate else "") + format_size(key.bytes)


def ttl_of(key: BigKey, stats: KeyStats) -> str:
    """In the largest whole unit."""
    if key.ttl is None:
        return "" if "ttl" in stats.unavailable else "none"
    unit = next((each for each in (86_400, 3600, 60) if key.ttl >= each), 1)
    return format_duration(round(key.ttl / unit) * unit)
