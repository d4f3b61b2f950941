"""A `DeadlineScanner`, in one process, on real servers."""

import contextlib
import itertools
import threading
import time

import pytest
import trio

import ffscan
from ffscan._deadlines.lease_store import LeaseStore, lease_keys
from ffscan.state import key_slot
from tests.io.test_acl import user
from tests.support.running import reports_of, run, running, total
from tests.support.servers import everywhere, wait_until


def leased(handler, **options):
    usual = {"name": "jobs", "key": "due", "unit": "seconds", "lease": 5, "interval": 0.05}
    return ffscan.DeadlineScanner(handler=handler, **usual | options)


class Calls(list):
    """A handler that lists its items, and then does what it was given."""

    def __init__(self, then=None):
        self.times = []
        self._then = then

    async def handle(self, ctx, item):
        self.append(item)
        self.times.append(time.time())
        if self._then:
            await self._then(ctx, item)


async def fail(ctx, item):
    raise ValueError("no luck")


def keys_left(deployment):
    return sum(everywhere(deployment, "DBSIZE"))


def wait_until_empty(deployment):
    wait_until(lambda: not keys_left(deployment), "the work and its records to be gone")


@contextlib.asynccontextmanager
async def beside(deployment, scanner, **options):
    cfg = ffscan.Config(deployment.url, scanners=[scanner], **options)
    with trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ffscan.run_scanners, cfg)
            yield
            nursery.cancel_scope.cancel()


async def until(condition):
    while not condition():
        await trio.sleep(0.01)


@pytest.mark.parametrize("key", ["due", "a{b}", "a{}b", "a}b", "{a"])
def test_the_least_user_drains_a_set_of_any_name_and_leaves_nothing(deployment, key):
    deployment.pipe(("ZADD", key, i, i) for i in range(120))
    summary = run(user(deployment, "connect", "lease"), leased(Calls().handle, key=key))
    assert summary.outcomes == {"handled": 120}
    assert keys_left(deployment) == 0


@pytest.mark.parametrize("denied", ["-zrem", "-hdel", "-eval -evalsha"])
def test_work_that_could_not_be_settled_is_not_started(server, denied):
    server.call("ZADD", "due", 1, "a")
    calls = Calls()
    (report,) = reports_of(user(server, "connect", "lease", *denied.split()), leased(calls.handle))
    assert calls == []
    assert isinstance(report.errors[0], ffscan.AccessError)


def test_an_idle_visit_is_one_call_that_writes_nothing(server):
    server.call("ZADD", "due", time.time() + 3600, "a")
    changes = server.info("persistence", "rdb_changes_since_last_save")
    run(server, leased(fail), cycles=4)
    assert server.calls("evalsha") == 4
    assert server.info("persistence", "rdb_changes_since_last_save") == changes


def test_a_dry_run_lists_what_is_due_and_claims_nothing(server):
    server.call("ZADD", "due", 1, "a")
    (report,) = reports_of(server, leased(fail), dry_run=True)
    assert [step.target for step in report.planned] == [b"a"]
    assert server.call("ZSCORE", "due", "a") == b"1"
    assert keys_left(server) == 1


def test_a_deadline_is_met_between_ticks(server):
    due_at, calls = time.time() + 0.5, Calls()
    server.call("ZADD", "due", due_at, "a")
    with running(server, leased(calls.handle, interval=3600)):
        wait_until_empty(server)
    assert calls.times[0] >= due_at


@pytest.mark.parametrize(("unit", "factor"), [("seconds", 1000), ("milliseconds", 1)])
def test_a_score_in_another_unit_is_held_and_holds_up_nothing(server, unit, factor):
    server.call("ZADD", "due", time.time() * factor, "wrong", 0, "zero")
    server.call("ZADD", "due", time.time() * 1000 / factor - 5, "right")
    calls = Calls()
    (report,) = reports_of(server, leased(calls.handle, unit=unit))
    assert {item.member for item in calls} == {b"zero", b"right"}
    assert [each.member for each in report.stuck] == [b"wrong"]
    assert "looks like" in report.stuck[0].error


def test_rate_spreads_the_handlers(server):
    server.pipe(("ZADD", "due", 1, i) for i in range(12))
    calls = Calls()
    run(server, leased(calls.handle, rate=20))
    assert calls.times[-1] - calls.times[0] > 0.4


def test_a_failure_is_reported_as_stuck_until_it_is_cancelled(server):
    server.call("ZADD", "due", 1, "a")
    (report,) = reports_of(server, leased(fail, backoff=60))
    assert report.stuck == (ffscan.Stuck(partition=0, member=b"a", error="ValueError: no luck"),)
    assert report.backlog == 1
    server.call("ZREM", "due", "a")
    assert reports_of(server, leased(fail))[0].stuck == ()
    assert keys_left(server) == 0


async def test_failures_back_off_and_end_as_a_dead_letter_that_can_be_revived(deployment):
    deployment.call("ZADD", "due", 7, "a")
    calls, reports = Calls(fail), []
    scanner = leased(calls.handle, max_attempts=3, backoff=0.1)
    async with beside(deployment, scanner, on_report=reports.append):
        await until(lambda: reports and reports[-1].dead)
    assert [item.attempt for item in calls] == [1, 2, 3]
    assert {item.score for item in calls} == {7}
    assert calls.times[2] - calls.times[1] >= 0.2
    assert not reports[-1].clean
    async with ffscan.connect(deployment.url) as client:
        (letter,) = await scanner.dead(client)
        assert letter.error == "ValueError: no luck"
        assert letter.attempts == 3
        assert await scanner.revive(client, "a")
        assert await scanner.dead(client) == []
    async with beside(deployment, leased((calls := Calls()).handle)):
        await until(lambda: not keys_left(deployment))
    assert [item.attempt for item in calls] == [1]


def test_a_member_filed_again_under_its_old_score_runs_again_afterwards(server):
    events = []

    async def refile(ctx, item):
        events.append("start")
        if len(events) == 1:
            await ctx.client.execute("ZADD", "due", 1, "a")
            await trio.sleep(1.5)  # Longer than the lease.
        events.append("end")

    server.call("ZADD", "due", 1, "a")
    with running(server, leased(refile, lease=1)), running(server, leased(refile, lease=1)):
        wait_until_empty(server)
    assert events == ["start", "end", "start", "end"]


def test_a_member_that_is_cancelled_while_it_fails_stays_away(server):
    async def cancel_and_fail(ctx, item):
        await ctx.client.execute("ZREM", "due", "a")
        raise ValueError

    server.call("ZADD", "due", 1, "a")
    run(server, leased(cancel_and_fail, max_attempts=1))
    assert keys_left(server) == 0


def test_node_trouble_in_a_handler_is_no_attempt(server):
    async def meet_trouble(ctx, item):
        raise ffscan.NodeError("a node is away")

    server.call("ZADD", "due", 1, "a")
    calls = Calls(meet_trouble)
    with running(server, leased(calls.handle, max_attempts=1, backoff=0.01)) as reports:
        wait_until(lambda: len(calls) >= 3, "three calls")
    assert {item.attempt for item in calls} == {1}
    assert any(report.errors for report in reports)


def test_a_frozen_server_cancels_the_handler_in_time_and_costs_no_attempt(new_server):
    server, cancelled = new_server(), threading.Event()

    async def hang_once(ctx, item):
        if not cancelled.is_set():
            try:
                await trio.sleep_forever()
            finally:
                cancelled.set()

    server.call("ZADD", "due", 1, "a")
    calls = Calls(hang_once)
    with running(server, leased(calls.handle, lease=0.6, max_attempts=1)) as reports:
        wait_until(lambda: calls, "the first call")
        with server.frozen():
            assert cancelled.wait(3)
            time.sleep(0.2)
        wait_until_empty(server)
    assert [item.attempt for item in calls] == [1, 1]
    assert total(reports, "lease_lost") == 1


def test_a_run_that_loses_a_lease_is_not_clean(server):
    async def block_the_loop(ctx, item):
        time.sleep(0.35)

    server.call("ZADD", "due", 1, "a")
    (report,) = reports_of(server, leased(block_the_loop, lease=0.3))
    assert server.call("ZRANGE", "due", 0, -1) == [b"a"]
    assert [each.member for each in report.stuck] == [b"a"]
    assert not report.clean


def test_a_thread_that_outlasts_its_claim_is_stuck_until_it_ends(server):
    may_end = threading.Event()
    scanner = leased(lambda ctx, item: may_end.wait(20), lease=0.6, handler_timeout=0.05)

    def says_lost(report):
        return any("lease was lost" in each.error for each in report.stuck)

    server.call("ZADD", "due", 1, "a")
    with running(server, scanner) as reports:
        try:
            wait_until(lambda: total(reports, "error"), "the timeout")
            server.call("DEL", lease_keys(b"due").claims)  # As a failover can lose it.
            wait_until(lambda: reports and says_lost(reports[-1]), "a report of it")
            first = len(reports)
            wait_until(lambda: len(reports) > first + 2, "more reports")
            assert all(map(says_lost, reports[first:]))
        finally:
            may_end.set()
        wait_until_empty(server)
        wait_until(lambda: reports[-1].clean, "a clean report")


def test_a_claim_whose_reply_is_lost_is_given_back(server, monkeypatch):
    real, numbers = LeaseStore.claim, itertools.count()

    async def lose_the_first_reply(*arguments):
        reply = await real(*arguments)
        if not next(numbers):
            raise ffscan.NodeError("no reply", code="LOST")
        return reply

    monkeypatch.setattr(LeaseStore, "claim", lose_the_first_reply)
    server.call("ZADD", "due", 1, "a")
    calls = Calls()
    run(server, leased(calls.handle, lease=3600), cycles=2)
    assert [item.attempt for item in calls] == [1]


async def test_stopping_settles_what_ends_in_the_grace_and_releases_the_rest(server):
    server.call("ZADD", "due", 1, "0", 2, "0.3", 3, "60")
    calls = Calls(lambda ctx, item: trio.sleep(float(item.member)))
    async with beside(server, leased(calls.handle), grace=0.6):
        await until(lambda: len(calls) == 3)
    assert server.call("ZRANGE", "due", 0, -1, "WITHSCORES") == [b"60", b"3"]
    assert keys_left(server) == 1


def test_a_thread_that_outlasts_its_timeout_keeps_the_lease_until_it_ends(server):
    attempts, may_end = [], threading.Event()

    def block(ctx, item):
        attempts.append(item.attempt)
        may_end.wait(20)

    scanner = leased(block, lease=0.8, handler_timeout=0.1, backoff=0)
    server.call("ZADD", "due", 1, "a")
    with running(server, scanner) as ours, running(server, scanner) as theirs:
        wait_until(lambda: any(report.stuck for report in ours + theirs), "a report of it")
        time.sleep(1.2)
        while_blocked = list(attempts)
        may_end.set()
        wait_until_empty(server)
    assert while_blocked == [1]
    assert attempts == [1, 2]


def test_claims_survive_a_migration_that_splits_their_keys(new_cluster):
    cluster, slot = new_cluster(), key_slot("due")
    target = next(each for each in cluster.primaries if each is not cluster.owners[slot])
    cluster.pipe(("ZADD", "due", 1, i) for i in range(100))
    calls = Calls(lambda ctx, item: trio.sleep(0.3))
    with running(cluster, leased(calls.handle)):
        wait_until(lambda: cluster.call("EXISTS", lease_keys(b"due").claims), "a claim")
        cluster.open_migration(slot, target)
        cluster.move_keys(slot, target, 1)
        time.sleep(0.5)
        cluster.finish_migration(slot, target)
        wait_until_empty(cluster)
    assert sorted(int(item.member) for item in calls) == list(range(100))


def test_a_server_that_is_out_of_memory_still_drains(server):
    async def work(ctx, item):
        if item.member == b"failing":
            raise ValueError("no luck")
        if item.member == b"renewed":
            await trio.sleep(0.5)

    server.call("ZADD", "due", 1, "failing", 2, "renewed", 3, "quick")
    server.call("CONFIG", "SET", "maxmemory", 1)
    summary = run(server, leased(work, lease=1, max_attempts=2, backoff=0), cycles=3)
    assert summary.complete
    assert summary.outcomes == {"handled": 2, "error": 2, "dead": 1}


def test_a_silent_claim_gives_its_places_to_other_partitions(server, monkeypatch):
    real, numbers, calls = LeaseStore.claim, itertools.count(), Calls()

    async def hold_the_first_reply(*arguments):
        is_first = not next(numbers)
        reply = await real(*arguments)
        if is_first:
            with trio.fail_after(3):
                await until(lambda: calls)
        return reply

    monkeypatch.setattr(LeaseStore, "claim", hold_the_first_reply)
    server.pipe(("ZADD", f"due:{partition}", 1, "a") for partition in range(2))
    scanner = leased(calls.handle, key="due:{partition}", partitions=2, concurrency=1)
    assert run(server, scanner).clean
    assert [item.attempt for item in calls] == [1, 1]
    assert keys_left(server) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lease": 1e300}, "at most 30 days"),
        ({"backoff": 1e300}, "at most 30 days"),
        ({"lease": None}, "leave it out for 30 seconds"),
    ],
)
def test_settings_that_could_not_work_are_refused(options, cause):
    with pytest.raises(ffscan.ConfigError, match=cause):
        leased(fail, **options)


def test_a_key_of_another_type_is_named(deployment):
    deployment.call("SET", "due", 1)
    (report,) = reports_of(deployment, leased(fail))
    assert str(report.errors[0]) == "due is not a sorted set"
