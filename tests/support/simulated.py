"""The real scan on a simulated cluster, with everything about the run chosen by one seed."""

import random

import ffscan
from ffscan.state import key_slot
from ffscan.testing import FAULT_KINDS, Fault, SimulatedCluster

KEYS = {f"{{{'bfcgad'[n % 6]}}}{n}": {"f": 1} if n % 5 == 0 else 1 for n in range(54)}
MOVES = "open_migration", "bounce_keys", "migrate_atomically"
LOSSES = "fail_over_losing_writes", "restart_losing_writes"
BURSTS = 0, 1, 1, 1, 1, 2, 20, 40
"""Commands between faults that come and go while a node's pages have no witness of their own."""
MOST_PAGES = 2000
PATIENCE = 120
"""Faults are timed in commands, and a waiting scan sends few. So an outage can last over 30 s."""


class JudgedCluster(SimulatedCluster):
    """It knows which losses of writes a client has had the chance to notice."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.unseen_losses = set()
        """The shards whose primary has not been asked about itself since it lost writes."""

    def begin_scan(self):
        """Count all of today's keys as stable, and not only the first ones."""
        self._world.stable_keys = set(self.keys)

    def strike(self, kind, **choices):
        before = {shard: shard.stream for shard in self._world.shards}
        has_struck = super().strike(kind, **choices)
        if kind in LOSSES:
            self.unseen_losses |= {shard for shard in before if shard.stream != before[shard]}
        return has_struck

    def _link(self, address):
        link = super()._link(address)
        answer = link._answer

        def noted(command):
            reply = answer(command)
            if self.unseen_losses and "master_replid" in repr(reply):
                self.unseen_losses -= {
                    s for s in self.unseen_losses if s.primary.address == address
                }
            return reply

        link._answer = noted
        return link


async def pages_of_a_scan(client, state, chance, **options):
    """Every page of one scan. Now and then it is dropped, and goes on from its token."""
    seen, resumes, in_steps = [], chance.random() < 0.3, chance.random() < 0.1
    while not state.finished and len(seen) < MOST_PAGES:
        if in_steps:
            seen.append(await ffscan.scan_step(client, state, **options))
        else:
            async with ffscan.scan(client, resume=state, **options) as pages:
                async for page in pages:
                    seen.append(page)
                    if len(seen) == MOST_PAGES or (resumes and chance.random() < 0.1):
                        break
        state = ffscan.ScanState.from_token(seen[-1].state.to_token())
    return seen


def troubled_cluster(seed, chance, kinds):
    """A cluster with a schedule of faults, and the kinds that the schedule favours."""
    favoured = kinds or [*chance.sample(FAULT_KINDS, chance.randint(1, 4)), chance.choice(MOVES)]
    pauses = chance.choice([range(3), range(7), range(13), BURSTS, BURSTS])
    faults = [
        Fault(chance.choice(favoured), chance.randrange(1000), chance.choice(pauses))
        for _ in range(chance.choice([10, 20, 40]))
    ]
    cluster = JudgedCluster(
        keys=KEYS,
        faults=faults,
        seed=seed,
        cursors=chance.choice(["slots", "slots", "ordinary", "claimed", "mixed"]),
        lists_slots=chance.random() > 0.1,
    )
    return cluster, favoured


def check_job(seed, kinds=()):
    """A delete that calls itself complete has taken every selected key. It never takes another."""
    chance = random.Random(f"job {seed}")
    cluster, _ = troubled_cluster(seed, chance, kinds)
    where = chance.choice([None, ffscan.Where(no_ttl=True)])
    selected = {key for key in cluster.stable_keys if key[-1:] in b"0123456"}
    others = cluster.stable_keys - selected
    done = cluster.run(lambda client: ffscan.delete_keys(client, match="*[0-6]", where=where))
    assert not (done.state.complete and selected & cluster.keys), "keys left"
    assert all(repr(key) in "".join(cluster.history) for key in others - cluster.keys), "wrong keys"


def check_seed(seed, kinds=(), read_from=None):
    """No slot is done before its keys, no key is unwanted, and the scan ends once faults stop.

    The seed chooses the kinds of fault and where to read from, unless they are given.
    """
    chance = random.Random(f"run {seed}")
    cluster, favoured = troubled_cluster(seed, chance, kinds)
    type, match = chance.choice([(None, None), (None, None), ("string", None), (None, "*[0-6]")])
    read_from = read_from or chance.choice(["primary", "primary", "primary", "replica"])
    count = 1000 if seed % 2 else 3  # Pages stay small. The larger COUNT has them read in runs.
    start = ffscan.ScanState.start(match=match, type=type)

    def is_wanted(key):
        kind = "hash" if isinstance(KEYS.get(key.decode()), dict) else "string"
        return start.filter.accepts_name(key) and start.filter.accepts_type(kind)

    async def scan(client):
        for _ in range(chance.choice([0, 0, 3, 12])):  # The cluster may be in trouble already.
            cluster.strike(chance.choice(favoured), choice=chance.randrange(1000))
        cluster.begin_scan()
        options = {"count": count, "read_from": read_from, "patience": PATIENCE}
        pages = await pages_of_a_scan(client, start, chance, **options)
        owed = set(filter(is_wanted, cluster.stable_keys))
        for page in pages:
            owed -= set(page.keys)
            assert not [key for key in owed if key_slot(key) in page.state.slots.done], (
                "missed keys"
            )
            assert all(is_wanted(key) and b"stray" not in key for key in page.keys), "wrong keys"
        assert pages[-1].state.complete, "did not end"

    cluster.run(scan)
    return cluster
