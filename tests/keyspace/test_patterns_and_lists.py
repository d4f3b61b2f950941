"""Several patterns, excludes and lists of keys, and the hints about patterns that are no globs."""

import asyncio
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffscan
import ffscan.aio
from ffscan.state import ScanState, SlotSet, key_slot, matches
from ffscan.state._lookalikes import lookalike
from ffscan.testing import SimulatedCluster
from tests.support.scanning import keys_in, pages_of, steps_of
from tests.support.servers import everywhere, fill

TWO_BUT_ONE = {"match": ["tmp:*", "old:*"], "exclude": "tmp:keep:*"}


def two_but_one(deployment):
    fill(deployment, 50, b"tmp:keep:%d")
    fill(deployment, 50, b"user:%d")
    return fill(deployment, 200, b"tmp:%d") | fill(deployment, 200, b"old:%d")


async def test_several_patterns_take_one_scan_and_an_exclude_wins(server):
    wanted = two_but_one(server)
    assert sorted(keys_in(await pages_of(server, **TWO_BUT_ONE))) == sorted(wanted)
    calls = server.calls("scan")
    await pages_of(server)
    assert server.calls("scan") == 2 * calls


@pytest.mark.parametrize("scan", [pages_of, steps_of])
async def test_patterns_with_hash_tags_cover_just_their_slots(cluster, scan):
    fill(cluster, 300)
    wanted = fill(cluster, 30, b"x{a}%d") | fill(cluster, 30, b"x{b}%d") | {b"key:7"}
    pages = await scan(cluster, match=["x{a}*", "x{b}*", "key:7"], count=10)
    assert set(keys_in(pages)) == wanted
    assert pages[-1].state.scope == SlotSet.of(map(key_slot, wanted))


async def test_stats_and_delete_take_the_same_keys(deployment):
    wanted = two_but_one(deployment)
    async with ffscan.connect(deployment.url) as client:
        assert (await ffscan.key_stats(client, **TWO_BUT_ONE)).keys == len(wanted)
        assert (await ffscan.delete_keys(client, **TWO_BUT_ONE)).changed == len(wanted)
    assert sum(everywhere(deployment, "DBSIZE")) == 100


def test_patterns_and_a_list_under_asyncio(cluster):
    two_but_one(cluster)

    async def main():
        keys = iter(["tmp:1", "tmp:1", "tmp:keep:1", "user:1", "old:absent"])
        async with ffscan.aio.connect(cluster.url) as client:
            return await ffscan.aio.delete_keys(client, keys=keys, **TWO_BUT_ONE)

    assert asyncio.run(main()).changed == 1
    assert not cluster.call("EXISTS", "tmp:1")


def test_a_token_brings_its_patterns_and_refuses_others(cluster):
    wanted = two_but_one(cluster)
    first = next(ffscan.scan_pages(cluster.url, count=20, **TWO_BUT_ONE))
    token = first.state.to_token()
    assert {*first.keys, *ffscan.scan_keys(cluster.url, resume=token)} == wanted
    with pytest.raises(ffscan.TokenError):
        ffscan.scan_keys(cluster.url, resume=token, exclude=[])


async def test_a_scanner_takes_several_patterns_even_from_an_iterator(cluster):
    wanted, seen = two_but_one(cluster), set()
    scanner = ffscan.KeyspaceScanner(
        name="n",
        handler=lambda _, page: seen.update(page.keys),
        match=["tmp:*", "old:*"],
        exclude=iter(["tmp:keep:*"]),
    )
    await ffscan.run_scanners(ffscan.Config(cluster.url, scanners=[scanner], cycles=1))
    assert seen == wanted


def test_a_config_file_takes_lists_of_patterns(server, tmp_path):
    (file := tmp_path / "c.toml").write_text(
        f'url = "{server.url}"\n[[scanners]]\nkind = "delete"\n'
        'match = ["tmp:*", "old:*"]\nexclude = ["tmp:keep:*", "old:7"]'
    )
    (scanner,) = ffscan.load_config(file).scanners
    assert (list(scanner.match), list(scanner.exclude)) == (
        ["tmp:*", "old:*"],
        ["tmp:keep:*", "old:7"],
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_delete_takes_just_its_keys_while_slots_move(seed, is_listed):
    names = [b"%b:%d" % (kind, i) for kind in (b"tmp", b"old", b"tmp:keep") for i in range(30)]
    cluster = SimulatedCluster(keys=[*names, b"user:1"], seed=seed)
    slots = [key_slot(each) for each in names[seed::20]]
    for slot in slots:
        cluster.strike("call_off_migration", slot=slot)

    def move(progress):
        if slots:
            cluster.strike("finish_migration", slot=slots.pop())

    job = {"keys": names if is_listed else None, "count": 5, "on_progress": move, **TWO_BUT_ONE}
    assert cluster.run(functools.partial(ffscan.delete_keys, **job)).complete
    assert cluster.keys == {*names[60:], b"user:1"}


def test_a_list_resumes_in_any_order_but_no_other_list_does(deployment):
    keys = sorted(fill(deployment, 300))
    pages = ffscan.scan_pages(deployment.url, keys=keys, count=50)
    first = next(pages)
    pages.close()
    token = first.state.to_token()
    rest = list(ffscan.scan_keys(deployment.url, keys=reversed(keys), resume=token))
    assert first.keys
    assert sorted(first.keys + rest) == keys
    assert not any(each.calls("scan") for each in deployment.primaries)
    for other in keys[1:], None:
        with pytest.raises(ffscan.TokenError, match="took its keys from"):
            list(ffscan.scan_keys(deployment.url, keys=other, resume=token))


async def test_a_listed_key_that_is_out_of_reach_is_not_taken_for_gone(cluster):
    cluster.call("SET", "away", 1)
    slot = key_slot(b"away")
    source = cluster.owners[slot]
    target = next(each for each in cluster.primaries if each is not source)
    cluster.open_migration(slot, target)
    cluster.move_keys(slot, target, 1)
    source.call("CLUSTER", "SETSLOT", slot, "STABLE")
    async with ffscan.connect(cluster.url) as client:
        try:
            first = await ffscan.delete_keys(client, keys=["away"], patience=0.3)
        finally:
            cluster.undo_migration(slot, target)
        second = await ffscan.delete_keys(client, keys=["away"], resume=first.state)
    assert (first.complete, first.changed) == (False, 0)
    assert (second.complete, second.changed) == (True, 1)


@pytest.mark.parametrize(("keys", "words"), [([], "is empty"), (["absent"], "no listed key")])
async def test_a_list_that_selects_nothing_says_so(server, caplog, keys, words):
    fill(server, 3)
    async with ffscan.connect(server.url) as client:
        done = await ffscan.delete_keys(client, keys=keys)
    assert (done.complete, server.call("DBSIZE")) == (True, 3)
    assert words in caplog.text


def test_a_list_still_has_to_meet_the_conditions(server):
    server.pipe([("SET", "a", 1), ("SET", "b", 1, "EX", 100), ("SADD", "c", 1)])
    conditions = {"type": "string", "where": ffscan.Where(no_ttl=True)}
    assert list(ffscan.scan_keys(server.url, keys=["a", "b", "c"], **conditions)) == [b"a"]


@pytest.mark.parametrize(
    ("pattern", "globs"),
    [
        (b"^tmp:", [b"tmp:*"]),
        (b"tmp:.*", [b"tmp:*"]),
        (b"tmp:keep.*", [b"tmp:keep*"]),
        (b":old$", [b"*:old"]),
        (rb"^(a|b):\d+$", [b"a:[0-9]*", b"b:[0-9]*"]),
        (b"{a*,b*}", [b"a*", b"b*"]),
        (b"a*,b*", [b"a*", b"b*"]),
        (rb'"a\x0a\x22b"', [b'a?"b']),
        (b"'tmp:*'", [b"tmp:*"]),
        (b"tmp:* ", [b"tmp:*"]),
        (b"tmp:%", [b"tmp:*"]),
        (b"tmp:", [b"tmp:*"]),
    ],
)
def test_the_glob_that_was_probably_meant(pattern, globs):
    assert list(lookalike(pattern).globs) == globs


@pytest.mark.parametrize(
    "glob", [b"app.cache.*", b"*.tmp", b"*.*", b"{user:1}:*", b"[^$|]*", b"auth0|*", rb"keep\.*"]
)
def test_an_ordinary_glob_looks_like_nothing_else(glob):
    assert lookalike(glob) is None


@given(st.text("^$.*+|(){},'\"% :;adx0\n", max_size=8).map(str.encode))
def test_the_suggested_escape_is_accepted_and_keeps_the_meaning(pattern):
    if found := lookalike(pattern):
        assert lookalike(found.literal) is None
        assert matches(found.literal, pattern)


@pytest.mark.parametrize("where", [None, ffscan.Where(no_ttl=True)])
async def test_each_pattern_that_found_nothing_gets_its_hint_once(cluster, caplog, where):
    cluster.pipe([("SET", "tmp:1", 1), ("SET", "^odd", 1)])
    selection = {"match": ["^tmp:", "^odd", "absent:*"], "where": where}
    await pages_of(cluster, **selection)
    async with ffscan.connect(cluster.url) as client:
        await ffscan.delete_keys(client, dry_run=True, **selection)
    assert len(caplog.messages) == 2
    assert all("'^tmp:' found no key" in each and "'tmp:*'" in each for each in caplog.messages)


async def test_an_exclude_that_is_no_glob_stops_a_write_and_warns_a_reader(server, caplog):
    fill(server, 3, b"tmp:keep:%d")
    selection = {"match": "tmp:*", "exclude": "tmp:keep:.*"}
    async with ffscan.connect(server.url) as client:
        with pytest.raises(ffscan.ConfigError, match=r"'tmp:keep:\*', or 'tmp:keep:\\\.\*'"):
            await ffscan.delete_keys(client, **selection)
    assert len(keys_in(await pages_of(server, **selection))) == 3
    assert "may not spare" in caplog.text


def test_only_a_state_that_needs_it_has_the_newest_token():
    assert ScanState.start(match="a*").to_token().startswith("ffs1.")
    assert ScanState.start(**TWO_BUT_ONE).to_token().startswith("ffs3.")


@pytest.mark.parametrize("url", ["${X}", "$X", "redis://${HOST}:6379", "redis://:${PW}@127.0.0.1"])
def test_a_variable_in_a_config_file_points_to_the_environment(tmp_path, url):
    (file := tmp_path / "c.toml").write_text(f'url = "{url}"')
    with pytest.raises(ffscan.ConfigError, match="FFSCAN_URL"):
        ffscan.load_config(file)
