"""`scan_members` on real servers, with faults between its pages."""

import subprocess
import sys

import attrs
import pytest
import trio

import ffscan
from ffscan._io.sockets import SocketLink
from ffscan.state import ALL_SLOTS, MemberState, Node, ScanState, Topology, key_slot
from ffscan.state._member_rule import NotHere, Read, Walk, turn
from tests.io.test_acl import user
from tests.support.servers import KIND, KINDS, everywhere

KEY, SLOT = "big", key_slot("big")
MEMBERS = {b"m%d" % i for i in range(3000)}
modern = KIND in ("valkey", "redis8")


def store(deployment, type="hash"):
    commands = {
        "hash": (("HSET", KEY, member, member[1:]) for member in MEMBERS),
        "set": (("SADD", KEY, member) for member in MEMBERS),
        "zset": (("ZADD", KEY, member[1:], member) for member in MEMBERS),
    }
    deployment.pipe(commands[type])


def walk(deployment, faults=None, key=KEY, **options):
    """All pages. `faults` says what to do after the page of each number, from 1."""

    async def main():
        found = []
        async with (
            ffscan.connect(getattr(deployment, "url", deployment)) as client,
            ffscan.scan_members(client, key, count=200, **options) as pages,
        ):
            async for page in pages:
                found.append(page)
                assert len(found) < 200
                (faults or {}).get(len(found), lambda: None)()
        return found

    return trio.run(main)


def members(pages):
    return {member for page in pages for member in page.members}


def delivered(pages):
    return sum(len(page.members) for page in pages)


@pytest.fixture
def pair(new_cluster):
    """A cluster with the hash, the hash's node, and the other node."""
    cluster = new_cluster(size=2)
    store(cluster)
    source = cluster.owners[SLOT]
    return cluster, source, next(each for each in cluster.primaries if each is not source)


@pytest.mark.parametrize(("type", "value"), [("hash", bytes), ("zset", float)])
def test_members_come_once_with_their_values(deployment, type, value):
    store(deployment, type)
    pages = walk(deployment)
    pairs = [pair for page in pages for pair in zip(page.members, page.values, strict=True)]
    assert sorted(pairs) == sorted((member, value(member[1:])) for member in MEMBERS)
    assert pages[-1].state.finished


def test_a_set_has_no_values_and_can_be_matched(deployment):
    store(deployment, "set")
    pages = walk(deployment, match="m?")
    assert members(pages) == {b"m%d" % i for i in range(10)}
    assert {page.values for page in pages} == {None}


def test_an_absent_key_has_no_members(deployment):
    (page,) = walk(deployment)
    assert page.members == []
    assert page.state.finished


def test_a_key_that_is_deleted_ends_the_walk(deployment):
    store(deployment)
    assert walk(deployment, {2: lambda: deployment.call("DEL", KEY)})[-1].state.finished


def test_a_wrong_type_is_named(deployment):
    deployment.call("RPUSH", KEY, 1)
    with pytest.raises(ffscan.ScanError, match="big: it is a list"):
        walk(deployment)


def test_a_change_of_type_is_an_error(deployment):
    store(deployment)
    with pytest.raises(ffscan.ScanError, match="no longer a hash"):
        walk(deployment, {2: lambda: deployment.pipe([("DEL", KEY), ("SADD", KEY, 1)])})


def test_fields_that_get_a_ttl_in_mid_walk_are_not_missed(new_server):
    server = new_server(kind="valkey")
    store(server)
    brief = {member for member in MEMBERS if member.endswith(b"7")}
    expiries = [("HPEXPIRE", KEY, 1 if m in brief else 10**6, "FIELDS", 1, m) for m in MEMBERS]
    assert members(walk(server, {5: lambda: server.pipe(expiries)})) >= MEMBERS - brief


@pytest.mark.parametrize("rules", [(), ("-info",)])
def test_a_restart_misses_nothing(new_server, rules):
    server = new_server("--user", "least", "on", ">pw", "~*", "+@all", *rules)
    store(server)
    url = server.url.replace("//", "//least:pw@")
    assert members(walk(url, {7: server.restart})) == MEMBERS


def test_a_failover_misses_nothing(new_cluster):
    cluster = new_cluster(replicas=True)
    store(cluster)
    assert members(walk(cluster, {7: lambda: cluster.fail_over(cluster.owners[SLOT])})) == MEMBERS


@pytest.mark.parametrize("atomic", [False, True] if modern else [False])
def test_a_move_of_the_slot_misses_nothing(pair, atomic):
    cluster, _, target = pair

    def move():
        if atomic:
            cluster.move_atomically([SLOT], target)
        else:
            cluster.move_slot(SLOT, target)

    assert members(walk(cluster, {7: move})) == MEMBERS


@pytest.mark.parametrize("source_forgets", [False, True])
def test_a_half_migrated_key_is_followed_with_the_least_acl(pair, source_forgets):
    cluster, source, target = pair

    def leave():
        cluster.move_keys(SLOT, target, 1)
        if source_forgets:
            source.call("CLUSTER", "SETSLOT", SLOT, "STABLE")

    url = user(cluster, "connect", "members")
    faults = {3: lambda: cluster.open_migration(SLOT, target), 7: leave}
    assert members(walk(url, faults)) == MEMBERS
    assert walk(url, key="{big}absent")[-1].state.finished


def on_a_full_importer(new_cluster, kind):
    """A cluster whose hash is on an importing node that is over maxmemory, and that node."""
    cluster = new_cluster(size=2, kind=kind)
    store(cluster)
    target = next(each for each in cluster.primaries if each is not cluster.owners[SLOT])
    cluster.open_migration(SLOT, target)
    cluster.move_keys(SLOT, target, 1)
    target.call("CONFIG", "SET", "maxmemory", 1)
    return cluster, target


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_on_a_full_importing_node_is_walked(new_cluster, kind):
    """Each command has its ASKING, also where the node refuses a transaction."""
    cluster, _ = on_a_full_importer(new_cluster, kind)
    assert members(walk(cluster, patience=3)) == MEMBERS


def test_a_key_that_leaves_between_its_type_and_its_page_is_followed(new_cluster, monkeypatch):
    """Without a transaction, the empty page of a key that has just left does not end the walk."""
    cluster, target = on_a_full_importer(new_cluster, "redis7")
    ask, faults = SocketLink.ask, [lambda: cluster.undo_migration(SLOT, target)]

    def ask_slowly(link, *commands):
        names = [command[0] for command in commands]
        if "HSCAN" not in names or "MULTI" in names or not faults:
            return ask(link, *commands)
        cut = names.index("HSCAN")
        replies = ask(link, *commands[:cut])
        faults.pop()()
        cluster.open_migration(SLOT, target)
        return replies + ask(link, *commands[cut:])

    monkeypatch.setattr(SocketLink, "ask", ask_slowly)
    assert members(walk(cluster)) == MEMBERS
    assert not faults


def test_a_key_that_comes_back_goes_on_where_it_was(pair):
    cluster, _, target = pair

    def leave():
        cluster.open_migration(SLOT, target)
        cluster.move_keys(SLOT, target, 1)

    pages = walk(cluster, {7: leave, 9: lambda: cluster.undo_migration(SLOT, target)})
    assert members(pages) == MEMBERS
    assert delivered(pages) == len(MEMBERS) + delivered(pages[7:9])


def test_a_dead_node_is_an_error_whose_state_resumes(pair):
    cluster, source, target = pair
    source.call("SAVE")
    with pytest.raises(ffscan.UncoveredSlotsError) as caught:
        walk(target, {7: source.kill}, patience=0.3)
    assert list(caught.value.slots) == [SLOT]
    source.restart()
    assert members(walk(cluster, resume=caught.value.state)) == MEMBERS


def test_without_info_a_connection_that_keeps_breaking_is_an_error(server):
    store(server)
    url = user(server, "connect", "members", "-info")
    faults = dict.fromkeys(range(50), lambda: everywhere(server, "CLIENT", "KILL", "USER", "least"))
    with pytest.raises(ffscan.StallError, match=r"grant \+info"):
        walk(url, faults)


RESUME = """
import sys, trio, ffscan
async def main(url, token):
    async with ffscan.connect(url) as c, ffscan.scan_members(c, "big", resume=token) as pages:
        async for page in pages:
            print(b" ".join(page.members).decode())
trio.run(main, *sys.argv[1:])
"""


def test_a_token_resumes_in_another_process_without_repeats(deployment):
    store(deployment)
    first = walk(deployment)[:5]
    token = first[-1].state.to_token() + "\n"
    rest = subprocess.check_output([sys.executable, "-c", RESUME, deployment.url, token])
    assert sorted(rest.split()) == sorted(MEMBERS - members(first))


SAMPLE = (
    "ffm1.OZ5HqerPWyJiaWdcdTAwZmYiLCJtKiIsImhhc2giLFtbInJ1biIsIjQ"
    "yIl1dLGZhbHNlLFt0cnVlLDAsWyJhYmMiXV1d"
)


def test_a_token_of_version_1_keeps_opening():
    state = MemberState.from_token(SAMPLE)
    assert attrs.evolve(state, origin=None) == MemberState(
        key=b"big\xff", match=b"m*", type="hash", cursors=(("run", "42"),)
    )
    assert state.origin.ids == {"abc"}


@pytest.mark.parametrize(
    ("resume", "cause"),
    [
        (ScanState.start(), "scan of keys"),
        (ScanState.start().to_token(), "scan of keys"),
        (SAMPLE[:-3], "cut short"),
        ("", "cut short"),
        (SAMPLE.replace("ffm1", "ffm2"), "newer ffscan"),
        (SAMPLE, "of the key big"),
        (MemberState.start(KEY, match="a*"), "has match a"),
    ],
)
def test_what_cannot_resume_this_walk_is_refused(server, resume, cause):
    with pytest.raises(ffscan.TokenError, match=cause):
        walk(server, match="m*", resume=resume)


def test_a_state_of_another_deployment_is_refused(server, cluster):
    with pytest.raises(ffscan.TokenError, match="standalone"):
        walk(cluster, resume=walk(server)[-1].state)


def test_a_scan_of_keys_refuses_a_token_of_members():
    with pytest.raises(ffscan.TokenError, match="give it to scan_members"):
        ScanState.from_token(SAMPLE)


OLD = Node(id="old", process="old", owned=ALL_SLOTS)
HEIR = Node(id="heir", process="heir", owned=ALL_SLOTS, epoch=1)


def after(*answers):
    taken = Walk(state=MemberState(key=b"big", type="set"), patience=30), None
    for answer in answers:
        taken = turn(taken[0], answer, 0)
    return taken[0]


@pytest.mark.parametrize("answer", [Read(OLD, "set", "0", [b"a"]), NotHere()])
def test_a_deposed_primary_cannot_end_a_walk(answer):
    story = Topology([OLD]), answer, Topology([OLD, HEIR])
    assert after(*story).places == ()
    settled = after(*story, Topology([attrs.evolve(OLD, ok=False), HEIR]))
    assert not settled.finished
    assert settled.places == (HEIR,)


def test_a_key_that_may_have_left_and_come_back_is_not_taken_for_absent():
    busy = attrs.evolve(OLD, sent=1, received=1)
    assert not after(Topology([OLD]), NotHere(), Topology([busy])).finished


@pytest.mark.parametrize("cursors", ["11", "123232323"])
def test_cursors_that_go_in_circles_are_an_error(cursors):
    with pytest.raises(ffscan.StallError, match="never end"):
        after(Topology([OLD]), *(Read(OLD, "set", cursor) for cursor in cursors))
