"""Finding out whether a process visits slots in order, from what it returns.

Recent servers visit slots in rising order, and keep the current slot in the low 14 bits of the
cursor. There a slot is read as soon as the cursor has passed it, and a pass can jump ahead by
sending a slot's number as its cursor. No server promises this layout, and others claim the same
version without having it. On those, either shortcut would lose keys.

So a pass starts at cursor 0 and takes no shortcut until it has seen two *landmarks*: returned
cursors that name exactly the slot of the key just before or just after them. With any other
layout a landmark is a chance of one in 8,192, and every page must fit the order as well.
"""

import attrs

from ffscan.state._filter import KeyFilter
from ffscan.state._messages import PageScanned
from ffscan.state._model import Pass
from ffscan.state._slots import ALL_SLOTS, SLOT_COUNT, SlotSet, key_slot

_MAX_SAMPLES = 16


def slot_of(cursor: str) -> int:
    return int(cursor) % SLOT_COUNT


def is_number(cursor: str) -> bool:
    return cursor.isdecimal() and len(cursor) <= 20


def fits_slot_order(page: PageScanned) -> bool:
    """Whether the cursor did not fall, and the keys at both ends lie between the two cursors."""
    if not is_number(page.cursor):
        return False
    last_slot = SLOT_COUNT - 1 if page.cursor == "0" else slot_of(page.cursor)
    ends = map(key_slot, page.keys[:1] + page.keys[-1:])
    slots = [slot_of(page.request.of.cursor), *ends, last_slot]
    return slots == sorted(slots)


def learn(current: Pass, page: PageScanned) -> Pass:
    """The pass, with what this page shows about a slot order that is not yet proven."""
    if not current.slot_cursors or current.in_slot_order:
        return current
    if not fits_slot_order(page):
        return attrs.evolve(current, slot_cursors=False, landmarks=None)
    neighbours = [(page.request.of.cursor, key) for key in (page.sample or page.keys)[:1]]
    neighbours += [(page.cursor, key) for key in page.keys[-1:]]
    found = {slot_of(cursor) for cursor, key in neighbours if slot_of(cursor) == key_slot(key)}
    # Slot 0 is no landmark, because ordinary cursors often end in zeros too.
    return attrs.evolve(current, landmarks=(current.landmarks or frozenset()) | (found - {0}))


def wants_sample(current: Pass, wanted: KeyFilter) -> bool:
    """Whether a filter may be hiding the keys next to the cursor, which the proof needs."""
    unproven = current.slot_cursors and not current.in_slot_order
    worthwhile = current.cursor != "0" and len(current.slots) > 1 and current.pages < _MAX_SAMPLES
    return unproven and worthwhile and (wanted.match, wanted.type) != (None, None)


def covered(current: Pass, page: PageScanned) -> SlotSet:
    """The slots that the cursor went through on this page."""
    if not current.in_slot_order:
        return ALL_SLOTS
    stop = SLOT_COUNT if page.cursor == "0" else slot_of(page.cursor) + 1
    return SlotSet.span(slot_of(page.request.of.cursor), stop)


def slots_with_keys(current: Pass, page: PageScanned) -> SlotSet:
    """The slots that this page's keys can lie in, found without hashing each key."""
    if not current.in_slot_order or not page.keys:
        return ALL_SLOTS
    return SlotSet.span(key_slot(page.keys[0]), key_slot(page.keys[-1]) + 1)
