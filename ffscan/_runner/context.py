"""The `Scanner` protocol, and the context that a scanner is given for each visit.

A visit is one call of a scanner's `scan_partition` for one partition.
"""

import contextlib
import math
import numbers
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload, runtime_checkable

import trio

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._findings import Finding
from ffscan._io.client import Client
from ffscan._runner.failures import as_failure
from ffscan._runner.hosting import Handlers
from ffscan._runner.results import Backlog, Planned, ScanResult, Stuck
from ffscan._runner.shared import PartitionState, ScannerState
from ffscan._runner.site import WHOLE

if TYPE_CHECKING:
    from ffscan._io.postgres.database import Database

T = TypeVar("T")

check_interval = _checks.number(0.01, "seconds")
_check_size = _checks.whole(0, 2**63)
_check_seconds = _checks.holds(
    lambda value: isinstance(value, int | float) and not math.isnan(value), "a number of seconds"
)


@runtime_checkable
class Scanner(Protocol):
    """Something to do for each partition, every `interval` seconds.

    A scanner may also have any of these:

    - `partitions`: its own count, which comes before `Config.partitions`.
    - `timeout`: its own limit for a visit, in seconds.
    - `supports_dry_run`: true if it honours `ctx.dry_run`. A dry run refuses any other scanner.
    - `supported_backends`: which of `"redis"` and `"postgres"` it can use. The default is both.
    - `runs_on_trio`: true if it is written for Trio. `ffscan.aio` runs any other on your loop.
    - `quiet_outcomes`: the outcomes that repeat without being news. They cause no log line.
    - `check_run_config(*, backend, partitions)`: raises `ConfigError` to refuse a `Config`.
    - `async find_partitioning(site)`: turns a `Site` into a `Partitioning`, before any visit.
      After `NoDataError` it is called again later, as it is after `NodeError` in a run without
      `cycles`. `AccessError` and any other error end the run.
    """

    @property
    def name(self) -> str: ...

    @property
    def interval(self) -> float: ...

    async def scan_partition(self, ctx: "ScanContext", /) -> ScanResult | None:
        """Visit one partition. Returning says that it is covered; raising, that it failed.

        A visit is cancelled at its deadline. If it has recorded a new position by then, the next
        visit starts at once. Otherwise it counts as hung, and waits for the next tick.
        """


class ScanContext:
    """One scanner's view of one partition. The runner makes it, and keeps it for the whole run.

    A method that is given a bad argument raises `ConfigError` and changes nothing.
    """

    def __init__(self, scanner: ScannerState, partition: PartitionState) -> None:
        self.partition = partition.number
        """The partition's number from 0, or -1 for work that belongs to no partition."""
        self.partitions = scanner.partitioning.count
        """How many partitions there are, in all shards together."""
        self.layout: Any = scanner.partitioning.layout
        """Whatever the scanner's `find_partitioning` put in its `Partitioning`, else None."""
        self.dry_run = scanner.site.dry_run
        """Whether the scanner must write nothing, and record what it would do as `Planned`."""
        self.shard = scanner.site.shard
        """`Config.shard`: this process is number i of n."""
        self._scanner = scanner
        self._partition = partition

    @property
    def backend(self) -> Literal["redis", "postgres"]:
        """The kind of server. Valkey counts as `"redis"`."""
        return self._scanner.site.backend

    @property
    def client(self) -> Client:
        """The client that all scanners share. Raises `ConfigError` on PostgreSQL."""
        return self._scanner.site.client

    @property
    def database(self) -> "Database":
        """The PostgreSQL pool that all scanners share. Raises `ConfigError` on Redis."""
        return self._scanner.site.database

    @property
    def cycle(self) -> int:
        """The tick, from 1, on which this visit began, or the visit that it continues."""
        return self._partition.cycle

    @property
    def tick(self) -> int:
        """The scanner's latest tick. It runs ahead of `cycle` during a long visit."""
        return self._scanner.tick

    @property
    def position(self) -> Any:
        """The position that was last recorded, in any visit or cycle. None at first."""
        return self._partition.position

    @property
    def stopping(self) -> bool:
        """True from the moment the run is cancelled. A task should then take no more work."""
        return self._scanner.tasks.stopping

    def start_task(self, work: Callable[..., Awaitable[object]], /, *args: Any) -> None:
        """Run `await work(*args)` beside the visits. It may outlive this one, and has no deadline.

        An error in it is reported for this partition. In a run with `cycles`, a cycle ends only
        when its tasks have. Cancelling the run cancels them after `Config.grace`, and what they
        record within half a second more goes into a last report. The run then waits for them, so
        shielded clean-up needs a time limit of its own.
        """
        _checks.function("work", work)
        self._scanner.tasks.start(self._run_task, work, args)

    async def _run_task(self, work: Callable[..., Any], args: tuple[Any, ...]) -> None:
        try:
            await work(*args)
        except BaseException as error:
            self._scanner.work.errors[self.partition] = as_failure(error)

    def owns(self, partition: int) -> bool:
        """Whether `partition` belongs to this process's shard. Every shard has partition -1."""
        return self._scanner.owns(partition)

    def record(
        self, result: ScanResult | None = None, /, *, position: Any = ..., **counts: int
    ) -> None:
        """Add to the report at once, so that it counts even if the visit is cancelled later.

        `ctx.record(deleted=3, position=cursor)` counts three `deleted`, and saves the cursor.
        `result` adds all that it holds. Each count must be a finite number.
        A position must be a new value each time, not an old one changed in place.
        """
        added = _as_counts(counts)
        work = self._scanner.work
        if result is not None:
            _check_result(result)
            work.outcomes.update(_as_counts(result.outcomes))
            work.findings += result.findings
            work.planned += result.planned
            work.unexamined += result.unexamined
        if counts:
            work.outcomes.update(added)
        if position is not ...:
            self._partition.position = position

    def report_backlog(
        self,
        count: int,
        *,
        overdue: float | None = None,
        stuck: Iterable[Stuck] = (),
        stuck_count: int | None = None,
        dead: int = 0,
    ) -> None:
        """Say what is waiting in this partition. Every report repeats it until the next call.

        `count` is the number of overdue items, stuck ones included, and 0 clears the backlog.
        `overdue` is the age of the oldest in seconds, which goes on growing from now. `stuck`
        lists items that could not be handled. Give `stuck_count` if there are more than those.
        `dead` is the number of dead letters, which are no part of `count`.

        Items that are not stuck keep a report from being clean only if `overdue` shows that the
        oldest was due before the tick.
        """
        _check_size("count", count)
        _check_size("dead", dead)
        if not count and not dead and overdue is None and stuck == () and stuck_count is None:
            self._set_backlog(None)
            return
        items = tuple(stuck) if isinstance(stuck, Iterable) else (stuck,)
        if not all(isinstance(s, Stuck) and isinstance(s.member, bytes) for s in items):
            raise ConfigError("stuck must be a list of ffscan.Stuck, each with its member in bytes")
        if stuck_count is not None:
            _check_size("stuck_count", stuck_count)
        oldest_due = None
        if overdue is not None:
            _check_seconds("overdue", overdue)
            oldest_due = trio.current_time() - overdue
        stuck_count = max(stuck_count or 0, len(items))
        self._set_backlog(Backlog(count, oldest_due, items, stuck_count, dead))

    def _set_backlog(self, backlog: Backlog | None) -> None:
        self._partition.backlog = backlog
        self._partition.unread_since = None
        self._scanner.has_backlog = True

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """One value for all of this scanner's partitions, for the whole run.

        The first call with a `key` keeps what `make()` returns. If that raises, nothing is kept.
        """
        values = self._scanner.values
        if key not in values:
            values[key] = make()
        value: T = values[key]
        return value

    @overload
    async def once_per_cycle(self, key: Hashable, load: Callable[[], Awaitable[T]]) -> T: ...

    @overload
    async def once_per_cycle(self, key: Hashable, load: Callable[[], T]) -> T: ...

    async def once_per_cycle(self, key: Hashable, load: Callable[[], Any]) -> Any:
        """One result for all of this scanner's partitions, in this cycle.

        The first call with a `key` runs `load`, which may be sync or async. The others wait, and
        get the same result or the same error. If the first is cancelled, another runs its `load`.
        """
        return await self._partition.cycle_cache.load(key, load)

    @contextlib.contextmanager
    def without_deadline(self) -> Iterator[None]:
        """Hold off the visit's deadline, for a step whose effects must not go unrecorded.

        The step needs time limits of its own. Cancelling the run still cancels it. Blocks may
        nest, or overlap in concurrent tasks. The deadline is not moved: if it has gone by when
        the last block ends, the visit is cancelled at its next `await`.
        """
        self._partition.timeout.hold()
        try:
            yield
        finally:
            self._partition.timeout.release()

    def wake_in(self, seconds: float) -> None:
        """Ask for one more visit to this partition in `seconds`, if that is before the next tick.

        Call it during a visit. The earliest request wins, and 0 or less means as soon as this
        visit has ended. The extra visit belongs to the current cycle, and what it records goes
        into the next report. There is none after a visit that fails, or in a run's last cycle.
        """
        _check_seconds("seconds", seconds)
        alarm = self._partition.alarm
        alarm.set(min(alarm.time, trio.current_time() + seconds))

    async def wait_for_partitions(self) -> None:
        """Wait until this shard's other partitions have ended this cycle's visit, well or badly.

        Only partition -1 may call it. The visit's deadline is held off meanwhile, and cancelling
        the run ends the wait.
        """
        if self.partition != WHOLE:
            raise ConfigError(
                f"partition {self.partition} would wait for itself; call wait_for_partitions "
                "from partition -1, which Partitioning(count, whole=True) adds"
            )
        with self.without_deadline():
            await self._scanner.awaited.done.wait()


def handlers_of(ctx: ScanContext) -> Handlers:
    """Where the run's handlers are called, which is no part of the context's public face."""
    return ctx._scanner.handlers  # noqa: SLF001


def _as_counts(counts: Mapping[str, object]) -> dict[str, Any]:
    """The counts, checked. A Decimal, as SQL's sum() gives, could not be added to a float."""
    plain = {name: float(n) if isinstance(n, Decimal) else n for name, n in counts.items()}
    for name, count in plain.items():
        if not isinstance(name, str):
            raise ConfigError(f"an outcome's name must be text, not {type(name).__name__}")
        if not isinstance(count, numbers.Real) or not count < 1e300 or count < -1e300:
            shown = count if isinstance(count, float | None) else type(count).__name__
            raise ConfigError(f"the count of {name!r} must be a finite number, not {shown}")
    return plain


def _check_result(result: object) -> None:
    if not isinstance(result, ScanResult):
        raise ConfigError(f"a scanner's result must be a ScanResult, not {type(result).__name__}")
    _check_size("unexamined", result.unexamined)
    if not all(isinstance(f, Finding) and isinstance(f.kind, str) for f in result.findings):
        raise ConfigError("findings must be a list of ffscan.Finding, each with its kind as text")
    if not all(isinstance(step, Planned) for step in result.planned):
        raise ConfigError("planned must be a list of ffscan.Planned")
