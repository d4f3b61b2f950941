"""`ffscan run`: run scanners as a service, with logs, metrics and probes, or for one cycle."""

import contextlib
from typing import Any

import click

from ffscan import _checks
from ffscan._cli import options
from ffscan._cli.logs import log_to_stderr
from ffscan._cli.signals import Grace, run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._cli.summary import planned_lines, status_of, summary_line
from ffscan._runner.hosting import Handlers
from ffscan._runner.results import Report
from ffscan._service.monitor import Monitor, check_port
from ffscan._service.run import run_with_progress
from ffscan._service.settings import assemble

_LOG_FORMATS = "text", "json"


@click.command()
@click.option("--config", metavar="FILE", help="A TOML file. Flags and the environment beat it.")
@click.option("--once", is_flag=True, help="Run one full cycle, and print a summary.")
@click.option("--shard", type=options.SHARD, help="Take the partitions whose number modulo N is I.")
@click.option(
    "--grace",
    type=options.SECONDS,
    metavar="DURATION",
    help="How long running handlers may go on after a signal, such as 20s.  [default: 1s]",
)
@click.option("--log-format", type=click.Choice(_LOG_FORMATS, False))
@click.option("--metrics-port", type=int, metavar="P", help="Serve /metrics, /healthz and /readyz.")
@click.option(
    "--metrics-host",
    type=options.TEXT,
    metavar="HOST",
    help="Serve them here, and not on 127.0.0.1.",
)
@options.flowfabric
@options.connection
def run(config: str | None, once: bool, **flags: Any) -> Status:
    """Expire suspensions and audit indexes, or run a config file's scanners, until stopped."""
    out = Stdout()
    monitor: Monitor | None = None

    async def on_report(report: Report) -> None:
        if monitor:
            monitor(report)
        await out.write(planned_lines(report))

    # An error in the config file is logged before the file can say in which format.
    log_to_stderr(flags["log_format"] or "plain")
    cfg, extras = assemble(config, {**flags, "cycles": 1 if once else None, "on_report": on_report})
    log_format = extras.get("log_format", "text")
    _checks.one_of(*_LOG_FORMATS)("log_format", log_format)
    log_to_stderr(log_format)
    if "metrics_port" in extras:
        port, host = extras["metrics_port"], extras.get("metrics_host", "127.0.0.1")
        check_port("metrics_port", port)
        _checks.text("metrics_host", host)
        monitor = Monitor(cfg)
        monitor.serve(port, host=host)  # For as long as the process lives.

    grace = Grace(cfg.grace, Handlers())

    async def work() -> Status:
        async with contextlib.AsyncExitStack() as stack:
            to_run = cfg
            if extras.get("event_loop") == "asyncio":
                from ffscan.aio._beside import asyncio_beside  # No other run loads asyncio.

                to_run = await stack.enter_async_context(asyncio_beside(cfg, grace.handlers))
            summary = await run_with_progress(to_run, None, grace.hurry, grace.handlers)
        lines = (summary_line(report) + "\n" for report in summary.scanners.values())
        await out.write("".join(lines).encode())
        return status_of(summary)

    # Stopping a service is no failure, but a single cycle that was cut short is not done.
    on_sigterm = Status.INTERRUPTED if once else Status.CLEAN
    return run_until_signal(work, on_sigterm=on_sigterm, grace=grace)
