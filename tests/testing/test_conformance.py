"""The simulated cluster is held to the truth: each scenario runs on it and on real servers.

Every call of `both` fails unless the two agree. A further assert shows that a scenario has reached
the case that it is about.
"""

import contextlib
import itertools

import pytest

import ffscan
from ffscan._jobs.cleaning.writes import CHANGE
from ffscan.state import key_slot
from ffscan.testing import SimulatedCluster
from tests.support.servers import Cluster
from tests.testing.twins import REPLICA_OF_A, SLOT, A, B, Twins

KEYS = [f"{{b}}{number}" for number in range(8)]
"""Simulated migrations move them in this order."""
MOVED_TO_A, MOVED_TO_B, ASK_B = f"MOVED {SLOT} {A}", f"MOVED {SLOT} {B}", f"ASK {SLOT} {B}"


@pytest.fixture(scope="module")
def real():
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, size=2, replicas=True)


@pytest.fixture
def both(real):
    twins = Twins(real)
    twins.put_back()
    twins.ask(A, *[f"SET {key} text" for key in KEYS])
    return twins


@pytest.fixture
def wreckable(new_cluster):
    """Twins of a test's own, for faults that cannot be put back."""
    twins = Twins(new_cluster(size=2, replicas=True, node_timeout=4000))
    twins.ask(A, *[f"SET {key} text" for key in KEYS])
    return twins


def roughly(replies):
    """Milliseconds, to the nearest ten seconds."""
    return [round(each, -4) if type(each) is int and each > 5000 else each for each in replies]


def contents(both, node, slot=SLOT):
    """The keys that SCAN finds on a node. The slot's listing and the witness must agree too."""
    both.witness(node)
    both.ask(node, f"CLUSTER COUNTKEYSINSLOT {slot}")
    both.ask(node, f"CLUSTER GETKEYSINSLOT {slot} 100", view=lambda replies: sorted(replies[0]))
    both.ask(node, f"CLUSTER GETKEYSINSLOT {slot} 2", view=lambda replies: len(replies[0]))
    return [key.decode() for key in both.walk(node, "SCAN", "COUNT 2")]


def change(key, life=0, type="", no_ttl="", idle_for=None, larger_than="", most=999, stream=""):
    options = type, larger_than, idle_for or "", most, stream, "", ""
    return "EVAL", CHANGE.source, 1, key, *options, life, no_ttl, 1, key


DATA = {
    "strings": """GET k; TYPE k; SET k v; get k; TYPE k; EXISTS k k {k}no; OBJECT REFCOUNT k;
        INCR k; SET k ' 1'; INCR k; UNLINK k k {k}no; DEL k; INCR k; INCRBY k -5; INCRBY k 1_0;
        OBJECT REFCOUNT {k}no; OBJECT IDLETIME {k}no; MEMORY USAGE {k}no; GET""",
    "lives": """PTTL k; EXPIRE k 9; SET k 1; PTTL k; TTL k; EXPIRE k 100; PTTL k; INCR k; PTTL k;
        SET k 1; PTTL k; SET k 1 px 50000; PTTL k; SET k 2 EX 0; SET k 2 EX soon; PEXPIRE k x;
        SET k 2 EX 1 PX 1; GET k; PEXPIRE k -1; CLUSTER COUNTKEYSINSLOT 7629; TYPE k""",
    "hashes": """HGETALL k; HSCAN k 0; HSET k a 1 b 2; HSET k a 3; HGET k a; HMGET k b c; HLEN k;
        TYPE k; GET k; SADD k a; SSCAN k 0; HSCAN k 0 COUNT 0; HSCAN k x; HSET k; HDEL k;
        HDEL k a c; HGETALL k; HDEL k b; EXISTS k""",
    "sets": """SADD k a a b; SADD k b; SISMEMBER k a; SISMEMBER k c; SCARD k; TYPE k; SADD k;
        SREM k a; SMEMBERS k; ZSCAN k 0; SET k v; TYPE k""",
    "sorted sets": """ZADD k 1 a 0.1 b -inf c 1700000000000 d; ZADD k 2 a; ZADD k nan a; ZCARD k;
        ZSCORE k a; ZSCORE k b; ZSCORE k c; ZSCORE k d; ZSCORE k e; TYPE k; ZREM k a b c d;
        TYPE k""",
    "transactions": """EXEC; DISCARD; MULTI; EXEC; MULTI; SET k v; HLEN k; PING; TYPE k; EXEC;
        MULTI; UNLINK k; DISCARD; MULTI; UNLINK k; GET {a}; EXEC; GET k""",
}


@pytest.mark.parametrize("subject", DATA)
def test_data_commands(both, subject):
    """The key `k` lies on A, in slot 7629."""
    both.ask(A, *DATA[subject].split(";"), view=roughly)


def test_cursors_give_the_same_keys_and_members(both):
    for number in range(200):  # Enough for a real table, which takes several pages.
        both.ask(B, f"HSET {{a}}h m{number} v", f"SADD {{a}}s m{number}")
        both.ask(B, f"ZADD {{a}}z {number}.5 m{number}")
    for command in "HSCAN {a}h", "SSCAN {a}s", "ZSCAN {a}z":
        assert len(both.walk(B, command)) == 200
        assert len(both.walk(B, command, "match m1? COUNT 50")) == 10
    assert both.ask(B, "SCAN 0 COUNT 0", "PING hello") == ["ERR", b"hello"]
    assert both.walk(B, "SCAN", "TYPE zset") == [b"{a}z"]
    assert both.walk(B, "SCAN", "MATCH *[hs] COUNT 1") == [b"{a}h", b"{a}s"]


def test_keys_expire_and_grow_idle(both):
    both.ask(A, "EXPIRE {b}0 50", "EXPIRE {b}1 500")
    both.let_pass(100)
    assert both.walk(A, "SCAN", "MATCH *[01]") == [b"{b}1"]
    both.ask(A, "TYPE {b}0", "PTTL {b}0", "UNLINK {b}0", "PTTL {b}1", view=roughly)
    both.ask(A, "GET {b}2", "EXPIRE {b}3 500", "TYPE {b}4", "PTTL {b}4", "EXISTS {b}4")
    idle_times = [f"OBJECT IDLETIME {key}" for key in KEYS[2:5]]
    is_idle = both.ask(A, *idle_times, view=lambda replies: [each > 50 for each in replies])
    assert is_idle == [False, False, True]


def test_the_script_of_the_keyspace_jobs(both):
    by_digest = "EVALSHA", CHANGE.digest, *change("{b}0")[2:]
    assert both.ask(A, by_digest, change("{b}no"), by_digest) == ["NOSCRIPT", [0], [1]]
    both.ask(A, f"SET {{b}}big {'x' * 5000}")
    both.let_pass(100)
    outcomes = [
        (change("{b}1", 60_000), 1),
        (change("{b}1", 90_000), 0),
        (change("{b}1", no_ttl="key"), -1),
        (change("{b}1", idle_for=50), -1),
        (change("{b}1", 30_000), 1),
        (change("{b}2", type="hash"), -1),
        (change("{b}2", idle_for=500), -1),
        (change("{b}2", idle_for=50, most=60), -1),
        (change("{b}2", idle_for=50, stream="another"), -1),
        (change("{b}2", larger_than=1000), -1),
        (change("{b}2", type="string", no_ttl="key", idle_for=50), 1),
        (change("{b}big", larger_than=1000), 1),
    ]
    for command, outcome in outcomes:
        assert both.ask(A, command) == [[outcome]]
    assert both.ask(A, "PTTL {b}1", "PTTL {b}2", view=roughly) == [30_000, -2]
    assert both.ask(B, change("{b}3")) == [MOVED_TO_A]


def test_redirects(both):
    assert both.ask(B, "TYPE {b}0", "ASKING", "MEMORY USAGE {b}0")[::2] == [MOVED_TO_A] * 2
    assert both.ask(B, "UNLINK {b}0 {f}0", "EXISTS {a}0 {b}0") == ["CROSSSLOT"] * 2
    assert "CROSSSLOT" in both.ask(A, "MULTI", "UNLINK {b}0", "UNLINK {f}0", "EXEC")
    assert contents(both, A) == KEYS


def test_a_replica_serves_reads_after_readonly(both):
    both.real.settle()
    commands = "GET {b}0", "READONLY", "GET {b}0", "UNLINK {b}0", "GET {a}", "READWRITE", "GET {b}0"
    assert both.ask(REPLICA_OF_A, *commands)[:4] == [MOVED_TO_A, b"OK", b"text", MOVED_TO_A]
    assert both.walk(REPLICA_OF_A, "SCAN") == both.walk(A, "SCAN")


def test_a_half_moved_slot(both):
    both.strike("open_migration")
    both.strike("move_keys")
    assert SLOT in both.witness(A).migrating
    assert SLOT in both.witness(B).importing
    assert contents(both, B) + contents(both, A) == KEYS
    gone, left = "{b}0", "{b}7"
    replies = both.ask(A, f"TYPE {left}", f"TYPE {gone}", f"EXISTS {gone} {left}", change(gone))
    assert replies == [b"string", ASK_B, "TRYAGAIN", ASK_B]
    both.ask(A, "SET {b}new 1", f"EXISTS {gone} {{b}}new", f"EXISTS {left} {left}")
    replies = both.ask(B, "ASKING", f"TYPE {gone}", f"TYPE {gone}")
    assert replies == [b"OK", b"string", MOVED_TO_A]
    for command in f"TYPE {left}", f"EXISTS {gone} {left}", f"EXISTS {left} {{b}}no", "PING":
        both.ask(B, "ASKING", command, f"TYPE {gone}")

    # Redis redirects as it queues, and the simulated cluster does too. Valkey waits until EXEC.
    assert both.ask(A, "MULTI", f"TYPE {gone}", "EXEC", view=lambda replies: ASK_B in replies)
    both.ask(B, "ASKING", "MULTI", f"TYPE {gone}", f"PTTL {gone}", "EXEC", f"TYPE {gone}")
    both.ask(B, "ASKING", "MULTI", f"TYPE {gone}", f"TYPE {left}", "EXEC")
    both.ask(B, "MULTI", "ASKING", f"TYPE {gone}", "EXEC")
    assert both.ask(A, "MULTI", f"UNLINK {left}", f"TYPE {left}", "EXEC")[-1] == [1, b"none"]


def test_a_finished_migration(both):
    both.ask(A, "EXPIRE {b}0 100")
    both.strike("open_migration")
    both.strike("finish_migration")
    assert contents(both, A) == []
    assert contents(both, B) == KEYS
    assert both.ask(A, "GET {b}0") == [MOVED_TO_B]
    assert both.ask(B, "PTTL {b}0", view=roughly) == [100_000]
    for source, target in zip(both.witnesses(A), both.witnesses(B), strict=True):
        assert source.epoch < target.epoch


def test_an_undone_migration_leaves_only_counters(both):
    both.strike("open_migration")
    both.strike("move_keys")
    assert contents(both, B) + contents(both, A) == KEYS
    both.strike("undo_migration")
    assert contents(both, A) == KEYS
    assert contents(both, B) == []
    assert both.witness(A).received == both.witness(B).received > 0
    assert both.ask(B, "ASKING", "GET {b}0") == [b"OK", MOVED_TO_A]


def test_a_source_that_has_dropped_its_mark_denies_the_keys_that_are_away(both):
    both.strike("call_off_migration")
    assert (contents(both, A), contents(both, B)) == ([], KEYS)
    assert both.ask(A, "TYPE {b}0", "UNLINK {b}0") == [b"none", 0]
    assert both.ask(B, "TYPE {b}0", "ASKING", "TYPE {b}0") == [MOVED_TO_A, b"OK", b"string"]


def test_an_atomic_migration_leaves_no_mark_and_counts_no_key(both):
    both.strike("migrate_atomically")
    assert (contents(both, A), contents(both, B)) == ([], KEYS)
    assert both.witness(A).sent == both.witness(B).received == 0
    assert both.ask(A, "GET {b}0") == [MOVED_TO_B]
    assert both.gossip(A) == both.gossip(B)
    for source, target in zip(both.witnesses(A), both.witnesses(B), strict=True):
        assert source.epoch < target.epoch


def test_a_source_that_gossip_has_not_reached_still_claims_the_slot(wreckable):
    both = wreckable
    both.strike("open_migration")
    both.strike("delay_gossip")
    before = both.gossip(A)
    both.strike("finish_migration")
    assert both.gossip(A) == before != both.gossip(B)
    assert SLOT in both.witness(A).owned & both.witness(A).migrating & both.witness(B).held
    assert (contents(both, A), contents(both, B)) == ([], KEYS)
    assert both.ask(A, "GET {b}0") == [ASK_B]
    both.strike("heal")
    assert both.gossip(A) == both.gossip(B)
    assert not both.witness(A).marked
    assert both.ask(A, "GET {b}0") == [MOVED_TO_B]


def test_a_stray_is_listed_but_not_served(both):
    """As on Valkey. The SCAN of recent Redis 8 leaves strays out, which is the easier case."""
    both.strike("leave_stray")
    ((node, stray),) = [(n, key) for n in (A, B) for key in both.walk(n, "SCAN", "MATCH stray*")]
    assert stray.decode() in contents(both, node, key_slot(stray))
    assert both.ask(node, ("TYPE", stray))[0].startswith("MOVED")
    assert both.run(scanned) == {key.encode() for key in KEYS}


def test_a_restart_changes_the_run_id_and_forgets_scripts_and_counters(both):
    both.strike("open_migration")
    both.ask(A, change("{b}7", type="hash"))
    before, kept = list(both.witnesses(A)), contents(both, A)
    both.strike("restart")
    for old, new in zip(before, both.witnesses(A), strict=True):
        assert new.id == old.id
        assert new.process != old.process
        assert new.stream != old.stream
    assert contents(both, A) == kept
    assert both.ask(A, ("EVALSHA", CHANGE.digest, *change("{b}7")[2:])) == ["NOSCRIPT"]


def test_a_failover_swaps_roles_and_raises_the_epoch(both):
    both.servers[REPLICA_OF_A].call("CONFIG", "RESETSTAT")
    before = list(both.witnesses(REPLICA_OF_A))
    both.strike("fail_over")
    assert contents(both, REPLICA_OF_A) == contents(both, A) == KEYS
    for node in A, B:
        assert both.ask(node, "GET {b}0") == [f"MOVED {SLOT} {REPLICA_OF_A}"]
    sides = before, *map(both.witnesses, [REPLICA_OF_A, A, B])
    for replica, heir, former, other in zip(*sides, strict=True):
        assert heir.process == replica.process
        assert heir.stream != replica.stream
        assert former.follows == heir.id
        assert heir.epoch > other.epoch


def test_a_restart_from_an_old_snapshot_loses_writes_on_the_replica_too(both):
    both.strike("restart")
    both.ask(A, "UNLINK {b}0", "SET {b}new 1")
    before = list(both.witnesses(A))
    both.strike("restart_losing_writes")
    assert contents(both, A) == KEYS
    assert both.walk(REPLICA_OF_A, "SCAN") == both.walk(A, "SCAN")
    for old, new in zip(before, both.witnesses(A), strict=True):
        assert (new.id, new.epoch) == (old.id, old.epoch)
        assert new.process != old.process
        assert new.stream != old.stream


def test_a_replica_that_takes_over_while_behind_loses_writes(wreckable):
    both = wreckable
    both.strike("cut_replica")
    both.ask(A, "UNLINK {b}0", "SET {b}new 1")
    before = list(both.witnesses(A))
    both.strike("fail_over_losing_writes")
    assert contents(both, REPLICA_OF_A) == contents(both, A) == KEYS
    assert both.ask(A, "GET {b}0") == [f"MOVED {SLOT} {REPLICA_OF_A}"]
    for old, former, heir in zip(before, *map(both.witnesses, [A, REPLICA_OF_A]), strict=True):
        assert (former.process, former.follows) == (old.process, heir.id)
        assert heir.stream != old.stream
        assert heir.epoch > old.epoch


def test_a_deposed_primary_seems_well_and_takes_writes_that_are_lost(wreckable):
    both = wreckable
    before = list(both.witnesses(A))
    both.strike("depose")
    assert SLOT in both.witness(A).held & both.witness(REPLICA_OF_A).held
    assert both.gossip(A)[A] == both.gossip(REPLICA_OF_A)[REPLICA_OF_A]
    assert not both.gossip(REPLICA_OF_A)[A]
    for old, new in zip(before, both.witnesses(A), strict=True):
        assert (new.process, new.stream, new.epoch) == (old.process, old.stream, old.epoch)
    assert both.ask(A, "UNLINK {b}0") == [1]
    assert (contents(both, A), contents(both, REPLICA_OF_A)) == (KEYS[1:], KEYS)
    both.strike("heal")
    assert contents(both, A) == KEYS


async def scanned(client, **options):
    async with ffscan.scan(client, **options) as pages:
        return {key async for page in pages for key in page.keys}


@pytest.mark.parametrize("faults", [[], ["open_migration", "move_keys"]], ids=["calm", "migrating"])
def test_ffscan_gives_the_same_results(both, faults):
    fields = " ".join(f"field{number} {number}" for number in range(200))
    both.ask(A, f"HSET {{b}}-hash {fields}", "EXPIRE {b}1 100")
    both.ask(B, "SADD {a}set x y", "ZADD {a}zset 0.1 x 2 y", "SET {a}string text EX 5000")
    for kind in faults:
        both.strike(kind)

    async def members(client):
        found = []
        for key in "{b}-hash", "{a}set", "{a}zset", "{a}none":
            async with ffscan.scan_members(client, key) as pages:
                found.append({})
                async for page in pages:
                    found[-1].update(itertools.zip_longest(page.members, page.values or ()))
        return found

    async def stats(client):
        stats = await ffscan.key_stats(client, top=100)
        families = {each.pattern: (each.keys, dict(each.types)) for each in stats.families}
        groups = [[each.keys for each in group] for group in (stats.expiries, stats.nodes)]
        return stats.complete, stats.keys, stats.without_ttl, families, groups

    def changed_by(job, **arguments):
        async def work(client):
            changes = await job(client, **arguments)
            assert changes.complete
            return changes.changed

        return both.run(work)

    assert len(both.run(scanned)) == 12
    assert both.run(lambda client: scanned(client, type="hash")) == {b"{b}-hash"}
    assert list(map(len, both.run(members))) == [200, 2, 2, 0]
    assert both.run(stats)[:3] == (True, 12, 10)
    assert changed_by(ffscan.expire_keys, match="*[0-3]", ttl=1000) == 3
    assert both.run(stats)[:3] == (True, 12, 7)
    assert changed_by(ffscan.delete_keys, type="string", where=ffscan.Where(no_ttl=True)) == 4
    assert changed_by(ffscan.delete_keys, match="{b}*") == 5
    assert both.run(scanned) == {b"{a}set", b"{a}zset", b"{a}string"}


UNMODELLED = [
    "LPUSH k v",
    "OBJECT ENCODING k",
    "CLUSTER SHARDS",
    "INFO keyspace",
    "SCAN 0 SLOT 1",
    "SET k new NX",
    "SET k new EX 10 GET",
    "SET k new EXAT 99",
    "EXPIRE k 10 GT",
    "ZADD {k}z GT CH 1 m",
    "HSCAN {k}h 0 NOVALUES",
    "SSCAN {k}s 0 TYPE set",
    "MEMORY USAGE k WITHOUTKEY",
    "EVAL return 0",
    "EVAL return 1 k",
    f"EVALSHA {'0' * 40} 1 k",
    "FCALL f 1 k",
]


@pytest.mark.parametrize("command", UNMODELLED)
def test_what_is_not_modelled_is_a_clear_error_and_changes_nothing(command):
    cluster = SimulatedCluster(primaries=1, keys={"k": "old"})
    error, *after = cluster.call(A, command.split(), ("GET", "k"), ("TTL", "k"))
    assert f"does not model {command.split()[0]}" in str(error)
    assert after == [b"old", -1]
    assert cluster.keys == {b"k"}


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_script_of_ones_own_is_a_clear_error_through_the_client(repeatable):
    async def work(client):
        return await client.eval_many("return 1", [(["k"], [])], repeatable=repeatable)

    (error,) = SimulatedCluster().run(work)
    assert "does not model EVAL" in str(error)
    assert "use a real server" in str(error)
