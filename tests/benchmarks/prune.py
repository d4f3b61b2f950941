"""Pruning two million members, of which 85% are dead, against scripts that look only once."""

import functools
import hashlib
import itertools
import os
import subprocess
import sys
import time

import redis

from tests.benchmarks.cleaning import SECONDS_FOR_A_PEER, peak_megabytes_of
from tests.benchmarks.measure import print_ratio, race, server_cpu
from tests.support.running import command
from tests.support.servers import Cluster, Server, everywhere

MEMBERS = 2_000_000
SETS = 20
ROUNDS = int(os.environ.get("FFSCAN_BENCH_ROUNDS", "3"))
_REAPCONJS = """
import sys, django
from django.conf import settings
from django.core.management import call_command
settings.configure(INSTALLED_APPS=["cacheops"], CACHEOPS_REDIS=sys.argv[1], CACHEOPS={})
django.setup()
call_command("reapconjs")
"""


def leak(deployment, members, sets):
    """In the layout of django-cacheops. Three members in twenty have a key."""
    everywhere(deployment, "FLUSHALL")
    for start in range(0, members, 1000):
        numbers = range(start, start + 1000)
        names = [b"q:" + hashlib.md5(b"%d" % n).hexdigest().encode() for n in numbers]
        index = b"conj:shop:id=%d" % (start // 1000 % sets)
        deployment.pipe([("SADD", index, *names), *(("SET", name, 1) for name in names[:150])])


def with_redis_py(port):
    """It stops after a few seconds, and is scaled up."""
    started, examined = time.perf_counter(), 0
    with redis.RedisCluster("127.0.0.1", port) as client:
        indexes = list(client.scan_iter(match="conj:*", count=1000))
        setup = time.perf_counter() - started
        for index in indexes:
            members = client.sscan_iter(index, count=1000)
            while chunk := list(itertools.islice(members, 1000)):
                pipe = client.pipeline()
                for member in chunk:
                    pipe.exists(member)
                found = pipe.execute()
                if dead := [each for each, live in zip(chunk, found, strict=True) if not live]:
                    client.srem(index, *dead)
                examined += len(chunk)
                if time.perf_counter() - started > setup + SECONDS_FOR_A_PEER:
                    return examined / MEMBERS, setup
    return 1


def whole(line):
    """A whole command, from its start to its exit."""
    subprocess.run(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return 1


def pruning(deployment):
    return command("prune", deployment.url, "--match", "conj:*", "--target", "{member}", "--yes")


def against(deployment, name, peer):
    slow = []

    def prepare():
        leak(deployment, MEMBERS, SETS)
        everywhere(deployment, "CONFIG", "SET", "slowlog-log-slower-than", 20_000)
        everywhere(deployment, "SLOWLOG", "RESET")

    def ours():
        whole(pruning(deployment))
        slow.extend(itertools.chain(*everywhere(deployment, "SLOWLOG", "GET", 128)))
        return 1

    def check(share):
        left = sum(deployment.pipe(("SCARD", b"conj:shop:id=%d" % n) for n in range(SETS)))
        assert share < 1 or left == MEMBERS * 15 // 100

    contenders = {name: peer, "ffscan prune": ours}
    cpu = functools.partial(server_cpu, deployment)
    times = race(contenders, rounds=ROUNDS, prepare=prepare, check=check, cpu=cpu)
    print_ratio(times, "ffscan prune", name)
    entries = [f"{entry[3][0].decode()} {entry[2] // 1000} ms" for entry in slow]
    print(f"  commands in the slow log at 20 ms: {len(slow)}", *entries[:5], sep=", ")


def compare(stack):
    print("one server")
    server = Server(stack)
    against(server, "reapconjs", lambda: whole([sys.executable, "-c", _REAPCONJS, server.url]))
    server.kill()
    print("three primaries")
    cluster = Cluster(stack)
    against(cluster, "redis-py", functools.partial(with_redis_py, cluster.primaries[0].port))


def memory(stack, sizes=(MEMBERS, 10 * MEMBERS)):
    server = Server(stack)
    for members in sizes:
        leak(server, members, 1)
        peak = peak_megabytes_of(pruning(server))
        print(f"  one set of {members:,} members: {peak:.0f} MB", flush=True)
