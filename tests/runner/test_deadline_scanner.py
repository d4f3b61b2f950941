"""`DeadlineScanner` on real servers: producers, wrong units and refusals."""

import datetime
import math
import threading
import time

import pytest

import ffscan
from ffscan._deadlines.units import due_date, why_held
from tests.runner.test_generic import accept, deadlines
from tests.support.running import run

PER_SECOND = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}


@pytest.mark.parametrize(
    ("unit", "filed_in"),
    [
        (unit, other)
        for unit in ("seconds", "milliseconds")
        for other in PER_SECOND
        if other != unit
    ],
)
def test_a_score_in_another_unit_is_held_and_explained(server, unit, filed_in):
    server.call("ZADD", "due", (time.time() + 86400) * PER_SECOND[filed_in], "wrong", 1, "fine")
    report = run(server, deadlines(accept, unit=unit), cycles=2)["jobs"]
    assert server.call("ZRANGE", "due", 0, -1) == [b"wrong"]
    assert report.stuck_count == 1
    assert f"looks like {filed_in}" in report.stuck[0].error


@pytest.mark.parametrize("unit_ms", [1, 1000])
@pytest.mark.parametrize("score", [-math.inf, -1, 0, 1, 10**6, 253402300799, 2**53, math.inf])
def test_a_score_that_is_no_date_near_now_keeps_its_meaning(unit_ms, score):
    assert why_held(score, unit_ms, 1_800_000_000_000) is None


def test_a_score_beyond_the_calendar_is_shown_as_it_is():
    assert due_date(-math.inf, 1000) == "-inf"


def test_a_dry_run_shows_the_due_date(server):
    server.call("ZADD", "due", 1_700_000_000, "a")
    (step,) = run(server, deadlines(accept), dry_run=True).planned
    assert step.action == "handle"
    assert step.detail == "due 2023-11-14 22:13:20 UTC"


def test_a_plain_function_runs_in_a_thread(server):
    threads = []
    server.call("ZADD", "due", 1, "a")
    summary = run(server, deadlines(lambda ctx, item: threads.append(threading.current_thread())))
    assert summary.outcomes == {"handled": 1}
    assert threads != [threading.current_thread()]


def test_no_handler_starts_where_the_removal_would_be_refused(new_server):
    server, calls = new_server(), []
    server.call("ZADD", "due", 1, "a")
    server.call("ACL", "SETUSER", "default", "-eval", "-evalsha")
    report = run(server, deadlines(lambda ctx, item: calls.append(item)), cycles=3)["jobs"]
    assert calls == []
    assert isinstance(report.errors[0], ffscan.AccessError)
    assert report.unread == (0,)


def test_the_partition_is_the_crc32_of_the_member():
    """The CRC-32 of "123456789" is the standard's check value, 0xCBF43926."""
    timers = deadlines(accept, key="due:{{partition}}", partitions=1000)
    assert timers.key_for("123456789") == "due:{262}"
    assert timers.key_for("é") == timers.key_for("é".encode())


def test_a_producer_needs_the_scanners_own_partition_count():
    with pytest.raises(ffscan.ConfigError, match="set partitions on the DeadlineScanner"):
        deadlines(accept, key="due:{partition}").key_for("a")


@pytest.mark.parametrize("unit", ["seconds", "milliseconds"])
async def test_a_member_is_scheduled_moved_and_cancelled(deployment, unit):
    def filed_for():
        return float(deployment.call("ZSCORE", timers.key_for("a"), "a")) / PER_SECOND[unit]

    timers = deadlines(accept, key="due:{{partition}}", partitions=16, unit=unit)
    async with ffscan.connect(deployment.url) as client:
        await timers.schedule(client, "a", after=900)
        assert filed_for() == pytest.approx(time.time() + 900, abs=30)
        await timers.schedule(
            client, "a", at=datetime.datetime.fromisoformat("2030-01-01T01:00+01")
        )
        assert filed_for() == 1_893_456_000
        assert await timers.cancel(client, "a") is True
        assert await timers.cancel(client, "a") is False


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        ({}, "either"),
        ({"after": 1, "at": datetime.datetime.now(datetime.UTC)}, "either"),
        ({"at": datetime.datetime.fromisoformat("2030-01-01")}, "time zone"),
        ({"after": math.nan}, "seconds"),
        ({"after": 1_800_000_000}, "use at="),
    ],
)
async def test_a_time_that_is_unclear_is_refused(server, when, cause):
    async with ffscan.connect(server.url) as client:
        with pytest.raises(ffscan.ConfigError, match=cause):
            await deadlines(accept).schedule(client, "a", **when)
    assert server.call("EXISTS", "due") == 0
