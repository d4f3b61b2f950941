"""Two `ffscan run` processes for three minutes, on a cluster that is not left in peace."""

import concurrent.futures
import contextlib
import itertools
import json
import statistics
import threading
import time

import pytest
import trio

import ffscan
from ffscan._demo.executions import BEHAVIORS, Execution, config_hash, storing
from ffscan.state import key_slot
from tests.support.running import run, scrape, started, usage
from tests.support.servers import free_port, now_ms, wait_until

SECONDS = 180
WARM_UP = 85
"""Seconds for which memory grows with no leak, as the allocator's arenas reach their full size."""
CONFIG = """
[[scanners]]
kind = "suspension_timeout"
interval = "500ms"
[[scanners]]
kind = "index_reconciler"
interval = "3s"
scan_keyspace = true
"""
# FlowFabric writes an execution in one step, too.
STORE = "for _, each in ipairs(cjson.decode(ARGV[1])) do redis.call(unpack(each)) end"


def keep_suspending(url, stop):
    """Returns each execution that it tried to store."""
    executions = []

    async def main():
        async with ffscan.connect(url) as client:
            for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                executions.append(
                    it := Execution(
                        n % 256, timeout_at=now_ms() + 1500, behavior=BEHAVIORS[n % 5], flow_id="f"
                    )
                )
                commands = [list(map(str, each)) for each in it.commands()]
                with contextlib.suppress(ffscan.NodeError), trio.move_on_after(0.5):
                    await client.eval(
                        STORE, sorted({each[1] for each in commands}), [json.dumps(commands)]
                    )
                await trio.sleep(0.02)

    trio.run(main)
    return executions


def reshard(cluster):
    for slot in {key_slot(f"{{fp:{partition}}}") for partition in range(60)}:
        cluster.move_slot(
            slot, next(each for each in cluster.primaries if each is not cluster.owners[slot])
        )
        time.sleep(0.1)


def fail_over(cluster):
    cluster.fail_over(cluster.primaries[1])


def kill(cluster):
    (victim := cluster.primaries[2]).kill()
    cluster.await_promotion(victim)
    time.sleep(5)
    victim.restart()


def freeze(cluster):
    with (victim := cluster.primaries[0]).frozen():
        cluster.await_promotion(victim)
        time.sleep(8)


def growth(samples, since):
    """From the ten samples that begin at `since` to the last ten. There is one a second."""
    return statistics.median(samples[-10:]) - statistics.median(samples[since : since + 10])


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_every_suspension_expires_once_with_no_false_finding_and_no_growth(
    new_cluster, stack, tmp_path
):
    cluster = new_cluster(replicas=True, node_timeout=3000)
    # With these, an audit's working set is as large at the start as at the end.
    cluster.pipe(
        [config_hash(256), *storing(Execution(n % 256, "terminal") for n in range(30_000))]
    )
    (config := tmp_path / "ffscan.toml").write_text(CONFIG)
    ports, log = [free_port(), free_port()], stack.enter_context((tmp_path / "log").open("w"))
    processes = [
        stack.enter_context(
            started("run", cluster.url, "--config", config, "--metrics-port", port, stderr=log)
        )
        for port in ports
    ]
    stop, samples = threading.Event(), []

    def watch():
        while not stop.wait(1):
            samples.append([usage(each.pid) for each in processes])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writer, watcher, began = (
            pool.submit(keep_suspending, cluster.url, stop),
            pool.submit(watch),
            time.monotonic(),
        )
        try:
            for turn, fault in enumerate([reshard, fail_over, kill, freeze, None], 1):
                time.sleep(
                    max(0, began + (turn * SECONDS / 6 if fault else SECONDS) - time.monotonic())
                )
                cluster.settle()
                if fault:
                    fault(cluster)
        finally:
            stop.set()
        executions, _ = writer.result(), watcher.result()

    indexes = [Execution(p).index("suspension_timeout") for p in range(256)]
    wait_until(
        lambda: not any(cluster.pipe(("EXISTS", key) for key in indexes)), "the last timeouts"
    )
    time.sleep(1)
    metrics = [scrape(port) for port in ports]
    for process in processes:
        process.terminate()
        assert process.wait(10) == 0

    states = cluster.pipe(("HGET", it.key("core"), "public_state") for it in executions)
    kept = [(it, state) for it, state in zip(executions, states, strict=True) if state]
    ends = dict(
        zip(BEHAVIORS, (b"failed", b"cancelled", b"expired", b"waiting", b"suspended"), strict=True)
    )
    assert len(kept) > 3000
    assert all(state == ends[it.behavior] for it, state in kept)
    assert not any(
        cluster.pipe(
            ("HGET", it.key("suspension:current"), "timeout_at")
            for it, _ in kept
            if it.behavior == "escalate"
        )
    )
    names = "failed", "cancelled", "expired", "resumed", "escalated"
    effects = sum(
        each.get(("ffscan_outcomes_total", "suspension_timeout", name), 0)
        for each in metrics
        for name in names
    )
    # An effect whose reply was lost goes uncounted. None may be counted twice.
    assert len(kept) - 100 <= effects <= len(kept)
    assert not [key for each in metrics for key in each if key[0] == "ffscan_findings_total"]
    assert run(cluster, ffscan.IndexReconciler(scan_keyspace=True)).clean

    for process in 0, 1:
        megabytes, threads, descriptors = zip(*(each[process] for each in samples), strict=True)
        assert growth(megabytes, since=WARM_UP) <= 8, megabytes[::10]
        assert growth(threads, since=15) <= 4, threads[::10]
        assert growth(descriptors, since=15) <= 8, descriptors[::10]
