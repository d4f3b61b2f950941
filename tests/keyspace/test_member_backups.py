"""A restore puts pruned members back, and overwrites nothing that the application wrote since."""

import json

import pytest
import trio

from ffscan._jobs.backup.file import open_backup
from ffscan._jobs.backup.members import Removal, save_members
from ffscan._jobs.backup.result import Restored
from tests.keyspace.test_backups import LATER, restore
from tests.support.running import cli, on_terminal

EVERY_TYPE = [
    Removal(b"set", "set", LATER, [b"a", b"\xff\t\0", b""]),
    Removal(b"zset", "zset", 0, [b"a", b"b"], [b"0.10000000000000001", b"-inf"]),
    Removal(b"hash", "hash", LATER, [b"a", b"b"], [b"\0\xfe", b""]),
]


@pytest.fixture
def saved(tmp_path):
    """Makes a backup that has a block for each removal."""

    async def save(*removals):
        with open_backup(tmp_path / "members.ffb") as file:
            for each in removals:
                await save_members(file, 0, [each])
        return file.path

    return save


async def test_members_come_back_with_their_scores_values_and_expiry(deployment, saved):
    file, call = await saved(*EVERY_TYPE), deployment.call
    assert (await restore(deployment, file, dry_run=True)).restored == 7
    assert [call("EXISTS", each.index) for each in EVERY_TYPE] == [0, 0, 0]
    assert await restore(deployment, file) == Restored(of_members=True, restored=7)
    assert set(call("SMEMBERS", "set")) == {b"a", b"\xff\t\0", b""}
    assert [float(call("ZSCORE", "zset", each)) for each in "ab"] == [0.1, float("-inf")]
    assert call("HMGET", "hash", "a", "b") == [b"\0\xfe", b""]
    assert [call("PTTL", each.index) > 10**11 for each in EVERY_TYPE] == [True, False, True]
    assert await restore(deployment, file) == Restored(of_members=True, same=7)


async def test_newer_scores_and_values_stay_unless_replaced_and_the_expiry_always(server, saved):
    file = await saved(*EVERY_TYPE[1:])
    server.pipe([("ZADD", "zset", 5, "a"), ("EXPIRE", "zset", 500), ("HSET", "hash", "a", "new")])

    def present():
        return float(server.call("ZSCORE", "zset", "a")), server.call("HGET", "hash", "a")

    assert await restore(server, file) == Restored(of_members=True, restored=2, newer=2)
    assert present() == (5, b"new")
    assert (await restore(server, file, replace=True)).restored == 2
    assert present() == (0.1, b"\0\xfe")
    assert (server.call("TTL", "zset") > 400, server.call("TTL", "hash")) == (True, -1)


async def test_every_record_of_an_index_counts_and_its_last_expiry(server, saved):
    many = [b"%d" % n for n in range(20_000)]
    file = await saved(
        Removal(b"extended", "set", 1000, many),
        Removal(b"over", "set", 1000, [b"a"]),
        Removal(b"kept", "set", 1000, [b"a"]),
        Removal(b"extended", "set", LATER, [b"last"]),
    )
    server.call("SADD", "kept", "b")
    assert await restore(server, file) == Restored(of_members=True, restored=20_002, expired=1)
    assert [server.call("SCARD", key) for key in ("extended", "over", "kept")] == [20_001, 0, 2]
    assert server.call("PTTL", "extended") > 10**11


async def test_fields_get_their_ttls_back_and_never_come_back_without(new_server, saved):
    file = await saved(Removal(b"h", "hash", 0, [b"a", b"b", b"c"], [b"1"] * 3, [LATER, 0, 1000]))
    new, old = new_server(kind="redis8"), new_server(kind="redis6")
    assert await restore(new, file) == Restored(of_members=True, restored=2, expired=1)
    assert new.call("HPEXPIRETIME", "h", "FIELDS", 3, "a", "b", "c") == [LATER, -1, -2]
    result = cli("restore", old.url, file, "--yes")
    assert (result.returncode, old.call("HKEYS", "h")) == (1, [b"b"])
    assert "cannot read the values of 1 member" in result.stderr


def test_an_index_of_another_type_is_named_and_never_replaced(server, saved):
    file = trio.run(saved, *EVERY_TYPE)
    server.call("SET", "set", "precious")
    result = cli("restore", server.url, file, "--yes", "--replace", "--exclude", "hash")
    assert (result.returncode, result.stdout) == (3, "zset\ta\nzset\tb\n")
    assert result.stderr.count("set has another type now") == 1
    assert "2 members restored" in result.stderr
    assert (server.call("GET", "set"), server.call("EXISTS", "hash")) == (b"precious", 0)


def test_a_preview_lists_each_member_or_counts_them_by_family(server, saved):
    line = "restore", server.url, trio.run(saved, *EVERY_TYPE), "--match", "set"
    assert list(map(json.loads, cli(*line, "--format", "jsonl").stdout.splitlines())) == [
        {"key": "set", "member": "a"},
        {"key": "set", "member_base64": "/wkA"},
        {"key": "set", "member": ""},
    ]
    assert b"3 members of " in on_terminal(*line)
    assert server.call("DBSIZE") == 0
