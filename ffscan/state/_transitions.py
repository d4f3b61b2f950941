"""A scan's bookkeeping: what to ask for next, and the state after each answer.

A slot is read by a pass of SCAN over its owner or, if it moves, by listing it whole. `_rule.py`
says which readings count, and this module gives out no credit but on its word.
"""

import itertools
from collections.abc import Iterator
from typing import assert_never

import attrs

from ffscan._errors import StallError
from ffscan.state import _cursors, _passes, _rule, _slot_reads
from ffscan.state._messages import (
    Abandoned,
    Failed,
    Observation,
    PageScanned,
    ReadSlots,
    Request,
    ScanPage,
    SlotsRead,
    Survey,
    Surveyed,
)
from ffscan.state._model import Pass, ScanState
from ffscan.state._resume import origin_of
from ffscan.state._rule import EpochCheck
from ffscan.state._slots import ALL_SLOTS, NO_SLOTS, SlotSet, keys_within
from ffscan.state._topology import Topology


def next_addresses(state: ScanState, topology: Topology | None) -> tuple[Request, ...]:
    """What to ask of which nodes next. Empty when the scan has finished.

    `topology` is that of the latest survey given to `advance`, or None before the first. The
    requests may be sent at the same time, and their answers applied in any order.
    """
    if not state.remaining:
        return ()
    if topology is None:
        return (Survey.of(state),)
    requests: tuple[Request, ...] = tuple(_page_requests(state, topology))
    requests += tuple(_slot_read_requests(state, topology))
    passes_wait = any(each.doubt or not each.slots for each in state.passes)
    if state.survey_due or passes_wait or not requests:
        return (Survey.of(state), *requests)
    return requests


def _page_requests(state: ScanState, topology: Topology) -> Iterator[ScanPage]:
    for each in state.passes:
        node = topology.by_id.get(each.node)
        replica = topology.by_id.get(each.replica.id) if each.replica else None
        if each.slots and node and node.serving:
            yield ScanPage(each, node, replica)


def _slot_read_requests(state: ScanState, topology: Topology) -> Iterator[ReadSlots]:
    moving = state.dropped | topology.open
    if not moving:
        return
    unsettled = _rule.disputed(topology) | _rule.astray(topology)
    listable = (_unassigned(state) & moving) - state.oversized - unsettled
    for node in topology.primaries:
        slots = listable & node.owned
        if node.serving and slots:
            batch = SlotSet.of(itertools.islice(slots, _slot_reads.MAX_LISTED_SLOTS))
            others = tuple(other for other in topology.primaries if other is not node)
            yield ReadSlots(batch, node, others)


def advance(state: ScanState, observation: Observation) -> ScanState:
    """The state after `observation`. It holds once `keys_of(state, observation)` are handled.

    Credit only grows. Raises `StallError` for a cursor that stands still or goes in circles.
    """
    return absorb(state, observation)[0]


def keys_of(state: ScanState, observation: Observation) -> list[bytes]:
    """The keys to deliver for `observation`, given the state before it."""
    return absorb(state, observation)[1]


def absorb(state: ScanState, observation: Observation) -> tuple[ScanState, list[bytes]]:
    """`advance` and `keys_of` in one."""
    match observation:
        case PageScanned():
            return _after_page(state, observation)
        case SlotsRead():
            return _after_slot_read(state, observation)
        case Surveyed(request, topology) if topology.nodes:
            return _begin_passes(_after_survey(state, request, topology), topology), []
        case Failed(ScanPage(of=Pass(replica=replica, node=node))) if replica:
            current = state.pass_on(node)
            return (_leave_replica(state, current) if current else state), []
        case Failed() | Surveyed():
            return attrs.evolve(state, survey_due=True), []
        case Abandoned():
            return attrs.evolve(state, slots=state.slots.skip(state.remaining), passes=()), []
        case _:
            assert_never(observation)


def _after_page(state: ScanState, page: PageScanned) -> tuple[ScanState, list[bytes]]:
    sent, witness = page.request.of, page.witness
    current = state.pass_on(sent.node)
    if not current or not current.slots or _bookmark(current) != _bookmark(sent):
        return state, []  # The pass was given up while this page was on its way.
    check = _rule.check_epoch(current, witness)
    if check is EpochCheck.VOID:
        return _replace(state, _passes.void(current)), []
    if not _rule.is_as_surveyed(page):
        return attrs.evolve(state, survey_due=True), []  # The same cursor can be sent again.
    if current.replica and not _rule.mirrors(current, page):
        return _leave_replica(state, current), []
    if _passes.goes_in_circles(current, page):
        raise StallError(
            f"{page.request.node.address} answers SCAN with a cursor that it was given, so the "
            "scan would never end; if that is a proxy, scan the servers behind it",
            state,
        )
    if current.in_slot_order and not _cursors.fits_slot_order(page):
        forgotten = attrs.evolve(current, slots=NO_SLOTS, read=NO_SLOTS)
        return attrs.evolve(_replace(state, forgotten), trust_cursors=False), []

    current = _cursors.learn(current, page)
    turned = _passes.turn_page(current, page)
    kept = current.slots & (turned.slots | turned.read)
    state = _replace(state, turned)
    if kept != current.slots or check is EpochCheck.SURVEY:
        state = attrs.evolve(state, dropped=state.dropped | (current.slots - kept), survey_due=True)
    keys = state.filter.among_scanned(page.keys)
    if _cursors.slots_with_keys(current, page) & state.filter.slots <= kept:
        return state, keys
    return state, keys_within(keys, kept)


def _after_slot_read(state: ScanState, read: SlotsRead) -> tuple[ScanState, list[bytes]]:
    whole = _slot_reads.settle(read, state.filter)
    credit = SlotSet.of(whole) & _unassigned(state)
    after = attrs.evolve(
        state,
        slots=state.slots.credit(credit),
        dropped=state.dropped - credit,
        oversized=state.oversized | read.oversized,
        survey_due=state.survey_due or credit != read.request.slots,
    )
    return after, [key for slot in credit for key in whole[slot]]


def _after_survey(state: ScanState, survey: Survey, topology: Topology) -> ScanState:
    credit = dropped = distrusted = NO_SLOTS
    passes = []
    disputed = _rule.disputed(topology)
    for unsettled in state.passes:
        each, lost = _passes.settle_doubt(unsettled, survey, topology, state.oversized)
        elsewhere = ALL_SLOTS - _rule.unmoved(each, topology)
        # A dispute within the shard is a failover caught halfway. It is waited out.
        confirmed = (each.read & survey.confirms) - (disputed - elsewhere)
        credit |= confirmed - elsewhere
        dropped |= lost | (confirmed & elsewhere)
        slots = each.slots
        if _is_superseded(each, topology):
            slots = NO_SLOTS
        elif each.replica and each.replica.id not in topology.by_id:
            slots, distrusted = NO_SLOTS, distrusted | slots
        dropped |= slots & elsewhere
        rest = attrs.evolve(each, slots=slots - elsewhere, read=each.read - confirmed)
        if rest.slots or rest.read:
            passes.append(rest)
    return attrs.evolve(
        state,
        slots=state.slots.credit(credit),
        passes=tuple(passes),
        dropped=(state.dropped | dropped) - credit,
        replica_slots=state.replica_slots - distrusted,
        survey_due=False,
        origin=origin_of(topology),
        assumed=state.assumed | topology.assumed,
    )


def _is_superseded(current: Pass, topology: Topology) -> bool:
    """Whether the pass's node has restarted, stepped down, or been replaced."""
    node = topology.by_id.get(current.node)
    if node and _rule.check_epoch(current, node) is EpochCheck.VOID:
        return True
    rivals = [each for each in topology.primaries if each is not node and each.serving]
    if node and node.ok:  # A node in good health is replaced only by one of its own replicas.
        rivals = [each for each in rivals if each.id in current.shard]
    return any(each.owned & current.slots for each in rivals)


def _begin_passes(state: ScanState, topology: Topology) -> ScanState:
    listed_instead = state.dropped - state.oversized
    free, alone = _unassigned(state) - listed_instead, _rule.alone(topology)
    busy = {each.node for each in state.passes}
    begun = tuple(
        _passes.begin(state, topology, node, free & alone[node.id])
        for node in topology.primaries
        if node.id not in busy and free & alone[node.id]
    )
    return attrs.evolve(state, passes=state.passes + begun)


def _leave_replica(state: ScanState, current: Pass) -> ScanState:
    state = attrs.evolve(state, replica_slots=state.replica_slots - current.slots)
    return _replace(state, _passes.void(current))


def _unassigned(state: ScanState) -> SlotSet:
    return state.remaining - state.in_passes


def _bookmark(current: Pass) -> object:
    """Where a pass stands. A page belongs to the pass only if it was asked for from there."""
    return current.process, current.replica, current.cursor


def _replace(state: ScanState, new: Pass) -> ScanState:
    passes = tuple(new if each.node == new.node else each for each in state.passes)
    return attrs.evolve(state, passes=passes)
