"""Listing slots whole: the way to finish a slot that moves too often for a pass."""

from collections.abc import Iterator, Mapping

from ffscan.state._filter import KeyFilter
from ffscan.state._messages import SlotsRead
from ffscan.state._slots import NO_SLOTS, SlotSet

MAX_LISTED_KEYS = 10_000
"""The most keys in one reply. A listing has no cursor, and the server is busy until it ends."""
MAX_LISTED_SLOTS = 256


def choose_batch(sizes: Mapping[int, int]) -> tuple[SlotSet, SlotSet]:
    """From slots and their key counts, pick those for one listing, and those that fit in none."""
    batch, room = [], MAX_LISTED_KEYS
    for slot, size in sizes.items():
        if size <= room:
            batch.append(slot)
            room -= size
    return SlotSet.of(batch), SlotSet.of(s for s, size in sizes.items() if size > MAX_LISTED_KEYS)


def settle(read: SlotsRead, wanted: KeyFilter) -> dict[int, list[bytes]]:
    """The slots that this read saw whole, each with its keys that pass the filter."""
    whole = {}
    for slot in _accounted_for(read):
        keys = [key for key in dict.fromkeys(_listed(read, slot)) if wanted.accepts_name(key)]
        # Without a reply to TYPE a key may have expired, which is no reason to lose it.
        if wanted.type is None or all(key in read.types for key in keys):
            whole[slot] = [
                key for key in keys if key not in read.types or wanted.accepts_type(read.types[key])
            ]
    return whole


def _accounted_for(read: SlotsRead) -> SlotSet:
    """The slots of which every node that may hold a key was heard."""
    if not read.listings:
        return NO_SLOTS
    before, *others, after = (listing.witness for listing in read.listings)
    asked = [node.id for node in (read.request.node, *read.request.others, read.request.node)]
    heard = [node.id for node in (before, *others, after) if node.follows is None]
    if heard != asked or before.process != after.process or not (before.ok and after.ok):
        return NO_SLOTS
    owned = before.owned & after.owned - SlotSet.union(n.owned for n in others if n.ok)
    # Keys have left the owner, and nobody admits to having received them.
    astray = (before.migrating | after.migrating) - SlotSet.union(n.importing for n in others)
    return (SlotSet.of(read.listings[0].keys) & owned) - astray - read.oversized


def _listed(read: SlotsRead, slot: int) -> Iterator[bytes]:
    for listing in read.listings:
        node, keys = listing.witness, listing.keys[slot]
        if keys and (node.id == read.request.node.id or slot in node.marked):
            yield from keys
