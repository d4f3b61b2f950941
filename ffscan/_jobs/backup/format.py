"""The bytes of a backup file, which docs/backups.md describes.

Backups outlive releases. Never change what a version or a kind means: add one, and keep reading
the old.
"""

import enum
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

VERSION = 1
MAGIC = b"ffscan backup\n"
_HEADER = struct.Struct(">14sHQQ")
_BLOCK = struct.Struct(">QQI")
_RECORD = struct.Struct(">BIIQ")
_CRC_SIZE = 4
HEADER_SIZE = _HEADER.size + _CRC_SIZE
_BLOCK_HEAD_SIZE = _BLOCK.size + _CRC_SIZE
_SEARCH_STEP = 1 << 16

KEY_HEAD = struct.Struct(">dd")
"""How the body of a whole key begins: its bytes in memory, and its expiry. DUMP's reply follows."""
SIZE_BYTES = 8


class RecordKind(enum.IntEnum):
    """What a record's body holds, and what was about to be done to it."""

    DELETED = 1
    GIVEN_TTL = 2
    PRUNED = 3
    """Some members of the key, as members.py packs them. Every such record of a key counts."""


Record = tuple[int, int, bytes, bytes]
"""A kind, a database, a key and a body."""


class Header(NamedTuple):
    version: int
    id: int
    """A random number, with which each block of this file begins."""
    length: int
    """So much of the file is known to have been on disk. Only what follows can be a torn write."""


class Extent(NamedTuple):
    start: int
    end: int


def _sealed(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CRC_SIZE)


def _read_sealed(file: BinaryIO, at: int, size: int) -> bytes | None:
    file.seek(at)
    data = file.read(size + _CRC_SIZE)
    return data[:size] if _sealed(data[:size]) == data else None


def pack_header(id: int, length: int) -> bytes:
    return _sealed(_HEADER.pack(MAGIC, VERSION, id, length))


def read_header(file: BinaryIO) -> Header | None:
    """None if it is damaged, or the file is no backup."""
    data = _read_sealed(file, 0, _HEADER.size)
    return Header(*_HEADER.unpack(data)[1:]) if data and data.startswith(MAGIC) else None


def id_of_first_block(file: BinaryIO) -> int | None:
    data = _read_sealed(file, HEADER_SIZE, _BLOCK.size)
    return _BLOCK.unpack(data)[0] if data else None


def pack_block(id: int, kind: RecordKind, db: int, bodies: Iterable[tuple[bytes, bytes]]) -> bytes:
    """One record for each pair of a key and a body."""
    head = _RECORD.pack
    data = b"".join([head(kind, db, len(key), len(body)) + key + body for key, body in bodies])
    return _sealed(_BLOCK.pack(id, len(data), zlib.crc32(data))) + data


def sound_blocks(file: BinaryIO, id: int, start: int) -> Iterator[tuple[Extent, bytes]]:
    """Each block from `start` on whose checksums hold, with its records' bytes."""
    marker = id.to_bytes(8)
    while True:
        if head := _read_sealed(file, start, _BLOCK.size):
            owner, length, checksum = _BLOCK.unpack(head)
            if owner == id and zlib.crc32(data := file.read(length)) == checksum:
                end = start + _BLOCK_HEAD_SIZE + length
                yield Extent(start, end), data
                start = end
                continue
        file.seek(start + 1)
        ahead = file.read(_SEARCH_STEP + len(marker))
        if not ahead:
            return
        found = ahead.find(marker)
        start += 1 + (found if found >= 0 else _SEARCH_STEP)


def records_in(data: bytes) -> list[Record]:
    records, position, unpack, head = [], 0, _RECORD.unpack_from, _RECORD.size
    while position < len(data):
        kind, db, key_length, body_length = unpack(data, position)
        key = position + head
        body = key + key_length
        position = body + body_length
        records.append((kind, db, data[key:body], data[body:position]))
    return records
