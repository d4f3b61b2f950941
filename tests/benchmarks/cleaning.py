"""Deleting a million keys, against a script that pipelines with redis-py."""

import functools
import itertools
import os
import re
import statistics
import subprocess
import time

import redis

from tests.benchmarks.measure import as_a_neighbour, print_ratio, race, routes, server_cpu
from tests.benchmarks.scan import KEYS, populate
from tests.support.running import command
from tests.support.servers import Cluster, everywhere

ROUNDS = 3
SECONDS_FOR_A_PEER = 3


def with_redis_py(port, *, no_ttl):
    """It stops after a few seconds, and is scaled up. Its TTL check is not atomic."""
    started, deleted = time.perf_counter(), 0
    with redis.RedisCluster("127.0.0.1", port) as client:
        setup = time.perf_counter() - started
        keys = client.scan_iter(match="key:*", count=1000)
        while time.perf_counter() - started < SECONDS_FOR_A_PEER:
            chunk = list(itertools.islice(keys, 1000))
            pipe = client.pipeline()
            if no_ttl:
                for key in chunk:
                    pipe.ttl(key)
                chunk = [key for key, ttl in zip(chunk, pipe.execute(), strict=True) if ttl == -1]
            for key in chunk:
                pipe.unlink(key)
            deleted += sum(pipe.execute())
    return deleted / KEYS, setup


def with_ffscan(port, *flags, verb="delete"):
    """The whole command, from its start to its exit."""
    line = command(verb, f"redis://127.0.0.1:{port}", "--match", "key:*", "--yes", *flags)
    subprocess.run(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return 1


def peak_megabytes(port):
    line = command("delete", f"redis://127.0.0.1:{port}", "--match", "key:*", "--yes")
    return peak_megabytes_of(line)


def peak_megabytes_of(line, status=0):
    peak = 0
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        # The figure that wait() gives would include what the child inherited from this process.
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            with open(f"/proc/{process.pid}/status") as file:
                peaks = [int(each.split()[1]) for each in file if each.startswith("VmHWM")]
            peak = max([peak, *peaks])
            time.sleep(0.05)
    assert process.returncode == status
    return peak / 1024


def compare(stack, *, no_ttl):
    cluster = Cluster(stack)
    flags = ["--no-ttl"] if no_ttl else []

    def refill():
        populate(cluster, 0, KEYS)

    def check(share):
        assert sum(everywhere(cluster, "DBSIZE")) == round(KEYS * (1 - share))

    for route, port in routes(cluster):
        print(route)
        contenders = {
            "redis-py": functools.partial(with_redis_py, port, no_ttl=no_ttl),
            "ffscan delete": functools.partial(with_ffscan, port, *flags),
        }
        times = race(
            contenders, rounds=ROUNDS, prepare=refill, check=check, cpu=lambda: server_cpu(cluster)
        )
        print_ratio(times, "ffscan delete", "redis-py")
        if route == "loopback":
            refill()
            as_a_neighbour(cluster, contenders["ffscan delete"])
            if no_ttl:
                against_a_delete_by_name(cluster, port)


def against_a_delete_by_name(cluster, port):
    """How many times as long the writes take that check each key in a script."""
    contenders = {
        "delete": functools.partial(with_ffscan, port),
        "delete --no-ttl": functools.partial(with_ffscan, port, "--no-ttl"),
        "expire": functools.partial(with_ffscan, port, "--ttl", "1h", verb="expire"),
    }

    def refill():
        everywhere(cluster, "FLUSHALL")
        populate(cluster, 0, KEYS)

    def check(_share):
        """Either no key is left, or all are and each has a TTL."""
        infos = str(everywhere(cluster, "INFO", "keyspace"))
        counts = re.findall(r"keys=(\d+),expires=(\d+)", infos)
        assert [sum(map(int, column)) for column in zip(*counts, strict=True)] in ([], [KEYS] * 2)

    times = race(contenders, rounds=5, prepare=refill, check=check, cpu=lambda: server_cpu(cluster))
    for name in "delete --no-ttl", "expire":
        ratios = [own / plain for own, plain in zip(times[name], times["delete"], strict=True)]
        middle, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  -> {name} takes {middle:.2f} times as long as delete  ({spread})", flush=True)


def memory(stack):
    cluster = Cluster(stack)
    for keys in KEYS, 10 * KEYS:
        populate(cluster, 0, keys)
        print(f"  {keys:,} keys: {peak_megabytes(cluster.primaries[0].port):.0f} MB", flush=True)


by_name = functools.partial(compare, no_ttl=False)
by_condition = functools.partial(compare, no_ttl=True)
