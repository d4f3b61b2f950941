import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffscan
from ffscan._demo.executions import CREATED, FUTURE, STATES, Execution, config_hash, storing
from ffscan._flowfabric import audit, examine
from tests.support.keyspace import dump, load, recorded
from tests.support.running import run, running
from tests.support.servers import wait_until

REPAIR = ffscan.IndexReconciler(repair=True, scan_keyspace=True)
LEFTOVERS = recorded("leftovers.json")
INEXACT = ("delayed", "active")


def damage(it, kind, n):
    """The command that causes a finding, and the key that the finding names."""
    entries, listing = it.entries(), it.index("all_executions")
    entry = list(entries)[n % len(entries)]
    strays = [
        it.lane_index("blocked:route"),
        it.index("lane:unused:terminal"),
        it.index("lease_expiry"),
        it.index("suspension_timeout"),
    ]
    stray = [each for each in strays if each not in entries][n % 3]
    return {
        "missing_entry": (("ZREM", entry, it.id), entry),
        "surplus_entry": (("ZADD", stray, 5, it.id), stray),
        "wrong_score": (("ZINCRBY", entry, 1, it.id), entry),
        "unlisted": (("SREM", listing, it.id), listing),
        "missing_core": (("SADD", listing, it.id), listing),
        "orphan_entry": (("ZADD", stray, 5, it.id), stray),
    }[kind]


executions = st.builds(
    Execution,
    partition=st.integers(0, 3),
    state=st.sampled_from(STATES),
    lane=st.sampled_from(["default", "mail", "a:b *"]),
    priority=st.sampled_from([0, 1, 9000]),
    uuid=st.uuids().map(str),
)
kinds = st.sampled_from(
    [
        None,
        "missing_entry",
        "surplus_entry",
        "wrong_score",
        "unlisted",
        "missing_core",
        "orphan_entry",
    ]
)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(executions, kinds, st.integers(0, 5)),
        max_size=20,
        unique_by=lambda each: each[0].uuid,
    )
)
def test_the_findings_are_what_was_planted_and_repair_restores_the_indexes(
    server, monkeypatch, plan
):
    monkeypatch.setattr(audit, "_RETENTION_WAIT", 0)
    server.reset()
    server.pipe(
        [
            config_hash(4),
            *storing(it for it, kind, _ in plan if kind not in ("missing_core", "orphan_entry")),
        ]
    )
    healthy, planted = dump(server), []
    for it, kind, n in plan:
        if kind:
            command, key = damage(it, kind, n)
            if kind != "wrong_score" or not (key.endswith(INEXACT) or it.state == "escalated"):
                server.call(*command)
                planted.append((kind, it.id, key, True))
    summary = run(server, REPAIR)
    assert sorted((f.kind, f.execution_id, f.key, f.repaired) for f in summary.findings) == sorted(
        planted
    )
    assert (summary.clean, dump(server)) == (True, healthy)


if LEFTOVERS:

    def test_flowfabrics_recorded_leftovers_end_in_their_one_right_index(deployment):
        case = LEFTOVERS["leftovers"]
        load(deployment, case["keyspace"])
        assert run(deployment, REPAIR).outcomes["repaired"] == 11
        assert not run(deployment, REPAIR).findings
        after = dump(deployment)
        for it in case["executions"]:
            homes = [
                key
                for key in after
                if ":lane:" in key and it["execution_id"] in after[key]["value"]
            ]
            assert [key.endswith(":" + it["expected_index"]) for key in homes] == [True]
        assert all(
            after[key] == each
            for key, each in case["keyspace"].items()
            if not key.startswith("ff:idx:")
        )


@pytest.fixture
def stranded(server):
    """Created with a delay that had passed: eligible, but filed as delayed."""
    it = Execution(0, "eligible", priority=9000)
    server.pipe(
        [
            config_hash(1),
            *it.commands(),
            ("RENAME", it.lane_index("eligible"), it.lane_index("delayed")),
        ]
    )
    return it


def test_a_stranded_execution_is_claimable_again_and_the_old_score_is_logged(
    server, stranded, caplog
):
    caplog.set_level(logging.INFO, "ffscan")
    server.pipe(
        [
            ("HSET", stranded.key("core"), "created_at", CREATED + 1),
            ("ZADD", stranded.lane_index("delayed"), 42, stranded.id),
        ]
    )
    assert run(server, REPAIR).clean
    assert server.call("ZRANGE", stranded.lane_index("eligible"), 0, -1, "WITHSCORES") == [
        stranded.id.encode(),
        b"-8998299999999999",
    ]
    assert f"ZREM {stranded.lane_index('delayed')} {stranded.id} (had score 42)" in caplog.text


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        (("HSET", "created_at", "soon"), ["missing_entry", "surplus_entry"]),
        (("HSET", "lifecycle_phase", "submitted"), ["unknown_state"]),
        (("HSET", "lifecycle_phase", "suspended"), ["unknown_state"]),
        (("SET", "wrong type"), ["unknown_state"]),
    ],
)
def test_without_a_known_state_and_score_nothing_is_touched(server, stranded, change, kinds):
    server.call(change[0], stranded.key("core"), *change[1:])
    before, summary = dump(server), run(server, REPAIR)
    assert ([each.kind for each in summary.findings], summary.clean, dump(server)) == (
        kinds,
        False,
        before,
    )


def test_an_execution_that_changes_before_the_repair_is_judged_again(server, stranded, monkeypatch):
    real = examine._script_call

    def script_call(*arguments):
        server.pipe(Execution(0, "delayed", uuid=stranded.uuid).commands())
        return real(*arguments)

    monkeypatch.setattr(examine, "_script_call", script_call)
    assert run(server, REPAIR).findings == ()
    assert server.call("ZSCORE", stranded.lane_index("delayed"), stranded.id) == b"%d" % FUTURE
    assert not server.call("EXISTS", stranded.lane_index("eligible"))


def test_repairs_stop_at_the_cap_having_added_before_removing(server, stranded, caplog):
    summary = run(server, ffscan.IndexReconciler(repair=True, max_repairs=1))
    assert [(each.kind, each.repaired) for each in summary.findings] == [
        ("missing_entry", True),
        ("surplus_entry", False),
    ]
    assert (summary.outcomes["capped"], summary.clean, "max_repairs" in caplog.text) == (
        1,
        False,
        True,
    )


def test_a_dry_run_repairs_nothing(server, stranded):
    before, summary = dump(server), run(server, REPAIR, dry_run=True)
    assert ([each.action.split()[0] for each in summary.planned], dump(server)) == (
        ["ZADD", "ZREM"],
        before,
    )


def test_a_repair_that_fails_does_not_hide_its_finding(server, stranded):
    server.call("ACL", "SETUSER", "u", "on", ">p", "~*", "+@all", "-zrem")
    before, report = dump(server), run(server.url.replace("//", "//u:p@"), REPAIR)[REPAIR.name]
    assert (report.unrepaired, "+zrem" in str(report.errors[0]), dump(server)) == (2, True, before)


def test_an_audit_that_outlasts_its_interval_is_not_clean_at_its_end(server, stranded):
    server.call("SADD", stranded.index("all_executions"), Execution(0).id)  # This takes a second.
    with running(server, ffscan.IndexReconciler(interval=0.1)) as reports:
        wait_until(lambda: any(each.complete for each in list(reports)), "a complete report")
    last = next(each for each in reports if each.complete)
    assert (last.cycle > 1, last.unrepaired, last.clean) == (True, 3, False)


def test_a_lane_that_is_learnt_late_is_audited_in_every_partition(server):
    small, crowd = Execution(0, "eligible"), [Execution(1, "terminal") for _ in range(3000)]
    server.pipe(
        [
            config_hash(2),
            *storing([small, *crowd]),
            ("ZADD", small.index("lane:late:active"), 1, small.id),
        ]
    )
    cursor, last = b"", None
    while cursor != b"0":
        cursor, ids = server.call(
            "SSCAN", crowd[0].index("all_executions"), cursor or 0, "COUNT", 200
        )
        last = ids[-1] if ids else last
    server.call("HSET", b"ff:exec:{fp:1}:%s:core" % last, "current_lane", "late")
    assert [each.execution_id for each in run(server, ffscan.IndexReconciler()).findings] == [
        small.id
    ]
