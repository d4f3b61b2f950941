"""The harness does to a server what it says, so that a test of a fault does meet that fault."""

import pytest
import redis

from ffscan._demo import executions
from ffscan._demo.executions import STATES, Fabric
from tests.support import recorded
from tests.support.keyspace import all_keys, dump, fill, keys_in_slot, load
from tests.support.servers import Server


def held(server, slot):
    return set(server.call("CLUSTER", "GETKEYSINSLOT", slot, 1000))


@pytest.mark.parametrize("prefix", ["fp", "p"])
def test_executions_are_dumped_as_they_were_built(deployment, prefix):
    fabric = Fabric(partitions=8, prefix=prefix)
    extra = {"extra_waitpoints": 2} if prefix == "fp" else {}
    built = [fabric.execution(state, priority=9000, stream=True, **extra) for state in STATES]
    fabric.load(deployment, built)
    assert dump(deployment) == fabric.settings() | executions.keyspace(built)
    assert deployment.client.hget(built[0].core_key, "execution_id") == built[0].id.encode()


@pytest.mark.parametrize("case", recorded.cases("healthy*.json"))
def test_a_recording_is_dumped_as_it_was_loaded(deployment, case):
    load(deployment, case["keyspace"])
    assert dump(deployment) == case["keyspace"]


def test_a_reset_undoes_keys_users_settings_and_migrations(cluster):
    first, second, _ = cluster.primaries
    fill(cluster, keys_in_slot(1, 5) + keys_in_slot(2, 5))
    cluster.each("ACL", "SETUSER", "guest", "on")
    cluster.move_slot(1, second)
    cluster.open_migration(2, second)
    cluster.each("CONFIG", "SET", "maxmemory", 1)
    assert cluster.reset()
    assert not all_keys(cluster)
    assert first.nodes()[0][8:] == ["0-5460"]
    assert first.call("ACL", "USERS") == [b"default"]
    assert first.client.config_get("maxmemory") == {"maxmemory": "0"}


def test_a_migration_can_be_left_half_done_undone_and_finished(cluster):
    source, target, _ = cluster.primaries
    keys = fill(cluster, keys_in_slot(7, 10))
    cluster.open_migration(7, target)
    moved = set(cluster.half_move(7))
    assert (len(moved), held(target, 7), held(source, 7)) == (5, moved, keys - moved)
    cluster.undo_migration(7)
    assert held(source, 7) == keys
    cluster.open_migration(7, target)
    cluster.half_move(7)
    cluster.finish_migration(7)
    assert held(target, 7) == keys
    if cluster.has_atomic_migration:
        cluster.move_atomically([7], source)
        assert held(source, 7) == keys


def test_a_cluster_keeps_its_keys_through_each_kind_of_failover(make_cluster):
    cluster = make_cluster(replicas=1, password="secret", node_timeout=2)
    keys = fill(cluster, 300)
    first, second, third = cluster.primaries
    assert cluster.replicas_of(cluster.failover(first)) == [first]
    cluster.sync()
    second.kill()
    cluster.wait_for_failover(second)
    third.freeze()
    cluster.take_over(third)
    assert not {first, second, third} & set(cluster.primaries)
    assert all_keys(cluster) == keys
    assert all(map(cluster.client.exists, keys))


def test_a_restart_keeps_the_data_in_a_new_process(make_server):
    server = make_server()
    keys, before = fill(server, 10), server.client.info()["run_id"]
    server.restart()
    assert all_keys(server) == keys
    assert server.client.info()["run_id"] != before


def test_a_frozen_server_answers_nothing_until_it_thaws(server):
    with server.connect(socket_timeout=0.1) as client, server.frozen():
        pytest.raises(redis.TimeoutError, client.ping)
    assert server.client.ping()


def test_a_server_leaves_no_process_or_folder(program):
    with Server(program) as server:
        server.freeze()
    assert server.process.poll() is not None
    assert not server.folder.exists()
