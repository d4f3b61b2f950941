"""`SimulatedCluster` and its strategies, as a user meets them."""

import ast
import random
import re
import socket
import subprocess
import sys
import threading

import hypothesis
import pytest
import trio

import ffscan
from ffscan import state
from ffscan.testing import FAULT_KINDS, Fault, SimulatedCluster, strategies

CURSORS = ["slots", "ordinary", "claimed", "mixed"]
SEEDS = range(8)


@pytest.fixture(autouse=True)
def no_socket_or_thread(monkeypatch):
    """Trio's own wake-up pair is made without `connect`."""

    def refuse(*arguments):
        pytest.fail("the simulation used a socket or a thread")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket.socket, "connect_ex", refuse)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(trio.to_thread, "run_sync", refuse)


async def scan_all(client):
    async with ffscan.scan(client) as pages:
        return [key async for page in pages for key in page.keys]


def trace_of(cluster):
    async def timed_pages(client):
        async with ffscan.scan(client) as pages:
            return [(trio.current_time(), page.keys, page.state.to_token()) async for page in pages]

    return cluster.run(timed_pages), cluster.history


def test_one_seed_replays_a_run_exactly():
    traces = []
    for seed in SEEDS:
        first, second = (trace_of(SimulatedCluster(faults=20, seed=seed)) for _ in range(2))
        assert first == second
        assert first not in traces
        traces.append(first)


def test_the_repr_replays_a_run_in_another_process():
    """Its sets have another order, as its hash seed differs."""
    keys = {f"key:{number}" for number in range(40)}
    cluster = SimulatedCluster(keys=keys, faults=20, seed=3, cursors="mixed")
    code = (
        "import ffscan; from ffscan.testing import *\n"
        "async def work(client):\n"
        "    async with ffscan.scan(client) as pages:\n"
        "        return [key async for page in pages for key in page.keys]\n"
        f"cluster = {cluster!r}; print((cluster.run(work), cluster.history))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert ast.literal_eval(printed) == (cluster.run(scan_all), cluster.history)


def test_a_run_leaves_the_users_random_numbers_alone():
    before = random.getstate()
    SimulatedCluster(faults=10).run(scan_all)
    assert random.getstate() == before


def test_the_history_reads_as_a_story():
    schedule = [Fault("kill", after=1), Fault("fail_over", after=2), Fault("undo_migration")]
    cluster = SimulatedCluster(faults=schedule)
    cluster.run(scan_all)
    assert cluster.history == [
        "after 1 command: node2a dies",
        "after 3 commands: node2b takes over from node2a",
        "after 13 commands: all nodes are back, in touch and caught up",
    ]


def test_an_error_carries_the_story():
    async def fail(client):
        await scan_all(client)
        raise KeyError

    cluster = SimulatedCluster(faults=[Fault("lose_connection")])
    with pytest.raises(KeyError) as caught:
        cluster.run(fail)
    (note,) = caught.value.__notes__
    assert note == f"{cluster!r} went through:\nafter 0 commands: a connection is lost"


@pytest.mark.parametrize(
    ("cursors", "version", "in_slot_order"),
    [("slots", b"7.4", True), ("ordinary", b"7.0", False), ("claimed", b"7.4", False)],
)
def test_each_kind_of_cursor(cursors, version, in_slot_order):
    cluster = SimulatedCluster(primaries=1, cursors=cursors)
    address = cluster.addresses[0]
    cursor, slots = b"0", []
    while not slots or cursor != b"0":
        ((cursor, keys),) = cluster.call(address, ("SCAN", cursor))
        slots += map(state.key_slot, keys)
    assert len(slots) == 30
    assert (slots == sorted(slots)) == in_slot_order
    assert b"redis_version:" + version in cluster.call(address, ("INFO", "server"))[0]


@pytest.mark.parametrize("cursors", CURSORS)
def test_a_scan_misses_no_stable_key(cursors):
    for seed in SEEDS:
        cluster = SimulatedCluster(faults=20, seed=seed, cursors=cursors)
        assert set(cluster.run(scan_all)) >= cluster.stable_keys, cluster


def test_a_plain_scan_of_each_primary_does_miss_keys():
    """So the faults have teeth."""
    cluster = SimulatedCluster(primaries=2, replicas=0, keys=["{a}1", "{a}2"])
    first, second = cluster.addresses
    ((_, found),) = cluster.call(first, ("SCAN", 0))
    assert cluster.strike("migrate_atomically", slot=state.key_slot(b"a"))
    ((_, more),) = cluster.call(second, ("SCAN", 0))
    assert found + more == []
    assert cluster.stable_keys == {b"{a}1", b"{a}2"}


@pytest.mark.parametrize("kind", ["fail_over_losing_writes", "restart_losing_writes"])
def test_a_key_that_is_lost_or_comes_back_is_not_stable(kind):
    cluster = SimulatedCluster(primaries=2, keys=["{a}moved", "{b}deleted", "{b}kept"])
    slot = state.key_slot(b"b")
    assert cluster.strike("lag_replica", slot=slot)
    assert cluster.strike("migrate_atomically", slot=state.key_slot(b"a"))
    assert cluster.call(cluster.addresses[0], ("DEL", "{b}deleted")) == [1]
    assert cluster.strike(kind, slot=slot)
    assert cluster.keys == {b"{b}deleted", b"{b}kept"}
    assert cluster.stable_keys == {b"{b}kept"}


def test_a_key_that_only_a_deposed_primary_has_deleted_is_stable():
    cluster = SimulatedCluster(primaries=1, keys=["key"])
    deposed = cluster.addresses[0]
    assert cluster.strike("depose")
    assert cluster.call(deposed, ("DEL", "key")) == [1]
    assert cluster.stable_keys == {b"key"}


def test_scan_members_misses_no_member():
    fields = {b"field:%d" % number: b"%d" % number for number in range(60)}
    kinds = ["fail_over", "restart", "migrate_atomically", "lose_connection", "open_migration"]

    async def walk(client):
        found = {}
        async with ffscan.scan_members(client, "big") as pages:
            async for page in pages:
                found.update(zip(page.members, page.values, strict=True))
        return found

    for seed in SEEDS:
        chance = random.Random(seed)
        schedule = [Fault(chance.choice(kinds), chance.randrange(99), after=3) for _ in range(8)]
        cluster = SimulatedCluster(keys={"big": fields}, faults=schedule, seed=seed)
        assert cluster.run(walk) == fields, cluster
        assert cluster.history


def two_families(seed):
    keys = [f"{family}:{number}" for family in ("tmp", "user") for number in range(20)]
    return SimulatedCluster(keys=keys, faults=20, seed=seed)


def family(name, keys):
    return {key for key in keys if key.startswith(name)}


@pytest.mark.parametrize("seed", SEEDS)
def test_delete_keys_deletes_the_selection(seed):
    cluster = two_families(seed)
    done = cluster.run(lambda client: ffscan.delete_keys(client, match="tmp:*"))
    assert done.complete
    assert not family(b"tmp:", cluster.keys)
    deleted_by_faults = re.findall(r"b'user:\d+' is deleted", "\n".join(cluster.history))
    assert len(family(b"user:", cluster.keys)) == 20 - len(deleted_by_faults)


@pytest.mark.parametrize("seed", SEEDS)
def test_expired_keys_go_when_the_mock_clock_gets_there(seed):
    cluster = two_families(seed)
    cluster.run(lambda client: ffscan.expire_keys(client, match="tmp:*", ttl=3600))
    assert family(b"tmp:", cluster.keys)
    cluster.run(lambda client: trio.sleep(3601))
    assert not family(b"tmp:", cluster.keys | cluster.stable_keys)
    assert family(b"user:", cluster.keys)


@pytest.mark.parametrize("seed", SEEDS)
def test_key_stats_counts_every_stable_key(seed):
    cluster = two_families(seed)
    stats = cluster.run(lambda client: ffscan.key_stats(client, match="user:*"))
    assert stats.keys >= len(family(b"user:", cluster.stable_keys)) > 0


async def test_two_clients_share_one_cluster(autojump_clock):
    cluster = SimulatedCluster(keys={"text": "a", "hash": {"n": 1}, "set": {"b"}})
    async with cluster.connect() as reader:
        async with cluster.connect() as writer:
            await writer.execute("SET", "text", "b", "EX", 60)
        replies = await reader.pipeline([("GET", "text"), ("HGET", "hash", "n"), ("SCARD", "set")])
        assert replies == [b"b", b"1", 1]
        await trio.sleep(61)
        assert await reader.execute("GET", "text") is None


def test_heal_drops_the_faults_to_come():
    cluster = SimulatedCluster(faults=[Fault("delete_key")])
    assert cluster.strike("kill")
    cluster.heal()
    assert len(set(cluster.run(scan_all))) == 30


def test_a_command_that_is_not_modelled_says_so():
    with pytest.raises(ffscan.ServerError, match="simulated cluster does not model XLEN"):
        SimulatedCluster().run(lambda client: client.execute("XLEN", "stream"))


def test_a_failure_shrinks_to_a_short_story():
    def loses_a_key(cluster):
        cluster.run(scan_all)
        return len(cluster.stable_keys) < 30

    phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink]
    settings = hypothesis.settings(derandomize=True, phases=phases, deadline=None)
    clusters = strategies.clusters(faults=strategies.faults(kinds={"delete_key", "restart"}))
    (line,) = hypothesis.find(clusters, loses_a_key, settings=settings).history
    assert re.fullmatch("after 0 commands: .* is deleted", line)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SimulatedCluster(primaries=0), "primaries must be a whole number from 1"),
        (lambda: SimulatedCluster(cursors="slot"), "cursors cannot be 'slot'.*slots"),
        (lambda: SimulatedCluster(keys="user:1"), "keys must be a count, a list"),
        (lambda: SimulatedCluster(keys=-1), "keys must be a whole number"),
        (lambda: SimulatedCluster(keys=[None]), "must be text, bytes or a number, not NoneType"),
        (lambda: SimulatedCluster(keys={None}), "must be text, bytes or a number, not NoneType"),
        (lambda: SimulatedCluster(keys={"a": [1]}), "a dict or a set, not list"),
        (lambda: SimulatedCluster(keys={"a": {}}), "no empty hash or set"),
        (lambda: SimulatedCluster(faults=["kill"]), "a list of ffscan.testing.Fault"),
        (lambda: SimulatedCluster(faults=[Fault("kill", after=-1)]), "after must be a whole"),
        (lambda: Fault("failover"), "kind cannot be 'failover'.*fail_over"),
        (lambda: SimulatedCluster().strike("kill", slot=16384), "slot must be a whole number"),
        (lambda: SimulatedCluster().strike("kill", choice=None), "choice must be a whole number"),
        (lambda: SimulatedCluster().run(None), "work must be a function"),
        (lambda: SimulatedCluster().run(lambda client: 1), "work must be an async function"),
        (lambda: SimulatedCluster().answer([state.Survey()]), "request must be one request"),
        (lambda: SimulatedCluster().call("node1a:6379", "PING"), "a command must be a list"),
        (lambda: strategies.faults(kinds="kill"), "kinds must be a list"),
        (lambda: strategies.faults(kinds=["kil"]), "cannot be 'kil'.*kill"),
        (lambda: strategies.clusters(primarys=2), "cannot be 'primarys'.*primaries"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ffscan.ConfigError, match=message):
        call()


async def test_run_inside_trio_points_to_connect():
    with pytest.raises(ffscan.ConfigError, match=r"cluster\.connect\(\)"):
        SimulatedCluster().run(scan_all)


def test_only_the_strategies_need_hypothesis():
    code = (
        "import sys; sys.modules['hypothesis'] = None\n"
        "import ffscan.testing; print(len(ffscan.testing.SimulatedCluster().keys))\n"
        "from ffscan.testing import strategies"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "30\n"
    assert re.search(r"ImportError: .* need Hypothesis.*\[testing\]", result.stderr)


def test_the_manual_has_every_kind_of_fault(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/testing.md").read_text()
    assert [kind for kind in FAULT_KINDS if f"`{kind}`" not in manual] == []
