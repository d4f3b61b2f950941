"""How a sweeper gives way to other processes that sweep the same partitions. Pure.

Sweepers share no state, so each learns of the others only by finding its work done. One that
loses a race holds back, which lets the winner keep winning. A lone sweeper loses none.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ffscan.deadlines import GONE, EntryResult, EntryStatus

MAX_WIDTH = 20
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.2


class Effort(NamedTuple):
    """How hard one process works on one node."""

    width: int = 2
    """How many batches may be under way. It starts low, since rivals may be at work already."""
    pause: float = 0.0
    """The most seconds that a batch waits, so that a rival can finish it first."""

    @property
    def stands_by(self) -> bool:
        """Whether it loses so steadily that it looks only at its ticks, and not at deadlines."""
        return self.pause == _LONGEST_PAUSE

    @property
    def is_unopposed(self) -> bool:
        """Whether it has lost no race for a good while."""
        return self.width == MAX_WIDTH


def adjust(pace: Effort, results: Sequence[EntryResult]) -> Effort:
    """The pace after a batch with these results."""
    if any(result.fault for result in results):
        # A silent node is found out sooner when many batches wait for it at once.
        return pace._replace(width=MAX_WIDTH)
    if _is_lost(results):
        return Effort(1, min(max(pace.pause * 2, _SHORTEST_PAUSE), _LONGEST_PAUSE))
    pause = pace.pause / 2
    return Effort(min(pace.width + 1, MAX_WIDTH), pause if pause >= _SHORTEST_PAUSE else 0.0)


def _is_lost(results: Sequence[EntryResult]) -> bool:
    """Whether others did most of the work. A few entries vanish anyway, when signals arrive."""
    done = [result for result in results if result.status is EntryStatus.DONE]
    return done.count(GONE) * 2 > len(done)
