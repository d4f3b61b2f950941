"""A scanner's visits: a task for each partition, which ticks and its own alarm wake."""

import math
from collections.abc import Callable, Sequence

import trio

from ffscan._errors import NodeError
from ffscan._runner.context import ScanContext, Scanner
from ffscan._runner.failures import as_failure
from ffscan._runner.lookout import Lookout, glance, in_groups, lookout_of
from ffscan._runner.shared import Countdown, CycleCache, PartitionState, ScannerState
from ffscan._runner.site import WHOLE


class Visits:
    """Visits each partition once a cycle, unless a glance shows that it has nothing to do."""

    def __init__(
        self,
        scanner: Scanner,
        state: ScannerState,
        partitions: dict[int, PartitionState],
        *,
        timeout: float,
        last_cycle: int | None,
        on_progress: Callable[[int, int], object] | None,
    ) -> None:
        self.busy = Countdown()
        """The partitions that have not ended a visit or a glance since the latest tick."""
        self._scanner = scanner
        self._state = state
        self._partitions = partitions
        self._timeout = timeout
        self._last_cycle = last_cycle
        self._on_progress = on_progress
        self._contexts = {number: ScanContext(state, each) for number, each in partitions.items()}
        self._lookout = lookout_of(scanner)
        self._cycle_cache = CycleCache()
        self._in_glance: set[int] = set()
        """The partitions that wait for a glance of this cycle."""
        self._closing: trio.Event | None = None
        """While a cycle waits for its tasks, the event that is set when they have ended."""

    def start(self, nursery: trio.Nursery) -> None:
        """Start the partitions' tasks, which run until they are cancelled."""
        for partition in self._partitions.values():
            nursery.start_soon(self._keep_visiting, partition)

    def begin_cycle(self, cycle: int, nursery: trio.Nursery) -> None:
        """Call each partition to its visit, or start a glance at it."""
        if WHOLE not in self.busy.left:
            self._state.awaited = Countdown(self._partitions.keys() - {WHOLE})
        self._state.tick = cycle
        self._cycle_cache = CycleCache()
        resting = [
            self._contexts[number]
            for number, partition in self._partitions.items()
            if partition.is_at_rest and number not in self.busy.left
        ]
        self.busy = Countdown(self._partitions)
        self._in_glance = set()
        if self._lookout:
            for group in in_groups(self._lookout, resting):
                self._in_glance.update(ctx.partition for ctx in group)
                nursery.start_soon(self._glance, self._lookout, group, cycle)
        for number, partition in self._partitions.items():
            if number not in self._in_glance:
                partition.alarm.call()

    async def wait_for_tasks(self) -> None:
        """Extra visits are held back meanwhile, or their tasks could keep the cycle open."""
        self._closing = trio.Event()
        await self._state.tasks.wait()
        self._closing.set()
        self._closing = None

    async def _glance(self, lookout: Lookout, group: Sequence[ScanContext], cycle: int) -> None:
        """Cover those partitions that have nothing to do, and call the others."""
        spells = await glance(lookout, group)
        now = trio.current_time()
        for ctx, seconds in zip(group, spells, strict=True):
            number = ctx.partition
            if cycle != self._state.tick or number not in self._in_glance:
                continue  # It has been called meanwhile.
            self._in_glance.remove(number)
            if seconds > 0:
                self._partitions[number].alarm.set(now + seconds)
                self._end_cycle_of(number, covered=True)
            else:
                self._partitions[number].alarm.call()

    async def _keep_visiting(self, partition: PartitionState) -> None:
        """One partition's task. Its visits never overlap, so a long one misses ticks."""
        while True:
            await self._visit_until_called(partition)
            covered = await self._visit(partition)
            partition.alarm.is_called = False
            self._end_cycle_of(partition.number, covered=covered)

    def _end_cycle_of(self, number: int, *, covered: bool) -> None:
        if covered:
            self._state.work.covered.add(number)
        self.busy.discard(number)
        self._state.awaited.discard(number)
        if self._on_progress:
            total = len(self._partitions)
            self._on_progress(total - len(self.busy.left), total)

    async def _visit_until_called(self, partition: PartitionState) -> None:
        """Wait for the cycle's visit, and meanwhile make the extra ones that `wake_in` asks for."""
        number, alarm = partition.number, partition.alarm
        while True:
            await alarm.wait()
            if self._closing is not None:
                await self._closing.wait()
            if alarm.is_called:
                return
            if number in self._in_glance:  # What that has read may be out of date by now.
                self._in_glance.remove(number)
                return
            alarm.set(math.inf)
            if self._state.tick == self._last_cycle:
                continue  # There is no further report for its work to go into.
            if not (self._lookout and self._lookout.puts_off(self._contexts[number])):
                await self._visit(partition)

    async def _visit(self, partition: PartitionState) -> bool:
        """Visit a partition, and again while it times out with progress. False if it failed."""
        ctx = self._contexts[partition.number]
        partition.cycle = self._state.tick
        partition.cycle_cache = self._cycle_cache
        partition.is_at_rest = False
        partition.alarm.set(math.inf)
        if partition.unread_since is None:
            partition.unread_since = trio.current_time()
        try:
            while True:
                before = partition.position
                with partition.timeout.start(self._timeout):
                    result = await self._scanner.scan_partition(ctx)
                    if result is not None:
                        ctx.record(result)
                    partition.unread_since = None
                    partition.is_silent = False
                    partition.is_at_rest = partition.position is None and not partition.backlog
                    return True
                if partition.position == before:
                    raise TimeoutError(
                        f"no progress in {self._timeout:g} s, the timeout for a visit"
                    )
        except BaseException as error:
            failure = as_failure(error)
            self._state.work.errors[partition.number] = failure
            partition.is_silent = isinstance(failure, NodeError | TimeoutError)
            if partition.unread_since is None and partition.is_silent:
                partition.unread_since = trio.current_time()
            partition.alarm.set(math.inf)
            return False
