"""`DeadlineScanner` and `KeyspaceScanner`, with no FlowFabric data present."""

import asyncio
import sys
import time

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import ffscan
from ffscan.deadlines import EntryResult, SortedSet, drain
from ffscan.state import key_slot
from tests.support.running import reports_of, run
from tests.support.servers import fill


def deadlines(handler, **options):
    return ffscan.DeadlineScanner(
        **{"name": "jobs", "key": "due", "unit": "seconds", "interval": 0.01, **options},
        handler=handler,
    )


async def accept(ctx, item):
    pass


@pytest.mark.parametrize(("unit", "factor"), [("seconds", 1), ("milliseconds", 1000)])
def test_what_is_due_is_handled_and_removed_in_each_partition(deployment, unit, factor):
    seen = []

    async def handler(ctx, item):
        seen.append((item.key, item.member))

    for p in range(3):
        deployment.call(
            "ZADD",
            f"due:{{{p}}}",
            (time.time() - 1.5) * factor,
            "old",
            (time.time() + 600) * factor,
            "new",
        )
    summary = run(deployment, deadlines(handler, key="due:{{partition}}", partitions=3, unit=unit))
    assert (summary.outcomes, sorted(seen)) == (
        {"handled": 3},
        [(b"due:{%d}" % p, b"old") for p in range(3)],
    )
    assert deployment.call("ZRANGE", "due:{0}", 0, -1) == [b"new"]


def test_a_handler_may_move_its_own_deadline(server):
    async def snooze(ctx, item):
        await ctx.client.execute("ZADD", item.key, 4e9, item.member)
        return "snoozed"

    server.call("ZADD", "due", 1.25, "a")
    assert (run(server, deadlines(snooze)).outcomes, server.call("ZCARD", "due")) == (
        {"snoozed": 1},
        1,
    )


def test_an_item_whose_handler_raises_or_hangs_stays_and_blocks_nothing(server):
    async def handler(ctx, item):
        if item.member == b"hangs":
            await trio.sleep_forever()
        if item.member == b"raises":
            raise KeyError("why")

    server.call("ZADD", "due", 1, "hangs", 2, "raises", 3, "fine")
    report = run(server, deadlines(handler, batch=1, handler_timeout=0.1))["jobs"]
    assert (report.outcomes, server.call("ZCARD", "due")) == ({"handled": 1, "error": 2}, 2)
    assert "handler_timeout" in report.stuck[0].error
    assert report.stuck[1].error == "KeyError: 'why'"


@given(
    st.lists(
        st.tuples(st.sampled_from(["ZREM", "ZADD"]), st.integers(1, 150)), min_size=1, max_size=4
    )
)
def test_nothing_is_skipped_while_others_change_the_set_behind_the_sweep(server, changes):
    names, seen = [b"m%03d" % i for i in range(200)], []
    server.pipe([("DEL", "due"), *(("ZADD", "due", 5, name) for name in names)])

    class Failing:
        name, interval, partitions = "jobs", 0.01, 1

        async def scan_partition(self, ctx):
            await drain(ctx, SortedSet(ctx.client, "due", unit_ms=1000), self)

        async def act(self, entries):
            seen.extend(entry.member for entry in entries)
            command, count = changes[len(seen) // 50 % len(changes)]
            added = [part for i in range(count) for part in (5, b"a%d.%d" % (len(seen), i))]
            server.call(command, "due", *(seen[:count] if command == "ZREM" else added))
            return [EntryResult.from_error(ValueError())] * len(entries)

    run(server, Failing())
    assert sorted(seen) == names


def test_a_dry_run_calls_no_handler(server):
    calls = []

    async def handler(ctx, item):
        calls.append(item)

    server.call("ZADD", "due", 1, "a")
    keyspace = ffscan.KeyspaceScanner(name="keys", handler=handler)
    summary = run(server, deadlines(handler), keyspace, dry_run=True)
    assert calls == []
    assert server.call("ZRANGE", "due", 0, -1) == [b"a"]
    assert summary.outcomes == {"planned": 2}
    assert [each.target for each in summary.planned] == [b"a", b"due"]


@pytest.mark.parametrize("word", ["planned", "error", "resting", "gone", "foreign"])
def test_a_word_that_a_handler_returns_is_only_a_name_to_count_under(server, word):
    async def handler(ctx, item):
        return word

    server.call("ZADD", "due", 1, "a")
    report = run(server, deadlines(handler))["jobs"]
    assert report.outcomes == {word: 1}
    assert report.planned == ()
    assert report.backlog == 0
    assert report.clean
    assert server.call("ZCARD", "due") == 0


async def exits(ctx):
    sys.exit(3)


async def cancels_as_asyncio_does(ctx):
    raise asyncio.CancelledError


async def records_nonsense(ctx):
    ctx.record(seen=None)


MISBEHAVIOUR = pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (exits, "SystemExit"),
        (cancels_as_asyncio_does, "CancelledError"),
        (records_nonsense, "seen"),
    ],
)


@MISBEHAVIOUR
def test_a_handler_that_misbehaves_fails_its_item_alone(server, misbehave, cause):
    async def handler(ctx, item):
        if item.member == b"bad":
            await misbehave(ctx)

    server.call("ZADD", "due", 1, "bad", 2, "fine")
    report = run(server, deadlines(handler))["jobs"]
    assert report.outcomes == {"handled": 1, "error": 1}
    assert cause in report.stuck[0].error
    assert server.call("ZRANGE", "due", 0, -1) == [b"bad"]


@MISBEHAVIOUR
def test_a_handler_that_misbehaves_fails_its_page_alone(server, misbehave, cause):
    keys, seen = fill(server, 200), set()

    async def handler(ctx, page):
        seen.update(page.keys)
        if b"key:7" in page.keys:
            await misbehave(ctx)

    report = run(server, ffscan.KeyspaceScanner(name="keys", handler=handler, count=10))["keys"]
    assert cause in str(report.errors[0])
    assert seen == keys


async def test_a_cancelled_handler_can_clean_up_through_the_client(server):
    async def handler(ctx, item):
        await ctx.client.execute("SET", "lock", 1)
        try:
            whole_run.cancel()
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(5, shield=True):
                deleted.append(await ctx.client.execute("DEL", "lock"))

    deleted = []
    server.call("ZADD", "due", 1, "a")
    with trio.CancelScope() as whole_run:
        await ffscan.run_scanners(ffscan.Config(server.url, scanners=[deadlines(handler)]))
    assert deleted == [1]
    assert server.call("ZRANGE", "due", 0, -1) == [b"a"]


def test_a_key_that_is_no_sorted_set_is_named(server):
    server.call("SET", "due", 1)
    assert str(run(server, deadlines(accept))["jobs"].errors[0]) == "due is not a sorted set"


@pytest.mark.parametrize("options", [{"unit": "s"}, {"partitions": 4}, {"batch": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ffscan.ConfigError, match=next(iter(options))):
        deadlines(accept, **options)


def test_a_page_whose_handler_raises_fails_the_cycle_and_comes_again(deployment):
    keys, seen = fill(deployment, 1000), {1: [], 2: []}

    async def handler(ctx, page):
        seen[ctx.cycle] += page.keys
        if ctx.cycle == 1 and b"key:7" in page.keys:
            raise ffscan.AccessError("this key is denied")

    scanner = ffscan.KeyspaceScanner(
        name="keys", handler=handler, match="key:*", count=50, interval=0.01
    )
    first, second = reports_of(deployment, scanner, cycles=2)
    assert (type(first.errors[0]), first.complete, second.complete) == (
        ffscan.AccessError,
        False,
        True,
    )
    assert set(seen[1]) == set(seen[2]) == keys


def test_a_handler_that_needs_a_dead_node_starves_no_other_item(new_cluster):
    cluster = new_cluster("--cluster-require-full-coverage", "no")
    dead = next(each for each in cluster.primaries if each is not cluster.owners[key_slot("due")])
    cluster.pipe(("ZADD", "due", i, i) for i in range(1000))

    async def handler(ctx, item):
        dead.kill()
        await ctx.client.execute("SET", item.member, 1)

    report = run(cluster, deadlines(handler))["jobs"]
    alive = sum(cluster.owners[key_slot(str(i))] is not dead for i in range(1000))
    assert (report.outcomes, report.stuck, report.errors[0].node) == (
        {"handled": alive},
        (),
        dead.address,
    )


def test_a_template_needs_a_partition_count():
    with pytest.raises(ffscan.ConfigError, match="set partitions"):
        ffscan.Config("redis://h", scanners=[deadlines(accept, key="due:{partition}")])
