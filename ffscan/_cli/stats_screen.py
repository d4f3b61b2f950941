"""The screen of `ffscan stats`: coloured on a terminal, and plain ASCII otherwise.

Names from the server are made printable, and are never read as markup.
"""

import io
import shutil
import sys
from collections.abc import Iterator
from typing import IO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ffscan._cli import formats
from ffscan._jobs.stats.result import Family, KeyStats
from ffscan._text import plural, printable
from ffscan._units import format_duration, format_size

_WIDTH = 100
_NARROWEST = 72
_OTHER_COLUMNS = 42
"""What the columns of fixed width take, with the gaps between all columns."""
_SHORTEST_NAME = 36
_SLOTS_SHOWN = 3
_HORIZONS = {60: "a minute", 3600: "an hour", 86_400: "a day", 604_800: "a week"}


def render(stats: KeyStats, *, terminal: bool) -> str:
    """The whole screen, for a terminal or for a pipe."""
    page = io.StringIO()
    console = _console(page, terminal)
    console.print(_headline(stats), style="bold")
    console.print(f"{stats.surroundings}.".capitalize())
    for line in caveats(stats):
        console.print(line, style="yellow")
    if stats.keys:
        for table in _Tables(stats, console.width, terminal).all():
            console.print()
            console.print(table)
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())


def print_families(stats: KeyStats) -> None:
    """Print the table of families alone."""
    terminal = sys.stdout.isatty()
    console = _console(sys.stdout, terminal)
    console.print(_Tables(stats, console.width, terminal).families())


def _console(file: IO[str], terminal: bool) -> Console:
    width = shutil.get_terminal_size((_WIDTH, 0)).columns if terminal else _WIDTH
    width = max(_NARROWEST, min(_WIDTH, width))
    return Console(
        file=file, width=width, force_terminal=terminal, markup=False, emoji=False, highlight=False
    )


def _headline(stats: KeyStats) -> str:
    line = plural(stats.keys, "key")
    if stats.bytes is not None:
        line += f", {format_size(stats.bytes)}"
    line += f" on {plural(len(stats.nodes), 'node')}."
    if stats.keys and stats.without_ttl is not None:
        line += f" Without a TTL: {_percent(stats.without_ttl, stats.keys)} of the keys"
        if stats.bytes and stats.without_ttl_bytes is not None:
            line += f", {_percent(stats.without_ttl_bytes, stats.bytes)} of the bytes"
        line += "."
    return line if stats.complete else f"PARTIAL: {line}"


def caveats(stats: KeyStats) -> Iterator[str]:
    """Each reason why the figures are not the whole truth."""
    if not stats.complete:
        yield (
            f"These figures are partial: about {min(stats.progress, 0.99):.0%} was scanned, "
            f"with {plural(stats.missing_slots, 'slot')} unfinished."
        )
    yield from stats.unvouched
    yield from (f"These figures assume that {each}." for each in stats.assumed)
    if stats.overcount_keys:
        amount = plural(stats.overcount_keys, "key")
        if stats.overcount_bytes is not None:
            amount += f" and {format_size(stats.overcount_bytes)}"
        yield (
            "A failover, a restart or a moving slot can make keys count twice: "
            f"the totals may be over by up to {amount}."
        )
    for column, why in stats.unavailable.items():
        yield f"Left out: {column}, because {printable(why)}"


class _Tables:
    """The tables, with their columns in line. Shares are of the bytes, or else of the keys."""

    def __init__(self, stats: KeyStats, width: int, terminal: bool) -> None:
        self._stats = stats
        self._terminal = terminal
        self._whole = stats.bytes or stats.keys
        self._keys_width = max(4, len(f"{stats.keys:,}"))
        names = [each.pattern for each in stats.families]
        names += [formats.shown(each.key) for each in stats.biggest]
        room = width - self._keys_width - _OTHER_COLUMNS
        longest = max(_SHORTEST_NAME, *map(len, names))
        self._bar_width = max(6, min(20, room - longest))  # Bars give way to names.
        self._name_width = room - self._bar_width

    def all(self) -> Iterator[Table]:
        yield self.families()
        if self._stats.biggest:
            yield self._biggest()
        if self._stats.expiries:
            yield self._expiries()
        if self._stats.slots:
            yield self._nodes()
            yield self._slots()

    def families(self) -> Table:
        stats = self._stats
        table = self._table("Families", "No TTL", "Types")
        for each in stats.families:
            self._add_family(table, each.pattern or '""', each)
        if stats.others:
            self._add_family(table, f"({stats.other_families:,} more)", stats.others)
        return table

    def _add_family(self, table: Table, name: str, family: Family) -> None:
        lasting = "" if family.without_ttl is None else _percent(family.without_ttl, family.keys)
        types = ", ".join(family.types)
        if len(types) > 12 and len(family.types) > 1:
            types = f"{next(iter(family.types))} +{len(family.types) - 1}"
        self._add(table, name, family.keys, family.bytes, lasting, types)

    def _biggest(self) -> Table:
        table = self._table("Biggest keys", "TTL", "Type", keys="")
        for each in self._stats.biggest:
            ttl = "none" if each.ttl is None else _roughly(each.ttl)
            if "ttl" in self._stats.unavailable:
                ttl = ""
            self._add(table, formats.shown(each.key), None, each.bytes, ttl, each.type or "")
        return table

    def _expiries(self) -> Table:
        stats = self._stats
        table = self._table("Expiring")
        for each in stats.expiries:
            name = "later"
            if each.within is not None:
                name = f"within {_HORIZONS.get(int(each.within), '30 days')}"
            if each.keys:
                self._add(table, name, each.keys, each.bytes)
        if stats.without_ttl:
            self._add(table, "never", stats.without_ttl, stats.without_ttl_bytes)
        return table

    def _nodes(self) -> Table:
        table = self._table("Nodes", "Slots")
        for each in self._stats.nodes:
            self._add(table, printable(each.address), each.keys, each.bytes, f"{each.slots:,}")
        return table

    def _slots(self) -> Table:
        table = self._table("Heaviest slots")
        for each in self._stats.slots[:_SLOTS_SHOWN]:
            tag = "" if each.tag is None else f" {{{formats.shown(each.tag)}}}"
            self._add(table, f"{each.slot}{tag} on {printable(each.node)}", each.keys, each.bytes)
        return table

    def _table(self, title: str, figure: str = "", words: str = "", keys: str = "Keys") -> Table:
        return Table(
            Column(title, width=self._name_width, header_style="bold"),
            Column(keys, width=self._keys_width, justify="right"),
            Column("" if self._stats.bytes is None else "Bytes", width=9, justify="right"),
            Column("Share", width=self._bar_width + 5),
            Column(figure, width=6, justify="right"),
            Column(words, width=12, no_wrap=True, overflow="crop"),
            box=None,
            padding=(0, 1),
            pad_edge=False,
            header_style="dim",
        )

    def _add(self, table: Table, name: str, keys: int | None, size: int | None, *rest: str) -> None:
        weight = (keys or 0) if size is None else size
        share = Text(f"{_percent(weight, self._whole):>4} ")
        share.append(self._bar(weight / self._whole), style="cyan")
        count = "" if keys is None else f"{keys:,}"
        # A long name goes on in the next line, so that it can be read and copied whole.
        label = Text(name, overflow="fold")
        table.add_row(label, count, "" if size is None else format_size(size), share, *rest)

    def _bar(self, share: float) -> str:
        if not self._terminal:
            return "#" * round(share * self._bar_width)
        blocks, eighths = divmod(round(share * self._bar_width * 8), 8)
        return "█" * blocks + " ▏▎▍▌▋▊▉"[eighths].strip()


def _roughly(seconds: float) -> str:
    """In the largest whole unit."""
    unit = next((each for each in (86_400, 3600, 60) if seconds >= each), 1)
    return format_duration(round(seconds / unit) * unit)


def _percent(part: int, whole: int) -> str:
    """It says 0% and 100% only when they are exact."""
    text = f"{part / whole:.0%}"
    if text == "0%" and part:
        return "<1%"
    if text == "100%" and part != whole:
        return ">99%"
    return text
