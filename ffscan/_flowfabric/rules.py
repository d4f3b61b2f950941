"""Which indexes an execution belongs in, with which scores, and what is wrong if it is not.

The rules are pure functions, and are stated only here: the repair script merely checks that
nothing has changed since they were applied.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs

from ffscan._flowfabric.layout import (
    ALL_EXECUTIONS,
    DEFAULT_LANE,
    LEASE_EXPIRY,
    SUSPENSION_TIMEOUT,
    lane_index,
)
from ffscan._text import printable

_RUNNABLE: Mapping[bytes | None, bytes] = {
    b"eligible_now": b"eligible",
    b"not_eligible_until_time": b"delayed",
    **{
        b"blocked_by_" + cause: b"blocked:" + cause
        for cause in (b"dependencies", b"budget", b"quota", b"route", b"operator")
    },
}
_OWNED = (b"leased", b"lease_expired_reclaimable", b"lease_revoked")
_NO_TIMEOUT = 9_999_999_999_999
"""The score in `suspended` of an execution that may wait for ever."""
_MAX_PRIORITY = 9000
_ESCALATION = re.compile(rb"suspension escalated: timeout at (\d+)")

LANE_KINDS = (*_RUNNABLE.values(), b"active", b"suspended", b"terminal")
DEADLINE_INDEXES = (SUSPENSION_TIMEOUT, LEASE_EXPIRY)


class Core(NamedTuple):
    """Fields of the core hash, in the order of need: a quick look reads only the first few."""

    lifecycle_phase: bytes | None = None
    eligibility_state: bytes | None = None
    ownership_state: bytes | None = None
    lane_id: bytes | None = None
    current_lane: bytes | None = None
    priority: bytes | None = None
    created_at: bytes | None = None
    last_transition_at: bytes | None = None
    completed_at: bytes | None = None
    lease_expires_at: bytes | None = None
    namespace: bytes | None = None
    delay_until: bytes | None = None
    blocking_reason: bytes | None = None
    blocking_detail: bytes | None = None


_FIELDS = [name.encode() for name in Core._fields]
FIELDS_FOR_PLACE = _FIELDS[: _FIELDS.index(b"priority")]
FIELDS_FOR_SCORE = _FIELDS[: _FIELDS.index(b"namespace")]
FIELDS_FOR_TENANT = _FIELDS[: _FIELDS.index(b"delay_until")]

State = tuple[bytes | None, ...]
"""The values of `FIELDS_FOR_PLACE`, which decide an execution's indexes."""
state_of: Callable[[Sequence[bytes | None]], State] = operator.itemgetter(
    *range(len(FIELDS_FOR_PLACE))
)


class Suspension(NamedTuple):
    """Fields of the hash of an execution's current suspension."""

    suspension_id: bytes | None = None
    closed_at: bytes | None = None
    timeout_at: bytes | None = None
    reason_code: bytes | None = None


class Wanted(NamedTuple):
    """An entry that an execution must have."""

    where: bytes
    """The index."""
    score: float | None
    """None if it cannot be derived."""
    exact: bool = True
    """Whether any other score is wrong."""

    def accepts(self, score: float | None) -> bool:
        """Whether an entry with this score is right. None stands for no entry."""
        if score is None:
            return False
        return score == self.score or self.score is None or not self.exact


class Filing(NamedTuple):
    """What is `Wanted` for executions of one `State`. Each has its own score."""

    where: bytes
    score_from: Callable[..., float | None]
    fields: Sequence[str]
    """The fields of the core whose values `score_from` takes."""
    exact: bool = True


def lanes_of(core: Core) -> tuple[bytes, ...]:
    """The lanes in which an entry is right. A reclaim can name another than the original."""
    lane = core.lane_id or DEFAULT_LANE
    if core.current_lane and core.current_lane != lane:
        return core.current_lane, lane
    return (lane,)


def lane_kind(core: Core) -> bytes | None:
    """Which of a lane's ten indexes the state calls for, if it calls for one."""
    phase = core.lifecycle_phase
    if phase == b"runnable":
        return _RUNNABLE.get(core.eligibility_state)
    if phase == b"active":
        return phase if core.ownership_state in _OWNED else None
    return phase if phase in (b"suspended", b"terminal") else None


def places(core: Core, suspension: Suspension) -> list[Wanted] | None:
    """The lane entry, under `lane_id`, and any deadline entry. None for an unknown state."""
    if core.lifecycle_phase == b"suspended":
        return _suspended_places(core, suspension)
    return [
        Wanted(where, score_from(*(getattr(core, name) for name in fields)), exact)
        for where, score_from, fields, exact in filings(state_of(core))
    ] or None


@functools.lru_cache(maxsize=1024)
def filings(state: State) -> Sequence[Filing]:
    """Where all executions in this state and lane belong, as far as their cores tell.

    It is empty for an unknown state, and for a suspended execution, whose suspension decides.
    """
    core = Core(*state)
    kind = lane_kind(core)
    if kind is None or kind == b"suspended":
        return []
    index = lane_index(core.lane_id or DEFAULT_LANE, kind)
    match kind:
        case b"eligible":
            return [Filing(index, _eligible_score, ["created_at", "priority"])]
        case b"terminal":
            return [Filing(index, _number, ["completed_at"])]
        case b"delayed":
            fields = ["delay_until", "blocking_reason", "blocking_detail", "last_transition_at"]
            return [Filing(index, _delayed_until, fields, exact=False)]
        case b"active":
            # Renewing a lease moves its deadline entry, and not its lane entry.
            entry = Filing(index, _number, ["lease_expires_at"], exact=False)
            if core.ownership_state == b"lease_revoked":
                return [entry]
            return [entry, Filing(LEASE_EXPIRY, _number, ["lease_expires_at"])]
        case b"blocked:dependencies":
            return [Filing(index, _number, ["created_at"])]
    return [Filing(index, _number, ["last_transition_at"])]


def _eligible_score(created_at: bytes | None, priority: bytes | None) -> float | None:
    """A higher priority sorts first, and within one priority the older execution."""
    created = _number(created_at)
    rank = _number(priority or b"0")
    if created is None or rank is None:
        return None
    return created - min(max(rank, 0), _MAX_PRIORITY) * 10**12


def _suspended_places(core: Core, suspension: Suspension) -> list[Wanted] | None:
    if not suspension.suspension_id or suspension.closed_at:
        return None
    index = lane_index(core.lane_id or DEFAULT_LANE, b"suspended")
    if suspension.timeout_at:
        deadline = _number(suspension.timeout_at)
        if deadline is None or deadline <= 0:
            return None
        return [Wanted(index, deadline), Wanted(SUSPENSION_TIMEOUT, deadline)]
    # An escalation clears the timeout, and leaves the old deadline as the score.
    old = _ESCALATION.match(core.blocking_detail or b"")
    if old:
        return [Wanted(index, float(old[1]), exact=False)]
    escalated = suspension.reason_code == b"waiting_for_operator_review"
    return [Wanted(index, _NO_TIMEOUT, exact=not escalated)]


def _delayed_until(
    until: bytes | None, reason: bytes | None, detail: bytes | None, changed_at: bytes | None
) -> float | None:
    if reason != b"waiting_for_resume_delay":
        return _number(until)
    delay = re.match(rb"resume delay (\d+)ms", detail or b"")
    since = _number(changed_at)
    if not delay or since is None:
        return None
    return since + float(delay[1])


def _number(text: bytes | None) -> float | None:
    if not text:
        return None
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def score_text(score: float) -> str:
    """Every digit of a score. Those of the eligible index have up to 16."""
    return f"{score:.0f}" if float(score).is_integer() else repr(score)


@attrs.frozen(kw_only=True)
class Snapshot:
    """One execution at one instant."""

    core: Core | None
    suspension: Suspension
    listed: bool | None
    """Whether it is in `all_executions`. None if that is no set."""
    scores: Mapping[bytes, float | None]
    """By index, for all that were read and are sorted sets. None where it has no entry."""


class Problem(NamedTuple):
    """One thing that is wrong with an execution. It is reported as a `Finding`."""

    kind: str
    where: bytes | None
    """The index, or None if it lies in the core."""
    detail: str = ""
    fix: tuple[str, ...] = ()
    """The command and, if it takes one, the score. Empty if there is no safe repair."""
    old_score: float | None = None
    """The score of the entry that is wrong. None if there is no such entry."""


def indexes_to_read(core: Core) -> set[bytes]:
    """The lane indexes whose scores `diagnose` needs for this core."""
    return {lane_index(lane, kind) for lane in lanes_of(core) for kind in LANE_KINDS}


def diagnose(snapshot: Snapshot) -> list[Problem]:
    """All that is wrong, with what adds an entry ahead of what removes one."""
    core = snapshot.core
    present = {index: score for index, score in snapshot.scores.items() if score is not None}
    if core is None:
        problems = [_removal("orphan_entry", index, score) for index, score in present.items()]
        if snapshot.listed:
            problems.append(Problem("missing_core", ALL_EXECUTIONS, fix=("SREM",)))
        return problems

    problems = []
    if snapshot.listed is False:
        problems.append(Problem("unlisted", ALL_EXECUTIONS, fix=("SADD",)))
    if core.lifecycle_phase == b"runnable" and core.eligibility_state == b"blocked_by_lane_state":
        return problems  # It is filed wherever the caller that blocked it chose.
    kind = lane_kind(core)
    wanted = places(core, snapshot.suspension)
    if not kind or not wanted:
        return [_unknown_state(core)]

    # Of two lanes, the first that has the entry keeps it.
    for lane in lanes_of(core):
        if lane_index(lane, kind) in present:
            wanted[0] = wanted[0]._replace(where=lane_index(lane, kind))
            break
    return problems + _compare(wanted, snapshot.scores)


def _compare(wanted: list[Wanted], scores: Mapping[bytes, float | None]) -> list[Problem]:
    """The differences between the entries that an execution must have and those that it has."""
    problems = []
    can_be_filed = True
    for place in wanted:
        found = scores.get(place.where)
        if place.where not in scores:
            can_be_filed = False  # The key is no sorted set, which the audit reports by itself.
        elif place.score is None:
            if found is None:
                can_be_filed = False
                detail = "its score cannot be derived"
                problems.append(Problem("missing_entry", place.where, detail))
        elif not place.accepts(found):
            problems.append(_addition(place.where, place.score, found))

    right_indexes = {place.where for place in wanted}
    for index, score in scores.items():
        if score is not None and index not in right_indexes:
            surplus = _removal("surplus_entry", index, score)
            # While its right entry cannot be added, a wrong one may be all that keeps it in sight.
            problems.append(surplus if can_be_filed else surplus._replace(fix=()))
    return problems


def _unknown_state(core: Core) -> Problem:
    state = core.lifecycle_phase, core.eligibility_state, core.ownership_state
    detail = "/".join(printable(value or b"-") for value in state)
    if core.lifecycle_phase == b"suspended":
        detail += " without an open suspension that has a usable timeout_at"
    return Problem("unknown_state", None, detail)


def _addition(index: bytes, score: float, old_score: float | None) -> Problem:
    right = score_text(score)
    if old_score is None:
        return Problem("missing_entry", index, f"score {right}", ("ZADD", right))
    detail = f"score {score_text(old_score)}, not {right}"
    return Problem("wrong_score", index, detail, ("ZADD", right), old_score)


def _removal(kind: str, index: bytes, score: float) -> Problem:
    return Problem(kind, index, f"score {score_text(score)}", ("ZREM",), score)
