"""`ffscan compare`, from a shared server to a shared cluster unless a test needs its own."""

import json
import signal
import sys

import pytest

from ffscan._cli.key_lists import read_keys
from ffscan._cli.other_side import _VARIABLES
from ffscan._errors import ConfigError
from ffscan._io.endpoint import parse_endpoint
from ffscan._jobs.compare.bookmark import Bookmark
from ffscan._jobs.compare.result import Compared, Difference, DifferingFamily
from ffscan._reports import differences
from tests.io.test_acl import user
from tests.support.running import cli, on_terminal, started
from tests.support.servers import Sentinel, fill, wait_until

ODD = b'odd:\xff\x1b[2J"\n'
PLANTED = {
    b"user:1": "missing",
    ODD: "extra",
    b"user:2": "type",
    b"user:3": "value",
    b"user:4": "ttl",
    b"cart:1": "value",
}
IN_A_HURRY = """
import runpy
from ffscan._jobs.compare import suspects
suspects.STILL_FOR, suspects._PAUSES = 0.15, (0.05, 0.1)
runpy.run_module("ffscan", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(
        "tests.support.running.command",
        lambda *arguments: [sys.executable, "-c", IN_A_HURRY, *map(str, arguments)],
    )


def plant(first, second):
    for side in first, second:
        fill(side, 50, b"user:%d")
        side.pipe([("HSET", "cart:1", "coupon", f"secret-{side.url}")])
    second.pipe(
        [
            ("DEL", "user:1"),
            ("SET", ODD, "secret"),
            ("DEL", "user:2"),
            ("SADD", "user:2", "secret"),
            ("SET", "user:3", "secret"),
            ("EXPIRE", "user:4", 1000),
        ]
    )


def test_the_table_has_families_kinds_and_details_but_no_value(server, cluster):
    plant(server, cluster)
    screen = on_terminal("compare", server.url, cluster.url).decode()
    rows = [line.split() for line in screen.splitlines()]
    for kind in "missing", "type", "value", "ttl":
        assert ["user:*", kind, "1"] in rows
    assert "coupon" in screen
    assert "reported" in screen  # The progress bar.
    assert "different: 1 key missing from the second, 1 key extra in the second" in screen
    assert "secret" not in screen
    assert "\x1b[2J" not in screen


def test_a_second_run_checks_just_the_keys_that_the_first_has_listed(server, cluster, tmp_path):
    """Both run as a user with the least rights that the manual gives."""
    plant(server, cluster)
    urls = [user(side, "connect", "scan", "members", "compare") for side in (server, cluster)]
    result = cli("compare", *urls, "--format", "jsonl")
    assert result.returncode == 3, result.stderr
    assert "secret" not in result.stdout + result.stderr
    (listed := tmp_path / "differences").write_text(result.stdout)
    kinds = [json.loads(line)["difference"] for line in result.stdout.splitlines()]
    assert sorted(zip(read_keys(str(listed)), kinds, strict=True)) == sorted(
        ((0, key), kind) for key, kind in PLANTED.items()
    )

    for side in server, cluster:
        side.pipe(("SET", key, "mended") for key in PLANTED)
    server.call("SET", "unlisted", 1)
    again = cli("compare", *urls, "--keys-from", listed)
    assert (again.returncode, again.stdout) == (0, ""), again.stderr
    assert "the same: compared 6 keys" in again.stderr


def test_no_command_acts_on_the_line_of_another_database(server, tmp_path):
    fill(server, 3)
    lines = [{"key": "key:0", "db": 0}, {"key": "key:1", "db": 3}, {"key": "key:2"}]
    (listed := tmp_path / "list").write_text("\n".join(map(json.dumps, lines)))
    result = cli("delete", server.url, "--keys-from", listed, "--yes")
    assert server.call("KEYS", "*") == [b"key:1"]
    assert "database 3 are left out" in result.stderr


@pytest.mark.parametrize("db", ['"3"', "-1", "true", "1.5", '1, "db": 2'])
def test_a_line_with_an_unclear_database_is_refused(db, tmp_path):
    (listed := tmp_path / "list").write_text(f'{{"key": "a", "db": {db}}}')
    with pytest.raises(ConfigError, match='line 1: its "db"'):
        list(read_keys(str(listed)))


def test_a_password_goes_to_its_own_side_alone(new_server, tmp_path):
    """Both servers have one password, so a side that was sent the other's would let it in."""
    sides = new_server(), new_server()
    for side in sides:
        side.call("ACL", "SETUSER", "ops", "on", ">hunter2", "+@all", "~*")
    urls = [side.url.replace("//", "//ops@") for side in sides]
    (file := tmp_path / "password").write_text("hunter2\n")

    result = cli("compare", *urls, "--password-file", file, env={"FFSCAN_PASSWORD": "hunter2"})
    assert result.returncode == 1
    assert f"OTHER_URL: {sides[1].address} does not accept" in result.stderr
    other = {"FFSCAN_OTHER_PASSWORD": "hunter2"}
    result = cli("compare", *urls, "--other-password-file", file, env=other)
    assert f"error: {sides[0].address} does not accept" in result.stderr
    assert cli("compare", *urls, "--password-file", file, env=other).returncode == 0


def test_each_sides_sentinels_have_their_own_password(monkeypatch):
    url = "redis+sentinel://127.0.0.1/main"
    monkeypatch.setenv("FFSCAN_SENTINEL_PASSWORD", "first")
    assert parse_endpoint(url, _VARIABLES).sentinel.credentials.get_credentials() == ()
    monkeypatch.setenv("FFSCAN_OTHER_SENTINEL_PASSWORD", "second")
    assert parse_endpoint(url, _VARIABLES).sentinel.credentials.get_credentials() == (b"second",)
    assert parse_endpoint(url).sentinel.credentials.get_credentials() == (b"first",)


def test_other_map_leads_to_the_primary_that_the_other_sides_sentinel_names(
    server, new_server, stack
):
    announced, reachable = new_server(), new_server()
    sentinel = Sentinel(stack, f"sentinel monitor main 127.0.0.1 {announced.port} 1")
    for side in server, reachable:
        fill(side, 5)
    line = "compare", server.url, f"redis+sentinel://{sentinel.address}/main"
    pair = f"{announced.address}={reachable.address}"
    assert cli(*line, "--other-map", pair).returncode == 0
    assert cli(*line, "--map", pair).returncode == 3


def test_bad_usage_is_refused_with_its_cause(server):
    for others, cause in [
        ([], "needs two URLs"),
        ([server.url], "same"),
        (["redis://:hunter2/x@127.0.0.1"], "FFSCAN_OTHER_PASSWORD"),
    ]:
        result = cli("compare", server.url, *others)
        assert (result.returncode, result.stdout) == (2, "")
        assert cause in result.stderr
        assert "hunter2" not in result.stderr


def test_it_says_where_idle_times_cannot_be_spared(server, cluster):
    for side in server, cluster:
        fill(side, 5)
    result = cli("compare", user(server, "+@all", "~*", "-client"), cluster.url)
    assert result.returncode == 0
    assert result.stderr.count("idle time") == 1
    assert server.address in result.stderr


def test_a_run_that_was_stopped_goes_on_and_keeps_its_verdict(server, cluster, tmp_path):
    """The one difference is in the first slot, so the last run finds none of its own."""
    for side in server, cluster:
        fill(side, 6000)
    cluster.call("SET", "{06S}lost", 1)
    path = tmp_path / "checkpoint"
    line = "compare", cluster.url, server.url, "--checkpoint", path, "--format", "jsonl"

    def saved():
        return Bookmark.from_token(json.loads(path.read_text())["token"])

    with started(*line, "--count", 10, "--rate", 2) as process:
        assert json.loads(process.stdout.readline())["key"] == "{06S}lost"
        wait_until(lambda: saved().counts, "a checkpoint past the difference")
    killed_at = saved().keys

    with started(*line, "--count", 10, "--rate", 2) as process:
        wait_until(lambda: saved().keys > killed_at, "a later checkpoint")
        process.send_signal(signal.SIGINT)
        assert b"the same command goes on" in process.communicate()[1]
        assert process.returncode == 130

    for words in "leaves out the 1 that earlier runs found", "that is the checkpoint's verdict":
        result = cli(*line)
        assert (result.returncode, result.stdout) == (3, "")
        assert "different: 1 key missing from the second" in result.stderr
        assert words in result.stderr


def test_a_run_that_leaves_keys_out_fails(server, cluster):
    """Without INFO, nothing tells which databases hold keys."""
    result = cli("compare", user(server, "+@all", "~*", "-info"), cluster.url)
    assert result.returncode == 1
    assert "name a database in the URL" in result.stderr
    assert "incomplete: " in result.stderr


def test_a_checkpoint_is_of_one_job_and_one_pair(server, cluster, new_server, tmp_path):
    path = tmp_path / "checkpoint"
    assert cli("compare", server.url, cluster.url, "--checkpoint", path).returncode == 0
    saved = path.read_text()
    for line in [
        ("compare", server.url, new_server().url),
        ("compare", server.url, cluster.url, "--names-only"),
        ("scan", server.url),
    ]:
        result = cli(*line, "--checkpoint", path)
        assert (result.returncode, path.read_text()) == (2, saved), (line, result.stderr)


def test_keys_that_could_not_be_judged_are_neither_a_difference_nor_a_pass():
    def verdict(complete=True, **counts):
        return differences.verdict(Compared(state=Bookmark(), complete=complete, counts=counts))

    assert verdict() == "the same"
    assert verdict(changing=1, unchecked=1) == "undecided"
    assert verdict(changing=1, ttl=1) == "different"
    assert verdict(complete=False) == "incomplete"


def test_a_long_table_still_counts_every_key():
    families = tuple(
        DifferingFamily(
            pattern=f"f{n}:*",
            exclude=(),
            counts={"ttl": 2},
            examples=(Difference(b"f%d:1" % n, 3, "ttl", "a\x1bb"),),
        )
        for n in range(35)
    )
    lines = differences.as_table(Compared(state=Bookmark(), families=families, dbs=(0, 3)))
    assert "  f0:1 in database 3  (a\\x1bb)\n" in lines
    assert lines.split()[-4:] == ["(other", "families)", "ttl", "10"]
