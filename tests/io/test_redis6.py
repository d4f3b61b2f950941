"""Redis 6.2: scans and the general scanners work, and FlowFabric's writers say that they cannot."""

import contextlib
import types

import pytest

import ffscan
from ffscan._demo.executions import PAST, Execution, config_hash, storing
from ffscan.state import key_slot
from tests.io.test_acl import GRANTS, user
from tests.support.running import cli, run
from tests.support.scanning import keys_in, pages_of
from tests.support.servers import Cluster, Server, everywhere, fill


@pytest.fixture(scope="module")
def deployments():
    with contextlib.ExitStack() as stack:
        yield {"server": Server(stack, kind="redis6"), "cluster": Cluster(stack, kind="redis6")}


@pytest.fixture(params=["server", "cluster"])
def old(request, deployments):
    deployments[request.param].reset()
    return deployments[request.param]


def test_a_scan_delivers_every_key_of_the_wanted_type(old):
    keys = fill(old, 2000)
    old.call("HSET", "other", "a", 1)
    assert set(ffscan.scan_keys(old.url, type="string", count=100)) == keys


def test_a_scan_works_when_the_server_is_out_of_memory(old):
    keys = fill(old, 200)
    everywhere(old, "CONFIG", "SET", "maxmemory", 1)
    assert set(ffscan.scan_keys(old.url)) == keys


@pytest.mark.parametrize("denied", [[], ["-info"]])
def test_the_manuals_least_user_can_scan(old, denied):
    keys = fill(old, 200)
    grants = [grant.removeprefix("%R") for grant in GRANTS["scan"]]
    assert set(ffscan.scan_keys(user(old, "connect", *grants, *denied))) == keys


def test_a_shard_that_hides_the_cluster_does_not_pass_for_the_whole(deployments):
    url = user(deployments["cluster"], "+@all", "~*", "-@dangerous")
    with pytest.raises(ffscan.AccessError, match=r"\+cluster"):
        list(ffscan.scan_keys(url))


def test_the_cluster_grants_make_up_for_a_denial_of_all_that_is_dangerous(old):
    keys = fill(old, 200)
    url = user(old, "+@all", "~*", "-@dangerous", "+cluster|nodes", "+cluster|info")
    assert set(ffscan.scan_keys(url)) == keys


async def test_the_witness_names_the_process(old):
    async with ffscan.connect(old.url) as client:
        said = await client.parts.nodes.witnessed(old.primaries[0].address)
    assert said.witness.process == old.primaries[0].info("server", "run_id")


async def test_the_witness_counts_the_keys_that_moved_and_a_scan_finds_them(new_cluster):
    cluster = new_cluster(kind="redis6")
    keys, slot = fill(cluster, 100, b"{a}%d"), key_slot("a")
    source, target = cluster.owners[slot], cluster.primaries[0]
    cluster.open_migration(slot, target)
    cluster.move_keys(slot, target, 40)
    async with ffscan.connect(cluster.url) as client:
        giver = (await client.parts.nodes.witnessed(source.address)).witness
        taker = (await client.parts.nodes.witnessed(target.address)).witness
    assert giver.sent == 1
    assert taker.received == 40
    grants = [grant.removeprefix("%R") for grant in GRANTS["scan"]]
    as_user = types.SimpleNamespace(url=user(cluster, "connect", *grants))
    assert set(keys_in(await pages_of(as_user, type="string"))) == keys


async def test_a_slot_read_leaves_out_expired_keys(new_cluster):
    """Its one count of CLUSTER commands rises with every witness, which is no sign of a move."""
    cluster, slot = new_cluster(kind="redis6"), key_slot("a")
    cluster.owners[slot].call("DEBUG", "SET-ACTIVE-EXPIRE", 0)
    cluster.pipe([("SET", "{a}live", 1), ("SET", "{a}expired", 1, "PXAT", 1)])
    cluster.open_migration(slot, cluster.primaries[0])
    assert cluster.owners[slot].call("CLUSTER", "COUNTKEYSINSLOT", slot) == 2
    assert keys_in(await pages_of(cluster, match="{a}*")) == [b"{a}live"]


async def test_replicas_are_read(new_cluster):
    cluster = new_cluster(kind="redis6", replicas=True)
    keys = fill(cluster, 300)
    cluster.settle()
    assert set(keys_in(await pages_of(cluster, read_from="replica"))) == keys
    assert all(replica.calls("scan") for replica in cluster.replicas.values())


async def accept(ctx, item):
    pass


def test_a_deadline_scanner_handles_and_removes_what_is_due(old):
    old.call("ZADD", "due", 1, "past", 4e9, "future")
    scanner = ffscan.DeadlineScanner(name="jobs", key="due", unit="seconds", handler=accept)
    assert run(old, scanner).outcomes == {"handled": 1}
    assert old.call("ZRANGE", "due", 0, -1) == [b"future"]


def test_a_keyspace_scanner_sees_every_key(old):
    fill(old, 50)
    assert run(old, ffscan.KeyspaceScanner(name="all", handler=accept)).outcomes == {"keys": 50}


@pytest.fixture
def flowfabric(old):
    """One overdue suspension, and one execution that its lane index lacks."""
    due, lost = Execution(0, timeout_at=PAST), Execution(0, "eligible")
    old.pipe(
        [config_hash(2), *storing([due, lost]), ("ZREM", lost.lane_index("eligible"), lost.id)]
    )
    return old


def test_an_audit_finds_drift(flowfabric):
    summary = run(flowfabric, ffscan.IndexReconciler(scan_keyspace=True))
    assert summary.complete
    assert [each.kind for each in summary.findings] == ["missing_entry"]


def test_a_dry_run_plans_the_sweep_and_the_repair(flowfabric):
    scanners = ffscan.SuspensionTimeoutScanner(), ffscan.IndexReconciler(repair=True)
    summary = run(flowfabric, *scanners, dry_run=True)
    assert [len(summary[each.name].planned) for each in scanners] == [1, 1]


@pytest.mark.parametrize(
    "scanner",
    [
        ffscan.SuspensionTimeoutScanner(),
        ffscan.SuspensionTimeoutScanner(via="function"),
        ffscan.IndexReconciler(repair=True),
    ],
)
def test_a_scanner_that_needs_redis_7_ends_an_endless_run_at_the_start(flowfabric, scanner):
    def on_report(report):
        pytest.fail("the scanner has run")

    with pytest.raises(ffscan.ConfigError, match=rf"{scanner.name} needs Redis 7\.0"):
        run(flowfabric, scanner, cycles=None, on_report=on_report)


def test_the_command_says_so_once_even_before_there_is_data(deployments):
    deployments["server"].reset()
    result = cli("run", deployments["server"].url)
    assert result.returncode == 2
    assert result.stderr.count("needs Redis 7.0") == 1
