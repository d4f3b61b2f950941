"""A job's part of a state: what it must keep in order to know that its work has counted.

A job scans, and works on the keys of each page. It calls `take_up` before any of that, and `review`
when the scan has nothing left. It is finished once a review takes no credit back.
"""

import attrs

from ffscan.state import _rule
from ffscan.state._model import ScanState, Work
from ffscan.state._resume import afresh, origin_of, reopen
from ffscan.state._slots import NO_SLOTS, SlotSet
from ffscan.state._topology import Topology


def take_up(state: ScanState, survey: Topology, *, writes: bool) -> ScanState:
    """A new or saved state, ready for a job that begins after this survey.

    Raises `TokenError` if it belongs to another cluster or database.
    """
    state = reopen(state, survey)
    work = state.work
    if writes and not (work and work.writes):
        state, work = afresh(state), None  # Nothing shows that any earlier write has lasted.
    work = work or Work(since=_rule.standing(survey), writes=writes)
    return review(attrs.evolve(state, work=work, origin=origin_of(survey)), survey)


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


def as_scan(state: ScanState) -> ScanState:
    """A state for a plain scan, which no review will follow."""
    return attrs.evolve(state.without(state.work.gone), work=None) if state.work else state
