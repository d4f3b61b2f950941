"""A prune's counts, and the state that is safe to save while its work lags behind the walk."""

import collections
from collections.abc import Iterable

import attrs

from ffscan.state import ScanState, SlotSet, key_slot, seemed_gone


@attrs.define
class Ledger:
    """The walk's batches are numbered, and each piece of work belongs to one of them."""

    _settled: ScanState
    """The walk's state after the latest batch that is done with, like all before it."""
    removed: int = 0
    put_back: int = 0
    examined: int = 0
    spent: int = 0
    limit_reached: bool = False
    batch: int = 0
    """The number of the batch that is being read."""
    _open: collections.Counter[int] = attrs.field(factory=collections.Counter)
    _ends: collections.deque[tuple[int, ScanState]] = attrs.field(factory=collections.deque)
    _gone: SlotSet = attrs.field(factory=SlotSet)
    _gaps: SlotSet = attrs.field(factory=SlotSet)

    def begin_work(self, batch: int) -> None:
        self._open[batch] += 1

    def end_work(self, batch: int) -> None:
        self._open[batch] -= 1
        if not self._open[batch]:
            del self._open[batch]
            self._advance()

    def end_batch(self, state: ScanState) -> None:
        """All of the batch's work has begun, and the walk now stands at `state`."""
        if self._ends and self.batch not in self._open:
            self._ends.pop()  # Both would be reached at the same moment.
        self._ends.append((self.batch, state))
        self.batch += 1
        self._advance()

    def note_gone(self, index: bytes) -> None:
        """The states that are still to be reached are older than this news."""
        self._gone |= SlotSet.of([key_slot(index)])

    def leave_gaps(self, keys: Iterable[bytes]) -> None:
        """A resume comes back to the slots of these keys."""
        self._gaps |= SlotSet.of(map(key_slot, keys))

    @property
    def state(self) -> ScanState:
        state = self._settled
        if self._gone and not state.finished:
            state = seemed_gone(state, self._gone)
        if gaps := self._gaps & state.scope:
            state = state.without(gaps)
            state = attrs.evolve(state, slots=state.slots.skip(gaps))
        return state

    def _advance(self) -> None:
        earliest = min(self._open, default=self.batch)
        while self._ends and self._ends[0][0] < earliest:
            _, self._settled = self._ends.popleft()
