"""A job's part of a state: what it must keep in order to know that its work has counted.

A job scans, and works on the keys of each page. It calls `take_up` before any of that, and `review`
when the scan has nothing left. It is finished once a review takes no credit back.
"""

import math

import attrs

from ffscan._errors import TokenError
from ffscan.state import _rule
from ffscan.state._model import ScanState, Work
from ffscan.state._resume import afresh, origin_of, reopen
from ffscan.state._slots import NO_SLOTS, SlotSet
from ffscan.state._topology import Topology


def take_up(state: ScanState, survey: Topology, *, writes: bool, listed: str = "") -> ScanState:
    """A new or saved state, ready for a job that begins after this survey.

    `listed` is a digest of the job's keys, if no scan finds them. Raises `TokenError` if the state
    belongs to another cluster, database or list.
    """
    _require_list(state, listed)
    state = reopen(state, survey)
    work = state.work
    if writes and not (work and work.writes):
        state, work = afresh(state), None  # Nothing shows that any earlier write has lasted.
    work = work or Work(since=_rule.standing(survey), writes=writes, listed=listed)
    state = review(attrs.evolve(state, work=work, origin=origin_of(survey)), survey)
    assert state.work
    # A job that only reads may go on from one that wrote. Its credit then stands for no writes.
    return attrs.evolve(state, work=attrs.evolve(state.work, writes=writes))


def placed(state: ScanState, saved: ScanState, survey: Topology, place: int) -> ScanState:
    """A state that was taken up from `saved`, with the checksum of the URL that the job now has.

    A standalone server has no name that outlasts a restart, so then its address has to do. Raises
    `TokenError` for a job that writes, unless it can be seen to have begun on this deployment.
    """
    assert state.work
    is_known = not saved.origin or saved.origin.ids & origin_of(survey).ids
    is_same_place = saved.work and saved.work.place == place
    writes = state.work.writes or (saved.work and saved.work.writes)
    if writes and not (is_known or is_same_place):
        raise TokenError(
            "the saved job was begun on another server or database, or cannot be shown to have "
            "been begun on this one; connect to where it came from, or start a new job"
        )
    return attrs.evolve(state, work=attrs.evolve(state.work, place=place))


def seemed_gone(state: ScanState, slots: SlotSet) -> ScanState:
    """This state, after the job has missed a key in each of these slots."""
    assert state.work
    return attrs.evolve(state, work=attrs.evolve(state.work, gone=state.work.gone | slots))


def review(state: ScanState, survey: Topology) -> ScanState:
    """Take credit back where the work may not have counted. Begin the survey after that work."""
    assert state.work
    work, now = state.work, _rule.standing(survey)
    undone = _rule.undone(work, now)
    state = state.without(_rule.unanswered(work, now) | undone)
    reviewed = attrs.evolve(
        work,
        since=now,
        gone=NO_SLOTS,
        roamed=_rule.roamed(work, now) - undone,
        has_same_primaries=work.has_same_primaries and _rule.same_primaries(work.since, now),
        is_done=not state.remaining,
    )
    return attrs.evolve(state, work=reviewed)


def merely_unanswered(state: ScanState, survey: Topology) -> SlotSet:
    """The slots that a review would take back for no other reason than keys that seemed gone."""
    assert state.work
    work, now = state.work, _rule.standing(survey)
    return (state.slots.done & _rule.unanswered(work, now)) - _rule.undone(work, now)


@attrs.frozen
class Repeats:
    """Whether going over slots again is getting a job anywhere. It is not saved."""

    patience: float
    fewest: float = math.inf
    """The fewest slots that a review has left to do."""
    since: float = 0.0
    misses: int = 0
    """How many reviews since then have left no fewer."""
    are_in_vain: bool = False

    def after(self, reviewed: ScanState, now: float) -> "Repeats":
        left = len(reviewed.remaining)
        if left < self.fewest:
            return Repeats(self.patience, fewest=left, since=now)
        is_over = self.misses > 0 and now - self.since >= self.patience
        return attrs.evolve(self, misses=self.misses + 1, are_in_vain=is_over)


def give_up(state: ScanState) -> ScanState:
    """A reviewed state, with all that remains as gaps."""
    assert state.work
    done = attrs.evolve(state.work, is_done=True)
    return attrs.evolve(state, slots=state.slots.skip(state.remaining), passes=(), work=done)


def as_scan(state: ScanState) -> ScanState:
    """A state for a plain scan, which no review will follow."""
    _require_list(state, "")
    return attrs.evolve(state.without(state.work.gone), work=None) if state.work else state


def _require_list(state: ScanState, listed: str) -> None:
    saved = state.work.listed if state.work else ""
    if state.origin and saved != listed:
        source = "a scan" if not saved else "another list" if listed else "a list"
        raise TokenError(
            f"the saved job took its keys from {source}; "
            "resume it with the same keys, or start a new job"
        )
