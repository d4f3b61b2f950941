"""`ffscan prune` with a target, and its kind in a config file."""

import json

import pytest

import ffscan
from ffscan._jobs.prune.entry import JOURNAL, JournalEntry
from ffscan._jobs.prune.target import References
from tests.io.test_acl import user
from tests.support.running import cli, on_terminal, run

RULE = "--match", "tag:*", "--target", "item:{member}"
AT_ONCE = "--yes", "--grace", "0"


def leak(deployment, indexes=4):
    """Each index has one live member and five dead ones. Gives the records of the dead."""
    dead = [f"d{n}" for n in range(5)]
    deployment.pipe([("SADD", f"tag:{n}", "live", *dead) for n in range(indexes)])
    deployment.call("SET", "item:live", 1)
    return sorted(f"tag:{n}\t{member}" for n in range(indexes) for member in dead)


def members(deployment, indexes=4):
    return sum(deployment.call("SCARD", f"tag:{n}") for n in range(indexes))


def scheduled(folder, *lines):
    path = folder / "ffscan.toml"
    table = 'kind = "prune"', 'target = "item:{member}"', 'grace = "1ms"', *lines
    path.write_text("\n".join(['url = "redis://127.0.0.1"', "[[scanners]]", *table]))
    return ffscan.load_config(path).scanners[0]


def test_a_preview_lists_the_dead_members_and_writes_nothing(cluster, tmp_path):
    dead = leak(cluster)
    files = "--checkpoint", tmp_path / "c", "--backup", tmp_path / "b"
    result = cli("prune", cluster.url, *RULE, *files)
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, dead)
    assert "20 members would be removed and 4 left alone" in result.stderr
    assert (members(cluster), list(tmp_path.iterdir())) == (24, [])


def test_a_target_with_a_byte_that_is_no_utf8_prunes_every_index_with_all(server, tmp_path):
    server.pipe([("SADD", "tag", "a", "b"), ("SET", b"\xff:a", 1), ("SET", "?:b", 1)])
    flags = "--all", "--target", "\udcff:{member}", "--checkpoint", tmp_path / "c"
    assert cli("prune", server.url, *flags, *AT_ONCE).returncode == 0
    assert server.call("SMEMBERS", "tag") == [b"a"]


def test_what_a_killed_run_has_left_is_listed_and_counted_without_doubt(server):
    left = References.of("item:{member}", b"tag:0", "set", [b"d0"], weight=0)
    server.call("HSET", JOURNAL, "id", JournalEntry.asking_for(left, grace=0).pack())
    result = cli("prune", server.url, *RULE, *AT_ONCE)
    assert (result.returncode, result.stdout) == (0, "tag:0\td0\n")
    assert "1 member removed" in result.stderr
    assert "may have been" not in result.stderr


def test_in_a_terminal_a_preview_shows_families(server):
    leak(server, 40)
    screen = on_terminal("prune", server.url, *RULE).decode()
    (row,) = [line for line in screen.splitlines() if "tag:*" in line]
    assert row.split()[-3:] == ["40", "240", "200"]
    assert "there is no key item:d" in screen
    assert "\t" not in screen


def test_the_documented_grants_let_it_prune_and_restore_every_type(deployment, tmp_path):
    leak(deployment, 1)
    deployment.pipe(
        [
            ("ZADD", "tag:1", 1, "live", 2.5, "d0"),
            ("HSET", "tag:2", "live", 1, "d0", "value"),
            ("ZADD", "tag:3", 7, "d0"),
            ("EXPIRE", "tag:3", 5000),
        ]
    )
    url, file = user(deployment, "connect", "scan", "members", "prune"), tmp_path / "b"
    flags = "--force", "--backup", file, "--format", "jsonl"
    result = cli("prune", url, *RULE, *AT_ONCE, *flags)
    assert result.returncode == 0, result.stderr
    assert {"key": "tag:2", "member": "d0"} in map(json.loads, result.stdout.splitlines())
    assert (members(deployment, 1), deployment.call("EXISTS", "tag:3")) == (1, 0)
    restored = cli("restore", url, file, "--yes", "--format", "jsonl")
    assert restored.returncode == 0, restored.stderr
    assert sorted(restored.stdout.splitlines()) == sorted(result.stdout.splitlines())
    assert float(deployment.call("ZSCORE", "tag:1", "d0")) == 2.5
    assert deployment.call("HGET", "tag:2", "d0") == b"value"
    assert 4000 < deployment.call("TTL", "tag:3") <= 5000


@pytest.mark.soak
def test_max_holds_over_resumes_and_another_target_is_another_job(cluster, tmp_path):
    leak(cluster)
    line = "prune", cluster.url, *AT_ONCE, "--checkpoint", tmp_path / "c"
    runs = [(cli(*line, *RULE, "--max", n).returncode, members(cluster)) for n in (12, 12, 100)]
    assert runs == [(3, 12), (3, 12), (0, 4)]
    other = cli(*line, *RULE[:3], "other:{member}")
    assert (other.returncode, "another job" in other.stderr) == (2, True)


def test_a_family_without_a_live_member_is_named_on_every_run_until_forced(server, tmp_path):
    leak(server, 40)
    line = "prune", server.url, *RULE[:3], "typo:{member}", *AT_ONCE
    for _ in range(2):
        result = cli(*line, "--checkpoint", tmp_path / "c")
        assert (result.returncode, members(server)) == (3, 24)
        assert "tag:*, where no member has a key" in result.stderr
    assert (cli(*line, "--force").returncode, members(server)) == (0, 0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--match", "tag:*", "--yes"], "--yes needs --target"),
        (["--grace", "3"], "--grace needs --target"),
        (["--format", "nul"], "--format nul needs --target"),
        ([*RULE[:3], "item:", "--yes"], "must contain {member}"),
        ([*RULE[2:], "--yes"], "add --all"),
        ([*RULE, "--target", "{member}", "--yes"], "given twice"),
    ],
)
def test_bad_usage_is_refused_with_its_cure(server, flags, words):
    leak(server)
    result = cli("prune", server.url, *flags)
    assert (result.returncode, words in result.stderr, members(server)) == (2, True, 24)


def test_a_scheduled_prune_plans_in_a_dry_run_and_keeps_its_limit_and_backup(cluster, tmp_path):
    leak(cluster)
    scanner = scheduled(tmp_path, 'match = "tag:*"', 'backup = "saved.ffb"', "limit = 15")
    dry = run(cluster, scanner, dry_run=True)
    assert (len(dry.planned), members(cluster)) == (15, 24)
    first, second = run(cluster, scanner), run(cluster, scanner)
    assert [each.kind for each in first.findings] == ["limit_reached"]
    assert (first.outcomes["removed"], second.outcomes["removed"], second.clean) == (15, 5, True)
    assert (members(cluster), len(list(tmp_path.glob("saved-*.ffb")))) == (4, 2)


def test_a_scheduled_prune_reports_a_family_that_does_not_resolve(server, tmp_path):
    leak(server, 40)
    server.call("DEL", "item:live")
    summary = run(server, scheduled(tmp_path, 'match = "tag:*"'))
    assert [(each.kind, each.key) for each in summary.findings] == [("unresolved", "tag:*")]
    assert members(server) == 24


def test_a_scheduled_prune_of_every_key_is_refused_when_the_file_is_read(tmp_path):
    with pytest.raises(ffscan.ConfigError, match="all_keys"):
        scheduled(tmp_path)
