"""The `Scanner` protocol, and what a scanner is given for each pass."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import trio

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._io.client import Client
from ffscan._runner.results import Backlog, ScanResult
from ffscan._runner.shared import Memo, Shared

MAX_PARTITIONS = 16_384

check_interval = _checks.number(0.01, "seconds")
check_partitions = _checks.whole(1, MAX_PARTITIONS)


@runtime_checkable
class Scanner(Protocol):
    """Something to do for each partition, every `interval` seconds.

    Three more attributes are optional: `partitions` (its own count), `timeout` (its own deadline
    for a pass, in seconds) and `supports_dry_run` (true if it honours `ctx.dry_run`).
    """

    @property
    def name(self) -> str: ...

    @property
    def interval(self) -> float: ...

    async def scan_partition(self, ctx: "ScanContext", /) -> ScanResult | None:
        """Cover one partition. Returning says that it is covered; raising, that it failed.

        A pass is cancelled at its deadline. If it has recorded a new position by then, the next
        pass starts at once. Otherwise it counts as hung, and waits for the next tick.
        """


class ScanContext:
    """One scanner's view of one partition."""

    def __init__(self, shared: Shared, partition: int) -> None:
        self.partition = partition
        self.partitions = shared.placement.partitions
        self.dry_run = shared.dry_run
        self.cycle = 0
        """The tick, from 1, on which this pass began, or the pass that it continues."""
        self._position: Any = None
        self._shared = shared
        self._cycle_memo = Memo()
        self._backlog: Backlog | None = None
        self._deadline = trio.CancelScope()

    @property
    def client(self) -> Client:
        if not isinstance(client := self._shared.backend, Client):
            raise ConfigError("this scanner sends Redis commands; give it a Redis or Valkey URL")
        return client

    @property
    def position(self) -> Any:
        """The position that was last recorded, in any pass or cycle. None at first."""
        return self._position

    def record(
        self, result: ScanResult | None = None, /, *, position: Any = ..., **counts: int
    ) -> None:
        """Add to the report at once, so that it counts even if the pass is cancelled later.

        `ctx.record(deleted=3, position=cursor)` counts three `deleted`, and saves the cursor.
        A position must be a new value each time, not an old one changed in place.
        """
        tally = self._shared.tally
        if counts:
            tally.outcomes.update(counts)
        if result is not None:
            if not isinstance(result, ScanResult):
                raise ConfigError(
                    f"a scanner's result must be a ScanResult, not {type(result).__name__}"
                )
            tally.outcomes.update(result.outcomes)
            tally.findings += result.findings
            tally.planned += result.planned
        if position is not ...:
            self._position = position

    @contextlib.contextmanager
    def _overtime(self) -> Iterator[None]:
        """Hold off the pass's deadline, for a step with effects that must not go unrecorded.

        The step needs time limits of its own. Cancelling the run still cancels it.
        """
        deadline, self._deadline.deadline = self._deadline.deadline, math.inf
        try:
            yield
        finally:
            self._deadline.deadline = deadline
