"""The server's glob patterns: matching keys, and finding the one slot that can hold matches."""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator

from ffscan.state._slots import hash_tag, key_slot

# In a class, a range may end on any byte, even `]`. An unclosed class ends with the pattern.
_CLASS_ITEM = rb"\\(.)|([^\]])-(.)|([^\]])"
# The items must not be repeated with `*+`, which makes `re` raise SystemError for some groups.
_TOKEN = re.compile(
    rb"(?P<star>\*+)|(?P<any>\?)|\[(?P<negated>\^?)(?P<items>(?:%s)*)\]?|\\?(?P<literal>.)"
    % _CLASS_ITEM,
    re.DOTALL,
)


def matches(pattern: bytes, key: bytes) -> bool:
    """Whether `SCAN MATCH pattern` would return `key`. Takes O(len(pattern) * len(key))."""
    return bool(matcher((pattern,))(key))


@functools.lru_cache(maxsize=64)
def matcher(patterns: tuple[bytes, ...]) -> Callable[[bytes], object]:
    """A function that is true of a key if any of the patterns matches it. There must be one."""
    return re.compile(b"|".join(map(_as_regex, patterns)), re.DOTALL).fullmatch


def sorter(patterns: Iterable[bytes]) -> Callable[[Iterable[bytes]], Iterator[int]]:
    """A function that numbers keys by the first pattern that matches each, counted from 1.

    A key that matches none gets the number after the last pattern's.
    """
    # `re` skips a branch at a glance if it begins with a plain byte, so the lookahead moves back.
    branches = [
        regex[5:] + b"(?<=.)" if regex.startswith(b"(?=.)") else regex
        for regex in map(_as_regex, patterns)
    ]
    match = re.compile(b"()|".join([*branches, b".*()"]), re.DOTALL).fullmatch
    return lambda keys: map(operator.attrgetter("lastindex"), map(match, keys))


def covering(patterns: tuple[bytes, ...]) -> bytes | None:
    """One pattern that matches whatever any of these does. None stands for every key."""
    if len(patterns) == 1:
        return patterns[0]
    columns = zip(*(_literal_start(each)[0] for each in patterns), strict=False)
    alike = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
    shared = bytes(column[0] for column in alike)
    return escape(shared) + b"*" if shared else None


def escape(text: bytes) -> bytes:
    """The pattern that matches just this text."""
    return re.sub(rb"[*?\[\]\\]", rb"\\\g<0>", text)


def masked(pattern: bytes) -> bytes:
    """The pattern with `_` over each escape and the inside of each class.

    An escaped letter stays, since a glob has no need of one.
    """

    def mask(token: re.Match[bytes]) -> bytes:
        text = token[0]
        if text.startswith(b"[") and len(text) > 1:
            return b"[" + b"_" * (len(text) - 2) + b"]"
        return b"__" if len(text) == 2 and token["literal"] and not text[1:].isalpha() else text

    return _TOKEN.sub(mask, pattern)


def pinned_slot(pattern: bytes | str) -> int | None:
    """The slot of every key that `pattern` matches, or None if they may lie in several.

    Only the literal start of the pattern counts: after a wildcard, a brace proves nothing.
    """
    start, is_all = _literal_start(pattern.encode() if isinstance(pattern, str) else pattern)
    return key_slot(start) if is_all or hash_tag(start) else None


def _literal_start(pattern: bytes) -> tuple[bytes, bool]:
    """The text before the first wildcard, and whether that is the whole pattern."""
    start = bytearray()
    for token in _TOKEN.finditer(pattern):
        if token["literal"] is None:
            return bytes(start), False
        start += token["literal"]
    return bytes(start), True


def unambiguous(pattern: bytes, *, negate: bool = False) -> bytes:
    """Respell each class that opens with `!`, which negates in a shell and not on a server.

    The result matches what `pattern` matches on a server or, with `negate`, in a shell.
    """

    def respell(token: re.Match[bytes]) -> bytes:
        if not token[0].startswith(b"[!"):
            return token[0]
        rest = token[0][2:]
        if negate:
            return b"[^" + rest
        # An escaped byte cannot begin a range, so a range keeps a `!` of its own.
        return (rb"[\!!" if rest.startswith(b"-") and rest[1:] else rb"[\!") + rest

    return _TOKEN.sub(respell, pattern)


def _as_regex(pattern: bytes) -> bytes:
    pieces: list[list[bytes]] = [[]]
    for token in _TOKEN.finditer(pattern):
        if token["star"]:
            pieces.append([])
        elif token["any"]:
            pieces[-1].append(b".")
        elif token["literal"]:
            pieces[-1].append(re.escape(token["literal"]))
        else:
            pieces[-1].append(_byte_class(token["items"], negated=bool(token["negated"])))
    regex, *rest = (b"".join(piece) for piece in pieces)
    if rest:
        # Between two stars the earliest match is as good as any, so it is never reconsidered.
        regex += b"".join(b"(?>.*?%s)" % piece for piece in rest[:-1]) + b".*" + rest[-1]
    # The server matches the empty key with `*`, and not with `**`.
    return regex if pattern in (b"", b"*") else b"(?=.)" + regex


def _byte_class(items: bytes, *, negated: bool) -> bytes:
    listed: set[int] = set()
    for escaped, start, end, single in re.findall(_CLASS_ITEM, items, re.DOTALL):
        # Servers on x86 compare the ends of a range as signed bytes.
        ends = [int.from_bytes(byte, signed=True) for byte in (escaped, start, end, single) if byte]
        listed.update(byte % 256 for byte in range(min(ends), max(ends) + 1))
    allowed = bytes(byte for byte in range(256) if (byte in listed) != negated)
    return b"[%s]" % re.escape(allowed) if allowed else b"(?!)"
