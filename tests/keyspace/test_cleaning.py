"""`delete_keys` and `expire_keys` change what is selected, and nothing else."""

import bisect
import time

import pytest
import trio

import ffscan
from ffscan._io import faults
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.writer import settle
from tests.io.test_acl import user
from tests.support.servers import everywhere, fill


def keys_of(deployment):
    return {key for keys in everywhere(deployment, "KEYS", "*") for key in keys}


def lives(deployment, keys):
    return dict(zip(keys, deployment.pipe(("PTTL", key) for key in keys), strict=True))


def store_idle(deployment, keys, seconds=5000):
    deployment.call("SET", "sample", "some text")
    payload = deployment.call("DUMP", "sample")
    deployment.call("DEL", "sample")
    deployment.pipe(("RESTORE", key, 0, payload, "IDLETIME", seconds) for key in keys)


async def run(job, deployment, before_write=None, **arguments):
    """Returns the result, and the keys that were reported. `before_write` is called once."""
    listed, hooks = [], [before_write] if before_write else []

    def note(progress):
        listed.extend(progress.keys)
        if hooks and progress.spent:
            hooks.pop()()

    if before_write:
        arguments["limit"] = 10**6  # With a limit, each chunk is announced.
    async with ffscan.connect(getattr(deployment, "url", deployment)) as client:
        return await job(client, on_progress=note, **arguments), listed


async def test_delete_by_name_takes_only_the_matches_and_runs_no_script(deployment):
    doomed, kept = fill(deployment, 5000, b"tmp:\xff\n%d"), fill(deployment, 50)
    done, listed = await run(ffscan.delete_keys, deployment, match="tmp:*")
    assert keys_of(deployment) == kept
    assert sorted(listed) == sorted(doomed)
    assert (done.changed, done.left_alone, done.complete) == (5000, 0, True)
    assert sum(each.calls("evalsha") for each in deployment.primaries) == 0


async def test_a_dry_run_lists_the_keys_and_changes_none(deployment):
    keys = fill(deployment, 50)
    _, listed = await run(ffscan.delete_keys, deployment, match="key:*", dry_run=True)
    assert set(listed) == keys
    assert keys_of(deployment) == keys


@pytest.mark.parametrize("match", [None, "*", "**", "?*", "*?", "???*", "[^ ]*", r"*[ -~]*"])
async def test_every_key_needs_consent(server, match):
    fill(server, 3)
    with pytest.raises(ffscan.ConfigError, match="every key"):
        await run(ffscan.delete_keys, server, match=match)
    done, _ = await run(ffscan.delete_keys, server, match=match, all_keys=True)
    assert done.changed == 3


@pytest.mark.parametrize(
    ("job", "more"), [(ffscan.delete_keys, {}), (ffscan.expire_keys, {"ttl": 9})]
)
@pytest.mark.parametrize(
    ("selection", "change"),
    [
        ({"type": "string"}, [("DEL", "{a}1"), ("SADD", "{a}1", "x")]),
        ({"where": ffscan.Where(no_ttl=True)}, [("EXPIRE", "{a}1", 500)]),
        ({"where": ffscan.Where(idle_for=1000, trust_idle_times=True)}, [("GET", "{a}1")]),
        ({"where": ffscan.Where(larger_than=1000)}, [("SET", "{a}1", "small")]),
    ],
)
async def test_a_key_that_changed_since_its_page_is_left_alone(
    deployment, job, more, selection, change
):
    store_idle(deployment, ["{a}1", "{a}2"])
    if getattr(selection.get("where"), "larger_than", None):
        deployment.pipe(("APPEND", key, "x" * 5000) for key in ("{a}1", "{a}2"))
    done, listed = await run(
        job, deployment, lambda: deployment.pipe(change), backup=False, **selection, **more
    )
    assert listed == [b"{a}2"]
    assert (done.changed, done.left_alone, done.spent) == (1, 1, 1)
    assert deployment.call("TTL", "{a}1") in (-1, 499, 500)


async def test_a_key_that_the_script_leaves_alone_stays_idle(server):
    store_idle(server, ["a"])

    def replace():
        payload = server.call("DUMP", "a")
        server.call("RESTORE", "a", 0, payload, "REPLACE", "IDLETIME", 500)

    where = ffscan.Where(no_ttl=True, idle_for=1000, trust_idle_times=True, larger_than=1)
    await run(ffscan.delete_keys, server, replace, type="string", where=where, backup=False)
    assert server.call("OBJECT", "IDLETIME", "a") >= 499


async def test_both_work_over_maxmemory(deployment):
    fill(deployment, 20)
    everywhere(deployment, "CONFIG", "SET", "maxmemory", 1)
    expired, _ = await run(ffscan.expire_keys, deployment, match="key:*", ttl=100)
    deleted, _ = await run(ffscan.delete_keys, deployment, where=ffscan.Where(larger_than=1))
    assert (expired.changed, deleted.changed) == (20, 20)


async def test_expire_spreads_lives_never_lengthens_one_and_does_not_ratchet(deployment):
    keys = fill(deployment, 500)
    deployment.pipe([("EXPIRE", "key:0", 50), ("EXPIRE", "key:1", 10**6)])
    arguments = {"match": "key:*", "ttl": 1000, "jitter": 1000}
    first, _ = await run(ffscan.expire_keys, deployment, **arguments)
    second, _ = await run(ffscan.expire_keys, deployment, **arguments)
    left = lives(deployment, keys)
    assert (first.changed, first.left_alone, second.changed) == (499, 1, 0)
    assert left.pop(b"key:0") <= 50_000
    assert 990_000 < min(left.values()) < max(left.values()) <= 2_000_000
    assert len({life // 100_000 for life in left.values()}) >= 10


async def test_a_life_that_was_shortened_since_its_page_is_not_lengthened(server):
    fill(server, 1)
    await run(
        ffscan.expire_keys, server, lambda: server.call("EXPIRE", "key:0", 5), match="k*", ttl=900
    )
    assert server.call("TTL", "key:0") <= 5


@pytest.mark.parametrize(("limit", "reached"), [(0, True), (299, True), (300, False)])
async def test_the_limit_is_reached_only_with_a_key_left(deployment, limit, reached):
    fill(deployment, 300)
    done, _ = await run(ffscan.delete_keys, deployment, match="key:*", limit=limit)
    assert (done.changed, done.limit_reached, done.complete) == (limit, reached, not reached)
    assert len(keys_of(deployment)) == 300 - limit


async def test_a_stopped_job_resumes_from_its_token_with_the_same_selection_only(cluster):
    fill(cluster, 1000)
    first, _ = await run(ffscan.delete_keys, cluster, match="key:*", limit=600, count=50)
    token = first.state.to_token()
    with pytest.raises(ffscan.TokenError):
        await run(ffscan.delete_keys, cluster, match="k*", resume=token)
    second, _ = await run(ffscan.delete_keys, cluster, match="key:*", resume=token)
    assert (second.changed, second.complete) == (400, True)


async def test_shards_together_take_each_key_once(deployment):
    keys = fill(deployment, 300)
    shares = [
        (await run(ffscan.delete_keys, deployment, match="key:*", shard=(i, 4)))[1]
        for i in range(4)
    ]
    assert all(shares)
    assert sorted(key for share in shares for key in share) == sorted(keys)


async def test_a_cancelled_job_reports_the_writes_that_it_had_sent(server):
    keys, listed = fill(server, 10), []
    async with ffscan.connect(server.url) as client:
        with trio.CancelScope() as scope:

            def note(progress):
                listed.extend(progress.keys)
                if progress.spent and not listed:
                    server.call("CLIENT", "PAUSE", 300, "WRITE")
                    scope.relative_deadline = 0.1

            await ffscan.delete_keys(client, match="key:*", limit=500, on_progress=note)
    assert len(listed) == 5
    assert set(listed) == keys - keys_of(server)


@pytest.mark.parametrize("per_second", [0.5, 1, 7, 30.5, 5000])
async def test_the_pace_holds_within_any_second(autojump_clock, per_second):
    pace, times = Pace(per_second), []
    for turn in range(200):
        async with pace.turn(int(pace.step)):
            await trio.sleep(0.4 if turn % 50 == 0 else 0)  # A slow write lands late.
            times += [trio.current_time()] * int(pace.step)
    busiest = max(bisect.bisect_left(times, t + 0.9999) - i for i, t in enumerate(times))
    assert busiest <= max(1, per_second)
    assert len(times) / times[-1] > 0.8 * per_second


async def test_a_job_keeps_its_pace(server):
    fill(server, 100)
    started = time.monotonic()
    await run(ffscan.delete_keys, server, match="key:*", keys_per_second=200)
    assert time.monotonic() - started >= 0.45


def test_a_write_without_a_reply_counts_once():
    lost = faults.unreachable("node", "it closed the connection", code=faults.LOST)
    first = settle([b"a", b"b", b"c"], [lost, lost, 0], set())
    second = settle(list(first.failed), [0, 1], first.unanswered)
    assert (first.changed, first.left_alone, first.unspent) == ([], 1, 1)
    assert (second.changed, second.left_alone, second.unspent) == ([b"a", b"b"], 0, 0)


async def test_the_least_acl_is_enough(deployment):
    fill(deployment, 5, b"tmp:%d")
    store_idle(deployment, ["a", "b"])
    url = user(deployment, "connect", "scan", "delete")
    by_name, _ = await run(ffscan.delete_keys, url, match="tmp:*")
    where = ffscan.Where(no_ttl=True, idle_for=10, trust_idle_times=True, larger_than=1)
    url = user(deployment, "connect", "scan", "delete", "recheck")
    by_condition, _ = await run(
        ffscan.delete_keys, url, match="a", type="string", where=where, backup=False
    )
    url = user(deployment, "connect", "scan", "expire")
    expired, _ = await run(ffscan.expire_keys, url, match="b", ttl=5)
    assert (by_name.changed, by_condition.changed, expired.changed) == (5, 1, 1)


@pytest.mark.parametrize("selection", [{"match": "key:*"}, {"type": "string"}])
async def test_a_denied_write_is_an_error(server, selection):
    fill(server, 5)
    with pytest.raises(ffscan.AccessError, match="grant"):
        await run(ffscan.delete_keys, user(server, "+@all", "~*", "-unlink"), **selection)


@pytest.mark.parametrize(
    "wrong", [{"ttl": 0}, {"ttl": "1d"}, {"ttl": 1e30}, {"jitter": -1}, {"limit": -1}, {"where": 1}]
)
async def test_a_wrong_argument_is_named(server, wrong):
    with pytest.raises(ffscan.ConfigError, match=next(iter(wrong))):
        await run(ffscan.expire_keys, server, **{"match": "a*", "ttl": 1, **wrong})
