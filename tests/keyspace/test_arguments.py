"""Every scanning function takes `where`, `shard` and `resume` in the same way."""

import pytest
import trio
import trio.testing

import ffscan
from ffscan.state import key_slot
from tests.io.test_acl import user
from tests.support.running import cli
from tests.support.servers import fill

SELECTION = {"where": ffscan.Where(no_ttl=True), "shard": (0, 2)}


@pytest.fixture
def selected(cluster):
    cluster.pipe(("SET", f"brief:{number}", 1, "EX", 999) for number in range(300))
    return {key for key in fill(cluster, 300) if key_slot(key) < 8192}


async def test_each_function_takes_the_same_keys(cluster, selected):
    assert set(ffscan.scan_keys(cluster.url, **SELECTION)) == selected
    async with ffscan.connect(cluster.url) as client:
        async with ffscan.scan(client, **SELECTION) as pages:
            assert {key async for page in pages for key in page.keys} == selected
        stats = await ffscan.key_stats(client, **SELECTION)
        deleted = await ffscan.delete_keys(client, **SELECTION)
    assert (stats.keys, stats.complete, deleted.changed) == (len(selected), True, len(selected))


async def test_a_token_brings_its_shard_and_resumed_statistics_are_partial(cluster, selected):
    pages = list(ffscan.scan_pages(cluster.url, count=20, **SELECTION))
    assert [page.state.complete for page in pages] == [False] * (len(pages) - 1) + [True]
    begun = {key for page in pages[:4] for key in page.keys}
    rest = {"where": SELECTION["where"], "resume": pages[3].state.to_token()}
    assert begun | set(ffscan.scan_keys(cluster.url, **rest)) == selected
    async with ffscan.connect(cluster.url) as client:
        assert not (await ffscan.key_stats(client, **rest)).complete
    with pytest.raises(ffscan.TokenError, match="shard"):
        ffscan.scan_keys(cluster.url, shard=(1, 2), **rest)


@pytest.mark.parametrize("command", ["scan", "stats", "delete --all"])
def test_a_result_says_what_it_had_to_assume(deployment, command):
    fill(deployment, 5)
    assert "assume" not in cli(*command.split(), deployment.url).stderr
    result = cli(*command.split(), user(deployment, "+@all", "~*", "-info"))
    status = 3 if command == "stats" else 0  # It was to read every database, and INFO lists them.
    assert (result.returncode, "assume" in result.stderr) == (status, True)


@pytest.mark.parametrize("where", [None, SELECTION["where"]])
async def test_leaving_the_block_wakes_a_task_that_waits_for_a_page(cluster, selected, where):
    async def read(pages):
        with pytest.raises(ffscan.Error, match="closed"):
            async for _ in pages:
                pass

    with trio.fail_after(10):
        async with (
            ffscan.connect(cluster.url) as client,
            trio.open_nursery() as nursery,
            ffscan.scan(client, where=where, count=1, rate=1) as pages,
        ):
            nursery.start_soon(read, pages)
            await trio.testing.wait_all_tasks_blocked()
