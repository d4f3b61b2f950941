"""What `prune_members` removes and leaves, on servers where nothing else happens."""

import asyncio

import pytest
import trio

import ffscan
from ffscan._jobs.prune.entry import journals
from ffscan.state import key_slot
from tests.prune.indexes import ADD, leak, leftovers, members_of, prune
from tests.support.servers import everywhere, wait_until


@pytest.mark.parametrize("type", ADD)
async def test_dead_members_go_and_live_ones_stay(deployment, type):
    """One index is large enough for a walk of its own, and one has no live member."""
    live = leak(deployment, {f"tag:{n}": 30 for n in range(40)} | {"tag:99": 5000}, type)
    deployment.call(*ADD[type]("tag:100", b"nobody"))
    deployment.call("SET", "tag:101", "no index")
    reported = []
    done = await prune(deployment, on_progress=lambda each: reported.extend(each.removals))
    assert members_of(deployment, live, type) == live
    assert deployment.call("EXISTS", "tag:100") == 0
    dead = 40 * 24 + 4000 + 1
    assert (done.removed, done.spent, done.put_back, done.complete) == (dead, dead, 0, True)
    assert len({(index, each) for index, members in reported for each in members}) == dead
    assert not leftovers(deployment)


async def test_a_dry_run_counts_by_family_and_writes_nothing(deployment):
    leak(deployment, {f"tag:{n}": 10 for n in range(30)})
    changes = [
        each.info("persistence", "rdb_changes_since_last_save") for each in deployment.primaries
    ]
    done = await prune(deployment, dry_run=True)
    (family,) = done.families
    assert (family.pattern, family.indexes, family.members, family.dead) == ("tag:*", 30, 300, 240)
    assert (done.removed, done.examined, done.complete) == (240, 300, True)
    assert changes == [
        each.info("persistence", "rdb_changes_since_last_save") for each in deployment.primaries
    ]


async def test_a_family_in_which_nothing_resolves_is_left_alone_unless_forced(deployment):
    live = leak(deployment, {f"tag:{n}": 10 for n in range(30)})
    deployment.pipe(("SADD", f"tag:{n}:idx", "no id") for n in range(30))
    deployment.pipe(("HSET", f"tag:{n}", "name", "no id") for n in range(30, 60))
    done = await prune(deployment)
    assert (done.removed, done.unresolved, done.complete) == (240, ("tag:*", "tag:*:idx"), False)
    assert members_of(deployment, live) == live
    done = await prune(deployment, force=True, resume=done)
    assert (done.removed, done.complete) == (60, True)


async def test_one_live_member_anywhere_in_a_family_vouches_for_it_in_every_shard(cluster):
    cluster.pipe(("SADD", f"tag:{n}", "dead") for n in range(200))
    cluster.pipe([("SADD", "tag:150", "live"), ("SET", "k:live", 1)])
    shards = [await prune(cluster, shard=(i, 2)) for i in range(2)]
    assert sum(each.removed for each in shards) == 200
    assert all(0 < each.removed < 200 and each.complete for each in shards)


async def test_a_function_names_the_keys_and_can_keep_a_member(server):
    server.pipe([("SADD", "tag:1", "a", "b", b"\xff\0", "kept"), ("SET", "tag:1/A", 1)])

    def target(index, member):
        return None if member == b"kept" else index + b"/" + member.upper()

    assert (await prune(server, target=target)).removed == 2
    assert sorted(server.call("SMEMBERS", "tag:1")) == [b"a", b"kept"]


@pytest.mark.parametrize(
    "target", ["\udcff:{member}", lambda _, member: "\udcff:" + member.decode()]
)
async def test_a_byte_of_the_target_that_is_no_utf8_stays_that_byte(server, target):
    server.pipe([("SADD", "tag:1", "a", "b"), ("SET", b"\xff:a", 1), ("SET", "?:b", 1)])
    await prune(server, target=target)
    assert server.call("SMEMBERS", "tag:1") == [b"a"]


async def test_other_braces_in_a_template_are_text(cluster):
    cluster.pipe([("SADD", "tag:{u}", "a", "b"), ("SET", "{u}:a:{a}", 1)])
    assert (await prune(cluster, target="{u}:{member}:{{member}}")).removed == 1
    assert cluster.call("SMEMBERS", "tag:{u}") == [b"a"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target": "k:{id}"}, "must contain {member}"),
        ({"target": trio.sleep}, "plain function"),
        ({"target": lambda index, member: 5}, "a key's name or None"),
        ({"type": "list"}, "choose set, zset or hash"),
        ({"match": ""}, "pattern is empty"),
        ({"match": None}, "set all_keys"),
        ({"match": "*", "dry_run": True}, "set all_keys"),
        ({"target": "\ud800{member}"}, "use bytes"),
        ({"grace": -1}, "grace must be"),
    ],
)
async def test_a_wrong_argument_is_refused_with_its_cause(server, arguments, cause):
    server.call("SADD", "tag:1", "a")
    with pytest.raises(ffscan.ConfigError, match=cause):
        await prune(server, **arguments)
    assert server.call("SCARD", "tag:1") == 1


async def test_the_limit_is_exact_and_a_resume_does_the_rest(deployment):
    live = leak(deployment, {f"tag:{n}": 50 for n in range(10)})
    first = await prune(deployment, limit=150)
    assert (first.removed, first.limit_reached, first.complete) == (150, True, False)
    assert sum(map(len, members_of(deployment, live).values())) == 350
    assert not leftovers(deployment)
    rest = await prune(deployment, limit=250, resume=first.state.to_token())
    assert (rest.removed, rest.complete) == (250, True)
    assert members_of(deployment, live) == live


async def test_every_reported_state_resumes_without_skipping_a_member(server):
    sizes, states = {f"tag:{n}": 5 for n in range(40)}, []
    leak(server, sizes)
    await prune(
        server, count=10, on_progress=lambda each: states.append((each.state, each.removed))
    )
    for state, removed in states[:: len(states) // 4]:
        leak(server, sizes)
        assert (await prune(server, resume=state, dry_run=True)).removed >= 160 - removed


async def test_it_keeps_to_its_pace(server):
    leak(server, {"tag:1": 100})
    began = trio.current_time()
    assert (await prune(server, members_per_second=200)).removed == 80
    assert trio.current_time() - began >= 0.35


async def test_a_user_who_could_not_put_a_member_back_removes_none(server):
    leak(server, {"tag:1": 10})
    for denied in ["~*", "-sadd"], ["~*", "-hset"], ["~*", "-hdel"], ["~tag:*", "~k:*"]:
        server.call("ACL", "SETUSER", "u", "reset", "on", "nopass", "+@all", *denied)
        async with ffscan.connect(f"redis://u:x@{server.address}") as client:
            with pytest.raises(ffscan.AccessError):
                await ffscan.prune_members(client, match="tag:*", target="k:{member}")
        assert server.call("SCARD", "tag:1") == 10
        assert not leftovers(server)


async def test_a_replica_gives_a_preview_and_refuses_the_job(server, new_server):
    leak(server, {"tag:1": 5})
    replica = new_server("--replicaof", "127.0.0.1", server.port)
    wait_until(lambda: replica.call("EXISTS", "k:tag:1/0"), "the replica")
    assert (await prune(replica, dry_run=True)).removed == 4
    with pytest.raises(ffscan.ServerError, match="use its primary"):
        await prune(replica)


def test_it_works_under_asyncio(server):
    live = leak(server, {"tag:1": 10})

    async def main():
        async with ffscan.aio.connect(server.url) as client:
            return await ffscan.aio.prune_members(
                client, match="tag:*", target=lambda _, member: b"k:" + member, grace=0
            )

    assert asyncio.run(main()).removed == 8
    assert members_of(server, live) == live


def test_each_slot_has_a_journal_whose_name_never_changes():
    names = journals(cluster=True)
    assert list(map(key_slot, names)) == list(range(16384))
    assert (names[0], names[-1]) == (b"ffscan:pruning:{3560}", b"ffscan:pruning:{39296}")


async def test_an_entry_of_the_first_format_is_finished_and_a_newer_one_is_refused(server):
    entry = (
        b"\x8a\xa7version\x01\xa5index\xa1z\xa4type\xa4zset\xa9expiry_ms\x00\xa8grace_ms\x00"
        b"\xa8template\x92\xa2k:\xa0\xa7members\x92\xa1a\xa1b\xa4keys\x90"
        b"\xa6values\x92\xa31.5\xa12\xb1field_expiries_ms\x90"
    )
    server.pipe([("HSET", "ffscan:pruning", "id", entry), ("SET", "k:a", 1)])
    done = await prune(server, match="*", all_keys=True)
    assert (done.removed, done.put_back) == (1, 1)
    assert server.call("ZRANGE", "z", 0, -1, "WITHSCORES") == [b"a", b"1.5"]
    server.call("HSET", "ffscan:pruning", "id", entry.replace(b"version\x01", b"version\x02"))
    with pytest.raises(ffscan.ServerError, match="upgrade"):
        await prune(server)
    assert everywhere(server, "HLEN", "ffscan:pruning") == [1]
