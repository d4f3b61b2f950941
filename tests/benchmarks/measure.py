"""Timing contenders side by side, and watching what a job does to other clients."""

import contextlib
import gc
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.support.servers import everywhere, free_port, wait_until


def percentile(values, share):
    return sorted(values)[int(len(values) * share)]


def ping(connection):
    started = time.perf_counter()
    connection.sendall(b"PING\r\n")
    assert connection.recv(16) == b"+PONG\r\n"
    return time.perf_counter() - started


@contextlib.contextmanager
def delayed(*ports):
    """Yields ports that lead to these through the delay proxy."""
    fronts = [free_port() for _ in ports]
    routes = (f"{front}:{port}" for front, port in zip(fronts, ports, strict=True))
    command = [sys.executable, "-m", "tests.benchmarks.proxy", *routes]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        assert proxy.stdout.readline()
        yield fronts


def routes(cluster):
    """Yields a name and a seed's port: for loopback, and then with every node behind the proxy."""
    yield "loopback", cluster.primaries[0].port
    with delayed(*(each.port for each in cluster.primaries)) as fronts:
        for server, front in zip(cluster.primaries, fronts, strict=True):
            server.call("CONFIG", "SET", "cluster-announce-client-port", front)

        def announced():
            return all(
                {run[2][1] for run in runs} == set(fronts)
                for runs in everywhere(cluster, "CLUSTER", "SLOTS")
            )

        wait_until(announced, "the proxy's ports")
        with socket.create_connection(("127.0.0.1", fronts[0])) as connection:
            round_trip = statistics.median(ping(connection) for _ in range(200))
        yield f"{round_trip * 1000:.1f} ms", fronts[0]


def cpu_seconds(pid):
    """The CPU time of a process and of all its children, living or not."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if str(pid) in (path.parent.name, fields[1]):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def server_cpu(cluster):
    return sum(
        float(each.info("cpu", f"used_cpu_{mode}"))
        for each in cluster.primaries
        for mode in ("user", "sys")
    )


def race(contenders, *, rounds, prepare=lambda: None, check=lambda share: None, cpu=lambda: 0.0):
    """Run each contender once per round, in turn. Returns each one's seconds, round by round.

    A contender returns the share of the job that it did, which `check` verifies. One that would
    take minutes stops early, and also returns its set-up time: the rest is scaled up.
    """
    times, costs = {name: [] for name in contenders}, {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            prepare()
            gc.collect()
            servers, client, started = cpu(), time.process_time(), time.perf_counter()
            result = contenders[name]()
            share, setup = result if isinstance(result, tuple) else (result, 0)
            times[name].append(setup + (time.perf_counter() - started - setup) / share)
            costs[name].append(((time.process_time() - client) / share, (cpu() - servers) / share))
            check(share)
    for name in contenders:
        client, servers = map(statistics.median, zip(*costs[name], strict=True))
        limit = f", servers' CPU {servers:.2f} s" if servers else ""
        seconds = statistics.median(times[name])
        print(f"  {name:26}{seconds:8.3f} s  (client CPU {client:.2f} s{limit})")
    return times


def print_ratio(times, ours, *peers):
    """Against whichever peer was faster in each round."""
    ratios = [
        min(others) / own
        for own, *others in zip(*(times[name] for name in (ours, *peers)), strict=True)
    ]
    print(
        f"  -> {ours}: {statistics.median(ratios):.2f}x  ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def _keep_pinging(port, pipe):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        pipe.send("ready")
        times = []
        while not pipe.poll(0.002):
            times.append(ping(connection))
        pipe.send(times)


def as_a_neighbour(cluster, job):
    """Run the job once more, while another process sends PING to one primary."""
    everywhere(cluster, "CONFIG", "SET", "slowlog-log-slower-than", 50_000)
    everywhere(cluster, "SLOWLOG", "RESET")
    ours, theirs = multiprocessing.Pipe()
    neighbour = multiprocessing.get_context("spawn").Process(
        target=_keep_pinging, args=(cluster.primaries[0].port, theirs)
    )
    neighbour.start()
    ours.recv()
    job()
    ours.send("stop")
    times, slow = ours.recv(), sum(everywhere(cluster, "SLOWLOG", "LEN"))
    neighbour.join()
    p99, worst = percentile(times, 0.99) * 1000, max(times) * 1000
    print(f"  neighbour's {len(times)} PINGs: p99 {p99:.1f} ms, worst {worst:.1f} ms")
    print(f"  commands in the slow log at 50 ms: {slow}")
