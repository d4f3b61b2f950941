"""What a `DeadlineScanner` promises at its default settings: nothing is lost in silence."""

import collections
import datetime
import socket
import time

import pytest
import trio

import ffscan
from ffscan._deadlines.claims import retry_delay
from ffscan._deadlines.lease_store import LeaseStore, Update, lease_keys
from ffscan._runner.handlers import SetupError
from tests.deadlines.test_leases import Calls, beside, fail, keys_left, until, wait_until_empty
from tests.io.test_acl import user
from tests.support.running import reports_of, run, running
from tests.support.servers import wait_until


def timers(handler=fail, **options):
    return ffscan.DeadlineScanner(
        name="jobs", key="due", unit="seconds", handler=handler, **options
    )


def test_three_runs_on_one_set_handle_each_timer_once(server):
    calls = Calls(lambda ctx, item: trio.sleep(0.02))
    scanner = timers(calls.handle)
    due_at = time.time() + 0.5
    server.pipe(("ZADD", "due", due_at, i) for i in range(1000))
    with running(server, scanner), running(server, scanner), running(server, scanner):
        wait_until_empty(server)
    assert sorted(int(item.member) for item in calls) == list(range(1000))


async def test_a_timer_that_waits_for_a_place_does_not_start_once_cancelled_or_moved(server):
    server.pipe(("ZADD", "due", 1, i) for i in range(100))
    may_end = trio.Event()
    calls = Calls(lambda ctx, item: may_end.wait())
    scanner = timers(calls.handle)
    async with ffscan.connect(server.url) as client, beside(server, scanner):
        await until(lambda: len(calls) == scanner.batch)
        await trio.sleep(0.1)
        last, *waiting = {b"%d" % i for i in range(100)} - {item.member for item in calls}
        for member in waiting[:25]:
            assert await scanner.cancel(client, member)
        for member in waiting[25:]:
            await scanner.schedule(client, member, after=3600)
        may_end.set()
        await until(lambda: server.call("ZCARD", "due") == len(waiting[25:]))
    assert [item.member for item in calls[scanner.batch :]] == [last]


def test_a_deadline_between_ticks_costs_one_claim_and_one_settlement(server):
    server.call("ZADD", "due", time.time() + 1, "a")
    calls = Calls()
    with running(server, timers(calls.handle, interval=3600, lease=3600)) as reports:
        wait_until(lambda: reports, "the first visit")
        before = server.calls("evalsha")
        wait_until_empty(server)
        assert server.calls("evalsha") - before == 2


def test_the_default_retries_last_for_eight_hours():
    scanner = timers()
    waits = [retry_delay(scanner.backoff, n, 0) for n in range(1, scanner.max_attempts)]
    assert 8 <= sum(waits) / 3600 < 9


def test_what_an_earlier_release_stored_carries_on(server):
    keys = lease_keys(b"due")
    server.call("ZADD", "due", "5.0003715", "lapsed")
    server.call("HSET", keys.claims, "lapsed", "00ff00ff00ff00ff 2 1 5.0003715 5000 ")
    server.call("ZADD", keys.checks, 5000, "lapsed")
    server.call("HSET", keys.dead, "buried", "5 ValueError: no luck")
    calls = Calls()
    (report,) = reports_of(server, timers(calls.handle))
    assert calls == [ffscan.DueItem(b"due", b"lapsed", 1, 3)]
    assert report.dead == 1


@pytest.mark.parametrize(("unit", "factor"), [("seconds", 1), ("milliseconds", 1000)])
def test_again_files_the_timer_afresh_unless_it_was_moved_or_cancelled(server, unit, factor):
    async def repeat(ctx, item):
        if item.member == b"cancelled":
            assert await scanner.cancel(ctx.client, item.member)
        if item.member == b"moved":
            await scanner.schedule(ctx.client, item.member, after=900)
        if item.member == b"at":
            return ffscan.Again(at=datetime.datetime.fromtimestamp(now + 7200, datetime.UTC))
        return ffscan.Again(after=3600)

    now = time.time()
    scanner = ffscan.DeadlineScanner(name="jobs", key="due", unit=unit, handler=repeat)
    server.call("ZADD", "due", 1, "after", 1, "at", 1, "cancelled", 1, "moved")
    assert run(server, scanner).outcomes == {"handled": 4}
    rows = server.call("ZRANGE", "due", 0, -1, "WITHSCORES")
    assert rows[::2] == [b"moved", b"after", b"at"]
    waits = [float(score) / factor - now for score in rows[1::2]]
    assert waits == pytest.approx([900, 3600, 7200], abs=20)
    assert keys_left(server) == 1


def test_a_cycle_ends_although_its_handler_keeps_filing_for_the_past(server):
    async def repeat(ctx, item):
        return ffscan.Again(at=datetime.datetime.fromtimestamp(1, datetime.UTC))

    server.pipe(("ZADD", "due", 1, i) for i in range(100))
    summary = run(server, timers(repeat))
    assert summary.outcomes == {"handled": 100}
    assert not summary.clean


def test_a_wrong_set_up_uses_no_attempt_and_is_not_clean(server):
    async def misfit(ctx, item):
        raise SetupError("set asyncio = true")

    server.call("ZADD", "due", 1, "a")
    (report,) = reports_of(server, timers(misfit, max_attempts=1, backoff=0))
    assert isinstance(report.errors[0], SetupError)
    assert not report.clean
    calls = Calls()
    with running(server, timers(calls.handle, max_attempts=1)):
        wait_until_empty(server)
    assert [item.attempt for item in calls] == [1]


@pytest.mark.parametrize(
    ("maxmemory", "policy", "allowed", "is_safe"),
    [
        ("1gb", "allkeys-lru", False, False),
        ("1gb", "allkeys-random", True, True),
        ("1gb", "volatile-lru", False, True),
        ("0", "allkeys-lfu", False, True),
    ],
)
def test_a_server_that_may_evict_timers_is_refused_and_reported(
    new_server, maxmemory, policy, allowed, is_safe
):
    async def schedule():
        async with ffscan.connect(server.url) as client:
            await scanner.schedule(client, "new", after=0)

    server = new_server("--maxmemory", maxmemory, "--maxmemory-policy", policy)
    scanner = timers(Calls().handle, allow_eviction=allowed)
    if is_safe:
        trio.run(schedule)
    else:
        with pytest.raises(ffscan.ServerError, match=f"{policy}.*allow_eviction"):
            trio.run(schedule)
    server.call("ZADD", "due", 1, "filed")
    summary = run(server, scanner)
    assert summary.outcomes["handled"] == (2 if is_safe else 1)
    assert [each.kind for each in summary.findings] == ([] if is_safe else ["evictable"])
    assert summary.clean == is_safe


async def test_a_user_without_info_can_schedule_and_run(server):
    url, scanner = user(server, "connect", "lease", "-info"), timers(Calls().handle)
    async with ffscan.connect(url) as client:
        await scanner.schedule(client, "a", after=-1)
    summary = await ffscan.run_scanners(ffscan.Config(url, scanners=[scanner], cycles=1))
    assert summary.outcomes == {"handled": 1}
    assert summary.clean


@pytest.mark.parametrize(("patience", "timeout"), [(30, 0.1), (0.1, 30)])
async def test_each_call_raises_node_error_while_the_server_is_down(
    new_server, monkeypatch, patience, timeout
):
    """Either the caller's time or the client's own patience runs out first."""
    monkeypatch.setattr("ffscan._io.client.PATIENCE", patience)
    server, scanner = new_server(), timers()
    async with ffscan.connect(server.url) as client:
        server.kill()
        with trio.fail_after(15):
            with pytest.raises(ffscan.NodeError):
                await scanner.schedule(client, "a", after=1, timeout=timeout)
            with pytest.raises(ffscan.NodeError):
                await scanner.cancel(client, "a", timeout=timeout)
            with pytest.raises(ffscan.NodeError):
                await scanner.revive(client, "a", timeout=timeout)
            with pytest.raises(ffscan.NodeError):
                await scanner.dead(client, timeout=0.1)


def test_timers_recover_from_a_failover_behind_one_name_on_redis_6(new_server, monkeypatch):
    """The old primary stays up as a replica, and only a new connection finds the new one."""
    old, new = new_server(kind="redis6"), new_server(kind="redis6")
    real, behind_the_name = socket.getaddrinfo, [old.port]

    def resolve(host, port, *rest, **options):
        if host == "primary.test":
            host, port = "127.0.0.1", behind_the_name[0]
        return real(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    calls = Calls()
    deployment = collections.namedtuple("Named", "url")(f"redis://primary.test:{old.port}")
    with running(deployment, timers(calls.handle, interval=0.05)) as reports:
        wait_until(lambda: reports and reports[-1].complete, "a first visit")
        old.call("REPLICAOF", "127.0.0.1", new.port)
        behind_the_name[0] = new.port
        new.call("ZADD", "due", 1, "a")
        wait_until_empty(new)
    assert [item.attempt for item in calls] == [1]


async def test_no_call_has_more_arguments_than_a_serverless_cache_takes(server, monkeypatch):
    sizes = []
    async with ffscan.connect(server.url) as client:
        real = client.eval_many

        async def count(script, calls, **options):
            sizes.extend(len(["EVALSHA", "digest", "count", *keys, *args]) for keys, args in calls)
            return await real(script, calls, **options)

        monkeypatch.setattr(client, "eval_many", count)
        renewals = [Update(b"%d" % i, b"token", b"renew") for i in range(2500)]
        assert len(await LeaseStore(client, b"due").update(renewals)) == 2500
    assert max(sizes) <= 3999


def test_the_log_names_every_dead_letter_even_if_its_lease_ran_out(server, caplog):
    server.call("ZADD", "due", 5, "lapsed")
    server.call("HSET", lease_keys(b"due").claims, "lapsed", "crashed 1 1 5 5000 ")
    server.pipe(("ZADD", "due", 1, f"m{i}") for i in range(30))
    assert run(server, timers(max_attempts=1)).outcomes["dead"] == 31
    lines = [line for line in caplog.messages if "is now a dead letter" in line]
    assert len(set(lines)) == 31
    assert any("lapsed" in line and "its lease ended" in line for line in lines)


def test_a_dry_run_lists_every_page_and_names_what_is_held(server):
    server.pipe(("ZADD", "due", i % 3, i) for i in range(2100))
    server.call("ZADD", "due", time.time() * 1000, "wrong", time.time() + 60, "later")
    (report,) = reports_of(server, timers(), dry_run=True)
    assert sorted(int(step.target) for step in report.planned) == list(range(2100))
    assert [each.member for each in report.stuck] == [b"wrong"]
    assert report.waiting == 0


def test_partitions_take_turns_and_waiting_counts_against_no_timeout(server):
    server.pipe(("ZADD", "due:0", 1, i) for i in range(20))
    server.call("ZADD", "due:1", 1, "a", 1, "b")
    calls = Calls(lambda ctx, item: trio.sleep(0.05))
    scanner = ffscan.DeadlineScanner(
        name="jobs",
        key="due:{partition}",
        partitions=2,
        unit="seconds",
        handler=calls.handle,
        concurrency=2,
    )
    summary = run(server, scanner, timeout=0.4)
    assert summary.clean
    assert summary.outcomes == {"handled": 22}
    assert [item.key for item in calls[:12]].count(b"due:1") == 2
