"""What a preview shows in a terminal: the families of keys, and not each key."""

import io
import shutil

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
_ROWS = 30
_LONGEST_EXAMPLE = 100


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

    def render(self, fate: str) -> str:
        """The table, and a total that ends in `fate`, such as "would be freed"."""
        rows = self._families.rows()
        if not rows:
            return ""
        columns = shutil.get_terminal_size().columns
        longest = max(len(row.pattern) for row in rows[:_ROWS])
        width = max(len(_HEADING), min(longest, columns - 2 * _FIGURE_WIDTH))

        def line(name: str, figures: tuple[str, str], style: str = "") -> Text:
            """A long name pushes its figures aside and is never broken, so it can be copied."""
            text = Text.assemble((name, style))
            text.pad_right(max(0, width - text.cell_len))
            return text.append("".join(f" {each}".rjust(_FIGURE_WIDTH) for each in figures))

        lines = [line(_HEADING, ("Keys", "Bytes" if self._has_sizes else ""))]
        lines[0].stylize("dim")
        for pattern, _, totals in rows[:_ROWS]:
            lines.append(line(pattern, self._figures([totals]), "bold"))
            examples = [formats.shown(key, _LONGEST_EXAMPLE) for key in totals.examples]
            lines += [Text("  " + each, style="dim") for each in examples]
        if rest := [totals for *_, totals in rows[_ROWS:]]:
            lines.append(line(f"({len(rest):,} more)", self._figures(rest)))
        everything = [totals for *_, totals in rows]
        total = plural(sum(each.keys for each in everything), "key")
        if self._has_sizes:
            total += f" of {self._figures(everything)[1]}"
        page = io.StringIO()
        console = Console(file=page, width=columns, force_terminal=True)
        console.print(*lines, sep="\n", soft_wrap=True)
        console.print(Text(f"{total} {fate}. Send the output to a file to list every key."))
        return page.getvalue()

    def _figures(self, rows: list[Totals]) -> tuple[str, str]:
        size = format_size(sum(each.size for each in rows)) if self._has_sizes else ""
        return f"{sum(each.keys for each in rows):,}", size
