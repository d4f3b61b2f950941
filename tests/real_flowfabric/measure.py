"""FlowFabric's sweeper and ffscan's, on the same backlogs and the same trickle.

`python -m tests.real_flowfabric.measure PATH [valkey] [postgres]`, with PATH the server's binary.

Each sweeper is a process that is already running when the suspensions fall due, so its start is
not counted. Times are those that the database recorded. FlowFabric's server runs throughout, with
its other scanners set to a year, so the database's CPU time is the sweeper's doing.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.measure import cpu_seconds, percentile
from tests.real_flowfabric.engine import YEAR, BarePostgres, Engine, new_id
from tests.real_flowfabric.workers import partition_of, worker_on
from tests.support.running import started
from tests.support.servers import Server, now_ms

PARTITIONS = 256
NOTICE_MS = 2200
"""Every suspension is filed at least this long before it is due. Both intervals default to 2 s."""
TRICKLE, TRICKLE_MS = 200, 4000

_IN_SECONDS = """
    INDEX_RECONCILER ATTEMPT_TIMEOUT PENDING_WP_EXPIRY RETENTION_TRIMMER BUDGET_RESET
    BUDGET_RECONCILER QUOTA_RECONCILER UNBLOCK DEPENDENCY_RECONCILER FLOW_PROJECTOR
    EXECUTION_DEADLINE CANCEL_RECONCILER EDGE_CANCEL_DISPATCHER EDGE_CANCEL_RECONCILER
"""
QUIET = {
    **{f"FF_{name}_INTERVAL_S": YEAR for name in _IN_SECONDS.split()},
    **{f"FF_{name}_INTERVAL_MS": YEAR * 1000 for name in ("LEASE_EXPIRY", "DELAYED_PROMOTER")},
    "RUST_LOG": "warn,ff_server=info",
}


class OnValkey:
    backlog, one_partition = 10_000, 500
    lowest_interval = 0  # Which means 100 ms.

    def __init__(self, stack, binary):
        self.store = Server(stack)

    def clear(self):
        self.store.call("FLUSHALL")

    def is_drained(self, count):
        indexes = (f"ff:idx:{{fp:{n}}}:suspension_timeout" for n in range(PARTITIONS))
        return not self.store.call("EXISTS", *indexes)

    def ended_at(self, ids):
        cores = (f"ff:exec:{{fp:{partition_of(id)}}}:{id}:core" for id in ids)
        return list(map(int, self.store.pipe(("HGET", core, "completed_at") for core in cores)))


class OnPostgres:
    backlog, one_partition = 2500, 500
    lowest_interval = 1  # With 0, its sweeper panics.

    def __init__(self, stack, binary):
        self.store = BarePostgres(stack, durable=True)
        Engine(stack, binary, self.store, **QUIET).kill()  # It has run its migrations.
        for statement in "CHECKPOINT", "ALTER SYSTEM SET fsync = on", "SELECT pg_reload_conf()":
            self.store.run(statement)
        self._events = self._last_event()

    def clear(self):
        self.store.reset()

    def _last_event(self):
        """How many events were ever written. Counting the rows would cost the server too much."""
        sequence = "pg_get_serial_sequence('ff_completion_event', 'event_id')"
        return self.store.value(f"SELECT coalesce(pg_sequence_last_value({sequence}), 0)")

    def is_drained(self, count):
        written = self._last_event() - self._events
        if written < count:
            return False
        return not self.store.run("SELECT 1 FROM ff_suspension_current LIMIT 1")

    def ended_at(self, ids):
        self._events = self._last_event()
        rows = self.store.run("SELECT execution_id::text, committed_at_ms FROM ff_completion_event")
        times = {row["execution_id"]: row["committed_at_ms"] for row in rows}
        assert len(times) == len(rows), "a timeout was announced twice"
        return [times[id.partition("}:")[2]] for id in ids]


class Result(NamedTuple):
    lateness_ms: list[int]
    database_cpu: float
    sweeper_cpu: float


def time_out(backend, sweeper_pid, *, count, partitions, spread_ms=0):
    """File suspensions that fall due over `spread_ms`, and wait until all have timed out."""
    worker = worker_on(backend.store)
    ids = [new_id(n * 37 % partitions) for n in range(count)]
    began = now_ms()
    worker.create(ids)
    worker.grant(ids)
    worker.claim(ids)
    # Suspending them takes less time than the three steps so far.
    first = now_ms() + (now_ms() - began) + NOTICE_MS
    deadlines = {id: first + spread_ms * n // count for n, id in enumerate(ids)}
    worker.suspend(deadlines, "cancel")
    time.sleep(max(0, first - now_ms() - 50) / 1000)

    pids = backend.store.process.pid, sweeper_pid
    before = list(map(cpu_seconds, pids))
    time.sleep(spread_ms / 1000)
    while not backend.is_drained(count):
        assert now_ms() < first + 120_000, "the sweeper has not finished in two minutes"
        time.sleep(0.1)
    spent = [cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)]
    ends = backend.ended_at(ids)
    return Result([end - deadlines[id] for id, end in zip(ids, ends, strict=True)], *spent)


@contextlib.contextmanager
def sweeping(backend, binary, name, interval):
    """Runs FlowFabric's server, and ffscan too if it is the one to sweep. Yields that one's pid."""
    with contextlib.ExitStack() as stack:
        own = {"FF_SUSPENSION_TIMEOUT_INTERVAL_S": YEAR if name == "ffscan" else interval}
        process = Engine(
            stack, binary, backend.store, partitions=PARTITIONS, **QUIET, **own
        ).process
        if name == "ffscan":
            config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ffscan.toml")
            config.write_text(f'[[scanners]]\nkind = "suspension_timeout"\ninterval = {interval}\n')
            arguments = "run", backend.store.url, "--config", config
            process = stack.enter_context(started(*arguments, stderr=subprocess.DEVNULL))
        time.sleep(1.5)  # For ffscan to start, and for FlowFabric's first passes.
        assert process.poll() is None, f"{name} has ended"
        yield process.pid


def compare(backend, binary):
    jobs = {
        f"{backend.backlog:,} due at once": {"count": backend.backlog, "partitions": PARTITIONS},
        f"{backend.one_partition} in one partition": {
            "count": backend.one_partition,
            "partitions": 1,
        },
        f"{TRICKLE} over {TRICKLE_MS // 1000} s": {
            "count": TRICKLE,
            "partitions": PARTITIONS,
            "spread_ms": TRICKLE_MS,
        },
    }
    print(f"{'':50}{'lateness, ms':^24}{'CPU, s':^20}")
    print(f"{'':50}{'median':>8}{'p99':>8}{'last':>8}{'database':>10}{'sweeper':>10}")
    last = {}
    contenders = [("ffscan", 2), ("FlowFabric", 2), ("FlowFabric", backend.lowest_interval)]
    for name, interval in contenders:
        backend.clear()
        with sweeping(backend, binary, name, interval) as pid:
            for job, shape in jobs.items():
                late, database_cpu, sweeper_cpu = time_out(backend, pid, **shape)
                last[job, name, interval] = max(late)
                who = f"{name}, interval {interval}"
                times = f"{statistics.median(late):8.0f}{percentile(late, 0.99):8}{max(late):8}"
                print(f"{who:26}{job:24}{times}{database_cpu:10.2f}{sweeper_cpu:10.2f}", flush=True)
    for job in list(jobs)[:2]:
        ours, usual, lowest = (last[job, *contender] for contender in contenders)
        print(f"-> {job}: {usual / ours:.1f}x at its default, {lowest / ours:.1f}x at its lowest")


BACKENDS = {"valkey": OnValkey, "postgres": OnPostgres}


def main(binary="", *names):
    if not Path(binary).is_file() or not set(names) <= BACKENDS.keys():
        sys.exit("usage: python -m tests.real_flowfabric.measure PATH [valkey] [postgres]")
    for name in names or BACKENDS:
        print(f"\n== {name}. A backlog's time to drain is its last lateness.", flush=True)
        with contextlib.ExitStack() as stack:
            compare(BACKENDS[name](stack, binary), binary)


if __name__ == "__main__":
    main(*sys.argv[1:])
