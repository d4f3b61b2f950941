"""A refusal is judged alike on every kind of server, whether a command or a script meets it."""

import contextlib
import functools

import pytest
import trio

import ffscan
from ffscan._io.client import open_client
from ffscan._io.endpoint import parse_endpoint
from tests.support.servers import HOST, KINDS, Server, Watched, fill, free_port, wait_until

SET = "redis.call('PUBLISH', 'news', 1); return redis.call('SET', KEYS[1], 1)"


@pytest.fixture(scope="module")
def of_kind():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: Server(stack, kind=kind))


@pytest.fixture(params=KINDS)
def node(request, of_kind):
    server = of_kind(request.param)
    mend(server)
    server.reset()
    return server


def mend(server):
    server.call("REPLICAOF", "NO", "ONE")
    server.call("CONFIG", "SET", "min-replicas-to-write", 0, "maxmemory", 0)


def refuse(server, code):
    server.call(
        *{
            "NOREPLICAS": ("CONFIG", "SET", "min-replicas-to-write", 1),
            "READONLY": ("REPLICAOF", HOST, free_port()),
            "OOM": ("CONFIG", "SET", "maxmemory", 1),
        }[code]
    )


@contextlib.asynccontextmanager
async def once_refused(server, code, cure):
    """Call `cure` when the server has refused something with this code."""

    async def watch():
        while not server.info("errorstats", f"errorstat_{code}"):
            await trio.sleep(0.01)
        cure()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        yield
        nursery.cancel_scope.cancel()


JOBS = {
    "delete": functools.partial(ffscan.delete_keys, match="key:*"),
    "conditional delete": functools.partial(ffscan.delete_keys, where=ffscan.Where(no_ttl=True)),
    "expire": functools.partial(ffscan.expire_keys, match="key:*", ttl=1000),
}


@pytest.mark.parametrize("job", JOBS)
async def test_a_job_waits_until_the_primary_has_its_replicas(node, job):
    """NOREPLICAS that passes within `patience` costs a job no key."""
    keys = fill(node, 20)
    refuse(node, "NOREPLICAS")
    async with (
        ffscan.connect(node.url) as client,
        once_refused(node, "NOREPLICAS", lambda: mend(node)),
    ):
        assert (await JOBS[job](client)).changed == 20
    assert -1 not in node.pipe(("TTL", key) for key in keys)


async def test_timers_wait_until_the_primary_has_its_replicas(node):
    """A timer is filed, and is then handled once, though each step first meets NOREPLICAS."""
    handled = []

    async def handler(ctx, item):
        handled.append(item.member)

    timers = ffscan.DeadlineScanner(name="t", key="due", unit="seconds", handler=handler)
    refuse(node, "NOREPLICAS")
    async with (
        ffscan.connect(node.url) as client,
        once_refused(node, "NOREPLICAS", lambda: mend(node)),
    ):
        await timers.schedule(client, "a", after=0)
    node.call("CONFIG", "RESETSTAT")
    refuse(node, "NOREPLICAS")
    async with once_refused(node, "NOREPLICAS", lambda: mend(node)):
        summary = await ffscan.run_scanners(ffscan.Config(node.url, scanners=[timers], cycles=1))
    assert summary.complete
    assert (handled, node.call("ZCARD", "due")) == ([b"a"], 0)


async def test_a_delete_outlasts_a_new_primary_s_wait_for_its_replica(stack):
    """After a failover by sentinels, a delete goes on once the old primary has attached."""
    watched = Watched(stack, sentinels=1)
    fill(watched, 20)
    watched.settle()
    refuse(watched.replica, "NOREPLICAS")
    old = watched.fail_over()
    attach = functools.partial(old.call, "REPLICAOF", HOST, watched.primary.port)
    async with (
        ffscan.connect(watched.url) as client,
        once_refused(watched.primary, "NOREPLICAS", attach),
    ):
        assert (await JOBS["delete"](client)).changed == 20
    wait_until(lambda: old.call("DBSIZE") == 0, "the replica")


async def test_replicas_that_stay_away_end_a_job_with_the_cure(new_server):
    """Once patience has run out, the error says what to do, and its state resumes the job."""
    fill(server := new_server(), 20)
    refuse(server, "NOREPLICAS")
    async with open_client(parse_endpoint(server.url), 0.1) as client:
        with pytest.raises(ffscan.StallError, match=r"NOREPLICAS.*replicas back") as caught:
            await JOBS["delete"](client, patience=0.1)
        mend(server)
        assert (await JOBS["delete"](client, resume=caught.value.state)).changed == 20


@pytest.mark.parametrize("code", ["READONLY", "OOM"])
async def test_a_refusal_in_a_script_has_its_own_code_and_cure(node, code):
    """The wrapper of Redis 6.2 hides neither, and the script is not run again."""
    refuse(node, code)
    async with ffscan.connect(node.url) as client:
        with pytest.raises(ffscan.NodeError, match=f"answers {code} .*; ") as caught:
            await client.eval("redis.call('ECHO', 1); redis.call('SET', KEYS[1], 1)", ["k"])
    assert (caught.value.code, caught.value.may_have_run) == (code, True)
    assert node.calls("echo") == 1


async def test_a_command_s_own_error_in_a_script_keeps_its_code(node):
    """The rule that unwraps refusals also unwraps an error such as WRONGTYPE."""
    node.call("SET", "k", 1)
    async with ffscan.connect(node.url) as client:
        with pytest.raises(ffscan.ServerError, match=r"^WRONGTYPE"):
            await client.eval("redis.call('LPUSH', KEYS[1], 1)", ["k"])


async def test_a_repeatable_script_waits_for_a_promotion(node):
    """READONLY from inside a script is waited out, as it is from a plain command."""
    refuse(node, "READONLY")
    async with ffscan.connect(node.url) as client, trio.open_nursery() as nursery:

        async def promote():
            while not node.calls("publish"):
                await trio.sleep(0.01)
            mend(node)

        nursery.start_soon(promote)
        assert await client.eval_many(SET, [(["k"], [])], repeatable=True) == [b"OK"]


@pytest.mark.parametrize("rules", [(), ("-multi",)])
@pytest.mark.parametrize("ending", ["return redis.error_reply(ARGV[1])", "error(ARGV[1], 0)"])
async def test_a_script_that_has_written_never_runs_twice(node, ending, rules):
    """It makes no difference if its error reads like a passing refusal, wrapped or not."""
    node.call("ACL", "SETUSER", "u", "on", ">pw", "~*", "+@all", *rules)
    wrapper = "ERR Error running script (call to f_0): @user_script:1: @user_script: 1: -"
    async with ffscan.connect(node.url.replace("//", "//u:pw@")) as client:
        for text in "NOREPLICAS none", "READONLY no", f"{wrapper}NOREPLICAS none":
            with pytest.raises(ffscan.ServerError) as caught:
                await client.eval(f"redis.call('INCR', KEYS[1]); {ending}", ["n"], [text])
            assert caught.value.may_have_run
            assert node.call("GETDEL", "n") == b"1"
