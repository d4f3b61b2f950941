"""`key_stats` and `ffscan stats` on real servers."""

import pickle

import pytest

import ffscan
from ffscan._jobs.stats.census import Census
from ffscan._jobs.stats.tally import Tally
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from ffscan.state import key_slot
from tests.faults.scenarios import READ_REPLICAS, SCENARIOS, Stage, atomic_scenarios
from tests.io.test_acl import user
from tests.support.servers import fill


async def stats_of(deployment, **options):
    async with ffscan.connect(getattr(deployment, "url", deployment)) as client:
        return await ffscan.key_stats(client, **options)


def plant(deployment):
    deployment.pipe(
        [
            *(("HSET", f"user:{n}:cart", "item", "x" * 50) for n in range(600)),
            *(("SET", f"session:{n}", 1, "EX", 1800) for n in range(300)),
            *(("SET", f"session:{n}", 1) for n in range(300, 400)),
            ("SET", "{acme}:report", "x" * 500_000, "EX", 3 * 86_400),
        ]
    )


def bytes_on(server):
    return sum(
        server.pipe(("MEMORY", "USAGE", key, "SAMPLES", 0) for key in server.call("KEYS", "*"))
    )


async def test_every_figure_is_exact_on_a_quiet_server(deployment):
    plant(deployment)
    stats = await stats_of(deployment, count=50)
    assert stats.complete
    assert stats.keys == 1001
    assert stats.overcount_keys == 0
    assert stats.bytes == sum(map(bytes_on, deployment.primaries))
    assert stats.without_ttl == 700
    assert [(each.pattern, each.keys, each.without_ttl, each.types) for each in stats.families] == [
        ("{acme}:report", 1, 0, {"string": 1}),
        ("user:*:cart", 600, 600, {"hash": 600}),
        ("session:*", 400, 100, {"string": 400}),
    ]
    assert stats.biggest[0].key == b"{acme}:report"
    assert {each.within: each.keys for each in stats.expiries if each.keys} == {
        3600: 300,
        7 * 86_400: 1,
    }
    assert {each.address: (each.keys, each.bytes) for each in stats.nodes} == {
        each.address: (each.call("DBSIZE"), bytes_on(each)) for each in deployment.primaries
    }
    assert pickle.loads(pickle.dumps(stats)) == stats


async def test_the_heaviest_slot_names_its_hash_tag(cluster):
    plant(cluster)
    heaviest = (await stats_of(cluster)).slots[0]
    assert (heaviest.slot, heaviest.tag) == (key_slot("acme"), b"acme")


async def test_only_the_selection_is_counted(cluster):
    plant(cluster)
    assert (await stats_of(cluster, match="session:*", where=ffscan.Where(no_ttl=True))).keys == 100


async def test_families_beyond_the_top_are_added_up(server):
    plant(server)
    stats = await stats_of(server, top=1)
    assert len(stats.biggest) == 1
    assert (stats.other_families, stats.others.keys) == (2, 1000)


@pytest.mark.parametrize("wrong", [{"top": 0}, {"where": {"no_ttl": True}}, {"count": -1}])
async def test_a_wrong_argument_is_named(server, wrong):
    with pytest.raises(ffscan.ConfigError, match=next(iter(wrong))):
        await stats_of(server, **wrong)


async def test_looking_changes_no_idle_time(server):
    server.call("SET", "old", "value")
    server.call("RESTORE", "old", 0, server.call("DUMP", "old"), "REPLACE", "IDLETIME", 5000)
    await stats_of(server)
    assert server.call("OBJECT", "IDLETIME", "old") >= 5000


async def test_the_least_acl_gives_every_column(deployment):
    plant(deployment)
    stats = await stats_of(user(deployment, "connect", "scan", "stats"))
    assert stats.unavailable == {}
    assert stats.keys == 1001


async def test_a_denied_figure_is_none_and_not_zero(server):
    plant(server)
    stats = await stats_of(user(server, "connect", "scan"))
    assert {stats.bytes, stats.without_ttl, stats.families[0].bytes} == {None}


MOVES = [each for each in SCENARIOS if each not in READ_REPLICAS]
QUICK = ("a_", "d3", "f_", "i_")
CASES = [
    *(
        pytest.param(each, False, marks=() if each.__name__[:2] in QUICK else pytest.mark.soak)
        for each in MOVES
    ),
    *(pytest.param(each, True, marks=pytest.mark.soak) for each in atomic_scenarios()),
]


@pytest.mark.parametrize(("scenario", "atomic"), CASES)
async def test_the_overcount_is_within_its_bound(stack, monkeypatch, scenario, atomic):
    stage = Stage(stack, scenario, atomic=atomic)
    add = Tally.add

    def add_and_disturb(tally, facts, state):
        add(tally, facts, state)
        stage.after_page(facts.keys)

    monkeypatch.setattr(Tally, "add", add_and_disturb)
    stats = await stats_of(stage.cluster, count=100)
    assert stage.played_out
    assert stats.complete
    assert 0 <= stats.keys - len(stage.keys) <= stats.overcount_keys


async def test_a_restart_that_repeats_a_pass_is_owned_up_to(new_server):
    fill(server := new_server(), 3000)
    census = Census(Selection(), ffscan.ScanState.start(), Options(count=100), 10)
    restarts = [server.restart]

    def restart_once(_db, _facts):
        if census.keys > 1000 and restarts:
            restarts.pop()()

    async with ffscan.connect(server.url) as client:
        await census.run(client, restart_once)
    stats = census.result()
    assert stats.overcount_keys > 1000
    assert stats.keys - stats.overcount_keys == 3000
    assert stats.bytes - stats.overcount_bytes == bytes_on(server)
