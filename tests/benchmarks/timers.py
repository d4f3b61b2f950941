"""`DeadlineScanner` beside the job queues pydocket and arq, on one server, with no-op jobs.

Each peer runs in an environment of its own, since arq would hold redis-py at an old release.
`nox -s bench` makes them, and names their folder in FFSCAN_BENCH_PEERS. If FFSCAN_BENCH_BASELINE
names a checkout of another version of ffscan, that one takes part in the drain.
"""

import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.measure import percentile, print_ratio
from tests.benchmarks.peers import HANDLERS
from tests.support.servers import Server, now_ms

HERE = Path(__file__).parent
PEERS = "pydocket", "arq"


def peer(name, server, count, spacing=0.0):
    folder = os.environ.get("FFSCAN_BENCH_PEERS")
    if not folder:
        sys.exit("the peers have no environment; run this part through `nox -s bench`")
    server.call("FLUSHALL")
    program = [Path(folder, name, "bin", "python"), "-I", HERE / "peers.py"]
    arguments = map(str, (name, server.port, count, spacing))
    return json.loads(subprocess.check_output([*program, *arguments], timeout=300))


def ours(server, count, spacing=0.0, *, partitions=1, checkout=HERE.parents[1], **options):
    server.call("FLUSHALL")
    first = now_ms() + 3000 if spacing else now_ms() - 60_000
    commands = (
        ("ZADD", f"timers:{{{n % partitions}}}", first + n * spacing * 1000, f"job:{n}")
        for n in range(count)
    )
    while chunk := list(itertools.islice(commands, 100_000)):
        server.pipe(chunk)
    options = json.dumps({"partitions": partitions, **options})
    command = [sys.executable, HERE / "timer_process.py", server.url, str(count), options]
    env = {**os.environ, "PYTHONPATH": str(checkout)}
    figures = json.loads(subprocess.check_output(command, env=env, timeout=600))
    assert server.call("DBSIZE") == 0
    return figures


def contenders(server):
    return {
        **{name: functools.partial(peer, name, server) for name in PEERS},
        "ffscan": functools.partial(ours, server, concurrency=HANDLERS),
    }


def lateness(stack):
    """From a deadline to the start of its handler, with 500 falling due each second."""
    for name, contender in contenders(Server(stack)).items():
        late = contender(2500, 0.002)["late"]
        p50, p99 = percentile(late, 0.5) * 1000, percentile(late, 0.99) * 1000
        print(f"  {name:26}p50 {p50:6.1f} ms, p99 {p99:6.1f} ms", flush=True)


def drain(stack):
    """From the worker's start to that of the last handler. The peers get fewer jobs."""
    server = Server(stack)
    field = contenders(server)
    if baseline := os.environ.get("FFSCAN_BENCH_BASELINE"):
        field["baseline"] = functools.partial(ours, server, checkout=baseline)
    costs = {name: [] for name in field}
    for _ in range(3):
        for name, contender in field.items():
            count = 2000 if name in PEERS else 20_000
            costs[name].append(contender(count)["seconds"] / count)
    for name, seconds in costs.items():
        print(f"  {name:26}{1 / statistics.median(seconds):8,.0f} jobs a second")
    print_ratio(costs, "ffscan", *PEERS)
    if baseline:
        print("  against the baseline")
        print_ratio(costs, "ffscan", "baseline")


def memory(stack):
    """At the scanner's defaults, with everything overdue."""
    server = Server(stack)
    for partitions, count in (4096, 4096 * 50), (16, 1_000_000):
        figures = ours(server, count, partitions=partitions)
        print(
            f"  {count:>10,} jobs in {partitions:5,} partitions: "
            f"{figures['seconds']:5.1f} s, {figures['megabytes']:3.0f} MB",
            flush=True,
        )
