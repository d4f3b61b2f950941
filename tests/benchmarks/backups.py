"""Deleting with a backup, and restoring, against scripts that pipeline with redis-py."""

import itertools
import os
import pickle
import tempfile
import time
from pathlib import Path

import redis

from tests.benchmarks.cleaning import SECONDS_FOR_A_PEER, peak_megabytes_of
from tests.benchmarks.scan import KEYS, populate
from tests.support.running import command
from tests.support.servers import Cluster, everywhere


def save_with_redis_py(client, path):
    """Returns keys per second, over a few seconds. It does not check that a key is unchanged."""
    started, deleted = time.perf_counter(), 0
    keys = client.scan_iter(match="key:*", count=1000)
    with path.open("wb") as file:
        while time.perf_counter() - started < SECONDS_FOR_A_PEER:
            chunk, pipe = list(itertools.islice(keys, 1000)), client.pipeline()
            for key in chunk:
                pipe.dump(key).pttl(key)
            replies = pipe.execute()
            pickle.dump(list(zip(chunk, replies[::2], replies[1::2], strict=True)), file)
            file.flush()
            os.fsync(file.fileno())
            for key in chunk:
                pipe.unlink(key)
            deleted += sum(pipe.execute())
    return deleted / (time.perf_counter() - started)


def restore_with_redis_py(client, path):
    """Returns keys per second."""
    started, restored = time.perf_counter(), 0
    with path.open("rb") as file:
        while file.peek(1):
            pipe = client.pipeline()
            for key, payload, ttl in pickle.load(file):
                pipe.restore(key, max(0, ttl), payload)
            restored += len(pipe.execute())
    return restored / (time.perf_counter() - started)


def compare(stack, keys=KEYS):
    cluster, folder = Cluster(stack), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    populate(cluster, 0, keys)
    with redis.RedisCluster("127.0.0.1", cluster.primaries[0].port) as client:
        rates = [
            each(client, folder / "peer") for each in (save_with_redis_py, restore_with_redis_py)
        ]
    jobs = {
        "delete": (["--match", "key:*", "--backup", folder / "keys.ffb"], 0),
        "restore": ([folder / "keys.ffb"], keys),
    }
    for (name, (flags, left)), rate in zip(jobs.items(), rates, strict=True):
        started = time.perf_counter()
        peak = peak_megabytes_of(command(name, cluster.url, *flags, "--yes"))
        ours, theirs = time.perf_counter() - started, keys / rate
        assert sum(everywhere(cluster, "DBSIZE")) == left
        print(
            f"  {name} {keys:,} keys: {ours:.1f} s in {peak:.0f} MB; "
            f"redis-py {theirs:.1f} s; {theirs / ours:.2f}x",
            flush=True,
        )


def memory(stack):
    compare(stack, 10 * KEYS)
