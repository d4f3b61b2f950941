"""What a preview shows in a terminal: the families of keys, and not each key."""

import io
import shutil

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ffscan._cli import formats
from ffscan._io.client import Client
from ffscan._jobs.stats.families import Families, Totals
from ffscan._keyspace.facts import Facts, UnanswerableError, read_facts
from ffscan._text import plural
from ffscan._units import format_size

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
        table = Table(
            Column("Family, with examples", overflow="fold"),
            Column("Keys", justify="right", no_wrap=True),
            Column("Bytes" if self._has_sizes else "", justify="right", no_wrap=True),
            box=None,
            pad_edge=False,
            header_style="dim",
        )
        for pattern, _, totals in rows[:_ROWS]:
            table.add_row(Text(pattern or '""', style="bold"), *self._figures([totals]))
            for key in totals.examples:
                table.add_row(Text("  " + formats.shown(key, _LONGEST_EXAMPLE), style="dim"))
        if rest := [totals for *_, totals in rows[_ROWS:]]:
            table.add_row(f"({len(rest):,} more)", *self._figures(rest))
        everything = [totals for *_, totals in rows]
        total = plural(sum(each.keys for each in everything), "key")
        if self._has_sizes:
            total += f" of {self._figures(everything)[1]}"
        page = io.StringIO()
        console = Console(file=page, width=shutil.get_terminal_size().columns, force_terminal=True)
        console.print(table)
        console.print(Text(f"{total} {fate}. Send the output to a file to list every key."))
        return page.getvalue()

    def _figures(self, rows: list[Totals]) -> tuple[str, str]:
        size = format_size(sum(each.size for each in rows)) if self._has_sizes else ""
        return f"{sum(each.keys for each in rows):,}", size
