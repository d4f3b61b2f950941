"""How `call_handler` calls a handler."""

import asyncio
import datetime
import functools
import threading
import time
from unittest import mock

import pytest
import trio

import ffscan
from ffscan._runner.handlers import CallGroup, SetupError, call_handler
from ffscan._runner.loop import RunSettings, run_all
from ffscan.testing import SimulatedCluster, open_context
from tests.runner.serverless import scanner
from tests.support.running import run


async def calling(handler, seconds=5, items=("item",), on_report=None):
    """What has happened by the end of one cycle."""
    events = []

    async def call(ctx, item):
        on_end = functools.partial(events.append, "ended")
        try:
            events.append(await call_handler(handler, ctx, item, seconds, on_end=on_end))
        except Exception as error:
            events.append(type(error))

    async def visit(ctx):
        for item in items:
            ctx.start_task(call, ctx, item)

    run = RunSettings(
        site=ffscan.Site(), default_partitions=None, cycles=1, timeout=9, on_report=on_report
    )
    await run_all(run, (scanner(visit),))
    return events


async def echo(ctx, item):
    await trio.sleep(0)
    return item


async def pass_on(ctx, item):
    return echo(ctx, item)


@pytest.mark.parametrize(
    "handler",
    [
        echo,
        pass_on,
        functools.partial(echo),
        lambda ctx, item: echo(ctx, item),
        lambda ctx, item: pass_on(ctx, item),
        lambda ctx, item: trio.from_thread.run(echo, ctx, item),
    ],
)
async def test_every_kind_of_handler_runs_to_its_end(handler):
    assert await calling(handler) == ["ended", "item"]


async def test_a_handler_runs_under_a_nursery_of_the_run():
    async def ancestors(ctx, item):
        task = trio.lowlevel.current_task()
        while task.parent_nursery:
            task = task.parent_nursery.parent_task
            found.append(task)

    found = []
    await calling(ancestors)
    assert trio.lowlevel.current_task() in found


async def test_again_is_returned():
    assert await calling(lambda ctx, item: ffscan.Again(after=1)) == [
        "ended",
        ffscan.Again(after=1),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give either"),
        ({"after": 1, "at": datetime.datetime.now(datetime.UTC)}, "give either"),
        ({"after": float("nan")}, "after must be a number of seconds"),
        ({"at": datetime.datetime.now()}, "at must be a datetime with a time zone"),
    ],
)
def test_again_checks_its_arguments(arguments, message):
    with pytest.raises(ffscan.ConfigError, match=message):
        ffscan.Again(**arguments)


async def test_a_handler_that_exits_has_failed():
    async def leave(ctx, item):
        raise SystemExit

    assert await calling(leave) == ["ended", RuntimeError]


async def test_more_than_forty_plain_handlers_run_at_once():
    barrier = threading.Barrier(60, timeout=5)
    events = await calling(lambda ctx, item: str(barrier.wait()), 9, range(60))
    assert set(events) == {"ended", *map(str, range(60))}


async def test_a_handler_that_swallows_its_timeout_has_failed():
    async def swallow(ctx, item):
        try:
            await trio.sleep_forever()
        except trio.Cancelled:
            return "done"

    assert await calling(swallow, 0.01) == ["ended", TimeoutError]


async def test_a_blocked_plain_handler_holds_up_neither_its_timeout_nor_the_end():
    release, returned = threading.Event(), []
    try:
        events = await calling(lambda ctx, item: returned.append(release.wait(10)), 0.2)
        assert (events, returned) == ([TimeoutError, "ended"], [])
    finally:
        release.set()


async def test_a_blocked_async_handler_holds_up_no_report_and_leaves_trios_limit_alone():
    release, limits = threading.Event(), []

    async def block(ctx, item):
        await trio.to_thread.run_sync(release.wait, 10)

    def on_report(report):
        limits.append(trio.to_thread.current_default_thread_limiter().total_tokens)
        release.set()

    assert await calling(block, 0.05, on_report=on_report) == [TimeoutError, "ended"]
    assert limits == [40]


async def test_a_plain_handler_that_was_left_behind_sends_nothing_and_is_seen_to_end():
    release, ended = threading.Event(), trio.Event()

    def late(ctx, item):
        release.wait(10)
        trio.from_thread.run(ctx.client.execute, "SET", "late", 1)

    cluster = SimulatedCluster(keys=0)
    async with cluster.connect() as client, open_context(client) as ctx:
        with pytest.raises(TimeoutError):
            await call_handler(late, ctx, None, 0.2, on_end=ended.set)
        assert not ended.is_set()
        release.set()
        await ended.wait()
    assert not cluster.keys


async def test_no_item_of_a_batch_waits_for_another(autojump_clock):
    async def work(ctx, item):
        with trio.CancelScope(shield=item == "stuck"):
            await trio.sleep(1 if item in ("quick", "failing") else 9)
        if item == "failing":
            raise ValueError
        return item

    def note(item, result):
        results[item] = type(result), round(trio.current_time() - start, 1)

    results, ended = {}, []
    async with SimulatedCluster().connect() as client, open_context(client) as ctx:
        start = trio.current_time()
        batch = CallGroup(ctx, 5, on_result=note, on_end=ended.append)
        await batch.call(work, ["quick", "failing", "slow", "stuck"])
        assert "stuck" not in ended
    assert results == {
        "quick": (str, 1),
        "failing": (ValueError, 1),
        "slow": (TimeoutError, 5),
        "stuck": (TimeoutError, 5.2),
    }


async def test_ctrl_c_in_one_handler_cancels_its_batch_and_reaches_the_caller():
    async def work(ctx, item):
        if item == "interrupted":
            raise KeyboardInterrupt
        await trio.sleep_forever()

    cancelled = []
    async with SimulatedCluster().connect() as client, open_context(client) as ctx:
        batch = CallGroup(
            ctx, 5, on_result=mock.Mock(), on_cancel=cancelled.append, on_end=mock.Mock()
        )
        with pytest.raises(KeyboardInterrupt):
            await batch.call(work, ["interrupted", "other"])
    assert sorted(cancelled) == ["interrupted", "other"]


async def test_a_call_that_is_given_to_another_task_is_not_taken_for_forgotten(nursery):
    async def hand_over(ctx, item):
        nursery.start_soon(ctx.client.execute, "SET", "key", 1)
        return "handed over"

    async with SimulatedCluster().connect() as client, open_context(client) as ctx:
        for _ in range(20):
            assert await call_handler(hand_over, ctx, None, 5) == "handed over"
        await trio.testing.wait_all_tasks_blocked(0.05)


async def test_a_client_can_still_be_mocked_from_its_class():
    client = mock.create_autospec(ffscan.Client, instance=True)
    await client.eval("return 1")
    client.eval.assert_awaited_once_with("return 1")


async def wrapping(ctx, item):
    try:
        await asyncio.sleep(1)
    except RuntimeError as error:
        raise ConnectionError from error


@pytest.mark.parametrize("handler", [wrapping, lambda ctx, item: asyncio.sleep(0)])
async def test_asyncio_on_trio_is_a_wrong_set_up(handler):
    assert await calling(handler) == ["ended", SetupError]


async def test_a_handler_that_gets_no_thread_in_time_is_a_wrong_set_up(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(trio._threads, "start_thread_soon", refuse)
    assert await calling(lambda ctx, item: "ran", 0.05) == ["ended", SetupError]


def test_a_generator_is_no_handler():
    def generate(ctx, page):
        yield

    with pytest.raises(ffscan.ConfigError, match="without yield"):
        ffscan.KeyspaceScanner(name="keys", handler=generate)


def test_a_handler_takes_no_further_step_once_its_lease_has_ended(server):
    """The process pauses, and on waking finds that both the lease and the sleeps are over."""
    steps = []

    async def work(ctx, item):
        if item.member == b"pause":
            await trio.sleep(0.01)
            time.sleep(0.7)
        else:
            await trio.sleep(0.3)
            steps.append(item.member)

    timers = ffscan.DeadlineScanner(name="t", key="due", unit="seconds", handler=work, lease=0.6)
    for _ in range(3):  # Trio's order of tasks is random.
        server.pipe([("FLUSHALL",), ("ZADD", "due", 1, "pause", 1, "sleep")])
        trio.run(ffscan.run_scanners, ffscan.Config(server.url, scanners=[timers], cycles=1))
    assert steps == []


@pytest.mark.parametrize(
    ("handler", "cure"),
    [
        (lambda ctx, item: ffscan.Again, "Again(after=seconds)"),
        (lambda ctx, item: asyncio.run(ctx.client.execute("PING")), "event_loop"),
    ],
)
def test_a_slip_in_a_plain_handler_keeps_its_timer_and_shows_the_cure(
    server, caplog, handler, cure
):
    server.call("ZADD", "due", 1, "a")
    run(server, ffscan.DeadlineScanner(name="due", key="due", unit="seconds", handler=handler))
    assert (server.call("ZCARD", "due"), cure in caplog.text) == (1, True)
