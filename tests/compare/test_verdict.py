"""`compare_keys` on real servers: what it reports, and when it may say "the same"."""

import contextlib
import itertools
import threading

import attrs
import pytest
import trio

import ffscan
from ffscan._io.client import open_client
from ffscan._io.endpoint import parse_endpoint
from ffscan._jobs.compare import findings, inquiry, suspects
from ffscan._jobs.compare.values import Fingerprint, Observation
from ffscan.state import key_slot
from tests.support.asyncio_tests import under_asyncio
from tests.support.servers import Watched, fill, wait_until


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(suspects, "STILL_FOR", 0.15)
    monkeypatch.setattr(suspects, "_PAUSES", (0.05, 0.1))


async def compare(url, other_url, **options):
    """The result, and each difference as (db, key, kind), in order."""
    found = []
    async with ffscan.connect(url) as client, ffscan.connect(other_url) as other:
        result = await ffscan.compare_keys(client, other, on_difference=found.append, **options)
    return result, sorted((each.db, each.key, each.kind) for each in found)


def fill_mixed(deployment, count=300):
    for i in range(0, count, 100):
        deployment.pipe(
            command
            for n in range(i, i + 100)
            for command in [
                ("SET", f"text:{n}", n, "EX", 5000),
                ("HSET", f"hash:{n}", "a", n, "b", "x"),
                ("SADD", f"set:{n}", "a", n),
                ("RPUSH", f"list:{n}", "a", n),
                ("ZADD", f"zset:{n}", 0.1, n),
            ]
        )


def in_db(server, db, *commands):
    server.pipe([("SELECT", db), *commands, ("SELECT", 0)])


def once_past(keys, action):
    """An `on_progress` that acts once, when so many keys of the first side are judged."""
    actions = [action]
    return lambda so_far: so_far.keys >= keys and actions and actions.pop()()


@contextlib.contextmanager
def repeating(action):
    stop = threading.Event()

    def repeat():
        for turn in itertools.count():
            action(turn)
            if stop.wait(0.002):
                return

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("kind", ["redis6", "redis7"])
async def test_each_planted_fault_is_found_through_a_reshard(kind, new_server, new_cluster):
    old, new = new_server(kind=kind), new_cluster(size=2)
    fill_mixed(old)
    fill_mixed(new)
    faults = [("DEL", "text:1"), ("SET", "stray", 1), ("SET", "set:2", "a")]
    new.pipe([*faults, ("HSET", "hash:3", "b", "secret"), ("EXPIRE", "text:4", 4000)])
    source, target = new.primaries
    slots = [key_slot(b"list:%d" % n) for n in range(300)]
    slots = [slot for slot in dict.fromkeys(slots) if new.owners[slot] is source][:20]
    new.open_migration(slots[0], target)
    new.move_keys(slots[0], target, 1)

    def reshard(_):
        if slots:
            new.finish_migration(slots.pop(0), target)
        if slots:
            new.open_migration(slots[0], target)
            new.move_keys(slots[0], target, 1)

    result, found = await compare(old.url, new.url, count=50, on_progress=reshard)
    assert not slots
    assert found == [
        (0, b"hash:3", "value"),
        (0, b"set:2", "type"),
        (0, b"stray", "extra"),
        (0, b"text:1", "missing"),
        (0, b"text:4", "ttl"),
    ]
    assert (result.complete, result.same, result.progress) == (True, False, 1)
    assert result.counts == dict.fromkeys(["extra", "missing", "ttl", "type", "value"], 1)
    assert sum(len(each.examples) for each in result.families) == 5
    assert "secret" not in repr(result)


async def test_equal_data_is_the_same_and_names_only_ignores_values(server, cluster):
    fill_mixed(server, 100)
    fill_mixed(cluster, 100)
    result, found = await compare(cluster.url, server.url)
    assert (result.same, found, result.keys, result.other_keys) == (True, [], 500, 500)
    server.pipe([("SET", "text:1", "other"), ("DEL", "text:2")])
    assert (await compare(cluster.url, server.url, names_only=True))[1] == [
        (0, b"text:2", "missing")
    ]


async def test_a_database_that_a_cluster_cannot_have_is_all_missing_or_extra(server, cluster):
    in_db(server, 3, ("SET", "a", 1))
    in_db(server, 7, ("SET", "a", 1))
    assert (await compare(server.url, cluster.url))[0].same
    result, found = await compare(server.url, cluster.url, every_db=True)
    assert (found, result.dbs) == ([(3, b"a", "missing"), (7, b"a", "missing")], (0, 3, 7))
    _, found = await compare(cluster.url, server.url, every_db=True)
    assert found == [(3, b"a", "extra"), (7, b"a", "extra")]


async def test_databases_that_cannot_be_listed_leave_the_run_incomplete(server, cluster):
    server.call("ACL", "SETUSER", "blind", "on", ">pw", "~*", "+@all", "-info")
    url = f"redis://blind:pw@{server.address}"
    result, _ = await compare(url, cluster.url, every_db=True)
    assert not result.complete
    assert "allow INFO" in result.left_out[0]
    assert (await compare(url, cluster.url))[0].same
    with pytest.raises(ffscan.ConfigError, match="same server"):
        await compare(url, f"redis://localhost:{server.port}")


async def test_a_listed_key_is_a_key_of_its_own_database_alone(server, cluster, caplog):
    for db in 0, 3:
        in_db(server, db, ("MSET", "a", 1, "b", 1, "c", 1, "d", 1))
    keys = [(0, "a"), (3, "b"), "c", (9, "nowhere")]
    _, found = await compare(server.url, cluster.url, keys=keys, every_db=True)
    assert [each[:2] for each in found] == [(0, b"a"), (0, b"c"), (3, b"b"), (3, b"c")]
    assert "left out" not in caplog.text
    _, found = await compare(f"{server.url}/5", f"{server.url}/3", keys=[(5, "a"), (3, "b")])
    assert found == [(5, b"a", "extra")]
    async with ffscan.connect(server.url) as client:
        await ffscan.delete_keys(client, keys=keys)
    assert sorted(server.call("KEYS", "*")) == [b"b", b"d"]
    assert "database 3 and 9 are left out" in caplog.text


async def test_a_listed_key_of_a_database_that_is_not_compared_is_no_pass(server, cluster):
    result, _ = await compare(server.url, cluster.url, keys=[(3, "a")])
    assert (result.complete, result.same) == (False, False)
    assert "compare all databases" in result.left_out[0]
    assert (await compare(server.url, cluster.url, keys=[(0, "a"), "b"]))[0].same


async def test_an_empty_password_keeps_the_environments_from_a_side(server, monkeypatch):
    server.call("ACL", "SETUSER", "ops", "on", ">hunter2", "+@all", "~*")
    monkeypatch.setenv("FFSCAN_PASSWORD", "hunter2")
    url = f"redis://ops@{server.address}"
    async with ffscan.connect(url):
        with pytest.raises(ffscan.AccessError):
            async with ffscan.connect(url, password=""):
                pass


async def test_a_condition_selects_a_key_that_meets_it_on_either_side(server, cluster):
    server.pipe([("SET", "a", 1), ("SET", "b", 1, "EX", 99), ("SET", "c", 1, "EX", 99)])
    cluster.pipe([("SET", "a", 1, "EX", 99), ("SET", "b", 1), ("SET", "c", 2, "EX", 99)])
    _, found = await compare(server.url, cluster.url, where=ffscan.Where(no_ttl=True))
    assert found == [(0, b"a", "ttl"), (0, b"b", "ttl")]
    cluster.pipe([("DEL", "c"), ("SADD", "c", 1)])
    assert (await compare(server.url, cluster.url, type="set"))[1] == [(0, b"c", "type")]


async def test_shards_of_a_server_and_a_cluster_share_out_the_differences(server, cluster):
    missing, extra = fill(server, 50, b"old:%d"), fill(cluster, 50, b"new:%d")
    shares = [(await compare(server.url, cluster.url, shard=(i, 2)))[1] for i in range(2)]
    assert all(shares)
    assert sorted(key for _, key, _ in shares[0] + shares[1]) == sorted(missing | extra)


async def test_two_urls_of_the_same_keys_are_refused(server, cluster):
    twins = [
        (server.url, f"redis://localhost:{server.port}/0"),
        (cluster.primaries[0].url, cluster.primaries[1].url),
    ]
    for urls in twins:
        with pytest.raises(ffscan.ConfigError, match="both URLs lead to the same"):
            await compare(*urls)
    assert (await compare(server.url, f"{server.url}/1"))[0].same


async def test_a_live_replica_is_the_same_under_writes_and_expiry(stack, monkeypatch):
    monkeypatch.undo()  # A loaded machine needs the real pauses.
    watched = Watched(stack, sentinels=1)
    fill(watched, 2000)
    watched.settle()
    with pytest.raises(ffscan.ConfigError, match="same server"):
        await compare(watched.url, watched.primary.url)

    def write(turn):
        brief = [("SET", f"brief:{turn}:{i}", i, "PX", 1 + 20 * i) for i in range(10)]
        watched.pipe([*brief, ("INCR", "hot"), ("SET", f"new:{turn}", 1), ("DEL", f"key:{turn}")])

    with repeating(write):
        await trio.sleep(0.2)
        result, found = await compare(watched.url, watched.replica.url, count=200)
    assert (found, result.same) == ([], True)


async def test_a_late_copy_and_a_key_about_to_expire_are_no_differences(server, cluster):
    """A key with longer to live is missing, however wide the tolerance."""
    server.pipe([("SET", "late", 1), ("SET", "brief", 1, "EX", 4), ("SET", "long", 1, "EX", 99)])
    original = inquiry.Inquiry._settle

    async def copy_first(*arguments):
        cluster.call("SET", "late", 1)
        return await original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inquiry.Inquiry, "_settle", copy_first)
        _, found = await compare(server.url, cluster.url, ttl_tolerance=3600)
    assert found == [(0, b"long", "missing")]


@pytest.mark.parametrize("change", [{"digest": 1}, {"expires_ms": 99_000}, {"type": "set"}])
def test_a_key_that_changes_must_hold_still_all_over_again(change):
    before = Observation(b"a", "value", "", Fingerprint("hash"), Fingerprint("hash"))
    after = attrs.evolve(before, second=attrs.evolve(before.second, **change))
    earlier = {b"a": suspects.Suspect(before, since=0)}
    assert suspects.follow(earlier, [before], now=5)[0].is_ripe(5)
    assert not suspects.follow(earlier, [after], now=5)[0].is_ripe(5)


async def test_a_key_that_never_holds_still_is_changing(server, cluster, monkeypatch):
    monkeypatch.setattr(suspects, "_RESTLESS_FOR", 0.3)
    monkeypatch.setattr(suspects, "STILL_FOR", 30)
    cluster.call("SET", "hot", -1)
    server.call("SET", "hot", 0)
    with repeating(lambda _: server.call("INCR", "hot")):
        result, found = await compare(server.url, cluster.url)
    assert (found, result.complete, result.same) == ([(0, b"hot", "changing")], True, False)


async def test_a_key_is_not_called_missing_while_its_slot_is_moving(
    server, cluster, stack, monkeypatch
):
    monkeypatch.setattr(suspects, "_RESTLESS_FOR", 0.3)
    server.call("SET", "a", 1)
    stack.callback(cluster.undo_migration, key_slot(b"a"), cluster.primaries[0])
    cluster.open_migration(key_slot(b"a"), cluster.primaries[0])
    _, found = await compare(server.url, cluster.url, patience=1)
    assert found == [(0, b"a", "unchecked")]


@pytest.mark.parametrize(("side", "kind"), [(0, "extra"), (1, "missing")])
async def test_writes_that_a_failover_loses_after_they_were_compared_are_found(
    server, new_cluster, side, kind
):
    cluster = new_cluster(size=1, replicas=True)
    (primary,) = cluster.primaries
    replica = cluster.replicas[primary]
    keys = fill(server, 300)
    replica.call("CONFIG", "SET", "masterauth", "wrong")
    primary.call("CLIENT", "KILL", "TYPE", "replica")
    fill(cluster, 300)

    def fail_over():
        replica.call("CLUSTER", "FAILOVER", "TAKEOVER")
        cluster.await_promotion(primary)
        wait_until(lambda: primary.info("replication", "role") == "slave", "a demotion")

    urls = (server.url, cluster.url) if side else (cluster.url, server.url)
    # At the very end of the walks, when each key has been seen to be the same.
    done = [fail_over]
    result, found = await compare(
        *urls, on_progress=lambda so_far: so_far.other_keys == 300 and done and done.pop()()
    )
    assert found == sorted((0, key, kind) for key in keys)
    assert (result.complete, result.keys) == (True, 300)


class StopError(Exception):
    pass


async def test_a_resumed_run_keeps_earlier_differences_and_skips_no_suspect(server, cluster):
    fill(cluster, 1000)
    fill(server, 1000)
    _, in_order = server.call("SCAN", 0, "COUNT", 10_000)
    lost = in_order[:20] + in_order[-20:]  # The pages between these have nothing to wait for.
    cluster.pipe(("DEL", key) for key in lost)
    saved = []

    def stop(so_far):
        saved.append(so_far.state.to_token())
        if so_far.keys > 400:
            raise StopError

    with pytest.raises(StopError):
        await compare(server.url, cluster.url, count=50, on_progress=stop)
    result, found = await compare(server.url, cluster.url, count=50, resume=saved[-1])
    assert len(found) == 20
    assert (result.counts, result.earlier) == ({"missing": 40}, {"missing": 20})
    fill(cluster, 1000)
    result, found = await compare(server.url, cluster.url, resume=saved[-1])
    assert (found, result.complete, result.same) == ([], True, False)
    assert not (await compare(server.url, cluster.url, resume=result))[0].same

    for other in [{"names_only": True}, {"match": "k*"}, {"keys": ["a"]}, {"every_db": True}]:
        with pytest.raises(ffscan.TokenError):
            await compare(server.url, cluster.url, resume=saved[-1], **other)
    with pytest.raises(ffscan.TokenError):
        await compare(cluster.url, server.url, resume=saved[-1])
    with pytest.raises(ffscan.TokenError, match="cut short"):
        await compare(server.url, cluster.url, resume=saved[-1][:-8])


async def test_a_side_that_stays_away_ends_the_run_with_a_state_that_resumes(server, new_server):
    other = new_server()
    fill(server, 1000)
    fill(other, 1000)
    other.call("SAVE")
    async with ffscan.connect(server.url) as client:
        endpoint = parse_endpoint(other.url)
        async with open_client(endpoint, 0.2) as second:
            with pytest.raises(ffscan.ScanError) as failure:
                await ffscan.compare_keys(
                    client, second, count=20, patience=0.2, on_progress=once_past(100, other.kill)
                )
    assert other.launch()
    assert (await compare(server.url, other.url, resume=failure.value.state))[0].same


async def test_every_key_is_reported_when_the_room_for_suspects_is_full(
    server, cluster, monkeypatch
):
    monkeypatch.setattr(inquiry, "_MAX_WAITING", 100_000)
    monkeypatch.setattr(findings, "_MAX_REMEMBERED", 100)
    keys = fill(server, 3000, b"user:%d:cart")
    result, found = await compare(server.url, cluster.url, count=200)
    assert [key for _, key, _ in found] == sorted(keys)
    (family,) = result.families
    assert (family.pattern, family.counts) == ("user:*:cart", {"missing": 3000})
    assert len(family.examples) == 3


@under_asyncio
async def test_asyncio_gets_its_differences_on_its_own_thread(server, cluster):
    server.call("SET", "a", 1)
    found, here = [], threading.current_thread()

    async def note(difference):
        found.append((difference.key, threading.current_thread()))

    async with ffscan.aio.connect(server.url) as client, ffscan.aio.connect(cluster.url) as other:
        result = await ffscan.aio.compare_keys(client, other, on_difference=note)
    assert (found, result.counts) == ([(b"a", here)], {"missing": 1})
