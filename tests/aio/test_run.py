"""Scanners under asyncio: users' code runs on their own loop."""

import asyncio
import contextvars
import threading
import time

import pytest
import trio

import ffscan
from tests.support.asyncio_tests import under_asyncio


def timers(handler, **options):
    return ffscan.DeadlineScanner(name="t", key="due", unit="seconds", handler=handler, **options)


def once(url, scanner, **options):
    return ffscan.aio.run_scanners(ffscan.Config(url, scanners=[scanner], cycles=1, **options))


async def file(url, scanner, *members):
    async with ffscan.aio.connect(url) as client:
        for member in members:
            await scanner.schedule(client, member, after=-1)


@under_asyncio
async def test_handlers_and_reports_run_on_the_callers_loop(cluster):
    loop, tenant, calls = asyncio.get_running_loop(), contextvars.ContextVar("tenant"), []
    tenant.set("mine")

    async def handle(ctx, item):
        assert (asyncio.get_running_loop(), tenant.get()) == (loop, "mine")
        await asyncio.sleep(0.01)
        calls.append(await ctx.client.execute("INCR", "calls"))
        await scanner.schedule(ctx.client, b"next " + item.member, after=60)
        ctx.record(mails=2)
        return "sent"

    def on_report(report):
        calls.append(asyncio.get_running_loop())

    scanner = timers(handle)
    await file(cluster.url, scanner, "a", "b")
    summary = await once(cluster.url, scanner, on_report=on_report)
    assert summary.clean
    assert summary["t"].outcomes == {"sent": 2, "mails": 4}
    assert set(calls) == {1, 2, loop}
    async with ffscan.aio.connect(cluster.url) as client:
        assert await scanner.cancel(client, "next a")
        assert not await scanner.cancel(client, "a")


@under_asyncio
async def test_failures_and_timeouts_reach_the_report_and_the_handler(server):
    cancelled = []

    async def handle(ctx, item):
        if item.member == b"raises":
            raise ValueError("no such cart")
        if item.member == b"cancels itself":
            raise asyncio.CancelledError
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:  # Swallowing it does not make a success.
            cancelled.append(item.member)

    scanner = timers(handle, handler_timeout=0.3, lease=5, max_attempts=1)
    await file(server.url, scanner, "raises", "hangs", "cancels itself")
    assert not (await once(server.url, scanner)).clean
    async with ffscan.aio.connect(server.url) as client:
        errors = {each.member: each.error for each in await scanner.dead(client)}
        assert await scanner.revive(client, "hangs")
    assert "no such cart" in errors[b"raises"]
    assert "handler_timeout" in errors[b"hangs"]
    assert "not by ffscan" in errors[b"cancels itself"]
    assert cancelled == [b"hangs"]


@under_asyncio
async def test_cancelling_the_run_gives_handlers_their_grace(server):
    began = asyncio.Semaphore(0)

    async def handle(ctx, item):
        began.release()
        while not ctx.stopping or item.member == b"endless":
            await asyncio.sleep(0.01)

    scanner = timers(handle)
    await file(server.url, scanner, "finishes", "endless")
    cfg = ffscan.Config(server.url, scanners=[scanner], grace=0.5)
    run = asyncio.create_task(ffscan.aio.run_scanners(cfg))
    await began.acquire()
    await began.acquire()
    run.cancel()
    await asyncio.sleep(0.05)
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert server.call("ZRANGE", "due", 0, -1) == [b"endless"]
    assert len(asyncio.all_tasks()) == 1


@under_asyncio
async def test_the_last_report_reaches_a_busy_loop(server):
    loop, began, reports = asyncio.get_running_loop(), asyncio.Event(), []

    async def handle(ctx, item):
        began.set()
        while not ctx.stopping:
            await asyncio.sleep(0.01)
        # Once Trio has heard of this handler's end, the loop is blocked for longer than it waits.
        loop.call_soon(loop.call_soon, time.sleep, 0.6)

    scanner = timers(handle, lease=5)
    await file(server.url, scanner, "a")
    cfg = ffscan.Config(server.url, scanners=[scanner], on_report=reports.append)
    run = asyncio.create_task(ffscan.aio.run_scanners(cfg))
    await began.wait()
    run.cancel()
    await asyncio.wait([run])
    assert reports[-1].outcomes == {"handled": 1}


@under_asyncio
async def test_a_plain_handler_runs_in_a_thread_and_cannot_hold_up_the_end(server):
    release, here = threading.Event(), threading.current_thread()

    def handle(ctx, item):
        assert threading.current_thread() is not here
        return release.wait() if item.member == b"blocks" else asyncio.sleep(0, "awaited")

    scanner = timers(handle, handler_timeout=0.5)
    await file(server.url, scanner, "blocks", "returns an awaitable")
    report = (await once(server.url, scanner))["t"]
    assert report.outcomes["awaited"] == 1
    assert [each.member for each in report.stuck] == [b"blocks"]
    release.set()
    for thread in threading.enumerate():
        if thread.name == "ffscan":
            thread.join(10)


@under_asyncio
async def test_a_plain_handler_sends_commands_in_either_way(server):
    def handle(ctx, item):
        asyncio.run(ctx.client.execute("INCR", "calls"))
        return str(trio.from_thread.run(ctx.client.execute, "INCR", "calls"))

    scanner = timers(handle)
    await file(server.url, scanner, "a")
    assert (await once(server.url, scanner))["t"].outcomes == {"2": 1}


@under_asyncio
async def test_an_error_in_on_report_ends_the_run(server):
    with pytest.raises(ZeroDivisionError):
        await once(server.url, timers(print), on_report=lambda report: 1 / 0)


class Own:
    name, interval, timeout = "own", 0.05, 0.5

    def __init__(self, ask):
        self.ask, self.loads = ask, 0

    async def find_partitioning(self, site):
        return ffscan.Partitioning(await self.ask(site))

    async def load(self):
        await asyncio.sleep(0.01)
        self.loads += 1
        return 7

    async def later(self, ctx):
        await asyncio.sleep(0.01)
        ctx.record(tasks=1)

    async def scan_partition(self, ctx):
        ctx.record(seen=await self.ask(ctx), position="here")
        assert ctx.position == "here"
        ctx.start_task(self.later, ctx)
        ctx.report_backlog(1)
        loaded = await ctx.once_per_cycle("key", self.load)
        with ctx.without_deadline():
            await asyncio.sleep(0.6)
            ctx.record(loaded=loaded)
        time.sleep(0.05)  # The deadline has gone by, but nothing is awaited any more.


async def ask_redis(ctx):
    return await ctx.client.eval("return 2")


async def ask_postgres(ctx):
    return (await ctx.database.read("SELECT 2", {}))[0][0]


@pytest.mark.parametrize(("backend", "ask"), [("server", ask_redis), ("postgres", ask_postgres)])
@under_asyncio
async def test_your_own_scanner_has_the_whole_context(request, backend, ask):
    scanner = Own(ask)
    report = (await once(request.getfixturevalue(backend).url, scanner))["own"]
    assert report.outcomes == {"seen": 4, "tasks": 2, "loaded": 14}
    assert (report.errors, report.backlog, scanner.loads) == ({}, 2, 1)


@under_asyncio
async def test_a_bad_record_fails_the_partition(server):
    class Careless:
        name, interval, partitions = "careless", 1, 1

        async def scan_partition(self, ctx):
            ctx.record(seen="many")

    summary = await once(server.url, Careless())
    assert not summary.complete
    assert "must be a finite number" in str(summary["careless"].errors[0])


@under_asyncio
async def test_a_handler_that_exits_fails_its_member_and_leaves_the_loop_running(server):
    async def handle(ctx, item):
        if item.member == b"exits":
            raise SystemExit(0)
        return "sent"

    scanner = timers(handle)
    await file(server.url, scanner, "exits", "works")
    summary = await once(server.url, scanner)
    assert summary["t"].outcomes["sent"] == 1
    assert "SystemExit" in str(summary["t"].stuck[0].error)
    assert server.call("ZRANGE", "due", 0, -1) == [b"exits"]
