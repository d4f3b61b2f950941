"""No key is changed unless the backup holds it, and a restore brings back what was there."""

import errno
import functools
import os
import signal
import subprocess

import pytest
import trio

import ffscan
from ffscan._io.client import open_client
from ffscan._io.endpoint import parse_endpoint
from ffscan._jobs.backup.file import BackupFile, open_backup
from ffscan._jobs.backup.format import HEADER_SIZE, records_in, sound_blocks
from ffscan.state import key_slot
from ffscan.testing import Fault, SimulatedCluster
from tests.faults import scenarios
from tests.io.test_acl import user
from tests.keyspace.test_cleaning import run, store_idle
from tests.support import keyspace, running
from tests.support.running import cli
from tests.support.servers import KINDS, everywhere, fill, wait_until

LATER = 4_000_000_000_123
delete = functools.partial(run, ffscan.delete_keys, all_keys=True)
expire = functools.partial(run, ffscan.expire_keys, all_keys=True, ttl=500)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.ffb"


@pytest.fixture
def after_saving(monkeypatch):
    """Sets what the application does between each dump and its write."""

    def install(action):
        async def add(*arguments, real=BackupFile.add):
            await real(*arguments)
            action()

        monkeypatch.setattr(BackupFile, "add", add)

    return install


async def restore(deployment, file, **arguments):
    async with ffscan.connect(getattr(deployment, "url", deployment)) as client:
        return await ffscan.restore_keys(client, file, **arguments)


def saved_keys(file):
    with file.open("rb") as stream:
        id = int.from_bytes(stream.read(24)[16:])
        return [r[2] for _, data in sound_blocks(stream, id, HEADER_SIZE) for r in records_in(data)]


def size(deployment):
    return sum(everywhere(deployment, "DBSIZE"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", ["server", pytest.param("cluster", marks=pytest.mark.soak)])
async def test_every_type_and_expiry_comes_back(request, shape, kind, file, tmp_path):
    it = request.getfixturevalue(f"new_{shape}")(kind=kind)
    fill(it, 300)
    it.call("SADD", "set", *(f"member {i}" for i in range(600)), 7, 70_000, "x" * 500)
    it.call("HSET", "hash", "a", 1, "b", 2)
    it.call("ZADD", "zset", 1.5, "a")
    it.call("XADD", "stream", "1-1", "a", 1)
    if shape == "server":
        it.call("XGROUP", "CREATE", "stream", "group", 0)
    it.call("PEXPIREAT", "zset", LATER)
    if has_field_ttls := kind in ("valkey", "redis8"):
        it.call("HPEXPIREAT", "hash", LATER, "FIELDS", 1, "a")
    before = keyspace.dump(it)

    await expire(it, backup=tmp_path / "ttls")
    done, listed = await delete(it, backup=file)
    assert (done.complete, size(it), sorted(saved_keys(file))) == (True, 0, sorted(listed))
    assert file.stat().st_mode & 0o777 == 0o600
    assert ((await restore(it, file, dry_run=True)).restored, size(it)) == (304, 0)
    assert await restore(it, file) == ffscan.Restored(restored=304)
    assert await restore(it, file) == ffscan.Restored(same=304)
    assert 0 < it.call("TTL", "set") <= 500
    assert await restore(it, tmp_path / "ttls") == ffscan.Restored(restored=304)
    assert (keyspace.dump(it), it.call("TTL", "set")) == (before, -1)
    assert it.call("TTL", "zset") > 10**6
    if kind != "redis6":
        assert it.call("PEXPIRETIME", "zset") == LATER
    if has_field_ttls:
        assert it.call("HPEXPIRETIME", "hash", "FIELDS", 2, "a", "b") == [LATER, -1]
    if shape == "server":
        assert b"group" in it.call("XINFO", "GROUPS", "stream")[0]


@pytest.mark.parametrize("write", [("SET", "key:0", "new"), ("PEXPIREAT", "key:0", LATER)])
async def test_a_key_written_after_its_dump_is_saved_again(server, file, after_saving, write):
    fill(server, 3)
    writes = [write]
    after_saving(lambda: writes and server.call(*writes.pop()))
    await delete(server, backup=file)
    assert (size(server), saved_keys(file).count(b"key:0")) == (0, 2)
    assert await restore(server, file) == ffscan.Restored(restored=3)
    assert server.call("GET", "key:0") == b"new" or server.call("TTL", "key:0") > 0


async def test_restless_and_large_keys_are_named_and_left_for_a_resume(server, file, after_saving):
    server.call("SET", "counter", 0)
    server.call("RPUSH", "list", *["x" * 50] * 2000, *[os.urandom(20_000) for _ in range(50)])
    restless = [("INCR", "counter")]
    after_saving(lambda: server.pipe(restless))
    done, _ = await delete(server, backup=file, max_key_size=800_000)
    assert (done.complete, set(done.unsaved), size(server)) == (False, {b"counter", b"list"}, 2)
    restless[0] = ("PING",)
    with pytest.raises(ffscan.ConfigError, match="has a backup"):
        await delete(server, resume=done)
    done, _ = await delete(server, backup=file, resume=done)
    assert (done.complete, size(server)) == (True, 0)


async def test_large_values_go_in_several_calls_with_the_least_acl(deployment, file):
    deployment.pipe(("SET", f"k{i}", os.urandom(400_000)) for i in range(12))
    await delete(user(deployment, "connect", "scan", "delete", "backup"), backup=file)
    assert size(deployment) == 0
    assert (await restore(user(deployment, "connect", "restore"), file)).restored == 12


async def test_idle_keys_go_where_a_dump_is_a_use_unless_read_since(new_server, file, monkeypatch):
    server, where = new_server(kind="redis7"), ffscan.Where(idle_for=99, trust_idle_times=True)
    store_idle(server, ["idle", "read"])

    async def add(*arguments, real=BackupFile.add):
        await real(*arguments)
        await trio.sleep(2.3)
        server.call("GET", "read")

    with pytest.raises(ffscan.ConfigError, match="--no-backup"):
        await delete(server, where=where)
    monkeypatch.setattr(BackupFile, "add", add)
    assert (await delete(server, where=where, backup=file))[1] == [b"idle"]


async def test_a_full_disk_stops_the_job_before_the_write(server, file, after_saving, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill(server, 30)
    after_saving(lambda: monkeypatch.setattr(os, "fsync", refuse))
    with pytest.raises(ffscan.Error, match="No space left"):
        await delete(server, backup=file, limit=100)
    assert size(server) == 29


async def test_restore_spares_newer_keys_and_counts_expired_ones(server, file):
    fill(server, 4)
    server.call("PEXPIRE", "key:1", 400)
    await delete(server, backup=file)
    server.call("SET", "key:0", "newer")
    await trio.sleep(0.4)
    done = await restore(server, file, exclude="key:3")
    assert done == ffscan.Restored(restored=1, newer=1, expired=1)
    assert server.call("GET", "key:0") == b"newer"
    assert (await restore(server, file, match="key:0", replace=True)).restored == 1
    with pytest.raises(ffscan.ConfigError, match="is of database 0"):
        await restore(server.url + "/1", file)


async def test_restore_stops_before_a_server_would_evict(new_server, file):
    server = new_server("--maxmemory-policy", "allkeys-lru")
    server.pipe(("SET", f"k{i}", "x" * 50_000) for i in range(100))
    await delete(server, backup=file)
    server.call("CONFIG", "SET", "maxmemory", int(server.info("memory", "used_memory")) + 3_500_000)
    with pytest.raises(ffscan.ServerError, match="make room"):
        await restore(server, file)
    assert server.info("stats", "evicted_keys") == "0"


async def test_a_server_that_cannot_read_the_values_is_an_error(new_server, file):
    fill(newer := new_server(kind="redis8"), 2)
    await delete(newer, backup=file)
    with pytest.raises(ffscan.Error, match="cannot read the values of 2 keys"):
        await restore(new_server(kind="redis6"), file)


@pytest.mark.parametrize(("harm", "left"), [(3, 5), (40, 4), (70, 4), (-1, 4), ("cut", 4)])
async def test_what_is_sound_in_a_damaged_file_is_restored(server, file, harm, left):
    fill(server, 5)
    await delete(server, backup=file, limit=100)
    data = bytearray(file.read_bytes())
    if harm == "cut":
        del data[-5:]
    else:
        data[harm] ^= 1
    file.write_bytes(data)
    with pytest.raises(ffscan.Error, match="damaged or cut short"):
        await restore(server, file)
    assert size(server) == left


async def test_a_torn_write_is_harmless_and_no_other_file_is_touched(server, file, tmp_path):
    fill(server, 5)
    done, _ = await delete(server, backup=file, limit=2)
    file.write_bytes(file.read_bytes() + file.read_bytes()[HEADER_SIZE:][:30])
    assert (await restore(server, file, dry_run=True)).restored == 2
    (other := tmp_path / "notes").write_text("notes")
    for path, resume in (file, None), (other, None), (other, done), (tmp_path / "gone", done):
        with pytest.raises(ffscan.ConfigError, match=path.name):
            await delete(server, backup=path, resume=resume)
    with open_backup(file, done.backup_id), pytest.raises(ffscan.ConfigError, match="in use"):
        await delete(server, backup=file, resume=done)
    await delete(server, backup=file, resume=done)
    assert ((await restore(server, file)).restored, other.read_text()) == (5, "notes")


def test_each_cycle_has_a_file_of_its_own_and_an_old_job_says_what_to_add(server, tmp_path):
    config = tmp_path / "ffscan.toml"
    config.write_text(f'url = "{server.url}"\n[[scanners]]\nkind = "delete"\nidle_for = "1s"\n')
    report = running.run(server, *ffscan.load_config(config).scanners)["delete"]
    assert "backup = false" in str(report.errors[0])
    config.write_text(
        config.read_text().replace('idle_for = "1s"', 'match = "k*"\nbackup = "a.ffb"')
    )
    for count in 1, 0, 2:
        if count:
            fill(server, count)
        running.run(server, *ffscan.load_config(config).scanners)
    assert sorted(len(saved_keys(each)) for each in tmp_path.glob("a-*.ffb")) == [1, 2]


def test_the_commands_lose_nothing_to_a_kill(cluster, file, tmp_path):
    keys = fill(cluster, 3000)
    job = "delete", cluster.url, "--match=key:*", "--checkpoint", tmp_path / "job"
    assert (cli(*job, "--backup", file).returncode, file.exists()) == (0, False)
    with running.started(
        *job, "--yes", "--backup", file, "--keys-per-second=2000", stdout=subprocess.DEVNULL
    ) as process:
        wait_until(lambda: size(cluster) < 2800, "some keys to go")
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert "--backup" in cli(*job, "--yes").stderr
    assert (cli(*job, "--yes", "--backup", file).returncode, size(cluster)) == (0, 0)
    result = cli("restore", file, "--yes", env={"FFSCAN_URL": cluster.url}, text=False)
    assert (result.returncode, sorted(result.stdout.split())) == (0, sorted(keys))
    assert size(cluster) == len(keys)


@pytest.mark.parametrize("seed", range(12))
def test_the_promise_holds_through_lost_writes_and_lost_replies(seed, file, monkeypatch):
    async def at_once(work, *arguments):
        return work(*arguments)  # The mock clock would run on while a thread works.

    monkeypatch.setattr(trio.to_thread, "run_sync", at_once)
    # Both at once would make the cluster itself lose keys.
    kinds = "lag_replica", "lose_connection", "fail_over_losing_writes", "lose_connection"
    if seed % 2:
        kinds = "open_migration", "move_keys", "lose_connection", "fail_over", "finish_migration"
    values = {b"key:%d" % i: b"value %d" % i for i in range(30)}
    faults = [Fault(kind, after=3 + seed, choice=seed) for kind in kinds * 2]
    cluster = SimulatedCluster(keys=values, faults=faults, seed=seed)

    def check(_):
        assert values.keys() - cluster.keys <= set(saved_keys(file))

    async def there_and_back(client):
        done = await ffscan.delete_keys(client, all_keys=True, backup=file, on_progress=check)
        assert (done.complete, cluster.keys) == (True, set())
        await ffscan.restore_keys(client, file)
        cluster.heal()

    cluster.run(there_and_back)
    assert cluster.keys == values.keys()


@pytest.mark.soak
@pytest.mark.parametrize(
    "scenario", [each for each in scenarios.SCENARIOS if each not in scenarios.READ_REPLICAS]
)
async def test_the_backup_holds_every_key_while_slots_move_and_primaries_die(stack, scenario, file):
    stage = scenarios.Stage(stack, scenario)
    async with ffscan.connect(stage.cluster.url) as client:
        done = await ffscan.delete_keys(
            client,
            match="{*",
            count=100,
            backup=file,
            on_progress=lambda it: stage.after_page(it.keys),
        )
        assert (stage.played_out, done.complete) == (True, True)
        assert set(saved_keys(file)) == stage.keys
        assert await ffscan.restore_keys(client, file) == ffscan.Restored(restored=len(stage.keys))


async def test_an_expiry_comes_back_to_a_set_that_is_dumped_in_another_order(new_server, file):
    server = new_server()
    for key in "same", "other":
        server.call("SADD", key, *(f"member {i}" for i in range(600)), 7, 70_000, "x" * 500)
    await expire(server, backup=file)
    server.pipe([("SREM", "other", "member 1"), ("SADD", "other", "member x"), ("SAVE",)])
    server.restart()
    assert await restore(server, file) == ffscan.Restored(restored=1, newer=1)
    assert (server.call("TTL", "same"), server.call("TTL", "other") > 0) == (-1, True)


async def test_a_write_that_the_server_refuses_is_an_error(deployment, file):
    fill(deployment, 9)
    await delete(deployment, backup=file)
    with pytest.raises(ffscan.ServerError, match=r"(?i)\+restore|run this command"):
        await restore(user(deployment, "connect", "restore", "-restore"), file)


async def test_undoing_an_expire_never_shortens_a_life(server, file):
    server.pipe(("SET", key, 1, "EX", 9000) for key in ("plain", "kept", "renewed"))
    await expire(server, backup=file)
    server.pipe([("PERSIST", "kept"), ("EXPIRE", "renewed", 99_000)])
    for dry_run in True, False:
        assert await restore(server, file, dry_run=dry_run) == ffscan.Restored(restored=1, newer=2)
    assert (server.call("TTL", "kept"), server.call("TTL", "renewed") > 9000) == (-1, True)


async def test_restore_points_out_patterns_that_are_no_globs(server, file, caplog):
    fill(server, 3)
    await delete(server, backup=file)
    with pytest.raises(ffscan.ConfigError, match="may not spare"):
        await restore(server, file, exclude="^key:1")
    await restore(server, file, match="^key:")
    assert (size(server), "try 'key:*'" in caplog.text) == (0, True)


async def test_a_preview_leaves_out_the_keys_that_are_too_large_to_save(server, file):
    server.pipe([("SET", "small", 1), ("SET", "large", "x" * 5000)])
    done, listed = await delete(server, backup=file, max_key_size=1000, dry_run=True)
    assert (listed, done.unsaved, done.complete) == ([b"small"], (b"large",), False)


async def test_looking_at_a_full_server_makes_it_evict_nothing(new_server, file):
    server = new_server("--maxmemory-policy", "allkeys-lru")
    fill(server, 3000, b"k" * 200 + b"%d")
    server.call("SET", "large", os.urandom(2_000_000))
    await delete(server, backup=file)
    fill(server, 3000)
    server.call("CONFIG", "SET", "maxmemory", int(server.info("memory", "used_memory")) + 300_000)
    assert (await restore(server, file, dry_run=True)).restored == 3001
    with pytest.raises(ffscan.ServerError, match="make room"):
        await restore(server, file)
    assert server.info("stats", "evicted_keys") == "0"


async def test_restore_follows_a_reshard_but_not_to_a_full_node(new_cluster, file, caplog):
    cluster, slot = new_cluster("--maxmemory-policy", "allkeys-lru"), key_slot("a")
    cluster.pipe(("SET", f"{{a}}{i}", "x" * 50_000) for i in range(40))
    await delete(cluster, backup=file)
    target = next(each for each in cluster.primaries if each is not cluster.owners[slot])
    cluster.open_migration(slot, target)
    target.call("CONFIG", "SET", "maxmemory", int(target.info("memory", "used_memory")) + 900_000)
    with pytest.raises(ffscan.ServerError, match=f"{target.address} is so near"):
        await restore(cluster, file)
    assert (size(cluster), target.info("stats", "evicted_keys")) == (0, "0")
    target.call("CONFIG", "SET", "maxmemory", 0)

    def finish(_):
        if cluster.owners[slot] is not target:
            cluster.finish_migration(slot, target)

    done = await restore(cluster, file, on_progress=finish)
    assert (done, size(cluster)) == (ffscan.Restored(restored=40), 40)
    assert "again" not in caplog.text


@pytest.mark.soak
async def test_after_a_failover_only_its_slots_are_restored_again(new_cluster, file):
    cluster = new_cluster(replicas=True)
    fill(cluster, 30)
    await delete(cluster, backup=file)
    deposed = cluster.primaries[0]
    elsewhere = next(k for i in range(30) if cluster.owners[key_slot(k := f"key:{i}")] != deposed)

    def fail_over_at_the_end(progress):
        if progress.restored == 30 and deposed in cluster.primaries:
            cluster.call("SET", elsewhere, "newer")
            cluster.fail_over(deposed)

    done = await restore(cluster, file, replace=True, on_progress=fail_over_at_the_end)
    assert (done, cluster.call("GET", elsewhere)) == (ffscan.Restored(restored=30), b"newer")


async def test_a_demotion_is_understood_on_redis_6_and_a_replica_is_refused(new_server, file):
    fill(server := new_server(kind="redis6"), 9)
    await delete(server, backup=file, limit=100)  # That makes a chunk of each key.

    def demote(_):
        server.call("REPLICAOF", "127.0.0.1", silent.port)

    silent, endpoint = new_server(kind="redis6"), parse_endpoint(server.url)
    server.call("CONFIG", "SET", "maxmemory", "1gb")  # The chunks then go one by one.
    with silent.frozen():
        async with open_client(endpoint, 0.1) as client:
            with pytest.raises(
                ffscan.ServerError, match=r"is now a replica|connect to the primary"
            ):
                await ffscan.restore_keys(client, file, patience=0.1, on_progress=demote)
        with pytest.raises(ffscan.ServerError, match="is a replica and takes no writes"):
            await restore(server, file)
