"""Comparing replies to DUMP. A large set or hash is dumped in an order that can change."""

import hashlib
import io

_STRINGS_PER_ITEM = {2: 1, 4: 2}
"""By the payload's first byte: a set's member, and a hash's field with its value."""
_ENCODED, _COMPRESSED = 0xC0, 0xC3


def fingerprint(payload: bytes) -> bytes:
    """What restore.lua takes in a dry run, since a whole payload could make a server evict."""
    digest = hashlib.sha1(payload, usedforsecurity=False).hexdigest()
    return f"{len(payload)} {digest}".encode()


def differ_only_in_order(one: bytes, other: bytes) -> bool:
    return one[0] == other[0] and one[0] in _STRINGS_PER_ITEM and _items(one) == _items(other)


def _items(payload: bytes) -> set[bytes]:
    """Each item as it is encoded."""
    stream, items = io.BytesIO(payload), set()
    strings = _STRINGS_PER_ITEM[stream.read(1)[0]]
    for _ in range(_length(stream)):
        start = stream.tell()
        for _ in range(strings):
            _skip_string(stream, payload[stream.tell()])
        items.add(payload[start : stream.tell()])
    return items


def _skip_string(stream: io.BytesIO, first: int) -> None:
    if first < _ENCODED:
        size = _length(stream)
    elif stream.read(1)[0] == _COMPRESSED:
        size, _ = _length(stream), _length(stream)
    else:
        size = 1 << (first - _ENCODED)  # An integer of 1, 2 or 4 bytes.
    stream.seek(size, io.SEEK_CUR)


def _length(stream: io.BytesIO) -> int:
    first = stream.read(1)[0]
    if first < 0x40:
        return first
    if first < 0x80:
        return (first - 0x40) << 8 | stream.read(1)[0]
    return int.from_bytes(stream.read(4 if first == 0x80 else 8))
