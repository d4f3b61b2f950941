"""Twins in Python of the scripts with which ffscan deletes, expires, restores and prunes."""

import hashlib
import itertools
import marshal
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from ffscan._jobs.backup.format import KEY_HEAD, RecordKind
from ffscan._jobs.backup.payloads import fingerprint
from ffscan._jobs.backup.restore import RESTORE
from ffscan._jobs.backup.result import Fate
from ffscan._jobs.cleaning.saving import Reply
from ffscan._jobs.cleaning.writes import CHANGE
from ffscan._jobs.prune import journal
from ffscan._jobs.prune.entry import JournalEntry
from ffscan._keyspace.writer import Outcome
from ffscan.testing._data_commands import COMMANDS, Key
from ffscan.testing._model import Value


def _dump(value: Value) -> tuple[int, bytes]:
    """Its expiry in milliseconds, and a payload that only the simulator reads."""
    return round((value.expires_at or 0) * 1000), marshal.dumps((value.type, value.content), 2)


def _change(key: Key, options: list[bytes], *row: bytes) -> Any:
    type, larger_than, least, most, stream, max_size, room, *usual, _ = options
    life, no_ttl, saved = *row, *(*usual, b"")[len(row) :]
    value, ttl = key.peek(), COMMANDS[b"PTTL"](key)
    if value is None or (life != b"0" and 0 <= ttl <= int(life)):
        return Outcome.ALREADY_SO.value
    size, idle = COMMANDS[b"MEMORY USAGE"](key), COMMANDS[b"OBJECT IDLETIME"](key)
    is_vouched_for = key.server.shard.stream.startswith(stream.decode())
    unfit = (
        no_ttl and ttl >= 0,
        type and value.type.encode() != type,
        least and not (is_vouched_for and float(least) <= idle <= float(most)),
        larger_than and size <= float(larger_than),
    )
    if any(unfit):
        return Outcome.UNFIT.value
    if max_size:
        expiry, payload = _dump(value)
        content = struct.pack(">d", expiry) + payload
        if room:
            fits = size <= int(max_size)
            return struct.pack(">d", size) + content if fits else Reply.TOO_LARGE.value
        if hashlib.sha1(content, usedforsecurity=False).hexdigest().encode() != saved:
            return Reply.DIFFERENT.value
    return COMMANDS[b"UNLINK"](key) if life == b"0" else COMMANDS[b"PEXPIRE"](key, life)


def _restore(key: Key, options: list[bytes], kind: bytes, body: bytes) -> int:
    replace, dry_run = map(int, options)
    (_, expiry), payload = KEY_HEAD.unpack_from(body), body[KEY_HEAD.size :]
    if 0 < expiry <= key.world.now * 1000:
        return Fate.EXPIRED.value
    if value := key.peek():
        ends, present = _dump(value)
        is_same = payload == (fingerprint(present) if dry_run else present)
        if is_same and ends == expiry:
            return Fate.SAME.value
        was_shortened = int(kind) == RecordKind.GIVEN_TTL and 0 < ends < (expiry or math.inf)
        if not (replace or (is_same and was_shortened)):
            return Fate.NEWER.value
    if not dry_run:
        type, content = marshal.loads(payload)
        key.write(type, content)
        key.server.keys[key.name] = Value(type, content, expiry / 1000 or None, key.world.now)
    return Fate.RESTORED.value


def _move_members(
    index: Key, options: list[bytes], name: bytes, id: bytes, is_within_reach: bytes, packed: bytes
) -> Any:
    entry, its_journal = JournalEntry.unpack(packed), attrs.evolve(index, name=name)
    if options != [b"remove"]:
        _put_back(index, entry)
        return 0 if name == index.name else COMMANDS[b"HDEL"](its_journal, id)
    if written := COMMANDS[b"HGET"](its_journal, id):
        return written
    value, named = index.peek(), entry.references()
    if value is None or value.type != named.type:
        return journal.Miss.GONE.value
    if is_within_reach == b"1":
        named = named.not_naming({k for k in named.keys if attrs.evolve(index, name=k).peek()})
    entry = entry.only(value.content.keys() & named.members)
    if not entry.members:
        return journal.Miss.NOTHING.value
    read = COMMANDS[b"ZSCORE" if value.type == "zset" else b"HGET"]
    values = [] if value.type == "set" else [read(index, each) for each in entry.members]
    written = attrs.evolve(entry, expiry_ms=_dump(value)[0], values=values).pack()
    COMMANDS[b"HSET"](its_journal, id, written)
    COMMANDS[{"set": b"SREM", "zset": b"ZREM", "hash": b"HDEL"}[value.type]](index, *entry.members)
    return written


def _put_back(index: Key, entry: JournalEntry) -> None:
    value, type = index.peek(), entry.type.decode()
    if value.type != type if value else 0 < entry.expiry_ms <= index.world.now * 1000:
        return
    values = map(float, entry.values) if type == "zset" else entry.values
    content = dict(itertools.zip_longest(entry.members, values))
    index.write(type, content | (value.content if value else {}))
    if entry.expiry_ms and not value:
        left = max(1, round(entry.expiry_ms - index.world.now * 1000))
        COMMANDS[b"PEXPIRE"](index, b"%d" % left)


class Twin(NamedTuple):
    options: int
    """How many words of ARGV come before the rows."""
    width: int | None
    """How many words a row has. None if the last option tells."""
    handle: Callable[..., Any]
    """Takes a row's key, the options, and the rest of the row."""
    keys: int = 1
    """How many of a row's first words are keys."""


TWINS = {
    CHANGE.digest: Twin(10, None, _change),
    RESTORE.digest: Twin(2, 3, _restore),
    journal.SCRIPT.digest: Twin(1, 5, _move_members, keys=2),
}
