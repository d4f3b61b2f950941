"""The runner with no server, on a clock that jumps ahead whenever every task is waiting."""

import types

import attrs
import trio
import trio.testing

import ffscan
from ffscan._runner.loop import RunSettings, run_all


def scanner(scan_partition, **attributes):
    defaults = {"name": "own", "interval": 10, "partitions": 1}
    return types.SimpleNamespace(scan_partition=scan_partition, **{**defaults, **attributes})


def play(*scanners, cycles=1, seconds=None, site=None, shard=(0, 1), **options):
    """Run for `cycles`, or else without end for `seconds`. Returns the reports."""
    reports = []

    async def default_partitions():
        return 7

    async def main():
        run = RunSettings(
            site=attrs.evolve(site or ffscan.Site(), shard=shard),
            default_partitions=default_partitions,
            cycles=None if seconds else cycles,
            **{"timeout": 30, "on_report": reports.append, **options},
        )
        with trio.move_on_after(seconds) if seconds else trio.fail_after(10_000):
            await run_all(run, scanners)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    return reports
