"""A state as text: `ffs<version>.` and then URL-safe base64 of a checksum and deflated JSON.

Tokens outlive releases. Never change what a version means: add one, and keep reading the old.
Version 2 adds the shard as a last field, and version 3 a job's work, what has been assumed, further
patterns and those to exclude. A state is written in the lowest version that holds it.
"""

import base64
import hashlib
import json
import re
import zlib
from typing import Any

import attrs

from ffscan._errors import TokenError
from ffscan.state._filter import KeyFilter, stored_pattern
from ffscan.state._model import (
    UNSHARDED,
    Doubt,
    Origin,
    Pass,
    Replica,
    ScanState,
    Work,
    slots_of_shard,
)
from ffscan.state._slots import ALL_SLOTS, Slots, SlotSet
from ffscan.state._topology import Assumption, Node

VERSION = 3
MAX_TOKEN_LENGTH = 1 << 20
_MAX_JSON_BYTES = 16 << 20
_CHECKSUM_BYTES = 6
_LACKING: dict[int, list[Any]] = {1: [UNSHARDED, None, [], [], []], 2: [None, [], [], []], 3: []}
"""The last fields, as they are for a version that does not have them."""


def encode(state: ScanState) -> str:
    match, *further = _texts(state.filter.patterns) or [None]
    origin = state.origin
    sets = state.slots.done, state.gaps, state.dropped, state.oversized, state.replica_slots
    fields: list[Any] = [
        match,
        state.filter.type,
        [_hex(slots) for slots in sets],
        [_pass_fields(each) for each in state.passes],
        state.trust_cursors,
        state.survey_due,
        origin and [origin.cluster, origin.db, sorted(origin.ids)],
    ]
    version = 1
    if state.work or state.assumed or further or state.filter.exclude:
        version = 3
        names = sorted(each.name for each in state.assumed)
        fields += [state.shard, state.work and _work_fields(state.work), names]
        fields += [further, _texts(state.filter.exclude)]
    elif state.shard != UNSHARDED:
        version = 2
        fields.append(state.shard)
    return _seal(zlib.compress(json.dumps(fields, separators=(",", ":")).encode()), version)


def decode(token: str) -> ScanState:
    if not isinstance(token, str):
        raise TokenError(f"a scan token is text, not {type(token).__name__}")
    if len(token) > MAX_TOKEN_LENGTH:
        raise _refusal(f"is oversized (over {MAX_TOKEN_LENGTH:,} characters)")
    token = token.strip()
    if re.match(r"ffm[0-9]+\.", token):
        raise TokenError("this is the token of a walk through one key; give it to scan_members")
    parts = re.fullmatch(r"ffs([1-9][0-9]{0,5})\.(.*)", token, re.DOTALL)
    if not parts:
        raise _refusal("does not start like one, so it is cut short, altered or something else")
    version = int(parts[1])
    if version > VERSION:
        raise TokenError(
            f"the scan token has format version {parts[1]}, from a newer ffscan; "
            "upgrade ffscan, or start a new scan"
        )
    try:
        body = base64.urlsafe_b64decode(parts[2] + "==")[_CHECKSUM_BYTES:]
        if _seal(body, version) != token:
            raise ValueError("checksum")
        fields = json.loads(zlib.decompressobj().decompress(body, _MAX_JSON_BYTES))
        return _state(*fields, *_LACKING[version])
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError, zlib.error):
        raise _refusal("is cut short or altered") from None


def _refusal(reason: str) -> TokenError:
    return TokenError(f"the scan token {reason}; use an intact copy, or start a new scan")


def _seal(body: bytes, version: int = 1) -> str:
    checksum = hashlib.blake2b(body, digest_size=_CHECKSUM_BYTES).digest()
    return f"ffs{version}." + base64.urlsafe_b64encode(checksum + body).decode().rstrip("=")


def _texts(patterns: tuple[bytes, ...]) -> list[Any]:
    return [each.decode("latin-1") for each in patterns]


def _hex(slots: SlotSet) -> str:
    return f"{slots.bits:x}"


def _slots(digits: str) -> SlotSet:
    return SlotSet(int(digits, 16)) & ALL_SLOTS


def _pass_fields(each: Pass) -> list[Any]:
    doubt = each.doubt
    return [
        each.node,
        each.process,
        each.epoch,
        _hex(each.slots),
        each.cursor,
        _hex(each.read),
        sorted(each.shard),
        each.slot_cursors if each.landmarks is None else sorted(each.landmarks),
        each.replica and attrs.astuple(each.replica),
        each.sent,
        doubt and [_hex(doubt.slots), doubt.arrivals, doubt.first, doubt.last],
        *([each.repeats] if each.repeats else []),
    ]


def _pass(*fields: Any) -> Pass:
    node, process, epoch, slots, cursor, read, shard, order, replica, sent, doubt, *rest = fields
    landmarks = frozenset(order) if isinstance(order, list) else None
    if replica:
        replica = Replica(id=replica[0], process=replica[1])
    if doubt:
        doubt = Doubt(slots=_slots(doubt[0]), arrivals=doubt[1], first=doubt[2], last=doubt[3])
    return Pass(
        node=node,
        process=process,
        epoch=epoch,
        slots=_slots(slots),
        cursor=cursor,
        read=_slots(read),
        shard=frozenset(shard),
        slot_cursors=landmarks is not None or bool(order),
        landmarks=landmarks,
        replica=replica,
        sent=sent,
        doubt=doubt,
        repeats=rest[0] if rest else 0,
    )


def _work_fields(work: Work) -> list[Any]:
    since = [
        [n.id, n.process, n.stream, n.epoch, n.sent, n.received, _hex(n.owned)] for n in work.since
    ]
    flags = work.writes, work.has_same_primaries, work.is_done
    return [since, _hex(work.gone), _hex(work.roamed), *flags, work.place, work.listed]


def _work(*fields: Any) -> Work:
    since, gone, roamed, writes, has_same_primaries, is_done, place, listed = fields
    return Work(
        since=tuple(_primary(*each) for each in since),
        writes=writes,
        gone=_slots(gone),
        roamed=_slots(roamed),
        has_same_primaries=has_same_primaries,
        is_done=is_done,
        place=place,
        listed=listed,
    )


def _primary(*fields: Any) -> Node:
    id, process, stream, epoch, sent, received, owned = fields
    counts = {"epoch": epoch, "sent": sent, "received": received}
    return Node(id=id, process=process, stream=stream, owned=_slots(owned), **counts)


def _is_founded(current: Pass) -> bool:
    """A pass of ffscan 0.1.0 took slot order on trust. Such a one is begun again."""
    return not current.slot_cursors or current.landmarks is not None


def _state(*fields: Any) -> ScanState:
    match, type_name, sets, passes, trust_cursors, survey_due, origin, *later = fields
    shard, work, assumed, further, exclude = later
    patterns = None if match is None else map(stored_pattern, [match, *further])
    slots_of_shard(shard)  # Refuses one that does not exist.
    done, skipped, dropped, oversized, replica_slots = map(_slots, sets)
    if origin:
        cluster, db, ids = origin
        origin = Origin(cluster=cluster, db=db, ids=frozenset(ids))
    return ScanState(
        filter=KeyFilter(patterns, type_name, exclude=map(stored_pattern, exclude)),
        slots=Slots(done, skipped),
        passes=tuple(filter(_is_founded, (_pass(*each) for each in passes))),
        dropped=dropped,
        oversized=oversized,
        replica_slots=replica_slots,
        trust_cursors=trust_cursors,
        survey_due=survey_due,
        origin=origin,
        shard=tuple(shard),
        work=work and _work(*work),
        assumed=frozenset(Assumption[name] for name in assumed),
    )
