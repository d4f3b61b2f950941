"""The life of one pass: it begins at a survey, narrows with each page, and ends at a survey."""

import attrs

from ffscan.state import _rule
from ffscan.state._cursors import covered, is_number, slot_of
from ffscan.state._messages import PageScanned, ScanPage, Survey
from ffscan.state._model import Doubt, Pass, Replica, ScanState
from ffscan.state._rule import EpochCheck
from ffscan.state._slot_reads import MAX_LISTED_SLOTS
from ffscan.state._slots import NO_SLOTS, SlotSet
from ffscan.state._topology import Node, Topology

_MAX_REPEATS = 12
"""How often in a row a pass repeats a page that bears on many slots, before it gives them up."""


def begin(state: ScanState, topology: Topology, node: Node, slots: SlotSet) -> Pass:
    replicas = topology.replicas(node.id)
    usable = (each for each in replicas if slots <= each.mirrored & state.replica_slots)
    reader = next(usable, node)
    slot_cursors = reader.slot_cursors and state.trust_cursors
    return Pass(
        node=node.id,
        process=node.process,
        epoch=node.epoch,
        slots=slots,
        shard=frozenset(each.id for each in (node, *replicas)),
        slot_cursors=slot_cursors,
        landmarks=frozenset() if slot_cursors else None,
        replica=None if reader is node else Replica(id=reader.id, process=reader.process),
        sent=node.sent,
    )


def void(current: Pass) -> Pass:
    """Give the unfinished slots back. What the cursor had finished is still good."""
    return attrs.evolve(current, slots=NO_SLOTS)


def goes_in_circles(current: Pass, page: PageScanned) -> bool:
    """Whether the server has returned a cursor that this pass has sent before."""
    return page.cursor != "0" and page.cursor in (current.cursor, current.earlier_cursor)


def turn_page(current: Pass, page: PageScanned) -> Pass:
    slots = current.slots & _rule.held_at(page)
    cursor, read = page.cursor, NO_SLOTS
    if cursor == "0":
        read = slots
    # A cursor in someone else's slot has found strays. It is followed, so that they are reported.
    elif current.in_slot_order and slot_of(cursor) in page.witness.owned | page.witness.marked:
        read = slots & SlotSet.span(0, slot_of(cursor))
        ahead = slots - read
        if ahead and slot_of(cursor) not in ahead:
            cursor = str(ahead.lowest)
    pages, doubt = current.pages + 1, _doubt_after(current, page)
    return attrs.evolve(
        current,
        slots=slots - read,
        read=current.read | read,
        cursor=cursor,
        epoch=page.witness.epoch,
        doubt=doubt,
        repeats=current.repeats if doubt else 0,
        pages=pages,
        earlier_cursor=current.cursor if pages.bit_count() == 1 else current.earlier_cursor,
    )


def sequel(page: PageScanned) -> ScanPage | None:
    """The request that follows an uneventful page. It may be sent before the page is applied."""
    asked, witness, cursor = page.request.of, page.witness, page.cursor
    uneventful = (
        cursor not in ("0", asked.cursor)
        and (not asked.in_slot_order or (is_number(cursor) and slot_of(cursor) in asked.slots))
        and _rule.check_epoch(asked, witness) is EpochCheck.UNCHANGED
        and _rule.is_as_surveyed(page)
        and _rule.held_at(page) == asked.slots
        and _rule.is_beyond_doubt(page)
    )
    return ScanPage(attrs.evolve(asked, cursor=cursor), page.request.node) if uneventful else None


def settle_doubt(
    current: Pass, survey: Survey, topology: Topology, oversized: SlotSet
) -> tuple[Pass, SlotSet]:
    """The pass after a survey, and the slots that it loses: their keys may have been away.

    Lost slots are listed whole. Where that is impossible, or far more work than the pages in
    doubt, those pages are repeated instead.
    """
    node = topology.by_id.get(current.node)
    if node and _rule.check_epoch(current, node) is EpochCheck.VOID:
        node = None
    if node:
        current = attrs.evolve(current, sent=node.sent)
    doubt = current.doubt
    if doubt is None:
        return current, NO_SLOTS
    if node and _rule.clears(doubt, node):
        lost = doubt.slots - _rule.alone(topology)[node.id]
        if doubt in survey.doubts:
            current = attrs.evolve(current, doubt=None, repeats=0)
    elif doubt.slots & oversized or _is_worth_repeating(current, doubt):
        return _rewind(attrs.evolve(current, doubt=None), doubt), NO_SLOTS
    else:
        lost, current = doubt.slots, attrs.evolve(current, doubt=None)
    rest = attrs.evolve(current, slots=current.slots - lost, read=current.read - lost)
    return rest, lost & (current.slots | current.read)


def _is_worth_repeating(current: Pass, doubt: Doubt) -> bool:
    return len(doubt.slots) > MAX_LISTED_SLOTS and current.repeats < _MAX_REPEATS


def _rewind(current: Pass, doubt: Doubt) -> Pass:
    unread = current.read & doubt.slots
    return attrs.evolve(
        current,
        slots=current.slots | unread,
        read=current.read - unread,
        cursor=doubt.first,
        earlier_cursor="0",
        repeats=current.repeats + 1,
    )


def _doubt_after(current: Pass, page: PageScanned) -> Doubt | None:
    asked, earlier = page.request.of, current.doubt
    if _rule.is_beyond_doubt(page):
        return earlier
    slots = current.slots & covered(current, page)
    if earlier:
        return attrs.evolve(earlier, slots=earlier.slots | slots, last=asked.cursor)
    return Doubt(slots=slots, arrivals=page.witness.arrivals, first=asked.cursor, last=asked.cursor)
