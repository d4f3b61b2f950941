"""`stats --sample`: its margins over many seeds, and its draws from real servers."""

import collections
import json
import random
import re
import time

import pytest
import trio

import ffscan
from ffscan._cli.stats import progress_words
from ffscan._jobs.stats.margins import Stratum, scaled_bytes, scaled_keys
from ffscan._reports.baseline import Baseline, BlindSpot, FamilyTotal, Purview
from ffscan._reports.growth import compare
from tests.keyspace.test_idle import replica_of
from tests.support.running import cli
from tests.support.servers import everywhere, fill

SIZES = {
    "equal": lambda rng: 100,
    "lognormal": lambda rng: int(100 * rng.lognormvariate(0, 2)) + 50,
    "pareto": lambda rng: int(100 * rng.paretovariate(1.2)),
    "one in 100 is big": lambda rng: 100_000 if rng.random() < 0.01 else 100,
}


def stats_of(deployment, *times, **arguments):
    """One result, or a list of so many."""

    async def main():
        async with ffscan.connect(deployment.url) as client:
            return [await ffscan.key_stats(client, **arguments) for _ in range(*times or [1])]

    return trio.run(main) if times else trio.run(main)[0]


def holds(row, truth, name="keys", times=1):
    return abs(getattr(row, name) - truth) <= times * getattr(row.margins, name)


def coverage(size, share, seeds):
    """How often the margins of keys and of bytes hold, for a family on three uneven nodes."""
    rng = random.Random(0)
    nodes = [
        [size(rng) if rng.random() < share * bias else 0 for _ in range(keys)]
        for keys, bias in ((40_000, 1), (9000, 0.2), (1000, 2))
    ]
    keys, total = sum(len(each) - each.count(0) for each in nodes), sum(map(sum, nodes))
    draws = [max(100, len(each) // 50) for each in nodes]
    strata = [
        Stratum(db=0, address="", draws=count, weight=len(each) / count)
        for each, count in zip(nodes, draws, strict=True)
    ]
    held = collections.Counter()
    for seed in range(seeds):
        rng = random.Random(seed)
        hits = [
            (stratum, each)
            for stratum, node in zip(strata, nodes, strict=True)
            for each in rng.choices(node, k=stratum.draws)
            if each
        ]
        value, margin = scaled_keys([stratum for stratum, _ in hits], strata)
        held["keys"] += abs(value - keys) <= margin
        value, margin = scaled_bytes(hits, strata)
        held["bytes"] += margin is None or abs(value - total) <= margin
    return held["keys"] / seeds, held["bytes"] / seeds


@pytest.mark.parametrize(
    ("sizes", "share"),
    [
        *((sizes, share) for sizes in list(SIZES)[:3] for share in (0.5, 0.05, 0.005)),
        ("one in 100 is big", 0.5),
    ],
)
def test_margins_hold_as_often_as_they_claim(sizes, share):
    assert min(coverage(SIZES[sizes], share, 300)) >= 0.95


def test_a_quarter_of_10000_draws_is_known_to_within_six_percent():
    stratum = Stratum(db=0, address="", draws=10_000, weight=100)
    value, margin = scaled_bytes([(stratum, 50)] * 2500, [stratum])
    assert value == 12_500_000
    assert 0.034 < margin / value < 0.06


def test_hash_tags_and_uneven_nodes_are_drawn_from_fairly(cluster):
    truth = {"cart:{big}:*": 12_000, "user:*": 6000, "job:{small}:*": 2000}
    for pattern, count in truth.items():
        fill(cluster, count, pattern.replace("*", "%d").encode())
    full = stats_of(cluster)
    exact = {each.pattern: each for each in full.families}
    held = []
    for stats in stats_of(cluster, 20, sample=1000):
        assert 900 <= stats.sample.drawn <= 1200
        assert (stats.complete, stats.is_partial) == (False, False)
        assert [each.keys for each in stats.nodes] == [each.keys for each in full.nodes]
        assert stats.slots[0].tag == b"big"
        assert len(stats.slots) <= 2
        assert {each.pattern for each in stats.families} == exact.keys()
        for each in stats.families:
            assert each.margins.keys < each.keys / 2
            held.append(holds(each, exact[each.pattern].bytes, "bytes"))
    assert sum(held) >= 0.8 * len(held)


def test_keys_that_have_expired_are_not_scaled_up(new_server):
    server = new_server()
    server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
    fill(server, 5000)
    server.pipe(("SET", f"old:{i}", 1, "PX", 1) for i in range(15_000))
    time.sleep(0.01)
    stats = stats_of(server, sample=4000)
    assert holds(stats, 5000, times=2.5)
    assert stats.margins.keys < 500


def test_a_replica_is_refused_since_it_would_scale_up_expired_keys(new_server):
    primary = new_server()
    fill(primary, 500)
    replica = replica_of(primary, new_server)
    with pytest.raises(ffscan.Error, match=f"is a replica.*use its primary, {primary.address}"):
        stats_of(replica, sample=100)
    assert stats_of(replica).keys == 500


def test_a_server_whose_keys_have_all_expired_is_not_held_up(new_server):
    server = new_server()
    server.call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
    server.pipe(("SET", f"old:{i}", 1, "PX", 1) for i in range(5000))
    time.sleep(0.01)
    with pytest.raises(ffscan.Error, match="have just expired"):
        stats_of(server, sample=100)
    assert not server.calls("randomkey")


def test_a_selection_is_scaled_by_all_draws(deployment):
    fill(deployment, 6000)
    deployment.pipe(("SADD", f"set:{i}", 1) for i in range(2000))
    for selection in {"match": "set:*"}, {"exclude": "key:*"}, {"type": "set"}:
        assert holds(stats_of(deployment, sample=1000, **selection), 2000, times=2.5)
    assert holds(stats_of(deployment, sample=1000, shard=(0, 2)), 4000, times=2.5)
    nothing = stats_of(deployment, sample=1000, match="none:*")
    assert (nothing.keys, nothing.margins.bytes) == (0, None)
    assert nothing.margins.keys >= 20


def test_a_small_database_beside_a_big_one_is_counted_exactly(server):
    fill(server, 5000)
    server.pipe([("SELECT", 3), ("SET", "settings", 1), ("SELECT", 0)])
    stats = stats_of(server, sample=500, every_db=True)
    rows = [(each.db, each.pattern, each.keys, each.margins.keys) for each in stats.families]
    assert rows[0][:3] == (0, "key:*", 5000)
    assert rows[1:] == [(3, "settings", 1, 0)]


def test_a_sample_of_more_keys_than_there_are_is_the_full_count(deployment):
    fill(deployment, 300)
    stats = stats_of(deployment, sample=300)
    assert (stats.keys, stats.complete, stats.sample, stats.margins) == (300, True, None, None)


def test_the_work_does_not_grow_with_the_keys_and_no_idle_time_changes(server):
    server.call("SET", "model", 1)
    payload = server.call("DUMP", "model")
    server.call("DEL", "model")
    calls = []
    for count in 1000, 10_000:
        keys = [f"key:{i}" for i in range(count)]
        server.pipe(("RESTORE", key, 0, payload, "REPLACE", "IDLETIME", 5000) for key in keys)
        before = server.calls("randomkey") + server.calls("scan")
        stats_of(server, sample=500)
        calls.append(server.calls("randomkey") + server.calls("scan") - before)
    assert calls == [501, 501]
    assert min(server.pipe(("OBJECT", "IDLETIME", key) for key in keys)) >= 5000


def test_a_server_that_is_over_its_memory_can_be_sampled(new_server):
    server = new_server()
    fill(server, 2000)
    server.call("CONFIG", "SET", "maxmemory", 1)
    assert stats_of(server, sample=200).keys == 2000


def test_a_denied_draw_names_the_grant(new_server):
    server = new_server()
    fill(server, 500)
    everywhere(server, "ACL", "SETUSER", "default", "-randomkey")
    with pytest.raises(ffscan.AccessError, match=r"\+randomkey"):
        stats_of(server, sample=100)


def test_a_dead_primary_is_an_error_or_a_partial_sample(new_cluster):
    cluster = new_cluster("--cluster-require-full-coverage", "no", size=2)
    fill(cluster, 3000)

    async def main():
        async with ffscan.connect(cluster.url) as client:
            cluster.primaries[-1].process.kill()
            cluster.primaries[-1].process.wait()
            with pytest.raises(ffscan.Error, match="no primary answers"):
                await ffscan.key_stats(client, sample=300, patience=0.1)
            return await ffscan.key_stats(client, sample=300, allow_non_covered_slots=True)

    stats = trio.run(main)
    assert stats.is_partial
    assert stats.missing_slots > 5000


@pytest.mark.parametrize(
    "arguments", [{"sample": 0}, {"sample": 0.1}, {"sample": 9, "keys": ["a"]}]
)
def test_a_wrong_sample_is_refused(server, arguments):
    with pytest.raises(ffscan.ConfigError, match="sample"):
        stats_of(server, **arguments)


def test_every_format_marks_its_estimates_and_since_shows_just_real_growth(server, tmp_path):
    fill(server, 4000)
    fill(server, 2000, b"user:%d")
    first = cli("stats", server.url, "--sample", 1000, "--format", "json", "--top", 1)
    record = json.loads(first.stdout)
    assert (first.returncode, record["complete"], record["sample"]["finished"]) == (0, False, True)
    for row in record, *record["families"], *record["more_families"], *record["nodes"]:
        assert row["margins"]["keys"] > 0
    (tmp_path / "then.json").write_text(first.stdout)
    fill(server, 8000, b"user:%d")
    for style in "table", "html":
        since = "--since", tmp_path / "then.json"
        done = cli("stats", server.url, "--sample", 1000, "--format", style, *since)
        text = " ".join(re.sub("<[^>]*>", " ", done.stdout).split())
        assert done.returncode == 0
        assert "ESTIMATE" in text
        assert "PARTIAL" not in text
        assert "can miss a single huge key" in text
        assert re.search(r"key:\* ~[\d,]+ ±\d+% ~[\d.]+ KB ±\d+%", text)
        assert re.search(r"user:\* ~\+[\d,]+ ±\d+%", text)
        assert not re.search(r"key:\* ~[-+]", text)


def test_a_sample_neither_passes_nor_writes_a_policy(server, tmp_path):
    fill(server, 500)
    policy = tmp_path / "policy.toml"
    assert cli("stats", server.url, "--sample", 100, "--write-policy", policy).returncode == 2
    assert not policy.exists()
    policy.write_text('[[families]]\nmatch = "*"\ndurable = true\n')
    done = cli("stats", server.url, "--sample", 100, "--policy", policy)
    assert done.returncode == 3
    assert "NOT PASSED: --sample passes no policy" in done.stdout


def report(*families, blind_spot=None):
    return Baseline(
        families=tuple(FamilyTotal(0, *each) for each in families),
        complete=True,
        blind_spot=blind_spot,
        purview=Purview(),
        dbs=frozenset({0}),
    )


def test_only_a_full_count_shows_that_a_family_is_new_or_gone():
    full = report(("a:*", 9000, 90_000), ("rare:*", 5, 50))
    sampled = report(("b:*", 9000, 90_000, 500, 5000), blind_spot=BlindSpot(300, 0))

    def trends(then, now):
        changes = compare(then, now).changes
        return {(*c.patterns, *c.earlier_patterns)[0]: (c.trend, c.keys_change) for c in changes}

    rare = {"rare:*": ("unknown", None)}
    assert trends(full, sampled) == {"a:*": ("unknown", -9000), "b:*": ("new", 9000)} | rare
    assert trends(sampled, full) == {"a:*": ("unknown", 9000), "b:*": ("gone", -9000)} | rare


def test_a_huge_key_that_a_sample_missed_is_no_growth():
    sampled = report(("a:*", 9100, 90_000, 200, 2000), blind_spot=BlindSpot(300, 1_100_000))
    (missed,) = compare(sampled, report(("a:*", 9000, 1_090_000))).changes
    (grown,) = compare(sampled, report(("a:*", 9000, 5_090_000))).changes
    assert (missed.keys_change, missed.bytes_change, grown.bytes_change) == (None, None, 5_000_000)


@pytest.mark.parametrize(
    ("share", "seconds", "is_mentioned"), [(0.1, 7, True), (0.1, 5, False), (0, 1, False)]
)
def test_the_progress_line_of_a_long_run_mentions_the_flag(share, seconds, is_mentioned):
    assert ("--sample" in progress_words(5, share, seconds, could_sample=True)) is is_mentioned
