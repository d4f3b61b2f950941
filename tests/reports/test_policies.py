"""Policies: their files, the check of every key, the draft, and the scheduled scanner."""

import json
import math

import attrs
import prometheus_client
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import ffscan
from ffscan._jobs.stats.policy import Declared
from ffscan._jobs.stats.policy_draft import open_draft
from ffscan._keyspace.facts import Facts
from ffscan._service.policy_file import PolicyFile
from ffscan.state._patterns import matches, sorter
from tests.io.test_acl import user
from tests.keyspace.test_stats import stats_of
from tests.reports.shop import HOSTILE, stock
from tests.support.running import cli
from tests.support.servers import everywhere, fill

POLICY = """
[[families]]
match = "session:*"
max_ttl = "1h"
max_keys = 300

[[families]]
match = "user:*"
durable = true
max_bytes = "100KB"
max_key_bytes = "10KB"

[[families]]
match = "[2lmp]*"
durable = true
"""


@pytest.fixture
def policy(tmp_path):
    (path := tmp_path / "policy.toml").write_text(POLICY)
    return path


def spoil(deployment):
    deployment.pipe(
        [
            ("SET", "session:lasting", 1),
            ("SET", "session:long", 1, "EX", 7200),
            ("SET", "user:big", "x" * 100_000),
            *(("SET", f"debug:{n}", 1, "EX", 600) for n in range(30)),
        ]
    )


globs = st.text("ab*?[]\\", max_size=4).map(str.encode)


@given(st.lists(globs, max_size=4), st.text("ab\n", max_size=3).map(str.encode))
def test_a_key_belongs_to_the_first_pattern_that_matches(patterns, key):
    fits = [matches(each, key) for each in patterns]
    assert list(sorter(patterns)([key])) == [[*fits, True].index(True) + 1]


def test_each_kind_of_violation_is_listed_with_examples(cluster, policy):
    stock(cluster)
    result = cli("stats", cluster.url, "--policy", policy)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "Policy: passed by all keys.")
    spoil(cluster)
    result = cli("stats", cluster.url, "--policy", policy, "--format", "json")
    assert result.returncode == 3
    found = {
        (each["pattern"], each["rule"]): each for each in json.loads(result.stdout)["violations"]
    }
    assert {name: each["keys"] for name, each in found.items()} == {
        ("session:*", "no_ttl"): 1,
        ("session:*", "max_ttl"): 1,
        ("session:*", "max_keys"): 302,
        ("user:*", "max_key_bytes"): 1,
        ("user:*", "max_bytes"): 101,
        ("debug:*", "undeclared"): 30,
    }
    assert found["session:*", "no_ttl"]["examples"] == ["session:lasting"]
    assert found["session:*", "max_ttl"]["examples"] == ["session:long"]
    assert all(each["examples"] for each in found.values())


def test_a_policy_that_cannot_be_checked_is_not_passed(server, policy):
    stock(server)
    result = cli("stats", user(server, "connect", "scan", "stats", "-pttl"), "--policy", policy)
    assert result.returncode == 3
    assert "NOT PASSED: the server does not tell TTLs" in result.stdout


def test_a_partial_scan_is_marked_passes_no_policy_and_writes_none(new_cluster, policy, tmp_path):
    cluster = new_cluster("--cluster-require-full-coverage", "no")
    fill(cluster, 50, b"mail:%d")
    everywhere(cluster, "CLUSTER", "DELSLOTS", 7)
    stats = "stats", cluster.url, "--patience", 0.5, "--allow-non-covered-slots"
    checked = cli(*stats, "--policy", policy, "--format", "html")
    assert checked.returncode == 3
    assert "<title>PARTIAL" in checked.stdout
    assert "NOT PASSED: the scan is partial" in checked.stdout
    drafted = cli(*stats, "--write-policy", tmp_path / "new.toml")
    assert drafted.returncode == 3
    assert drafted.stdout.startswith("PARTIAL")
    assert not (tmp_path / "new.toml").exists()


def test_a_written_policy_passes_today_and_after_growth_and_catches_a_leak(server, tmp_path):
    stock(server)
    server.pipe(("SET", name, 1) for name in HOSTILE)
    server.pipe([("SELECT", 1), ("SET", "celery", 1), ("SELECT", 0)])
    path = tmp_path / "new.toml"
    assert cli("stats", server.url, "--write-policy", path).returncode == 0
    server.pipe(("SET", f"session:{n}", "x" * 5000, "EX", 10**7) for n in range(1000))
    assert cli("stats", server.url, "--policy", path).returncode == 0
    server.call("PERSIST", "session:7")
    result = cli("stats", server.url, "--policy", path)
    assert result.returncode == 3
    assert result.stdout.endswith("no_ttl: 1 key without a TTL\n  such as session:7\n")


def test_a_draft_allows_for_a_key_that_fits_two_families(server, tmp_path):
    fill(server, 1)
    stats = trio.run(stats_of, server)
    families = [attrs.evolve(stats.families[0], pattern=each) for each in ("a:*", "*:lock", "b:*")]
    with open_draft() as draft:
        draft.add(Facts([b"a:lock", b"b:1"], ttls_ms=[-1, 5]))
        (path := tmp_path / "new.toml").write_text(
            draft.text(attrs.evolve(stats, families=families))
        )
    durable = [(each.match, each.durable) for each in PolicyFile(path).policy()]
    assert durable == [("*:lock", True), ("a:*", False), ("b:*", False)]


def test_writing_a_policy_leaves_an_existing_file_alone(server, policy):
    result = cli("stats", server.url, "--write-policy", policy)
    assert (result.returncode, result.stdout, policy.read_text()) == (2, "", POLICY)


def test_a_file_may_be_saved_and_typed_loosely(policy):
    text = '\ufeff[[families]]\r\nmatch = " a:* "\r\nmax_ttl = "2 Days"\r\nmax_keys = "5"\r\n'
    policy.write_bytes(text.encode())
    assert PolicyFile(policy).policy() == (Declared(match="a:*", max_ttl=172_800, max_keys=5),)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ('maxttl = "1d"', ":3: families.0. has the unknown key 'maxttl'; did you mean 'max_ttl'"),
        ("max_ttl = 30", ":3: .*needs a unit"),
        ('max_bytes = "2G"', "1,000s or in 1,024s"),
        ("max_keys = -1", "0 or more"),
        ('durable = true\nmax_ttl = "1d"', ":4: .*drop one of them"),
        ("[[families]]\ndurable = true", ":3: families.1. needs a pattern"),
        ('[[families]]\nmatch = "a:*"', ":4: .*repeats an earlier family"),
        ('[[families]]\nmatch = "[!a]*"', "ambiguous"),
        ("[[family]]", "did you mean 'families'"),
        ("durable = True", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_cure(policy, line, error):
    policy.write_text(f'[[families]]\nmatch = "a:*"\n{line}\n')
    with pytest.raises(ffscan.ConfigError, match=error):
        PolicyFile(policy).policy()


def test_a_family_that_can_get_no_keys_is_pointed_out(policy, caplog):
    policy.write_text('[[families]]\nmatch = "a:*"\n[[families]]\nmatch = "a:*:b"\n')
    PolicyFile(policy).policy()
    assert ":4: families[1] gets no keys, because 'a:*' comes first" in caplog.text


def test_the_scanner_exports_declared_families_and_nothing_of_a_failed_cycle(server, policy):
    stock(server)
    spoil(server)
    server.pipe([("SELECT", 1), ("SET", "session:elsewhere", 1), ("SELECT", 0)])
    config = policy.with_name("ffscan.toml")
    config.write_text('[[scanners]]\nkind = "stats"\npolicy = "policy.toml"\n')
    cfg = ffscan.load_config(config, url=server.url, cycles=1)
    monitor = ffscan.Monitor(cfg, registry=(registry := prometheus_client.CollectorRegistry()))

    def gauges_after_a_cycle(url):
        summary = trio.run(ffscan.run_scanners, attrs.evolve(cfg, url=url, on_report=monitor))
        return summary, {
            (each.name.removeprefix("ffscan_"), each.labels.get("family")): each.value
            for metric in registry.collect()
            for each in metric.samples
            if each.name.startswith(("ffscan_family", "ffscan_undeclared"))
        }

    summary, gauges = gauges_after_a_cycle(server.url)
    assert (summary.complete, summary.clean) == (True, False)
    assert {family for _, family in gauges} == {"session:*", "user:*", "[2lmp]*", None}
    assert gauges["family_keys", "session:*"] == 303
    assert gauges["family_keys_without_ttl", "session:*"] == 2
    assert gauges["family_violations", "session:*"] == 4
    assert gauges["family_violations", "[2lmp]*"] == 0
    assert gauges["family_bytes", "user:*"] > 150_000
    assert gauges["undeclared_keys", None] == 30

    summary, after = gauges_after_a_cycle(user(server, "connect", "scan", "stats", "-pttl"))
    assert not summary.complete
    assert after.keys() == gauges.keys()
    assert all(map(math.isnan, after.values()))
