"""The keys that each client silently misses in each fault scenario."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import time

import coredis
import glide_sync
import redis
import trio

from tests.benchmarks.scan import glide_pages
from tests.faults.scenarios import READ_REPLICAS, SCENARIOS, Stage
from tests.support.scanning import pages_of

COUNT = 100
MAX_PAGES = 600


class NoEndError(Exception):
    pass


def with_redis_py(stage, deliver, replicas):
    with redis.RedisCluster("127.0.0.1", stage.small.port) as client:
        keys = client.scan_iter(
            count=COUNT, **({"target_nodes": client.REPLICAS} if replicas else {})
        )
        while page := list(itertools.islice(keys, COUNT)):
            deliver(page)


def with_glide(stage, deliver, replicas):
    glide_sync.Logger.set_logger_config(glide_sync.LogLevel.OFF)
    read_from = glide_sync.ReadFrom.PREFER_REPLICA if replicas else glide_sync.ReadFrom.PRIMARY
    for page in glide_pages(stage.small.port, COUNT, read_from=read_from):
        deliver(page)


def with_coredis(stage, deliver, replicas):
    async def main():
        page = []
        async with coredis.RedisCluster("127.0.0.1", stage.small.port) as client:
            async for key in client.scan_iter(count=COUNT):
                page.append(key)
                if len(page) == COUNT:
                    deliver(page)
                    page = []
        deliver(page)

    asyncio.run(main())


def with_clusterscan(stage, deliver, replicas):
    """Valkey's own command, with redirects followed and outages waited out."""
    by_port, server, cursor, asking = (
        {s.port: s for s in stage.cluster.servers},
        stage.small,
        b"0",
        [],
    )
    for _ in range(20 * MAX_PAGES):
        try:
            cursor, keys = server.pipe([*asking, ("CLUSTERSCAN", cursor, "COUNT", COUNT)])[-1]
        except redis.exceptions.AskError as redirect:
            server, asking = (
                by_port[redirect.port],
                [("ASKING",)] * (not isinstance(redirect, redis.exceptions.MovedError)),
            )
        except (redis.ConnectionError, redis.exceptions.ClusterDownError):
            time.sleep(0.1)
            server = next(each for each in stage.cluster.servers if each.alive)
        else:
            deliver(keys)
            asking = []
            if cursor == b"0":
                return
    raise NoEndError


def with_ffscan(stage, deliver, replicas):
    options = {"count": COUNT, "read_from": "replica" if replicas else "primary"}
    trio.run(
        functools.partial(pages_of, stage.cluster, lambda _, page: deliver(page.keys), **options)
    )


CLIENTS = {
    "redis-py": with_redis_py,
    "valkey-glide": with_glide,
    "coredis": with_coredis,
    "CLUSTERSCAN": with_clusterscan,
    "ffscan": with_ffscan,
}


def cell(scenario, client):
    replicas = scenario in READ_REPLICAS
    if replicas and client in (with_coredis, with_clusterscan):
        return "-"
    # Some clients pick their own order of nodes, and in some orders a fault finds no keys ahead.
    for _ in range(5):
        with contextlib.ExitStack() as stack:
            stage, pages = Stage(stack, scenario), itertools.count()

            def deliver(keys, stage=stage, pages=pages):
                if keys and next(pages) > MAX_PAGES:
                    raise NoEndError
                stage.after_page(keys)

            try:
                client(stage, deliver, replicas)
            except Exception as error:
                return "no end" if "NoEndError" in repr(error) else f"raises {type(error).__name__}"
            if stage.played_out:
                return f"{len(stage.missed):,}" + (
                    f" ({stage.duplicates:,})" if client is with_ffscan else ""
                )
    return "not hit"


def table(stack):
    print("| Scenario |", " | ".join(CLIENTS), "(duplicates) |")
    context = multiprocessing.get_context("spawn")
    pool = stack.enter_context(concurrent.futures.ProcessPoolExecutor(3, context))
    rows = {
        each: [pool.submit(cell, each, client) for client in CLIENTS.values()] for each in SCENARIOS
    }
    for scenario, cells in rows.items():
        name = scenario.__name__.partition("_")[2].replace("_", " ").capitalize()
        print(f"| {name} |", " | ".join(each.result() for each in cells), "|", flush=True)
