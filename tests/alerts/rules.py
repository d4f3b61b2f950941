"""The manual's alerts, judged by promtool on what a `Monitor` exports. `nox -s alerts` runs these.

Days cannot be waited for, so each test gives the monitor its reports on a clock of its own, and
scrapes it once a minute. Times are in minutes.
"""

import collections
import json
import re
import subprocess
import types
from pathlib import Path

import prometheus_client
import pytest

import ffscan
from ffscan._service import metrics

MANUAL = (Path(__file__).parents[2] / "docs/operating.md").read_text()
(RULES,) = re.findall(r"```yaml\n(groups:.*?)```", MANUAL, re.DOTALL)
HOUR, DAY = 60, 1440
START = 3 * DAY
"""promtool's clock begins at 0, and a timestamp of 0 must look long ago."""

FINDING = ffscan.Finding(kind="missing_entry", partition=0, key="k")
GOOD = {"complete": True}
FAILED = {"errors": {0: OSError()}}
UNREPAIRED = {**GOOD, "findings": [FINDING], "unrepaired": 1}
REPAIRED = {**GOOD, "findings": [ffscan.Finding(kind="k", partition=0, key="k", repaired=True)]}

intervals = pytest.mark.parametrize("interval", [1, HOUR, DAY], ids=["minutely", "hourly", "daily"])


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(interval, reports, *, until, firing, gone_at=None):
        """`reports` maps a minute to a report's fields. `firing` gives each alert's minutes."""
        registry = prometheus_client.CollectorRegistry()
        scanner = ffscan.IndexReconciler(interval=60 * interval)
        cfg = ffscan.Config("redis://127.0.0.1", scanners=[scanner])
        monitor = ffscan.Monitor(cfg, registry=registry)
        clock = types.SimpleNamespace()
        monkeypatch.setattr(metrics, "time", clock)
        series = collections.defaultdict(dict)
        for minute in range(gone_at or until):
            clock.time = lambda minute=minute: 60 * (START + minute)
            if minute in reports:
                monitor(ffscan.Report(scanner=scanner.name, cycle=minute, **reports[minute]))
            for family in registry.collect():
                for name, labels, value, *_ in family.samples:
                    if name in RULES:
                        pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
                        series[f'{name}{{job="ffscan",{pairs}}}'][minute] = f"{value:f}"
        test = {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": f"_x{START + min(seen)} {' '.join(seen.values())} stale"}
                for name, seen in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": "sum by (alertname) "
                    f'(count_over_time(ALERTS{{alertstate="firing"}}[{60 * until - 30}s]))',
                    "eval_time": f"{START + until - 1}m",
                    "exp_samples": [
                        {"labels": f'{{alertname="Ffscan{name}"}}', "value": minutes}
                        for name, minutes in firing.items()
                    ],
                }
            ],
        }
        (tmp_path / "rules.yml").write_text(RULES)
        (tmp_path / "test.yml").write_text(
            json.dumps({"rule_files": ["rules.yml"], "tests": [test]})
        )
        result = subprocess.run(
            ["promtool", "test", "rules", "test.yml"], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return check


def every(interval, fields, start, until):
    return dict.fromkeys(range(start, until, interval), fields)


@intervals
@pytest.mark.parametrize("fields", [GOOD, REPAIRED], ids=["clean", "repaired"])
def test_a_healthy_job_raises_no_alert(check, interval, fields):
    """It is silent between cycles, and findings that it repairs are no trouble."""
    until = 3 * interval + HOUR
    check(interval, every(interval, fields, 0, until), until=until, firing={})


@pytest.mark.parametrize("interval", [HOUR, DAY])
def test_cycles_that_take_most_of_their_interval_raise_no_alert(check, interval):
    """The first is slow, the second is quick, and the third is slow again."""
    reports = dict.fromkeys([interval - 1, interval, 3 * interval - 1], GOOD)
    check(interval, reports, until=3 * interval, firing={})


@intervals
def test_a_job_that_begins_to_fail_is_reported(check, interval):
    """The alert fires after two intervals and ten minutes, and ends with the next full cycle."""
    mended = 2 * interval + 11 + 30
    reports = {**every(interval, FAILED, 0, mended), 0: GOOD, mended: GOOD}
    check(interval, reports, until=mended + 5, firing={"NotCompletingCycles": 30})


@intervals
def test_a_job_that_never_succeeds_is_reported(check, interval):
    """The alert fires five minutes after the first failure, whatever the interval."""
    check(interval, every(interval, FAILED, 0, 35), until=35, firing={"NotCompletingCycles": 30})


def test_a_frequent_job_that_never_reports_is_reported(check):
    """Only a scanner with a long interval is excused until its first report."""
    check(1, {}, until=35, firing={"NotCompletingCycles": 30})


def test_a_process_that_is_gone_is_reported(check):
    """That takes five minutes, even for a daily job."""
    check(DAY, {0: GOOD}, gone_at=10, until=45, firing={"NotCompletingCycles": 30})


@intervals
def test_findings_that_stay_are_reported_until_a_cycle_is_clean(check, interval):
    """The alert fires after half an hour, with no gaps, and a failed cycle does not end it."""
    mended = 3 * max(interval, HOUR)
    reports = {**every(interval, UNREPAIRED, 0, mended), interval: FAILED, mended: GOOD}
    check(interval, reports, until=mended + 5, firing={"UnrepairedFindings": mended - 30})


@intervals
def test_overdue_items_and_dead_letters_are_reported(check, interval):
    """The first must last for five minutes, and the second fires at once."""
    reports = every(interval, {**GOOD, "backlog": 1, "oldest_overdue": 61, "dead": 1}, 0, 35)
    check(interval, reports, until=35, firing={"FallingBehind": 30, "DeadLetters": 35})
