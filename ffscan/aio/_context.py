"""What users' scanners and handlers are given on the caller's loop, in place of Trio's objects."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import attrs

from ffscan import _checks
from ffscan._bridge import Bridge
from ffscan._io.client import Client as TrioClient
from ffscan._runner import context
from ffscan._runner.results import ScanResult
from ffscan._runner.site import BaseSite
from ffscan.aio._client import Client
from ffscan.aio._crossing import Home, on_trio

if TYPE_CHECKING:
    from ffscan._io.postgres.database import Database


class ScanContext(context.ScanContext):
    """`ffscan.ScanContext` for asyncio.

    The methods that are not async never wait for Trio. They take effect in their order, before
    anything that you await later. So a bad argument fails the partition, and is not raised.
    """

    def __init__(self, real: context.ScanContext, bridge: Bridge, home: Home) -> None:
        vars(self).update(vars(real))  # Whatever only reads is inherited, and sees the same run.
        self._real = real
        self._bridge = bridge
        self._home = home
        self._position: Any = ...

    @functools.cached_property
    def client(self) -> TrioClient:
        return Client(self._bridge, self._real.client)

    @property
    def database(self) -> "Database":
        return cast("Database", _BridgedDatabase(self._bridge, self._real.database))

    @property
    def position(self) -> Any:
        return self._real.position if self._position is ... else self._position

    def record(
        self, result: ScanResult | None = None, /, *, position: Any = ..., **counts: int
    ) -> None:
        if position is not ...:
            self._position = position
        self._tell(self._real.record, result, position=position, **counts)

    def report_backlog(self, count: int, **details: Any) -> None:
        self._tell(self._real.report_backlog, count, **details)

    def wake_in(self, seconds: float) -> None:
        self._tell(self._real.wake_in, seconds)

    def start_task(self, work: Callable[..., Awaitable[object]], /, *args: Any) -> None:
        _checks.function("work", work)
        self._tell(self._real.start_task, self._home.call, work, *args)

    @contextlib.contextmanager
    def without_deadline(self) -> Iterator[None]:
        block = contextlib.ExitStack()
        self._tell(block.enter_context, self._real.without_deadline())
        try:
            yield
        finally:
            self._tell(block.close)

    async def once_per_cycle(self, key: Hashable, load: Callable[[], Any]) -> Any:
        at_home = functools.partial(self._home.call, load)
        return await on_trio(self._bridge, lambda: self._real.once_per_cycle(key, at_home))

    async def wait_for_partitions(self) -> None:
        await on_trio(self._bridge, self._real.wait_for_partitions)

    def _tell(self, method: Callable[..., object], /, *args: Any, **options: Any) -> None:
        def call() -> None:
            try:
                method(*args, **options)
            except Exception as error:
                self._scanner.work.errors[self.partition] = error

        self._bridge.soon(call)


@attrs.frozen
class _BridgedDatabase:
    bridge: Bridge
    real: "Database"

    async def read(self, sql: str, parameters: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        return await on_trio(self.bridge, lambda: self.real.read(sql, parameters))

    async def transact(self, steps: Callable[[Any], Any], *, writes: bool) -> Any:
        return await on_trio(self.bridge, lambda: self.real.transact(steps, writes=writes))


def site_for_asyncio(site: BaseSite, bridge: Bridge) -> BaseSite:
    if site.backend == "redis":
        return attrs.evolve(site, client=Client(bridge, site.client))
    return attrs.evolve(site, database=cast("Database", _BridgedDatabase(bridge, site.database)))
