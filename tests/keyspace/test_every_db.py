"""`key_stats` over all the databases of a deployment."""

import datetime

import pytest

import ffscan
from ffscan._jobs.stats.census import Census
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from tests.io.test_acl import user
from tests.keyspace.test_stats import stats_of
from tests.support.servers import Watched, wait_until


async def plant(deployment, counts):
    """So many keys `job:N` in each database."""
    for db, count in counts.items():
        async with ffscan.connect(f"{deployment.url}/{db}") as client:
            await client.pipeline(("SET", f"job:{n}", "x" * 100 * (db + 1)) for n in range(count))


def by_db(stats):
    return [(each.db, each.pattern, each.keys) for each in stats.families]


async def test_each_database_has_its_own_families_and_big_keys(server):
    await plant(server, {0: 100, 1: 300, 9: 2})
    server.call("CONFIG", "SET", "maxmemory", 10**9)
    stats = await stats_of(server, every_db=True, top=3)
    assert by_db(stats)[:2] == [(1, "job:*", 300), (0, "job:*", 100)]
    assert (stats.complete, stats.progress, stats.keys, stats.dbs) == (True, 1, 402, (0, 1, 9))
    assert [each.db for each in stats.biggest] == [9, 9, 1]
    assert (stats.overcount_keys, stats.nodes[0].keys) == (0, 402)
    assert stats.families[0].without_ttl_bytes == stats.families[0].bytes
    assert (stats.maxmemory, stats.maxmemory_policy) == (10**9, "noeviction")
    assert stats.unexplained_bytes == stats.used_memory - stats.bytes > 0
    assert stats.surroundings.other_dbs == {}
    assert datetime.datetime.fromisoformat(stats.taken_at).tzinfo == datetime.UTC


@pytest.mark.parametrize(
    "part", [{"every_db": False}, {"match": "job:1*"}, {"shard": (0, 2)}, {"keys": ["job:1"]}]
)
async def test_a_part_of_the_keys_explains_no_memory(server, part):
    await plant(server, {0: 20, 1: 20})
    stats = await stats_of(server, **{"every_db": True} | part)
    assert 0 < stats.keys < 40
    assert stats.used_memory
    assert stats.unexplained_bytes is None


async def test_progress_runs_once_from_0_to_1(server):
    await plant(server, {1: 900, 2: 100})
    census = Census(Selection(), ffscan.ScanState.start(), Options(count=50), 10, every_db=True)
    seen = []
    async with ffscan.connect(server.url) as client:
        await census.run(client, lambda db, _: seen.append((db, census.progress)))
    assert seen == sorted(seen)
    assert dict(seen) == {0: 0, 1: 0.9, 2: 1}
    assert census.result().dbs == (1, 2)


async def test_a_count_that_stops_between_databases_is_partial(server):
    await plant(server, {0: 10, 1: 10, 2: 20})
    census = Census(Selection(), ffscan.ScanState.start(), Options(), 10, every_db=True)
    results = []
    async with ffscan.connect(server.url) as client:
        await census.run(client, lambda *_: results.append(census.result()))
    assert [each.complete for each in results if each.keys < 40].count(True) == 0
    assert results[0].unread_dbs.keys() == {1, 2}
    assert results[-1].complete


async def test_a_denied_database_is_named_and_the_count_is_partial(server):
    await plant(server, {0: 10, 3: 30})
    stats = await stats_of(user(server, "connect", "scan", "stats", "-select"), every_db=True)
    assert (stats.complete, stats.progress, stats.keys, stats.dbs) == (False, 0.25, 10, (0,))
    assert "+select" in stats.unread_dbs[3]
    assert (stats.surroundings.other_dbs, stats.unexplained_bytes) == ({3: 30}, None)


async def test_without_info_only_a_named_database_can_be_whole(server):
    await plant(server, {0: 10, 3: 30})
    url = user(server, "connect", "scan", "stats", "-info")
    stats = await stats_of(url, every_db=True)
    assert (stats.complete, (await stats_of(url)).complete) == (False, True)
    assert any("no other database holds keys" in each for each in stats.assumed)
    assert (stats.dbs, stats.used_memory, stats.surroundings.other_dbs) == ((0,), None, None)


async def test_a_list_that_is_found_in_one_database_gets_no_warning(server, caplog):
    await plant(server, {0: 1, 1: 10, 2: 1})
    assert (await stats_of(server, every_db=True, keys=["job:5"])).keys == 1
    assert not caplog.text
    await stats_of(server, every_db=True, keys=["absent"])
    assert caplog.text.count("no listed key was found") == 1


async def test_a_cluster_with_several_databases_is_read_whole(new_cluster):
    cluster = new_cluster("--cluster-databases", 4, kind="valkey")
    await plant(cluster, {0: 50, 2: 200, 3: 1})
    stats = await stats_of(cluster, every_db=True)
    assert (stats.complete, stats.keys, stats.overcount_keys) == (True, 251, 0)
    assert by_db(stats)[:2] == [(2, "job:*", 200), (0, "job:*", 50)]
    denied = await stats_of(user(cluster, "connect", "scan", "stats", "-select"), every_db=True)
    assert (denied.complete, denied.keys, denied.unread_dbs.keys()) == (False, 50, {2, 3})


async def test_a_replica_is_read_whole_with_one_warning(new_server, caplog):
    await plant(primary := new_server(), {0: 5, 1: 7})
    replica = new_server("--replicaof", "127.0.0.1", primary.port)
    wait_until(lambda: replica.info("keyspace", "db1"), "the replica")
    assert (await stats_of(replica, every_db=True)).keys == 12
    assert caplog.text.count("is a replica") == 1


async def test_every_database_is_read_behind_sentinels(stack):
    await plant(watched := Watched(stack, sentinels=1), {0: 5, 1: 7})
    stats = await stats_of(watched, every_db=True)
    assert (stats.complete, stats.keys, stats.dbs) == (True, 12, (0, 1))
