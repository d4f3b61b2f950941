"""A sweep's position and its memory of stuck entries, as a value. No I/O and no clock.

A sweep walks one source from its lowest entry up to the time at which it began. Its position is
the last entry that it dealt with, so an entry that has to stay holds up none of those after it.
When a later deadline falls due in the same cycle, the sweep is extended from where it ended. So it
meets each entry once a cycle, however often it wakes.
"""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from ffscan._errors import AccessError, NodeError, describe
from ffscan._runner.results import Stuck

FAILURES_BEFORE_REST = 3
REST_CYCLES = 10
SHORTEST_SLEEP = 0.002
"""Deadlines that are fewer seconds apart than this may share a visit."""
MAX_TRACKED = 10_000
"""Stuck items that a partition remembers. Any more are counted, and tried every cycle."""


class Entry(NamedTuple):
    """One deadline. Entries sort as a sorted set does: by score, and then by member."""

    score: float
    member: bytes


class EntryStatus(enum.Enum):
    """Where an entry stands once an action has had it. All but `DONE` leave it in its source."""

    DONE = enum.auto()
    """It is no longer due."""
    FOREIGN = enum.auto()
    """It is someone else's, so it is no part of the backlog."""
    WAITING = enum.auto()
    """It waits through no fault of its own: for a lock, say, or because of trouble with a node."""
    PLANNED = enum.auto()
    """It waits because this is a dry run, and is listed in the report's `planned`."""
    EARLY = enum.auto()
    """It is filed as due but is not. It is stuck, but never rests, which could make it late."""
    FAILED = enum.auto()
    """It is stuck. After three failures in a row it rests for ten cycles."""
    RESTING = enum.auto()
    """It was not tried, because it rests. Only the loop gives this status."""


@attrs.frozen
class EntryResult:
    """What became of one entry."""

    outcome: str
    """The name under which it is counted. If that is empty, it is not counted."""
    status: EntryStatus = EntryStatus.DONE
    detail: str = ""
    """Why it is stuck, or what a dry run would do."""
    fault: Exception | None = None
    """Trouble with a node. It fails the visit, though other entries may still get their turn."""
    note: str = ""
    """What a dry run says beside the action."""

    @classmethod
    def planned(cls, action: str, note: str = "") -> "EntryResult":
        """The result in a dry run, for an entry that a real run would take `action` on."""
        return cls("planned", EntryStatus.PLANNED, action, note=note)

    @classmethod
    def from_error(cls, error: Exception) -> "EntryResult":
        """The result for an error. A `NodeError` is never held against the entry."""
        if isinstance(error, NodeError):
            return cls("", EntryStatus.WAITING, fault=error)
        return cls("error", EntryStatus.FAILED, describe(error))


RESTING = EntryResult("resting", EntryStatus.RESTING)
GONE = EntryResult("gone")
"""Someone else dealt with the entry, or moved its deadline."""


class Due(NamedTuple):
    """The next entries that a sweep has to deal with."""

    entries: Sequence[Entry]
    """In order. There must be at least one, unless `last` is true."""
    now_ms: int
    """The time by the clock of the server that holds the source."""
    last: bool
    """Whether nothing more is due after these."""
    rank: int = 0
    """How many entries lie before these, for a source that is read by rank."""
    total: int = 0
    """How many are due from here on, these included."""
    mixed: bool = False
    """Whether `total` may include entries that will turn out to be `FOREIGN`."""
    node: str = ""
    """The address that served them."""
    next_due_ms: float | None = None
    """With `last`, the earliest deadline that is not due yet, if the source knows it.

    The loop then comes back at that time, and asks for what lies after `Sweep.after`.
    """


@attrs.frozen
class TrackedEntry:
    """What is remembered about a stuck entry from one sweep to the next."""

    stuck: Stuck
    score: float
    """A member that is filed again under another score starts afresh."""
    failures: int
    """In a row, since its last rest."""
    rests_until: int
    """The last cycle in which it is not tried."""
    seen_in: int
    """The number of the latest sweep that met it."""


@attrs.frozen(kw_only=True)
class Sweep:
    """How far one sweep has come. A source reads `cutoff_ms`, `after`, `rank` and `seen`."""

    cutoff_ms: int | None = None
    """What counts as due: the server's time when the sweep began. None between sweeps."""
    after: Entry | None = None
    """The last entry that it dealt with."""
    rank: int = 0
    """How many entries it believes to lie behind it in the source."""
    seen: int = 0
    """How many entries it has dealt with."""
    number: int = 0
    """Sweeps are numbered from 1."""
    cycle: int = 0
    """The cycle in which it began."""
    tracked: Mapping[bytes, TrackedEntry] = attrs.field(factory=dict)
    """The stuck entries by member, including those of the sweep before that lie ahead."""
    untracked: int = 0
    """How many more were stuck, when `tracked` was full."""
    waiting: int = 0
    """How many it left in place that are not stuck."""
    foreign: int = 0
    """How many it left to someone else."""
    oldest_left: float | None = None
    """The lowest score among the entries of ours that it left in place."""
    fault: Exception | None = None
    """The latest trouble with a node, which fails the visit when the sweep ends."""
    resume_at: tuple[Entry | None, int] | None = None
    """The `after` and `rank` at which it ended, if its source knew of a later deadline."""


def begin(previous: Sweep, cycle: int, now_ms: int) -> Sweep:
    """A sweep over what is due at `now_ms`. Only the stuck entries carry over."""
    return Sweep(
        tracked=previous.tracked, number=previous.number + 1, cycle=cycle, cutoff_ms=now_ms
    )


def is_resting(sweep: Sweep, entry: Entry, cycle: int) -> bool:
    """Whether `entry` has failed too often to be tried in this cycle."""
    known = sweep.tracked.get(entry.member)
    return known is not None and known.score == entry.score and cycle <= known.rests_until


def reopen(sweep: Sweep, cycle: int) -> Sweep | None:
    """An ended sweep, set to go on from where it ended. None if `cycle` needs a new one."""
    if sweep.resume_at is None or sweep.cycle != cycle:
        return None
    after, rank = sweep.resume_at
    return attrs.evolve(sweep, after=after, rank=rank, resume_at=None)


def sleep_before(next_due_ms: float, now_ms: float) -> float:
    """The seconds until a server's clock, which is read in whole milliseconds, shows it as due."""
    return max(SHORTEST_SLEEP, (math.ceil(next_due_ms) - now_ms) / 1000)


def advance(
    sweep: Sweep, due: Due, results: Sequence[EntryResult], cycle: int, partition: int
) -> Sweep:
    """The sweep after `due`, whose entries have one result each. Rests count from `cycle`."""
    statuses = [result.status for result in results]
    faults = [result.fault for result in results if result.fault]
    leaving = statuses.count(EntryStatus.DONE)
    further = attrs.evolve(
        _take_in(sweep, zip(due.entries, results, strict=True), cycle, partition),
        seen=sweep.seen + len(results),
        foreign=sweep.foreign + statuses.count(EntryStatus.FOREIGN),
        fault=faults[0] if faults else sweep.fault,
        after=due.entries[-1] if due.entries else sweep.after,
        rank=due.rank + len(results) - leaving,
    )
    return _finish(further, due) if due.last else further


def _take_in(
    sweep: Sweep, results: Iterable[tuple[Entry, EntryResult]], cycle: int, partition: int
) -> Sweep:
    """The sweep that remembers what became of these entries. Its position stays as it is."""
    tracked = dict(sweep.tracked)
    untracked = sweep.untracked
    waiting = sweep.waiting
    oldest_left = sweep.oldest_left
    for entry, result in results:
        known = tracked.pop(entry.member, None)
        if result.status in (EntryStatus.DONE, EntryStatus.FOREIGN):
            continue
        if oldest_left is None or entry.score < oldest_left:
            oldest_left = entry.score
        if result.status in (EntryStatus.FAILED, EntryStatus.EARLY):
            if len(tracked) >= MAX_TRACKED:
                untracked += 1
                continue
            failures = _failures_in_a_row(known, entry, result)
            must_rest = failures == FAILURES_BEFORE_REST
            tracked[entry.member] = TrackedEntry(
                Stuck(partition=partition, member=entry.member, error=result.detail),
                entry.score,
                failures=0 if must_rest else failures,
                rests_until=cycle + REST_CYCLES if must_rest else 0,
                seen_in=sweep.number,
            )
        elif known:
            tracked[entry.member] = attrs.evolve(known, seen_in=sweep.number)
        else:
            waiting += 1
    return attrs.evolve(
        sweep, tracked=tracked, untracked=untracked, waiting=waiting, oldest_left=oldest_left
    )


def _failures_in_a_row(known: TrackedEntry | None, entry: Entry, result: EntryResult) -> int:
    if result.status is not EntryStatus.FAILED:
        return 0
    if known is None or known.score != entry.score:
        return 1
    return known.failures + 1


def _finish(sweep: Sweep, due: Due) -> Sweep:
    """End a sweep. A stuck entry that it did not meet is gone, or no longer due."""
    met = {member: each for member, each in sweep.tracked.items() if each.seen_in == sweep.number}
    resume_at = None if due.next_due_ms is None else (sweep.after, sweep.rank)
    return attrs.evolve(sweep, tracked=met, cutoff_ms=None, after=None, rank=0, resume_at=resume_at)


def left_behind(sweep: Sweep) -> int:
    """How many entries of ours the sweep has met and left in place, stuck or waiting."""
    stuck = sum(each.seen_in == sweep.number for each in sweep.tracked.values())
    return stuck + sweep.untracked + sweep.waiting


def ours_among(sweep: Sweep, due: Due, count: int) -> int:
    """How many of `count` entries that lie ahead are ours, going by those that lie behind."""
    if not due.mixed:
        return count
    if not sweep.seen:
        return 0
    return count * (sweep.seen - sweep.foreign) // sweep.seen


def stops_at(fault: Exception, due: Due) -> bool:
    """Whether a fault would meet every entry of this source alike, so that going on is futile."""
    if isinstance(fault, AccessError):
        return False  # Other entries may need other keys or commands.
    if isinstance(fault, NodeError) and fault.node and due.node:
        return fault.node == due.node
    return True


def seek(rank: int, rows: Sequence[Entry], asked: int, after: Entry | None) -> int:
    """Where a page read by rank lies: 0 at the sweep's position, 1 beyond it, -1 short of it.

    Other processes add and remove entries, so ranks shift. A page has skipped nothing if it
    starts at the head of the set, or overlaps what was dealt with.
    """
    overlaps = after is not None and len(rows) > 0 and rows[0] <= after
    if rank > 0 and not overlaps:
        return 1
    if after is not None and len(rows) == asked and rows[-1] <= after:
        return -1
    return 0
