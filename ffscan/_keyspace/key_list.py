"""Keys that a user has listed, as pages that stand in for those of a scan.

The list is kept in a temporary database on disk, so it can be of any length and be read again.
It is read in the order of slots, each key once. So a walk over a list gives credit slot by slot,
as a scan does, and needs no other bookmark.

A key may come with the number of its database. It is then a key of no other database.
"""

import copy
import hashlib
import sqlite3
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from typing import Self

import attrs
import trio

from ffscan import _checks
from ffscan._errors import ConfigError, Error
from ffscan._io.client import Client
from ffscan._scan.driver import Page
from ffscan._scan.options import Options
from ffscan._text import log
from ffscan.state import ScanState, SlotSet, key_slot
from ffscan.state._budget import USUAL_BYTES
from ffscan.state._slots import SLOT_COUNT

_PAGE = 2000
_ANY_DB = -1
_check_db = _checks.whole(0, 2**31 - 1)
_ALL = "SELECT DISTINCT slot, key, db FROM listed ORDER BY slot, key, db"
_IN_ORDER = f"""
    SELECT DISTINCT slot, key FROM listed
    WHERE slot >= ? AND slot < ? AND db IN ({_ANY_DB}, ?) ORDER BY slot, key
"""

ListedKey = bytes | str | tuple[int, bytes | str]
"""A key of whichever database is read, or a database's number and a key of that one."""


class KeyList:
    """Takes its keys from `source` when it is loaded."""

    def __init__(self, source: Iterable[ListedKey]) -> None:
        if isinstance(source, bytes | str) or not isinstance(source, Iterable):
            raise ConfigError('keys must be a list of keys, as in ["a", "b"], or another iterable')
        self._source = source
        self._table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._table.close)
        self.digest = ""
        """Stands for the set of keys, whatever their order. Empty until they are loaded."""
        self.count = 0
        """How many different keys there are."""
        self.dbs: set[int] = set()
        """The databases that come with some key."""
        self._dbs_read: set[int] = set()
        self._db: int | None = None
        self._whole: KeyList | None = None
        """For a part of a list, the list, with which the table is closed."""

    def of_database(self, db: int) -> Self:
        """The part of a loaded list that is for `db`, in whichever database it is then read."""
        part = copy.copy(self)
        vars(part).update(_db=db, _whole=self)
        self._dbs_read.add(db)
        return part

    @property
    def unread_dbs(self) -> list[int]:
        """The databases whose keys nobody has asked for."""
        return sorted(self.dbs - self._dbs_read)

    def load(self) -> None:
        """Read the whole source, unless that is done. It blocks."""
        if self.digest:
            return
        digest = hashlib.blake2b(digest_size=12)
        try:
            self._table.execute("PRAGMA journal_mode = OFF")
            self._table.execute("CREATE TABLE listed (slot, key, db)")
            self._table.executemany("INSERT INTO listed VALUES (?, ?, ?)", map(_row, self._source))
            self._table.execute("CREATE INDEX in_order ON listed (slot, key, db)")
            for _, key, db in self._table.execute(_ALL):
                if db != _ANY_DB:
                    digest.update(b"%d:" % db)
                    self.dbs.add(db)
                digest.update(b"%d %b" % (len(key), key))
                self.count += 1
        except sqlite3.OperationalError as error:
            raise Error(
                f"cannot keep the list of keys in a temporary file: {error}; "
                "set TMPDIR to a folder with room for four times the list"
            ) from None
        self.digest = digest.hexdigest()
        if not self.count:
            log.warning("the list of keys is empty, so no key is selected")

    async def pages(
        self, client: Client, state: ScanState, options: Options
    ) -> AsyncGenerator[Page]:
        """The listed keys of the slots that `state` has left. Some of them may not exist."""
        view = client.parts.discovery.view
        if options.allow_non_covered_slots:
            served = SlotSet.union(node.owned for node in view.topology.primaries if node.serving)
            state = attrs.evolve(state, slots=state.slots.skip(state.remaining - served))
        db = view.topology.db if self._db is None else self._db
        self._dbs_read.add(db)
        left = state.remaining
        for keys, end in self._runs(self._rows(left, db), view.owners(), options.count or _PAGE):
            if end:
                state = attrs.evolve(state, slots=state.slots.credit(left & SlotSet.span(0, end)))
            await trio.sleep(1 / options.rate if options.rate else 0)
            yield Page(state.filter.among(keys), state)

    def _runs(
        self, rows: Iterable[tuple[int, bytes]], owners: Sequence[str], count: int
    ) -> Iterator[tuple[list[bytes], int]]:
        """About `count` keys of one node, and the slot before which they end, or 0 within one."""
        run: list[bytes] = []
        current, weight, least_weight = 0, 0, USUAL_BYTES // count
        for slot, key in rows:
            if slot != current:
                if run and (weight >= USUAL_BYTES or owners[slot] != owners[current]):
                    yield run, slot
                    run, weight = [], 0
                current = slot
            elif weight >= 2 * USUAL_BYTES:
                yield run, 0
                run, weight = [], 0
            run.append(key)
            weight += least_weight + len(key)
        yield run, SLOT_COUNT

    def _rows(self, slots: SlotSet, db: int) -> Iterator[tuple[int, bytes]]:
        for span in slots.ranges():
            yield from self._table.execute(_IN_ORDER, (span.start, span.stop, db))


def _row(key: object) -> tuple[int, bytes, int]:
    db = _ANY_DB
    if isinstance(key, tuple) and len(key) == 2:
        db, key = key
        _check_db("the database of a listed key", db)
    if isinstance(key, str):
        key = key.encode(errors="surrogateescape")
    if not isinstance(key, bytes):
        raise ConfigError(f"each of keys must be bytes or text, not {type(key).__name__}")
    return key_slot(key), key, db
