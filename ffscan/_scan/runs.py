"""Reading several pages of one node in a row, in one trip to a thread."""

from collections.abc import Callable

import attrs

from ffscan._io.connection import Command, Link
from ffscan._io.witness import witnessed
from ffscan._scan.sizing import Sizer
from ffscan.state import Node, PageScanned, ScanPage
from ffscan.state._budget import USUAL_BYTES
from ffscan.state._pages import page_of
from ffscan.state._passes import sequel
from ffscan.state._rule import nothing_happened
from ffscan.state._witness import Witnessed

_BYTES_IN_A_RUN = 4 * USUAL_BYTES
"""A run ends with the page that takes it past this size."""


@attrs.frozen
class Calm:
    """A node's latest word, and whether nothing had happened since the one before.

    A witness costs a server as much as a small page, so the pages of a calm node share one.
    """

    latest: Node | None = None
    is_repeated: bool = False

    @property
    def word_to_lend(self) -> Node | None:
        """The word for the next pages. They count if it is still this after the next witness."""
        return self.latest if self.is_repeated else None

    def after(self, said: Witnessed) -> "Calm":
        latest, word = self.latest, said.witness
        return Calm(word, latest is not None and nothing_happened(latest, word))


@attrs.frozen
class Run:
    """The page that was asked for, and up to `length - 1` more while nothing else happens."""

    request: ScanPage
    length: int
    page_size: Callable[[ScanPage], int]
    """The greatest COUNT for a page."""
    sizer: Sizer
    cluster: bool

    def read(self, link: Link, calm: Calm) -> tuple[list[PageScanned], Calm]:
        """Blocks. Returns the pages, and `calm` with what the node has said meanwhile."""
        self.sizer.try_out(link, self.request, self.page_size(self.request))
        lent = calm.word_to_lend
        if lent and self.length > 1:
            return self._read_with_one_witness(link, calm, lent)
        return self._read_with_a_witness_each(link, calm)

    def _read_with_one_witness(
        self, link: Link, calm: Calm, lent: Node
    ) -> tuple[list[PageScanned], Calm]:
        """The pages borrow `lent`, and count only if the witness at their end is the same."""
        pages: list[PageScanned] = []
        asked: ScanPage | None = self.request
        weight = 0
        while asked and len(pages) < self.length - 1:
            replies = link.ask(*self._commands(asked))
            pages.append(page_of(asked, replies, link.address, lent))
            weight += self.sizer.note(pages[-1])
            asked = sequel(pages[-1]) if weight < _BYTES_IN_A_RUN else None
        said = witnessed(link, self._commands(asked) if asked else (), cluster=self.cluster)
        calm = calm.after(said)
        if calm.word_to_lend is None:  # Something has happened, perhaps to those pages.
            return attrs.evolve(self, length=1).read(link, calm)
        if asked:
            pages.append(page_of(asked, said.values, link.address, said.witness))
            self.sizer.note(pages[-1])
        return pages, calm

    def _read_with_a_witness_each(self, link: Link, calm: Calm) -> tuple[list[PageScanned], Calm]:
        pages: list[PageScanned] = []
        asked: ScanPage | None = self.request
        weight = 0
        while asked and len(pages) < self.length:
            said = witnessed(link, self._commands(asked), cluster=self.cluster)
            calm = calm.after(said)
            pages.append(page_of(asked, said.values, link.address, said.witness))
            weight += self.sizer.note(pages[-1])
            asked = sequel(pages[-1]) if weight < _BYTES_IN_A_RUN else None
        return pages, calm

    def _commands(self, request: ScanPage) -> list[Command]:
        return self.sizer.commands(request, self.page_size(request))
