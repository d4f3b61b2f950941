"""The real job on simulated clusters, while an application caches keys again and faults strike."""

import random

import pytest
import trio

import ffscan
from ffscan._jobs.prune.entry import is_journal
from ffscan.testing import FAULT_KINDS, Fault, SimulatedCluster
from tests.support.simulated import LOSSES

INDEXES = ["{b}tag", "{c}tag", "{d}tag"]
MEMBERS = [f"{{{tag}}}{n}".encode() for tag in "bfcgad" for n in range(2)]
KINDS = [kind for kind in FAULT_KINDS if kind not in (*LOSSES, "delete_key")]
GRACE = 0.5


async def until_done(client, *command):
    for _ in range(5):
        try:
            return await client.execute(*command)
        except ffscan.NodeError:
            await trio.sleep(0.01)
    raise AssertionError(command)


def check_seed(seed):
    """Returns how many members were put back."""
    chance = random.Random(seed)
    lasting, *others = chance.sample(MEMBERS, len(MEMBERS))
    faults = [
        Fault(chance.choice(KINDS), chance.randrange(1000), chance.randrange(150))
        for _ in range(chance.randrange(5))
    ]
    keys = {index: set(MEMBERS) for index in INDEXES} | {b"k:" + lasting: 1}
    cluster = SimulatedCluster(keys=keys, faults=faults, seed=seed)
    cached = {lasting: INDEXES}

    async def cache(client, member, began):
        await began.wait()
        await trio.sleep(chance.random() * chance.choice([0.01, 0.1]))
        writes = [("SET", b"k:" + member, 1), ("SADD", chance.choice(INDEXES), member)]
        index = writes[1][1]
        chance.shuffle(writes)
        await until_done(client, *writes[0])
        first_done = trio.current_time()
        await trio.sleep(chance.random() * GRACE / 2)
        await until_done(client, *writes[1])
        is_covered = writes[0][0] == "SET" or trio.current_time() - first_done < GRACE
        cached[member] = [index] if is_covered else []

    async def work(client):
        began = trio.Event()

        def target(_, member):
            began.set()
            return b"k:" + member

        async with cluster.connect() as application, trio.open_nursery() as nursery:
            for member in others[:6]:
                nursery.start_soon(cache, application, member, began)
            done = await ffscan.prune_members(
                client, match="*tag", target=target, grace=GRACE, patience=5, force=True
            )
        cluster.heal()
        return done, {each: set(await until_done(client, "SMEMBERS", each)) for each in INDEXES}

    done, found = cluster.run(work)
    story = seed, cluster.history
    assert all(member in found[index] for member in cached for index in cached[member]), story
    if done.complete:
        assert all(found[index] <= cached.keys() for index in INDEXES), story
        assert not any(map(is_journal, cluster.keys)), story
    assert done.complete or faults, story
    return done.put_back


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 120), marks=pytest.mark.soak)])
def test_no_live_member_is_lost_and_no_dead_one_is_left(seeds):
    assert sum(map(check_seed, seeds))
