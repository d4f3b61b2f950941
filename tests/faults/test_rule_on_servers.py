"""The parts of the rule that the matrix does not reach."""

import contextlib
import subprocess
import threading
import types

import pytest
import trio

import ffscan
from ffscan._scan.observe import Observer
from ffscan.state import key_slot
from tests.support.scanning import keys_in, pages_of, steps_of
from tests.support.servers import everywhere, fill, program, wait_until

SLOT = key_slot("a")


def half_migrate(cluster, count):
    cluster.open_migration(SLOT, cluster.primaries[0])
    cluster.move_keys(SLOT, cluster.primaries[0], count)


async def test_a_slot_read_honours_match_type_and_expiry(new_cluster):
    cluster = new_cluster()
    everywhere(cluster, "DEBUG", "SET-ACTIVE-EXPIRE", 0)
    strings, others = fill(cluster, 40, b"{a}x%d"), fill(cluster, 40, b"{a}y%d")
    hashes, doomed = {b"{a}xh%d" % i for i in range(40)}, fill(cluster, 40, b"{a}xe%d")
    cluster.pipe(("HSET", key, "f", 1) for key in hashes)
    half_migrate(cluster, 80)
    for server in cluster.primaries[::2]:
        for key in doomed & set(server.call("CLUSTER", "GETKEYSINSLOT", SLOT, 1000)):
            server.pipe([("ASKING",), ("PEXPIRE", key, 1)])
    await trio.sleep(0.05)
    assert set(keys_in(await pages_of(cluster))) == strings | others | hashes
    assert set(keys_in(await pages_of(cluster, match="*[w-x]*"))) == strings | hashes
    assert set(keys_in(await pages_of(cluster, match="{a}x*", type="string"))) == strings


async def test_a_slot_of_500_000_keys_waits_while_open_and_then_gets_a_pass(new_cluster):
    cluster = new_cluster()
    source = cluster.owners[SLOT]
    source.call("DEBUG", "POPULATE", 500_000, "{a}")
    small = fill(cluster, 100, b"{b}%d")
    half_migrate(cluster, 5000)
    seen = []
    with pytest.raises(
        ffscan.StallError, match=f"{SLOT} is half migrated, and too large"
    ) as caught:
        await pages_of(cluster, lambda _, page: seen.extend(page.keys), patience=1)
    assert (set(seen), list(caught.value.state.remaining)) == (small, [SLOT])
    cluster.undo_migration(SLOT, cluster.primaries[0])
    pages = await pages_of(cluster, resume=caught.value.state)
    assert len(set(keys_in(pages))) == 500_000
    assert max(len(page.keys) for page in pages) < 10_000


async def test_migrations_that_are_opened_and_undone_on_alternate_pages(new_cluster):
    """No page sees a mark, and no survey does but by chance."""
    cluster = new_cluster()
    keys, target = fill(cluster, 1000, b"{a}%d"), cluster.primaries[0]
    source = cluster.owners[SLOT]

    def between(number, page):
        if number % 2:
            half_migrate(cluster, 900)
            source.call("CLUSTER", "SETSLOT", SLOT, "STABLE")
        else:
            cluster.undo_migration(SLOT, target)

    assert set(keys_in(await pages_of(cluster, between, match="{a}*", count=100))) == keys


@pytest.fixture
def crowded(new_cluster):
    """A slot that is too large to list, and a way to send another off its node and back."""
    cluster = new_cluster()
    keys = fill(cluster, 20_000, b"{a}%d")
    fill(cluster, 3, b"{x}%d")

    def out_and_back():
        for server in cluster.primaries[0], cluster.owners[SLOT]:
            cluster.move_slot(key_slot("x"), server)

    return cluster, keys, out_and_back


async def test_a_large_slot_is_finished_while_its_node_gives_and_takes_keys(crowded):
    cluster, keys, out_and_back = crowded

    def between(number, page):
        assert number < 60, "did not end"
        out_and_back()

    assert set(keys_in(await pages_of(cluster, between, match="{a}*", count=2000))) == keys


async def test_it_is_a_stall_if_that_happens_around_every_page(crowded, monkeypatch):
    cluster, keys, out_and_back = crowded
    seen, real = [], Observer._scan_pages

    async def scan_pages(*arguments):
        out_and_back()
        return await real(*arguments)

    def between(number, page):
        seen.extend(page.keys)
        out_and_back()

    with monkeypatch.context() as patch:
        patch.setattr(Observer, "_scan_pages", scan_pages)
        with pytest.raises(ffscan.StallError, match=f"slots {SLOT}: .* and receiving") as caught:
            await pages_of(cluster, between, match="{a}*", count=2000, patience=1)
    assert {*seen, *keys_in(await pages_of(cluster, resume=caught.value.state))} == keys


async def test_scans_end_and_miss_nothing_under_a_live_reshard(new_cluster):
    keys = fill(cluster := new_cluster(), 20_000)
    source, target = cluster.primaries[:2]
    cli = program().with_name(program().name.replace("server", "cli"))
    command = [cli, "--cluster", "reshard", source.address, "--cluster-yes"]
    command += ["--cluster-slots", "1000", "--cluster-from", source.id, "--cluster-to", target.id]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as reshard:
        wait_until(lambda: source.calls("migrate"), "the reshard")
        scans = 0
        while reshard.poll() is None:
            assert set(keys_in(await pages_of(cluster, count=200))) == keys
            scans += 1
    assert (reshard.returncode, scans > 0) == (0, True)


async def test_a_dead_primary_is_named_and_the_scan_resumes_when_it_is_back(new_cluster):
    keys, seen = fill(cluster := new_cluster(), 3000), []
    victim = cluster.primaries[1]
    victim.call("SAVE")

    def between(number, page):
        seen.extend(page.keys)
        victim.kill()

    with pytest.raises(ffscan.UncoveredSlotsError, match=victim.address) as caught:
        await pages_of(cluster, between, count=100, patience=1)
    victim.restart()
    assert set(seen + keys_in(await pages_of(cluster, resume=caught.value.state))) == keys


async def test_a_busy_server_is_waited_for(new_server):
    keys = fill(server := new_server("--lua-time-limit", 10), 1000)
    spin = "local t = redis.call('TIME')[1] while redis.call('TIME')[1] - t < 2 do end"
    script = threading.Thread(target=server.call, args=["EVAL", spin, 0])
    pages = await pages_of(
        server, lambda number, _: number == 2 and script.start(), count=10, rate=200
    )
    script.join()
    assert (set(keys_in(pages)), bool(server.info("errorstats", "errorstat_BUSY"))) == (keys, True)


async def test_a_loading_server_is_waited_for(new_server):
    keys = fill(server := new_server(), 2000)
    server.load_slowly(500, server)
    restart = threading.Thread(target=server.restart)
    pages = await pages_of(
        server, lambda number, _: number == 2 and restart.start(), count=50, rate=100
    )
    restart.join()
    assert set(keys_in(pages)) == keys


async def test_a_server_that_stays_unusable_is_an_error_with_the_state(new_server):
    fill(server := new_server("--replica-serve-stale-data", "no"), 1000)

    def between(number, page):
        if number == 1:
            server.call("REPLICAOF", "127.0.0.1", server.bus_port)  # Nothing listens there.

    # Both are true of it, and the error names the one that the scan met last.
    with pytest.raises(ffscan.StallError, match=r"MASTERDOWN|is now a replica") as caught:
        await pages_of(server, between, count=10, patience=0.5)
    assert 0 < caught.value.state.progress < 1


async def test_a_node_that_is_out_of_memory_is_scanned(cluster):
    keys = fill(cluster, 500)
    everywhere(cluster, "CONFIG", "SET", "maxmemory", 1)
    assert set(keys_in(await pages_of(cluster, count=50))) == keys


async def test_replicas_serve_the_pages_only_when_asked_to(new_cluster):
    keys = fill(cluster := new_cluster(replicas=True), 1000)
    cluster.settle()
    for read_from, readers in (
        ("replica", list(cluster.replicas.values())),
        ("primary", cluster.primaries),
    ):
        for server in cluster.servers:
            server.call("CONFIG", "RESETSTAT")
        assert set(keys_in(await pages_of(cluster, count=50, read_from=read_from))) == keys
        assert [server for server in cluster.servers if server.calls("scan")] == readers


async def test_a_lagging_replica_is_not_believed(new_cluster):
    """It has seen a slot's keys leave, and not yet seen them come back."""
    cluster = new_cluster(replicas=True)
    keys, replica = fill(cluster, 1000, b"{a}%d"), cluster.replicas[cluster.owners[SLOT]]
    cluster.settle()

    def between(number, page):
        if number == 2:
            half_migrate(cluster, 500)
            cluster.settle()
            cluster.undo_migration(
                SLOT, cluster.primaries[0], lambda: replica.call("CLIENT", "PAUSE", 20_000, "WRITE")
            )

    assert set(keys_in(await steps_of(cluster, between, count=50, read_from="replica"))) == keys


@pytest.mark.parametrize("successor", ["answers", "is frozen"])
async def test_a_deposed_primary_that_is_cut_off_from_gossip_is_not_believed(
    new_cluster, successor
):
    # Redis cannot drop all gossip. No node may time out, or the scan would stall for that reason.
    cluster = new_cluster(replicas=True, kind="valkey", node_timeout=120_000)
    deposed, seed = cluster.owners[SLOT], cluster.primaries[0]
    deposed.call("DEBUG", "DROP-CLUSTER-PACKET-FILTER", -2)
    heir = cluster.fail_over(deposed, "TAKEOVER")
    keys = fill(cluster, 100, b"{a}%d")
    wait_until(
        lambda: heir.port in [owner[1] for _, _, owner, *_ in seed.call("CLUSTER", "SLOTS")],
        "gossip",
    )
    hushed = heir.frozen() if successor == "is frozen" else contextlib.nullcontext()
    with hushed, pytest.raises(ffscan.StallError, match="not settled who owns") as caught:
        await pages_of(types.SimpleNamespace(url=seed.url + "?socket_timeout=3"), patience=1)
    deposed.kill()
    assert set(keys_in(await pages_of(seed, resume=caught.value.state))) == keys


async def test_a_slot_that_was_on_its_way_to_a_dead_node_is_a_gap_too(new_cluster):
    fill(cluster := new_cluster(node_timeout=1000), 100, b"{a}%d")
    half_migrate(cluster, 50)
    cluster.primaries[0].kill()
    pages = await pages_of(cluster.primaries[1], allow_non_covered_slots=True)
    assert str(pages[-1].state.gaps) == f"0-5461, {SLOT}"
