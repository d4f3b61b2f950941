"""Collections whose items differ in size are measured, in short steps, and without being used."""

import pytest

import ffscan
from ffscan._io.router import Router
from ffscan._keyspace import sizes
from tests.io.test_acl import user
from tests.keyspace.test_stats import stats_of
from tests.scan.test_budget import leave_room, stock
from tests.support.running import cli

_FILL = """
local key, kind = KEYS[1], ARGV[1]
for at = 2, #ARGV, 2 do
  local padding = string.rep('x', ARGV[at + 1])
  for n = 1, tonumber(ARGV[at]) do
    local id = string.format('%d-%07d', at, n)
    if kind == 'list' then redis.call('RPUSH', key, padding)
    elseif kind == 'stream' then redis.call('XADD', key, '*', 'f', padding)
    elseif kind == 'hash' then redis.call('HSET', key, id, padding)
    elseif kind == 'set' then redis.call('SADD', key, id .. padding)
    else redis.call('ZADD', key, at, id .. padding) end
  end
end
"""
KINDS = "list", "stream", "hash", "set", "zset"
LIGHT, HEAVY = (2000, 100), (200, 100_000)


def fill(server, key, kind, *runs):
    """Each run is a number of items, and the bytes of each."""
    server.call("EVAL", _FILL, 1, key, kind, *(number for run in runs for number in run))


def exact(server, key):
    return server.call("MEMORY", "USAGE", key, "SAMPLES", 0)


def age(server, key):
    server.call("RESTORE", key, 0, server.call("DUMP", key), "REPLACE", "IDLETIME", 5000)


@pytest.mark.parametrize("runs", [(LIGHT, HEAVY), (HEAVY, LIGHT)], ids=["light", "heavy"])
@pytest.mark.parametrize("version", ["valkey", "redis6"])
async def test_uneven_collections_are_sized_exactly_and_stay_idle(new_server, version, runs):
    server = new_server(kind=version)
    for kind in KINDS:
        fill(server, kind, kind, *runs)
        age(server, kind)
    stats = await stats_of(server)
    assert {each.key: each.bytes for each in stats.biggest} == {
        kind.encode(): exact(server, kind) for kind in KINDS
    }
    assert {each.members for each in stats.biggest} == {2200 if version == "valkey" else None}
    assert [each for each in stats.biggest if each.is_estimate] == []
    assert min(server.call("OBJECT", "IDLETIME", kind) for kind in KINDS) >= 5000


@pytest.mark.parametrize("with_backup", [False, True])
async def test_larger_than_deletes_by_the_true_size(server, tmp_path, with_backup):
    fill(server, "looks small", "list", LIGHT, (30, 100_000))
    fill(server, "looks large", "list", (10, 100_000), LIGHT)
    fill(server, "looks huge", "zset", (30, 100_000), LIGHT)
    server.call("SET", "string", "x" * 3_000_000)
    options = {"backup": tmp_path / "backup"} if with_backup else {}
    async with ffscan.connect(server.url) as client:
        changes = await ffscan.delete_keys(
            client, where=ffscan.Where(larger_than=2_000_000), **options
        )
    assert changes.complete
    assert server.call("KEYS", "*") == [b"looks large"]


def test_scan_prints_the_true_size_and_names_an_estimate(new_server):
    server = new_server(kind="valkey")
    fill(server, "queue", "list", LIGHT, HEAVY)
    fill(server, "crowd", "set", (60_000, 1))
    result = cli("scan", server.url, "--with", "bytes")
    assert f"queue\t{exact(server, 'queue')}\n" in result.stdout
    assert "crowd is too big to measure" in result.stderr
    assert "queue" not in result.stderr


@pytest.mark.parametrize("version", ["valkey", "redis8"])
async def test_only_a_key_that_is_too_big_to_measure_is_an_estimate(new_server, version):
    server = new_server(kind=version)
    fill(server, "queue", "list", (200_000, 100), HEAVY)
    fill(server, "even", "hash", (200, 10_000))
    fill(server, "crowd", "zset", (60_000, 10))
    stats = await stats_of(user(server, "connect", "scan", "stats"))
    estimates = [each.key for each in stats.biggest if each.is_estimate]
    assert estimates == ([b"crowd"] if version == "valkey" else [])
    assert stats.estimated_keys == len(estimates)
    assert [each.members for each in stats.biggest] == [200_200, 60_000, 200]
    for each in stats.biggest:
        assert each.bytes == pytest.approx(exact(server, each.key), rel=0.02 * each.is_estimate)


async def test_members_are_not_counted_where_that_would_be_a_use(server):
    fill(server, "queue", "list", LIGHT)
    age(server, "queue")
    stats = await stats_of(user(server, "connect", "scan", "stats", "-client"))
    assert (stats.biggest[0].bytes, stats.biggest[0].members) == (exact(server, "queue"), None)
    assert server.call("OBJECT", "IDLETIME", "queue") >= 5000


async def test_a_string_is_asked_its_size_once(server):
    server.pipe(("SET", n, "x" * 5000) for n in range(100))
    await stats_of(server)
    assert server.calls("memory|usage") + server.calls("memory") == 100 + 1  # And one probe.


async def test_no_round_trip_or_script_measures_more_than_its_share(server, monkeypatch):
    for n in range(12):
        fill(server, f"set:{n}", "set", (10_000, 1))
    named = []
    send = Router.send_packed

    async def note_and_send(router, key, packed, count):
        if b"EVAL" in packed or b"%d" % sizes.MOST_ITEMS in packed:
            named.append(packed.count(b"set:"))
        return await send(router, key, packed, count)

    monkeypatch.setattr(Router, "send_packed", note_and_send)
    async with ffscan.connect(server.url) as client:
        await ffscan.delete_keys(client, where=ffscan.Where(larger_than=1000))
    assert server.call("DBSIZE") == 0
    assert 0 < max(named) * 10_000 <= sizes.MOST_ITEMS


async def test_an_estimate_never_gets_a_smaller_key_deleted(new_server, caplog):
    server = new_server(kind="valkey")
    fill(server, "top-heavy", "zset", (100, 100_000), (100_000, 1))
    limit = exact(server, "top-heavy")
    fill(server, "large", "zset", (50_000, 500))
    async with ffscan.connect(server.url) as client:
        await ffscan.delete_keys(client, where=ffscan.Where(larger_than=limit))
    assert server.call("KEYS", "*") == [b"top-heavy"]
    assert "top-heavy is left alone" in caplog.text


async def test_a_full_server_gets_no_command_just_to_count_members(new_server):
    """Its first use would take memory, and so evict keys."""
    server = new_server(kind="valkey")
    fill(server, "queue", "list", LIGHT)
    stock(server, 1500)
    leave_room(server, 10_000)
    stats = await stats_of(server)
    assert (stats.biggest[0].bytes, stats.biggest[0].members) == (exact(server, "queue"), None)
    assert server.calls("llen") + server.calls("client|no-touch") == 0
    server.call("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert (await stats_of(server)).biggest[0].members == 2000
