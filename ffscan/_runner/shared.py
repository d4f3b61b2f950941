"""The state that a scanner's loop and its contexts both read and change during a run."""

import collections
import inspect
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import attrs
import trio

from ffscan._findings import Finding
from ffscan._runner.hosting import Handlers
from ffscan._runner.results import Backlog, Planned
from ffscan._runner.site import WHOLE, BaseSite, Partitioning
from ffscan._runner.tasks import Tasks


class CycleCache:
    """Values that several partitions need in one cycle. The first to ask loads each for all."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._errors: dict[Hashable, Exception] = {}
        self._loading: dict[Hashable, trio.Event] = {}

    async def load(self, key: Hashable, load: Callable[[], Any]) -> Any:
        """If the task that is loading is cancelled, one of those that wait takes over."""
        while key in self._loading:
            await self._loading[key].wait()
        if key in self._errors:
            raise self._errors[key].with_traceback(None)
        if key not in self._values:
            self._loading[key] = trio.Event()
            try:
                value = load()
                self._values[key] = await value if inspect.isawaitable(value) else value
            except Exception as error:
                self._errors[key] = error
                raise
            finally:
                self._loading.pop(key).set()
        return self._values[key]


class Countdown:
    """Partitions to wait for. `done` is set when none is left."""

    def __init__(self, partitions: Iterable[int] = ()) -> None:
        self.left = set(partitions)
        self.done = trio.Event()
        if not self.left:
            self.done.set()

    def discard(self, partition: int) -> None:
        self.left.discard(partition)
        if not self.left:
            self.done.set()


class Alarm:
    """What wakes a partition's task: the call to a cycle's visit, or the time for an extra one."""

    def __init__(self) -> None:
        self.is_called = False
        self.time = math.inf
        """When the scanner has asked for an extra visit, on Trio's clock."""
        self._sleeper = trio.lowlevel.ParkingLot()
        self._sleep = trio.CancelScope()

    def call(self) -> None:
        self.is_called = True
        self._sleeper.unpark()

    def set(self, time: float) -> None:
        """Move the time, also while the task sleeps."""
        self.time = time
        if self._sleeper:
            self._sleep.deadline = time

    async def wait(self) -> None:
        """Wait for the call or the time. If the call has come, this is no checkpoint."""
        if not self.is_called:
            with trio.move_on_at(self.time) as self._sleep:
                await self._sleeper.park()


@attrs.define
class UnreportedWork:
    """What one scanner has done since its last report."""

    outcomes: collections.Counter[str] = attrs.field(factory=collections.Counter)
    findings: list[Finding] = attrs.field(factory=list)
    planned: list[Planned] = attrs.field(factory=list)
    unexamined: int = 0
    errors: dict[int, Exception] = attrs.field(factory=dict)
    covered: set[int] = attrs.field(factory=set)


@attrs.define
class ScannerState:
    """What all partitions of one scanner have in common."""

    site: BaseSite
    partitioning: Partitioning
    tasks: Tasks
    handlers: Handlers
    tick: int = 0
    has_backlog: bool = False
    """Whether the scanner has ever reported a backlog, even an empty one."""
    work: UnreportedWork = attrs.field(factory=UnreportedWork)
    values: dict[Hashable, Any] = attrs.field(factory=dict)
    """Those of `ScanContext.shared`."""
    awaited: Countdown = attrs.field(factory=Countdown)
    """The partitions that have not ended a visit, well or badly, since that of `WHOLE` began."""

    def owns(self, partition: int) -> bool:
        index, count = self.site.shard
        return partition == WHOLE or partition % count == index


class VisitTimeout:
    """The cancel scope of a partition's visit, which any number of tasks may hold off."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self._deadline = math.inf
        self._holds = 0

    def start(self, seconds: float) -> trio.CancelScope:
        """The scope for a new visit."""
        self._deadline = trio.current_time() + seconds
        self.scope = trio.CancelScope(deadline=math.inf if self._holds else self._deadline)
        return self.scope

    def hold(self) -> None:
        self._holds += 1
        self.scope.deadline = math.inf

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.scope.deadline = self._deadline


@attrs.define
class PartitionState:
    """What one scanner keeps for one partition."""

    number: int
    cycle: int = 0
    cycle_cache: CycleCache = attrs.field(factory=CycleCache)
    """That of `cycle`, which a long visit keeps while later cycles begin."""
    position: Any = None
    backlog: Backlog | None = None
    unread_since: float | None = None
    """When a visit began, if none has ended well or reported a backlog since."""
    is_silent: bool = False
    """Whether its latest visit failed for lack of an answer."""
    timeout: VisitTimeout = attrs.field(factory=VisitTimeout)
    alarm: Alarm = attrs.field(factory=Alarm)
    is_at_rest: bool = False
    """Whether its latest visit has ended well, and left neither a position nor a backlog."""
