"""Each job at its size and at ten times that, in a process of its own."""

import subprocess
import sys

from tests.benchmarks import postgres, scan, scanners
from tests.support.postgres import Postgres
from tests.support.servers import Cluster

PROGRAM = """
import re, sys, time, trio, ffscan
url, job = sys.argv[1:]
start, _ = getattr(ffscan, job), ffscan.run_scanners
if url.startswith("postgres"):
    ffscan.Config(url)  # Imports are not part of the job.
started = time.perf_counter()
if job == "scan_keys":
    count = sum(1 for _ in start(url))
else:
    summary = trio.run(ffscan.run_scanners, ffscan.Config(url, scanners=[start()], cycles=1))
    count = summary.clean and sum(summary.outcomes.values())
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(count, time.perf_counter() - started, int(peak) / 1024)
"""


def at_two_sizes(name, url, job, size, prepare):
    results = []
    for count in size, 10 * size:
        prepare(count)
        output = subprocess.check_output([sys.executable, "-c", PROGRAM, url, job])
        done, seconds, megabytes = map(float, output.split())
        assert done == count
        results.append(f"{count:>10,} in {seconds:5.1f} s, {megabytes:3.0f} MB")
    print(f"  {name:10}", *results, sep=" | ", flush=True)


def all_jobs(stack):
    cluster, database = Cluster(stack), Postgres(stack, durable=True)
    at_two_sizes(
        "scan", cluster.url, "scan_keys", scan.KEYS, lambda n: scan.populate(cluster, 0, n)
    )
    sweep, audit = "SuspensionTimeoutScanner", "IndexReconciler"
    at_two_sizes(
        "drain", cluster.url, sweep, 20_000, lambda n: scanners.plant(cluster, scanners.overdue(n))
    )
    at_two_sizes(
        "audit", cluster.url, audit, 100_000, lambda n: scanners.plant(cluster, scanners.healthy(n))
    )
    at_two_sizes(
        "PostgreSQL", database.url, sweep, postgres.ROWS, lambda n: postgres.plant(database, n)
    )
