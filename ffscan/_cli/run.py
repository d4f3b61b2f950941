"""`ffscan run`."""

from typing import Any

import attrs
import click

from ffscan._cli import options
from ffscan._cli.logs import log_to_stderr
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._cli.verdict import planned_lines, status_of, summary_line
from ffscan._flowfabric.tenancy import Tenancy
from ffscan._runner.results import Report
from ffscan._service.config import Config
from ffscan._service.run import run_scanners


@click.command()
@click.option("--once", is_flag=True, help="Run one full cycle, and print a summary.")
@click.option("--shard", metavar="I/N", help="Take the partitions whose number modulo N is I.")
@click.option("--log-format", type=click.Choice(["text", "json"], False), default="text")
@options.flowfabric
@options.connection
def run(
    url: str | None,
    once: bool,
    shard: str | None,
    log_format: str,
    namespace: str | None,
    instance_tag: str | None,
    **flags: Any,
) -> Status:
    """Expire suspensions and audit indexes, until stopped."""
    log_to_stderr(log_format)
    out = Stdout()

    async def on_report(report: Report) -> None:
        await out.write(planned_lines(report))

    flags["shard"] = options.parse_shard(shard) if shard else None
    cfg = Config(
        options.require_url(url), cycles=1 if once else None, on_report=on_report, **_given(flags)
    )
    tenant = _given({"namespace": namespace, "instance_tag": instance_tag})
    scanners = [attrs.evolve(s, **tenant) if isinstance(s, Tenancy) else s for s in cfg._scanners()]
    cfg = attrs.evolve(cfg, scanners=scanners)

    async def work() -> Status:
        summary = await run_scanners(cfg)
        await out.write(
            "".join(summary_line(each) + "\n" for each in summary.scanners.values()).encode()
        )
        return status_of(summary)

    # Stopping a service is no failure, but a single cycle that was cut short is not done.
    return run_until_signal(work, on_sigterm=Status.INTERRUPTED if once else Status.CLEAN)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
