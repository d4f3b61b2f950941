"""Which keys a scan is after."""

import difflib
import enum
import functools
import itertools
import re
from collections.abc import Iterable

import attrs

from ffscan._errors import ConfigError
from ffscan._text import printable, suggest
from ffscan.state._patterns import covering, matcher, pinned_slot, unambiguous
from ffscan.state._slots import ALL_SLOTS, SlotSet

Patterns = bytes | str | Iterable[bytes | str] | None
"""One glob or several."""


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


def _pattern(name: str, pattern: object) -> bytes:
    if isinstance(pattern, str):
        pattern = pattern.encode(errors="surrogateescape")
    if not isinstance(pattern, bytes):
        raise ConfigError(f"{name} must be a glob pattern, as bytes or text, not {pattern!r}")
    if (literal := unambiguous(pattern)) != pattern:
        negated = unambiguous(pattern, negate=True)
        raise ConfigError(
            f"the pattern '{printable(pattern)}' is ambiguous, because [! means \"none of these\" "
            f"to a shell but not to the server; write '{printable(negated)}' to leave those "
            f"characters out, or '{printable(literal)}' to match them and !"
        )
    return pattern


def _patterns(name: str, given: Patterns) -> tuple[bytes, ...]:
    if given is None:
        return ()
    several = (
        [given] if isinstance(given, bytes | str) or not isinstance(given, Iterable) else given
    )
    return tuple(sorted({_pattern(name, each) for each in several}))


def _wanted(match: Patterns) -> tuple[bytes, ...]:
    patterns = _patterns("match", match)
    if match is not None and not patterns:
        raise ConfigError("match is an empty list; give it a pattern, or leave it out")
    return () if b"*" in patterns else patterns


def _unwanted(exclude: Patterns) -> tuple[bytes, ...]:
    return _patterns("exclude", exclude)


def stored_pattern(text: str) -> bytes:
    """A pattern in a token. It keeps the meaning that it had on the server."""
    return unambiguous(text.encode("latin-1"))


@attrs.frozen
class KeyFilter:
    """Takes the keys of one type that fit any of the patterns in `match`, and none in `exclude`."""

    patterns: tuple[bytes, ...] = attrs.field(default=None, converter=_wanted, alias="match")
    """Empty if every name fits."""
    type: str | None = attrs.field(default=None, converter=_type_name)
    exclude: tuple[bytes, ...] = attrs.field(default=None, converter=_unwanted, kw_only=True)

    @functools.cached_property
    def match(self) -> bytes | None:
        """SCAN's MATCH: the one pattern, or one that covers them all."""
        return covering(self.patterns)

    @functools.cached_property
    def slots(self) -> SlotSet:
        """The slots that can hold a match."""
        pinned = [slot for slot in map(pinned_slot, self.patterns) if slot is not None]
        return SlotSet.of(pinned) if pinned and len(pinned) == len(self.patterns) else ALL_SLOTS

    def accepts_name(self, key: bytes) -> bool:
        return bool(self.among([key]))

    def among(self, keys: list[bytes]) -> list[bytes]:
        """Those of any keys whose names it takes."""
        return self._spare(list(filter(matcher(self.patterns), keys)) if self.patterns else keys)

    def among_scanned(self, keys: list[bytes]) -> list[bytes]:
        """The same for keys that a server has already found to fit `match`."""
        return self.among(keys) if len(self.patterns) > 1 else self._spare(keys)

    def _spare(self, keys: list[bytes]) -> list[bytes]:
        return list(itertools.filterfalse(matcher(self.exclude), keys)) if self.exclude else keys

    def accepts_type(self, name: str) -> bool:
        """Judge a reply to TYPE, where `none` stands for a key that has expired or gone."""
        return name != "none" and (self.type is None or name.lower() == self.type.lower())

    def __str__(self) -> str:
        def listed(patterns: tuple[bytes, ...]) -> str:
            return " or ".join(f"'{printable(each)}'" for each in patterns)

        but = f" but not {listed(self.exclude)}" if self.exclude else ""
        kind = f"type {self.type}" if self.type else "any type"
        return f"match {listed(self.patterns or (b'*',))}{but} and {kind}"
