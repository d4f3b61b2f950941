"""Each round trip keeps to a budget of bytes, which spares a full server and our own memory."""

import subprocess
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffscan
from ffscan._io.batch import cut
from ffscan._io.connection import pack
from ffscan._io.lookup import look_up
from ffscan.state import key_slot
from tests.support.scanning import keys_in, pages_of, steps_of
from tests.support.servers import everywhere, fill, program

LONG = b"x" * 100_000
VALUE = b"v" * 1000


async def scan(client):
    async with ffscan.scan(client) as pages:
        async for _ in pages:
            pass


JOBS = {
    "scan": scan,
    "stats": ffscan.key_stats,
    "delete": lambda client: ffscan.delete_keys(client, match="key:*"),
    "expire": lambda client: ffscan.expire_keys(
        client, match="key:*", ttl=5000, allow_eviction=True
    ),
}


async def run(job, deployment):
    async with ffscan.connect(deployment.url) as client:
        return await JOBS[job](client)


def memkeys(deployment):
    for each in deployment.primaries:
        cli = program("valkey").with_name("valkey-cli")
        subprocess.run([cli, "-p", str(each.port), "--memkeys"], capture_output=True, check=True)


def stock(deployment, count):
    """Keys that may be evicted, with names that make pages heavy."""
    everywhere(deployment, "CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "volatile-lru")
    deployment.pipe(("SET", b"key:%060d" % i, VALUE, "EX", 9999) for i in range(count))


def leave_room(deployment, room):
    """Returns a function that tells how many keys have been evicted since."""

    def evicted():
        return sum(int(each.info("stats", "evicted_keys")) for each in deployment.primaries)

    before = evicted()
    for each in deployment.primaries:
        each.call("CLIENT", "KILL", "TYPE", "normal")
        each.call("CONFIG", "SET", "maxmemory", int(each.info("memory", "used_memory")) + room)
    return lambda: evicted() - before


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("kind", ["new_server", "new_cluster"])
async def test_a_job_evicts_no_more_than_valkey_cli(request, kind, job):
    """Both have run before, so that the server has its latency histograms for their commands.

    The servers resize each connection's buffers on a timer, which the margin allows for.
    """
    deployment = request.getfixturevalue(kind)()
    nodes = len(deployment.primaries)
    stock(deployment, 100)
    memkeys(deployment)
    await run(job, deployment)

    stock(deployment, 1500 * nodes)
    evicted = leave_room(deployment, 10_000)
    memkeys(deployment)
    theirs = evicted()
    stock(deployment, 1500 * nodes)
    evicted = leave_room(deployment, 10_000)
    await run(job, deployment)
    assert evicted() <= theirs + 25 * nodes


async def test_a_job_opens_no_second_connection_to_a_full_server(new_server):
    """A server with room gets one, so that pages and look-ups do not wait for each other."""
    server = new_server()
    stock(server, 300)
    opened = []
    for room in 100_000_000, 500_000:
        leave_room(server, room)
        before = int(server.info("stats", "total_connections_received"))
        await run("stats", server)
        opened.append(int(server.info("stats", "total_connections_received")) - before)
    assert opened == [2, 1]


async def test_pages_shrink_when_the_server_fills_up_during_a_scan(new_server):
    """Only the pages that were read ahead are still large."""
    server = new_server()
    keys = fill(server, 30_000)

    def between(number, page):
        if number == 1:
            server.call("CONFIG", "SET", "maxmemory", 1)
            time.sleep(0.02)  # The room is asked for every 10 ms, and this scan takes no longer.

    pages = await pages_of(server, between, count=1000)
    sizes = [len(page.keys) for page in pages if page.keys]
    assert sizes[0] >= 1000
    assert max(sizes[-20:]) < 400
    assert set(keys_in(pages)) == keys


async def test_a_server_with_room_gets_whole_pages_and_pipelines(server):
    """A `maxmemory` that is far away costs no round trips."""
    keys = list(fill(server, 20_000))
    server.call("CONFIG", "SET", "maxmemory", "1gb")
    assert len((await pages_of(server))[0].keys) >= 8000
    async with ffscan.connect(server.url) as client:
        before = int(server.info("stats", "total_reads_processed"))
        await look_up(client.parts.router, keys, [("TYPE",)])
        assert int(server.info("stats", "total_reads_processed")) - before < 200


async def test_a_job_works_on_a_full_server_that_denies_info(new_server):
    """The question about room is not asked again with every page, once it has been refused."""
    server = new_server()
    fill(server, 3000)
    server.call("ACL", "SETUSER", "blind", "on", ">secret", "~*", "+@all", "-info")
    server.call("CONFIG", "SET", "maxmemory", 1)
    async with ffscan.connect(f"redis://blind:secret@{server.address}") as client:
        assert (await ffscan.delete_keys(client, match="key:*", count=100)).changed == 3000
    assert sum(entry[1] for entry in server.call("ACL", "LOG")) < 10


@pytest.mark.parametrize("job", ["scan", "stats", "delete"])
@pytest.mark.parametrize("short", [0, 10_000])
async def test_long_names_take_little_memory(server, job, short):
    """100 MB of names, alone or among many short ones, are never held at once."""
    fill(server, short)
    server.pipe(("SET", b"key:%d%b" % (i, LONG), 1) for i in range(1000))
    tracemalloc.start()
    try:
        await run(job, server)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50_000_000
    assert server.call("DBSIZE") == (0 if job == "delete" else 1000 + short)


@pytest.mark.parametrize(
    ("read", "options"),
    [(pages_of, {"count": 1000}), (pages_of, {"rate": 1000}), (steps_of, {})],
)
async def test_every_way_to_scan_lowers_its_count_for_long_names(server, read, options):
    """An explicit count is only an upper bound."""
    keys = fill(server, 200, b"%d" + LONG)
    pages = await read(server, **options)
    assert set(keys_in(pages)) == keys
    assert max(len(page.keys) for page in pages) < 35


async def test_a_heavy_reply_is_delivered_in_parts_that_resume_and_add_up(cluster):
    """Long names in one slot, behind many short ones, come in one reply whatever the COUNT."""
    keys = fill(cluster, 6000) | fill(cluster, 150, b"{a}%d" + LONG)
    pages = await pages_of(cluster)
    assert max(sum(map(len, page.keys)) for page in pages) < 5_000_000
    heavy = next(i for i, page in enumerate(pages) if sum(map(len, page.keys)) > 1_000_000)
    rest = await pages_of(cluster, resume=pages[heavy].state)
    assert set(keys_in(pages[: heavy + 1] + rest)) == keys
    stats = await run("stats", cluster)
    assert (stats.keys, stats.overcount_keys) == (len(keys), 0)
    assert sum(node.keys for node in stats.nodes) == len(keys)


async def test_slots_of_long_names_are_listed_a_few_at_a_time(new_cluster):
    """Each of these slots has over a megabyte of names, and so a listing of its own."""
    cluster = new_cluster()
    source, target, _ = cluster.primaries
    tags = [tag for i in range(99) if cluster.owners[key_slot(tag := b"{%d}" % i)] is source][:6]
    keys = set()
    for tag in tags:
        keys |= fill(cluster, 12, tag + b"%d" + LONG)
        target.call("CLUSTER", "SETSLOT", key_slot(tag), "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", key_slot(tag), "MIGRATING", target.id)
    pages = await pages_of(cluster)
    assert set(keys_in(pages)) == keys
    assert max(len(page.keys) for page in pages) == 12


@given(
    st.lists(st.lists(st.sampled_from([b"", b"a", b"\r\n*1\r\n", b"$9" * 30]), min_size=1)),
    st.integers(1, 300),
)
def test_packed_commands_are_cut_only_between_commands(commands, size):
    """A word may hold anything, and only a single command may be over the size."""
    packed = pack(commands)
    for piece, count in cut(b"".join(packed), len(packed), lambda: size):
        assert piece == b"".join(packed[:count])
        assert len(piece) <= size or count == 1
        del packed[:count]
    assert not packed
