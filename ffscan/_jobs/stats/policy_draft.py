"""Writing a policy that today's keys pass.

Patterns overlap, so a policy may put a key in another family than `stats` does. Which families
must be durable is therefore found by sorting the very keys that have no TTL. Until the patterns
are known, their names wait in a temporary file.
"""

import collections
import contextlib
import marshal
import re
import tempfile
from collections.abc import Iterator
from typing import IO

import tomli_w

from ffscan._errors import Error
from ffscan._jobs.stats.result import KeyStats
from ffscan._keyspace.facts import Facts
from ffscan._text import plural, printable
from ffscan._units import format_size
from ffscan.state._patterns import sorter

_MOST_FAMILIES = 1000
_PREAMBLE = """\
# A policy for `ffscan stats --policy`, written from the keys of {taken_at}.
#
# A key belongs to the first family that matches it, and a key of no family is a violation.
# Every key must expire, unless its family has `durable = true`. A family can have limits too:
#
#   max_ttl = "30d"          every key must expire within this time
#   max_keys = 1_000_000     the most keys in the family
#   max_bytes = "2GB"        the most memory for the family
#   max_key_bytes = "1MB"    the most memory for any one key
"""


@contextlib.contextmanager
def open_draft() -> Iterator["PolicyDraft"]:
    with tempfile.TemporaryFile(buffering=0) as file:
        yield PolicyDraft(file)


class PolicyDraft:
    """Give it every batch of a census, and then ask for the `text`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lengths: list[int] = []

    def add(self, facts: Facts) -> None:
        lasting = [
            key for key, ttl in zip(facts.keys, facts.ttls_ms or (), strict=False) if ttl < 0
        ]
        if not lasting:
            return
        data = marshal.dumps(lasting)
        self._lengths.append(len(data))
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise Error(
                f"cannot keep the keys without a TTL in a temporary file: {error.strerror}; "
                "set TMPDIR to a folder with room for their names"
            ) from None

    def text(self, stats: KeyStats) -> str:
        """The policy, given a result that lists every family."""
        keys, sizes = collections.Counter[str](), collections.Counter[str]()
        for rank, family in enumerate(stats.families):
            pattern = _typable(family.pattern) if rank < _MOST_FAMILIES else "*"
            keys[pattern] += family.keys
            sizes[pattern] += family.bytes or 0
        patterns = _narrow_before_wide(list(keys))
        lasting = self._count_lasting(patterns)
        lines = [_PREAMBLE.format(taken_at=printable(stats.taken_at))]
        for number, pattern in enumerate(patterns, 1):
            size = f", {format_size(sizes[pattern])}" if sizes[pattern] else ""
            lines.append(f"# {plural(keys[pattern], 'key')}{size}.")
            if pattern == "*":
                lines.append("# This takes every other key, so that none counts as undeclared.")
            lines += ["[[families]]", tomli_w.dumps({"match": pattern}).rstrip("\n")]
            if count := lasting[number]:
                lines.append(
                    f"durable = true  # {plural(count, 'key')} had no TTL. "
                    "If that is a leak, delete this line."
                )
            lines.append("")
        if not patterns:
            lines.append("families = []\n")
        return "\n".join(lines)

    def _count_lasting(self, patterns: list[str]) -> collections.Counter[int]:
        sort = sorter(each.encode() for each in patterns)
        counts = collections.Counter[int]()
        self._file.seek(0)
        for length in self._lengths:
            counts.update(sort(marshal.loads(self._file.read(length))))
        return counts


def _typable(pattern: str) -> str:
    """The pattern with `?` for bytes that are no text, and with no space at either end."""
    pattern = "".join(
        char if char.isprintable() else "?" * len(char.encode(errors="surrogateescape"))
        for char in pattern
    )
    return re.sub(r"^ | $", "[ ]", pattern)


def _narrow_before_wide(patterns: list[str]) -> list[str]:
    """An order in which no pattern hides a later one."""
    # A pattern that matches the text of another has fewer fixed characters, or as many and more
    # stars.
    return sorted(patterns, key=lambda each: (each.count("*") - len(each), each.count("*"), each))
