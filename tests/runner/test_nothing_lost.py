"""No handler passes for done without its work, and no lack of a loop or a thread loses any."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading

import pytest
import trio

import ffscan
import ffscan.aio
from tests.support.running import cli, started


@pytest.fixture(params=["trio", "asyncio"])
def run_once(request, server):
    def run(handler):
        server.pipe([("SET", "key", 1)])
        scanner = ffscan.KeyspaceScanner(name="keys", match="key", handler=handler)
        cfg = ffscan.Config(server.url, scanners=[scanner], cycles=1)
        if request.param == "trio":
            return trio.run(ffscan.run_scanners, cfg)["keys"]
        return asyncio.run(ffscan.aio.run_scanners(cfg))["keys"]

    return run


def plain_forgets(ctx, page):
    ctx.client.execute("SET", "done", 1)


async def async_forgets(ctx, page):
    forgotten = ctx.client.pipeline([("SET", "done", 1)])
    await ctx.client.execute("PING")
    return [forgotten]


def forgets_to_delete(ctx, page):
    ffscan.delete_keys(ctx.client, match="key")


def forgets_to_expire(ctx, page):
    ffscan.aio.expire_keys(ctx.client, match="key", ttl=1)


async def steps(ctx):
    yield await ctx.client.execute("SET", "done", 1)


async def returns_generator(ctx, page):
    return steps(ctx)


@pytest.mark.parametrize(
    ("handler", "cure"),
    [
        (plain_forgets, "called execute(...) and never awaited it"),
        (async_forgets, "called pipeline(...) and never awaited it"),
        (forgets_to_delete, "called delete_keys(...) and never awaited it"),
        (forgets_to_expire, "called expire_keys(...) and never awaited it"),
        (returns_generator, "remove the yield"),
        (lambda ctx, page: steps(ctx), "remove the yield"),
        (lambda ctx, page: ffscan.Again(after=1), "only a DeadlineScanner's"),
    ],
)
def test_a_handler_that_did_no_work_has_failed(run_once, handler, cure):
    report = run_once(handler)
    assert report.outcomes == {"error": 1}
    assert cure in str(report.errors[0])


def test_a_returned_coroutine_is_awaited(run_once, server):
    async def returns_coroutine(ctx, page):
        return ctx.client.execute("SET", "done", 1)

    assert run_once(returns_coroutine).clean
    assert server.call("GET", "done") == b"1"


def test_trio_on_asyncio_names_the_cure(server):
    server.pipe([("SET", "key", 1)])
    scanner = ffscan.KeyspaceScanner(name="keys", handler=lambda ctx, page: trio.sleep(1))
    cfg = ffscan.Config(server.url, scanners=[scanner], cycles=1)
    report = asyncio.run(ffscan.aio.run_scanners(cfg))["keys"]
    assert "uses Trio, but was run on asyncio" in str(report.errors[0])


def test_a_run_stops_when_its_loop_is_closed(server, caplog):
    async def handle(ctx, item):
        begun.set()
        await asyncio.sleep(60)

    timers = ffscan.DeadlineScanner(name="t", key="due", unit="seconds", handler=handle, lease=30)
    server.call("ZADD", "due", 1, "running")
    loop, begun = asyncio.new_event_loop(), asyncio.Event()
    before = set(threading.enumerate())
    cfg = ffscan.Config(server.url, scanners=[timers], grace=60)
    task = loop.create_task(ffscan.aio.run_scanners(cfg))
    loop.run_until_complete(begun.wait())
    (thread,) = [each for each in set(threading.enumerate()) - before if each.name == "ffscan"]
    loop.close()
    thread.join(10)
    assert not thread.is_alive()
    assert not task.done()
    assert "its asyncio loop was closed" in caplog.text
    assert server.call("ZCARD", "due") == 1
    task = begun = None
    gc.collect()  # Dropping the unfinished tasks raises nothing.


FEW_THREADS = """
import asyncio, sys, threading, time, trio, ffscan.aio

start, began = threading.Thread.start, time.monotonic()

def start_if_there_is_room(thread):
    if threading.active_count() >= (5 if time.monotonic() > began + 0.1 else 0):
        raise RuntimeError("can't start new thread")
    start(thread)

def handle(ctx, item):
    time.sleep(0.02)
    trio.from_thread.run(ctx.client.execute, "INCR", b"runs:" + item.member)

threading.Thread.start = start_if_there_is_room
timers = ffscan.DeadlineScanner(name="t", key="due", unit="seconds", handler=handle, lease=30)
cfg = ffscan.Config(sys.argv[1], scanners=[timers], cycles=1)
print({}["t"].clean)
"""


@pytest.mark.parametrize(
    "run", ["trio.run(ffscan.run_scanners, cfg)", "asyncio.run(ffscan.aio.run_scanners(cfg))"]
)
def test_handlers_and_the_client_wait_for_threads(cluster, run):
    cluster.pipe([("ZADD", "due", 1, number) for number in range(20)])
    command = [sys.executable, "-c", FEW_THREADS.format(run), cluster.url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=25)
    assert result.stdout == "True\n", result.stderr
    assert "no more threads can be started" in result.stderr
    assert [cluster.call("GET", f"runs:{number}") for number in range(20)] == [b"1"] * 20


@pytest.fixture
def run_file(server, tmp_path, pytestconfig, monkeypatch):
    """Runs one cycle of a config file, with the example's handler unless another is named."""
    monkeypatch.setenv("PYTHONPATH", f"{pytestconfig.rootpath}:{pytestconfig.rootpath}/examples")
    server.call("ZADD", "due", 1, "17")

    def run(top, handler="fastapi_app:abandon", more=""):
        table = f'kind="deadline"\nname="t"\nkey="due"\nunit="seconds"\nhandler="{handler}"'
        (tmp_path / "ffscan.toml").write_text(f"{top}\n[[scanners]]\n{table}\n{more}")
        return cli("run", server.url, "--once", "--config", tmp_path / "ffscan.toml")

    return run


def test_a_config_file_runs_the_examples_handler_on_asyncio(run_file, server):
    assert run_file('event_loop = "asyncio"').returncode == 0
    assert server.call("HGET", "cart:17", "state") == b"abandoned"


def test_without_the_setting_the_error_names_it(run_file):
    result = run_file("")
    assert result.returncode != 0
    assert 'event_loop = "asyncio"' in result.stderr


def test_a_blocked_asyncio_thread_does_not_keep_the_command(run_file, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import asyncio, time\nasync def handle(*_): await asyncio.to_thread(time.sleep, 500)"
    )
    result = run_file('event_loop = "asyncio"', "stuck:handle", "handler_timeout = 0.2")
    assert "ending without waiting for 1 blocked handler" in result.stderr


def test_an_asyncio_handler_gets_the_grace_of_the_command(server, tmp_path):
    server.call("ZADD", "due", 1, "17")
    (tmp_path / "slow.py").write_text(
        "import asyncio\n"
        "async def handle(ctx, item):\n"
        "    print('begun', flush=True)\n"
        "    while not ctx.stopping: await asyncio.sleep(0.01)\n"
        "    await ctx.client.execute('SET', 'done', 1)"
    )
    table = 'kind="deadline"\nname="t"\nkey="due"\nunit="seconds"\nhandler="slow:handle"'
    (tmp_path / "ffscan.toml").write_text(f'event_loop="asyncio"\n[[scanners]]\n{table}')
    with started("run", server.url, "--config", tmp_path / "ffscan.toml", "--grace=9s") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(10) == 0
        assert b"without waiting" not in process.stderr.read()
    assert (server.call("GET", "done"), server.call("ZCARD", "due")) == (b"1", 0)


def test_a_wrong_event_loop_is_refused(tmp_path):
    (tmp_path / "ffscan.toml").write_text('event_loop = "uvloop"')
    with pytest.raises(ffscan.ConfigError, match=r':1: .*event_loop must be "asyncio" or "trio"'):
        ffscan.load_config(tmp_path / "ffscan.toml")
