"""The commands that read and write one key of a simulated node."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from ffscan.state import key_slot, matches
from ffscan.testing._model import Refusal, SimulatedServer, Value, World
from ffscan.testing._node_commands import options_of

_OVERHEAD = 50
_ANY_TYPE = ""
_SECONDS_PER = {b"EX": 1, b"PX": 0.001}


@attrs.frozen
class Key:
    """One key on the node that a command has reached."""

    world: World
    server: SimulatedServer
    name: bytes

    def peek(self, type: str = _ANY_TYPE) -> Value | None:
        """Its value, without counting that as a use."""
        value = self.server.keys.get(self.name)
        if value and value.has_expired(self.world.now):
            self.remove()
            return None
        if value and type not in (_ANY_TYPE, value.type):
            raise Refusal("WRONGTYPE Operation against a key holding the wrong kind of value")
        return value

    def read(self, type: str, default: Any = None) -> Any:
        value = self.peek(type)
        if value is None:
            return default
        value.used_at = self.world.now
        return value.content

    def write(self, type: str, content: Any, *, keep_ttl: bool = True) -> None:
        """A value is replaced and never changed, so a replica's copy keeps the old one."""
        if type != "string" and not content:
            self.remove()
            return
        old = self.peek()
        expires_at = old.expires_at if old and keep_ttl else None
        self.server.keys[self.name] = Value(type, content, expires_at, self.world.now)
        self.server.shard.offset += 1
        self.world.slots.setdefault(key_slot(self.name), self.name)

    def remove(self) -> None:
        self.server.keys.pop(self.name, None)
        self.server.shard.offset += 1
        if self.server.copy is None:  # A key that leaves only a copy is still on its primary.
            self.world.stable_keys.discard(self.name)


def _integer(word: bytes) -> int:
    if not re.fullmatch(rb"0|-?[1-9]\d{0,18}", word) or not -(2**63) <= int(word) < 2**63:
        raise Refusal("ERR value is not an integer or out of range")
    return int(word)


def _set(key: Key, text: bytes, *words: bytes) -> bytes:
    lives = options_of(b"SET", words, *_SECONDS_PER)
    if len(lives) > 1:
        raise Refusal("ERR syntax error")
    if any(_integer(amount) <= 0 for amount in lives.values()):
        raise Refusal("ERR invalid expire time in 'set' command")
    key.write("string", text, keep_ttl=False)
    for unit, amount in lives.items():
        _expire(_SECONDS_PER[unit], key, amount)
    return b"OK"


def _increment(key: Key, by: bytes) -> int:
    total = _integer(key.read("string", b"0")) + _integer(by)
    key.write("string", b"%d" % _integer(b"%d" % total))
    return total


def _delete(key: Key) -> int:
    if key.peek() is None:
        return 0
    key.remove()
    return 1


def _type(key: Key) -> bytes:
    value = key.peek()
    return value.type.encode() if value else b"none"


def _expire(unit: float, key: Key, amount: bytes) -> int:
    life, now = _integer(amount) * unit, key.world.now
    value = key.peek()
    if value is None or life <= 0:
        return _delete(key)
    key.server.keys[key.name] = attrs.evolve(value, expires_at=now + life, used_at=now)
    key.server.shard.offset += 1
    return 1


def _time_left(unit: float, key: Key) -> int:
    value = key.peek()
    if value is None:
        return -2
    return -1 if value.expires_at is None else round((value.expires_at - key.world.now) / unit)


def _size(key: Key, *words: bytes) -> int | None:
    """A rough size that grows with the value. It is no server's figure, and samples nothing."""
    options_of(b"MEMORY USAGE", words, b"SAMPLES")
    value = key.peek()
    if value is None:
        return None
    content = value.content
    parts = [content] if value.type == "string" else list(content)
    if value.type == "hash":
        parts += content.values()
    return _OVERHEAD + len(key.name) + sum(map(len, parts))


def _idle_time(key: Key) -> int | None:
    value = key.peek()
    return int(key.world.now - value.used_at) if value else None


def _add(type: str, key: Key, members: dict[bytes, Any]) -> int:
    if not members:
        raise Refusal("ERR wrong number of arguments")
    old = key.read(type, {})
    key.write(type, {**old, **members})
    return len(members.keys() - old.keys())


def _remove(type: str, key: Key, *members: bytes) -> int:
    if not members:
        raise Refusal("ERR wrong number of arguments")
    old = key.read(type, {})
    rest = {member: each for member, each in old.items() if member not in members}
    if len(rest) < len(old):
        key.write(type, rest)
    return len(old) - len(rest)


def _fields(key: Key, first: bytes, *others: bytes) -> list[bytes | None]:
    content = key.read("hash", {})
    return [content.get(field) for field in (first, *others)]


def _add_scored(key: Key, *words: bytes) -> int:
    scores = {member: float(score) for score, member in _pairs(words)}
    if any(map(math.isnan, scores.values())):
        raise Refusal("ERR value is not a valid float")
    return _add("zset", key, scores)


def _pairs(words: Iterable[bytes]) -> list[tuple[bytes, bytes]]:
    stream = iter(words)
    return list(zip(stream, stream, strict=True))


def _flat(type: str, content: dict[bytes, Any], members: Iterable[bytes]) -> list[bytes]:
    if type == "set":
        return list(members)
    return [part for member in members for part in (member, _text(content[member]))]


def _text(value: bytes | float | None) -> Any:
    return repr(value).removesuffix(".0").encode() if isinstance(value, float) else value


def _all(type: str, key: Key) -> list[bytes]:
    content = key.read(type, {})
    return _flat(type, content, content)


def _scan(type: str, key: Key, cursor: bytes, *words: bytes) -> list[Any]:
    command = type[0].upper().encode() + b"SCAN"
    content, options = key.read(type, {}), options_of(command, words, b"MATCH", b"COUNT")
    count = _integer(options.get(b"COUNT", b"10"))
    if count < 1 or not cursor.isdigit():
        raise Refusal("ERR syntax error")
    table = sorted((key.server.position(member), member) for member in content)
    ahead = [entry for entry in table if entry[0] >= int(cursor)]
    size = min(max(3, len(table) // 10), count)
    following = ahead[size][0] if len(ahead) > size else 0
    pattern = options.get(b"MATCH", b"*")
    members = [member for _, member in ahead[:size] if matches(pattern, member)]
    return [b"%d" % following, _flat(type, content, members)]


COMMANDS: dict[bytes, Callable[..., Any]] = {
    b"GET": lambda key: key.read("string"),
    b"SET": _set,
    b"INCR": lambda key: _increment(key, b"1"),
    b"INCRBY": _increment,
    b"DEL": _delete,
    b"UNLINK": _delete,
    b"EXISTS": lambda key: int(key.peek() is not None),
    b"TYPE": _type,
    b"EXPIRE": functools.partial(_expire, 1),
    b"PEXPIRE": functools.partial(_expire, 0.001),
    b"TTL": functools.partial(_time_left, 1),
    b"PTTL": functools.partial(_time_left, 0.001),
    b"MEMORY USAGE": _size,
    b"OBJECT IDLETIME": _idle_time,
    b"OBJECT REFCOUNT": lambda key: 1 if key.peek() else None,
    b"HSET": lambda key, *words: _add("hash", key, dict(_pairs(words))),
    b"HGET": lambda key, field: key.read("hash", {}).get(field),
    b"HMGET": _fields,
    b"HGETALL": functools.partial(_all, "hash"),
    b"HDEL": functools.partial(_remove, "hash"),
    b"HLEN": lambda key: len(key.read("hash", {})),
    b"HSCAN": functools.partial(_scan, "hash"),
    b"SADD": lambda key, *members: _add("set", key, dict.fromkeys(members)),
    b"SISMEMBER": lambda key, member: int(member in key.read("set", {})),
    b"SMEMBERS": functools.partial(_all, "set"),
    b"SREM": functools.partial(_remove, "set"),
    b"SCARD": lambda key: len(key.read("set", {})),
    b"SSCAN": functools.partial(_scan, "set"),
    b"ZADD": _add_scored,
    b"ZSCORE": lambda key, member: _text(key.read("zset", {}).get(member)),
    b"ZREM": functools.partial(_remove, "zset"),
    b"ZCARD": lambda key: len(key.read("zset", {})),
    b"ZSCAN": functools.partial(_scan, "zset"),
}
"""Each takes the key, and then the words that follow it."""

COUNTING = frozenset([b"DEL", b"UNLINK", b"EXISTS"])
"""These take any number of keys, and add up what each gives."""
WRITING = frozenset(
    b"SET INCR INCRBY DEL UNLINK EXPIRE PEXPIRE HSET HDEL SADD SREM ZADD ZREM".split()
)
