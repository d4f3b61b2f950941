"""A reply that is malformed or too slow is an error that names the node."""

import contextlib
import functools
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffscan
from ffscan._io import replies
from ffscan.state import _node_replies, _replies
from tests.support.mock import Raw, answering, listening

OK = Raw(b"+OK\r\n")
HUGE = b"9" * 5000
LINE = b"abc 127.0.0.1:%d@1 myself,master - 0 0 1 connected 0-16383 [5-<-def]\n"
INFO = (
    b"run_id:1\r\nredis_version:7.2.0\r\ncmdstat_migrate:calls=1\r\n"
    b"# Replication\r\nmaster_repl_offset:1\r\n"
)
NONSENSE = [
    *(None, 7, -1, b"", b"junk", [], [None], [[]], [7, 7], [b"0"], [[], b"x"], [b"mode", 7]),
    *([b"0", [7]], [b"0", [None]], [b"0", [[b"k"]]], [b"0", [Exception("ERR in a list")]]),
    *([Exception("ERR in a list")], [b"k", b"nan"], [HUGE, HUGE]),
    *map(Raw, [b"?\r\n", b":x\r\n", b":%s\r\n" % HUGE, b"$-7\r\n", b"%1\r\n*0\r\n:1\r\n"]),
    *map(Raw, [b",1.5\r\n", b"#t\r\n", b"*1\r\n" * 2000 + b":1\r\n"]),
]

values = st.recursive(
    st.none() | st.integers() | st.binary(max_size=4) | st.sampled_from([b"0", b"nan", HUGE]),
    lambda inner: st.lists(inner, max_size=3),
)


@st.composite
def mangled(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        filler = draw(st.binary(max_size=2) | st.sampled_from([HUGE, b"99", b"-", b" ", b"\n"]))
        text = text[:start] + filler + text[start + draw(st.integers(0, 2)) :]
    return text


@settings(max_examples=400)
@given(mangled(LINE % 1), mangled(INFO))
def test_what_a_node_says_is_parsed_or_refused(listing, info):
    for parse in (
        lambda: _node_replies.parse_node("a:1", "~", listing, b"", INFO),
        lambda: _node_replies.parse_node("a:1", "~", LINE % 1, b"", info),
        lambda: _node_replies.standalone_node("a:1", "~", info),
        lambda: _node_replies.parse_peers(listing),
        lambda: _node_replies.last_heard(listing),
    ):
        with contextlib.suppress(_replies.MalformedReplyError):
            assert parse() is not None


@given(values)
def test_any_value_is_parsed_or_refused_in_the_node_s_name(value):
    of_scans = _replies.parse_page, _replies.parse_keys
    for parse in *of_scans, replies.parse_time, replies.parse_score, replies.parse_scored:
        error = None
        try:
            parse(value, "a:1")
        except ffscan.ServerError as caught:
            error = caught
        assert error is None or str(error).startswith("a:1 sent a malformed reply")


@contextlib.contextmanager
def spoiled_node(spoiled, cluster):
    """A node with one key, which gives the replies in `spoiled` in place of the right ones."""
    queued = []

    def reply_to(name):
        right = {
            b"NODES": LINE % port if cluster else Exception("ERR cluster support disabled"),
            b"INFO": INFO,
            b"CLUSTER INFO": b"cluster_state:ok",
            b"SCAN": [b"0", [b"k"]],
            b"COUNTKEYSINSLOT": 1,
            b"GETKEYSINSLOT": [b"k"],
            b"TYPE": b"string",
        }
        asked.add(name)
        return spoiled.get(name, right.get(name, OK))

    def answer(name, *args):
        if name == b"CLUSTER":
            name = b"CLUSTER INFO" if args[0] == b"INFO" else args[0]
        if name == b"EXEC":
            results, queued[:] = queued[1:], []
            asked.add(name)
            return spoiled.get(name, results)
        if queued or name == b"MULTI":
            queued.append(reply_to(name))
            return queued[0] if name == b"MULTI" else Raw(b"+QUEUED\r\n")
        return reply_to(name)

    asked = set()
    with answering(answer) as port:
        yield f"127.0.0.1:{port}", asked, queued


STANDALONE = [b"AUTH", b"NODES", b"INFO", b"SCAN"]
CLUSTER = [b"NODES", b"INFO", b"CLUSTER INFO", b"MULTI", b"EXEC", b"SCAN"]
SLOT_READ = [b"COUNTKEYSINSLOT", b"GETKEYSINSLOT", b"ASKING", b"TYPE"]


@pytest.mark.parametrize(
    ("cluster", "command"),
    [(False, each) for each in STANDALONE] + [(True, each) for each in CLUSTER + SLOT_READ],
)
async def test_nonsense_in_reply_to_any_command_of_a_scan_is_no_traceback(cluster, command):
    spoiled = {}
    with spoiled_node(spoiled, cluster) as (address, asked, queued):
        for spoiled[command] in NONSENSE:
            queued.clear()
            error = await error_of_a_short_scan(address)
            if isinstance(error, ffscan.ScanError):
                error = error.__cause__
            assert error is None or isinstance(error, ffscan.ServerError), spoiled
            assert error is None or address in str(error) or error.words, spoiled
    assert command in asked


@pytest.mark.parametrize("cluster", [False, True])
async def test_the_same_node_unspoiled_is_scanned(cluster):
    with spoiled_node({}, cluster) as (address, *_):
        assert await error_of_a_short_scan(address) is None


async def error_of_a_short_scan(address):
    try:
        async with ffscan.connect(f"redis://:pw@{address}") as client:
            state = ffscan.ScanState.start(type="string")
            for _ in range(3):
                page = await ffscan.scan_step(client, state, patience=0.02)
                assert all(isinstance(key, bytes) for key in page.keys)
                state = page.state
    except ffscan.Error as error:
        return error
    return None


@contextlib.asynccontextmanager
async def client_of_node(reply):
    with spoiled_node({b"GET": reply}, cluster=False) as (address, *_):
        async with ffscan.connect(f"redis://{address}?socket_timeout=60") as client:
            yield client, address


async def test_a_reply_too_many_is_not_taken_for_the_next():
    async with client_of_node(Raw(b":1\r\n:2\r\n")) as (client, address):
        with pytest.raises(ffscan.ServerError, match=f"{address} sent a malformed"):
            await client.execute("GET", "k")


async def test_a_link_that_ends_just_after_a_denial_may_have_run_the_other_commands():
    def answer(name, *_):
        if name == b"DECR":
            raise ConnectionResetError
        replies = {b"INCR": 1, b"INFO": INFO, b"GET": Exception("NOPERM no 'get'")}
        return replies.get(name, Exception("ERR This instance has cluster support disabled"))

    with answering(answer) as port:
        async with ffscan.connect(f"redis://127.0.0.1:{port}") as client:
            commands = [("INCR", "n"), ("GET", "n"), ("DECR", "n")]
            written, *_ = await client.pipeline(commands, raise_on_error=False)
    assert written.code == "LOST"
    assert written.may_have_run


def drip(client, piece, pause):
    client.recv(999)
    client.sendall(b"$%d\r\n" % (len(piece) * 100))
    for _ in range(100):
        client.sendall(piece)
        time.sleep(pause)
    client.sendall(b"\r\n")


async def test_a_reply_that_drips_runs_out_of_time():
    with (
        listening(functools.partial(drip, piece=b"x", pause=0.05)) as port,
        pytest.raises(ffscan.NodeError, match=f"{port}: its reply comes too slowly"),
    ):
        async with ffscan.connect(f"redis://127.0.0.1:{port}?socket_timeout=0.5"):
            pass


async def test_a_large_reply_may_take_longer_than_the_timeout():
    """It arrives whole, and only then turns out to be no list of nodes."""
    with (
        listening(functools.partial(drip, piece=b"x" * 10_000, pause=0.01)) as port,
        pytest.raises(ffscan.ServerError, match="CLUSTER NODES without a line for the node"),
    ):
        async with ffscan.connect(f"redis://127.0.0.1:{port}?socket_timeout=0.5"):
            pass
