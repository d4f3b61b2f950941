"""A look at keys on two real deployments."""

import contextlib
import itertools
import time

import pytest
import trio

import ffscan
from ffscan._jobs.compare.values import Sides, look
from tests.support.servers import Server

TIGHT = [
    word
    for name in ("hash-max-ziplist-entries", "zset-max-ziplist-entries", "set-max-intset-entries")
    for word in (f"--{name}", 0)
] + ["--list-max-ziplist-size", 2, "--rdbcompression", "no", "--stream-node-max-entries", 2]
"""Options with which small values take the encodings of large ones."""


@pytest.fixture(scope="module")
def sources():
    """Makes a server of each kind, with each set of options, once."""
    with contextlib.ExitStack() as stack:
        made = {}

        def source(kind, *options):
            if (kind, options) not in made:
                made[kind, options] = Server(stack, *options, kind=kind)
            made[kind, options].reset()
            return made[kind, options]

        yield source


@contextlib.asynccontextmanager
async def sides_of(first, second, tolerance=5, **options):
    urls = [getattr(each, "url", each) for each in (first, second)]
    async with ffscan.connect(urls[0]) as one, ffscan.connect(urls[1]) as other:
        yield await Sides.begin(one, other, tolerance=tolerance, **options)


async def differences(first, second, keys, **options):
    async with sides_of(first, second, **options) as sides:
        return {each.key: (each.kind, each.detail) for each in await look(sides, list(keys))}


def filling(key, type, count=5):
    """The commands that make a key of so many items."""
    items = [b"secret%020d" % i for i in range(count)]
    match type:
        case "string":
            return [("SET", key, b"".join(items))]
        case "list" | "set":
            return [("RPUSH" if type == "list" else "SADD", key, *items)]
        case "hash":
            return [("HSET", key, *[w for i, each in enumerate(items) for w in (f"f{i}", each)])]
        case "zset":
            return [("ZADD", key, *[w for i, each in enumerate(items) for w in (i / 10, each)])]
    return [
        *[("XADD", key, f"{i + 1}-0", "f", each) for i, each in enumerate(items)],
        ("XGROUP", "CREATE", key, "g", 0),
        ("XREADGROUP", "GROUP", "g", "c", "COUNT", count - 1, "STREAMS", key, ">"),
    ]


def changes(count):
    """The type of a key of so many items, a command that changes it, and how that is described."""
    member, last = b"secret%020d" % 3, count - 1
    return [
        ("string", ("SETRANGE", ..., last * 26, "x"), f"byte {last * 26} differs"),
        ("string", ("APPEND", ..., "x"), f"{count * 26:,} bytes against {count * 26 + 1:,}"),
        ("list", ("LSET", ..., last, "x"), f"item {last} differs"),
        ("list", ("RPOP", ...), f"{count:,} items against {last:,}"),
        ("set", ("SREM", ..., member), "a member is only on the first"),
        ("set", ("SADD", ..., ""), "a member is only on the second"),
        ("hash", ("HSET", ..., "f3", ""), "field 'f3' differs"),
        ("hash", ("HSET", ..., "new\n", ""), "field 'new\\n' is only on the second"),
        ("zset", ("ZADD", ..., "0.30000000000000004", member), "a member has another score"),
        ("zset", ("ZADD", ..., 0, "x"), "a member is only on the second"),
        ("stream", ("XDEL", ..., f"{last}-0"), f"entry {last}-0 is only on the first"),
        ("stream", ("XSETID", ..., "99999-0"), f"last id {count}-0 against 99999-0"),
        ("stream", ("XGROUP", "CREATE", ..., "h", 0), "group 'h' is only on the second"),
        ("stream", ("XGROUP", "SETID", ..., "g", 0), "group 'g' has read up to another id"),
        ("stream", ("XACK", ..., "g", f"{last}-0"), "group 'g' has other pending entries"),
        ("stream", ("XCLAIM", ..., "g", "d", 0, "2-0"), "group 'g' has other pending entries"),
    ]


async def check_every_change(first, second, count=5, urls=None):
    cases = {b"key:%d" % i: case for i, case in enumerate(changes(count))}
    for side in first, second:
        side.pipe(each for key, (type, *_) in cases.items() for each in filling(key, type, count))
    urls = urls or (first, second)
    assert await differences(*urls, cases) == {}
    second.pipe([key if w is ... else w for w in words] for key, (_, words, _) in cases.items())
    async with sides_of(*urls) as sides:
        once, again = [{o.key: o for o in await look(sides, list(cases))} for _ in range(2)]
    assert {key: (each.kind, each.detail) for key, each in once.items()} == {
        key: ("value", detail) for key, (*_, detail) in cases.items()
    }
    assert all(again[key].first.digest == once[key].first.digest for key in cases)
    assert "secret" not in repr(once)


def reader(server, *rules):
    grants = "+@read", "+@connection", "+info", "+cluster", *rules
    server.call("ACL", "SETUSER", "reader", "on", ">pw", "~*", *grants)
    return f"redis://reader:pw@{server.address}"


@pytest.mark.parametrize("options", [(), TIGHT], ids=["usual", "tight"])
@pytest.mark.parametrize("kind", ["redis6", "redis7", "redis8", "valkey"])
async def test_encodings_make_no_difference_and_every_change_does(sources, server, kind, options):
    await check_every_change(sources(kind, *options), server)


async def test_keys_are_found_on_any_node_of_a_cluster(sources, cluster):
    source = sources("redis6")
    keys = [b"%d" % i for i in range(60)]
    for key, type in zip(keys, itertools.cycle(["string", "hash", "zset", "list", "set"])):
        source.pipe(filling(key, type))
    async with ffscan.connect(cluster.url) as client:
        types = itertools.cycle(["string", "hash", "zset", "list", "set"])
        await client.pipeline(filling(key, next(types))[0] for key in keys)
        await client.pipeline([("DEL", "1"), ("SET", "2", "x"), ("SET", "new", "x")])
        await client.execute("EXPIRE", "3", 100)
    found = await differences(source, cluster, [*keys, b"new", b"never"])
    assert {key: kind for key, (kind, _) in found.items()} == {
        b"1": "missing",
        b"2": "type",
        b"3": "ttl",
        b"new": "extra",
        b"never": "gone",
    }
    assert found[b"2"][1] == "zset against string"
    names = await differences(cluster, source, keys, names_only=True)
    assert names == {b"1": ("extra", "")}


async def test_large_keys_are_compared_in_pieces(sources, server, monkeypatch):
    monkeypatch.setattr("ffscan._jobs.compare.values.sides._MOST_BYTES", 4096)
    await check_every_change(sources("redis6"), server, count=400)
    assert not any(map(server.calls, ["dump", "get", "hgetall", "smembers", "zrange"]))


async def test_a_key_that_starts_with_small_items_is_not_read_whole(sources, server):
    source = sources("redis7")
    for side in source, server:
        side.call("RPUSH", "queue", *range(200_000))
        side.call("RPUSH", "queue", *[b"x" * 100_000] * 20)
    server.call("LSET", "queue", -1, "y")
    assert await differences(source, server, [b"queue"]) == {
        b"queue": ("value", "item 200019 differs")
    }
    assert source.calls("dump") == server.calls("dump") == 0


@pytest.mark.parametrize("denied", [["-dump"], ["-memory"], ["-dump", "-memory"]], ids=str)
async def test_a_reader_needs_neither_dump_nor_memory(sources, server, denied):
    source = sources("redis6")
    await check_every_change(source, server, urls=[reader(s, *denied) for s in (source, server)])


async def test_a_denied_key_is_an_error_and_never_the_same(sources, server):
    source = sources("valkey")
    for side in source, server:
        side.call("MSET", "a", 1, "b", 1)
    with pytest.raises(ffscan.AccessError, match="such as b"):
        await differences(source, reader(server, "resetkeys", "~a"), [b"a", b"b"])


async def test_expiries_may_differ_by_the_tolerance_and_no_more(sources, server):
    source = sources("redis6")
    now = int(time.time())
    for side, seconds in (source, [1000, 1000, 1000, None]), (server, [1004, 1008, None, 1000]):
        for key, each in zip("abcd", seconds, strict=True):
            side.call("SET", key, 1, *(["EXAT", now + each] if each else []))
    found = await differences(source, server, [b"a", b"b", b"c", b"d"])
    assert {key: kind for key, (kind, _) in found.items()} == dict.fromkeys(
        [b"b", b"c", b"d"], "ttl"
    )
    assert found[b"c"][1].endswith(" s against none")
    assert found[b"d"][1].startswith("no TTL against ")
    assert await differences(source, server, [b"b"], tolerance=10) == {}


@pytest.mark.parametrize("count", [5, 400], ids=["whole", "in pieces"])
async def test_field_ttls_count(sources, monkeypatch, count):
    monkeypatch.setattr("ffscan._jobs.compare.values.sides._MOST_BYTES", 4096)
    first, second, old = sources("redis8"), sources("valkey"), sources("redis6")
    keys = [b"near", b"far", b"lost", b"going"]
    for side in first, second, old:
        side.pipe(filling(key, "hash", count)[0] for key in keys)
    first.pipe(("HEXPIRE", key, 1000, "FIELDS", 1, "f2") for key in keys)
    second.pipe([("HEXPIRE", k, s, "FIELDS", 1, "f2") for k, s in (("near", 1002), ("far", 2000))])
    second.call("HDEL", "going", "f2")
    first.call("HEXPIRE", "going", 40, "FIELDS", 1, "f2")
    found = await differences(first, second, keys, tolerance=60)
    assert found.keys() == {b"far", b"lost"}
    assert all(kind == "ttl" and "field 'f2'" in detail for kind, detail in found.values())
    assert (await differences(first, second, keys))[b"going"][0] == "value"
    assert (await differences(first, old, keys)).keys() == set(keys)


async def test_a_changing_key_is_told_from_one_that_holds_still(sources, server):
    source = sources("valkey")
    source.pipe(
        [("SET", "still", 1, "EX", 900), ("SET", "busy", 1), ("SET", "sliding", 1, "EX", 90)]
    )
    server.call("MSET", "still", 0, "busy", 0, "sliding", 1)
    keys = [b"still", b"busy", b"sliding"]
    async with sides_of(source, server) as sides:
        before = await look(sides, keys)
        source.pipe([("INCR", "busy"), ("EXPIRE", "sliding", 200)])
        after = await look(sides, keys)
    assert [now.is_like(then) for now, then in zip(after, before, strict=True)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("kind", ["redis6", "valkey"])
async def test_a_replica_is_the_same_as_its_primary(new_server, monkeypatch, kind):
    """A replica hears neither of a consumer that got nothing, nor of a second delivery."""
    monkeypatch.setattr("ffscan._jobs.compare.values.sides._MOST_BYTES", 4096)
    primary = new_server(kind=kind)
    replica = new_server("--replicaof", *primary.address.split(":"))
    while replica.info("replication", "master_link_status") != "up":
        await trio.sleep(0.02)
    types = ["string", "list", "set", "hash", "zset", "stream"]
    keys = {f"{type}:{count}".encode(): (type, count) for type in types for count in (5, 400)}
    primary.pipe(each for key, shape in keys.items() for each in filling(key, *shape))
    for stream in "stream:5", "stream:400":
        for consumer, id in ("c", ">"), ("idle", ">"), ("c", 0):
            primary.call("XREADGROUP", "GROUP", "g", consumer, "STREAMS", stream, id)
    primary.call("SET", "last", 1)
    while not replica.call("EXISTS", "last"):
        await trio.sleep(0.02)
    assert await differences(primary, replica, keys) == {}


async def test_idle_times_stay_where_the_server_can_leave_them(sources, server, monkeypatch):
    monkeypatch.setattr("ffscan._jobs.compare.values.sides._MOST_BYTES", 4096)
    source = sources("redis6")
    types = ["string", "list", "set", "hash", "zset", "stream"]
    keys = {f"{type}:{count}".encode(): (type, count) for type in types for count in (5, 400)}
    source.pipe(each for key, shape in keys.items() for each in filling(key, *shape))
    for key in keys:
        server.call("RESTORE", key, 0, source.call("DUMP", key), "IDLETIME", 5000)
    server.call("RESTORE", "set:5", 0, source.call("DUMP", "set:400"), "REPLACE", "IDLETIME", 5000)
    async with sides_of(source, server) as sides:
        assert [each.key for each in await look(sides, list(keys))] == [b"set:5"]
        assert sides.touched == (source.address,)
    assert min(server.call("OBJECT", "IDLETIME", key) for key in keys) >= 5000
