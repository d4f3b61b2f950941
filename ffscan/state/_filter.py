"""Which keys a scan is after."""

import difflib
import enum
import functools
import re

import attrs

from ffscan._errors import ConfigError
from ffscan._text import printable, suggest
from ffscan.state._patterns import matches, pinned_slot, unambiguous
from ffscan.state._slots import ALL_SLOTS, SlotSet


class KeyType(enum.StrEnum):
    """The built-in types. Wherever one is accepted, so is its name in any letter case."""

    STRING = "string"
    LIST = "list"
    SET = "set"
    ZSET = "zset"
    HASH = "hash"
    STREAM = "stream"


_NEWER_TYPES = ("array", "vectorset")
"""Types that some servers have. They are known here so that a slip in them is caught too."""
_MISNOMERS = {
    "sortedset": "zset",
    "geo": "zset",
    "hashtable": "hash",
    "quicklist": "list",
    "bitmap": "string",
    "hyperloglog": "string",
}


def _type_name(name: str | None) -> str | None:
    """Refuse a near miss of a well-known type. Any other word is for the server to judge."""
    if name is None:
        return None
    if not isinstance(name, str):
        raise ConfigError(f"type must be a KeyType or a type's name, not {name!r}")
    lower, built_in = name.lower(), [member.value for member in KeyType]
    if lower in built_in:
        return KeyType(lower)
    known = [*built_in, *_NEWER_TYPES]
    # A module's type has nine characters. One that merely resembles a newer type is let through.
    slips = [*(built_in if len(name) == 9 else known), *_MISNOMERS]
    misspelt = difflib.get_close_matches(lower, slips, cutoff=0.75)
    if lower in known or (re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) and not misspelt):
        return name
    meant = _MISNOMERS.get(misspelt[0], misspelt[0]) if misspelt else lower
    raise ConfigError(f"there is no type {name!r}; {suggest(meant, known)}")


def _pattern(match: bytes | str | None) -> bytes | None:
    if isinstance(match, str):
        match = match.encode(errors="surrogateescape")
    if not isinstance(match, bytes | None):
        raise ConfigError(f"match must be a glob pattern, as bytes or text, not {match!r}")
    if match and (literal := unambiguous(match)) != match:
        raise ConfigError(
            f"the pattern '{printable(match)}' is ambiguous, because [! means \"none of these\" to "
            f"a shell but not to the server; write '{printable(unambiguous(match, negate=True))}' "
            f"to leave those characters out, or '{printable(literal)}' to match them and !"
        )
    return None if match == b"*" else match


def stored_pattern(text: str | None) -> bytes | None:
    """The pattern in a token. It keeps the meaning that it had on the server."""
    return None if text is None else unambiguous(text.encode("latin-1"))


@attrs.frozen
class KeyFilter:
    """SCAN's MATCH and TYPE. None accepts every key."""

    match: bytes | None = attrs.field(default=None, converter=_pattern)
    type: str | None = attrs.field(default=None, converter=_type_name)

    @functools.cached_property
    def slots(self) -> SlotSet:
        """The slots that can hold a match."""
        slot = None if self.match is None else pinned_slot(self.match)
        return ALL_SLOTS if slot is None else SlotSet.of([slot])

    def accepts_name(self, key: bytes) -> bool:
        return self.match is None or matches(self.match, key)

    def accepts_type(self, name: str) -> bool:
        """Judge a reply to TYPE, where `none` stands for a key that has expired or gone."""
        return name != "none" and (self.type is None or name.lower() == self.type.lower())

    def __str__(self) -> str:
        match = "*" if self.match is None else printable(self.match)
        return f"match '{match}' and " + (f"type {self.type}" if self.type else "any type")
