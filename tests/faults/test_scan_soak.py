"""Seeded random faults on real clusters of each kind."""

import random

import pytest

from ffscan.state import key_slot
from tests.support.scanning import keys_in, pages_of, steps_of
from tests.support.servers import KINDS, fill


class Vandal:
    def __init__(self, cluster, slots):
        self.cluster, self.slots, self.open = cluster, slots, {}

    def strike(self, rng):
        cluster, slot, roll = self.cluster, rng.choice(self.slots), rng.random()
        if roll < 0.015:
            self.close_all(rng)
            # Primaries will not vote on one shard again so soon, so the replica does not ask.
            cluster.fail_over(rng.choice(cluster.primaries), "TAKEOVER")
            cluster.settle()
            cluster.agree_on_slots()
        elif roll < 0.025:
            self.close_all(rng)
            rng.choice(cluster.primaries).restart()
            cluster.wait_until_ok()
            cluster.settle()
        elif roll < 0.3 and self.open:
            self.close(rng.choice(sorted(self.open)), rng)
        elif roll < 0.7:
            if slot not in self.open:
                self.open[slot] = rng.choice(
                    [s for s in cluster.primaries if s is not cluster.owners[slot]]
                )
                cluster.open_migration(slot, self.open[slot])
            cluster.move_keys(slot, self.open[slot], rng.randrange(1, 50))

    def close(self, slot, rng):
        rng.choice([self.cluster.finish_migration, self.cluster.undo_migration])(
            slot, self.open.pop(slot)
        )
        # A Redis 7.0 replica that misses one move before the next never catches up.
        self.cluster.agree_on_slots()

    def close_all(self, rng):
        for slot in sorted(self.open):
            self.close(slot, rng)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", KINDS)
async def test_no_scan_misses_a_key_under_random_faults(new_cluster, kind):
    cluster = new_cluster(replicas=True, kind=kind)
    keys = {key for tag in range(60) for key in fill(cluster, 50, b"{%d}%%d" % tag)}
    vandal = Vandal(cluster, [key_slot(str(tag)) for tag in range(60)])
    for seed in range(20):
        rng, scan = random.Random(seed), (pages_of, steps_of)[seed % 2]
        pages = await scan(cluster, lambda *_, rng=rng: vandal.strike(rng), count=50)
        kept = {key for server in cluster.primaries for key in server.call("KEYS", "*")}
        assert not keys - kept, f"seed {seed}: the cluster itself lost keys"
        assert not keys - set(keys_in(pages)), f"seed {seed}"
