"""`--since`: what has grown, and what must not be called new or gone."""

import json
import os
import subprocess

import attrs
import pytest

from ffscan import ConfigError
from ffscan._reports.baseline import Baseline, FamilyTotal, Purview, read_baseline
from ffscan._reports.growth import compare
from tests.reports.shop import OLD_REPORT, stock
from tests.support.running import cli, command


def report(families, db=0, **changes):
    """Each key has ten bytes."""
    totals = tuple(FamilyTotal(db, name, keys, keys * 10) for name, keys in families.items())
    whole = Baseline(families=totals, complete=True, purview=Purview(), dbs=frozenset({db}))
    return attrs.evolve(whole, **changes)


def changes(then, now):
    return [
        (" ".join(each.patterns or each.earlier_patterns), each.trend, each.keys_change)
        for each in compare(then, now).changes
    ]


def test_the_greatest_growth_is_first_and_new_and_gone_are_marked():
    then = report({"a:*": 100, "user:*": 50, "v1:*": 30})
    now = report({"a:*": 101, "user:*": 50, "user:*:cart": 20, "v2:*": 30})
    assert changes(then, now) == [
        ("v2:*", "new", 30),
        ("user:*:cart", "new", 20),
        ("a:*", "kept", 1),
        ("user:*", "kept", 0),
        ("v1:*", "gone", -30),
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"p:*:*": 20}, {"p:v1:*": 10, "p:v2:*": 10}),
        ({"feed:*": 20}, {"feed:*": 19, "feed:ann": 1}),
        ({"cache:*": 20}, {"cache:*": 5, "cache:page:*": 15}),
        ({"*": 20}, {"*": 19, "celery": 1}),
        ({"*": 20}, {"*goods:*": 10, "*login:*": 10}),
        ({"job:17": 1}, {"job:*": 1}),
    ],
)
def test_the_same_keys_under_other_names_have_not_changed(one, other):
    for then, now in (one, other), (other, one):
        assert changes(report(then), report(now)) == [(" ".join(now), "renamed", 0)]


@pytest.mark.parametrize(
    "narrower",
    [
        report({"a:*": 5}, complete=False),
        report({"a:*": 5}, unlisted=FamilyTotal(None, "*", 7, 70)),
        report({"a:*": 5}, purview=Purview(match=("a:*",))),
        report({"a:*": 5}, purview=Purview(exclude=("b*",))),
        report({"a:*": 5}, purview=Purview(conditions={"no_ttl": True})),
        report({"a:*": 5}, db=1, other_dbs=frozenset({0})),
    ],
)
def test_a_family_that_one_report_could_not_see_is_neither_new_nor_gone(narrower):
    whole = report({"a:*": 5, "b:*": 7})
    for then, now in (whole, narrower), (narrower, whole):
        assert ("b:*", "unknown", None) in changes(then, now)
        assert compare(then, now).notes


def test_a_few_stray_keys_do_not_take_in_a_family_that_has_gone():
    then, now = report({"a:*": 100}), report({"*": 2})
    assert changes(then, now) == [("*", "new", 2), ("a:*", "gone", -100)]


def test_a_family_that_both_selections_take_is_compared():
    now = report({"a:*": 8}, purview=Purview(match=("a*",), exclude=("c:*",)))
    assert ("a:*", "kept", 3) in changes(report({"a:*": 5, "b:*": 7}), now)


def test_a_family_in_a_database_that_was_empty_is_new():
    then = report({}, other_dbs=frozenset())
    assert changes(then, report({"a:*": 5}, db=2)) == [("a:*", "new", 5)]


def test_a_family_that_was_listed_in_part_has_only_a_least_growth():
    then = report({"page:a": 1}, unlisted=FamilyTotal(None, "*", 90, 900))
    (change,) = compare(then, report({"page:*": 100})).changes
    assert (change.bytes_change, change.least_bytes_change) == (None, 90)


def test_a_report_holds_the_families_beyond_its_top(server, tmp_path):
    stock(server)
    old = tmp_path / "old.json"
    text = cli("stats", server.url, "--format", "json", "--top", 1).stdout
    old.write_text(text, encoding="utf-16")  # As PowerShell saves it.
    server.pipe(("SET", f"mail:{n}", "x" * 1000) for n in range(40, 100))
    server.pipe(("DEL", f"lock:{n}") for n in range(50))
    server.pipe([("SELECT", 1), *(("SET", f"job:{n}", 1) for n in range(30)), ("SELECT", 0)])
    record = json.loads(cli("stats", server.url, "--since", old, "--format", "json").stdout)
    rows = {each["pattern"]: each for each in record["families"]}
    assert (rows["mail:*"]["keys_change"], rows["promo:*"]["bytes_change"]) == (60, 0)
    assert 60_000 < rows["mail:*"]["bytes_change"] < 90_000
    growth = cli("stats", server.url, "--since", old).stdout.split("\n\n")[1].splitlines()[1:]
    assert [(*line.split()[:3], line.split()[-1]) for line in growth] == [
        ("mail:*", "0", "+60", "KB"),
        ("job:*", "1", "+30", "new"),
        ("lock:*", "0", "-50", "gone"),
    ]


def test_a_report_of_4b0e76f_is_compared_and_its_fields_are_still_there(server):
    stock(server)
    server.pipe(("SET", f"session:{n}", 1) for n in range(300, 325))
    record = json.loads(cli("stats", server.url, "--since", OLD_REPORT, "--format", "json").stdout)
    rows = {each["pattern"]: each["keys_change"] for each in record["families"]}
    assert (rows["session:*"], rows["user:*:cart"], rows["mail:*"]) == (25, 0, None)
    assert {each["trend"] for each in record["growth"]["changes"]} <= {"kept", "renamed", "unknown"}
    old = json.loads(OLD_REPORT.read_text())
    assert record.keys() >= old.keys()
    for name in "families", "biggest", "expiries", "nodes":
        assert record[name][0].keys() >= old[name][0].keys()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (OLD_REPORT.read_text()[:500], "cut short"),
        ("[" * 100_000, "not JSON"),
        ("[1]", "lacks 'families'"),
        ('{"families": [{"pattern": "a", "keys": "7"}]}', "'keys' is damaged"),
        ('{"families": []}', "lacks 'complete'"),
    ],
    ids=range(6),
)
def test_a_damaged_or_foreign_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_baseline(tmp_path / "old.json", os.stat(tmp_path))


def test_a_report_that_is_also_the_output_is_refused_before_the_scan(server, tmp_path):
    scans = server.calls("scan")
    with open(old := tmp_path / "old.json", "w") as output:
        line = command("stats", server.url, "--since", old)
        result = subprocess.run(line, stdout=output, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 2
    assert "output goes to this file too" in result.stderr
    assert server.calls("scan") == scans
