"""Working out which keys some members name, from the keys whose names hold them."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ffscan.state._patterns import escape

_PLACE = b"{member}"
_WORD = re.compile(rb"[0-9A-Za-z]+")
_TO_WORDS = bytes(byte if bytes([byte]).isalnum() else 32 for byte in range(256))
_EDGES = 8
"""A template has at most so many separators on each side of the member."""
_TAIL = 12
"""A member of this length is recognised at the end of a key even with no separator before it."""
_MOST_TEMPLATES = 50_000
_MOST_SIGHTINGS = 40
"""A member that stands in more keys than this, as `1` does, is looked for no longer."""


class Template(NamedTuple):
    """The text on both sides of a member, in the name of its key."""

    prefix: bytes
    suffix: bytes

    def key(self, member: bytes) -> bytes:
        return self.prefix + member + self.suffix

    def member(self, key: bytes) -> bytes:
        return key[len(self.prefix) : len(key) - len(self.suffix)]

    @property
    def glob(self) -> bytes:
        return escape(self.prefix) + b"*" + escape(self.suffix)

    @property
    def can_be_typed(self) -> bool:
        """Whether `text` means the same as an argument of a command."""
        return self.text.count("{member}") == 1 and not re.search("[\0\udc80-\udcff]", self.text)

    @property
    def text(self) -> str:
        return self.key(_PLACE).decode(errors="surrogateescape")


WHOLE_KEY = Template(b"", b"")


def splits(key: bytes) -> Iterator[tuple[int, int]]:
    """Each start and end between which a member could stand in the key."""
    cuts = [place for place, byte in enumerate(key.translate(_TO_WORDS)) if byte == 32]
    starts = {0, len(key.rstrip(b"0123456789")), *(cut + 1 for cut in cuts[:_EDGES])}
    ends = [*cuts[-_EDGES:], len(key)]
    return ((start, end) for start in starts for end in ends if start < end)


class Sightings:
    """Counts, for each family of indexes, the keys that each template makes of its members."""

    def __init__(self, members: Mapping[int, Iterable[bytes]]) -> None:
        self._counts = collections.Counter[tuple[int, Template]]()
        self._times_seen = collections.Counter[bytes]()
        self._families = collections.defaultdict[bytes, list[int]](list)
        for family, some in members.items():
            for member in some:
                self._families[member].append(family)
        # Most keys are passed over at a glance, as they lack the rarest word of every member.
        uses = collections.Counter(_WORD.findall(b" ".join(self._families)))
        self._rare_words = {
            min(_WORD.findall(member), key=uses.__getitem__, default=b"")
            for member in self._families
        }
        long = [member for member in self._families if len(member) >= _TAIL]
        self._tails = {member[-_TAIL:] for member in long}
        self._lengths = set(map(len, long))

    def add(self, keys: list[bytes]) -> None:
        for key in keys:
            has_tail = key[-_TAIL:] in self._tails
            words = key.translate(_TO_WORDS).split()
            words.append(key[len(key.rstrip(b"0123456789")) :] or key)
            if not has_tail and self._rare_words.isdisjoint(words):
                continue
            places = set(splits(key))
            if has_tail:
                places.update((len(key) - n, len(key)) for n in self._lengths if n <= len(key))
            for start, end in places:
                if (member := key[start:end]) in self._families:
                    self._sight(member, Template(key[:start], key[end:]))
            if len(self._counts) > _MOST_TEMPLATES:
                commonest = self._counts.most_common(_MOST_TEMPLATES // 2)
                self._counts = collections.Counter(dict(commonest))

    def _sight(self, member: bytes, template: Template) -> None:
        for family in self._families[member]:
            self.note(family, template)
        self._times_seen[member] += 1
        if self._times_seen[member] == _MOST_SIGHTINGS:
            del self._families[member]
            self._rare_words.discard(member)

    def note(self, family: int, template: Template) -> None:
        self._counts[family, template] += 1

    def by_family(self) -> dict[int, dict[Template, int]]:
        """The commonest template of a family comes first."""
        found = collections.defaultdict[int, dict[Template, int]](dict)
        for (family, template), count in self._counts.most_common():
            found[family][template] = count
        return found
