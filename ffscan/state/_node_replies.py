"""Parsing what nodes say about themselves and each other. A malformed reply raises."""

import functools
import re
from collections.abc import Iterable

import attrs

from ffscan._text import printable
from ffscan.state._replies import MalformedReplyError, parse_number
from ffscan.state._slots import ALL_SLOTS, NO_SLOTS, SlotSet
from ffscan.state._topology import Node

STANDALONE = "standalone"
"""The id of a server that is no cluster."""

_SLOT_COMMANDS = (
    b"cmdstat_cluster|setslot",
    b"cmdstat_cluster|delslots",
    b"cmdstat_cluster|delslotsrange",
)

# id, address, flags, primary, (ping,) pong, epoch, (link,) slots
_LINE = re.compile(
    rb"^(\w+) (\S+) (\S+) (\S+) -?\d+ (\d{1,20}) (\d{1,20}) \w+ ?(.*?)\r?$", re.MULTILINE
)


@attrs.frozen
class Peer:
    """A node as some node lists it. Good for finding it, and for nothing that earns credit."""

    id: str
    hosts: tuple[str, ...]
    """Its announced host name and IP, as far as it has them."""
    port: int
    flags: frozenset[str]
    epoch: int
    slots: SlotSet
    follows: str | None = None
    """A replica's primary. None for a primary."""


def info_field(info: bytes, name: bytes) -> str:
    """One value from a reply to INFO, or "" if it is not there."""
    return printable(_raw_field(info, name))


def parse_peers(listing: bytes) -> set[Peer]:
    """The nodes in a reply to CLUSTER NODES."""
    return {
        _peer(id, address, flags, follows, epoch, slots)
        for id, address, flags, follows, _, epoch, slots in _LINE.findall(listing)
    }


def last_heard(listing: bytes) -> dict[str, int]:
    """When, in milliseconds, the cluster last had a pong from each node."""
    return {line[0].decode(): int(line[4]) for line in _LINE.findall(listing)}


def parse_node(address: str, socket: str, listing: bytes, health: bytes, info: bytes) -> Node:
    """A node's word about itself, from CLUSTER NODES, CLUSTER INFO and INFO.

    `listing`, `health` and `info` are those three replies, from one transaction. `info` joins the
    sections `server`, `replication` and `commandstats`. Where it is empty, `socket` stands in for
    the process: "~" and a name that no other connection ever has.
    Raises `ServerError` for a malformed reply.
    """
    mark = listing.find(b" myself,")
    line = _LINE.match(listing, listing.rfind(b"\n", 0, mark) + 1) if mark >= 0 else None
    if not line:
        raise MalformedReplyError("CLUSTER NODES without a line for the node itself")
    id, follows, epoch, slots = line.group(1, 4, 6, 7)
    owned, migrating, importing = _own_slots(slots)
    primary = None if follows == b"-" else follows.decode("latin-1")
    # The witness's own CLUSTER NODES has been counted, unless such commands are kept out of sight.
    counts_moves = b"cmdstat_cluster" in info
    # Redis 6.2 has one count for all CLUSTER commands, and every witness raises it.
    counts_marks = counts_moves and not _calls(info, b"cmdstat_cluster")
    offset = _raw_field(info, b"slave_repl_offset") or _raw_field(info, b"master_repl_offset")
    return Node(
        id=id.decode(),
        address=address,
        process=info_field(info, b"run_id") or socket,
        epoch=int(epoch),
        ok=b"cluster_state:ok" in health or _only_lacks_coverage(parse_peers(listing)),
        owned=owned,
        migrating=migrating,
        importing=importing,
        targets=_targets(slots),
        slot_cursors=_may_have_slot_cursors(
            _raw_field(info, b"valkey_version"), _raw_field(info, b"redis_version")
        ),
        follows=primary,
        mirrored=_mirrored(primary, listing, info) if primary else NO_SLOTS,
        offset=parse_number(offset or b"0"),
        stream=info_field(info, b"master_replid"),
        sent=_calls(info, b"cmdstat_migrate"),
        received=_calls(info, b"cmdstat_restore-asking"),  # what MIGRATE runs on its target
        setslots=sum(_calls(info, name) for name in _SLOT_COMMANDS) if counts_marks else None,
        counts_moves=counts_moves,
    )


def standalone_node(address: str, socket: str, info: bytes) -> Node:
    """A server that is no cluster, as one node that owns every slot."""
    process = info_field(info, b"run_id") or socket
    stream = f"{info_field(info, b'role')} {info_field(info, b'master_replid')}".strip()
    return Node(id=STANDALONE, address=address, process=process, stream=stream, owned=ALL_SLOTS)


def role_of(server: Node) -> str:
    """A standalone server's role in INFO's words, `master` or `slave`. Empty if it does not say."""
    return server.stream.partition(" ")[0]


@functools.lru_cache(maxsize=1024)
def _own_slots(slots: bytes) -> tuple[SlotSet, SlotSet, SlotSet]:
    """Those that a node owns, is migrating and is importing."""
    return _owned(slots), _marked(slots, b"->-"), _marked(slots, b"-<-")


@functools.lru_cache(maxsize=1024)
def _targets(slots: bytes) -> frozenset[tuple[int, str]]:
    marks = re.findall(rb"\[(\d+)->-(\w+)", slots)
    return frozenset((_slot(slot), id.decode()) for slot, id in marks)


@functools.lru_cache(maxsize=16)
def _may_have_slot_cursors(valkey_version: bytes, redis_version: bytes) -> bool:
    """The layout is internal, so it is not assumed of versions that nobody has checked."""
    version = tuple(map(int, re.findall(rb"\d{1,9}", valkey_version or redis_version)[:2]))
    return (8, 0) <= version < (10, 0) if valkey_version else (7, 4) <= version < (9, 0)


def _raw_field(info: bytes, name: bytes) -> bytes:
    info = b"\n" + info
    start = info.find(b"\n%s:" % name)
    return info[start + len(name) + 2 : info.find(b"\r", start)] if start >= 0 else b""


def _calls(info: bytes, command: bytes) -> int:
    found = re.match(rb"calls=(\d+)", _raw_field(info, command))
    return parse_number(found[1]) if found else 0


def _mirrored(primary: str, listing: bytes, info: bytes) -> SlotSet:
    synced = b"master_link_status:up" in info and b"master_sync_in_progress:0" in info
    leaders = (peer for peer in parse_peers(listing) if peer.id == primary) if synced else ()
    return SlotSet.union(peer.slots for peer in leaders)


def _only_lacks_coverage(peers: Iterable[Peer]) -> bool:
    """Whether a node in state fail would be ok but for `cluster-require-full-coverage`.

    It is then in touch with the majority, and as sure of its own slots as ever.
    """
    owners = [peer for peer in peers if peer.slots]
    in_touch = [peer for peer in owners if not peer.flags & {"fail", "fail?"}]
    served = SlotSet.union(peer.slots for peer in owners if "fail" not in peer.flags)
    return served != ALL_SLOTS and 2 * len(in_touch) > len(owners)


@functools.lru_cache(maxsize=4096)
def _peer(
    id: bytes, address: bytes, flags: bytes, follows: bytes, epoch: bytes, slots: bytes
) -> Peer:
    parts = re.match(
        r"([\w:.%-]*):([0-9]{1,5})(?!\d)(?:@\d+)?(?:,([\w.-]*)(?![^,]))?", address.decode("latin-1")
    )
    if not parts or int(parts[2]) > 65535:
        raise MalformedReplyError("an unreadable address in CLUSTER NODES")
    return Peer(
        id=id.decode(),
        hosts=tuple(filter(None, (parts[3], parts[1]))),
        port=int(parts[2]),
        flags=frozenset(flags.decode("latin-1").split(",")),
        epoch=int(epoch),
        slots=_owned(slots),
        follows=None if follows == b"-" else follows.decode("latin-1"),
    )


def _owned(slots: bytes) -> SlotSet:
    runs = re.findall(rb"(?<!\S)(\d{1,5})(?:-(\d{1,5}))?(?!\S)", slots)
    spans = [(_slot(first), _slot(last or first)) for first, last in runs]
    if any(first > last for first, last in spans):
        raise MalformedReplyError("a range of slots that runs backwards")
    return SlotSet.union(SlotSet.span(first, last + 1) for first, last in spans)


def _marked(slots: bytes, arrow: bytes) -> SlotSet:
    return SlotSet.of(map(_slot, re.findall(rb"\[(\d+)" + arrow, slots)))


def _slot(digits: bytes) -> int:
    slot = parse_number(digits)
    if slot >= len(ALL_SLOTS):
        raise MalformedReplyError(f"slot {slot}, which does not exist")
    return slot
