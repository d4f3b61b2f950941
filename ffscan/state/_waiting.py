"""When a scan waits, when it is stalled, and when it gives slots up.

`_rule.py` makes sure that a scan misses nothing. This module makes sure that it ends: with every
slot, with gaps that the caller allowed, or with an error that says what it was waiting for.
Time is an argument, in seconds on any clock that does not run backwards.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from ffscan._errors import AccessError, NodeError, ScanError, StallError, UncoveredSlotsError
from ffscan.state import _rule
from ffscan.state._messages import (
    Abandoned,
    Failed,
    Observation,
    PageScanned,
    Request,
    ScanPage,
    Survey,
    Surveyed,
)
from ffscan.state._model import ScanState
from ffscan.state._resume import reopen
from ffscan.state._slots import SlotSet
from ffscan.state._topology import SOCKET_MARK, Topology
from ffscan.state._transitions import absorb, next_addresses

_SURVEY_PERIOD = 1.0
"""Seconds between the surveys that turn reading into credit while passes are still running."""
_QUICK_SURVEY = 0.25
"""A pass in doubt waits for a survey that takes fewer seconds, and so risks repeating less."""
_HANDOVER = 1.5
"""Seconds to wait for a slot that has no owner to come back, in case it is changing hands."""
_MAX_SOCKETS = 5
_MAX_SETBACKS = 10
_SURVEYS = "Survey"


@attrs.frozen(kw_only=True)
class Watch:
    """What a running scan remembers in order to notice that it is getting nowhere.

    It is not part of the `ScanState`, and is not saved: a resumed scan has all its patience again.
    """

    patience: float = 30.0
    """How many seconds without progress to put up with."""
    allow_non_covered_slots: bool = False
    """Whether slots that nobody serves become gaps. Otherwise they are an error."""
    topology: Topology | None = None
    """That of the latest survey. None before the first."""
    waiting_since: float | None = None
    """When the caller began to wait for the next progress. None if it is not waiting."""
    hopeless_since: float | None = None
    """Since when no survey has found a remaining slot that can be read or is worth waiting for."""
    misses: Mapping[str, int] = attrs.field(factory=dict)
    """For each request's `queue`, how many answers in a row have brought no progress."""
    survey_took: float = 0.0
    next_survey: float = math.inf
    trouble: str = ""
    """Why a request last failed."""
    sockets: Mapping[str, frozenset[str]] = attrs.field(factory=dict)
    """For each node that has no `run_id`, the connections that have stood in for it."""
    setbacks: Mapping[tuple[int, str], tuple[float, int]] = attrs.field(factory=dict)
    """For each place where work on an unlistable slot was undone: since when, and how often."""

    def waiting(self, now: float) -> "Watch":
        """This watch, once the caller waits for progress. Asking again does not restart it."""
        return self if self.waiting_since is not None else attrs.evolve(self, waiting_since=now)


class Step(NamedTuple):
    """What follows from one observation. Handle `keys` before you save `state`."""

    state: ScanState
    watch: Watch
    keys: list[bytes]
    progressed: bool
    """Whether the scan got anywhere. It can do so without any keys."""


def requests_due(state: ScanState, watch: Watch, now: float) -> tuple[Request, ...]:
    """What to send now. Empty when the scan has finished.

    Leave out a request while another of its `queue` is unanswered, and pause before one whose
    queue has `watch.misses`. Even a finished state gets one survey, which checks where it is from.
    """
    if watch.topology is None:
        return (Survey.of(state),)
    requests = next_addresses(state, watch.topology)
    if watch.survey_took < _QUICK_SURVEY:
        requests = tuple(each for each in requests if not _is_in_doubt(each))
    if not requests or not isinstance(requests[0], Survey):
        is_due = requests and now >= watch.next_survey
        return (*requests, Survey.of(state)) if is_due else requests
    if len(requests) > 1 and now < watch.next_survey and _only_credit_waits(state):
        return requests[1:]  # Passes end at about the same time, and one survey serves them all.
    return requests


def _only_credit_waits(state: ScanState) -> bool:
    """Whether a survey would do no more than credit finished passes, and so can be put off."""
    all_under_way = state.remaining <= state.in_passes
    return all_under_way and not state.survey_due and not any(each.doubt for each in state.passes)


def step(state: ScanState, watch: Watch, observation: Observation, now: float) -> Step:
    """Apply an observation as `advance` does, and decide whether the scan may go on waiting.

    Raises:
        TokenError: A survey shows that `state` belongs to another cluster or database.
        UncoveredSlotsError: Nobody serves the remaining slots, and gaps are not allowed.
        StallError: Patience has run out, or the scan would never end.
        ScanError: A request failed in a way that waiting does not cure.
    """
    if isinstance(observation, Surveyed) and observation.topology.nodes:
        state = reopen(state if watch.topology else _retry_listings(state), observation.topology)
        watch = _count_sockets(state, _note_survey(state, watch, observation, now))
    elif isinstance(observation, Failed):
        watch = _note_failure(state, watch, observation, now)
    after, keys = absorb(state, observation)
    if isinstance(observation, Abandoned):
        return Step(after, watch, keys, progressed=True)
    if after.oversized:
        watch = _count_setbacks(state, after, watch, now)

    queue = observation.request.queue
    finished = not after.remaining and watch.topology is not None
    if keys or finished or _has_advanced(state, after, observation):
        misses = {each: n for each, n in watch.misses.items() if each not in (queue, _SURVEYS)}
        if misses != watch.misses or watch.waiting_since is not None:
            watch = attrs.evolve(watch, misses=misses, waiting_since=None)
        return Step(after, watch, keys, progressed=True)
    misses = {**watch.misses, queue: watch.misses.get(queue, 0) + 1}
    return _wait_or_stop(after, attrs.evolve(watch.waiting(now), misses=misses), observation, now)


def _retry_listings(state: ScanState) -> ScanState:
    """What could not be listed before a resume may have shrunk, or been allowed, since."""
    return attrs.evolve(state, oversized=state.oversized & state.in_passes)


def _is_in_doubt(request: Request) -> bool:
    return isinstance(request, ScanPage) and request.of.doubt is not None


def _has_advanced(before: ScanState, after: ScanState, observation: Observation) -> bool:
    if not isinstance(observation, PageScanned):
        return after.slots != before.slots
    node = observation.request.of.node
    was, now = before.pass_on(node), after.pass_on(node)
    if was is None or now is None:
        return False
    return now.cursor != was.cursor or not now.read <= was.read


def _note_survey(state: ScanState, watch: Watch, survey: Surveyed, now: float) -> Watch:
    # In a large cluster, routine surveys keep to a tenth of the time.
    pause = max(_SURVEY_PERIOD, 9 * survey.took)
    topology = survey.topology
    hopeful = _readable(topology) | _awaited(topology, watch.allow_non_covered_slots)
    since = now if watch.hopeless_since is None else watch.hopeless_since
    return attrs.evolve(
        watch,
        topology=topology,
        survey_took=survey.took,
        next_survey=now + pause,
        hopeless_since=None if state.remaining & hopeful else since,
    )


def _note_failure(state: ScanState, watch: Watch, failed: Failed, now: float) -> Watch:
    error, request = failed.error, failed.request
    if isinstance(request, Survey):
        watch = attrs.evolve(watch, next_survey=now + _SURVEY_PERIOD)
    if error is None or (isinstance(request, ScanPage) and request.replica):
        return watch  # Whatever is wrong with a replica, its primary takes over.
    if isinstance(error, AccessError) or not isinstance(error, NodeError):
        raise ScanError(str(error), state) from error
    return attrs.evolve(watch, trouble=str(error))


def _count_sockets(state: ScanState, watch: Watch) -> Watch:
    """Without INFO, each new connection begins a pass anew, which would look like progress."""
    assert watch.topology
    sockets = dict(watch.sockets)
    for node in watch.topology.primaries:
        if node.process.startswith(SOCKET_MARK) and node.owned & state.remaining:
            sockets[node.id] = sockets.get(node.id, frozenset()) | {node.process}
            if len(sockets[node.id]) > _MAX_SOCKETS:
                raise StallError(
                    f"the connection to {node.address} keeps being lost, and without INFO a "
                    "cursor cannot outlive it; grant +info, or raise the server's timeout",
                    state,
                )
    return attrs.evolve(watch, sockets=sockets)


def _count_setbacks(before: ScanState, after: ScanState, watch: Watch, now: float) -> Watch:
    """Work on unlistable slots that is undone time after time would look like progress too."""
    left_a_pass = (before.in_passes - after.in_passes) & after.dropped
    undone = [(slot, "") for slot in left_a_pass & after.oversized]
    for each in after.passes:
        earlier, slots = before.pass_on(each.node), each.slots & after.oversized
        if earlier and each.repeats > earlier.repeats and slots:
            undone.append((slots.lowest, each.cursor))
    setbacks = dict(watch.setbacks)
    for slot, cursor in undone:
        since, count = setbacks.get((slot, cursor), (now, 0))
        setbacks[slot, cursor] = since, count + 1
        if count >= _MAX_SETBACKS and now - since >= watch.patience:
            raise StallError(
                f"no progress for {now - since:.0f} s on slots {slot}: they cannot be listed "
                "whole, and they keep moving, or their node keeps both sending and receiving "
                "keys. Resume the scan when that is over",
                after,
            )
    return attrs.evolve(watch, setbacks=setbacks)


def _wait_or_stop(state: ScanState, watch: Watch, observation: Observation, now: float) -> Step:
    assert watch.waiting_since is not None
    waited, topology = now - watch.waiting_since, watch.topology
    if isinstance(observation, Surveyed) and topology and not state.remaining & _readable(topology):
        # A single survey can catch a failover halfway, when neither node claims the slots.
        hopeless_for = 0 if watch.hopeless_since is None else now - watch.hopeless_since
        if waited >= watch.patience or min(waited, hopeless_for) >= _HANDOVER:
            return _give_up(state, watch, topology)
    elif waited >= watch.patience and _is_stuck(state, watch, observation):
        raise StallError(
            f"no progress for {waited:.0f} s on slots {state.remaining}: "
            f"{_diagnose(state, watch)}. Resume the scan when that is over",
            state,
        )
    return Step(state, watch, [], progressed=False)


def _is_stuck(state: ScanState, watch: Watch, observation: Observation) -> bool:
    """Whether the wait is the cluster's doing. A request that has not missed may be rate-capped."""
    due = requests_due(state, watch, -math.inf)
    all_missed = all(each.queue in watch.misses for each in due)
    return all_missed and isinstance(observation, Surveyed | Failed)


def _readable(topology: Topology) -> SlotSet:
    """The slots that can be read without any absent node."""
    return topology.claimed - _rule.astray(topology) if topology.absent else topology.claimed


def _awaited(topology: Topology, gaps_allowed: bool) -> SlotSet:
    """What absent primaries may hold. With gaps allowed, a hopeless one is not waited for."""
    return SlotSet.union(
        each.slots | _rule.astray(topology)
        for each in topology.absent
        if not (gaps_allowed and each.failed and not topology.replicas(each.id))
    )


def _give_up(state: ScanState, watch: Watch, topology: Topology) -> Step:
    if watch.allow_non_covered_slots:
        return step(state, watch, Abandoned(), math.inf)
    causes = (each.reason for each in topology.absent if each.slots & state.remaining)
    raise UncoveredSlotsError(
        f"no reachable primary serves slots {state.remaining} ({next(causes, 'unassigned')}). "
        "Restore them and resume, or set allow_non_covered_slots to finish without them",
        state,
    )


def _diagnose(state: ScanState, watch: Watch) -> str:
    if topology := watch.topology:
        disputed = state.remaining & _rule.disputed(topology)
        migrating = state.remaining & topology.open
        down = [node.address for node in topology.primaries if not node.ok]
        if disputed:
            return f"the cluster has not settled who owns {disputed}"
        if migrating & state.oversized:
            return (
                f"{migrating & state.oversized} is half migrated, and too large to list or on a "
                "server that cannot list it; finish that migration"
            )
        if migrating:
            return f"{migrating} is half migrated, and one side is silent or its keys keep moving"
        if down:
            return f"{down[0]} reports that the cluster is down"
    return watch.trouble or "the nodes keep changing"
