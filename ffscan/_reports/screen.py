"""The screen of `ffscan stats`: coloured on a terminal, and plain otherwise.

Names from the server are made printable, and are never read as markup. No name is ever wrapped,
so that it can be copied: one that is too long for its column gets a line to itself.
"""

import io
import itertools
import shutil
import sys
from collections.abc import Iterable
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ffscan._jobs.stats.result import Family, KeyStats
from ffscan._reports import figures
from ffscan._reports import report as words
from ffscan._reports.figures import Row, Subtotal
from ffscan._reports.names import shown
from ffscan._reports.report import StatsReport
from ffscan._text import plural, printable

_WIDTH = 100
_NARROWEST = 72
_OTHER_COLUMNS = 32
"""What the columns of fixed width take, with the gaps between all columns."""
_MARGIN = len("~ ±999%")
_SHORTEST_NAME = 36
_SLOTS_SHOWN = 3
_MOST_EXCLUDES = 20


def render_screen(report: StatsReport, *, terminal: bool) -> str:
    """The whole screen, for a terminal or for a pipe."""
    page = io.StringIO()
    _Tables(report, page, terminal).everything()
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())


def print_families(stats: KeyStats) -> None:
    """Print the table of families alone."""
    report = StatsReport(whole=stats, top=len(stats.families))
    _Tables(report, sys.stdout, sys.stdout.isatty()).families()


class _Tables:
    """The tables, with their columns in line. Shares are of the bytes, or else of the keys."""

    def __init__(self, report: StatsReport, file: IO[str], terminal: bool) -> None:
        self._report = report
        self._stats = stats = report.stats
        self._terminal = terminal
        width = shutil.get_terminal_size((_WIDTH, 0)).columns if terminal else _WIDTH
        width = max(_NARROWEST, min(_WIDTH, width))
        self._console = Console(file=file, width=width, force_terminal=terminal)
        self._whole = stats.bytes or stats.keys
        counts = [stats.keys, *(each.members or 0 for each in stats.biggest)]
        changes = report.growth.changes if report.growth else ()
        self._margin = _MARGIN if stats.sample or any(each.margins for each in changes) else 0
        self._keys_width = max(len("Members"), len(f"{max(counts):+,}")) + self._margin
        self._figure_width = len("~100% ±100") if stats.sample else 6
        self._share_width = len("~100%") if stats.sample else 4
        self._db_width = 4 if report.has_many_dbs else 0
        names = [each.pattern for each in stats.families] + [shown(k.key) for k in stats.biggest]
        room = width - self._keys_width - self._db_width - _OTHER_COLUMNS
        room -= self._margin + self._figure_width + self._share_width
        longest = max([_SHORTEST_NAME, *map(cell_len, names)])
        self._bar_width = max(6, min(20, room - longest))  # Bars give way to names.
        self._name_width = room - self._bar_width

    def everything(self) -> None:
        stats = self._stats
        self._opening()
        if self._report.growth:
            self._growth()
        if stats.keys:
            self._console.print()
            self.families()
            self._biggest()
            self._expiries()
            if stats.slots or (stats.sample and len(stats.nodes) > 1):
                self._balance()
            self._flags()
        if hint := words.leak_hint(self._report.whole):
            self._console.print()
            self._print(Text(hint))
        if self._report.verdict:
            self._violations()

    def _opening(self) -> None:
        stats = self._stats
        lines = words.memory(stats), words.unexplained(stats), words.headline(stats)
        first, *rest = filter(None, lines)
        self._say([words.banner(stats) + first, *rest], "bold")
        self._say([f"{words.whereabouts(stats)}.".capitalize()])
        self._say(filter(None, [words.selected(self._report.purview)]))
        self._say(words.caveats(stats), "yellow")

    def _growth(self) -> None:
        growth = self._report.growth
        assert growth
        changes, more = self._report.changes()
        self._console.print()
        self._heading(f"Growth since {words.moment(growth.since)}", "DB", "Keys", "Bytes", "")
        for each in changes:
            keys, size, remark = words.change_cells(each)
            name = words.some_of(each.patterns or each.earlier_patterns)
            self._line(name, str(each.db), keys, size, Text(remark, "yellow"))
        if more:
            self._say([f"({more:,} more)"])
        if not changes and any(each.trend != "unknown" for each in growth.changes):
            self._say([words.no_change(growth)])
        self._say(growth.notes, "yellow")

    def families(self) -> None:
        stats = self._stats
        self._header("Families", "Keys", "No TTL", "Types", db="DB")
        for each in stats.families:
            self._family(printable(each.pattern) or '""', each)
        if stats.others:
            self._family(f"({stats.other_families:,} more)", stats.others)

    def _family(self, name: str, family: Family) -> None:
        types = ", ".join(family.types)
        if len(types) > 12 and len(family.types) > 1:
            types = f"{next(iter(family.types))} +{len(family.types) - 1}"
        self._row(name, family, figures.lasting_share(family), types, db=family.db)

    def _biggest(self) -> None:
        if not self._stats.biggest:
            return
        self._console.print()
        self._header(words.biggest_title(self._stats), "Members", "TTL", "Type", db="DB")
        for each in self._stats.biggest:
            members = "" if each.members is None else f"{each.members:,}"
            rest = self._rest(each.bytes, words.ttl_of(each, self._stats), each.type or "")
            self._line(shown(each.key), str(each.db), members, words.size_of(each), rest)

    def _expiries(self) -> None:
        if self._stats.expiries:
            self._console.print()
            self._header("Expiring", "Keys")
            for row in words.expiry_rows(self._stats):
                self._row(*row)

    def _balance(self) -> None:
        self._console.print()
        self._header("Nodes", "Keys", "Slots")
        for node in self._stats.nodes:
            self._row(printable(node.address), node, f"{node.slots:,}")
        if not self._stats.slots:
            return
        self._console.print()
        self._header("Heaviest slots", "Keys")
        for each in self._stats.slots[:_SLOTS_SHOWN]:
            tag = "" if each.tag is None else f" {{{shown(each.tag)}}}"
            self._row(f"{each.slot}{tag} on {printable(each.node)}", each)

    def _flags(self) -> None:
        self._console.print()
        self._say(["Flags that select each family, for scan, expire or delete"], "bold")
        families = sorted(self._stats.families, key=lambda each: each.db or 0)
        for db, some in itertools.groupby(families, lambda each: each.db):
            if db or self._db_width:
                self._say([f"In database {db}, so with /{db} at the end of the URL:"], "dim")
            for each in some:
                line = words.flags(each)
                if len(each.exclude) > _MOST_EXCLUDES:
                    # Some of the flags would select too much, so none of them is shown.
                    count = plural(len(each.exclude), "exclude")
                    line = f"({printable(each.pattern)} needs {count}, which --format json lists)"
                self._print(Text(f"  {line}"))

    def _violations(self) -> None:
        verdict = self._report.verdict
        assert verdict
        self._console.print()
        self._say([words.judgement(self._report)], "bold green" if verdict.passed else "bold red")
        for each in verdict.violations:
            name = printable(each.pattern) or '""'
            self._print(Text.assemble((name, "bold"), f"  {each.rule}: {each.detail}"))
            self._print(Text(f"  such as {', '.join(map(shown, each.examples))}", "dim"))

    def _header(
        self, title: str, keys: str, figure: str = "", text: str = "", db: str = ""
    ) -> None:
        size = "" if self._stats.bytes is None else "Bytes"
        share = self._share_width + 1 + self._bar_width
        self._heading(
            title, db, keys, size, f"{'Share':<{share}}  {figure:>{self._figure_width}}  {text}"
        )

    def _heading(self, title: str, db: str, keys: str, size: str, rest: str) -> None:
        self._line(Text(title, "bold not dim"), db, keys, size, Text(rest), style="dim")

    def _row(self, name: str, row: Row | Subtotal, *rest: str, db: int | None = None) -> None:
        cells = "" if db is None else str(db), figures.keys(row), figures.size(row)
        self._line(name, *cells, self._rest(row.keys if row.bytes is None else row.bytes, *rest))

    def _rest(self, weight: int, figure: str = "", text: str = "") -> Text:
        """The share with its bar, and the two columns after it."""
        share = figures.share(weight, self._whole, is_estimate=bool(self._stats.sample))
        bar = self._bar(min(1, weight / self._whole)).ljust(self._bar_width)
        return Text.assemble(
            f"{share:>{self._share_width}} ",
            (bar, "cyan"),
            f"  {figure:>{self._figure_width}}  {text[:12]}",
        )

    def _line(
        self, name: str | Text, db: str, keys: str, size: str, rest: Text, style: str = ""
    ) -> None:
        line = Text.assemble(name, style=style)
        if line.cell_len > self._name_width:
            self._print(line)
            line = Text(style=style)
        line.pad_right(self._name_width - line.cell_len)
        if self._db_width:
            line.append(db.rjust(self._db_width))
        self._print(line + f"  {keys:>{self._keys_width}}  {size:>{9 + self._margin}}  " + rest)

    def _bar(self, share: float) -> str:
        if not self._terminal:
            return "#" * round(share * self._bar_width)
        blocks, eighths = divmod(round(share * self._bar_width * 8), 8)
        return "█" * blocks + " ▏▎▍▌▋▊▉"[eighths].strip()

    def _say(self, sentences: Iterable[str], style: str = "") -> None:
        for each in sentences:
            self._console.print(Text(each, style))

    def _print(self, line: Text) -> None:
        line.rstrip()
        self._console.print(line, soft_wrap=True)
