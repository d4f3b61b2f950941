"""No job says that it is complete while keys are out of its reach, or its writes have been lost."""

import concurrent.futures
import json
import socket

import pytest
import trio

import ffscan
from ffscan.state import key_slot
from tests.faults.scenarios import cut_off
from tests.support.running import cli
from tests.support.servers import HOST, Watched, everywhere, fill, wait_until

SLOT = key_slot("a")
READERS = {
    "stats": ("stats", "--format", "json"),
    "scan --no-ttl": ("scan", "--no-ttl"),
    "scan --with": ("scan", "--with", "ttl", "--format", "jsonl"),
    "delete": ("delete", "--no-ttl"),
    "expire": ("expire", "--all", "--ttl", "1h"),
}
"""Commands that look each key up, and write nothing."""


@pytest.fixture
def half_undone(new_cluster):
    """3,000 keys, of which 600 are on a node to which their slot's owner no longer redirects."""
    cluster = new_cluster()
    fill(cluster, 2000)
    fill(cluster, 1000, b"{a}%d")
    cluster.open_migration(SLOT, cluster.primaries[0])
    assert cluster.move_keys(SLOT, cluster.primaries[0], 600) == 600
    cluster.owners[SLOT].call("CLUSTER", "SETSLOT", SLOT, "STABLE")
    return cluster


def status_and_count(reader, cluster, patience):
    command, *flags = READERS[reader]
    result = cli(command, cluster.url, *flags, "--patience", patience)
    if command == "stats" and result.stdout:
        return result.returncode, json.loads(result.stdout)["keys"]
    return result.returncode, len(set(result.stdout.splitlines()))


def test_no_reader_succeeds_without_the_keys_of_a_migration_that_stays_half_undone(half_undone):
    with concurrent.futures.ThreadPoolExecutor(len(READERS)) as pool:
        results = pool.map(lambda reader: status_and_count(reader, half_undone, 2), READERS)
    for reader, (status, count) in zip(READERS, results, strict=True):
        assert count >= 2400, reader
        assert status != 0 or count == 3000, reader


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_counts_every_key_if_the_undoing_ends_in_time(half_undone, reader):
    owner = half_undone.owners[SLOT]

    def misses():
        return int(owner.info("stats", "keyspace_misses"))

    before = misses()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(status_and_count, reader, half_undone, 30)
        wait_until(lambda: misses() >= before + 600 or result.done(), "the keys to seem gone")
        concurrent.futures.wait([result], timeout=0.5)  # Time enough to finish without them.
        half_undone.undo_migration(SLOT, half_undone.primaries[0])
    assert result.result() == (0, 3000)


async def test_a_delete_behind_one_name_makes_up_for_what_the_old_primary_took(stack, monkeypatch):
    """The replica is promoted first. Only later does the name follow, and the primary step down."""
    pair = Watched(stack, sentinels=0)
    old, new = pair.primary, pair.replica
    fill(old, 4000)
    pair.settle()
    resolve, behind_the_name = socket.getaddrinfo, [old]
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, port, *rest, **named: resolve(
            HOST, behind_the_name[0].port if host == "localhost" else port, *rest, **named
        ),
    )

    async def fail_over():
        while old.call("DBSIZE") > 3500:
            await trio.sleep(0.01)
        new.call("REPLICAOF", "NO", "ONE")
        await trio.sleep(0.3)
        while old.call("DBSIZE") >= new.call("DBSIZE"):  # Some deletes must be lost.
            await trio.sleep(0.01)
        behind_the_name[0] = new
        old.call("REPLICAOF", HOST, new.port)

    url = f"redis://localhost:{old.port}"
    async with ffscan.connect(url) as client, trio.open_nursery() as nursery:
        nursery.start_soon(fail_over)
        done = await ffscan.delete_keys(client, match="key:*", keys_per_second=1500, count=100)
    assert (done.complete, new.call("DBSIZE")) == (True, 0)


@pytest.fixture
def lagging(new_cluster):
    """A cluster with 3,000 keys, whose first replica will hear of no further write."""
    cluster = new_cluster(replicas=True)
    fill(cluster, 3000)
    cluster.settle()
    cut_off(cluster.replicas[cluster.primaries[0]])
    return cluster


def lose_writes(cluster):
    victim = cluster.primaries[0]
    left = victim.call("DBSIZE")
    cluster.replicas[victim].call("CLUSTER", "FAILOVER", "TAKEOVER")
    assert cluster.await_promotion(victim).call("DBSIZE") > left
    cluster.agree_on_slots()


def test_a_finished_checkpoint_deletes_the_keys_that_a_failover_brought_back(lagging, tmp_path):
    line = "delete", lagging.url, "--match", "key:*", "--yes", "--checkpoint", tmp_path / "c"
    assert cli(*line).returncode == 0
    lose_writes(lagging)
    back = lagging.primaries[0].call("KEYS", "*")
    again = cli(*line)
    assert (again.returncode, everywhere(lagging, "DBSIZE")) == (0, [0, 0, 0])
    assert sorted(again.stdout.encode().split()) == sorted(back)
    assert "already complete" not in again.stderr


@pytest.mark.parametrize("limit", [2500, None], ids=["stopped", "finished"])
async def test_so_does_a_delete_that_is_resumed_from_a_bare_token(lagging, limit):
    async with ffscan.connect(lagging.url) as client:
        first = await ffscan.delete_keys(client, match="key:*", limit=limit, count=100)
    assert first.complete == (limit is None)
    lose_writes(lagging)
    async with ffscan.connect(lagging.url) as client:
        done = await ffscan.delete_keys(client, match="key:*", resume=first.state.to_token())
    assert (done.complete, everywhere(lagging, "DBSIZE")) == (True, [0, 0, 0])
