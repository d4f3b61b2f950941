"""The effects of one timeout, through our script and through FlowFabric's function."""

import json

import pytest

import ffscan
from ffscan._deadlines.sweep import EntryStatus
from ffscan._demo.executions import CREATED, FUTURE, PAST, Execution, storing
from ffscan._flowfabric import expiry, suspensions
from ffscan._flowfabric.layout import Keys
from ffscan._flowfabric.tenancy import tenant_of
from tests.support.keyspace import dump, load, recorded
from tests.support.running import completions, run, running, total
from tests.support.servers import everywhere, now_ms, wait_until

SWEEPER = ffscan.SuspensionTimeoutScanner()
CASES = recorded("expire/*.json")


def pre_read(server, tag, id, scanner=SWEEPER):
    keys, id = Keys(tag.encode()), id.encode()
    replies = server.pipe(expiry.pre_read(keys, id, tenant_of(scanner), "script"))
    return keys, id, expiry.screen(keys, id, tenant_of(scanner), replies)


def call_script(server, read, scanner=SWEEPER):
    keys, args = expiry.script_call(*read, tenant_of(scanner))
    return server.call("EVAL", suspensions._SCRIPT, len(keys), *keys, *args)


def at_time(keyspace, now):
    """Put the call's clock reading in the place of `$NOW`."""
    return {
        key: each
        | {
            "value": {
                k: (now if each["type"] == "zset" else str(now)) if v == "$NOW" else v
                for k, v in each["value"].items()
            }
        }
        if isinstance(each["value"], dict)
        else each
        for key, each in keyspace.items()
    }


if CASES:

    @pytest.mark.parametrize("case", CASES.values(), ids=CASES)
    def test_the_script_does_what_flowfabric_was_recorded_doing(server, case):
        load(server, case["before"])
        read = pre_read(server, case["tag"], case["execution_id"])
        assert [each.decode() for each in expiry.function_call(*read)[3:]] == case["keys"] + case[
            "args"
        ]
        with completions(server) as messages:
            before, reply, after = now_ms(), call_script(server, read), now_ms()
        if case["error"]:
            assert expiry.conclude(reply).status is EntryStatus.FAILED
        else:
            assert [reply[0], *map(bytes.decode, reply[1:])] == case["reply"]
        assert dump(server) in (at_time(case["after"], now) for now in range(before, after + 1))
        assert list(map(json.loads, messages)) == [each["message"] for each in case["published"]]


def store(deployment, **fields):
    execution = Execution(3, **{"timeout_at": PAST, **fields})
    deployment.pipe(execution.commands())
    return execution


def values(deployment):
    return {key: each["value"] for key, each in dump(deployment).items()}


@pytest.mark.parametrize("prefix", ["fp", "p"])
@pytest.mark.parametrize(
    ("behavior", "outcome", "reason"),
    [
        ("fail", "failed", "fail"),
        ("cancel", "cancelled", "cancel"),
        ("expire", "expired", "expire"),
        ("odd", "failed", "fail"),
    ],
)
def test_an_ending_closes_everything_and_is_announced(
    deployment, prefix, behavior, outcome, reason
):
    it = store(
        deployment,
        prefix=prefix,
        behavior=behavior,
        lane="a:b {c}",
        flow_id="f",
        waitpoints=("w1", "w2"),
    )
    stream, composite = (
        f"ff:stream:{it.tag}:{it.id}:0:meta",
        it.key("suspension:current:member_map"),
    )
    deployment.pipe([("HSET", stream, "closed_at", ""), ("HSET", composite, "a", "b")])
    with completions(deployment.primaries[0]) as messages:
        assert run(deployment, SWEEPER).outcomes == {outcome: 1}
    after = values(deployment)
    core, now = after[it.key("core")], after[it.key("core")]["completed_at"]
    assert (core["lifecycle_phase"], core["public_state"], core["current_waitpoint_id"]) == (
        "terminal",
        outcome,
        "",
    )
    assert core["failure_reason"] == f"suspension_timeout:{behavior}"
    assert abs(int(now) - now_ms()) < 60_000
    for waitpoint in it.waitpoints:
        assert after[f"ff:wp:{it.tag}:{waitpoint}"]["close_reason"] == f"timed_out_{reason}"
        assert after[f"ff:wp:{it.tag}:{waitpoint}:condition"]["closed"] == "1"
    assert after[it.key("suspension:current")]["closed_at"] == after[stream]["closed_at"] == now
    assert after[f"ff:attempt:{it.tag}:{it.id}:0"]["ended_at"] == now
    assert after[it.lane_index("terminal")] == {it.id: int(now)}
    assert not after.keys() & {composite, *it.entries()}
    assert list(map(json.loads, messages)) == [
        {"execution_id": it.id, "flow_id": "f", "outcome": outcome}
    ]


@pytest.mark.parametrize("behavior", ["auto_resume", "auto_resume_with_timeout_signal"])
def test_a_resumed_execution_is_eligible_with_all_16_digits_of_its_score(server, behavior):
    it = store(server, behavior=behavior, priority=9000, flow_id="f")
    server.call("HSET", it.key("core"), "created_at", CREATED + 7)
    with completions(server) as messages:
        assert run(server, SWEEPER).outcomes == {"resumed": 1}
    after = values(server)
    assert after[it.lane_index("eligible")] == {it.id: CREATED + 7 - 9000 * 10**12}
    assert (after[it.key("core")]["lifecycle_phase"], messages) == ("runnable", [])
    assert run(server, ffscan.IndexReconciler()).clean


def test_an_escalated_execution_stays_suspended(server):
    it = store(server, behavior="escalate")
    assert run(server, SWEEPER).outcomes == {"escalated": 1}
    after = values(server)
    assert after[it.key("core")]["blocking_detail"] == f"suspension escalated: timeout at {PAST}"
    assert after[it.key("suspension:current")]["timeout_at"] == ""
    assert after[f"ff:wp:{it.tag}:{it.waitpoints[0]}"]["state"] == "active"
    assert run(server, ffscan.IndexReconciler()).clean


@pytest.mark.parametrize(
    ("part", "change", "outcome"),
    [
        ("core", ["DEL"], "cleaned"),
        ("core", ["HSET", "lifecycle_phase", "runnable"], "cleaned"),
        ("suspension:current", ["DEL"], "cleaned"),
        ("suspension:current", ["HSET", "closed_at", 5], "cleaned"),
        ("suspension:current", ["HSET", "timeout_at", FUTURE], "not_yet_due"),
        ("suspension:current", ["HSET", "timeout_at", 0], "not_yet_due"),
        ("suspension:current", ["HDEL", "timeout_at"], "not_yet_due"),
        ("suspension:current", ["HSET", "timeout_at", ""], "refused"),
        ("suspension:current", ["SET", "wrong type"], "error"),
    ],
)
def test_a_guard_changes_nothing_but_the_timeout_entry(server, part, change, outcome):
    it = store(server)
    server.call(change[0], it.key(part), *change[1:])
    expected = dump(server)
    if outcome == "cleaned":
        del expected[it.index("suspension_timeout")]
    report = run(server, SWEEPER)[SWEEPER.name]
    assert (report.outcomes, dump(server)) == ({outcome: 1}, expected)
    assert len(report.stuck) == (outcome != "cleaned")


def test_a_write_that_would_fail_is_foreseen_so_that_nothing_is_half_done(server):
    it = store(server)
    server.call("SET", it.lane_index("terminal"), "wrong type")
    before = dump(server)
    (stuck,) = run(server, SWEEPER)[SWEEPER.name].stuck
    assert (it.lane_index("terminal") in stuck.error, dump(server)) == (True, before)


@pytest.mark.parametrize(
    ("part", "field"),
    [
        ("core", "current_waitpoint_id"),
        ("core", "current_attempt_index"),
        ("core", "namespace"),
        ("tags", "app"),
        ("suspension:current", "additional_waitpoints_json"),
    ],
)
def test_the_script_refuses_a_stale_read(server, part, field):
    scanner = ffscan.SuspensionTimeoutScanner(namespace="acme", instance_tag="app=blue")
    it = store(server, tags={"app": "blue"})
    read = pre_read(server, it.tag, it.id, scanner)
    server.call("HSET", it.key(part), field, 7)
    before = dump(server)
    assert (call_script(server, read, scanner), dump(server)) == ([0, b"stale_read"], before)


def test_a_stale_read_is_read_again(server, monkeypatch):
    """The execution resumes and suspends again, already due, between our read and our write."""
    old, real = store(server, waitpoints=("old",)), expiry.script_call

    def script_call(*arguments):
        monkeypatch.setattr(expiry, "script_call", real)
        store(server, uuid=old.uuid, waitpoints=("new",))
        return real(*arguments)

    monkeypatch.setattr(expiry, "script_call", script_call)
    assert run(server, SWEEPER).outcomes == {"failed": 1}
    assert [server.call("HGET", f"ff:wp:{old.tag}:{w}", "state") for w in ("old", "new")] == [
        b"active",
        b"closed",
    ]


LIBRARY = """#!lua name=test_library
redis.register_function('ff_expire_suspension', function(keys, args)
  if redis.call('HGET', keys[1], 'namespace') == 'refuse' then return {0, 'not_allowed'} end
  redis.call('RPUSH', keys[1] .. ':called', unpack(keys))
  redis.call('RPUSH', keys[1] .. ':called', unpack(args))
  redis.call('ZREM', keys[7], args[1])
  return {1, 'OK', 'cancel', 'cancelled'}
end)"""


def test_flowfabrics_function_gets_its_12_keys_and_may_refuse(deployment):
    everywhere(deployment, "FUNCTION", "LOAD", LIBRARY)
    it, refused = (
        store(deployment, lane="mail", waitpoints=("w",)),
        store(deployment, namespace="refuse"),
    )
    deployment.call("HSET", it.key("core"), "current_attempt_index", 2)
    report = run(deployment, SWEEPER)[SWEEPER.name]
    assert report.outcomes == {"cancelled": 1, "refused": 1}
    assert [(each.member.decode(), each.error) for each in report.stuck] == [
        (refused.id, "refused: not_allowed")
    ]
    assert [each.decode() for each in deployment.call("LRANGE", it.key("core:called"), 0, -1)] == [
        *(
            it.key("core"),
            it.key("suspension:current"),
            "ff:wp:{fp:3}:w",
            "ff:wp:{fp:3}:w:condition",
        ),
        *(f"ff:attempt:{{fp:3}}:{it.id}:2", f"ff:stream:{{fp:3}}:{it.id}:2:meta"),
        it.index("suspension_timeout"),
        *map(it.lane_index, ["suspended", "terminal", "eligible", "delayed"]),
        *(it.key("lease:history"), it.id),
    ]


def library_of(version):
    return f"{LIBRARY}\nredis.register_function('ff_version', function() return {version} end)"


@pytest.mark.parametrize(
    ("version", "via", "outcome"),
    [
        ("'34'", "auto", "failed"),
        ("'34'", "function", "cancelled"),
        ("'33'", "auto", "cancelled"),
        ("'35'", "auto", "cancelled"),
        ("{'34'}", "auto", "cancelled"),
        ("redis.error_reply('ERR broken')", "auto", "cancelled"),
    ],
)
def test_auto_takes_the_script_beside_a_tested_library_alone(deployment, version, via, outcome):
    """The script ends this execution as `failed`, and the stand-in function says `cancelled`."""
    everywhere(deployment, "FUNCTION", "LOAD", library_of(version))
    store(deployment)
    assert run(deployment, ffscan.SuspensionTimeoutScanner(via=via)).outcomes == {outcome: 1}


def test_auto_follows_a_library_that_is_upgraded_during_the_run(server):
    """The script is not used on the strength of a version that an earlier cycle saw."""
    server.call("FUNCTION", "LOAD", library_of("'34'"))
    store(server)
    with running(server, ffscan.SuspensionTimeoutScanner(interval=0.2)) as reports:
        wait_until(lambda: total(reports, "failed"), "the script")
        server.call("FUNCTION", "LOAD", "REPLACE", library_of("'35'"))
        store(server)
        wait_until(lambda: total(reports, "cancelled"), "the function")


def test_either_way_can_be_forced_and_no_library_is_installed(server):
    store(server)
    report = run(server, ffscan.SuspensionTimeoutScanner(via="function"))[SWEEPER.name]
    assert ("lacks ff_expire_suspension" in str(report.errors[3]), report.stuck) == (True, ())
    server.call("FUNCTION", "LOAD", LIBRARY)
    assert run(server, ffscan.SuspensionTimeoutScanner(via="script")).outcomes == {"failed": 1}
    assert len(server.call("FUNCTION", "LIST")) == 1


def test_the_filter_needs_both_parts_and_skips_what_it_cannot_read(deployment):
    blue = {"app": "blue"}
    ours, unreadable, coreless = (store(deployment, tags=blue) for _ in range(3))
    others = [
        Execution(3, timeout_at=PAST, **f)
        for f in ({}, {"tags": {"app": "red"}}, {"tags": blue, "namespace": "x"})
    ]
    deployment.pipe(
        [*storing(others), ("SET", unreadable.key("tags"), 1), ("DEL", coreless.key("core"))]
    )
    scanner = ffscan.SuspensionTimeoutScanner(namespace="acme", instance_tag=("app", "blue"))
    report = run(deployment, scanner)[scanner.name]
    assert report.outcomes == {"failed": 1, "foreign": 3, "unattributed": 1, "error": 1}
    assert (report.backlog, deployment.call("ZCARD", ours.index("suspension_timeout"))) == (1, 5)
