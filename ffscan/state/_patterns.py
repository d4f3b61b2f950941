"""The server's glob patterns: matching keys, and finding the one slot that can hold matches."""

import functools
import re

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
    if not key:
        return pattern in (b"", b"*")  # The server does not match the empty key with `**`.
    return _compile(pattern).fullmatch(key) is not None


def pinned_slot(pattern: bytes | str) -> int | None:
    """The slot of every key that `pattern` matches, or None if they may lie in several.

    Only the literal start of the pattern counts: after a wildcard, a brace proves nothing.
    """
    prefix = bytearray()
    for token in _TOKEN.finditer(pattern.encode() if isinstance(pattern, str) else pattern):
        if token["literal"] is None:
            return key_slot(bytes(prefix)) if hash_tag(bytes(prefix)) else None
        prefix += token["literal"]
    return key_slot(bytes(prefix))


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


@functools.lru_cache(maxsize=32)
def _compile(pattern: bytes) -> re.Pattern[bytes]:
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
    return re.compile(regex, re.DOTALL)


def _byte_class(items: bytes, *, negated: bool) -> bytes:
    listed: set[int] = set()
    for escaped, start, end, single in re.findall(_CLASS_ITEM, items, re.DOTALL):
        # Servers on x86 compare the ends of a range as signed bytes.
        ends = [int.from_bytes(byte, signed=True) for byte in (escaped, start, end, single) if byte]
        listed.update(byte % 256 for byte in range(min(ends), max(ends) + 1))
    allowed = bytes(byte for byte in range(256) if (byte in listed) != negated)
    return b"[%s]" % re.escape(allowed) if allowed else b"(?!)"
