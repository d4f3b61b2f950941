"""What the reconciler finds, and what it does not."""

import concurrent.futures
import itertools
import json
import threading

import pytest
import trio

import ffscan
from ffscan._demo.executions import STATES, Execution, config_hash, storing
from ffscan._flowfabric import audit
from ffscan.state import key_slot
from tests.support.keyspace import dump, load, recorded
from tests.support.running import run

AUDIT = ffscan.IndexReconciler()
THOROUGH = ffscan.IndexReconciler(scan_keyspace=True)
SNAPSHOTS = recorded("healthy*.json")


def found(deployment, scanner=AUDIT, **options):
    summary = run(deployment, scanner, **options)
    assert summary.complete
    return sorted((each.kind, each.execution_id, each.key) for each in summary.findings)


def each_removal_gives_one_finding(deployment, entries):
    assert found(deployment, THOROUGH) == []
    for key, id, score in entries:
        assert deployment.call("ZREM", key, id) == 1
        assert found(deployment) == [("missing_entry", id, key)]
        deployment.call("ZADD", key, score, id)


@pytest.mark.parametrize("prefix", ["fp", "p"])
def test_every_state_is_healthy_and_needs_each_of_its_entries(deployment, prefix):
    executions = [Execution(i % 4, state, prefix, priority=i) for i, state in enumerate(STATES)]
    deployment.pipe([config_hash(4, prefix), *storing(executions)])
    before = dump(deployment)
    entries = [(key, it.id, score) for it in executions for key, score in it.entries().items()]
    each_removal_gives_one_finding(deployment, entries)
    assert dump(deployment) == before
    assert not any(each.calls("evalsha") + each.calls("eval") for each in deployment.primaries)


if SNAPSHOTS:

    @pytest.mark.parametrize("case", SNAPSHOTS.values(), ids=SNAPSHOTS)
    def test_so_is_what_flowfabric_was_recorded_storing(deployment, case):
        load(deployment, case["keyspace"])
        unfixed = {it["execution_id"] for it in case["executions"] if not it["expected_index"]}
        entries = [
            (key, id, score)
            for key, each in case["keyspace"].items()
            if key.startswith("ff:idx:")
            and (":lane:" in key or key.endswith(("suspension_timeout", "lease_expiry")))
            for id, score in each["value"].items()
            if id not in unfixed
        ]
        assert len(entries) >= len(case["executions"]) - len(unfixed)
        each_removal_gives_one_finding(deployment, entries)


@pytest.fixture
def it(server):
    execution = Execution(0, "eligible")
    server.pipe([config_hash(2), *execution.commands()])
    return execution


def test_an_id_without_a_core_is_reported_unless_retention_finishes_with_it(server, it):
    gone, going = Execution(0).id, Execution(0).id
    server.call("SADD", it.index("all_executions"), gone, going)

    class Retention:
        name, interval, partitions = "retention", 1, 1

        async def scan_partition(self, ctx):
            while not server.calls("exec"):
                await trio.sleep(0.01)
            server.call("SREM", it.index("all_executions"), going)

    findings = run(server, AUDIT, Retention()).findings
    assert [(each.kind, each.execution_id) for each in findings] == [("missing_core", gone)]


@pytest.mark.parametrize("lane", ["a:blocked", "{x} *?[", "b:eligible", "l" * 64])
@pytest.mark.parametrize("known_by", ["registry", "config", "core", "keyspace"])
def test_lanes_with_any_legal_name_are_audited(deployment, lane, known_by):
    it, neighbour = Execution(0, "eligible"), Execution(0, "terminal", lane=lane)
    stray = neighbour.lane_index("blocked:quota")
    deployment.pipe([config_hash(1), *it.commands(), ("ZADD", stray, 1, it.id)])
    assert found(deployment) == []
    deployment.pipe(
        {"registry": [("SADD", "ff:idx:lanes", lane)], "core": neighbour.commands()}.get(
            known_by, []
        )
    )
    scanner = ffscan.IndexReconciler(
        lanes=[lane] * (known_by == "config"), scan_keyspace=known_by == "keyspace"
    )
    assert found(deployment, scanner) == [("surplus_entry", it.id, stray)]


def test_a_core_that_nothing_points_to_is_found_by_the_keyspace_scan(server, it):
    server.call("DEL", it.index("all_executions"), it.lane_index("eligible"))
    assert found(server) == []
    assert [kind for kind, _, _ in found(server, THOROUGH)] == ["missing_entry", "unlisted"]


def test_keys_beyond_the_partition_count_make_the_audit_incomplete(server, it):
    server.pipe(Execution(7, "eligible").commands())
    assert "partition 7" in str(run(server, THOROUGH)[AUDIT.name].errors[-1])


def test_with_two_lanes_an_entry_in_either_is_right_and_in_both_the_current_one_stays(server, it):
    original, current = it.lane_index("eligible"), it.index("lane:mail:eligible")
    server.call("HSET", it.key("core"), "current_lane", "mail")
    assert found(server) == []
    server.call("COPY", original, current)
    assert found(server) == [("surplus_entry", it.id, original)]
    server.call("DEL", original)
    assert found(server) == []
    server.call("DEL", current)
    assert found(server) == [("missing_entry", it.id, original)]


@pytest.mark.parametrize("state", ["leased", "delayed", "escalated"])
def test_a_score_that_is_not_exact_is_never_wrong(server, state):
    it = Execution(0, state)
    server.pipe([*it.commands(), ("ZADD", next(iter(it.entries())), 5, it.id)])
    assert found(server) == []


def test_even_an_empty_member_beside_healthy_ones_is_found(server, it):
    server.call("ZADD", it.lane_index("eligible"), 1, "")
    assert found(server) == [("orphan_entry", "", it.lane_index("eligible"))]


def test_what_is_blocked_by_its_lane_is_left_alone(server, it):
    server.call("HSET", it.key("core"), "eligibility_state", "blocked_by_lane_state")
    assert found(server) == []


@pytest.mark.parametrize("name", ["all_executions", "lane:default:eligible", "lease_expiry"])
def test_an_index_of_the_wrong_type_is_one_finding(server, it, name):
    server.call("SET", it.index(name), 1)
    assert found(server) == [("unknown_state", None, it.index(name))]


def test_under_a_filter_other_tenants_and_the_coreless_are_counted_and_left(server, it):
    other, ghost = Execution(0, "eligible", namespace="other"), Execution(0).id
    server.pipe([*other.commands(), ("SADD", it.index("all_executions"), ghost)])
    server.call("ZADD", it.lane_index("active"), 1, it.id, 1, other.id, 1, ghost)
    summary = run(server, ffscan.IndexReconciler(namespace="acme", repair=True))
    assert [(each.execution_id, each.repaired) for each in summary.findings] == [(it.id, True)]
    assert (summary.outcomes["foreign"], summary.outcomes["unattributed"]) == (1, 1)
    assert server.call("ZCARD", it.lane_index("active")) == 2


def plant_large(deployment):
    executions = [Execution(0, "eligible") for _ in range(6000)]
    damaged = executions[::40]
    deployment.pipe([config_hash(1), *storing(executions)])
    deployment.call("ZREM", damaged[0].lane_index("eligible"), *(it.id for it in damaged))
    return sorted(("missing_entry", it.id, it.lane_index("eligible")) for it in damaged)


def test_a_partition_too_large_for_one_visit_is_covered_across_visits(server, monkeypatch):
    expected, real, visits = plant_large(server), audit.Audit.step, set()

    async def step(self, walk):
        visits.add(scope := self._ctx._partition.timeout.scope)
        further = await real(self, walk)
        scope.deadline = 0  # Time is up after every step.
        return further

    monkeypatch.setattr(audit.Audit, "step", step)
    assert found(server) == expected
    assert len(visits) > 20


@pytest.mark.parametrize("fault", ["restart", "slot move"])
def test_a_cursor_is_dropped_when_another_process_answers(new_cluster, monkeypatch, fault):
    cluster, slot = new_cluster(), key_slot("{fp:0}")
    expected, real, steps = plant_large(cluster), audit.Audit.step, []

    async def step(self, walk):
        steps.append(walk)
        if len(steps) == 8 and fault == "restart":
            cluster.owners[slot].restart()
            cluster.wait_until_ok()
        elif len(steps) == 8:
            cluster.move_slot(
                slot, next(s for s in cluster.primaries if s is not cluster.owners[slot])
            )
        return await real(self, walk)

    monkeypatch.setattr(audit.Audit, "step", step)
    assert found(cluster) == expected


def test_an_audit_that_could_not_read_everything_is_not_clean(new_cluster):
    cluster = new_cluster("--cluster-require-full-coverage", "no")
    cluster.pipe([config_hash(8), *storing(Execution(p, "eligible") for p in range(8))])
    needed = {cluster.owners[key_slot(key)] for key in ("ff:config:partitions", "ff:idx:lanes")}
    dead = next(each for each in cluster.primaries if each not in needed)
    dead.kill()
    report = run(needed.pop(), AUDIT)[AUDIT.name]
    lost = {p for p in range(8) if cluster.owners[key_slot(f"{{fp:{p}}}")] is dead}
    assert (set(report.errors), report.outcomes["checked"], report.clean) == (
        lost,
        8 - len(lost),
        False,
    )


CHANGE_STATE = """
for _, each in ipairs(cjson.decode(ARGV[1])) do redis.call(unpack(each)) end
"""


@pytest.mark.parametrize("cycles", [10, pytest.param(50, marks=pytest.mark.soak)])
def test_no_false_alarm_on_executions_that_keep_changing(server, cycles):
    def change(old, new):
        commands = [("ZREM", key, old.id) for key in old.entries()] + list(new.commands())
        return "EVAL", CHANGE_STATE, 0, json.dumps([list(map(str, each)) for each in commands])

    first = [Execution(i % 4, "eligible") for i in range(2000)]
    phases = [
        first,
        *(
            [Execution(it.partition, state, uuid=it.uuid) for it in first]
            for state in ("leased", "suspended", "terminal")
        ),
        first,
    ]
    changes = [
        change(*pair)
        for old, new in itertools.pairwise(phases)
        for pair in zip(old, new, strict=True)
    ]
    server.pipe([config_hash(4), *storing(first)])
    stop = threading.Event()

    def churn():
        for start in itertools.cycle(range(0, len(changes), 20)):
            if stop.is_set():
                return
            server.pipe(changes[start : start + 20])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writer = pool.submit(churn)
        try:
            summary = run(server, ffscan.IndexReconciler(interval=0.01), cycles=cycles)
        finally:
            stop.set()
        writer.result()
    assert (summary.outcomes, summary.clean) == ({"checked": 2000 * cycles}, True)
    assert server.calls("exec") > cycles  # The quick look was misled that often.
