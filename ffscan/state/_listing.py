"""The commands of a slot read: listing slots on every primary, and asking for their keys' types."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from ffscan._errors import AccessError, Error, NodeError, ServerError
from ffscan.state._budget import FIRST_COUNT, GROWTH, UNBOUNDED, next_count, spans, weight_of
from ffscan.state._errands import Errand, Errands, from_all
from ffscan.state._filter import KeyFilter
from ffscan.state._messages import Listing, ReadSlots, SlotsRead
from ffscan.state._node_replies import parse_peers
from ffscan.state._replies import Command, expect, parse_keys
from ffscan.state._slot_reads import (
    MAX_LISTED_KEYS,
    choose_batch,
    first_keys,
    holders_of,
)
from ffscan.state._slots import SlotSet
from ffscan.state._witness import Witnessed

_TYPES_AT_ONCE = 500
_DEAD = frozenset({"fail", "noaddr"})
"""The flags of a node that takes no keys. One that has lost its address may never get `fail`."""


class CannotList(Error):
    """The server lacks a command that a slot read needs, or denies it to this user."""


def reading_slots(
    request: ReadSlots, wanted: KeyFilter, budget: Callable[[], int] = lambda: UNBOUNDED
) -> Errands[SlotsRead]:
    """The errands of one slot read. Raises `CannotList`, or an errand's error.

    `budget` gives the bytes that a reply may have at present.
    """
    try:
        read = yield from _list_everywhere(request, budget)
        if read.listings:
            (said,) = yield from from_all(Errand([request.node.address], witnessed=True))
            read = attrs.evolve(read, afterwards=[said.witness])
        return (yield from _with_types(read, wanted))
    except ServerError as error:
        if error.code in ("NOPERM", "ERR"):
            raise CannotList(str(error)) from error
        raise


def _list_everywhere(request: ReadSlots, budget: Callable[[], int]) -> Errands[SlotsRead]:
    # The keys of a slot that is half migrated may be on any of them.
    addresses = [node.address for node in (request.node, *request.others)]
    counts = [("CLUSTER", "COUNTKEYSINSLOT", slot) for slot in request.slots]
    answers = yield from from_all(Errand(addresses, counts, witnessed=False))
    sizes = dict.fromkeys(request.slots, 0)
    holders = []
    for address, replies in zip(addresses, answers, strict=True):
        for slot, reply in zip(request.slots, replies, strict=True):
            sizes[slot] = max(sizes[slot], expect(reply, int, address))
        if any(replies):
            holders.append(address)
    room, name_bytes = yield from _weigh(holders, sizes, budget)
    batch, oversized = choose_batch(sizes, room, name_bytes)
    if not batch:
        return SlotsRead(request, [], oversized=oversized)
    commands: list[Command] = [
        ("CLUSTER", "GETKEYSINSLOT", slot, MAX_LISTED_KEYS + 1) for slot in batch
    ]
    # SCAN is refused while a node loads its data, which a listing alone might not show.
    commands.append(("SCAN", 0, "COUNT", 1))
    listings: list[Listing] = []
    for group in request.others, [request.node], request.others:
        answers = yield from from_all(
            Errand([node.address for node in group], commands, witnessed=True)
        )
        for node, said in zip(group, answers, strict=True):
            keys = [parse_keys(reply, node.address) for reply in said.values[:-1]]
            known = _live_primaries(said)
            listings.append(Listing(said.witness, dict(zip(batch, keys, strict=True)), known))
    for listing in listings:
        oversized |= SlotSet.of(s for s in batch if len(listing.keys[s]) > MAX_LISTED_KEYS)
    return SlotsRead(request, listings, oversized=oversized)


def _weigh(
    addresses: Sequence[str], sizes: Mapping[int, int], budget: Callable[[], int]
) -> Errands[tuple[int, int]]:
    """From growing samples: how many keys a listing may have, and the bytes of a name."""
    listable = {slot: size for slot, size in sizes.items() if size <= MAX_LISTED_KEYS}
    room, name_bytes = FIRST_COUNT, 0
    while room < min(sum(listable.values()), MAX_LISTED_KEYS):
        commands = [("CLUSTER", "GETKEYSINSLOT", *each) for each in first_keys(listable, room)]
        answers = yield from from_all(Errand(addresses, commands, witnessed=False))
        weight = max(
            sum(weight_of(parse_keys(reply, address)) for reply in replies)
            for address, replies in zip(addresses, answers, strict=True)
        )
        sampled, room, name_bytes = room, next_count(room, weight, budget()), weight // room
        if room < sampled * GROWTH:
            break
    return min(room, MAX_LISTED_KEYS), name_bytes


def _live_primaries(said: Witnessed) -> frozenset[str]:
    peers = parse_peers(said.listing)
    return frozenset(peer.id for peer in peers if "master" in peer.flags and not peer.flags & _DEAD)


def _with_types(read: SlotsRead, wanted: KeyFilter) -> Errands[SlotsRead]:
    """The owner is asked first: where two nodes have a key of one name, its is the live one."""
    if not read.listings:
        return read
    slots = SlotSet.of(read.listings[0].keys) - read.oversized
    untyped = {
        key: holders
        for slot in slots
        for key, holders in holders_of(read, slot).items()
        if wanted.accepts_name(key)
    }
    marking = {each.witness.id for each in read.listings if each.witness.marked & slots}
    types, afterwards = {}, list(read.afterwards)
    for node in read.request.node, *(each for each in read.request.others if each.id in marking):
        answers = yield from _ask_types(node.address, list(untyped), wanted)
        for key, name in answers.items():
            if name == "none":
                untyped[key].discard(node.id)
            else:
                types[key] = name
                del untyped[key]
        if "none" in answers.values():
            (said,) = yield from from_all(Errand([node.address], witnessed=True))
            afterwards.append(said.witness)
    types.update({key: "none" for key, holders in untyped.items() if not holders})
    return attrs.evolve(read, types=types, afterwards=afterwards)


def _ask_types(address: str, keys: list[bytes], wanted: KeyFilter) -> Errands[dict[bytes, str]]:
    """Each key's type on this node. A key about which it will not say is left out."""
    types = {}
    for span in spans(keys, _TYPES_AT_ONCE):
        some = keys[span]
        commands = [command for key in some for command in (("ASKING",), ("TYPE", key))]
        (replies,) = yield from from_all(Errand([address], commands, witnessed=False))
        for key, asking, reply in zip(some, replies[::2], replies[1::2], strict=True):
            if not isinstance(reply, ServerError):
                types[key] = expect(reply, bytes, address).decode("latin-1")
            elif reply.code == "ASK":
                types[key] = "none"
            elif wanted.type:
                cause = asking if isinstance(asking, ServerError) else reply
                if isinstance(cause, AccessError) or not isinstance(cause, NodeError):
                    raise cause
    return types


def unlistable(request: ReadSlots) -> SlotsRead:
    """The observation after `CannotList`: the node's slots get another pass instead."""
    return SlotsRead(request, [], oversized=request.node.owned)
