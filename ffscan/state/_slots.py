"""Hash slots: which one a key lives in, and sets of them."""

import binascii
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

import attrs

SLOT_COUNT = 16384


def hash_tag(key: bytes) -> bytes | None:
    """The bytes between the first `{` and the next `}`, if there are any."""
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    return tag if tag and closed else None


def key_slot(key: bytes | str) -> int:
    """The slot that a cluster keeps `key` in."""
    if isinstance(key, str):
        key = key.encode()
    return binascii.crc_hqx(hash_tag(key) or key, 0) % SLOT_COUNT


@attrs.frozen(repr=False)
class SlotSet:
    """An immutable set of slots, with `&`, `|`, `-` and `<=`. Bit n of `bits` is slot n."""

    bits: int = 0

    @classmethod
    def of(cls, slots: Iterable[int]) -> "SlotSet":
        return cls(sum(1 << slot for slot in set(slots)))

    @classmethod
    def span(cls, start: int, stop: int) -> "SlotSet":
        """The slots from `start` up to, but without, `stop`."""
        return cls(((1 << stop - start) - 1) << start if start < stop else 0)

    @classmethod
    def union(cls, sets: Iterable["SlotSet"]) -> "SlotSet":
        bits = 0
        for slots in sets:
            bits |= slots.bits
        return cls(bits)

    @property
    def lowest(self) -> int:
        """The lowest slot, or -1 if there is none."""
        return (self.bits & -self.bits).bit_length() - 1

    def ranges(self) -> Iterator[range]:
        """The runs of neighbouring slots, in rising order."""
        return (range(*run.span()) for run in re.finditer("1+", f"{self.bits:b}"[::-1]))

    def __and__(self, other: "SlotSet") -> "SlotSet":
        return SlotSet(self.bits & other.bits)

    def __or__(self, other: "SlotSet") -> "SlotSet":
        return SlotSet(self.bits | other.bits)

    def __sub__(self, other: "SlotSet") -> "SlotSet":
        return SlotSet(self.bits ^ (self.bits & other.bits))

    def __le__(self, other: "SlotSet") -> bool:
        return self.bits & other.bits == self.bits

    def __contains__(self, slot: int) -> bool:
        return bool(self.bits >> slot & 1)

    def __iter__(self) -> Iterator[int]:
        return (slot for run in self.ranges() for slot in run)

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __bool__(self) -> bool:
        return self.bits != 0

    def __str__(self) -> str:
        return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in self.ranges())

    def __repr__(self) -> str:
        return f"<SlotSet {str(self) or 'empty'}>"


NO_SLOTS = SlotSet()
ALL_SLOTS = SlotSet.span(0, SLOT_COUNT)


def keys_within(keys: list[bytes], slots: SlotSet) -> list[bytes]:
    """The keys that lie in `slots`. Unless some have hash tags, no Python code runs per key."""
    return list(itertools.compress(keys, map(_by_checksum(slots).__getitem__, checksums(keys))))


def checksums(keys: list[bytes]) -> Iterator[int]:
    """For each key, the number whose remainder by `SLOT_COUNT` is its slot."""
    hashed = [hash_tag(key) or key for key in keys] if b"{" in b"".join(keys) else keys
    return map(binascii.crc_hqx, hashed, itertools.repeat(0))


@functools.lru_cache(maxsize=64)
def _by_checksum(slots: SlotSet) -> bytes:
    """For each 16-bit checksum, 1 if its slot is among `slots`, and otherwise 0."""
    digits = f"{slots.bits:0{SLOT_COUNT}b}"[::-1].encode()
    return digits.translate(bytes.maketrans(b"01", b"\0\1")) * 4


@attrs.frozen
class Slots:
    """A scan's bitmap. No slot is both `done` and `skipped`, and `done` never shrinks."""

    done: SlotSet = NO_SLOTS
    """Slots with credit: each of their lasting keys has been delivered."""
    skipped: SlotSet = NO_SLOTS
    """Slots that were given up because nobody served them."""

    @functools.cached_property
    def remaining(self) -> SlotSet:
        return ALL_SLOTS - self.done - self.skipped

    def credit(self, slots: SlotSet) -> "Slots":
        return Slots(self.done | slots, self.skipped - slots)

    def skip(self, slots: SlotSet) -> "Slots":
        return Slots(self.done, self.skipped | (slots - self.done))
