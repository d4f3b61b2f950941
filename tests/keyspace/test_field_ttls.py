"""A hash whose fields all expire is a key that expires."""

import pytest

import ffscan
from tests.io.test_acl import user
from tests.keyspace.test_cleaning import keys_of, run
from tests.support.running import cli

NO_TTL = ffscan.Where(no_ttl=True)


def add_hash(deployment, key, *, expiring, lasting):
    fields = [f"f{number}" for number in range(expiring + lasting)]
    deployment.pipe(("HSET", key, field, 1) for field in fields)
    if expiring:
        deployment.pipe([("HEXPIRE", key, 3600, "FIELDS", expiring, *fields[:expiring])])


@pytest.fixture(params=["valkey", "redis8", "cluster"])
def hashes(request, new_server):
    is_cluster = request.param == "cluster"
    servers = request.getfixturevalue("cluster") if is_cluster else new_server(kind=request.param)
    add_hash(servers, "brief", expiring=1, lasting=0)
    add_hash(servers, "big and brief", expiring=1000, lasting=0)
    add_hash(servers, "mixed", expiring=1000, lasting=1)
    add_hash(servers, "plain", expiring=0, lasting=2)
    return servers


async def test_stats_and_delete_agree_on_which_hashes_last(hashes):
    url = user(hashes, "connect", "scan", "stats", "delete", "recheck", "fields")
    async with ffscan.connect(url) as client:
        assert (await ffscan.key_stats(client)).without_ttl == 2
    await run(ffscan.delete_keys, url, where=NO_TTL)
    assert keys_of(hashes) == {b"brief", b"big and brief"}


async def test_a_hash_that_gets_the_first_field_ttl_after_its_page_is_left_alone(server):
    add_hash(server, "late", expiring=0, lasting=1)
    done, _ = await run(
        ffscan.delete_keys,
        server,
        lambda: add_hash(server, "late", expiring=1, lasting=0),
        where=NO_TTL,
    )
    assert (done.left_alone, keys_of(server)) == (1, {b"late"})


async def test_field_ttls_are_seen_without_info(server):
    add_hash(server, "brief", expiring=1, lasting=0)
    done, _ = await run(ffscan.delete_keys, user(server, "+@all", "~*", "-info"), where=NO_TTL)
    assert (done.changed, done.complete) == (0, True)


def test_a_user_who_cannot_look_at_fields_deletes_nothing(server):
    add_hash(server, "brief", expiring=1, lasting=0)
    result = cli("delete", user(server, "+@all", "~*", "-hpttl"), "--no-ttl", "--yes")
    assert (result.returncode, keys_of(server)) == (1, {b"brief"})
    assert "+hpttl" in result.stderr


@pytest.mark.parametrize("kind", ["valkey", "redis7"])
async def test_a_server_without_field_ttls_is_asked_nothing_more(new_server, kind):
    server = new_server(kind=kind)
    add_hash(server, "plain", expiring=0, lasting=2)
    done, _ = await run(ffscan.delete_keys, server, where=NO_TTL)
    assert done.changed == 1
    assert [server.calls(each) for each in ("type", "hscan", "hpttl")] == [0, 0, 0]


async def test_looking_at_fields_is_no_use_of_the_hash(server):
    add_hash(server, "h", expiring=1, lasting=1)
    server.call("RESTORE", "h", 0, server.call("DUMP", "h"), "REPLACE", "IDLETIME", 5000)
    async with ffscan.connect(server.url) as client:
        await ffscan.key_stats(client)
    assert server.call("OBJECT", "IDLETIME", "h") >= 5000
