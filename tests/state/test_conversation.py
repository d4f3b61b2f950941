"""A driver that only carries commands and replies gets a whole scan from real servers."""

import itertools

import pytest
import redis

from ffscan import ConfigError, NodeError, ScanError, StallError, state
from tests.support.servers import fill, free_port


def read(link):
    try:
        return link.read_response()
    except redis.ResponseError as error:
        return error


@pytest.fixture
def send(stack):
    links = {}

    def send(address, commands):
        if address not in links:
            host, _, port = address.rpartition(":")
            links[address] = redis.Connection(host=host, port=port, protocol=2)
            stack.callback(links[address].disconnect)
        links[address].send_packed_command(links[address].pack_commands(commands))
        return [read(links[address]) for _ in commands]

    return send


def scan_with(send, seeds, **wanted):
    scan, watch, found = state.ScanState.start(**wanted), state.Watch(patience=5), set()
    clock = itertools.count(0, 0.1)
    while requests := state.requests_due(scan, watch, next(clock)):
        for request in requests:
            talk = state.conversation(request, scan.filter, seeds=seeds, known=watch.topology)
            try:
                asked = next(talk)
                while True:
                    asked = talk.send(send(*asked))
            except StopIteration as end:
                scan, watch, keys, _ = state.step(scan, watch, end.value, next(clock))
            found.update(keys)
    return found


def test_it_finds_the_keys_that_match(deployment, send):
    fill(deployment, 200)
    found = scan_with(send, [deployment.primaries[0].address], match="key:1?")
    assert found == {b"key:%d" % n for n in range(10, 20)}


def test_a_half_migrated_slot_is_read_on_both_sides_by_type(cluster, send):
    hashes = {b"{a}h%d" % n for n in range(20)}
    cluster.pipe(("HSET", key, "f", 1) for key in hashes)
    fill(cluster, 20, b"{a}s%d")
    slot = state.key_slot("a")
    target = next(each for each in cluster.primaries if each is not cluster.owners[slot])
    cluster.open_migration(slot, target)
    cluster.move_keys(slot, target, 25)
    found = scan_with(send, [target.address], type="hash")
    cluster.finish_migration(slot, target)
    assert found == hashes


def test_lost_connections_and_a_dead_seed_lose_no_key(cluster, send):
    fill(cluster, 200)
    calls = itertools.count(1)

    def flaky(address, commands):
        if address == "dead:1" or next(calls) in (3, 7, 8, 12):
            return ConnectionError()
        return send(address, commands)

    assert len(scan_with(flaky, ["dead:1", cluster.primaries[0].address])) == 200


def test_a_demoted_primary_fails_the_survey_of_a_driver_that_knew_it(new_server, send):
    server = new_server()

    def survey(known):
        request = state.Survey.of(state.ScanState())
        talk = state.conversation(request, state.KeyFilter(), seeds=[server.address], known=known)
        try:
            asked = next(talk)
            while True:
                asked = talk.send(send(*asked))
        except StopIteration as end:
            return end.value

    as_primary = survey(None).topology
    server.call("REPLICAOF", "127.0.0.1", free_port())
    assert type(survey(as_primary).error) is NodeError
    assert isinstance(survey(survey(None).topology), state.Surveyed)


def test_silence_ends_in_a_stall_that_names_the_node():
    with pytest.raises(StallError, match="cannot reach a:1: TimeoutError"):
        scan_with(lambda *_: TimeoutError(), ["a:1"])


def test_a_denial_is_not_waited_out():
    with pytest.raises(ScanError, match=r"^a:1 answers NOAUTH"):
        scan_with(lambda *_: [Exception("NOAUTH Authentication required")], ["a:1"])


@pytest.mark.parametrize(("seeds", "words"), [("a:1", "list of addresses"), (["a:1"], "one reply")])
def test_a_drivers_mistake_is_named(seeds, words):
    with pytest.raises(ConfigError, match=words):
        scan_with(lambda *_: [], seeds)
