"""Running a `Config`: connect to what its URL names, and hand the scanners to the runner."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable

import trio

from ffscan._errors import ConfigError
from ffscan._flowfabric.layout import default_partitions
from ffscan._flowfabric.site import Site
from ffscan._io.client import open_client
from ffscan._io.endpoint import Endpoint
from ffscan._keyspace.primaries import Primaries
from ffscan._runner.hosting import Handlers
from ffscan._runner.loop import RunSettings, run_all
from ffscan._runner.results import Summary
from ffscan._service.config import Config, endpoint_of, scanners_of
from ffscan._tasks import own_threads, require_trio
from ffscan._text import log

# Seconds that a command waits out a fault before its partition is reported as failed. The next
# tick is the real retry, so a run that may get no next tick waits longer.
_PATIENCE_WITH_TICKS = 0.5
_PATIENCE_WITH_CYCLES = 5.0


async def run_scanners(cfg: Config) -> Summary:
    """Run the scanners of `cfg` side by side, each on its own interval.

    Once the run has begun, trouble with a server or an error in a scanner fails only the
    partitions that it touches. They are listed in `Report.errors`, and visited again on the
    next tick.

    Cancelling the call cancels the visits that are under way. Deadline handlers and scanners'
    tasks get `cfg.grace` to finish, and their work goes into a last report, which is not complete.
    Then every connection is closed. A write that had been sent may still take effect. No summary
    is returned, so use `cfg.on_report` to follow a run without end.

    A plain handler that is blocked does not keep this call from ending: its thread is abandoned.
    An async handler that does not yield to cancellation is waited for, after the last report.

    Returns:
        The sum of all reports, after `cfg.cycles` cycles. Without `cycles` it never returns. A
        return does not mean success: see `Summary.complete` and `Summary.clean`.

    Raises:
        ConfigError: If `cfg` is no `Config`, or a scanner finds at the start that the settings
            do not fit the server.
        NodeError: If the server cannot be reached at the start. It is an `AccessError` if the
            server turns the user away.
        Exception: Whatever `cfg.on_report` raises.
    """
    return await run_with_progress(cfg, None)


async def run_with_progress(
    cfg: Config,
    on_progress: Callable[[int, int], object] | None,
    hurry: trio.Event | None = None,
    handlers: Handlers | None = None,
) -> Summary:
    """`run_scanners`, which also tells `on_progress` the partitions done and their total.

    Setting `hurry` ends the grace of a run that has been cancelled.
    """
    require_trio()
    if not isinstance(cfg, Config):
        raise ConfigError("run_scanners takes a Config, as in ffscan.Config(url=...)")
    scanners = scanners_of(cfg)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(own_threads())
        site = await stack.enter_async_context(_open_site(cfg))
        primaries = None if site.backend == "postgres" else Primaries(site.client)
        if primaries:
            await primaries.hear_all()
        if not cfg.cycles:
            place = f"; {primaries.surroundings}" if primaries else ""
            log.info("running %s%s", ", ".join(scanner.name for scanner in scanners), place)
        run = RunSettings(
            site=site,
            default_partitions=functools.partial(default_partitions, site),
            cycles=cfg.cycles,
            timeout=cfg.timeout,
            grace=cfg.grace,
            hurry=trio.Event() if hurry is None else hurry,
            handlers=handlers or Handlers(),
            on_report=cfg.on_report,
            on_progress=on_progress,
        )
        summary = await run_all(run, scanners)
        if primaries:
            await primaries.hear_all()
            log.info("%s", primaries.surroundings)
        return summary


@contextlib.asynccontextmanager
async def _open_site(cfg: Config) -> AsyncIterator[Site]:
    endpoint = endpoint_of(cfg)
    site = functools.partial(
        Site,
        partitions=cfg.partitions,
        tag_prefix=cfg.tag_prefix,
        dry_run=cfg.dry_run,
        shard=cfg.shard,
    )
    if isinstance(endpoint, Endpoint):
        patience = _PATIENCE_WITH_CYCLES if cfg.cycles else _PATIENCE_WITH_TICKS
        async with open_client(endpoint, patience) as client:
            yield site(client=client)
        return

    from ffscan._io.postgres.database import Database

    with contextlib.closing(Database(endpoint)) as database:
        on_postgres = site(database=database)
        await default_partitions(on_postgres)  # Fails at the start if the tables are not there.
        yield on_postgres
