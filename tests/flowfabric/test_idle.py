"""A partition with nothing due is covered by a shared read, which hides neither work nor faults."""

import collections

import pytest
import trio

import ffscan
from ffscan._demo.executions import PAST, Execution, config_hash, storing
from ffscan._runner import lookout
from ffscan._runner.shared import Alarm
from ffscan.state import key_slot
from tests.support.running import reports_of, run, running
from tests.support.servers import now_ms, wait_until

SWEEPER = ffscan.SuspensionTimeoutScanner(interval=0.01)
PARTITIONS = 8
INDEX = Execution(3).index("suspension_timeout")


@pytest.fixture
def visits(monkeypatch):
    """The partitions that were visited, by cycle. However slow the machine, no glance gives up."""
    visited, real = collections.defaultdict(set), ffscan.SuspensionTimeoutScanner.scan_partition

    async def scan_partition(self, ctx):
        visited[ctx.cycle].add(ctx.partition)
        await real(self, ctx)

    monkeypatch.setattr(ffscan.SuspensionTimeoutScanner, "scan_partition", scan_partition)
    monkeypatch.setattr(lookout, "_PATIENCE", 60)
    return visited


def plant(deployment):
    """Half the partitions have a distant deadline, and the others have none."""
    deployment.pipe([config_hash(PARTITIONS), *storing(map(Execution, range(0, PARTITIONS, 2)))])


def second_report(deployment, meanwhile):
    reports = []

    def on_report(report):
        reports.append(report)
        if report.cycle == 1:
            meanwhile()

    plant(deployment)
    run(deployment, SWEEPER, cycles=2, on_report=on_report)
    return reports[1]


def test_idle_cycles_are_reported_as_clean_without_a_visit(deployment, visits):
    plant(deployment)
    reports = reports_of(deployment, SWEEPER, cycles=3)
    assert [(each.cycle, each.clean) for each in reports] == [(1, True), (2, True), (3, True)]
    assert visits == {1: set(range(PARTITIONS))}


def test_just_the_partition_with_something_due_is_visited(deployment, visits):
    due = Execution(3, timeout_at=PAST)
    report = second_report(deployment, lambda: deployment.pipe(storing([due])))
    assert (report.outcomes, report.complete, visits[2]) == ({"failed": 1}, True, {3})


def test_an_index_that_cannot_be_read_fails_its_own_partition_alone(deployment, visits):
    report = second_report(deployment, lambda: deployment.call("SET", INDEX, "text"))
    assert (list(report.errors), report.complete, visits[2]) == ([3], False, {3})
    assert "not a sorted set" in str(report.errors[3])


def test_a_slot_that_is_redirected_holds_up_no_other_partition(new_cluster, visits):
    cluster, slot = new_cluster(), key_slot(INDEX)
    target = next(each for each in cluster.primaries if each is not cluster.owners[slot])
    report = second_report(cluster, lambda: cluster.open_migration(slot, target))
    assert (report.clean, visits[2]) == (True, {3})


def test_a_silent_server_is_not_taken_for_an_idle_one(new_server):
    plant(server := new_server())
    with running(server, SWEEPER, timeout=0.3) as reports:
        wait_until(lambda: sum(each.clean for each in list(reports)) > 2, "idle cycles")
        seen = len(reports)
        with server.frozen():
            wait_until(lambda: any(each.errors for each in reports[seen:]), "a failed visit")


def test_the_shared_read_sets_the_alarm_for_a_deadline_that_no_visit_has_seen(
    server, visits, monkeypatch
):
    alarms, real = [], Alarm.set

    def set_alarm(self, time):
        alarms.append(time - trio.current_time())
        real(self, time)

    monkeypatch.setattr(Alarm, "set", set_alarm)
    it = Execution(3, timeout_at=now_ms() + 1_000_000)
    second_report(server, lambda: server.pipe(storing([it])))
    assert not visits[2]
    assert sum(900 < seconds < 1001 for seconds in alarms) == 1


def test_a_subclass_is_visited_in_every_cycle_as_it_may_do_more(server, visits):
    class Busier(ffscan.SuspensionTimeoutScanner):
        pass

    plant(server)
    run(server, Busier(interval=0.01), cycles=2)
    assert visits[2] == set(range(PARTITIONS))
