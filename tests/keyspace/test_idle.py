"""A key is idle only for as long as its primary and that one's replicas can vouch for."""

import functools
import time

import pytest
import trio

import ffscan
from ffscan.testing import SimulatedCluster
from tests.io.test_acl import user
from tests.keyspace.test_cleaning import keys_of, run, store_idle
from tests.support import running
from tests.support.running import cli
from tests.support.servers import HOST, Watched, wait_until

IDLE = ffscan.Where(idle_for=3)
TRUSTING = ffscan.Where(idle_for=3, trust_idle_times=True)


def write(deployment, count=60):
    keys = [b"k:%d" % number for number in range(count)]
    deployment.pipe(("SET", key, "some text") for key in keys)
    return keys


def grow_idle():
    time.sleep(4.2)


def delete(deployment, *flags):
    url = getattr(deployment, "url", deployment)
    return cli("delete", url, "--match", "k:*", "--idle-for", "3s", "--yes", "--no-backup", *flags)


def replica_of(primary, new_server):
    replica = new_server("--replicaof", HOST, primary.port, kind=primary.kind)
    wait_until(lambda: replica.info("replication", "master_link_status") == "up", "a sync")
    return replica


@pytest.mark.parametrize("kind", ["valkey", "redis6"])
def test_a_steady_cluster_loses_the_keys_that_no_node_has_served(new_cluster, kind):
    """Reads on a primary and on a replica both count. No flag and no further grant is needed."""
    cluster = new_cluster(replicas=True, kind=kind)
    keys = write(cluster)
    url = cluster.url
    if kind == "valkey":
        for server in cluster.servers:
            user(server, "connect", "scan", "delete", "recheck", "idle")
        url = user(cluster, "connect", "scan", "delete", "recheck", "idle")

    def read():
        cluster.pipe(("GET", key) for key in keys[:20])
        for key in keys[20:40]:
            owner = cluster.owners[ffscan.state.key_slot(key)]
            cluster.replicas[owner].pipe([("READONLY",), ("GET", key)])

    grow_idle()
    read()
    with running.started(
        "delete", url, "--match=k:*", "--idle-for=3s", "--yes", "--no-backup"
    ) as job:
        while job.poll() is None:
            read()
            time.sleep(0.2)
        assert (job.returncode, keys_of(cluster)) == (0, set(keys[:40])), job.stderr.read()


def test_a_promoted_node_keeps_its_keys_and_the_others_are_cleaned(new_cluster):
    """The command names the node, why it cannot vouch, and for how long it can."""
    cluster = new_cluster(replicas=True)
    write(cluster)
    grow_idle()
    old = cluster.primaries[0]
    in_use = set(old.call("KEYS", "*"))
    old.pipe(("GET", key) for key in in_use)
    heir = cluster.fail_over(old)
    result = delete(cluster)
    assert (result.returncode, keys_of(cluster)) == (3, in_use)
    assert f"{heir.address} can vouch for " in result.stderr
    assert "incomplete" in result.stderr


@pytest.mark.parametrize("where", [IDLE, TRUSTING])
async def test_a_failover_during_the_job_takes_no_key_that_it_had_spared(new_cluster, where):
    """Not even trust covers it."""
    cluster = new_cluster(replicas=True)
    write(cluster)
    grow_idle()
    old = cluster.primaries[0]
    in_use = set(old.call("KEYS", "*"))
    old.pipe(("GET", key) for key in in_use)
    done, _ = await run(
        ffscan.delete_keys, cluster, lambda: cluster.fail_over(old), backup=False, where=where
    )
    assert keys_of(cluster) == in_use
    assert not done.complete
    # It names whichever of the two it has asked about those keys.
    assert any(each.address in "".join(done.unvouched) for each in (old, cluster.primaries[0]))


async def test_a_replica_that_serves_a_key_after_its_page_saves_it(stack):
    """Replicas are asked again just before the write, also behind Sentinel."""
    watched = Watched(stack, sentinels=1)
    keys = write(watched)
    grow_idle()
    done, _ = await run(
        ffscan.delete_keys,
        watched,
        lambda: watched.replica.call("GET", keys[0]),
        backup=False,
        where=IDLE,
    )
    assert (keys_of(watched.primary), done.complete) == ({keys[0]}, True)


@pytest.mark.parametrize("kind", ["valkey", "redis6"])
def test_a_standalone_server_that_was_promoted_vouches_for_nothing(new_server, kind):
    """Trust overrules that, since the operator may know when it happened."""
    primary = new_server(kind=kind)
    replica = replica_of(primary, new_server)
    keys = write(primary)
    grow_idle()
    assert "is a replica" in cli("scan", replica.url, "--idle-for", "3s").stderr
    replica.call("REPLICAOF", "NO", "ONE")
    result = delete(replica)
    assert (result.returncode, keys_of(replica)) == (3, set(keys))
    assert "can vouch for 0s, not 3s, because it has been a replica" in result.stderr
    assert (delete(replica, "--trust-idle-times").returncode, keys_of(replica)) == (0, set())


def test_a_replica_that_cannot_be_asked_may_have_served_any_key(new_server):
    primary = new_server()
    replica = replica_of(primary, new_server)
    keys = write(primary)
    replica.call("CONFIG", "SET", "requirepass", "another")
    grow_idle()
    result = delete(primary)
    assert (result.returncode, keys_of(primary)) == (3, set(keys))
    assert f"its replica {replica.address} cannot be asked" in result.stderr


@pytest.mark.parametrize("kind", ["valkey", "redis8", "redis6"])
def test_a_steady_server_with_a_replica_vouches(new_server, kind):
    primary = new_server(kind=kind)
    replica_of(primary, new_server)
    write(primary)
    grow_idle()
    assert (delete(primary).returncode, keys_of(primary)) == (0, set())


def test_a_replica_that_has_dropped_off_may_be_serving_any_key(stack, new_server):
    """The sentinels still list it. Without them, the primary has had one link too many."""
    watched = Watched(stack, sentinels=1)
    cut_off = replica_of(watched.primary, new_server)
    (sentinel,) = watched.sentinels
    sentinel.call("SENTINEL", "RESET", "main")
    wait_until(lambda: len(sentinel.about("REPLICAS")) == 2, "the sentinel to list both")
    keys = write(watched)
    cut_off.pipe([("CONFIG", "SET", "masterauth", "wrong"), ("CLIENT", "KILL", "TYPE", "master")])
    grow_idle()
    for url in watched.url, watched.primary.url:
        result = delete(url)
        assert (result.returncode, keys_of(watched.primary)) == (3, set(keys))
        assert "may have dropped off" in result.stderr


async def test_trust_resumes_from_a_token_until_there_has_been_a_failover(new_cluster):
    cluster = new_cluster(replicas=True)
    store_idle(cluster, ["a", "b", "c"])
    job = functools.partial(run, ffscan.delete_keys, cluster, backup=False, where=TRUSTING, limit=1)
    first, _ = await job()
    second, _ = await job(resume=first.state.to_token())
    cluster.fail_over(cluster.primaries[0])
    with pytest.raises(ffscan.TokenError, match="without that trust"):
        await job(resume=second.state.to_token())
    assert len(keys_of(cluster)) == 1


def test_trust_does_not_resume_a_scan_after_a_restart(new_server, tmp_path):
    server = new_server()
    job = "scan", server.url, "--idle-for", "1h", "--checkpoint", tmp_path / "job"
    assert cli(*job).returncode == 3
    server.restart()
    assert cli(*job, "--trust-idle-times").returncode == 2


async def test_a_client_from_before_a_failover_asks_the_new_primary(new_cluster):
    cluster = new_cluster(replicas=True)
    write(cluster)
    async with ffscan.connect(cluster.url) as client:
        cluster.fail_over(cluster.primaries[0])
        cluster.settle()
        grow_idle()
        done = await ffscan.delete_keys(client, backup=False, where=IDLE)
    assert (done.complete, done.changed) == (True, 60)


def test_a_snapshot_does_not_vouch_for_the_time_before_a_crash(new_server):
    """Once the new process is old enough, the idle times that it has loaded are good."""
    server = new_server("--maxmemory-policy", "allkeys-lru")
    keys = write(server)
    store_idle(server, [b"k:old"])
    server.call("SAVE")
    server.kill()
    assert server.launch()
    result = cli("delete", server.url, "--idle-for", "1h", "--yes", "--no-backup")
    assert (result.returncode, len(keys_of(server))) == (3, len(keys) + 1)
    assert "its process is no older than that" in result.stderr
    grow_idle()
    assert (delete(server).returncode, keys_of(server)) == (0, set())


@pytest.mark.parametrize("flags", [(), ("--trust-idle-times",)])
def test_a_policy_that_ignores_reads_is_refused_even_with_trust(new_server, flags):
    server = new_server("--maxmemory-policy", "allkeys-lrm", kind="redis8")
    store_idle(server, [b"k:1"])
    result = delete(server, *flags)
    assert (result.returncode, keys_of(server)) == (1, {b"k:1"})
    assert "allkeys-lrm" in result.stderr


def test_a_clock_that_has_stepped_back_makes_no_key_idle(new_server):
    """After a step of a minute, a fresh key reads as idle for a minute less than 2**24 seconds."""
    server = new_server()
    grow_idle()
    store_idle(server, [b"k:1"], 2**24 - 60)
    result = delete(server)
    assert (result.returncode, keys_of(server)) == (3, {b"k:1"})
    assert "clock may have stepped back" in result.stderr
    assert (delete(server, "--trust-idle-times").stdout, keys_of(server)) == ("", {b"k:1"})


@pytest.mark.parametrize("command", ["scan", "stats", "delete"])
def test_no_command_that_only_reads_claims_more_than_the_server_knows(server, command):
    store_idle(server, [b"old"], 10**6)
    result = cli(command, server.url, "--idle-for", "1d")
    assert result.returncode == 3
    assert "old" not in result.stdout.split()
    assert f"{server.address} can vouch for" in result.stderr


def test_a_checkpoint_goes_on_with_trust_but_not_after_a_restart(new_server, tmp_path):
    server = new_server("--maxmemory-policy", "allkeys-lru")
    store_idle(server, [b"k:1", b"k:2"])
    job = (
        "delete",
        server.url,
        "--idle-for",
        "1h",
        "--yes",
        "--no-backup",
        "--checkpoint",
        tmp_path / "job",
    )
    assert cli(*job).returncode == 3
    assert len(cli(*job, "--trust-idle-times", "--max", 1).stdout.split()) == 1
    server.restart()
    result = cli(*job, "--trust-idle-times")
    assert (result.returncode, len(keys_of(server))) == (2, 1)


def test_a_scheduled_job_trusts_only_the_primaries_of_its_first_cycle(new_server, tmp_path):
    server = new_server("--maxmemory-policy", "allkeys-lru")
    config = tmp_path / "ffscan.toml"
    config.write_text(
        f'url = "{server.url}"\n[[scanners]]\nkind = "delete"\nidle_for = "1h"\nbackup = false\n'
        "trust_idle_times = true\ninterval = 0.1\n"
    )
    store_idle(server, [b"k:1"])
    with running.running(server, *ffscan.load_config(config).scanners) as reports:
        wait_until(lambda: running.total(reports, "deleted"), "the first key to go")
        server.restart()
        store_idle(server, [b"k:2"])
        wait_until(lambda: any(each.findings for each in list(reports)), "a finding")
    assert keys_of(server) == {b"k:2"}
    assert {each.kind for report in reports for each in report.findings} == {"unvouched"}


def test_trust_alone_is_refused():
    with pytest.raises(ffscan.ConfigError, match="add idle_for"):
        ffscan.Where(trust_idle_times=True)


def test_the_simulated_cluster_vouches_as_a_real_one_does():
    cluster = SimulatedCluster(replicas=1)

    async def main(client):
        early = await ffscan.delete_keys(client, backup=False, where=ffscan.Where(idle_for=60))
        await trio.sleep(100)
        return early, await ffscan.delete_keys(
            client, backup=False, where=ffscan.Where(idle_for=60)
        )

    early, late = cluster.run(main)
    assert (early.complete, early.changed, late.complete, late.changed) == (False, 0, True, 30)
