"""`nox -s bench`, or `nox -s bench -- scan audit` for some parts."""

import contextlib
import logging
import os
import platform
import subprocess
import sys

from tests.benchmarks import (
    backups,
    bridge,
    cleaning,
    compare,
    growth,
    missed,
    pipeline,
    postgres,
    prune,
    scan,
    scanners,
    start_up,
    stats,
    sweepers,
    timers,
)
from tests.support.servers import program

PARTS = {
    "scan": scan.three_primaries,
    "scan12": scan.twelve_primaries,
    "aio": bridge.three_primaries,
    "pipeline": pipeline.three_primaries,
    "delete": cleaning.by_name,
    "delete-where": cleaning.by_condition,
    "delete-memory": cleaning.memory,
    "backup": backups.compare,
    "backup-memory": backups.memory,
    "prune": prune.compare,
    "prune-memory": prune.memory,
    "compare": compare.same_data,
    "compare-memory": compare.memory,
    "stats": stats.three_primaries,
    "stats-growth": stats.growth,
    "drain": scanners.drain,
    "idle": scanners.idle,
    "audit": scanners.audit,
    "lateness": sweepers.lateness,
    "lateness-postgres": postgres.lateness,
    "trickle-postgres": postgres.trickle,
    "rivals": sweepers.rivals,
    "timers-lateness": timers.lateness,
    "timers-drain": timers.drain,
    "timers-memory": timers.memory,
    "postgres": postgres.drain,
    "growth": growth.all_jobs,
    "start-up": start_up.commands,
    "missed": missed.table,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    logging.disable(logging.WARNING)
    server = subprocess.check_output([program(), "--version"], text=True).partition(" sha")[0]
    print(f"{server}, Python {platform.python_version()}, {os.cpu_count()} cores")
    for name in sys.argv[1:] or PARTS:
        print(f"\n== {name}", flush=True)
        with contextlib.ExitStack() as stack:
            PARTS[name](stack)
