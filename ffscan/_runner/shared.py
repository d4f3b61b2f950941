"""What the partitions of one scanner have in common during a run."""

import collections
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, TypeVar

import attrs
import trio

from ffscan._runner.results import Finding, Planned

T = TypeVar("T")
WHOLE = -1
"""The partition number of work that belongs to no partition."""


@attrs.frozen
class Placement:
    """Where a scanner's data lies."""

    partitions: int
    layout: Any = None
    """Whatever else was learnt about the deployment, for scanners that know its kind."""
    whole: bool = False
    """Whether there is a task for `WHOLE` beside those for the partitions."""


class Memo:
    """Values that several partitions need, made by whichever asks first."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._errors: dict[Hashable, Exception] = {}
        self._loading: dict[Hashable, trio.Event] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = make()
        value: T = self._values[key]
        return value

    async def load(self, key: Hashable, load: Callable[[], Awaitable[T]]) -> T:
        while key in self._loading:
            await self._loading[key].wait()
        if key in self._errors:
            raise self._errors[key].with_traceback(None)
        if key not in self._values:
            self._loading[key] = trio.Event()
            try:
                self._values[key] = await load()
            except Exception as error:
                self._errors[key] = error
                raise
            finally:
                self._loading.pop(key).set()
        value: T = self._values[key]
        return value


class Countdown:
    """Partitions to wait for."""

    def __init__(self, partitions: Iterable[int] = ()) -> None:
        self.left, self.done = set(partitions), trio.Event()
        if not self.left:
            self.done.set()

    def discard(self, partition: int) -> None:
        self.left.discard(partition)
        if not self.left:
            self.done.set()


@attrs.define
class Tally:
    """One scanner's work since its last report."""

    outcomes: collections.Counter[str] = attrs.field(factory=collections.Counter)
    findings: list[Finding] = attrs.field(factory=list)
    planned: list[Planned] = attrs.field(factory=list)
    errors: dict[int, Exception] = attrs.field(factory=dict)
    covered: set[int] = attrs.field(factory=set)


@attrs.define
class Shared:
    backend: object
    placement: Placement
    dry_run: bool
    shard: tuple[int, int]
    tick: int = 0
    tally: Tally = attrs.field(factory=Tally)
    memo: Memo = attrs.field(factory=Memo)
    awaited: Countdown = attrs.field(factory=Countdown)
    """The partitions that have not ended, well or badly, since the task for `WHOLE` began."""

    def is_mine(self, partition: int) -> bool:
        index, count = self.shard
        return partition % count == index
