"""A context for testing a handler or a scanner by calling it, with no runner and no server."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable
from typing import Any

import trio

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._io.client import Client
from ffscan._runner.context import ScanContext
from ffscan._runner.hosting import Handlers
from ffscan._runner.results import Backlog, ScanResult, Stuck
from ffscan._runner.shared import PartitionState, ScannerState
from ffscan._runner.site import MAX_PARTITIONS, WHOLE, BaseSite, Partitioning, check_partitions
from ffscan._runner.tasks import open_tasks
from ffscan.aio import _context as for_asyncio
from ffscan.aio._client import far_side_of
from ffscan.aio._crossing import Home, enter_bridge, enter_on_trio, on_trio


class RecordingContext(ScanContext):
    """The real `ScanContext`, which also shows what it has been told."""

    @property
    def client(self) -> Client:
        """The client that `open_context` was given. Raises `ConfigError` if there was none."""
        try:
            return super().client
        except ConfigError:
            raise ConfigError(
                "this context has no client; give open_context one, such as a SimulatedCluster's"
            ) from None

    @property
    def recorded(self) -> ScanResult:
        """The outcomes, findings and planned steps so far."""
        work = self._scanner.work
        return ScanResult(
            outcomes=work.outcomes,
            findings=work.findings,
            planned=work.planned,
            unexamined=work.unexamined,
        )

    @property
    def backlog(self) -> int:
        """The count that was last given to `report_backlog`, or 0."""
        return (self._partition.backlog or Backlog()).count

    @property
    def stuck(self) -> tuple[Stuck, ...]:
        """The stuck items that were last given to `report_backlog`."""
        return (self._partition.backlog or Backlog()).stuck

    @property
    def dead(self) -> int:
        """The count of dead letters that was last given to `report_backlog`, or 0."""
        return (self._partition.backlog or Backlog()).dead

    @property
    def wake_at(self) -> float | None:
        """The earliest time that `wake_in` has asked for, on Trio's clock, or None."""
        time = self._partition.alarm.time
        return None if time == math.inf else time

    async def _finish(self) -> None:
        """Wait for the tasks, and raise the error of one that failed."""
        await self._scanner.tasks.wait()
        for error in self._scanner.work.errors.values():
            raise error


class _AsyncioContext(for_asyncio.ScanContext, RecordingContext):
    """Its calls wait for Trio's thread, so that a test sees their effects and errors at once."""

    def _tell(self, method: Callable[..., object], /, *args: Any, **options: Any) -> None:
        async def call() -> None:
            method(*args, **options)

        self._bridge.start(call).result.result()


@contextlib.asynccontextmanager
async def open_context(
    client: Client | None = None,
    *,
    partition: int = 0,
    partitions: int | None = None,
    dry_run: bool = False,
    layout: Any = None,
) -> AsyncIterator[RecordingContext]:
    """A context in its first cycle, to pass to a handler or to `scan_partition`.

    Leaving the block waits for the tasks that `ctx.start_task` began, and raises the error of one
    that failed. Cancelling the block, or an error in it, cancels them. A visit has no deadline.

    It works under Trio and under asyncio, with a client for the same event loop.

    Args:
        client: For `ctx.client`, such as a simulated cluster's. Without one, using `ctx.client`
            raises `ConfigError`.
        partition: From 0, or -1 for work that belongs to no partition.
        partitions: How many there are. The default is the fewest that include `partition`.
        dry_run: For `ctx.dry_run`.
        layout: For `ctx.layout`, in place of what `find_partitioning` would find.

    Raises:
        ConfigError: An argument is wrong.
    """
    if not isinstance(client, Client | None):
        raise ConfigError(
            f"client must be a Client, not {type(client).__name__}; "
            "`async with cluster.connect() as client` gives one"
        )
    _checks.optional(check_partitions)("partitions", partitions)
    _checks.whole(WHOLE, (partitions or MAX_PARTITIONS) - 1)("partition", partition)
    _checks.flag("dry_run", dry_run)
    partitioning = Partitioning(partitions or max(1, partition + 1), layout=layout)
    opening = functools.partial(_open, partition, partitioning, dry_run)
    if trio.lowlevel.in_trio_run():
        async with opening(client) as ctx:
            yield ctx
            await ctx._finish()  # noqa: SLF001
        return
    async with contextlib.AsyncExitStack() as stack:
        bridge, real = far_side_of(client) if client else (await enter_bridge(stack), None)
        ctx = await enter_on_trio(stack, bridge, lambda: opening(real))
        yield _AsyncioContext(ctx, bridge, Home())
        await on_trio(bridge, ctx._finish)  # noqa: SLF001


@contextlib.asynccontextmanager
async def _open(
    partition: int, partitioning: Partitioning, dry_run: bool, client: Client | None
) -> AsyncIterator[RecordingContext]:
    handlers = Handlers()
    async with handlers.open(), open_tasks(0, trio.Event()) as tasks:
        site = BaseSite(client=client, dry_run=dry_run)
        scanner = ScannerState(site, partitioning, tasks, handlers, tick=1)
        try:
            yield RecordingContext(scanner, PartitionState(partition, cycle=1))
        finally:
            tasks.stopping = True
