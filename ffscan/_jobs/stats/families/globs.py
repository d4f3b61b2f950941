"""The globs that select each family. Where several fit a key, the most specific one has it."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator

from ffscan._jobs.stats.families.shapes import ID, WILD
from ffscan.state._lookalikes import lookalike
from ffscan.state._patterns import matcher

_MARKS = re.compile(f"[{WILD}]+")


def _glob_of(shape: str) -> str:
    return _MARKS.sub("*", re.sub(r"[\\*?\[]", r"\\\g<0>", shape))


def as_exclude(glob: str) -> str:
    """The glob, spelt so that a job that writes does not take it for a mistake."""
    found = lookalike(glob.encode())
    return found.literal.decode() if found else glob


class Globs:
    """Finds the globs that fit a key, without trying every one."""

    def __init__(self, shapes: Iterable[str]) -> None:
        self._texts = {_glob_of(shape): _MARKS.sub(ID, shape).encode() for shape in shapes}
        self._by_start = collections.defaultdict[
            bytes, list[tuple[str, Callable[[bytes], object]]]
        ](list)
        for glob in sorted(self._texts, key=self._rank):
            text = self._texts[glob]
            start, wild, _ = text.partition(ID.encode())
            self._by_start[start].append((glob, matcher((glob.encode(),)) if wild else text.__eq__))
        self._lengths = sorted({len(start) for start in self._by_start}, reverse=True)

    def _rank(self, glob: str) -> tuple[bool, int, str]:
        text = self._texts[glob]
        return ID.encode() in text, -len(text), glob

    def fitting(self, key: bytes) -> tuple[str, ...]:
        """The most specific comes first: the one with the longest start, and then the longest."""
        return tuple(
            glob
            for length in self._lengths
            if length <= len(key)
            for glob, fits in self._by_start.get(key[:length], ())
            if fits(key)
        )

    def wider_than(self, glob: str) -> Iterator[str]:
        """The less specific globs that some key could fit as well as this one.

        Two globs with a `*` share a key if their starts agree and their ends agree.
        """
        start, end = self._ends(glob)
        for length in self._lengths:
            for other, _ in self._by_start.get(start[:length], ()) if length <= len(start) else ():
                is_wider = length < len(start) or self._rank(other) > self._rank(glob)
                if is_wider and ID.encode() in self._texts[other]:
                    _, other_end = self._ends(other)
                    if end.endswith(other_end) or other_end.endswith(end):
                        yield other

    def chance_fits(
        self, samples: dict[str, set[bytes]], partial: set[str]
    ) -> dict[str, list[str]]:
        """For each glob, the excludes that spare random ids which begin as its own keys do.

        One hash in 65,536 fits `feed*`, so only their length tells them apart. `samples` has the
        keys that were seen of each glob, and the `partial` globs have more.
        """
        excludes: dict[str, list[str]] = {glob: [] for glob in samples}
        for wide in sorted(partial):
            start, _ = self._ends(wide)
            lengths = set(map(len, samples[wide]))
            if self._texts[wide] != start + ID.encode() or len(lengths) > 1:
                continue
            [length] = lengths
            alphabet = set(b"".join(key[len(start) :] for key in samples[wide]))
            for glob, keys in samples.items():
                text = self._texts[glob]
                if text.startswith(start) and text.endswith(ID.encode()):
                    more = text[len(start) : -1]
                    could_fit = more.isalnum() and alphabet.issuperset(more)
                    if could_fit and length not in map(len, keys):
                        excludes[glob].append(wide[:-1] + "?" * (length - len(start)))
        return excludes

    def _ends(self, glob: str) -> tuple[bytes, bytes]:
        """The text before the first `*`, and after the last."""
        parts = self._texts[glob].split(ID.encode())
        return parts[0], parts[-1]

    def fewest(self, globs: set[str]) -> list[str]:
        """The globs, less each that another of them covers."""
        return sorted(
            glob for glob in globs if globs.intersection(self.fitting(self._texts[glob])) <= {glob}
        )
