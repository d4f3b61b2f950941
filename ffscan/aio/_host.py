"""Having a run on Trio call users' handlers and scanners on an asyncio loop."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from ffscan._bridge import Bridge
from ffscan._runner import context
from ffscan._runner.hosting import Handlers
from ffscan._runner.site import BaseSite
from ffscan._service.config import Config, scanners_of
from ffscan.aio._context import ScanContext, site_for_asyncio
from ffscan.aio._crossing import Home


class Host:
    """Stands between one run and the users' code in it. Its methods are called on Trio."""

    def __init__(self, bridge: Bridge, home: Home) -> None:
        self._bridge = bridge
        self._home = home
        self._contexts: dict[context.ScanContext, ScanContext] = {}

    def take_in(self, cfg: Config, handlers: Handlers) -> Config:
        """Become the loop of `handlers`, and return `cfg` with users' scanners on it too."""
        handlers.other_loop = self
        scanners = [
            each if getattr(each, "runs_on_trio", False) else _HostedScanner(each, self)
            for each in scanners_of(cfg)
        ]
        return attrs.evolve(cfg, scanners=scanners)

    def context_for(self, ctx: context.ScanContext) -> ScanContext:
        if ctx not in self._contexts:
            self._contexts[ctx] = ScanContext(ctx, self._bridge, self._home)
        return self._contexts[ctx]

    async def call(self, function: Callable[..., object], *args: object) -> Any:
        return await self._home.call(function, *args)

    async def visit(self, scanner: context.Scanner, ctx: context.ScanContext) -> Any:
        return await self.call(scanner.scan_partition, self.context_for(ctx))

    async def find_partitioning(self, find: Callable[[BaseSite], object], site: BaseSite) -> Any:
        return await self.call(find, site_for_asyncio(site, self._bridge))


class _HostedScanner:
    """A user's scanner, whose two async methods are called on the user's loop."""

    def __init__(self, scanner: context.Scanner, host: Host) -> None:
        self._scanner = scanner
        self.scan_partition = functools.partial(host.visit, scanner)
        if find := getattr(scanner, "find_partitioning", None):
            self.find_partitioning = functools.partial(host.find_partitioning, find)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scanner, name)
