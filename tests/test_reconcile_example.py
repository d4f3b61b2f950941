"""What examples/reconcile_index.py claims, on a cluster whose orders change all the time."""

import ast
import itertools
import random
import runpy
import threading
from pathlib import Path

import pytest
import trio

import ffscan
from tests.support.running import run

PATH = Path(__file__).parent.parent / "examples" / "reconcile_index.py"
OpenOrders = runpy.run_path(str(PATH))["OpenOrders"]

# The application's write: an order and its entry, together. An empty status deletes the order.
WRITE = """
if ARGV[2] == '' then redis.call('DEL', KEYS[1])
else redis.call('HSET', KEYS[1], 'status', ARGV[2]) end
if ARGV[2] == 'open' then redis.call('ZADD', KEYS[2], 0, ARGV[1])
else redis.call('ZREM', KEYS[2], ARGV[1]) end
"""


def write(cluster, partition, statuses):
    index = f"open:{{{partition}}}"
    cluster.owners[ffscan.state.key_slot(index)].pipe(
        ("EVAL", WRITE, 2, f"order:{{{partition}}}:{order_id}", index, order_id, status)
        for order_id, status in statuses.items()
    )


@pytest.fixture
def reconcile(cluster):
    """Runs the scanner while a thread opens, closes and deletes orders in every partition."""
    chance = random.Random(1)

    def write_some(partition):
        write(cluster, partition, {n: chance.choice(["open", "paid", ""]) for n in range(40)})

    def keep_writing(stop, rounds):
        for partition in itertools.cycle(range(8)):
            if stop.is_set():
                return
            write_some(partition)
            rounds.append(partition)

    def reconcile(scanner, **options):
        scanner.interval = 0.01
        stop, rounds = threading.Event(), []
        writer = threading.Thread(target=keep_writing, args=[stop, rounds])
        writer.start()
        try:
            summary = run(cluster, scanner, **options)
            assert writer.is_alive()
        finally:
            stop.set()
            writer.join()
        assert rounds
        return summary

    for partition in range(8):
        write_some(partition)
    return reconcile


@pytest.fixture
def faults(cluster):
    """Plants one fault of each kind in each partition, and gives their kinds and keys, sorted.

    The id without an order is for `ffscan prune`.
    """
    planted = []
    for partition in range(8):
        order, index = f"order:{{{partition}}}:", f"open:{{{partition}}}"
        cluster.call("HSET", order + "lost", "status", "open")
        cluster.call("HSET", order + "paid", "status", "paid")
        cluster.call("ZADD", index, 0, "paid", 0, "void")
        planted += [
            ("open_but_unlisted", order + "lost"),
            ("listed_but_closed", order + "paid"),
        ]
    return sorted(planted)


def found(summary):
    return sorted((each.kind, each.key) for each in summary.findings)


def test_it_uses_public_names_alone():
    nodes = list(ast.walk(ast.parse(PATH.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    of_ffscan = {each.attr for each in attributes if ast.unparse(each.value) == "ffscan"}
    assert of_ffscan <= set(ffscan.__all__)
    assert [each.attr for each in attributes if each.attr.startswith("_")] == []
    assert "ffscan._" not in PATH.read_text()


def test_changing_data_raises_no_false_alarm(reconcile):
    summary = reconcile(OpenOrders(), cycles=15)
    assert summary.outcomes["compared"] > 2000
    assert summary.findings == ()
    assert summary.clean


def test_each_fault_is_found_once_under_its_own_kind(reconcile, faults):
    summary = reconcile(OpenOrders())
    assert found(summary) == faults
    assert summary.complete
    assert not summary.clean


def test_a_repair_leaves_nothing_to_find(reconcile, faults):
    summary = reconcile(OpenOrders(repair=True))
    assert found(summary) == faults
    assert summary.clean
    assert reconcile(OpenOrders()).findings == ()


def test_the_cap_holds_for_all_partitions_together_and_is_new_in_each_cycle(reconcile, faults):
    reports = []
    reconcile(OpenOrders(repair=True, max_repairs=5), cycles=2, on_report=reports.append)
    assert [sum(each.repaired for each in report.findings) for report in reports] == [5, 5]
    assert [report.outcomes["capped"] for report in reports] == [11, 6]
    assert len(reconcile(OpenOrders()).findings) == 6


@pytest.mark.parametrize("cap", [5, 100])
def test_a_dry_run_finds_what_the_real_run_after_it_finds(reconcile, faults, cap):
    dry = reconcile(OpenOrders(repair=True, max_repairs=cap), dry_run=True)
    real = reconcile(OpenOrders(repair=True, max_repairs=cap))
    assert found(dry) == faults
    assert found(real) == faults
    assert not any(each.repaired for each in dry.findings)
    assert len(dry.planned) == sum(each.repaired for each in real.findings)


def test_a_fault_that_the_application_mends_first_is_left_alone(cluster):
    class Overtaken(OpenOrders):
        async def handle_fault(self, ctx, order_id, kind):
            write(cluster, 0, {"a": "open"})
            await super().handle_fault(ctx, order_id, kind)

    cluster.pipe([("ZADD", "open:{0}", 0, "a"), ("HSET", "order:{0}:a", "status", "paid")])
    assert run(cluster, Overtaken(repair=True)).findings == ()
    assert cluster.call("ZRANGE", "open:{0}", 0, -1) == [b"a"]


def test_a_partition_that_takes_several_visits_is_covered(cluster):
    visits = []

    class Slow(OpenOrders):
        partitions = 1

        async def scan_partition(self, ctx):
            visits.append(ctx.position)
            self.pages = 0
            await super().scan_partition(ctx)

        async def compare(self, ctx, ids):
            self.pages += 1
            if self.pages > 2:
                await trio.sleep_forever()
            await super().compare(ctx, ids)

    cluster.pipe(("HSET", f"order:{{0}}:{n}", "status", "open") for n in range(450))
    cluster.pipe(("HSET", f"order:{{0}}:paid{n}", "status", "paid") for n in range(450))
    cluster.pipe(("ZADD", "open:{0}", 0, f"paid{n}") for n in range(450))
    summary = run(cluster, Slow(), timeout=0.5)
    assert len(visits) > 1
    assert len(summary.findings) == 900
    assert summary.complete


def test_an_order_that_cannot_be_read_fails_its_partition(cluster):
    cluster.call("SET", "order:{2}:a", "no hash")
    assert list(run(cluster, OpenOrders())["open_orders"].errors) == [2]
