"""What a prune has put off: entries in their grace, and members that are to be looked at again."""

import heapq
import itertools
import math
import zlib
from typing import Generic, TypeVar

import attrs
import trio

from ffscan._jobs.prune.target import References

T = TypeVar("T")

_GATHERING = 0.05
"""Seconds to wait for more to fall due, since each look at them costs a survey."""
_OVERHEAD = 500
"""About the bytes that it takes to keep any one thing."""
_PER_NAME = 2 * 41
"""Python's bytes for a member and its key, beside their text."""
_WORTH_SQUEEZING = 4000


@attrs.frozen
class Suspects:
    """Members that are still in their index, and are due for a first look."""

    references: References
    batch: int
    deadline: float = math.inf
    """When to stop looking again. It is set once a look has settled nothing."""

    def narrowed(self, references: References) -> "Suspects":
        if references is self.references:
            return self
        return Suspects(references, self.batch, self.deadline)

    @property
    def size(self) -> int:
        return _OVERHEAD + len(self.references) * (2 * self.references.weight + _PER_NAME)


def _squeezed(packed: bytes) -> bytes:
    """Ids shrink by nearly half, so more fit into one grace. Looking for repeats would be slow."""
    if len(packed) < _WORTH_SQUEEZING:
        return packed
    squeezer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return squeezer.compress(packed) + squeezer.flush()


@attrs.define(eq=False)
class HeldEntry:
    """The client's copy of an entry, so that an evicted journal loses nothing."""

    id: bytes
    index: bytes
    _packed: bytes = attrs.field(repr=False)
    count: int
    batch: int
    deadline: float = math.inf
    """As for `Suspects`."""
    is_adopted: bool = False
    """Whether it was found in a journal."""
    returned: frozenset[bytes] = attrs.field(default=frozenset(), repr=False)
    """The members that have been put back already."""
    length: int = attrs.field(init=False)
    """That of `packed`."""

    def __attrs_post_init__(self) -> None:
        self.length, self._packed = len(self._packed), _squeezed(self._packed)

    @property
    def packed(self) -> bytes:
        return self._packed if self.length < _WORTH_SQUEEZING else zlib.decompress(self._packed)

    @property
    def size(self) -> int:
        return _OVERHEAD + len(self._packed)


class Agenda(Generic[T]):
    """Gives things out when they are due. One task takes from it."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, int, T]] = []
        self._order = itertools.count()
        self._wait = trio.CancelScope()
        self._wake_at = math.inf

    def add(self, item: T, members: int, delay: float) -> None:
        due = trio.current_time() + delay
        heapq.heappush(self._heap, (due, next(self._order), members, item))
        if due + _GATHERING < self._wake_at:  # Moving a deadline is slow, even to where it is.
            self._wait.deadline = self._wake_at = due + _GATHERING

    async def take(self, most: int) -> list[T]:
        """Wait for something, and return all that is due, up to about `most` members."""
        self._wake_at = self._heap[0][0] + _GATHERING if self._heap else math.inf
        with trio.move_on_at(self._wake_at) as self._wait:
            await trio.sleep_forever()
        items, now = [], trio.current_time()
        while self._heap and self._heap[0][0] <= now and most > 0:
            _, _, members, item = heapq.heappop(self._heap)
            items.append(item)
            most -= members
        return items


class Load:
    """The bytes of all that is put off or under way. Those who add more can wait for room."""

    def __init__(self) -> None:
        self._bytes = 0
        self._eased = trio.Event()

    def add(self, size: int) -> None:
        self._bytes += size

    def drop(self, size: int) -> None:
        self._bytes -= size
        self._eased.set()

    async def wait_until_within(self, size: int) -> None:
        while self._bytes > size:
            if self._eased.is_set():
                self._eased = trio.Event()
            await self._eased.wait()
