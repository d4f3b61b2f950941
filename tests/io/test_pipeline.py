"""Pipelines and batches: order, chunks, redirects, and errors that say what happened."""

import copy
import pickle

import pytest
import trio

import ffscan
from ffscan._io import faults, router
from ffscan.state import key_slot
from ffscan.state._replies import MalformedReplyError
from tests.support import inline
from tests.support.servers import everywhere, now_ms

INCR = "return redis.call('INCR', KEYS[1])"


async def test_a_failed_pipeline_names_the_key_and_the_position_but_no_value(deployment):
    commands = [("SET", "a", 1), ("HSET", "a", "field", "secret"), ("SET", "b", 2)]
    async with ffscan.connect(deployment.url) as client:
        with pytest.raises(ffscan.ServerError, match="position 1, for the key a") as caught:
            await client.pipeline(commands)
    assert (caught.value.key, caught.value.position) == (b"a", 1)
    assert "secret" not in str(caught.value)
    assert not caught.value.may_have_run
    assert deployment.call("GET", "b") == b"2"


async def test_an_error_can_stand_in_its_command_s_place(deployment):
    commands = [("SET", "a", 1), ("HGET", "a", "f"), ("INCR", "b")]
    async with ffscan.connect(deployment.url) as client:
        first, error, last = await client.pipeline(commands, raise_on_error=False)
    assert (first, error.code, last) == (b"OK", "WRONGTYPE", 1)


async def test_each_key_keeps_its_order_across_chunks_and_redirects(new_cluster, monkeypatch):
    monkeypatch.setattr(router, "CHUNK_ENTRIES", 7)
    cluster = new_cluster()
    keys = ["a", "b", "c", "d", "e"]

    def another_node(key):
        return next(each for each in cluster.primaries if each is not cluster.owners[key_slot(key)])

    async with ffscan.connect(cluster.url) as client:
        cluster.move_slot(key_slot("a"), another_node("a"))
        cluster.open_migration(key_slot("b"), another_node("b"))
        replies = await client.pipeline(("INCR", key) for _ in range(40) for key in keys)
    assert replies == [count for count in range(1, 41) for _ in keys]


@pytest.mark.parametrize(("count", "size", "chunks"), [(4001, 1, 3), (5, 600_000, 3)])
async def test_chunks_are_bounded_in_commands_and_in_bytes(autojump_clock, count, size, chunks):
    async with inline.connect(inline.standalone(lambda *_: b"OK"), latency=1) as client:
        started = trio.current_time()
        await client.pipeline([("SET", "k", b"x" * size)] * count)
        assert trio.current_time() - started == chunks


async def test_after_a_lost_chunk_the_rest_is_known_not_to_have_run(autojump_clock):
    def hang_up(address, command):
        raise BrokenPipeError

    commands = [("INCR", "n")] * (router.CHUNK_ENTRIES + 1)
    async with inline.connect(inline.standalone(hang_up)) as client:
        errors = await client.pipeline(commands, raise_on_error=False)
    assert [error.may_have_run for error in errors] == [True] * router.CHUNK_ENTRIES + [False]
    assert [error.position for error in errors] == list(range(len(commands)))


async def test_a_long_pipeline_waits_out_a_lasting_fault_only_once(autojump_clock, monkeypatch):
    monkeypatch.setattr(router, "CHUNK_ENTRIES", 2)
    async with inline.connect(inline.standalone(lambda *_: Exception("LOADING data"))) as client:
        with pytest.raises(ffscan.NodeError, match="LOADING"):
            await client.pipeline([("GET", "k")] * 20)
    assert 30 <= trio.current_time() < 35


@pytest.mark.parametrize("repeatable", [False, True])
async def test_eval_many_runs_each_call_once_on_its_node(deployment, repeatable):
    everywhere(deployment, "SCRIPT", "FLUSH")
    deployment.call("SET", "text", "x")
    calls = [([f"k{n}"], []) for n in range(30)] + [(["text"], [])]
    async with ffscan.connect(deployment.url) as client:
        *counts, error = await client.eval_many(INCR, calls, repeatable=repeatable)
    assert counts == [1] * 30
    assert error.may_have_run


@pytest.mark.parametrize("atomic", [False, True])
async def test_a_batch_brings_the_clock_and_runs_a_script_once(deployment, atomic):
    forgery = "redis.call('INCR', KEYS[1]) return redis.error_reply('BUSY job')"
    commands = [("EVAL", forgery, 1, "n"), ("GET", "n")]
    async with ffscan.connect(deployment.url) as client:
        replies = await client.batch(commands, key="n", atomic=atomic, clock=True)
        assert replies.node == client.node_for("n")
    assert replies.values[0].may_have_run
    assert replies.values[1] == b"1"
    assert abs(replies.now_ms - now_ms()) < 60_000


async def test_a_denial_holds_the_missing_rule(server):
    server.call("ACL", "SETUSER", "u", "reset", "on", ">pw", "~a", "+@all", "-incr")
    async with ffscan.connect(server.url.replace("//", "//u:pw@")) as client:
        errors = await client.pipeline([("INCR", "a"), ("GET", "b")], raise_on_error=False)
    assert [error.grant for error in errors] == ["+incr", "~b"]


@pytest.mark.parametrize(
    "error",
    [
        ffscan.TokenError("wrong"),
        ffscan.NodeError("gone", code="LOST", node="a:1"),
        ffscan.StallError("stalled", ffscan.ScanState.start()),
        ffscan.UncoveredSlotsError("uncovered", ffscan.ScanState.start()),
        MalformedReplyError("nonsense", "a:1"),
        faults.from_reply("a:1", "MOVED 5 b:2"),
        faults.from_reply("a:1", "NOPERM no permissions to run the 'get' command"),
    ],
)
def test_errors_are_pickled_and_copied_with_their_fields(error):
    for twin in pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error):
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


async def test_an_exchange_of_no_commands_waits_for_nothing(server):
    async with ffscan.connect(server.url) as client:
        assert await client.parts.nodes.ask(server.address) == []
