"""FlowFabric's sweeper: how late it is, and how much work several of them repeat."""

import contextlib
import subprocess
import sys
import time

from ffscan._demo.executions import Execution, storing
from tests.benchmarks.measure import percentile
from tests.benchmarks.scanners import PARTITIONS, TIMEOUTS, overdue, plant
from tests.support.servers import Cluster, everywhere, now_ms

COUNT = 4000
PROGRAM = """
import sys, trio, ffscan
print(flush=True)
sys.stdin.readline()
cfg = ffscan.Config(sys.argv[1], scanners=[ffscan.SuspensionTimeoutScanner()])
trio.run(ffscan.run_scanners, cfg)
"""


@contextlib.contextmanager
def sweepers(url, count):
    """Processes at the default settings, which all begin at the same moment."""
    command = [sys.executable, "-c", PROGRAM, url]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        yield


def wait_until_none(count_left):
    """It asks seldom, so as to take little from the sweepers."""
    give_up = time.monotonic() + 120
    while count_left():
        assert time.monotonic() < give_up
        time.sleep(0.5)


def wait_for_empty_indexes(cluster):
    wait_until_none(lambda: sum(cluster.pipe(("ZCARD", key) for key in TIMEOUTS)))


def sleep_until(moment_ms):
    time.sleep(max(0, moment_ms - now_ms()) / 1000)


def describe(late):
    return f"p50 {percentile(late, 0.5)} ms, p99 {percentile(late, 0.99)} ms"


def trickle(cluster, processes, per_second, count):
    """The milliseconds from each deadline to its effect."""
    plant(cluster, [])
    with sweepers(cluster.url, processes):
        first = now_ms() + 4000
        executions = [
            Execution(n % PARTITIONS, timeout_at=first + n * 1000 // per_second)
            for n in range(count)
        ]
        cluster.pipe(storing(executions))
        sleep_until(executions[-1].timeout_at + 200)
        wait_for_empty_indexes(cluster)
    ends = cluster.pipe(("HGET", it.key("core"), "completed_at") for it in executions)
    return [int(end) - it.timeout_at for end, it in zip(ends, executions, strict=True)]


def lateness(stack):
    print(f"  500 a second: {describe(trickle(Cluster(stack), 1, 500, COUNT))}")


def script_calls(cluster):
    """Since the statistics were reset."""
    calls = 0
    for server in cluster.primaries:
        for line in server.call("INFO", "commandstats").decode().splitlines():
            if line.startswith(("cmdstat_eval:", "cmdstat_evalsha:")):
                calls += int(line.partition("calls=")[2].partition(",")[0])
    return calls


def rivals(stack):
    """Six unsharded sweepers on a backlog, and on deadlines for which they all wake."""
    cluster, backlog = Cluster(stack), 20_000
    plant(cluster, overdue(backlog))
    with sweepers(cluster.url, 6):
        wait_for_empty_indexes(cluster)
    print(f"  a backlog of {backlog:,}: {script_calls(cluster) / backlog:.2f} calls an item")
    for per_second, count in (500, 2500), (20, 100):
        everywhere(cluster, "CONFIG", "RESETSTAT")
        late = trickle(cluster, 6, per_second, count)
        calls = script_calls(cluster) / count
        print(f"  {per_second} a second: {calls:.2f} calls an item, {describe(late)}", flush=True)
