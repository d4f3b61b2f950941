"""Listing slots whole: the way to finish a slot that moves too often for a pass."""

import collections
from collections.abc import Iterator, Mapping

from ffscan.state import _rule
from ffscan.state._filter import KeyFilter
from ffscan.state._messages import SlotsRead
from ffscan.state._slots import SlotSet

MAX_LISTED_KEYS = 10_000
"""The most keys in one reply. A listing has no cursor, and the server is busy until it ends."""
MAX_LISTED_SLOTS = 256
_MAX_SLOT_BYTES = 32 << 20
"""The most bytes of names in a slot that is listed."""


def choose_batch(sizes: Mapping[int, int], room: int, name_bytes: int) -> tuple[SlotSet, SlotSet]:
    """From slots and their key counts, pick those for one listing, and those that fit in none.

    A listing has up to `room` keys, or else one slot, since a slot cannot be listed in parts.
    `name_bytes` is the length of the first keys' names, which says little about later slots.
    """
    oversized = [slot for slot, size in sizes.items() if size > MAX_LISTED_KEYS]
    batch, keys = [], 0
    for slot, size in sizes.items():
        if size > MAX_LISTED_KEYS:
            continue
        if keys and keys + size > room:
            break
        if size * name_bytes > _MAX_SLOT_BYTES:
            oversized.append(slot)
            break
        batch.append(slot)
        keys += size
    return SlotSet.of(batch), SlotSet.of(oversized)


def first_keys(sizes: Mapping[int, int], count: int) -> Iterator[tuple[int, int]]:
    """The slots that the first `count` keys lie in, each with its number of them."""
    for slot, size in sizes.items():
        if taken := min(size, count):
            yield slot, taken
            count -= taken


def settle(read: SlotsRead, wanted: KeyFilter) -> dict[int, list[bytes]]:
    """The slots that this read saw whole, each with its keys that pass the filter."""
    whole, vouching = {}, _rule.vouching_for_absence(read)
    listed = SlotSet.of(read.listings[0].keys if read.listings else ()) - read.oversized
    for slot in listed & _rule.listed_whole(read):
        types = {}
        for key, holders in holders_of(read, slot).items():
            if wanted.accepts_name(key):
                # A node that has sent keys away says `none` of those too, and they live on.
                may_have_moved = read.types.get(key) == "none" and not holders <= vouching
                types[key] = None if may_have_moved else read.types.get(key)
        # A key of unknown type is delivered if any type will do. Otherwise the slot has to wait.
        if wanted.type is None or None not in types.values():
            whole[slot] = [
                key for key, name in types.items() if name is None or wanted.accepts_type(name)
            ]
    return whole


def holders_of(read: SlotsRead, slot: int) -> dict[bytes, set[str]]:
    """Each key that was listed in `slot`, with the ids of its nodes. Strays are left out."""
    holders = collections.defaultdict[bytes, set[str]](set)
    for listing in read.listings:
        node = listing.witness
        if node.id == read.request.node.id or slot in node.marked:
            for key in listing.keys[slot]:
                holders[key].add(node.id)
    return holders
