"""`key_stats` and `ffscan stats` on real servers."""

import base64
import json
import pickle
import signal

import pytest

import ffscan
from ffscan._jobs.stats.census import Census
from ffscan._jobs.stats.tally import Tally
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from ffscan.state import key_slot
from tests.faults.scenarios import READ_REPLICAS, SCENARIOS, Stage, atomic_scenarios
from tests.io.test_acl import user
from tests.support.running import cli, on_terminal, started
from tests.support.servers import everywhere, fill, wait_until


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
    return sum(server.pipe(("MEMORY", "USAGE", key) for key in server.call("KEYS", "*")))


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


@pytest.mark.parametrize(
    ("command", "column"), [("memory|usage", "bytes"), ("pttl", "ttl"), ("type", "type")]
)
def test_it_goes_on_without_a_denied_column(cluster, command, column):
    plant(cluster)
    result = cli("stats", user(cluster, "connect", "scan", "stats", f"-{command}"))
    assert result.returncode == 0
    assert "user:*:cart" in result.stdout
    assert f"Left out: {column}" in result.stdout
    assert f"+{command}" in result.stderr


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

    def restart_once(tally):
        if tally.keys > 1000 and restarts:
            restarts.pop()()

    async with ffscan.connect(server.url) as client:
        await census.run(client, restart_once)
    stats = census.result()
    assert stats.overcount_keys > 1000
    assert stats.keys - stats.overcount_keys == 3000
    assert stats.bytes - stats.overcount_bytes == bytes_on(server)


def test_json_has_the_figures_and_every_name_whole(cluster):
    plant(cluster)
    cluster.call("SET", b"raw\xff", "x" * 100_000)
    record = json.loads(cli("stats", cluster.url, "--format", "json", "--top", 2).stdout)
    assert record["keys"] == 1002
    assert record["families"][0].keys() >= {"pattern", "keys", "bytes", "without_ttl"}
    assert record["biggest"][0]["key"] == "{acme}:report"
    assert base64.b64decode(record["biggest"][1]["key_base64"]) == b"raw\xff"
    assert sum(each["bytes"] for each in record["nodes"]) == record["bytes"]


def test_piped_it_is_plain_and_fits_a_screen(cluster):
    plant(cluster)
    screen = cli("stats", cluster.url).stdout
    assert screen.isascii()
    assert "\x1b" not in screen
    assert max(map(len, screen.splitlines())) <= 100
    assert len(screen.splitlines()) <= 40


def test_an_empty_server_says_so(server):
    assert cli("stats", server.url).stdout == "0 keys, 0 B on 1 node.\nThis is database 0.\n"


def test_names_take_no_effect_on_a_terminal(cluster):
    names = b"[blink]a[/blink]", b":smile:", b"{\x1b]0;title\x07}", "\x9b2J\u202e".encode()
    cluster.pipe(("SET", name, "x") for name in names)
    screen = on_terminal("stats", cluster.url)
    assert b"[blink]a[/blink]" in screen
    assert b":smile:" in screen
    assert [each for each in ("\x1b]", "\x07", "\x9b", "\u202e") if each.encode() in screen] == []


def test_ctrl_c_prints_what_it_has_as_partial(server):
    fill(server, 5000)
    before = server.calls("pttl")
    with started("stats", server.url, "--count", 10, "--rate", 20) as process:
        wait_until(lambda: server.calls("pttl") > before + 50, "some pages")
        process.send_signal(signal.SIGINT)
        screen = process.communicate()[0].decode()
    assert process.returncode == 130
    assert screen.startswith("PARTIAL")
    assert "key:*" in screen


@pytest.mark.parametrize(("flags", "status"), [(["--allow-non-covered-slots"], 3), ([], 1)])
def test_a_slot_that_nobody_serves_does_not_look_complete(new_cluster, flags, status):
    cluster = new_cluster("--cluster-require-full-coverage", "no")
    fill(cluster, 100)
    everywhere(cluster, "CLUSTER", "DELSLOTS", 7)
    result = cli("stats", cluster.url, "--format", "json", "--patience", 0.5, *flags)
    assert result.returncode == status
    assert json.loads(result.stdout)["complete"] is False
    assert "partial" in result.stderr
