"""A key's shape is its printable text, with a mark in place of whatever is plainly an id.

Words such as `s3` and `user42` stay for now, since only their neighbours can tell what they are.
The marks are control characters, so that a `*` in a key is text like any other.
"""

import collections
import itertools
import operator
import re
from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")

ID = "\1"
ADDRESS = "\2"
"""An email address or a host name. The words just before it may be part of it."""
CROWD = "\3"
"""One of many words that were seen in this place."""
GUESS = "\4"
"""Ends the first letters of a random word, which may yet prove to be a prefix."""
DATE = "\5"
WILD = ID + ADDRESS + CROWD + DATE

PRONOUNCEABLE = re.compile(r"(?:[b-df-hj-np-tv-xz]{0,3}+[aeiouy]{1,2}+)++[b-df-hj-np-tv-xz]{0,3}")

_MAX_LENGTH = 200
_SAMPLE = 50
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_HEX = re.compile(
    rb"[0-9a-f](?<![0-9a-zA-Z].)[0-9a-f]{7}"
    rb"(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}+)(?![0-9a-zA-Z])"
)
_TELLING_DIGITS = re.compile(rb"(?<=[a-zA-Z])0{1,3}(?!0)|(?<!0)0{1,3}(?=[a-zA-Z])|(?<=^:)0")
"""In a key with its digits as 0, the digits that its shape may keep."""

_ONLY_WORDS = re.compile(rb"(?:(?![a-f]{2,}+(?![a-z]))[a-z]{1,11}+(?:[-_:/ ]{1,2}+|\Z)){1,15}+")
"""A key of a few short words, none of which could be hexadecimal, has no id to hide."""
_FREE_TEXT = re.compile(rb"http|[?@%%]|[^ -~]|\A.{%d}" % _MAX_LENGTH)

_DOMAINS = "com|org|net|edu|gov|io|co|uk|de|fr|nl|jp|cn|ru|br|au|ca|eu|internal|example"
_URL = re.compile(r"(?<=http)s?(?:://|%3A%2F%2F).*|\?[\w\[\]%.-]+=.*")
_EMAIL = re.compile(
    r"(?<![^\W_])(?:[^\W_]++\.)?[^\W_]++(?:\+\w++)?(?:@|%40)[^\W_][\w-]*+(?:\.[a-zA-Z0-9-]++)*"
)
_HAS_HOST = re.compile(rf"\.(?:{_DOMAINS})\b")
_HOST = re.compile(
    rf"(?:(?<=[:/|{{=])(?:[a-z0-9-]++\.)+|(?<![a-z0-9])[a-z0-9]++\.(?:co\.)?)(?:{_DOMAINS})(?![^\W_]|[.-])"
)
_HAS_DASHED_ID = re.compile(r"-(?:\d\d|[0-9a-fA-F]{4})-")
_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}(?![^\W_])")
_DATE = re.compile(r"(?<![^\W_])\d{4}-\d\d-\d\d(?![^\W_])")
_NOTATIONS = re.compile(
    r"""(?<![^\W_]) (?:
      \d+x\d+                                                        # a picture's size
    | HH (?: (?::HH){5} | (?:-HH){5} )                               # a MAC address
    | (?:\dH{3}|fe\d\d|f[cd]HH) (?=(?::H{1,4})*::|(?::H{1,4}){7}) (?::H{0,4}){2,7}  # IPv6
    | (?<=:) :: (?:ffff:)? \d+
    | \d{4}-?\d\d-?\d\d T [\d:.]*\d Z?                               # a time
    | (?<=[:/|{=_,]) -\d+                                            # a negative number
    | [a-z]{2} [_-] [A-Z]{2} (?![\w-])                               # a locale
    ) (?![^\W_])""".replace("H", "[0-9a-fA-F]"),
    re.VERBOSE,
)
_MIXED_RUN = re.compile(
    r"(?<![\w+/-])(?=[a-z0-9_+/-]*+[A-Z])[\w+/-]{6,}+(?:=++(?!\w)|%3D)*", re.ASCII
)
_PIECES = re.compile(r"([_+/-]+)")
_PLAIN = re.compile(r"(?=.*[aeiouy])[A-Z]?[a-z]{3,}(?:[A-Z][a-z]{2,})*|[A-Z]{5,}|v\d+")
_NUMBER = re.compile(r"\d(?<![^\W_].)(?!(?<=^:.):)\d*+(?![^\W_])", re.MULTILINE)
"""A word of digits, other than the version in a key that begins like `:1:`."""
_SUSPECT = re.compile(
    r"(?<![a-zA-Z0-9])(?:[a-zA-Z]*+\d[a-zA-Z0-9]*+|[a-zA-Z]{12,}+|[a-f]{8,}+(?![a-zA-Z]))"
)
_HASH = re.compile(r"(?=.*\d)[0-9a-fA-F]{4,}|[a-f]{8,}")
_NAMED_NUMBER = re.compile(r"([a-zA-Z]+?)(?:\d{4,}|[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64})")
_NOISE = re.compile(
    r"""
      \d[a-zA-Z]+\d                        # letters between digits
    | \d{4}                                # a long number
    | ^(?=.{16}) .* \d[a-z]                # a long word that goes on after a digit
    | ^(?=.{12}) .* [b-df-hj-np-tv-xz]{7}  # more consonants in a row than words have
    | ^(?=.{20}) .* [b-df-hj-np-tv-xz]{6}
    | ^(?=.{6}) \d+[A-Z]+$                 # a code such as 42XKQP
    """,
    re.VERBOSE,
)
_AROUND_DIGITS = re.compile(r"([a-zA-Z]*)\d+([a-zA-Z]*)")
_CAMEL_CASE = re.compile(
    r"(?=.*[a-z]{3})(?:[a-z]+|[A-Z]{1,5}(?:[aeiouy][a-z]*|[a-z]{1,2}[aeiouy][a-z]*)|\d++)++[A-Z]{0,4}"
)
_CASE_CHANGE = re.compile(r"[a-z]\d*[A-Z]|[A-Z][A-Z0-9][a-z]")
_FIRST_LETTERS = re.compile(r"(?=.{11})[a-zA-Z][a-z]{2,19}")
_NAME = re.compile(
    r"(?:[a-zA-Z][a-z]{2}|[A-Z]{3}|[a-z]{2}(?=[:_]\w\w))\w*[:._-]|[a-zA-Z][a-z]{4}", re.ASCII
)
_LOOSE_ENDS = re.compile(
    rf"[-_+](?:(?<=:.)[-_+]*+(?=[{WILD}]|[a-zA-Z]++{GUESS})|(?<=[{WILD}{GUESS}].)[-_+]*+$)",
    re.MULTILINE,
)
_NEIGHBOURS = re.compile(rf"[{WILD}](?:[-:/|#=._ ,;+@%~]*[{WILD}])+")


def alike(keys: list[bytes]) -> list[list[int]]:
    """The keys' indexes, in groups that each have one shape.

    A key may cost about a microsecond. So the interpreter's own loops sort the page by its text
    without digits, and Python code runs once for each group.
    """
    page = b"\n".join(keys)
    if page.count(b"\n") >= len(keys):
        page = b"\n".join([key.replace(b"\n", b"\0") for key in keys])
    sample = b"\n".join(keys[:_SAMPLE]).translate(_DIGITS_TO_ZERO).split(b"\n")
    if len(set(sample)) > len(sample) / 4:
        page = _LONG_HEX.sub(b"0000", page)
    outlines = page.translate(_DIGITS_TO_ZERO).split(b"\n")
    lines: list[bytes] = []
    groups: list[list[int]] = []
    for outline, members in _grouped(outlines, range(len(keys))).items():
        if len(members) > 1 and (spans := [m.span() for m in _TELLING_DIGITS.finditer(outline)]):
            lines = lines or page.split(b"\n")
            digits = operator.itemgetter(*[slice(*span) for span in spans])
            groups.extend(_grouped(map(digits, map(lines.__getitem__, members)), members).values())
        else:
            groups.append(members)
    return groups


def _grouped(labels: Iterable[K], indexes: Iterable[int]) -> dict[K, list[int]]:
    groups = collections.defaultdict[K, list[int]](list)
    collections.deque(map(list.append, map(groups.__getitem__, labels), indexes), maxlen=0)
    return groups


def shapes_of(keys: list[bytes]) -> list[str]:
    """The shape of each key."""
    is_own_shape = list(map(_ONLY_WORDS.fullmatch, keys))
    others = iter(_with_marks(list(itertools.compress(keys, map(operator.not_, is_own_shape)))))
    return [
        key.decode() if is_own else next(others)
        for key, is_own in zip(keys, is_own_shape, strict=True)
    ]


def hides_text(shape: str, key: bytes) -> bool:
    """Whether the marks of a key's shape may stand for any text, as in a URL or binary data."""
    return CROWD in shape or ADDRESS in shape or (ID in shape and bool(_FREE_TEXT.search(key)))


def _with_marks(keys: list[bytes]) -> list[str]:
    text = "\n".join(map(_readable, keys))
    if "http" in text or "?" in text:
        text = _URL.sub(ID, text)
    if "@" in text or "%40" in text:
        text = _EMAIL.sub(ADDRESS, text)
    if _HAS_HOST.search(text):
        text = _HOST.sub(ADDRESS, text)
    if _HAS_DASHED_ID.search(text):
        text = _DATE.sub(DATE, _UUID.sub(ID, text))
    text = _NOTATIONS.sub(ID, text)
    if not text.islower():
        text = _MIXED_RUN.sub(_without_base64, text)
    text = _SUSPECT.sub(_without_noise, _NUMBER.sub(ID, text))
    return joined(trimmed(text)).split("\n")


def joined(shape: str) -> str:
    """The shape with one mark for each run of marks, so that a date or a path is one id."""
    return _NEIGHBOURS.sub(lambda run: CROWD if CROWD in run[0] else run[0][0], shape)


def trimmed(shape: str) -> str:
    """The shape without the `-`, `_` or `+` with which a random id can begin or end."""
    return _LOOSE_ENDS.sub("", shape)


def _readable(key: bytes) -> str:
    """The text before a key turns binary or grows too long, or else after its binary header."""
    text = key[:_MAX_LENGTH].decode(errors="surrogateescape")
    if text.isprintable() and len(key) <= _MAX_LENGTH:
        return text or ID
    binary = [i for i, char in enumerate(text) if not char.isprintable()] or [len(text)]
    start = text[: binary[0]]
    if _NAME.match(start) or len(start) == len(text):
        last_separator = max(map(start.rfind, ":" if ":" in start else "_/"))
        return start[: last_separator + 1] + ID
    rest = text[binary[-1] + 1 :]
    if rest and ord(rest[0]) == len(rest[1:].encode()):
        rest = rest[1:]  # The header ends in the length of the text, which can be a printable byte.
    if _NAME.match(rest):
        return ID + rest + ID * (len(key) > _MAX_LENGTH)
    return start[: start.find(":") + 1] + ID if re.match(r"[a-z]+:", start) else ID


def _is_jumbled(word: str) -> bool:
    """Whether the word mixes its cases as no name does."""
    if not _CASE_CHANGE.search(word):
        return False
    return not _CAMEL_CASE.fullmatch(word) or sum(map(str.isupper, word)) * 3 > len(word) + 3


def _without_base64(run: re.Match[str]) -> str:
    """Hide a token in mixed case, along with the scraps that its own `-_+/` cut off it."""
    parts = _PIECES.split(run[0])
    jumbled = [i for i in range(0, len(parts), 2) if len(parts[i]) > 4 and _is_jumbled(parts[i])]
    if not jumbled:
        return run[0]
    first, last = jumbled[0], jumbled[-1]
    opens_key = run.string[run.start() - 1 : run.start()] in ("", "\n")
    while first and not _PLAIN.fullmatch(parts[first - 2]):
        if first == 2 and opens_key and parts[0].islower():
            break
        first -= 2
    while last + 2 < len(parts) and not _PLAIN.fullmatch(parts[last + 2]):
        last += 2
    if first and len(parts[first - 1]) > 1:
        parts[first - 1] = parts[first - 1][0]
    mark = _guess(parts[first]) if first == last else ID
    return "".join([*parts[:first], mark, *parts[last + 1 :]])


def _without_noise(found: re.Match[str]) -> str:
    word = found[0]
    if _HASH.fullmatch(word):
        return ID
    if named := _NAMED_NUMBER.fullmatch(word):
        return named[1] + ID
    return _guess(word) if len(word) > 4 and (_NOISE.search(word) or _is_garbled(word)) else word


def _is_garbled(word: str) -> bool:
    """Whether a word with digits has letters that spell nothing, unlike `sha256` or `s3bucket`."""
    found = _AROUND_DIGITS.fullmatch(word) if word.islower() or word.isupper() else None
    if not found or len(word) < 6:
        return False
    head, tail = found[1].lower(), found[2].lower()
    if tail and not (len(tail) > 2 and PRONOUNCEABLE.fullmatch(tail)):
        return True
    return len(head) > 4 and not PRONOUNCEABLE.fullmatch(head)


def _guess(word: str) -> str:
    letters = _FIRST_LETTERS.match(word)
    return letters[0] + GUESS if letters else ID
