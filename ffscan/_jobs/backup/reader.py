"""Reading the records that count from a backup of any size, in flat memory.

Those are the last record of each whole key, and every record of pruned members.
"""

import array
import bisect
import contextlib
import itertools
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import trio

from ffscan._errors import ConfigError
from ffscan._jobs.backup import format
from ffscan._jobs.backup.file import BackupError, opened, require_known_version
from ffscan._jobs.backup.format import HEADER_SIZE, KEY_HEAD, Record, RecordKind

T = TypeVar("T")

_HASHES_AT_ONCE = 200_000
_BOUNDS = range(-(2**63), 2**63 + 1, 2**56)
"""They cut all hashes into 256 ranges."""
_SUPERSEDED = """
    CREATE TABLE superseded AS SELECT records.rowid AS number FROM records CROSS JOIN
    (SELECT key, max(rowid) AS last FROM records GROUP BY key HAVING count(*) > 1) AS repeated
    USING (key) WHERE records.rowid < last
"""


class Reader:
    """Finds the keys that come again, with the help of a temporary database on disk."""

    def __init__(self, path: Path, file: BinaryIO, names: sqlite3.Connection) -> None:
        self._path, self._file, self._names = path, file, names
        header = format.read_header(file)
        if header:
            require_known_version(path, header)
        id = header.id if header else format.id_of_first_block(file)
        if id is None:
            raise ConfigError(f"{path} is not a backup of ffscan's, or its beginning is destroyed")
        self._id = id
        self._length = header.length if header else os.fstat(file.fileno()).st_size
        self.damaged_bytes = 0 if header else HEADER_SIZE
        self.records = 0
        self.has_members = False

    async def survey(self, db: int) -> None:
        """Read it all once. Raises `ConfigError` unless all records can go to database `db`."""
        self._names.execute("CREATE TABLE records (key BLOB)")
        self._names.execute("CREATE TABLE hashes (part INTEGER, hashes BLOB)")
        self._names.execute("CREATE INDEX parts ON hashes (part)")
        self._names.execute("CREATE TABLE expiries (key BLOB PRIMARY KEY, ms REAL) WITHOUT ROWID")
        steps = itertools.chain(self._survey(db), self._list_keys_if_any_repeats())
        while await self._in_thread(lambda: next(steps, False)):
            pass
        await self._in_thread(lambda: self._names.execute(_SUPERSEDED))

    def _survey(self, db: int) -> Iterator[bool]:
        end, hashes = HEADER_SIZE, list[int]()
        for block, data in format.sound_blocks(self._file, self._id, end):
            self.damaged_bytes += block.start - end
            end, records = block.end, format.records_in(data)
            for kind, saved_db in {record[:2] for record in records}:
                if kind not in list(RecordKind):
                    raise ConfigError(f"backup {self._path} is from a newer ffscan; upgrade")
                if saved_db != db:
                    raise ConfigError(
                        f"backup {self._path} is of database {saved_db}, and the URL names "
                        f"database {db}; name database {saved_db} in the URL"
                    )
            self.records += len(records)
            if _are_members(records):
                self.has_members = True
                expiries = [(key, KEY_HEAD.unpack_from(body)[1]) for _, _, key, body in records]
                self._names.executemany("REPLACE INTO expiries VALUES (?, ?)", expiries)
            else:
                hashes += [hash(record[2]) for record in records]
            if len(hashes) >= _HASHES_AT_ONCE:
                self._put_away(hashes)
            yield True
        self._put_away(hashes)
        self.damaged_bytes += max(0, self._length - end)

    def _put_away(self, hashes: list[int]) -> None:
        hashes.sort()
        cuts = itertools.pairwise(bisect.bisect_left(hashes, bound) for bound in _BOUNDS)
        parts = (array.array("q", hashes[start:end]).tobytes() for start, end in cuts)
        self._names.executemany("INSERT INTO hashes VALUES (?, ?)", enumerate(parts))
        hashes.clear()

    def _list_keys_if_any_repeats(self) -> Iterator[bool]:
        """Most backups have each key once, and their hashes show that far sooner than the names."""
        for part in range(len(_BOUNDS)):
            rows = self._names.execute("SELECT hashes FROM hashes WHERE part = ?", [part])
            hashes = array.array("q", b"".join(blob for (blob,) in rows))
            if len(set(hashes)) < len(hashes):
                break
        else:
            return
        for _, data in format.sound_blocks(self._file, self._id, HEADER_SIZE):
            keys = [record[2:3] for record in format.records_in(data)]
            self._names.executemany("INSERT INTO records VALUES (?)", keys)
            yield True

    async def blocks(self) -> AsyncIterator[list[Record]]:
        """After `survey`: the records of each block that no later record supersedes."""
        blocks = self._blocks()
        while (records := await self._in_thread(lambda: next(blocks, None))) is not None:
            yield records

    def _blocks(self) -> Iterator[list[Record]]:
        numbers = self._names.execute("SELECT number FROM superseded ORDER BY number")
        superseded, count = numbers.fetchone(), 0
        for _, data in format.sound_blocks(self._file, self._id, HEADER_SIZE):
            records, dropped = format.records_in(data), set()
            while superseded and superseded[0] <= count + len(records):
                dropped.add(superseded[0] - count - 1)
                superseded = numbers.fetchone()
            count += len(records)
            if _are_members(records):
                yield [self._with_last_expiry(each) for each in records]
                continue
            yield [it for at, it in enumerate(records) if at not in dropped] if dropped else records
        if count != self.records:
            raise BackupError(f"backup {self._path} changed while it was read; try again")

    def _with_last_expiry(self, record: Record) -> Record:
        """The application may have changed an index's expiry between two of its records."""
        kind, db, key, body = record
        last = self._names.execute("SELECT ms FROM expiries WHERE key = ?", [key]).fetchone()
        size, expiry = KEY_HEAD.unpack_from(body)
        head = KEY_HEAD.pack(size, last[0] if last else expiry)
        return kind, db, key, head + body[KEY_HEAD.size :]

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await trio.to_thread.run_sync(work)
        except OSError as error:
            raise BackupError(f"cannot read backup {self._path}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise BackupError(
                f"cannot list the backup's keys in a temporary file: {error}; "
                "set TMPDIR to a folder that has room"
            ) from None


def _are_members(block: list[Record]) -> bool:
    """A block's records are all of one kind."""
    return bool(block) and block[0][0] == RecordKind.PRUNED


@contextlib.contextmanager
def open_reader(path: Path) -> Iterator[Reader]:
    with (
        opened(path, os.O_RDONLY) as file,
        contextlib.closing(sqlite3.connect("", check_same_thread=False)) as names,
    ):
        yield Reader(path, file, names)
