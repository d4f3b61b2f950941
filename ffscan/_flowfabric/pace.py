"""How a sweeper gives way to other processes that sweep the same partitions. Pure.

Sweepers share no state, so each learns of the others only by finding its work done. One that
loses a race holds back, which lets the winner keep winning. A lone sweeper seldom loses.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ffscan.deadlines import GONE, Entry, EntryResult, EntryStatus

MAX_WIDTH = 20
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.2


class Effort(NamedTuple):
    """How hard one process works on one node."""

    width: int = 2
    """How many batches may be under way. It starts low, since rivals may be at work already."""
    pause: float = 0.0
    """The most seconds that a batch waits, so that a rival can finish it first."""


def adjust(pace: Effort, results: Sequence[EntryResult]) -> Effort:
    """The pace after a batch with these results."""
    if any(result.fault for result in results):
        # A silent node is found out sooner when many batches wait for it at once.
        return pace._replace(width=MAX_WIDTH)
    if _is_lost(results):
        return Effort(1, min(max(pace.pause * 2, _SHORTEST_PAUSE), _LONGEST_PAUSE))
    pause = pace.pause / 2
    return Effort(min(pace.width + 1, MAX_WIDTH), pause if pause >= _SHORTEST_PAUSE else 0.0)


class Rivalry(NamedTuple):
    """Whether one process meets the coming deadlines of one node, or leaves them to a rival."""

    losses: int = 0
    """How many entries it has lost since it last won one."""
    latest: Entry | None = None
    """The latest entry that it has won or lost."""

    @property
    def stands_by(self) -> bool:
        """A single loss shows no rival, since a signal that comes at the deadline causes one."""
        return self.losses > 1


def contest(rivalry: Rivalry, entries: Sequence[Entry], results: Sequence[EntryResult]) -> Rivalry:
    """Where a process stands after a batch.

    It stands by if it has lost the two latest entries that it tried. So rivals soon drop out,
    but never all of them: one has won the latest entry of all.
    """
    for entry, result in zip(entries, results, strict=True):
        if result.status is EntryStatus.DONE and (rivalry.latest is None or entry > rivalry.latest):
            rivalry = Rivalry(rivalry.losses + 1 if result == GONE else 0, entry)
    return rivalry


def _is_lost(results: Sequence[EntryResult]) -> bool:
    """Whether others did most of the work. A few entries vanish anyway, when signals arrive."""
    done = [result for result in results if result.status is EntryStatus.DONE]
    return done.count(GONE) * 2 > len(done)
