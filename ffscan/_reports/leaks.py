"""What `ffscan prune` prints when it looks for leaks."""

import shlex
from collections.abc import Iterable

from ffscan._jobs.prune.leaks.result import Leak, Leaks
from ffscan._reports.figures import percent
from ffscan._reports.names import json_field, shown, to_json
from ffscan._text import plural, printable
from ffscan._units import format_size


def mending_flags(leak: Leak) -> list[str]:
    words = ["--match", leak.match]
    for each in leak.exclude:
        words += "--exclude", each
    return [*words, "--type", leak.type, "--target", leak.target]


def for_a_shell(words: Iterable[str]) -> str:
    """A command line without a control character. Bash and zsh read those from `$'...'`."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        raw = word.encode(errors="surrogateescape")
        plain = {*range(0x20, 0x7F)} - {*b"'\\"}
        return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in raw) + "'"

    return " ".join(map(quoted, words))


def as_json(leak: Leak, command: str) -> str:
    names = "db", "match", "exclude", "type", "target", "indexes", "members", "dead", "bytes"
    record = {name: getattr(leak, name) for name in names}
    record |= json_field("live_example", leak.live_example)
    record |= json_field("dead_example", leak.dead_example)
    return to_json({**record, "command": command}) + "\n"


def as_table(rows: list[tuple[Leak, str]]) -> str:
    """Each leak with its examples and its command, none of which is ever wrapped."""
    if not rows:
        return ""
    table = [("Indexes", "A member's key", "DB", "Members", "Dead", "To gain")]
    for leak, _ in rows:
        gain = "" if leak.bytes is None else format_size(leak.bytes)
        figures = str(leak.db), f"{leak.members:,}", percent(leak.dead, leak.members), gain
        table.append((printable(leak.match), printable(leak.target), *figures))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading, *lines = (
        "  ".join(map("{:{}{}}".format, row, "<<>>>>", widths)).rstrip() for row in table
    )
    blocks = (
        f"{line}\n  live: {shown(leak.live_example)}\n  dead: {shown(leak.dead_example)}\n"
        f"  {command}\n"
        for line, (leak, command) in zip(lines, rows, strict=True)
    )
    return heading + "\n" + "\n".join(blocks)


def closing_lines(found: Leaks) -> list[str]:
    lines = [
        why if db is None else f"database {db} was not searched in full: {why}"
        for db, why in found.missed.items()
    ]
    if found.dbs:
        leaks = plural(len(found.leaks), "leak") if found.leaks else "no leak"
        indexes = f"{found.indexes:,} {'index' if found.indexes == 1 else 'indexes'}"
        dbs = f"database{'s' * (len(found.dbs) > 1)} {', '.join(map(str, found.dbs))}"
        lines.append(f"found {leaks} among {indexes} in {dbs}")
    if found.leaks:
        lines.append("the figures come from samples; each command previews, and mends with --yes")
    return lines
