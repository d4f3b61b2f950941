"""`key_stats` on a million keys, against `valkey-cli --memkeys` and a redis-py script."""

import collections
import re
import subprocess
import sys
import time

import redis
import trio

import ffscan
from tests.benchmarks.measure import as_a_neighbour, print_ratio, race, routes, server_cpu
from tests.benchmarks.scan import KEYS, populate
from tests.support.servers import Cluster, program

SCRIPT_KEYS = 30_000
"""The redis-py script stops after so many keys, and its time is scaled up."""

PROGRAM = """
import contextlib, re, runpy, sys
with contextlib.suppress(SystemExit):
    runpy.run_module("ffscan", run_name="__main__")
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
"""


def primaries_behind(port):
    with redis.RedisCluster("127.0.0.1", port) as client:
        return [node.port for node in client.get_primaries()]


def with_memkeys(ports):
    cli = program().with_name(program().name.replace("server", "cli"))
    count = 0
    for port in ports:
        command = [cli, "-h", "127.0.0.1", "-p", str(port), "--memkeys", "--count", "1000"]
        count += int(re.search(rb"Sampled (\d+) keys", subprocess.check_output(command))[1])
    return count / KEYS


def with_redis_py(ports):
    """One pipeline for each page, straight to the page's node."""
    started = time.perf_counter()
    sizes, count = collections.Counter(), 0
    with redis.Redis("127.0.0.1", ports[0]) as client:
        cursor = 0
        setup = time.perf_counter() - started
        while count < SCRIPT_KEYS:
            cursor, keys = client.scan(cursor, count=1000)
            pipeline = client.pipeline(transaction=False)
            for key in keys:
                pipeline.type(key).pttl(key).memory_usage(key)
            for key, size in zip(keys, pipeline.execute()[2::3], strict=True):
                sizes[re.sub(rb"\d+", b"*", key)] += size
            count += len(keys)
    return count / KEYS, setup


def with_ffscan(port):
    async def main():
        async with ffscan.connect(f"redis://127.0.0.1:{port}") as client:
            return await ffscan.key_stats(client)

    stats = trio.run(main)
    assert stats.keys == KEYS
    return 1


def with_the_command(port, keys=KEYS):
    """Returns its peak memory in MB."""
    command = [sys.executable, "-c", PROGRAM, "stats", f"redis://127.0.0.1:{port}"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"\n{keys:,} keys" in result.stdout
    return int(result.stderr) / 1024


def compare(cluster, port, rounds):
    ports = primaries_behind(port)
    contenders = {
        "valkey-cli --memkeys": lambda: with_memkeys(ports),
        "key_stats": lambda: with_ffscan(port),
        "ffscan stats": lambda: with_the_command(port) and 1,
        "redis-py": lambda: with_redis_py(ports),
    }
    times = race(contenders, rounds=rounds, cpu=lambda: server_cpu(cluster))
    for peer in "valkey-cli --memkeys", "redis-py":
        print(f"  against {peer}")
        for ours in "key_stats", "ffscan stats":
            print_ratio(times, ours, peer)


def three_primaries(stack, rounds=5):
    populate(cluster := Cluster(stack), 0, KEYS)
    for route, port in routes(cluster):
        print(route)
        compare(cluster, port, rounds)
        if route == "loopback":
            as_a_neighbour(cluster, lambda port=port: with_ffscan(port))


def growth(stack):
    cluster = Cluster(stack)
    for start, stop in (0, KEYS), (KEYS, 10 * KEYS):
        populate(cluster, start, stop)
        started = time.perf_counter()
        megabytes = with_the_command(cluster.primaries[0].port, stop)
        seconds = time.perf_counter() - started
        print(f"  {stop:>10,} keys in {seconds:5.1f} s, {megabytes:3.0f} MB", flush=True)
