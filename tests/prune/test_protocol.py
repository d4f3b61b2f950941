"""No live member is lost: not to the application, a crash, a migration or a failover."""

import subprocess
import sys

import pytest
import trio

import ffscan
from ffscan._jobs.prune import journal
from ffscan._jobs.prune.finisher import Finisher
from ffscan.state import key_slot
from tests.faults.scenarios import cut_off
from tests.prune.indexes import ADD, leak, leftovers, members_of, prune
from tests.support.servers import KINDS, Watched, now_ms, wait_until

DEAD = b"tag:1/1"
SOAK = pytest.mark.soak


@pytest.fixture
def around(monkeypatch):
    """Has something happen just before and just after the first call of a `Journals` method."""

    def hook(name, before=lambda: None, after=lambda: None):
        method = getattr(journal.Journals, name)

        async def hooked(*arguments):
            monkeypatch.setattr(journal.Journals, name, method)
            before()
            result = await method(*arguments)
            after()
            return result

        monkeypatch.setattr(journal.Journals, name, hooked)

    return hook


def cache(deployment, member=DEAD):
    return lambda: deployment.call("SET", b"k:" + member, 1)


async def test_a_key_cached_just_before_the_removal_has_its_member_back_at_once(cluster, around):
    leak(cluster, {"tag:1": 5})
    around("remove", before=cache(cluster))
    around("close", before=lambda: seen.append(cluster.call("SISMEMBER", "tag:1", DEAD)))
    seen = []
    done = await prune(cluster)
    assert (seen, done.removed, done.put_back, done.spent) == ([1], 3, 1, 3)


async def test_on_one_server_such_a_member_never_leaves(server, around):
    leak(server, {"tag:1": 5})
    around("remove", before=cache(server))
    done = await prune(server)
    assert (server.call("SISMEMBER", "tag:1", DEAD), done.removed, done.put_back) == (1, 3, 0)


@pytest.fixture
def in_grace(monkeypatch):
    """Has something happen just before the first of the last looks."""

    def hook(action):
        finish = Finisher._finish

        async def hooked(*arguments):
            monkeypatch.setattr(Finisher, "_finish", finish)
            action()
            await finish(*arguments)

        monkeypatch.setattr(Finisher, "_finish", hooked)

    return hook


async def test_each_member_keeps_its_own_score_and_key_when_others_drop_out_of_a_call(
    server, around, in_grace
):
    server.pipe(("ZADD", "tag:1", score, member) for score, member in enumerate("abcde"))
    around("remove", before=lambda: server.pipe([("ZREM", "tag:1", "a"), ("SET", "k:c", 1)]))
    in_grace(lambda: server.call("MSET", "k:a", 1, "k:b", 1, "k:e", 1))
    done = await prune(server, target=lambda _, member: b"k:" + member, force=True)
    assert server.call("ZMSCORE", "tag:1", *"abcde") == [None, b"1", b"2", None, b"4"]
    assert (done.removed, done.put_back) == (1, 2)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[] if k in ("valkey", "redis6") else SOAK) for k in KINDS]
)
async def test_scores_values_and_ttls_survive_on_a_server_over_maxmemory(
    new_server, in_grace, kind
):
    """Each index is emptied, so it has to be made again. The keys come back during the grace."""
    server, ends = new_server(kind=kind), now_ms() + 900_000
    has_field_ttls = kind in ("valkey", "redis74", "redis8")
    server.pipe([("ZADD", "tag:z", "0.1234567890123456789", "a", "-inf", "b", 3, "c")])
    server.pipe([("HSET", "tag:h", "a", b"\xff\0", "b", "", "c", 3), ("SADD", "tag:s", "a", "c")])
    server.pipe(("PEXPIREAT", index, ends) for index in ("tag:z", "tag:h"))
    if has_field_ttls:
        server.call("HPEXPIREAT", "tag:h", ends - 5000, "FIELDS", 1, "a")
    scores = server.call("ZMSCORE", "tag:z", "a", "b")
    server.pipe(("SADD", "tag:large", n) for n in range(5000))
    server.call("CONFIG", "SET", "maxmemory", 1)

    def cache_again():
        server.call("CONFIG", "SET", "maxmemory", 0)
        server.call("MSET", "k:a", 1, "k:b", 1)
        server.call("CONFIG", "SET", "maxmemory", 1)

    assert (await prune(server, match="tag:large", force=True)).removed == 5000
    in_grace(cache_again)
    done = await prune(server, force=True, grace=0.3)
    assert (done.removed, done.complete) == (3, True)
    assert server.call("ZMSCORE", "tag:z", "a", "b", "c") == [*scores, None]
    assert server.call("HMGET", "tag:h", "a", "b", "c") == [b"\xff\0", b"", None]
    assert (server.call("SMEMBERS", "tag:s"), server.call("PTTL", "tag:s")) == ([b"a"], -1)
    for index in "tag:z", "tag:h":
        assert ends - now_ms() + 50 >= server.call("PTTL", index) >= ends - now_ms() - 50
    if has_field_ttls:
        assert server.call("HPEXPIRETIME", "tag:h", "FIELDS", 2, "a", "b") == [ends - 5000, -1]
    assert not leftovers(server)


async def test_a_put_back_keeps_a_newer_score(deployment, in_grace):
    leak(deployment, {"tag:1": 5}, "zset")
    in_grace(lambda: deployment.pipe([("ZADD", "tag:1", 7, DEAD), ("SET", b"k:" + DEAD, 1)]))
    await prune(deployment)
    assert deployment.call("ZSCORE", "tag:1", DEAD) == b"7"


async def test_an_evicted_journal_loses_nothing(server, in_grace):
    leak(server, {"tag:1": 5})
    in_grace(lambda: (server.call("DEL", "ffscan:pruning"), cache(server)()))
    done = await prune(server)
    assert (server.call("SISMEMBER", "tag:1", DEAD), done.removed) == (1, 3)


async def test_an_application_that_caches_in_either_order_loses_no_member(cluster):
    sizes = {f"tag:{n}": 500 for n in range(10)}
    live = leak(cluster, sizes)

    async def cache_again(client, index):
        for n in range(1, 500, 5):
            member = f"{index}/{n}".encode()
            writes = [("SET", b"k:" + member, 1), ADD["set"](index, member)]
            for write in writes[:: 1 if n % 2 else -1]:
                await client.execute(*write)
            live[index].add(member)

    async with ffscan.connect(cluster.url) as client, trio.open_nursery() as nursery:
        for index in sizes:
            nursery.start_soon(cache_again, client, index)
        assert (await prune(cluster, grace=1)).complete
    assert members_of(cluster, live) == live
    assert not leftovers(cluster)


async def test_a_cancelled_job_puts_back_all_that_is_undecided(deployment):
    leak(deployment, {"tag:1": 50, "tag:2": 50}, "hash")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: prune(deployment, grace=60))
        while not leftovers(deployment):
            await trio.sleep(0.005)
        nursery.cancel_scope.cancel()
    assert deployment.pipe([("HLEN", "tag:1"), ("HLEN", "tag:2")]) == [50, 50]
    assert not leftovers(deployment)


async def test_after_a_kill_a_run_with_other_arguments_puts_live_members_back(cluster):
    live = leak(cluster, {"tag:1": 5})
    program = f"""if True:
        import ffscan, trio
        async def main():
            async with ffscan.connect({cluster.url!r}) as client:
                target = lambda index, member: b"k:" + member
                await ffscan.prune_members(client, match="tag:*", target=target, grace=1.5)
        trio.run(main)
    """
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        wait_until(lambda: leftovers(cluster), "a journal")
        process.kill()
    assert members_of(cluster, live) == live
    cache(cluster)()
    done = await prune(cluster, match="other:*", target="x:{member}", shard=(0, 9))
    assert members_of(cluster, live) == {"tag:1": live["tag:1"] | {DEAD}}
    assert (done.removed, done.put_back, leftovers(cluster)) == (3, 1, [])


async def test_a_removal_whose_reply_is_lost_is_still_finished(server, monkeypatch):
    leak(server, {"tag:1": 5})
    run = journal.SCRIPT.run

    async def lose_reply(*arguments, **options):
        monkeypatch.undo()
        return [ffscan.NodeError("lost", code="LOST") for _ in await run(*arguments, **options)]

    monkeypatch.setattr(journal.SCRIPT, "run", lose_reply)
    done = await prune(server)
    assert (done.removed, done.spent, leftovers(server)) == (4, 4, [])


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[] if k == "valkey" else SOAK) for k in KINDS]
)
async def test_migrations_of_keys_and_indexes_lose_no_member(new_cluster, in_grace, kind):
    cluster = new_cluster(kind=kind)
    live = leak(cluster, {"tag:1": 10})
    index_slot, live_slot = key_slot("tag:1"), key_slot("k:tag:1/0")

    def open_migration(slot, keys):
        target = next(each for each in cluster.primaries if each is not cluster.owners[slot])
        cluster.open_migration(slot, target)
        cluster.move_keys(slot, target, keys)
        return lambda: cluster.finish_migration(slot, target)

    # No redirect leads to a live member's key.
    finish = open_migration(live_slot, 1)
    cluster.owners[live_slot].call("CLUSTER", "SETSLOT", live_slot, "STABLE")
    async with ffscan.connect(cluster.url) as client:
        assert await client.execute("EXISTS", "k:tag:1/0") == 0
    later = []
    done = await prune(cluster, patience=0.5)
    assert (done.removed, list(done.state.gaps)) == (8, [index_slot])
    assert members_of(cluster, live) == live
    finish()

    # The index and its journal come to lie on two nodes during the grace.
    leak(cluster, {"tag:1": 10})
    in_grace(lambda: (cache(cluster)(), later.append(open_migration(index_slot, 1))))
    done = await prune(cluster, patience=0.5)
    async with ffscan.connect(cluster.url) as client:
        assert await client.execute("SISMEMBER", "tag:1", DEAD) == 1
    assert list(done.state.gaps) == [index_slot]
    later.pop()()

    # The job waits for a migration that ends within its patience.
    cluster.call("SADD", "tag:1", "dead")
    finish = open_migration(index_slot, 1)

    async def finish_soon():
        await trio.sleep(0.5)
        finish()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(finish_soon)
        assert (await prune(cluster)).complete
    assert members_of(cluster, live) == {"tag:1": live["tag:1"] | {DEAD}}
    assert not leftovers(cluster)

    # Slots of indexes and of live keys move between the job's steps.
    live = leak(cluster, {f"tag:{n}": 20 for n in range(2, 30)})
    moving = [key_slot(key) for n in range(2, 6) for key in (f"tag:{n}", f"k:tag:{n}/0")]

    def move_a_slot(_):
        if moving:
            open_migration(moving.pop(), 1)()

    assert (await prune(cluster, count=20, on_progress=move_a_slot)).complete
    assert (members_of(cluster, live), moving, leftovers(cluster)) == (live, [], [])


@SOAK
async def test_members_whose_keys_nobody_serves_are_kept(new_cluster):
    cluster = new_cluster("--cluster-require-full-coverage", "no")
    leak(cluster, {"tag:1": 100})
    home = cluster.owners[key_slot("tag:1")]
    victim = next(each for each in cluster.primaries if each is not home)
    before = home.call("SMEMBERS", "tag:1")
    out_of_reach = {m for m in before if cluster.owners[key_slot(b"k:" + m)] is victim}
    victim.kill()
    async with ffscan.connect(home.url) as client:
        arguments = {"match": "tag:*", "target": "k:{member}", "grace": 0, "patience": 0.5}
        with pytest.raises(ffscan.StallError):
            await ffscan.prune_members(client, **arguments)
        done = await ffscan.prune_members(client, allow_non_covered_slots=True, **arguments)
    assert (done.removed > 0, done.complete) == (True, False)
    assert out_of_reach <= set(home.call("SMEMBERS", "tag:1"))


@SOAK
async def test_a_put_back_that_a_failover_undoes_is_made_again(new_cluster, in_grace, around):
    """The replica has the removal and its entry, and neither the put-back nor the deletion."""
    cluster = new_cluster(replicas=True)
    live = leak(cluster, {"tag:1": 5})
    victim = cluster.owners[key_slot("tag:1")]

    def part_the_replica():
        cache(cluster)()
        cluster.settle()
        cut_off(cluster.replicas[victim])

    def fail_over():
        victim.kill()
        cluster.replicas[victim].call("CLUSTER", "FAILOVER", "TAKEOVER")
        cluster.await_promotion(victim)

    in_grace(part_the_replica)
    around("close", after=fail_over)
    assert (await prune(cluster)).complete
    assert members_of(cluster, live) == {"tag:1": live["tag:1"] | {DEAD}}
    assert not leftovers(cluster)


@SOAK
async def test_a_failover_under_sentinel_during_the_grace_loses_no_member(stack, in_grace):
    watched = Watched(stack, sentinels=1)
    live = leak(watched, {"tag:1": 5})
    in_grace(lambda: (cache(watched)(), watched.settle(), watched.fail_over()))
    assert (await prune(watched)).complete
    assert members_of(watched, live) == {"tag:1": live["tag:1"] | {DEAD}}
    assert not leftovers(watched.primary)
