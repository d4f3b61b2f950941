"""The conditions, columns, shards and job checkpoints of `ffscan scan`."""

import json

import pytest

import ffscan
from ffscan._keyspace.facts import read_facts
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.selector import open_selector
from ffscan._keyspace.walk import open_walk
from ffscan._scan.options import Options
from ffscan.state import key_slot
from tests.support.running import cli
from tests.support.servers import fill, wait_until

LFU = ("CONFIG", "SET", "maxmemory-policy", "allkeys-lfu")


def add_keys(deployment):
    deployment.pipe([("SET", "big", "x" * 5000), ("SET", "brief", "x", "EX", 1000)])
    deployment.call("RESTORE", "old", 0, deployment.call("DUMP", "brief"), "IDLETIME", 7200)


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--no-ttl", ["big", "old"]),
        ("--idle-for 1.5h --trust-idle-times", ["old"]),
        ("--larger-than 4KB", ["big"]),
        ("--idle-for 1h --trust-idle-times --larger-than 4KB", []),
    ],
)
def test_each_condition_narrows_the_scan(cluster, flags, keys):
    add_keys(cluster)
    result = cli("scan", cluster.url, *flags.split())
    assert (sorted(result.stdout.split()), result.returncode) == (keys, 0)


@pytest.mark.parametrize(
    ("style", "record"),
    [
        ("lines", '"a\\x09b"\tstring\t-1\t%d\n'),
        ("nul", '"a\\x09b"\tstring\t-1\t%d\0'),
        ("jsonl", '{"key": "a\\tb", "type": "string", "ttl": null, "bytes": %d}\n'),
    ],
)
def test_columns_in_every_format(server, style, record):
    server.call("SET", "a\tb", "x")
    result = cli("scan", server.url, "--with", "type, TTL,bytes", "--format", style)
    assert result.stdout == record % server.call("MEMORY", "USAGE", "a\tb")


def test_the_least_acl_is_enough_and_looking_touches_no_key(new_server):
    server = new_server()
    add_keys(server)
    grants = "+multi +exec +info +cluster|nodes +cluster|info +scan +type ~*"
    grants += " +pttl +memory|usage +object|idletime +object|refcount"
    server.call("ACL", "SETUSER", "looker", "on", ">pw", *grants.split())
    url = server.url.replace("//", "//looker:pw@")
    flags = [
        "--type",
        "string",
        "--idle-for",
        "1h",
        "--trust-idle-times",
        "--with",
        "type,ttl,bytes",
        "--format",
        "jsonl",
    ]
    assert json.loads(cli("scan", url, *flags).stdout)["key"] == "old"
    assert server.call("OBJECT", "IDLETIME", "old") >= 7200


def test_a_denied_condition_is_named_and_selects_nothing(new_server):
    server = new_server()
    add_keys(server)
    server.call("ACL", "SETUSER", "default", "-memory")
    result = cli("scan", server.url, "--larger-than", "1KB")
    assert (result.stdout, result.returncode) == ("", 1)
    assert "+memory" in result.stderr


def test_lfu_on_one_node_selects_nothing_anywhere(cluster, stack):
    add_keys(cluster)
    stack.callback(cluster.primaries[1].call, *LFU[:3], "noeviction")
    cluster.primaries[1].call(*LFU)
    result = cli("scan", cluster.url, "--idle-for", "1h")
    assert (result.stdout, result.returncode) == ("", 1)
    assert f"{cluster.primaries[1].address} has the maxmemory-policy allkeys-lfu" in result.stderr


async def test_lfu_that_is_switched_on_midway_stops_the_scan(new_server):
    server = new_server()
    fill(server, 2000)
    start, where = ffscan.ScanState.start(), ffscan.Where(idle_for=60, trust_idle_times=True)
    async with (
        ffscan.connect(server.url) as client,
        open_selector(client, Selection(where=where)) as selector,
        open_walk(selector, start, Options(count=10)) as batches,
    ):
        await anext(batches)
        server.call(*LFU)
        try:  # Whichever question meets the new policy first ends the scan.
            _ = [batch async for batch in batches]
            state, reason = batches.state, "".join(selector.unvouched)
        except ffscan.ScanError as error:
            state, reason = error.state, str(error)
    assert (state.complete, "lfu" in reason.lower()) == (False, True)


def test_a_fresh_key_with_a_shared_value_is_not_idle(new_server):
    server = new_server(kind="redis7")
    server.call("SET", "earlier", 7)
    wait_until(lambda: server.call("OBJECT", "IDLETIME", "earlier") >= 1, "the value to age")
    server.call("SET", "fresh", 7)
    result = cli("scan", server.url, "--idle-for", "1s")
    assert result.stdout == ""
    assert "shares between keys" in result.stderr


async def test_facts_follow_redirects_and_leave_out_what_is_gone(new_cluster):
    cluster = new_cluster()
    keys = [b"{b}1", b"{b}2", b"a", b"c"]
    cluster.pipe(("SET", key, "x") for key in keys)
    cluster.open_migration(key_slot("b"), cluster.primaries[2])
    cluster.move_keys(key_slot("b"), cluster.primaries[2], 1)
    async with ffscan.connect(cluster.url) as client:
        facts = await read_facts(client, [*keys, b"{b}gone"], ["type", "ttl", "bytes", "idle"])
    assert facts.keys == keys
    assert facts.ttls_ms == [-1] * 4


async def test_a_selection_goes_on_through_a_failover(new_cluster):
    cluster = new_cluster(replicas=True, node_timeout=500)
    fill(cluster, 3000)
    cluster.settle()
    start, where = ffscan.ScanState.start(), ffscan.Where(no_ttl=True)
    async with (
        ffscan.connect(cluster.url) as client,
        open_selector(client, Selection(where=where)) as selector,
        open_walk(selector, start, Options(count=20)) as batches,
    ):
        keys = (await anext(batches)).facts.keys
        cluster.primaries[1].kill()
        keys += [key async for batch in batches for key in batch.facts.keys]
    assert len(set(keys)) == 3000


def test_a_shard_counts_its_progress_from_zero():
    assert ffscan.ScanState.start(shard=(1, 3)).progress == 0


def test_shards_share_out_every_key_once(deployment):
    fill(deployment, 3000)
    shares = [cli("scan", deployment.url, "--shard", f"{i}/2").stdout.split() for i in range(2)]
    assert sorted(shares[0] + shares[1]) == sorted(f"key:{i}" for i in range(3000))
    assert max(map(key_slot, shares[0])) < 8192 <= min(map(key_slot, shares[1]))


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("--idle-for 1h --shard 0/2", "--idle-for 60m --trust-idle-times --shard 0/2", 0),
        ("--no-ttl", "", 2),
        ("", "--no-ttl", 2),
        ("--shard 0/2", "--shard 1/2", 2),
    ],
)
def test_a_checkpoint_opens_for_its_own_job_alone(server, tmp_path, first, second, status):
    command = ["scan", server.url, "--checkpoint", str(tmp_path / "checkpoint")]
    cli(*command, *first.split())
    result = cli(*command, *second.split())
    assert result.returncode == status
    assert ("another job" in result.stderr) == bool(status)
