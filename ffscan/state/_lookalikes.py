"""Patterns that are valid globs, but were probably meant as something else."""

import re
from collections.abc import Callable, Iterator

import attrs

from ffscan.state._patterns import escape, masked

_MOST_GUESSES = 8
_QUOTE = b"['\"`]|\xe2\x80[\x98\x99\x9c\x9d]"
_BYTE = rb"\\x([0-9a-f]{2})"
_REGEX = re.compile(
    rb"""\A\^ | \$\Z | \.\+ | \\[dws] | \|(?!\*) | \(\?[i:] | (?<=\])(?:\+|\{\d+\})
    | (?<![\w*?\]\x80-\xff])\.\*""",
    re.VERBOSE,
)
_DOT_AS_SEPARATOR = re.compile(rb"\.[^*]|\*\.")
_FROM_REGEX = {
    b".*": b"*",
    b".+": b"?*",
    b"\\d": b"[0-9]",
    b"\\w": b"[0-9A-Za-z_]",
    b"\\s": b" ",
    b"\\.": b".",
    b"+": b"*",
    b"(": b"",
    b")": b"",
}


@attrs.frozen
class Lookalike:
    """What a pattern looks like, and how to write each of its two meanings."""

    kind: str
    globs: tuple[bytes, ...]
    """What was probably meant."""
    literal: bytes
    """The pattern with a backslash before each character that misleads."""


@attrs.frozen
class _Kind:
    name: str
    find: Callable[[bytes], re.Match[bytes] | None]
    """Finds, in a masked pattern, a character that gives it away."""
    translate: Callable[[bytes], list[bytes]]


def lookalike(pattern: bytes) -> Lookalike | None:
    """None for a pattern that looks like nothing but a glob."""
    signs = list(_signs(pattern))
    if not signs:
        return None
    kind, literal = signs[0][0], pattern
    while sign := next(_signs(literal), None):
        literal = literal[: sign[1]] + b"\\" + literal[sign[1] :]
    return Lookalike(kind.name, tuple(kind.translate(pattern)), literal)


def _signs(pattern: bytes) -> Iterator[tuple[_Kind, int]]:
    bare = masked(pattern)
    return ((kind, found.start()) for kind in _KINDS if (found := kind.find(bare)))


def _find_regex(bare: bytes) -> re.Match[bytes] | None:
    """The `.*` in `app.cache.*` is no sign, since that pattern has dots between its words."""
    return _REGEX.search(bare) or (
        None if _DOT_AS_SEPARATOR.search(bare) else re.search(rb"\.\*", bare)
    )


def _from_regex(pattern: bytes) -> list[bytes]:
    plain = pattern.replace(b"(?i)", b"").replace(b"(?:", b"(")
    choices = _expand(plain, rb"\(([^()]*\|[^()]*)\)", b"|")
    return [_from_branch(each) for choice in choices for each in choice.split(b"|")][:_MOST_GUESSES]


def _from_branch(regex: bytes) -> bytes:
    body = re.sub(rb"\{\d+(,\d*)?\}", b"*", regex.removeprefix(b"^").removesuffix(b"$"))
    body = re.sub(rb"\.[*+]|\\.|.", lambda found: _FROM_REGEX.get(found[0], found[0]), body)
    if not regex.endswith(b"$"):
        body += b"*"
    elif not regex.startswith(b"^"):
        body = b"*" + body
    return re.sub(rb"\*+", b"*", body)


def _expand(pattern: bytes, group: bytes, separator: bytes) -> list[bytes]:
    """The first few patterns that come of taking one choice from each group."""
    found = re.search(group, pattern)
    if not found:
        return [pattern]
    tails = _expand(pattern[found.end() :], group, separator)
    heads = [pattern[: found.start()] + each for each in found[1].split(separator)]
    return [head + tail for head in heads for tail in tails][:_MOST_GUESSES]


def _from_printed(pattern: bytes) -> list[bytes]:
    """A byte that cannot be typed becomes `?`."""

    def respell(found: re.Match[bytes]) -> bytes:
        byte = int(found[1], 16)
        return escape(bytes([byte])) if 0x20 <= byte < 0x7F else b"?"

    return [re.sub(_BYTE, respell, pattern.removeprefix(b'"').removesuffix(b'"'))]


_KINDS = (
    _Kind("a key as scan prints it", re.compile(_BYTE).search, _from_printed),
    _Kind(
        "a glob with its quotes left on",
        re.compile(rb"\A(?:%b).*(?:%b)\Z" % (_QUOTE, _QUOTE), re.DOTALL).search,
        lambda pattern: [re.sub(rb"\A(?:%b)|(?:%b)\Z" % (_QUOTE, _QUOTE), b"", pattern)],
    ),
    _Kind("a regular expression", _find_regex, _from_regex),
    _Kind(
        "a shell's choice in braces",
        re.compile(rb"\{[^{}]*,[^{}]*\}").search,
        lambda pattern: _expand(pattern, rb"\{([^{}]*,[^{}]*)\}", b","),
    ),
    _Kind(
        "a glob with stray space around it",
        re.compile(rb"\A\s|\s\Z").search,
        lambda pattern: [pattern.strip()],
    ),
    _Kind(
        "several globs in one",
        re.compile(rb"(?<=\*)[,; ](?=.*[^*]\*)").search,
        lambda pattern: re.split(rb"(?<=\*)[,; ]+", pattern),
    ),
    _Kind(
        "a pattern for SQL's LIKE",
        re.compile(rb"%\Z").search,
        lambda pattern: [pattern.replace(b"%", b"*")],
    ),
    _Kind(
        "a prefix",
        lambda bare: None if b"*" in bare else re.search(rb":\Z", bare),
        lambda pattern: [pattern + b"*"],
    ),
)
