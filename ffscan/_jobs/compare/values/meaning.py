"""What counts as the same value or expiry, whatever its encoding. Nothing here reads a server.

A description names fields, groups, ids, places and lengths. It never quotes a string, an item, a
member or a score, since those may be secret.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ffscan._jobs.compare.values.observation import Mismatch
from ffscan._text import plural, printable

NO_TTL, ABSENT = -1, -2
"""Replies to PTTL and HPTTL."""
_FLEETING_MS = 5000

_FIRST_BYTES = {
    "string": [0],
    "list": [1, 10, 14, 18],
    "set": [2, 11, 20],
    "zset": [3, 5, 12, 17],
    "hash": [4, 9, 13, 16],
    "stream": [15, 19, 21],
}
TYPE_OF_PAYLOAD = {byte: type for type, some in _FIRST_BYTES.items() for byte in some}
"""By a payload's first byte, where all servers agree on it. Such a hash has no field TTLs."""
_MODULE = 7
_TRAILER = 10
"""A payload ends in the server's RDB version and a checksum."""
_UNITS = {"string": "byte", "list": "item", "set": "member", "zset": "member", "hash": "field"}
_LONGEST_NAME = 60


class Disparity(NamedTuple):
    """How a key that both sides have differs, with a digest of what each side showed."""

    kind: Mismatch
    detail: str
    digests: tuple[int, int] = (0, 0)


CHANGED = Disparity("changing", "it was replaced or removed while it was read")


class StreamContent(NamedTuple):
    """A stream or a part of it, without what reads and clocks change or only some versions have.

    Delivery counts, and consumers with nothing pending, are left out: a replica is not told of all.
    """

    last_id: bytes = b""
    groups: Mapping[bytes, bytes] = {}
    """The id that was last delivered to each."""
    entries: Sequence[Any] = ()
    pending: Sequence[tuple[bytes, bytes, bytes]] = ()
    """The group, the entry's id and the consumer."""


def unequal_payloads(first: Sequence[bytes | None], second: Sequence[bytes | None]) -> list[int]:
    """The places where replies to DUMP do not prove equal values. They may be equal even so."""
    if first == second:
        return []
    return [
        place
        for place, (one, other) in enumerate(zip(first, second, strict=True))
        if one != other
        and not (
            one
            and other
            and one[:-_TRAILER] == other[:-_TRAILER]
            and (one[0] in TYPE_OF_PAYLOAD or one[0] == _MODULE)
        )
    ]


def are_plainly_equal(type: str, first: Any, second: Any) -> bool:
    """A quick test of two whole values for what `content_of` would show. False proves nothing."""
    if first == second:
        return True
    if type == "zset" and first[::2] == second[::2]:
        return [*map(float, first[1::2])] == [*map(float, second[1::2])]
    return type == "set" and {*first} == {*second}


def content_of(type: str, reply: Any) -> Any:
    """From the reply that has a whole value: something that is equal if the meaning is."""
    match type:
        case "set":
            return dict.fromkeys(reply, 1)
        case "hash":
            return _named(reply)
        case "zset":  # Adding zero turns -0 into 0, as some encodings do.
            return {member: float(score) + 0.0 for member, score in _named(reply).items()}
        case "stream":
            info = _named(reply)
            pending = [
                (group[b"name"], id, consumer)
                for group in map(_named, info[b"groups"])
                for id, consumer, *_ in group[b"pending"]
            ]
            head = stream_head(reply, info[b"groups"])
            return head._replace(entries=info[b"entries"], pending=pending)
    return reply


def stream_head(info: list[Any], groups: list[Any]) -> StreamContent:
    """From the replies to XINFO STREAM and XINFO GROUPS."""
    delivered = {group[b"name"]: group[b"last-delivered-id"] for group in map(_named, groups)}
    return StreamContent(_named(info)[b"last-generated-id"], delivered)


def disparity(type: str, first: Any, second: Any, start: int = 0) -> Disparity | None:
    """How two contents differ, if they do. Pieces of a string or a list begin at `start`."""
    if first == second:
        return None
    if type == "stream":
        detail = _in_streams(first, second)
    elif isinstance(first, dict):
        # The digests are of one member, so they depend neither on busy ones nor on a page's end.
        name, alone = _least_unequal(first, second)
        first, second = (name, first.get(name)), (name, second.get(name))
        detail = f"a member {alone or 'has another score'}"
        if type == "hash":
            detail = f"field {quoted(name)} {alone or 'differs'}"
    elif len(first) != len(second):
        detail = in_lengths(type, start + len(first), start + len(second))
    else:
        detail = f"{_UNITS[type]} {start + _first_unequal(first, second)} differs"
    return Disparity("value", detail, (digest(first), digest(second)))


def of_types(first: str, second: str) -> Disparity | None:
    """What follows from the replies to TYPE alone, if anything does."""
    if "none" in (first, second):
        return CHANGED
    if first != second:
        return Disparity("type", f"{first} against {second}")
    if first not in _FIRST_BYTES:
        return Disparity("unchecked", f"a module's type, {first}, without equal dumps to go by")
    return None


def in_lengths(type: str, first: int, second: int) -> str:
    return f"{plural(first, _UNITS[type])} against {second:,}"


def in_ttls(first_ms: int, second_ms: int) -> str:
    words = ["none" if ms < 0 else f"{ms / 1000:,.1f} s" for ms in (first_ms, second_ms)]
    return f"a TTL of {words[0]} against {words[1]}".replace("a TTL of none", "no TTL")


def unequal_ttls(
    first: Sequence[int], second: Sequence[int], shift_ms: int, slack_ms: int
) -> list[int]:
    """The places where both have a TTL and `first + shift_ms` is not near `second`, or one has."""
    least, most = shift_ms - slack_ms, shift_ms + slack_ms
    return [
        place
        for place, (one, other) in enumerate(zip(first, second, strict=True))
        if (
            not least <= other - one <= most
            if one >= 0 and other >= 0
            else one != other and ABSENT not in (one, other)
        )
    ]


def is_about_to_expire(left_ms: float, tolerance_ms: float) -> bool:
    """Whether the other side may lack a key or field. A wide tolerance excuses no lost data."""
    return left_ms <= min(tolerance_ms, _FLEETING_MS)


def digest(content: object) -> int:
    return zlib.crc32(content if isinstance(content, bytes) else repr(content).encode())


def quoted(name: bytes) -> str:
    return f"'{printable(name[:_LONGEST_NAME])}{'...' if len(name) > _LONGEST_NAME else ''}'"


def _named(flat: list[Any]) -> dict[Any, Any]:
    words = iter(flat)
    return dict(zip(words, words, strict=True))


def _first_unequal(first: Sequence[Any], second: Sequence[Any]) -> int:
    unequal = (i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unequal, min(len(first), len(second)))


def _least_unequal(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> tuple[Any, str]:
    """The least name under which they differ, and on which side alone it is, if that is so."""
    name = min(name for name, _ in first.items() ^ second.items())
    if name in first and name in second:
        return name, ""
    return name, f"is only on the {'first' if name in first else 'second'}"


def _in_streams(first: StreamContent, second: StreamContent) -> str:
    if first.last_id != second.last_id:
        return f"last id {printable(first.last_id)} against {printable(second.last_id)}"
    if first.entries != second.entries:
        place = _first_unequal(first.entries, second.entries)
        one, other = (
            {tuple(map(int, id.split(b"-"))): tuple(fields) for id, fields in entries[place:][:1]}
            for entries in (first.entries, second.entries)
        )
        (time, number), alone = _least_unequal(one, other)
        return f"entry {time}-{number} {alone or 'differs'}"
    if first.groups != second.groups:
        group, alone = _least_unequal(first.groups, second.groups)
        return f"group {quoted(group)} {alone or 'has read up to another id'}"
    place = _first_unequal(first.pending, second.pending)
    group = min(row[0] for rows in (first.pending, second.pending) for row in rows[place:][:1])
    return f"group {quoted(group)} has other pending entries"
