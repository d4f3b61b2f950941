"""What a journal is called, and what it holds. Both are stored, so any later run must read them.

A journal is a hash in the slot of the indexes that it is about. Each field has a random name, and
its value is a `JournalEntry`.
"""

import functools
import itertools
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
_COLUMNS = "members", "keys", "values", "field_expiries_ms"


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


@attrs.frozen(kw_only=True, repr=False)
class JournalEntry:
    """Members that are out of their index for now. It is stored as a MessagePack map.

    Attributes:
        expiry_ms: When the index was to expire, in milliseconds since 1970, or 0 for never.
        grace_ms: How long to wait before the last look.
        template: The text around each `{member}`. If it is empty, `keys` has each member's key.
        values, field_expiries_ms: As in a `Removal`.
    """

    version: int = VERSION
    index: bytes
    type: bytes
    expiry_ms: int = 0
    grace_ms: int
    template: Sequence[bytes]
    members: list[bytes]
    keys: list[bytes]
    values: Sequence[bytes] = ()
    field_expiries_ms: Sequence[int] = ()

    @classmethod
    def asking_for(cls, dead: References, grace: float) -> Self:
        """What the script is sent. It fills in the rest, and drops the members that stay."""
        return cls(
            index=dead.index,
            type=dead.type.encode(),
            grace_ms=round(grace * 1000),
            template=dead.template,
            members=dead.members,
            keys=[] if dead.template else dead.keys,
        )

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Raises `ValueError` unless it is an entry of this version."""
        fields = msgpack.unpackb(packed, raw=True)
        if not isinstance(fields, dict) or fields.get(b"version") != VERSION:
            raise ValueError("not an entry of this version")
        try:
            return cls(**{name.decode(): value for name, value in fields.items()})
        except TypeError:
            raise ValueError("not the fields of an entry") from None

    def pack(self) -> bytes:
        # The servers' Lua knows no binary type, and takes any bytes as a string.
        return msgpack.packb(attrs.asdict(self, recurse=False), use_bin_type=False)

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
        kept = {name: list(itertools.compress(getattr(self, name), mask)) for name in _COLUMNS}
        return attrs.evolve(self, **kept)  # type: ignore[arg-type]
