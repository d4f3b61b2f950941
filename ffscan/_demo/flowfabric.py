"""The demo's last chapter: FlowFabric's two scanners, on sample executions."""

import collections

from ffscan._demo import cache
from ffscan._demo.executions import BEHAVIORS, PAST, STATES, Execution, config_hash, storing
from ffscan._demo.lines import Line, Statement
from ffscan._demo.servers import Cluster
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._flowfabric.suspensions import SuspensionTimeoutScanner
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._runner.context import Scanner
from ffscan._runner.results import Summary
from ffscan._service.config import Config
from ffscan._service.run import run_scanners

_PARTITIONS = 64
_OUTCOMES = dict(
    zip(BEHAVIORS, ("failed", "cancelled", "expired", "resumed", "escalated"), strict=True)
)


async def sweep_and_audit(cluster: Cluster, client: Client) -> list[Line]:
    """Plant overdue suspensions and damaged indexes, mend them, and audit once more."""
    healthy = [Execution(i % _PARTITIONS, STATES[i % len(STATES)]) for i in range(750)]
    overdue = [
        Execution(i % _PARTITIONS, timeout_at=PAST, behavior=BEHAVIORS[i % 5]) for i in range(250)
    ]
    drift = _drift([each for each in healthy if each.state == "eligible"])
    cache.empty(cluster)
    cluster.pipe([config_hash(_PARTITIONS), *storing(healthy + overdue)])
    cluster.pipe(command for _, _, command in drift)

    async def run(*scanners: Scanner) -> Summary:
        return await run_scanners(Config(cluster.url, scanners=scanners, cycles=1))

    first = await run(SuspensionTimeoutScanner(), IndexReconciler(repair=True))
    second = await run(IndexReconciler(scan_keyspace=True))
    planted = collections.Counter(_OUTCOMES[each.behavior] for each in overdue)
    swept = {outcome: first.outcomes[outcome] for outcome in planted}
    repaired = [(each.kind, each.execution_id) for each in first.findings if each.repaired]
    return [
        "FlowFabric is a workflow engine, and ffscan has two scanners for its data.",
        Statement(
            f"One timed out {sum(swept.values())} of {len(overdue)} overdue suspensions.",
            holds=swept == planted,
        ),
        Statement(
            f"The other repaired {len(repaired)} of {len(drift)} index faults. "
            f"A second audit found {len(second.findings)}.",
            holds=collections.Counter(repaired) == {(kind, id): 1 for kind, id, _ in drift}
            and second.complete
            and not second.findings,
        ),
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
