"""Keys that a user has listed, as pages that stand in for those of a scan.

The list is kept in a temporary database on disk, so it can be of any length and be read again.
It is read in the order of slots, each key once. So a walk over a list gives credit slot by slot,
as a scan does, and needs no other bookmark.
"""

import hashlib
import sqlite3
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence

import attrs
import trio

from ffscan._errors import ConfigError, Error
from ffscan._io.client import Client
from ffscan._scan.driver import Page
from ffscan._scan.options import Options
from ffscan._text import log
from ffscan.state import ALL_SLOTS, ScanState, SlotSet, key_slot
from ffscan.state._budget import USUAL_BYTES
from ffscan.state._slots import SLOT_COUNT

_PAGE = 2000
_IN_ORDER = "SELECT DISTINCT slot, key FROM listed WHERE slot >= ? AND slot < ? ORDER BY slot, key"


class KeyList:
    """Takes its keys from `source` when it is loaded."""

    def __init__(self, source: Iterable[bytes | str]) -> None:
        if isinstance(source, bytes | str) or not isinstance(source, Iterable):
            raise ConfigError('keys must be a list of keys, as in ["a", "b"], or another iterable')
        self._source = source
        self._table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._table.close)
        self.digest = ""
        """Stands for the set of keys, whatever their order. Empty until they are loaded."""
        self.count = 0
        """How many different keys there are."""

    def load(self) -> None:
        """Read the whole source, unless that is done. It blocks."""
        if self.digest:
            return
        digest = hashlib.blake2b(digest_size=12)
        try:
            self._table.execute("PRAGMA journal_mode = OFF")
            self._table.execute("CREATE TABLE listed (slot, key)")
            self._table.executemany("INSERT INTO listed VALUES (?, ?)", map(_row, self._source))
            self._table.execute("CREATE INDEX in_order ON listed (slot, key)")
            for _, key in self._rows(ALL_SLOTS):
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
        left = state.remaining
        for keys, end in self._runs(left, view.owners(), options.count or _PAGE):
            if end:
                state = attrs.evolve(state, slots=state.slots.credit(left & SlotSet.span(0, end)))
            await trio.sleep(1 / options.rate if options.rate else 0)
            yield Page(state.filter.among(keys), state)

    def _runs(
        self, slots: SlotSet, owners: Sequence[str], count: int
    ) -> Iterator[tuple[list[bytes], int]]:
        """About `count` keys of one node, and the slot before which they end, or 0 within one."""
        run: list[bytes] = []
        current, weight, least_weight = 0, 0, USUAL_BYTES // count
        for slot, key in self._rows(slots):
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

    def _rows(self, slots: SlotSet) -> Iterator[tuple[int, bytes]]:
        for span in slots.ranges():
            yield from self._table.execute(_IN_ORDER, (span.start, span.stop))


def _row(key: object) -> tuple[int, bytes]:
    if isinstance(key, str):
        key = key.encode(errors="surrogateescape")
    if not isinstance(key, bytes):
        raise ConfigError(f"each of keys must be bytes or text, not {type(key).__name__}")
    return key_slot(key), key
