"""`KeyspaceScanner` on a cluster that is ill or rebuilt, and in a dry run."""

import functools

import pytest

import ffscan
from ffscan._demo import servers
from ffscan._jobs.keys import scanner as scanner_module
from ffscan._scan.options import Options
from ffscan.state import key_slot
from tests.support.running import reports_of, run
from tests.support.servers import everywhere, fill


def collector(seen, meanwhile=lambda ctx: None, **options):
    async def handler(ctx, page):
        seen.setdefault(ctx.cycle, set()).update(page.keys)
        meanwhile(ctx)

    return ffscan.KeyspaceScanner(name="keys", handler=handler, interval=0.01, **options)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(scanner_module, "Options", functools.partial(Options, patience=0.5))


def test_a_dead_shard_fails_each_cycle_and_stops_no_other_shard(new_cluster, impatient):
    cluster, seen = new_cluster("--cluster-require-full-coverage", "no"), {}
    dead = cluster.primaries[2]
    names = (b"new:%d" % i for i in range(300))
    new = {key for key in names if cluster.owners[key_slot(key)] is not dead}
    fill(cluster, 300)
    reports = []

    def on_report(report):
        reports.append(report)
        if report.cycle == 1:
            dead.kill()
        if report.cycle == 2:
            cluster.pipe(("SET", key, 1) for key in new)

    run(cluster, collector(seen), cycles=3, on_report=on_report)
    assert new <= seen[3]
    assert [each.complete for each in reports] == [True, False, False]
    assert reports[2].errors[0].slots.lowest == cluster.owners.index(dead)
    assert "allow_non_covered_slots" not in str(reports[2].errors[0])


def test_a_slot_that_stalls_for_good_does_not_starve_the_others(new_cluster, impatient):
    cluster, seen = new_cluster(), {}
    keys = fill(cluster, 300)
    cluster.owners[0].call("CLUSTER", "SETSLOT", 0, "MIGRATING", cluster.primaries[1].id)
    reports = reports_of(cluster, collector(seen), cycles=3)
    assert not any(each.complete for each in reports)
    assert seen[3] == keys


def test_a_cluster_that_is_rebuilt_in_mid_scan_is_scanned_afresh(new_cluster):
    cluster, seen, new = new_cluster(), {}, set()
    fill(cluster, 3000)

    def rebuild(ctx):
        if not new:
            everywhere(cluster, "FLUSHALL")
            everywhere(cluster, "CLUSTER", "RESET", "HARD")
            servers.Cluster(cluster.primaries).wait_until_ok()
            new.update(fill(cluster, 300, b"new:%d"))

    (report,) = reports_of(cluster, collector(seen, rebuild, count=20))
    assert report.complete
    assert new <= seen[1]


def test_a_dry_run_counts_every_key_and_keeps_a_thousand(cluster):
    fill(cluster, 2500)
    summary = run(cluster, collector({}, count=100), dry_run=True)
    assert summary.outcomes == {"planned": 2500, "unlisted": 1500}
    assert len(summary.planned) == 1000


@pytest.mark.parametrize(("keys", "clean"), [(0, True), (5, False)])
def test_a_dry_run_is_clean_only_if_it_left_no_key_unexamined(cluster, keys, clean):
    fill(cluster, keys)
    summary = run(cluster, collector({}), dry_run=True)
    assert summary.complete
    assert summary.unexamined == keys
    assert summary.clean is clean
