"""`ffscan check` and `ffscan run --once`: their output and their exit statuses."""

import json
import re

import pytest

from ffscan._demo.executions import PAST, Execution, config_hash, storing
from tests.support.running import cli, on_terminal


@pytest.fixture
def drifted(server):
    one, two = Execution(0, "eligible"), Execution(1, "terminal")
    server.pipe([config_hash(2), *storing([one, two]), ("DEL", one.lane_index("eligible"))])
    server.call("SREM", two.index("all_executions"), two.id)
    return one


def test_check_groups_by_kind_and_repair_makes_it_clean(server, drifted):
    result = cli("check", server.url)
    assert (re.findall(r"^\w+ \(\d\)", result.stdout, re.M), result.returncode) == (
        ["missing_entry (1)", "unlisted (1)"],
        3,
    )
    capped = cli("check", server.url, "--repair", "--max-repairs", 1)
    assert (capped.returncode, "1 left for --max-repairs" in capped.stderr) == (3, True)
    assert cli("check", server.url, "--repair").returncode == 0
    clean = cli("check", server.url)
    assert (clean.stdout, clean.stderr, clean.returncode) == (
        "",
        "ffscan: this is database 0\nffscan: clean: 2 executions checked, 0 findings\n",
        0,
    )


def test_check_gives_json_lines_and_progress_on_a_terminal(server, drifted):
    output = cli("check", server.url, "--format", "jsonl").stdout
    lines = [json.loads(line) for line in output.splitlines()]
    fields = ["kind", "partition", "execution_id", "key", "detail", "repaired"]
    assert [list(each) for each in lines] == [fields, fields]
    expected = {
        "kind": "missing_entry",
        "partition": 0,
        "execution_id": drifted.id,
        "key": drifted.lane_index("eligible"),
        "repaired": False,
    }
    assert [expected.items() <= each.items() for each in lines].count(True) == 1
    assert b"100%" in on_terminal("check", server.url)


@pytest.mark.parametrize("command", [["check"], ["run", "--once"]])
def test_no_data_is_a_failure(server, command):
    result = cli(*command, server.url)
    assert (result.returncode, "found no FlowFabric data" in result.stderr) == (1, True)


def test_check_does_not_call_an_empty_deployment_healthy(server):
    server.call(*config_hash(2))
    result = cli("check", server.url)
    assert result.returncode == 1
    assert "not one execution;" in result.stderr


def test_run_once_with_a_dry_run_a_filter_and_shards(server):
    ours = [Execution(p, timeout_at=PAST, tags={"app": "blue"}) for p in range(2)]
    server.pipe([config_hash(2), *storing([*ours, Execution(0, timeout_at=PAST)])])
    command = "run", server.url, "--once", "--namespace", "acme", "--instance-tag", "app=blue"
    assert f"would fail {ours[1].id}\n" in cli(*command, "--dry-run").stdout
    for shard, counts in ("0/2", "1 failed, 1 foreign"), ("1/2", "1 failed"):
        result = cli(*command, "--shard", shard)
        assert (result.stdout.splitlines()[0], result.returncode) == (
            f"suspension_timeout: clean: {counts}",
            0,
        )


def test_stuck_items_have_their_own_status(server):
    server.pipe([config_hash(1), ("ZADD", Execution(0).index("suspension_timeout"), 1, "junk")])
    result = cli("run", server.url, "--once")
    assert (result.returncode, "junk in partition 0 is stuck" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run", "no URL"),
        ("run URL --shard 2/2", "from 0 to N - 1"),
        ("check URL --max-repairs -1", "max_repairs must be"),
        ("scan URL --type hsh", "did you mean 'hash'"),
        ("sacn", "No such command"),
    ],
)
def test_bad_usage_is_status_2_and_names_its_cause(server, line, cause):
    result = cli(*line.replace("URL", server.url).split())
    assert result.returncode == 2
    assert result.stdout == ""
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_a_filter_that_nothing_matches_is_not_clean(server, drifted):
    server.call("SADD", drifted.index("all_executions"), Execution(0).id)
    result = cli("check", server.url, "--namespace", "typo")
    assert result.returncode == 1
    assert "not one execution that matches the filter" in result.stderr
