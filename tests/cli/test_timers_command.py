"""`ffscan timers`, against real servers."""

import json
import shlex
import time

import hypothesis
import pytest
from hypothesis import strategies as st

import ffscan
from ffscan._cli.timers_members import as_argument, for_shell, from_argument
from ffscan._deadlines.lease_store import lease_keys
from ffscan._deadlines.overview import TimerSet
from tests.cli.shell import shell
from tests.io.test_acl import user
from tests.support.running import cli

KEYS = lease_keys(b"due")
PARTED = "--key", "due:{partition}", "--unit", "seconds", "--partitions"


def timers(verb, deployment, *arguments, key="due", unit="seconds"):
    return cli("timers", verb, deployment.url, "--key", key, "--unit", unit, *arguments)


def claimed(member, seconds, *, owner="-", error=""):
    """The commands that store a record, whose lease or wait ends in so many seconds."""
    ends = int((time.time() + seconds) * 1000)
    parked = (ends + 0.3715) / 1000
    return [
        ("ZADD", "due", repr(parked), member),
        ("HSET", KEYS.claims, member, f"{owner} 2 5 {parked!r} {ends} {error}"),
        ("ZADD", KEYS.checks, ends, member),
        *([("ZADD", KEYS.stuck, 5, member)] if error else []),
    ]


def test_show_tells_each_state_from_the_others(deployment):
    now = time.time()
    deployment.pipe(
        [
            *claimed("running", 30, owner="a"),
            *claimed("running again", 30, owner="a", error="OSError: once"),
            *claimed("lapsed", -5, owner="a"),
            *claimed("retrying", 60, error="OSError: no mail"),
            *claimed("moved", 60, error="OSError: old"),
            ("ZADD", "due", now + 900, "moved", "inf", "never", now - 9, "late", now * 1000, "ms"),
            ("HSET", KEYS.dead, "dead", "5 OSError: \x1b[2J"),
        ]
    )
    result = timers("show", deployment, "--format", "json")
    shown = json.loads(result.stdout)
    assert (result.returncode, shown["exact"]) == (3, True)
    expected = {"waiting": 2, "overdue": 2, "running": 2, "retrying": 1, "dead": 1, "held": 1}
    assert shown["counts"] == expected
    members = [each["member"] for each in shown["next"]]
    assert members == ["late", "lapsed", "retrying", "moved", "never"]
    table = timers("show", deployment).stdout
    assert all(text in table for text in ("OSError: \\x1b[2J", "no mail", "like milliseconds"))


def test_show_reads_what_a_real_scanner_stored(server, tmp_path):
    (tmp_path / "failing.py").write_text("def handle(ctx, item):\n    raise OSError('no mail')")
    (tmp_path / "f.toml").write_text(
        '[[scanners]]\nkind = "deadline"\nname = "a"\nkey = "due"\nunit = "seconds"\n'
        'handler = "failing:handle"\nlease = 30\nbackoff = 600'
    )
    server.call("ZADD", "due", 1, "m")
    line = "ffscan run --config f.toml --once >&2; ffscan timers show --config f.toml --format json"
    (timer,) = json.loads(shell(line, server, tmp_path).stdout)["retrying"]
    assert (timer["member"], timer["attempts"], timer["error"]) == ("m", 1, "OSError: no mail")


async def test_beyond_the_records_that_are_read_counts_are_estimated_and_marked(server):
    server.pipe([each for n in range(50) for each in claimed(f"r{n}", 10 + n, error="E")])
    server.pipe([*claimed("running", 600, owner="a"), ("ZADD", "due", "inf", "waiting")])
    async with ffscan.connect(server.url) as client:
        due = TimerSet(client, b"due", 1000)
        overview = await due.overview(await due.size(), top=3, most_records=5)
    assert not overview.exact
    assert [overview.counts[each] for each in ("waiting", "running", "retrying")] == [1, 1, 50]


@pytest.mark.parametrize(("seconds", "status"), [(600, 0), (-5, 0), (-600, 3)])
def test_a_set_is_unclean_once_a_timer_is_long_overdue(server, seconds, status):
    server.call("ZADD", "due", time.time() + seconds, "m")
    assert timers("show", server).returncode == status


@pytest.mark.parametrize("words", [["show"], ["retry", "--all"], ["cancel", "m"]])
def test_a_mistyped_key_is_no_healthy_set(server, words):
    result = timers(words[0], server, *words[1:], key="deu")
    assert (result.returncode, result.stdout) == (1, "")
    assert "deu in database 0" in result.stderr


def test_a_key_of_another_type_is_named(server):
    server.call("SET", "due", 1)
    result = timers("show", server)
    assert result.returncode == 1
    assert result.stderr.startswith("ffscan: error: due is not a sorted set")


def test_too_few_partitions_are_refused(server):
    server.call("ZADD", "due:2", 1, "m")
    result = cli("timers", "show", server.url, *PARTED, "2")
    assert result.returncode == 2
    assert "more than 2 partitions" in result.stderr


def test_add_files_a_member_and_moves_one_in_the_partition_where_it_is(cluster):
    cluster.call("ZADD", "due:0", 1, "a")  # Its CRC-32 would put it in the last.
    result = cli(
        "timers", "add", cluster.url, *PARTED, "4", "--at", "2030-01-01T01:00+01", "a", "b"
    )
    assert [line.split(",")[0] for line in result.stdout.splitlines()] == ["moved a", "added b"]
    assert float(cluster.call("ZSCORE", "due:0", "a")) == 1893456000
    assert [cluster.call("ZCARD", f"due:{n}") for n in range(4)] == [1, 1, 0, 0]


@pytest.mark.parametrize("words", [["add", "--after", "1m", "new"], ["retry", "--all"]])
def test_nothing_is_written_in_a_unit_that_the_set_contradicts(server, words):
    server.pipe([("ZADD", "due", time.time() * 1000, "m"), ("HSET", KEYS.dead, "d", "1 E")])
    result = timers(words[0], server, *words[1:])
    assert (result.returncode, server.call("ZCARD", "due")) == (2, 1)
    assert "--unit" in result.stderr


def test_a_server_that_may_evict_the_set_needs_the_flag_and_is_pointed_out(new_server):
    server = new_server("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
    refused = timers("add", server, "--after", "1h", "m")
    assert (refused.returncode, server.call("ZCARD", "due")) == (1, 0)
    assert "--allow-eviction" in refused.stderr
    assert timers("add", server, "--after", "1h", "m", "--allow-eviction").returncode == 0
    shown = timers("show", server)
    assert shown.returncode == 3
    assert "allkeys-lru" in shown.stderr


def test_members_that_are_printed_can_be_pasted_into_a_shell(server, tmp_path):
    members = [b"", b"a b", b"$(false)'", b"\xff\0\n", b'"q"', b"--all", b"redis://h", "é".encode()]
    server.pipe([("HSET", KEYS.dead, member, "1 E") for member in members])
    table = timers("show", server).stdout.partition("ERROR\n")[2]
    words = " ".join(line.rpartition(" dead ")[0] for line in table.splitlines())
    result = shell(f"ffscan timers retry --key due --unit seconds {words}", server, tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(server.call("ZRANGE", "due", 0, -1)) == sorted(members)


@hypothesis.given(st.binary() | st.text('"\\x0a-').map(str.encode))
def test_every_member_is_read_back_as_it_was_printed(member):
    assert for_shell(member).isprintable()
    assert shlex.split(for_shell(member)) == [as_argument(member)]
    assert from_argument(as_argument(member)) == member


@pytest.mark.parametrize(("verb", "left"), [("cancel", 0), ("retry", 1), ("show", 0)])
def test_a_missing_member_is_named_and_the_others_are_served(server, verb, left):
    server.call("HSET", KEYS.dead, "there", "1 E")
    result = timers(verb, server, "absent", "there")
    assert (result.returncode, server.call("ZCARD", "due")) == (1, left)
    assert server.call("HLEN", KEYS.dead) == (verb == "show")
    assert "there" in result.stdout
    assert "absent was not found" in result.stderr


def test_retry_all_revives_every_dead_letter_of_every_partition(cluster):
    keys = [lease_keys(b"due:%d" % n) for n in range(2)]
    cluster.pipe([("HSET", each.dead, f"m{n}", "1 E") for each in keys for n in range(700)])
    result = cli("timers", "retry", cluster.url, *PARTED, "2", "--all")
    assert (result.returncode, result.stdout) == (0, "revived 1,400 dead letters\n")
    assert [cluster.call("ZCARD", each.members) for each in keys] == [700, 700]
    assert [cluster.call("HLEN", each.dead) for each in keys] == [0, 0]


def test_a_config_file_needs_none_of_the_modules_that_it_names(server, tmp_path):
    table = '[[scanners]]\nkind = "deadline"\nunit = "milliseconds"\nhandler = "absent:handle"\n'
    path = tmp_path / "f.toml"
    path.write_text(
        f'url = "{server.url}"\npartitions = 1\n[[scanners]]\nkind = "absent:scanner"\n'
        f'{table}name = "a"\nkey = "a"\n{table}name = "b"\nkey = "b:{{partition}}"'
    )
    add = "timers", "add", "--config", str(path), "--after", "1h", "m"
    assert "--name one of: a, b" in cli(*add).stderr
    assert cli(*add, "--name", "b").returncode == 0
    due = float(server.call("ZSCORE", "b:0", "m")) / 1000
    assert due == pytest.approx(time.time() + 3600, abs=60)


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        (["add", "m"], "--after or --at"),
        (["add", "m", "--at", "2030-01-01 09:00"], "with its zone"),
        (["retry", "m", "--all"], "or give --all"),
        (["cancel", "m", "redis://:secret@localhost"], "among the members"),
    ],
)
def test_bad_usage_names_its_cure(server, words, cure):
    result = timers(words[0], server, *words[1:])
    assert result.returncode == 2
    assert cure in result.stderr
    assert "secret" not in result.stderr


def test_the_least_acl_will_do_even_if_it_names_each_partition(server):
    keys = "~due:0", "~due:1", "~ffscan:lease1:*"
    url = user(server, "connect", "members", "lease", "resetkeys", *keys)
    server.call("HSET", lease_keys(b"due:0").dead, "dead", "5 OSError: no mail")
    for verb, *words in ("retry", "--all"), ("add", "--after", "1h", "a"), ("cancel", "dead"):
        assert cli("timers", verb, url, *PARTED, "2", *words).returncode == 0
    shown = cli("timers", "show", url, *PARTED, "2", "--format", "json")
    assert [each["member"] for each in json.loads(shown.stdout)["next"]] == ["a"]
