"""Timers' members as arguments, and as output that can be pasted into a shell as an argument."""

import os
import re
import shlex

from ffscan._cli import formats

_QUOTED = re.compile(rb'"((?:[^"\\]|\\x[0-9a-f]{2})*)"')


def from_argument(argument: str) -> bytes:
    """The member itself or, if it is in double quotes, what `formats.quote` was given."""
    word = os.fsencode(argument)
    if quoted := _QUOTED.fullmatch(word):
        return re.sub(rb"\\x(..)", lambda found: bytes([int(found[1], 16)]), quoted[1])
    return word


def as_argument(member: bytes) -> str:
    """Printable text that `from_argument` reads back, and that passes for no flag and no URL."""
    text = member.decode(errors="surrogateescape")
    if text and text.isprintable() and text[0] not in '"-' and "://" not in text:
        return text
    return formats.quote(member).decode()


def for_shell(member: bytes) -> str:
    return shlex.quote(as_argument(member))
