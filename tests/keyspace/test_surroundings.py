"""Jobs on a full server, in the wrong database, on a replica, or with another's checkpoint."""

import json
import re

import pytest

import ffscan
from tests.io.test_acl import user
from tests.keyspace.test_cleaning import keys_of, run, store_idle
from tests.keyspace.test_idle import replica_of
from tests.support.running import cli
from tests.support.servers import Watched, everywhere, fill


def limit_memory(server, *, spare):
    used = int(server.info("memory", "used_memory"))
    server.call("CONFIG", "SET", "maxmemory", used + spare)


@pytest.fixture
def volatile(new_server):
    server = new_server("--maxmemory-policy", "volatile-lru")
    fill(server, 2000)
    return server


def expire(deployment, *flags):
    url = getattr(deployment, "url", deployment)
    return cli("expire", url, "--match", "key:*", "--ttl", "30d", *flags)


def test_expire_on_a_full_server_that_would_evict_the_keys_needs_consent(volatile):
    limit_memory(volatile, spare=100_000)
    result = expire(volatile, "--yes")
    assert (result.returncode, volatile.calls("pexpire")) == (1, 0)
    assert "--allow-eviction" in result.stderr
    assert expire(volatile, "--yes", "--allow-eviction").returncode == 0


def test_with_room_to_spare_the_preview_says_that_keys_become_evictable(volatile):
    limit_memory(volatile, spare=100_000_000)
    result = expire(volatile)
    assert (result.returncode, "become evictable" in result.stderr) == (0, True)


async def test_expire_stops_when_the_server_fills_up(volatile):
    limit_memory(volatile, spare=100_000_000)

    def fill_up(progress):
        if progress.changed:
            limit_memory(volatile, spare=500_000)

    async with ffscan.connect(volatile.url) as client:
        with pytest.raises(ffscan.ServerError, match="is full"):
            await ffscan.expire_keys(client, match="key:*", ttl=99, count=100, on_progress=fill_up)
    assert volatile.calls("pexpire") < 200


def test_expire_needs_consent_where_the_policy_is_hidden(server):
    fill(server, 1)
    url = user(server, "+@all", "~*", "-info")
    assert "grant +info" in expire(url, "--yes").stderr
    assert expire(url, "--yes", "--allow-eviction").stdout == "key:0\n"


async def test_no_job_changes_an_idle_time_but_the_users_own_commands_do(deployment):
    store_idle(deployment, ["cold", "read"])
    deployment.call("SADD", "set", "member")
    (payload,) = deployment.pipe([("DUMP", "set")])
    deployment.pipe([("RESTORE", "set", 0, payload, "REPLACE", "IDLETIME", 5000)])
    async with ffscan.connect(deployment.url) as client:
        assert (await ffscan.expire_keys(client, match="cold", ttl=500)).changed == 1
        async with ffscan.scan_members(client, "set") as pages:
            assert [member async for page in pages for member in page.members] == [b"member"]
        await client.execute("GET", "read")
        idles = await client.pipeline(
            ("OBJECT", "IDLETIME", key) for key in ("cold", "set", "read")
        )
    assert [idle >= 5000 for idle in idles] == [True, True, False]


async def test_expire_leaves_idle_times_alone_on_the_one_connection_to_a_full_server(new_server):
    server = new_server("--maxmemory-policy", "allkeys-lru")
    keys = [f"cold:{number}" for number in range(100)]
    store_idle(server, keys)
    limit_memory(server, spare=700_000)
    await run(ffscan.expire_keys, server, match="cold:*", ttl=500)
    assert min(server.pipe(("OBJECT", "IDLETIME", key) for key in keys)) >= 5000


def test_expire_says_so_where_it_must_change_idle_times(new_server):
    server = new_server("--maxmemory-policy", "allkeys-lru", "--maxmemory", "1gb", kind="redis7")
    assert "will seem freshly used" in expire(server).stderr


async def test_a_job_counts_the_keys_that_were_evicted_while_it_ran(new_server):
    server = new_server("--maxmemory-policy", "allkeys-random")
    server.pipe(("SET", f"big:{number}", "x" * 10_000) for number in range(500))
    limit_memory(server, spare=-100_000)
    before = int(server.info("stats", "evicted_keys"))
    server.call("CONFIG", "SET", "maxmemory", 0)
    fill(server, 1)

    def squeeze():
        limit_memory(server, spare=-500_000)
        server.pipe([("PING",), ("CONFIG", "SET", "maxmemory", 0)])

    done, _ = await run(ffscan.delete_keys, server, squeeze, match="key:*")
    assert 0 < done.surroundings.evicted == int(server.info("stats", "evicted_keys")) - before
    assert f"evicted at least {done.surroundings.evicted} keys" in str(done.surroundings)


@pytest.mark.parametrize(
    "command",
    ["scan", "stats", "stats --format json", "delete --all --yes", "expire --all --ttl 1d"],
)
def test_every_summary_names_its_database_and_the_others_with_keys(server, command):
    server.pipe([("SELECT", 1), ("MSET", "a", 1, "b", 2), ("SELECT", 0)])
    result = cli(*command.split(), f"{server.url}/0")
    assert re.search("is database 0; database 1 holds 2 keys", result.stdout + result.stderr)
    if "json" in command:
        expected = {"db": 0, "other_dbs": {"1": 2}, "evicted": 0}
        assert json.loads(result.stdout)["surroundings"] == expected


def test_a_run_names_its_database_too(server, tmp_path):
    server.pipe([("SELECT", 1), ("SET", "a", 1), ("SELECT", 0)])
    config = tmp_path / "ffscan.toml"
    config.write_text('[[scanners]]\nkind = "delete"\nmatch = "a"\n')
    result = cli("run", server.url, "--config", config, "--once")
    assert "this is database 0; database 1 holds 1 key" in result.stderr


def test_a_replica_is_refused_before_anything_is_sent(new_server):
    primary = new_server()
    fill(primary, 5)
    replica = replica_of(primary, new_server)
    result = cli("delete", replica.url, "--match", "key:*", "--yes")
    assert (result.returncode, replica.calls("scan")) == (1, 0)
    assert f"use its primary, {primary.address}" in result.stderr
    result = cli("delete", user(replica, "+@all", "~*", "-info"), "--match", "key:*", "--yes")
    assert (result.returncode, replica.calls("scan")) == (1, 0)


@pytest.mark.parametrize("first", ["--max 3", "--max 1000"], ids=["unfinished", "finished"])
@pytest.mark.parametrize("elsewhere", ["another server", "another database"])
def test_a_checkpoint_is_refused_anywhere_else(server, new_server, tmp_path, first, elsewhere):
    fill(server, 10)
    job = "delete", "--match", "key:*", "--yes", "--checkpoint", tmp_path / "job"
    cli(*job, *first.split(), server.url)
    saved = (tmp_path / "job").read_text()
    other, db = (new_server(), 0) if elsewhere == "another server" else (server, 1)
    other.pipe([("SELECT", db), ("SET", "key:1", 1), ("SELECT", 0)])
    result = cli(*job, f"{other.url}/{db}")
    assert (result.returncode, result.stdout) == (2, "")
    assert json.loads((tmp_path / "job").read_text()) == json.loads(saved)


def test_a_checkpoint_outlasts_a_restart_and_follows_its_process(new_server, tmp_path):
    server = new_server()
    fill(server, 10)
    job = "delete", "--match", "key:*", "--yes", "--checkpoint", tmp_path / "job", "--max"
    cli(*job, 3, server.url)
    server.restart()
    assert len(cli(*job, 6, server.url).stdout.split()) == 3
    assert cli(*job, 10, server.url.replace("127.0.0.1", "localhost")).returncode == 0
    assert keys_of(server) == set()


def test_a_checkpoint_outlasts_a_failover_behind_sentinel(stack, tmp_path):
    watched = Watched(stack, sentinels=1)
    fill(watched, 10)
    job = "delete", watched.url, "--match", "key:*", "--yes", "--checkpoint", tmp_path / "job"
    cli(*job, "--max", 3)
    watched.settle()
    watched.fail_over()
    assert cli(*job).returncode == 0
    assert everywhere(watched.primary, "DBSIZE") == [0]


async def test_the_library_resumes_nowhere_else_either(server, new_server):
    other = new_server()
    fill(server, 10), fill(other, 10)
    begun, _ = await run(ffscan.delete_keys, server, match="key:*", limit=3)
    for resume in begun, begun.state.to_token():
        with pytest.raises(ffscan.TokenError, match="another server"):
            await run(ffscan.delete_keys, other, match="key:*", resume=resume)
    assert len(keys_of(other)) == 10


def test_an_emptied_checkpoint_does_not_reset_the_cap(server, tmp_path):
    fill(server, 10)
    job = "delete", server.url, "--all", "--yes", "--max", 3, "--checkpoint", tmp_path / "job"
    cli(*job)
    (tmp_path / "job").write_text("")
    result = cli(*job)
    assert (result.returncode, len(keys_of(server))) == (2, 7)
    assert "how much of --max is spent" in result.stderr
