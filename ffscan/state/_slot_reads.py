"""Listing slots whole: the way to finish a slot that moves too often for a pass.

A slot read lists the slot on every other primary, then on its owner, and then on the others
again. At the moment of the owner's listing, each key is on some node. If that is the owner, the
key is seen. If it is another node, the key is in one of that node's two listings, unless it both
arrived and left in between. The node's counts show whether that can have happened, and then the
read is repeated.

Atomic slot migration moves keys without counting them. But only a slot's owner can send them that
way, so it is enough to watch the signs that a slot has changed hands.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

from ffscan.state._filter import KeyFilter
from ffscan.state._messages import SlotsRead
from ffscan.state._slots import ALL_SLOTS, NO_SLOTS, SlotSet
from ffscan.state._topology import Node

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
    whole, senders = {}, _senders(read)
    for slot in _accounted_for(read):
        types = {}
        for key, holders in holders_of(read, slot).items():
            if wanted.accepts_name(key):
                # A node that has sent keys away says `none` of those too, and they live on.
                may_have_moved = read.types.get(key) == "none" and holders & senders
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


def _accounted_for(read: SlotsRead) -> SlotSet:
    """The slots of which no lasting key can have escaped all the listings."""
    words = [listing.witness for listing in read.listings]
    owner_id, other_ids = read.request.node.id, [node.id for node in read.request.others]
    orders = [*other_ids, owner_id, *other_ids], [owner_id, *other_ids, owner_id]
    if [node.id for node in words] not in orders or any(node.follows for node in words):
        return NO_SLOTS
    owners = [node for node in words if node.id == owner_id]
    others = [node for node in words if node.id != owner_id]
    whole = SlotSet.of(read.listings[0].keys) - read.oversized
    whole -= SlotSet.union(node.owned for node in others if node.ok)
    importing = SlotSet.union(node.importing for node in others)
    for owner in owners:
        # If it is migrating a slot that nobody admits to importing, keys are out of sight.
        whole &= owner.owned - (owner.migrating - importing) if owner.ok else NO_SLOTS
    for same_node in _by_id(words).values():
        whole -= _passed_through(same_node[0], same_node[-1])
    if may_have_changed_hands(read):
        later = next((node for node in read.afterwards if node.id == owner_id), None)
        whole &= _owned_throughout(owners[-1], later) if later else NO_SLOTS
    return whole


def may_have_changed_hands(read: SlotsRead) -> bool:
    """Whether a node may have taken keys and then their slot, between its two listings.

    It could then have passed them on in one step, so the owner must show that it kept the slot.
    Redis 6.2 has no count of marks, and needs none: it cannot pass keys on in one step.
    """
    words = _by_id([listing.witness for listing in read.listings]).values()
    return any(
        each[0].received != each[-1].received and each[0].setslots != each[-1].setslots
        for each in words
    )


def _owned_throughout(before: Node, after: Node) -> SlotSet:
    """A node needs a new epoch to take back a slot that it gave away."""
    same = (before.process, before.epoch) == (after.process, after.epoch)
    return before.owned & after.owned if same else NO_SLOTS


def _passed_through(before: Node, after: Node) -> SlotSet:
    """The slots of which a key may have reached this node and left it again, between two words."""
    if before.process != after.process:
        return ALL_SLOTS
    if before.received == after.received or before.sent == after.sent:
        return NO_SLOTS
    # A node takes keys of slots that it owns or has marked. Setting a mark and clearing it
    # again are two commands.
    if before.setslots is None or after.setslots not in (before.setslots, before.setslots + 1):
        return ALL_SLOTS
    return before.owned | before.marked | after.owned | after.marked


def _senders(read: SlotsRead) -> set[str]:
    """The nodes that may have sent keys away between their listing and their replies to TYPE.

    One that has sent a whole slot in one step redirects TYPE, which does no harm. But once it has
    set a mark on the slot or taken it back, it says `none` of keys that live on elsewhere.
    """

    def signs(node: Node) -> object:
        return node.process, node.sent, node.setslots, node.epoch, node.owned & read.request.slots

    words = [*(listing.witness for listing in read.listings), *read.afterwards]
    return {id for id, same_node in _by_id(words).items() if len(set(map(signs, same_node))) > 1}


def _by_id(words: Sequence[Node]) -> dict[str, list[Node]]:
    grouped = collections.defaultdict[str, list[Node]](list)
    for node in words:
        grouped[node.id].append(node)
    return grouped
