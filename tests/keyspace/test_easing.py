"""A job that writes does not overrun a replica."""

import pytest
import trio

import ffscan
from tests.support.servers import fill, wait_until

KEYS = 30_000


@pytest.fixture
def pair(new_server):
    """A primary that drops a replica which is 1 MB behind, with 15 MB of names, and its replica."""
    primary = new_server("--client-output-buffer-limit", "replica 1mb 0 0")
    primary.call("CONFIG", "SET", "repl-backlog-size", "1mb")
    fill(primary, KEYS, b"k" * 500 + b"%d")
    replica = new_server("--replicaof", "127.0.0.1", primary.port)
    wait_until(lambda: "online" in (primary.info("replication", "slave0") or ""), "the first sync")
    primary.call("SET", "sign", 1)
    wait_until(lambda: replica.call("GET", "sign"), "the stream")
    return primary, replica


async def test_a_delete_waits_for_a_replica_that_is_behind_and_says_so(pair, caplog):
    primary, replica = pair
    async with ffscan.connect(primary.url) as client, trio.open_nursery() as nursery:
        with replica.frozen():
            nursery.start_soon(lambda: ffscan.delete_keys(client, match="k*"))
            while "easing off" not in caplog.text and nursery.child_tasks:
                await trio.sleep(0.05)
            assert primary.call("DBSIZE") > KEYS / 2
    wait_until(lambda: replica.call("DBSIZE") == 1, "the deletes")
    assert primary.info("stats", "sync_full") == "1"
    assert f"replica {replica.address} of {primary.address} is behind" in caplog.text


async def test_a_delete_goes_on_without_a_dead_replica(pair, caplog):
    primary, replica = pair
    async with ffscan.connect(primary.url) as client:
        with replica.frozen():
            done = await ffscan.delete_keys(client, match="k*", patience=0.5)
    assert (done.complete, done.changed) == (True, KEYS)
    assert caplog.text.count(f"going on without replica {replica.address}") == 1


async def test_a_healthy_replica_is_asked_to_confirm_and_is_not_polled(pair):
    """A WAIT that returns at once would leave the job to confirmations that come once a second."""
    primary, _ = pair
    async with ffscan.connect(primary.url) as client:
        done = await ffscan.delete_keys(client, match="k*0", count=2000)
    assert done.changed == KEYS / 10
    assert 0 < primary.calls("wait") <= 40
