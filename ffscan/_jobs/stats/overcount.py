"""By how much a count can be too high, because a scan may deliver a key twice.

A *reading* of a slot is a stretch of the scan that delivers no key of it twice: one pass without
its pages in doubt, one page in doubt (it may be repeated), or one slot read. A slot has at least
as many different keys as its largest reading. So what is counted beyond that reading is an upper
bound on what was counted twice, and it is zero for a slot that was read once.
"""

from collections.abc import Collection
from typing import NamedTuple

import attrs

from ffscan.state import ALL_SLOTS, Pass, ScanState, SlotSet


class Readings(NamedTuple):
    """How a page's keys relate to those before it."""

    begun: SlotSet
    """The slots over which a new pass begins with this page."""
    apart: SlotSet
    """The slots for which this page is a reading by itself."""


def readings(before: ScanState, after: ScanState, slots: Collection[int]) -> Readings:
    """Judge a page by the previous page's state, its own, and the slots that its keys lie in."""
    begun = [each for each in after.passes if _begins(before.pass_on(each.node), each, slots)]
    undoubted = [each for each in after.passes if not each.doubt]
    return Readings(begun=_slots_of(begun), apart=ALL_SLOTS - _slots_of(undoubted))


def _slots_of(passes: list[Pass]) -> SlotSet:
    return SlotSet.union(each.slots | each.read for each in passes)


def _begins(was: Pass | None, now: Pass, slots: Collection[int]) -> bool:
    """Whether this is the pass's first page. One pass can replace another between two pages."""
    if now.pages != 1:
        return False
    if was is None or (was.pages, was.process, was.cursor) != (1, now.process, now.cursor):
        return True
    return bool(SlotSet.of(slots) & (now.slots | now.read))


@attrs.define
class Count:
    """A slot's keys, or its bytes, added up reading by reading."""

    total: int = 0
    _in_pass: int = 0
    _largest_reading: int = 0
    _in_earlier_dbs: int = 0
    """The sum of their largest readings."""

    def begin_database(self) -> None:
        self._in_earlier_dbs += self._largest_reading
        self._in_pass = self._largest_reading = 0

    def begin_pass(self) -> None:
        self._in_pass = 0

    def add(self, amount: int, *, apart: bool) -> None:
        self.total += amount
        if not apart:
            self._in_pass += amount
        self._largest_reading = max(self._largest_reading, self._in_pass, amount)

    @property
    def excess(self) -> int:
        """The most that can have been counted twice."""
        return self.total - self._in_earlier_dbs - self._largest_reading
