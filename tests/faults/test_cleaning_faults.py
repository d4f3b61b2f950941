"""Delete and expire are exact while slots move and primaries fail."""

import pytest
import trio

import ffscan
from ffscan.state import key_slot
from tests.faults import scenarios
from tests.faults.scenarios import Stage, cut_off
from tests.support.servers import everywhere, fill

JOBS = {"delete": (ffscan.delete_keys, {}), "expire": (ffscan.expire_keys, {"ttl": 9000})}
QUICK = {("c", "expire"), ("g", "delete")}
CASES = [
    pytest.param(
        scenario,
        job,
        id=f"{scenario.__name__}-{job}",
        marks=[] if (scenario.__name__[0], job) in QUICK else pytest.mark.soak,
    )
    for scenario in scenarios.SCENARIOS
    if scenario not in scenarios.READ_REPLICAS
    for job in JOBS
]


def lasting_keys(cluster):
    """Those without a TTL on the living primaries, wherever a migration has left them."""
    script = """
        local keys = redis.call('KEYS', '*')
        return {keys, string.match(redis.call('INFO', 'keyspace'), 'expires=(%d+)') or '0'}
    """
    living = [each for each in cluster.servers if each.alive]
    primaries = [each for each in living if each.info("replication", "role") == "master"]
    replies = [each.call("EVAL", script, 0) for each in primaries]
    return sum(len(keys) - int(expiring) for keys, expiring in replies)


@pytest.mark.parametrize(("scenario", "job"), CASES)
async def test_every_selected_key_is_changed_and_no_other(stack, scenario, job):
    stage = Stage(stack, scenario)
    others = fill(stage.cluster, 100, b"other:%d")
    call, arguments = JOBS[job]
    async with ffscan.connect(stage.cluster.url) as client:
        done = await call(
            client,
            match="{*",
            count=100,
            on_progress=lambda progress: stage.after_page(progress.keys),
            **arguments,
        )
    assert (stage.played_out, done.complete) == (True, True)
    assert lasting_keys(stage.cluster) == len(others)
    assert stage.seen == stage.keys


async def test_writes_that_a_failover_undoes_are_made_again(new_cluster):
    cluster = new_cluster(replicas=True)
    fill(cluster, 600)
    cluster.settle()
    victim = cluster.primaries[0]
    cut_off(cluster.replicas[victim])

    def fail_over_once_empty(_):
        if victim.alive and not victim.call("DBSIZE"):
            victim.kill()
            cluster.replicas[victim].call("CLUSTER", "FAILOVER", "TAKEOVER")
            cluster.await_promotion(victim)

    async with ffscan.connect(cluster.url) as client:
        done = await ffscan.delete_keys(client, match="key:*", on_progress=fail_over_once_empty)
    assert done.complete
    assert everywhere(cluster, "DBSIZE") == [0, 0, 0]


async def test_keys_that_no_redirect_leads_to_leave_a_gap(new_cluster):
    cluster, slot = new_cluster(), key_slot("a")
    fill(cluster, 20, b"{a}%d")
    cluster.open_migration(slot, cluster.primaries[0])
    cluster.move_keys(slot, cluster.primaries[0], 10)
    cluster.owners[slot].call("CLUSTER", "SETSLOT", slot, "STABLE")
    async with ffscan.connect(cluster.url) as client:
        done = await ffscan.delete_keys(client, match="{a}*", patience=1)
    assert (done.changed, done.complete, list(done.state.gaps)) == (10, False, [slot])


async def test_a_write_whose_reply_is_lost_is_counted_once(new_server):
    """The server is frozen past the socket's timeout, and then runs what it had been sent."""
    server = new_server()
    keys, listed = fill(server, 10), []

    async def freeze(task_status):
        with server.frozen():
            task_status.started()
            await trio.sleep(0.8)

    async def note(progress):
        listed.extend(progress.keys)
        if progress.spent and not frozen:
            frozen.append(True)
            await nursery.start(freeze)

    frozen = []
    async with (
        ffscan.connect(f"{server.url}?socket_timeout=0.3") as client,
        trio.open_nursery() as nursery,
    ):
        done = await ffscan.delete_keys(client, match="key:*", limit=10_000, on_progress=note)
    assert server.calls("unlink") >= 20
    assert sorted(listed) == sorted(keys)
    assert (done.changed, done.spent, done.left_alone) == (10, 10, 0)
