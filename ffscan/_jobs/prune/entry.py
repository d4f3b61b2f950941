"""What a journal is called, and what it holds. Both are stored, so any later run must read them.

A journal is a hash in the slot of the indexes that it is about. Each field has a random name, and
its value is a `JournalEntry`.
"""

import functools
import itertools
import operator
from collections.abc import Container, Sequence
from typing import Self

import attrs
import msgpack

from ffscan._jobs.backup.members import Removal
from ffscan._jobs.prune.target import References, keys_by_template
from ffscan.state._slots import SLOT_COUNT, checksums, key_slot

JOURNAL = b"ffscan:pruning"
VERSION = 1
_ENOUGH_TAGS = 110_000
"""Every slot is that of some number below this."""


@functools.cache
def journals(*, cluster: bool) -> Sequence[bytes]:
    """On a cluster there is one for each slot, tagged with the lowest number that hashes to it."""
    if not cluster:
        return [JOURNAL]
    tags = [b"%d" % number for number in reversed(range(_ENOUGH_TAGS))]
    lowest = {each % SLOT_COUNT: tag for each, tag in zip(checksums(tags), tags, strict=True)}
    return [b"%b:{%b}" % (JOURNAL, lowest[slot]) for slot in range(SLOT_COUNT)]


def journal_of(index: bytes, *, cluster: bool) -> bytes:
    return journals(cluster=cluster)[key_slot(index) if cluster else 0]


def is_journal(key: bytes) -> bool:
    return key == JOURNAL or key.startswith(JOURNAL + b":{")


@attrs.frozen(repr=False)
class JournalEntry:
    """Members that are out of their index for now. It is stored as a MessagePack map.

    Attributes:
        expiry_ms: When the index was to expire, in milliseconds since 1970, or 0 for never.
        grace_ms: How long to wait before the last look.
        template: The text around each `{member}`. If it is empty, `keys` has each member's key.
        values, field_expiries_ms: As in a `Removal`.
    """

    version: int
    index: bytes
    type: bytes
    expiry_ms: int
    grace_ms: int
    template: Sequence[bytes]
    members: list[bytes]
    keys: list[bytes]
    values: Sequence[bytes]
    field_expiries_ms: Sequence[int]

    @classmethod
    def asking_for(cls, dead: References, grace: float) -> Self:
        """What the script is sent. It fills in the rest, and drops the members that stay."""
        return cls(
            version=VERSION,
            index=dead.index,
            type=dead.type.encode(),
            expiry_ms=0,
            grace_ms=round(grace * 1000),
            template=dead.template,
            members=dead.members,
            keys=[] if dead.template else dead.keys,
            values=(),
            field_expiries_ms=(),
        )

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Raises `ValueError` unless it is an entry of this version."""
        fields = msgpack.unpackb(packed, raw=True)
        if not isinstance(fields, dict) or fields.get(b"version") != VERSION:
            raise ValueError("not an entry of this version")
        try:
            return cls(*_stored_fields(fields))
        except KeyError:
            raise ValueError("not the fields of an entry") from None

    def pack(self) -> bytes:
        # The servers' Lua knows no binary type, and takes any bytes as a string.
        return msgpack.packb(dict(zip(_NAMES, _fields(self), strict=True)), use_bin_type=False)

    def references(self) -> References:
        keys = keys_by_template(self.template, self.members) if self.template else self.keys
        return References(self.index, self.type.decode(), self.members, keys, self.template)

    def removal(self) -> Removal:
        columns = self.members, self.values, self.field_expiries_ms
        return Removal(self.index, self.type.decode(), self.expiry_ms, *columns)

    def only(self, members: Container[bytes]) -> Self:
        return self._where(list(map(members.__contains__, self.members)) if members else [])

    def without(self, members: Container[bytes]) -> Self:
        return self._where([each not in members for each in self.members]) if members else self

    def _where(self, mask: list[bool]) -> Self:
        fields = _fields(self)
        kept = [list(itertools.compress(each, mask)) for each in fields[-_COLUMNS:]]
        return type(self)(*fields[:-_COLUMNS], *kept)


# An entry is made several times for each index, and by keyword that would take most of the time.
_NAMES = list(attrs.fields_dict(JournalEntry))
_fields = operator.attrgetter(*_NAMES)
_stored_fields = operator.itemgetter(*map(str.encode, _NAMES))
_COLUMNS = 4
"""So many of the last fields have an item for each member."""
