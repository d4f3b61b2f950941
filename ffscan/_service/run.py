"""Connecting, finding each scanner's data, and handing over to the runner."""

import functools
from collections.abc import Callable

from ffscan._errors import AccessError, ConfigError
from ffscan._flowfabric.layout import DEFAULT_PARTITIONS, declared_layout, find_layout
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._flowfabric.tenancy import Tenancy
from ffscan._io.client import Client, open_client
from ffscan._runner.context import Placement, Scanner
from ffscan._runner.loop import Run, run_all
from ffscan._runner.results import Summary
from ffscan._service.config import Config

# Seconds that a command waits out a fault before its partition is reported as failed. The next
# tick is the real retry, so a run that may get no next tick waits longer.
_PATIENCE_WITH_TICKS, _PATIENCE_WITH_CYCLES = 0.5, 5.0


async def run_scanners(cfg: Config) -> Summary:
    """Run the scanners until cancelled or, with `cfg.cycles`, that often, and sum them up.

    A server that cannot be used at the start is an error. Later trouble fails only the
    partitions that it touches, which are reported and tried again on the next tick.
    """
    return await run_with_progress(cfg, None)


async def run_with_progress(
    cfg: Config, on_progress: Callable[[int, int], object] | None
) -> Summary:
    if not isinstance(cfg, Config):
        raise ConfigError("run_scanners takes a Config, as in ffscan.Config(url=...)")
    patience = _PATIENCE_WITH_CYCLES if cfg.cycles else _PATIENCE_WITH_TICKS
    async with open_client(cfg._endpoint(), patience) as client:
        run = Run(
            backend=client,
            place=functools.partial(_place, cfg, client),
            cycles=cfg.cycles,
            timeout=cfg.timeout,
            dry_run=cfg.dry_run,
            shard=cfg.shard,
            on_report=cfg.on_report,
            on_progress=on_progress,
        )
        return await run_all(run, cfg._scanners())


async def _place(cfg: Config, client: Client, scanner: Scanner) -> Placement:
    if isinstance(scanner, Tenancy):
        layout = await find_layout(client, cfg.partitions, cfg.tag_prefix)
        whole = isinstance(scanner, IndexReconciler) and scanner.scan_keyspace
        return Placement(layout.partitions, layout, whole)
    if count := getattr(scanner, "partitions", None) or cfg.partitions:
        return Placement(count)
    try:
        declared = await declared_layout(client)
    except AccessError as error:
        raise AccessError(f"{error}, or set partitions", code=error.code, node=error.node) from None
    return Placement(declared.partitions if declared else DEFAULT_PARTITIONS)
