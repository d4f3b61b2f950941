"""A million keys, against redis-py and valkey-glide."""

import collections
import functools

import glide_sync
import redis
import trio

import ffscan
from ffscan.state import key_slot
from tests.benchmarks.measure import as_a_neighbour, print_ratio, race, routes, server_cpu
from tests.support.servers import Cluster

KEYS = 1_000_000


def populate(cluster, start, stop):
    for first in range(start, stop, KEYS):
        slots = collections.defaultdict(list)
        for n in range(first, min(stop, first + KEYS)):
            key = b"key:%d" % n
            slots[key_slot(key)] += key, b"1"
        cluster.pipe(("MSET", *pairs) for pairs in slots.values())


def glide_pages(port, count, **options):
    address = glide_sync.NodeAddress("127.0.0.1", port)
    client = glide_sync.GlideClusterClient.create(
        glide_sync.GlideClusterClientConfiguration([address], request_timeout=5000, **options)
    )
    try:
        cursor = glide_sync.ClusterScanCursor()
        while not cursor.is_finished():
            cursor, keys = client.scan(cursor, count=count)
            yield keys
    finally:
        client.close()


def with_redis_py(port):
    with redis.RedisCluster("127.0.0.1", port) as client:
        return collections.deque(enumerate(client.scan_iter(count=1000), 1), maxlen=1)[0][0]


def with_glide(port):
    return sum(map(len, glide_pages(port, 1000)))


def with_ffscan(port, **options):
    async def main():
        async with (
            ffscan.connect(f"redis://127.0.0.1:{port}") as client,
            ffscan.scan(client, **options) as pages,
        ):
            return sum([len(page.keys) async for page in pages])

    return trio.run(main)


def compare(stack, size):
    populate(cluster := Cluster(stack, size=size), 0, KEYS)
    for route, port in routes(cluster):
        print(route)
        scans = {
            "redis-py": with_redis_py,
            "valkey-glide": with_glide,
            "ffscan, COUNT 1000": functools.partial(with_ffscan, count=1000),
            "ffscan, defaults": with_ffscan,
        }

        def whole(share):
            assert share == 1

        contenders = {
            name: lambda scan=scan, port=port: scan(port) / KEYS for name, scan in scans.items()
        }
        times = race(contenders, rounds=9, check=whole, cpu=lambda: server_cpu(cluster))
        for ours in list(scans)[2:]:
            print_ratio(times, ours, "redis-py", "valkey-glide")
        if route == "loopback":
            as_a_neighbour(cluster, contenders["ffscan, defaults"])
            costs_on_the_server(cluster.primaries[0])


def costs_on_the_server(server):
    """One command at a time, so that no other process competes for the server's core."""
    scans = [("SCAN", 0, "COUNT", count) for count in (1000, 4000, 8000, 16_000)]
    info = "INFO", "server", "commandstats"
    for command in *scans, ("CLUSTER", "NODES"), ("CLUSTER", "INFO"), info:
        server.call("CONFIG", "RESETSTAT")
        for slot in range(0, 2000, 100):
            reply = server.call(*(("SCAN", slot, *command[2:]) if command in scans else command))
        stats = server.info(
            "commandstats", "cmdstat_" + "|".join(command[: 1 + (command[0] == "CLUSTER")]).lower()
        )
        microseconds = float(stats.split("usec_per_call=")[1].split(",")[0])
        size = "" if command in scans else f", {len(reply)} bytes"
        print(" ", *command, f"takes {microseconds:.0f} us{size}")


three_primaries = functools.partial(compare, size=3)
twelve_primaries = functools.partial(compare, size=12)
