"""What a preview shows in a terminal: the families of keys, and not each key."""

import io
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from ffscan._cli import formats
from ffscan._io.client import Client
from ffscan._jobs.stats.families import Families, Totals
from ffscan._keyspace.facts import Facts, UnanswerableError, read_facts
from ffscan._text import plural
from ffscan._units import format_size

_HEADING = "Family, with examples"
_FIGURE_WIDTH = 12
ROWS = 30
_LONGEST_EXAMPLE = 100


class TableRow(NamedTuple):
    family: str
    figures: Sequence[str]
    notes: Sequence[str] = ()
    """The lines below it."""


def shown_example(name: bytes) -> str:
    return formats.shown(name, _LONGEST_EXAMPLE)


def family_table(heading: Sequence[str], rows: Sequence[TableRow], footer: str) -> str:
    """The rows as a terminal shows them, under the names of their figures."""
    columns = shutil.get_terminal_size().columns
    longest = max(len(row.family) for row in rows)
    width = max(len(_HEADING), min(longest, columns - len(heading) * _FIGURE_WIDTH))

    def line(name: str, figures: Sequence[str], style: str = "") -> Text:
        """A long name pushes its figures aside and is never broken, so it can be copied."""
        text = Text.assemble((name, style))
        text.pad_right(max(0, width - text.cell_len))
        return text.append("".join(f" {each}".rjust(_FIGURE_WIDTH) for each in figures))

    lines = [line(_HEADING, heading)]
    lines[0].stylize("dim")
    for row in rows:
        lines.append(line(row.family, row.figures, "bold"))
        lines += [Text("  " + each, style="dim") for each in row.notes]
    page = io.StringIO()
    console = Console(file=page, width=columns, force_terminal=True)
    console.print(*lines, sep="\n", soft_wrap=True)
    console.print(Text(footer))
    return page.getvalue()


class Preview:
    """Adds up the keys that a job would change."""

    def __init__(self) -> None:
        self._families = Families()
        self._has_sizes = True

    async def measure(self, client: Client, keys: list[bytes]) -> None:
        """Count keys of one node, with their sizes if the server tells them."""
        sizes = {}
        if self._has_sizes:
            try:
                facts = await read_facts(client, keys, ["bytes"])
                sizes = dict(zip(facts.keys, facts.sizes or (), strict=True))
            except UnanswerableError:
                self._has_sizes = False
        self.add(keys, [sizes.get(key, 0) for key in keys])

    def add(self, keys: list[bytes], sizes: list[int]) -> None:
        self._families.add(Facts(keys, sizes=sizes))

    def render(self, fate: str, noun: str = "key") -> str:
        """The table, and a total that ends in `fate`, such as "would be freed"."""
        rows = self._families.rows()
        if not rows:
            return ""
        heading = f"{noun.title()}s", "Bytes" if self._has_sizes else ""
        lines = []
        for pattern, _, totals in rows[:ROWS]:
            # A restore adds an index once for each member.
            examples = [shown_example(key) for key in dict.fromkeys(totals.examples)]
            lines.append(TableRow(pattern, self._figures([totals]), examples))
        if rest := [totals for *_, totals in rows[ROWS:]]:
            lines.append(TableRow(f"({len(rest):,} more)", self._figures(rest)))
        everything = [totals for *_, totals in rows]
        total = plural(sum(each.keys for each in everything), noun)
        if self._has_sizes:
            total += f" of {self._figures(everything)[1]}"
        footer = f"{total} {fate}. Send the output to a file to list every {noun}."
        return family_table(heading, lines, footer)

    def _figures(self, rows: list[Totals]) -> tuple[str, str]:
        size = format_size(sum(each.size for each in rows)) if self._has_sizes else ""
        return f"{sum(each.keys for each in rows):,}", size
