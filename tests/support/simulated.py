"""The real scan on a simulated cluster, with everything about the run chosen by one seed."""

import random

import ffscan
from ffscan.state import key_slot
from ffscan.testing import FAULT_KINDS, Fault, SimulatedCluster

KEYS = {f"{{{'bfcgad'[n % 6]}}}{n}": {"f": 1} if n % 5 == 0 else 1 for n in range(54)}
MOVES = "open_migration", "bounce_keys", "migrate_atomically"
LOSSES = "fail_over_losing_writes", "restart_losing_writes"
NO_TTL = ffscan.Where(no_ttl=True)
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


class Stopped(Exception):
    """The job's process ends here, and only this token is left of it."""


async def delete_in_stages(client, chance, **options):
    """The last `Changes` and every listed key. Now and then it stops, and goes on from a token."""
    listed, token, stops = set(), None, chance.choice([0, 0, 1, 5])

    def note(progress):
        nonlocal stops
        listed.update(progress.keys)
        if stops and chance.random() < 0.15:
            stops -= 1
            raise Stopped(progress.state.to_token())

    while True:
        try:
            done = await ffscan.delete_keys(client, resume=token, on_progress=note, **options)
        except Stopped as stopped:
            (token,) = stopped.args
        else:
            return done, listed


def check_job(seed, kinds=()):
    """A delete completes once the faults stop. It has then taken every selected key, and no other.

    Keys may be back only if writes were lost after the job had last asked that primary about
    itself. Its finished token must then lead to them.
    """
    chance = random.Random(f"job {seed}")
    cluster, _ = troubled_cluster(seed, chance, kinds)
    options = {"match": "*[0-6]", "where": chance.choice([None, NO_TTL]), "patience": PATIENCE}
    selected = {key for key in cluster.stable_keys if key[-1:] in b"0123456"}
    others = cluster.stable_keys - selected

    async def delete(client):
        done, _ = await delete_in_stages(client, chance, **options)
        assert done.complete, "did not complete"
        if cluster.unseen_losses:
            cluster.heal()
            done = await ffscan.delete_keys(client, resume=done.state.to_token(), **options)
            assert done.complete, "did not complete again"
        assert not selected & cluster.keys, "keys left"
        story = "".join(cluster.history)
        assert all(repr(key) in story for key in others - cluster.keys), "wrong keys"

    cluster.run(delete)


def check_reader(seed, kinds=()):
    """A job that only reads completes once the faults stop, and has then seen every stable key."""
    chance = random.Random(f"reader {seed}")
    cluster, _ = troubled_cluster(seed, chance, kinds)

    async def preview(client):
        options = {"where": NO_TTL, "dry_run": True, "patience": PATIENCE}
        done, listed = await delete_in_stages(client, chance, **options)
        assert done.complete, "did not complete"
        assert listed >= cluster.stable_keys, "missed keys"

    async def count(client):
        stats = await ffscan.key_stats(client, top=10_000, patience=PATIENCE)
        assert stats.complete, "did not complete"
        assert {each.key for each in stats.biggest} >= cluster.stable_keys, "missed keys"

    cluster.run(chance.choice([preview, count]))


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
