"""Whole keyspaces, in and out of a `Server` or `Cluster`.

`load` and `dump` use the shape that `ffscan._demo.executions` describes, which is also that of
the recorded cases: `dump` after `load` gives back what was loaded.
"""

import functools
import itertools

from ffscan._demo.executions import store as load
from tests.support.servers import SLOTS, slot_of

__all__ = ["all_keys", "dump", "fill", "keys_in_slot", "load", "tag_for", "with_now"]


def all_keys(deployment):
    """The keys of all primaries, as a set of bytes."""
    return {key for primary in deployment.primaries for key in primary.call("KEYS", "*")}


def fill(deployment, keys):
    """Store a string under each key, or under that many new ones. Returns a set of bytes."""
    if isinstance(keys, int):
        keys = (b"key:%d" % number for number in range(keys))
    keys = {key.encode() if isinstance(key, str) else key for key in keys}
    deployment.send(("SET", key, "x") for key in keys)
    return keys


def tag_for(slot):
    """A hash tag, braces included, that puts a key in this slot."""
    return _tags()[slot]


def keys_in_slot(slot, count):
    """Names for `fill`."""
    return [f"{tag_for(slot)}:{number}".encode() for number in range(count)]


def dump(deployment):
    """Bytes that are not UTF-8 come out as surrogate escapes."""
    keys = sorted(all_keys(deployment))
    kinds = _text(deployment.send(("TYPE", key) for key in keys))
    reads = [_READS[kind] for kind in kinds]
    replies = deployment.send(
        (name, key, *rest) for key, ((name, *rest), _) in zip(keys, reads, strict=True)
    )
    return {
        key: {"type": kind, "value": parse(reply)}
        for key, kind, (_, parse), reply in zip(
            _text(keys), kinds, reads, _text(replies), strict=True
        )
    }


def with_now(keyspace, now_ms):
    """A copy with the time in place of each `"$NOW"` among the hash values and scores."""

    def resolve(kind, value):
        if kind not in ("hash", "zset"):
            return value
        now = str(now_ms) if kind == "hash" else int(now_ms)
        return {name: now if each == "$NOW" else each for name, each in value.items()}

    return {
        key: {"type": entry["type"], "value": resolve(entry["type"], entry["value"])}
        for key, entry in keyspace.items()
    }


@functools.cache
def _tags():
    tags, numbers = {}, itertools.count()
    while len(tags) < SLOTS:
        tag = f"{{{next(numbers)}}}"
        tags.setdefault(slot_of(tag), tag)
    return tags


def _text(reply):
    if isinstance(reply, list):
        return [_text(each) for each in reply]
    return reply.decode(errors="surrogateescape")


def _pairs(flat):
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _scores(flat):
    scores = {member: float(score) for member, score in _pairs(flat).items()}
    return {member: int(score) if score.is_integer() else score for member, score in scores.items()}


_READS = {
    "string": (("GET",), str),
    "hash": (("HGETALL",), _pairs),
    "set": (("SMEMBERS",), sorted),
    "list": (("LRANGE", 0, -1), list),
    "zset": (("ZRANGE", 0, -1, "WITHSCORES"), _scores),
    "stream": (("XRANGE", "-", "+"), lambda entries: [[id, _pairs(f)] for id, f in entries]),
}
