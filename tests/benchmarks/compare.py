"""Comparing two servers of a million small keys, against a script that pipelines with redis-py."""

import functools
import itertools
import os
import time

import redis

from tests.benchmarks.cleaning import peak_megabytes_of
from tests.benchmarks.measure import print_ratio, race, server_cpu
from tests.benchmarks.prune import ROUNDS, whole
from tests.support.running import command
from tests.support.servers import Server

KEYS = 1_000_000
MANY_KEYS = int(os.environ.get("FFSCAN_BENCH_KEYS", 10 * KEYS))
_PEER_PAGES = 200
_STEP = 100_000
_FILL = """
for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do
    local kind, value = n % 10, ARGV[3] .. n
    if kind < 3 then redis.call('SET', 'page:' .. n, value)
    elseif kind < 5 then redis.call('SET', 'session:' .. n, value, 'EXAT', ARGV[4])
    elseif kind < 7 then redis.call('HSET', 'user:' .. n, 'name', value, 'age', 30, 'city', 'Oslo')
    elseif kind < 8 then redis.call('RPUSH', 'queue:' .. n, value, 'b', 'c')
    elseif kind < 9 then redis.call('SADD', 'tags:' .. n, value, 'b', 'c')
    else redis.call('ZADD', 'rank:' .. n, 1, value, 2.5, 'b', 3, 'c') end
end
"""
_READERS = {
    b"string": lambda pipe, key: pipe.get(key),
    b"hash": lambda pipe, key: pipe.hgetall(key),
    b"list": lambda pipe, key: pipe.lrange(key, 0, -1),
    b"set": lambda pipe, key: pipe.smembers(key),
    b"zset": lambda pipe, key: pipe.zrange(key, 0, -1, withscores=True),
}


def pair(stack, keys, words):
    """Two servers with the same names. Each one's values are made from its word."""
    servers, expiry = [Server(stack), Server(stack)], int(time.time()) + 86_400
    for start in range(0, keys, _STEP):
        for server, word in zip(servers, words, strict=True):
            server.call("EVAL", _FILL, 0, start, start + _STEP - 1, word, expiry)
    return servers


def _ask(client, question, keys):
    pipe = client.pipeline(transaction=False)
    for key in keys:
        question(pipe, key)
    return pipe.execute()


def _pages(client):
    keys = client.scan_iter(count=1000)
    return (list(itertools.islice(keys, 1000)) for _ in range(_PEER_PAGES))


def _read(client, keys, types):
    replies = _ask(client, lambda pipe, key: _READERS[types[key]](pipe, key).pttl(key), keys)
    return zip(replies[::2], replies[1::2], strict=True)


def with_redis_py(first, second):
    """It reads part of each side, and is scaled up. It gives no suspect a second look."""
    with (
        redis.Redis("127.0.0.1", first.port) as ours,
        redis.Redis("127.0.0.1", second.port) as theirs,
    ):
        for keys in _pages(ours):
            # A key of another type would fail its read, so one side's types are enough.
            types = dict(zip(keys, _ask(ours, redis.Redis.type, keys), strict=True))
            both = zip(_read(ours, keys, types), _read(theirs, keys, types), strict=True)
            assert all(a == b and abs(x - y) <= 5000 for (a, x), (b, y) in both)
        for keys in _pages(theirs):
            assert ours.exists(*keys) == len(keys)
    return _PEER_PAGES * 1000 / KEYS


def same_data(stack):
    first, second = pair(stack, KEYS, ["value", "value"])
    contenders = {
        "redis-py": functools.partial(with_redis_py, first, second),
        "ffscan compare": functools.partial(whole, command("compare", first.url, second.url)),
    }
    times = race(contenders, rounds=ROUNDS, cpu=lambda: server_cpu(first) + server_cpu(second))
    print_ratio(times, "ffscan compare", "redis-py")


def memory(stack):
    first, second = pair(stack, MANY_KEYS, ["value", "other"])
    started = time.perf_counter()
    peak = peak_megabytes_of(command("compare", first.url, second.url), status=3)
    seconds = time.perf_counter() - started
    print(f"  {MANY_KEYS:,} keys, each with another value: {peak:.0f} MB, {seconds:.0f} s")
