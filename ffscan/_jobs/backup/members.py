"""The records in which a backup holds the members that were taken out of an index."""

import struct
from collections.abc import Iterable, Iterator, Sequence

import attrs

from ffscan._jobs.backup.file import BackupFile
from ffscan._jobs.backup.format import KEY_HEAD, RecordKind
from ffscan.state._budget import spans

_TYPES = ("set", "zset", "hash")
"""A type is stored as its place here."""
_MEMBER = struct.Struct(">IId")
"""The lengths of the member and of its value, which both follow, and the field's expiry."""
_FIRST_MEMBER = KEY_HEAD.size + 1
_PER_MEMBER = 64
"""About the bytes that a member takes in a large index, beside its name and its value."""
_MEMBERS_PER_RECORD = 500
BYTES_PER_CALL = 1 << 16
"""One call puts whole records back, member by member, and must not hold up the server."""


@attrs.frozen
class Removal:
    """Members that were taken out of one index, as they were at that moment.

    Attributes:
        type: `"set"`, `"zset"` or `"hash"`.
        expiry_ms: When the index was to expire, in milliseconds since 1970, or 0 for never.
        values: For each member, its score as the server spells it, or its value. Empty for a set.
        field_expiries_ms: For each field of a hash, like `expiry_ms`. Empty if none has one.
    """

    index: bytes
    type: str
    expiry_ms: int
    members: Sequence[bytes] = attrs.field(repr=False)
    values: Sequence[bytes] = attrs.field(default=(), repr=False)
    field_expiries_ms: Sequence[int] = attrs.field(default=(), repr=False)


async def save_members(file: BackupFile, db: int, removals: Iterable[Removal]) -> None:
    """Returns once they are on disk, after one sync. Raises `BackupError` if they may not be."""
    if bodies := [(each.index, body) for each in removals for body in _bodies(each)]:
        await file.add(RecordKind.PRUNED, db, bodies)


def _bodies(removal: Removal) -> Iterator[bytes]:
    count, pack = len(removal.members), _MEMBER.pack
    values, expiries = removal.values or [b""] * count, removal.field_expiries_ms or [0] * count
    rows = zip(removal.members, values, expiries, strict=True)
    packed = [pack(len(name), len(value), ends) + name + value for name, value, ends in rows]
    for span in spans(packed, _MEMBERS_PER_RECORD, BYTES_PER_CALL):
        data = b"".join(some := packed[span])
        size = len(data) + len(some) * (_PER_MEMBER - _MEMBER.size)
        yield KEY_HEAD.pack(size, removal.expiry_ms) + bytes([_TYPES.index(removal.type)]) + data


def members_in(body: bytes) -> list[bytes]:
    members, position = [], _FIRST_MEMBER
    while position < len(body):
        length, value_length, _ = _MEMBER.unpack_from(body, position)
        position += _MEMBER.size
        members.append(body[position : position + length])
        position += length + value_length
    return members
