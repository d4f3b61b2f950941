"""A look at keys on two real deployments."""

import contextlib
import itertools
import re
import time

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import ffscan
from ffscan._jobs.compare.values import Sides, look
from ffscan._jobs.compare.values.pieces import compare_in_pieces
from ffscan._jobs.compare.values.sides import ask
from ffscan.state import key_slot
from tests.compare.test_values_meaning import changed_values
from tests.io.test_acl import user
from tests.support import mock
from tests.support.servers import Server

TIGHT = [
    word
    for name in ("hash-max-ziplist-entries", "zset-max-ziplist-entries", "set-max-intset-entries")
    for word in (f"--{name}", 0)
] + ["--list-max-ziplist-size", 2, "--rdbcompression", "no", "--stream-node-max-entries", 2]
"""Options with which small values take the encodings of large ones."""
SHAPES = {
    f"{type}:{count}".encode(): (type, count)
    for type in ("string", "list", "set", "hash", "zset", "stream")
    for count in (5, 400)
}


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


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes a key of 400 items too large to be read whole."""
    monkeypatch.setattr("ffscan._jobs.compare.values.sides._MOST_BYTES", 4096)
    monkeypatch.setattr("ffscan._jobs.compare.values.pieces._PAUSES", (0, 0))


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


async def test_large_keys_are_compared_in_pieces(sources, server, small_pieces):
    """The second side's user has just the grants that the manual gives."""
    source, least = sources("redis6"), user(server, "connect", "scan", "members", "compare")
    await check_every_change(source, server, count=400, urls=(source, least))
    assert not any(map(server.calls, ["dump", "get", "hgetall", "smembers", "zrange"]))


async def test_large_items_after_small_ones_come_in_small_pieces(sources, server, monkeypatch):
    replies = []

    async def spying(*question):
        replies.extend(await ask(*question))
        return replies[-1:]

    monkeypatch.setattr("ffscan._jobs.compare.values.pieces.ask", spying)
    source = sources("redis7")
    for side in source, server:
        side.call("RPUSH", "queue", *range(20_000))
        side.call("RPUSH", "queue", *[b"x" * 100_000] * 100)
    server.call("LSET", "queue", -1, "y")
    assert await differences(source, server, [b"queue"]) == {
        b"queue": ("value", "item 20099 differs")
    }
    assert source.calls("dump") == server.calls("dump") == 0
    assert max(len(b"".join(each)) for each in replies if isinstance(each, list)) < 1_000_000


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
async def test_field_ttls_count(sources, small_pieces, count):
    first, second, old = sources("redis8"), sources("valkey"), sources("redis6")
    keys = [b"near", b"far", b"lost", b"going"]
    for side in first, second, old:
        side.pipe(filling(key, "hash", count)[0] for key in keys)
    first.pipe(("HEXPIRE", key, 1000, "FIELDS", 1, "f2") for key in keys)
    second.pipe([("HEXPIRE", k, s, "FIELDS", 1, "f2") for k, s in (("near", 1002), ("far", 2000))])
    second.call("HDEL", "going", "f2")
    first.call("HEXPIRE", "going", 400, "FIELDS", 1, "f2")
    found = await differences(first, second, keys, tolerance=600)
    assert found.pop(b"going")[0] == "value"
    assert found.keys() == {b"far", b"lost"}
    assert all(kind == "ttl" and "field 'f2'" in detail for kind, detail in found.values())
    assert (await differences(first, old, keys)).keys() == set(keys)
    first.call("HEXPIRE", "going", 4, "FIELDS", 1, "f2")
    assert await differences(first, second, [b"going"]) == {}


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
async def test_a_replica_is_the_same_as_its_primary(new_server, small_pieces, kind):
    """A replica hears neither of a consumer that got nothing, nor of a second delivery."""
    primary = new_server(kind=kind)
    replica = new_server("--replicaof", *primary.address.split(":"))
    while replica.info("replication", "master_link_status") != "up":
        await trio.sleep(0.02)
    keys = SHAPES
    primary.pipe(each for key, shape in keys.items() for each in filling(key, *shape))
    for stream in "stream:5", "stream:400":
        for consumer, id in ("c", ">"), ("idle", ">"), ("c", 0):
            primary.call("XREADGROUP", "GROUP", "g", consumer, "STREAMS", stream, id)
    primary.call("SET", "last", 1)
    while not replica.call("EXISTS", "last"):
        await trio.sleep(0.02)
    assert await differences(primary, replica, keys) == {}


async def test_idle_times_stay_where_the_server_can_leave_them(sources, server, small_pieces):
    source = sources("redis6")
    keys = SHAPES
    source.pipe(each for key, shape in keys.items() for each in filling(key, *shape))
    for key in keys:
        server.call("RESTORE", key, 0, source.call("DUMP", key), "IDLETIME", 5000)
    server.call("RESTORE", "set:5", 0, source.call("DUMP", "set:400"), "REPLACE", "IDLETIME", 5000)
    async with sides_of(source, server) as sides:
        assert [each.key for each in await look(sides, list(keys))] == [b"set:5"]
        assert sides.touched == (source.address,)
    assert min(server.call("OBJECT", "IDLETIME", key) for key in keys) >= 5000


async def test_a_clock_that_is_ahead_makes_no_difference(sources, server):
    """Behind a stand-in that is a minute ahead, one key has kept its date and one its time left."""
    source = sources("valkey")
    keys = [b"date", b"time left", b"neither"]
    source.pipe(("SET", key, 1, "EX", 1000) for key in keys)
    server.pipe(("SET", key, 1, "EX", s) for key, s in zip(keys, [1000, 1060, 1030], strict=True))

    def ahead(*command):
        try:
            reply = server.call(*command)
        except Exception as error:
            return Exception(f"ERR {error}")
        if command[0] == b"INFO":
            return re.sub(rb"(?<=server_time_usec:)\d+", lambda m: b"%d" % (int(m[0]) + 6e7), reply)
        return reply - 60_000 if command[0] == b"PTTL" else reply

    with mock.answering(ahead) as port:
        for pair in itertools.permutations([source, f"redis://127.0.0.1:{port}"]):
            assert (await differences(*pair, keys)).keys() == {b"neither"}


async def test_a_modules_type_is_unchecked_unless_its_dumps_are_equal(sources):
    first, second = sources("redis8"), sources("redis8", *TIGHT)
    first.pipe(("VADD", key, "VALUES", 2, 1, 2, "a") for key in ("copied", "changed"))
    second.call("RESTORE", "copied", 0, first.call("DUMP", "copied"))
    second.call("VADD", "changed", "VALUES", 2, 1, 2, "b")
    found = await differences(first, second, [b"copied", b"changed"])
    assert {key: kind for key, (kind, _) in found.items()} == {b"changed": "unchecked"}


async def test_a_nearly_full_server_evicts_nothing(sources, new_server):
    source, full = sources("redis6"), new_server("--maxmemory-policy", "allkeys-lru")
    keys = [b"%d" % i for i in range(1000)]
    for side in source, full:
        side.pipe(filling(key, "list", 2000 if key == b"0" else 100)[0] for key in keys)
    full.call("CONFIG", "SET", "maxmemory", int(full.info("memory", "used_memory")) + 500_000)
    assert await differences(source, full, keys) == {}
    assert full.info("stats", "evicted_keys") == "0"


@settings(max_examples=60)
@given(changed_values(), st.booleans())
async def test_any_data_is_the_same_as_its_copy_until_it_changes(sources, server, case, in_pieces):
    type, value, changed = case
    source = sources("redis6", *TIGHT)
    server.call("FLUSHALL")
    source.pipe([*making("same", type, value), *making("changed", type, value)])
    server.pipe([*making("same", type, value, backwards=True), *making("changed", type, changed)])
    async with sides_of(source, server) as sides:
        if in_pieces:
            assert await compare_in_pieces(sides, b"same", 1 << 30) is None
            assert (await compare_in_pieces(sides, b"changed", 1 << 30)).kind == "value"
        else:
            (found,) = await look(sides, [b"same", b"changed"])
            assert (found.key, found.kind) == (b"changed", "value")


def making(key, type, value, backwards=False):
    """The commands that store a value. Only in a list and a stream does the order matter."""
    if type in ("string", "list"):
        return [("SET", key, value) if type == "string" else ("RPUSH", key, *value)]
    if type == "stream":
        return [("XADD", key, f"{id}-0", *value[id]) for id in sorted(value)]
    rows = {
        "set": [("SADD", key, name) for name in value],
        "hash": [("HSET", key, name, value[name]) for name in value],
        "zset": [("ZADD", key, repr(value[name]), name) for name in value],
    }[type]
    return rows[::-1] if backwards else rows


async def test_keys_are_followed_into_a_slot_that_is_half_moved(sources, cluster, small_pieces):
    source, slot = sources("redis7"), key_slot(b"{a}")
    keys = {b"{a}" + key: shape for key, shape in SHAPES.items()}
    for key, shape in keys.items():
        source.pipe(filling(key, *shape))
        cluster.call("RESTORE", key, 0, source.call("DUMP", key))
    source.pipe([("HSET", "{a}hash:400", "f1", ""), ("HSET", "{a}hash:5", "f1", "")])
    target = next(each for each in cluster.primaries if not each.call("DBSIZE"))
    cluster.open_migration(slot, target)
    try:
        for _ in range(2):
            cluster.move_keys(slot, target, len(keys) // 2)
            found = await differences(source, cluster, keys)
            assert found.keys() == {b"{a}hash:400", b"{a}hash:5"}
    finally:
        cluster.undo_migration(slot, target)
