import pytest
import trio

import ffscan
from ffscan.state import key_slot
from tests.support.mock import answering
from tests.support.scanning import keys_in, pages_of, steps_of
from tests.support.servers import everywhere, fill


@pytest.fixture(params=[pages_of, steps_of])
def scan(request):
    return request.param


async def test_a_quiet_scan_gives_each_key_once(deployment, scan):
    keys = fill(deployment, 2000, b"\xff\0%d")
    pages = await scan(deployment, count=100)
    assert sorted(keys_in(pages)) == sorted(keys)
    assert [page.state.complete for page in pages] == [False] * (len(pages) - 1) + [True]
    progress = [page.state.progress for page in pages]
    assert progress == sorted(progress)
    assert 0.2 < progress[len(pages) // 2] < 0.8


async def test_match_and_type(deployment, scan):
    fill(deployment, 100, b"user:%d")
    deployment.pipe(
        ("HSET", f"{kind}:h{i}", "f", 1) for kind in ("user", "other") for i in range(30)
    )
    pages = await scan(deployment, match="user:*", type="HASH")
    assert set(keys_in(pages)) == {b"user:h%d" % i for i in range(30)}


async def test_an_empty_deployment_is_complete(deployment, scan):
    pages = await scan(deployment)
    assert (keys_in(pages), pages[-1].state.complete) == ([], True)


async def test_a_module_type_that_nothing_has_is_not_quietly_empty(server, caplog):
    try:
        await pages_of(server, type="ReJSON-RL")
        said = caplog.text
    except ffscan.ConfigError as error:
        said = str(error)
    assert "'ReJSON-RL'" in said


async def test_a_pinned_pattern_scans_one_node(cluster, scan):
    fill(cluster, 500)
    keys = fill(cluster, 300, b"{a}:%d")
    assert set(keys_in(await scan(cluster, match="{a}:*", count=50))) == keys
    assert [each for each in cluster.primaries if each.calls("scan")] == [
        cluster.owners[key_slot("a")]
    ]


async def test_all_primaries_run_at_once_and_wait_for_the_consumer(cluster):
    fill(cluster, 3000)
    async with ffscan.connect(cluster.url) as client, ffscan.scan(client, count=10) as pages:
        await anext(pages)
        await trio.sleep(0.5)
        assert sorted(each.calls("scan") for each in cluster.primaries) == [1, 1, 2]


async def test_small_pages_come_singly_but_are_read_up_to_32_ahead(server):
    server.call("DEBUG", "POPULATE", 60_000)
    leads = []

    def between(number, page):
        leads.append(server.calls("scan") - number - 2)  # Two SCANs try the COUNT out.

    pages = await pages_of(server, between, count=500)
    assert (leads[0], 1 < max(leads) <= 32) == (0, True)
    assert len(keys_in(pages)) == len(set(keys_in(pages))) == 60_000
    assert max(len(page.keys) for page in pages) < 600
    for i in range(70, 78):
        rest = await pages_of(server, resume=pages[i].state)
        assert sorted(keys_in(pages[: i + 1] + rest)) == sorted(keys_in(pages))


async def test_resuming_from_any_page_skips_nothing_after_it(deployment):
    keys = fill(deployment, 1000)
    pages = await pages_of(deployment, count=100)
    for i, page in enumerate(pages):
        rest = await pages_of(deployment, resume=ffscan.ScanState.from_token(page.state.to_token()))
        assert sorted(keys_in(pages[: i + 1] + rest)) == sorted(keys)


async def test_a_state_is_refused_with_another_filter_or_deployment(cluster, server, new_cluster):
    state = (await pages_of(cluster, match="a*"))[-1].state
    for deployment, options, reason in [
        (cluster, {"match": "b*"}, "has match 'a\\*'"),
        (cluster, {"type": "set"}, "any type"),
        (server, {}, "is of a cluster"),
        (new_cluster(size=1), {}, "another cluster"),
    ]:
        with pytest.raises(ffscan.TokenError, match=reason):
            await pages_of(deployment, resume=state, **options)


async def test_a_standalone_server_with_a_new_run_id_is_scanned_from_the_start(new_server):
    keys = fill(server := new_server(), 1000)
    pages = await pages_of(server, count=100)
    server.restart()
    for page in pages[3], pages[-1]:
        assert set(keys_in(await pages_of(server, resume=page.state))) == keys


async def test_uncovered_slots_are_an_error_or_gaps_that_a_resume_fills(new_cluster, scan):
    keys = fill(cluster := new_cluster(), 3000)
    lost = {key for key in keys if key_slot(key) < 100}
    everywhere(cluster, "CLUSTER", "DELSLOTSRANGE", 0, 99)
    with pytest.raises(
        ffscan.UncoveredSlotsError, match=r"slots 0-99 .*allow_non_covered_slots"
    ) as caught:
        await scan(cluster)
    assert list(caught.value.slots) == list(range(100))

    pages = await scan(cluster, allow_non_covered_slots=True)
    state = pages[-1].state
    assert (state.finished, state.complete, str(state.gaps)) == (True, False, "0-99")
    assert set(keys_in(pages)) - lost == keys - lost  # Redis 7.0 lists the ownerless keys too.

    cluster.primaries[0].call("CLUSTER", "ADDSLOTSRANGE", 0, 99)
    rest = await pages_of(cluster, resume=state)
    assert (set(keys_in(rest)), rest[-1].state.complete) == (lost, True)


async def test_the_consumers_own_error_comes_out_bare(cluster):
    fill(cluster, 100)
    with pytest.raises(ZeroDivisionError):
        await pages_of(cluster, lambda number, page: 1 / 0)


async def test_a_filter_does_not_keep_a_pass_from_showing_slot_order(new_cluster):
    fill(cluster := new_cluster(kind="valkey", size=1), 5000)
    pages = await pages_of(cluster, type="hash", count=100)
    assert pages[5].state.passes[0].in_slot_order


@pytest.mark.parametrize(
    "options",
    [{"count": 0}, {"count": 1.5}, {"read_from": "slave"}, {"rate": -1}, {"resume": 1}],
)
async def test_a_bad_option_is_named(server, options):
    with pytest.raises(ffscan.ConfigError, match=next(iter(options))):
        await pages_of(server, **options)


def proxy(pages):
    def answer(name, *arguments):
        if name == b"SCAN":
            return pages[arguments[0]]
        return 0 if name == b"EXISTS" else Exception(f"ERR unknown command '{name.decode()}'")

    return answering(answer)


def test_a_proxy_is_scanned_as_one_server_with_its_cursors_untouched(caplog):
    big = b"%d" % (2**64 - 1)
    with proxy({b"0": [b"007", [b"a"]], b"007": [big, []], big: [b"0", [b"b"]]}) as port:
        assert list(ffscan.scan_keys(f"redis://127.0.0.1:{port}")) == [b"a", b"b"]
    assert "guarantee is the proxy's" in caplog.text


@pytest.mark.parametrize("then", [b"2", b"1"], ids=["stands still", "goes in circles"])
def test_a_cursor_that_gets_nowhere_is_a_stall(then):
    pages = {b"0": [b"1", []], b"1": [b"2", []], b"2": [then, []]}
    with proxy(pages) as port, pytest.raises(ffscan.StallError, match="never end"):
        list(ffscan.scan_keys(f"redis://127.0.0.1:{port}"))
