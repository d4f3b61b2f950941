"""Choosing the COUNT of each page, so that its reply stays within the node's budget of bytes."""

from ffscan._io.connection import Command, Link
from ffscan._io.gauge import Gauge
from ffscan.state import KeyFilter, PageScanned, ScanPage
from ffscan.state._budget import FIRST_COUNT, GROWTH, next_count, weight_of
from ffscan.state._pages import page_commands
from ffscan.state._replies import parse_page


class Sizer:
    """What one scan has learnt about the length of the names on one node."""

    def __init__(self, gauge: Gauge, wanted: KeyFilter, *, paced: bool) -> None:
        self.gauge = gauge
        self.heaviest = 0
        """The bytes of the heaviest page so far."""
        self._filter = wanted
        self._paced = paced
        """Under a rate, each SCAN waits its turn. So the pages themselves begin small."""
        self._asked = FIRST_COUNT
        self._seen: tuple[int, int] | None = None
        """The latest COUNT that was answered, and the bytes that it brought."""

    @property
    def needs_trial(self) -> bool:
        """Whether `try_out` has anything to find out."""
        return not (self._seen or self._paced)

    def try_out(self, link: Link, request: ScanPage, most: int) -> None:
        """Before the first page, find its COUNT with SCANs whose keys are dropped. Blocks."""
        if not self.needs_trial:
            return
        while (count := self._count(most)) < most:
            if self._seen and count < self._seen[0] * GROWTH:
                return  # The bytes have set the limit.
            (reply,) = link.ask(page_commands(request, self._filter, count)[0])
            cursor, keys = parse_page(reply, link.address)
            # At the end of the node, no COUNT brings more.
            self._seen = (most if cursor == "0" else count), weight_of(keys)

    def commands(self, request: ScanPage, most: int) -> list[Command]:
        """Those of a page, with a COUNT of up to `most`."""
        self._asked = self._count(most)
        return page_commands(request, self._filter, self._asked)

    def note(self, page: PageScanned) -> int:
        """Learn from the answer to the latest `commands`, and return its weight."""
        weight = weight_of(page.keys)
        self.heaviest = max(self.heaviest, weight)
        # The last page is cut short, and the next pass begins among other keys.
        self._seen = None if page.cursor == "0" else (self._asked, weight)
        return weight

    def _count(self, most: int) -> int:
        return min(most, next_count(*self._seen, self.gauge.budget) if self._seen else FIRST_COUNT)
