"""The demo: plant known data in a throwaway cluster, run everything, and check the results."""

import collections
import contextlib
import logging
import signal
import time
from collections.abc import Callable

import attrs
import trio
from rich.console import Console
from rich.table import Table

from ffscan._demo.binaries import find_server
from ffscan._demo.executions import BEHAVIORS, PAST, STATES, Execution, config_hash, storing
from ffscan._demo.servers import Cluster, Server
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._flowfabric.suspensions import SuspensionTimeoutScanner
from ffscan._io.client import connect
from ffscan._io.connection import Command
from ffscan._jobs.keys.pages import scan
from ffscan._jobs.stats.census import key_stats
from ffscan._jobs.stats.result import KeyStats
from ffscan._runner.context import Scanner
from ffscan._runner.results import Summary
from ffscan._service.config import Config
from ffscan._service.run import run_scanners
from ffscan._text import log, plural
from ffscan.state import key_slot

_PARTITIONS = 64
_OUTCOMES = dict(
    zip(BEHAVIORS, ("failed", "cancelled", "expired", "resumed", "escalated"), strict=True)
)


@attrs.frozen
class _Row:
    """One line of the table: a count that was planted, and the count that came out."""

    step: str
    what: str
    expected: int
    found: int


def run_demo(show: Callable[[KeyStats], None] = lambda _: None) -> int:
    """Run the demo, print its table, `show` its statistics, and return the exit status."""
    # SIGTERM becomes Ctrl-C, which Trio knows how to deliver safely.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    log.setLevel(logging.WARNING)  # The table says what was repaired.
    console = Console(highlight=False, markup=False)
    program = find_server()
    with contextlib.ExitStack() as stack:
        try:
            with console.status("Starting three primaries on loopback"):
                servers = [Server(stack, program, "--cluster-enabled", "yes") for _ in range(3)]
                for server in servers:
                    server.start()
                cluster = Cluster(servers)
                cluster.wait_until_ok()
            with console.status("Planting, sweeping, auditing, scanning and counting"):
                started = time.monotonic()
                rows = [*_sweep_and_audit(cluster), *trio.run(_scan_while_a_slot_moves, cluster)]
                stats = trio.run(_count_keys, cluster)
                stored = sum(server.call("DBSIZE") for server in cluster.primaries)
                rows.append(_Row("Stats", "keys counted, in these families:", stored, stats.keys))
        finally:
            # A second Ctrl-C must not leave servers behind.
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, signal.SIG_IGN)

    console.print(_table(rows, title=f"ffscan on three {program.name} primaries"))
    console.print()
    show(stats)
    if wrong := sum(row.expected != row.found for row in rows):
        console.print(f"\n{plural(wrong, 'result')} did not match what was planted.", style="red")
        return 1
    took = time.monotonic() - started
    console.print(f"\nEvery result matches ({took:.1f} s). The servers are gone.", style="green")
    return 0


def _table(rows: list[_Row], title: str) -> Table:
    table = Table("Step", "What", box=None, title=title)
    for heading in "Planted", "Result", "":
        table.add_column(heading, justify="right")
    previous_step = None
    for row in rows:
        step = "" if row.step == previous_step else row.step
        previous_step = row.step
        cells = step, row.what, f"{row.expected:,}", f"{row.found:,}"
        if row.expected == row.found:
            table.add_row(*cells, "ok")
        else:
            table.add_row(*cells, "WRONG", style="bold red")
    return table


def _sweep_and_audit(cluster: Cluster) -> list[_Row]:
    """Plant overdue suspensions and damaged indexes, mend them, and audit once more."""
    healthy = [Execution(i % _PARTITIONS, STATES[i % len(STATES)]) for i in range(4000)]
    overdue = [
        Execution(i % _PARTITIONS, timeout_at=PAST, behavior=BEHAVIORS[i % 5]) for i in range(1000)
    ]
    cluster.pipe([config_hash(_PARTITIONS), *storing(healthy + overdue)])
    drift = _drift([each for each in healthy if each.state == "eligible"])
    cluster.pipe(command for _, _, command in drift)

    def run(*scanners: Scanner) -> Summary:
        return trio.run(run_scanners, Config(cluster.url, scanners=scanners, cycles=1))

    first = run(SuspensionTimeoutScanner(), IndexReconciler(repair=True))
    second = run(IndexReconciler(scan_keyspace=True))
    planted = collections.Counter(_OUTCOMES[each.behavior] for each in overdue)
    rows = [
        _Row("Sweep", f"overdue suspensions {name}", n, first.outcomes[name])
        for name, n in planted.items()
    ]
    repaired = {(each.kind, each.execution_id) for each in first.findings if each.repaired}
    mended = sum((kind, id) in repaired for kind, id, _ in drift)
    return [
        *rows,
        _Row("Audit", "index faults of six kinds, repaired", len(drift), mended),
        _Row("Audit", "findings in all", len(drift), len(first.findings)),
        _Row("Audit", "findings in a second audit", 0, len(second.findings)),
        _Row("Audit", "runs that covered every partition", 2, first.complete + second.complete),
    ]


def _drift(eligible: list[Execution]) -> list[tuple[str, str, Command]]:
    """Damage for some executions: the finding that it should give, the id, and the command."""
    drift: list[tuple[str, str, Command]] = []
    for start in range(0, 20, 4):
        one, two, three, four = eligible[start : start + 4]
        ghost, orphan = Execution(one.partition).id, Execution(one.partition).id
        drift += [
            ("missing_entry", one.id, ("ZREM", one.lane_index("eligible"), one.id)),
            ("surplus_entry", two.id, ("ZADD", two.lane_index("delayed"), 1, two.id)),
            ("wrong_score", three.id, ("ZADD", three.lane_index("eligible"), 1, three.id)),
            ("unlisted", four.id, ("SREM", four.index("all_executions"), four.id)),
            ("missing_core", ghost, ("SADD", one.index("all_executions"), ghost)),
            ("orphan_entry", orphan, ("ZADD", one.lane_index("terminal"), 1, orphan)),
        ]
    return drift


async def _scan_while_a_slot_moves(cluster: Cluster) -> list[_Row]:
    """Scan the cluster, and move a slot to another node after the first page.

    The slot is the last of its node, so it leaves before any cursor has reached it.
    """
    keys = {key for server in cluster.primaries for key in server.call("KEYS", "*")}
    slot = max(map(key_slot, keys))
    target = cluster.primaries[0]
    seen: set[bytes] = set()
    async with connect(cluster.url) as client, scan(client, count=100) as pages:
        async for page in pages:
            seen.update(page.keys)
            if cluster.owners[slot] is not target:
                cluster.move_slot(slot, target)
    moved = set(target.call("CLUSTER", "GETKEYSINSLOT", slot, len(keys)))
    return [
        _Row("Scan", "keys seen", len(keys), len(seen & keys)),
        _Row("Scan", f"of them in slot {slot}, moved mid-scan", len(moved), len(seen & moved)),
    ]


async def _count_keys(cluster: Cluster) -> KeyStats:
    async with connect(cluster.url) as client:
        return await key_stats(client, top=3)
