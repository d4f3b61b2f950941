"""Reports as Prometheus metrics. No label names a partition."""

import functools
import math
import threading
import time
import weakref
from collections.abc import Mapping

import prometheus_client
from prometheus_client import REGISTRY, CollectorRegistry

from ffscan._errors import ConfigError
from ffscan._runner.results import Report
from ffscan._text import printable

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

_by_registry: "weakref.WeakKeyDictionary[CollectorRegistry, Metrics]" = weakref.WeakKeyDictionary()
_registering = threading.Lock()


def registry_or_default(registry: object) -> CollectorRegistry:
    """The registry that a user chose, or prometheus-client's own for None."""
    if registry is None:
        return REGISTRY
    if not isinstance(registry, CollectorRegistry):
        kind = type(registry).__name__
        raise ConfigError(f"registry must be a prometheus_client.CollectorRegistry, not {kind}")
    return registry


def metrics_in(registry: CollectorRegistry) -> "Metrics":
    """A registry takes each name once, so all who use it share one set of metrics."""
    with _registering:
        if registry not in _by_registry:
            _by_registry[registry] = Metrics(registry)
        return _by_registry[registry]


class Metrics:
    """ffscan's metrics in one registry. Any thread may use them."""

    def __init__(self, registry: CollectorRegistry) -> None:
        counter = functools.partial(prometheus_client.Counter, registry=registry)
        gauge = functools.partial(prometheus_client.Gauge, registry=registry)
        histogram = functools.partial(prometheus_client.Histogram, registry=registry)
        by = ["scanner"]
        # These two have FlowFabric's own names, so that its dashboards keep working.
        self._cycles = counter("ff_scanner_cycle", "Cycles.", by)
        self._duration = histogram(
            "ff_scanner_cycle_duration_seconds", "Time from tick to report.", by, buckets=_SECONDS
        )
        self._outcomes = counter(
            "ffscan_outcomes", "Items, by what became of them.", [*by, "outcome"]
        )
        self._findings = counter("ffscan_findings", "Findings, repaired or not.", [*by, "kind"])
        self._errors = counter("ffscan_errors", "Visits to a partition that failed or hung.", by)
        self._repairs = counter("ffscan_repairs", "Findings that were repaired.", by)
        self._backlog = gauge("ffscan_due_backlog", "Overdue items that are still waiting.", by)
        self._oldest = gauge("ffscan_oldest_overdue_seconds", "Age of the oldest of them.", by)
        self._stuck = gauge("ffscan_stuck_items", "Overdue items that cannot be handled.", by)
        self._dead = gauge("ffscan_dead_letters", "Items that have used up their attempts.", by)
        self._unread = gauge("ffscan_unread_partitions", "Partitions of unknown backlog.", by)
        self._unrepaired = gauge("ffscan_unrepaired_findings", "Findings that still stand.", by)
        self._interval = gauge("ffscan_interval_seconds", "Time between ticks.", by)
        self._last_full = gauge(
            "ffscan_last_full_cycle_timestamp_seconds",
            "When every partition had last been covered; 0 before that.",
            by,
        )
        by_family = [*by, "family"]
        self._gauges = {
            name: gauge(f"ffscan_{name}", meaning, labels)
            for name, meaning, labels in [
                ("family_keys", "Keys in a declared family.", by_family),
                ("family_bytes", "Their bytes.", by_family),
                ("family_keys_without_ttl", "Those of them that never expire.", by_family),
                ("family_violations", "Keys and totals that break its limits.", by_family),
                ("undeclared_keys", "Keys of no declared family.", by),
                ("undeclared_bytes", "Their bytes.", by),
            ]
        }

    def set_gauges(self, name: str, gauges: Mapping[tuple[str, ...], float]) -> None:
        """Set a scanner's gauges. Each is named by its metric, and then by its other labels."""
        for (metric, *labels), value in gauges.items():
            self._gauges[metric].labels(name, *map(printable, labels)).set(value)

    def expect(self, name: str, interval: float) -> None:
        """Start a scanner's series, because an alert cannot fire on one that does not exist."""
        for metric in self._cycles, self._errors, self._repairs, self._stuck, self._last_full:
            metric.labels(name)
        for gauge in self._dead, self._unrepaired:
            gauge.labels(name).set(math.nan)
        self._interval.labels(name).set(interval)

    def observe(self, report: Report) -> None:
        """Add a report to the counters, and set the gauges from it."""
        name = report.scanner
        self._cycles.labels(name).inc()
        self._duration.labels(name).observe(report.duration)
        self._errors.labels(name).inc(len(report.errors))
        for outcome, count in report.outcomes.items():
            self._outcomes.labels(name, printable(outcome)).inc(count)
        for finding in report.findings:
            self._findings.labels(name, printable(finding.kind)).inc()
            self._repairs.labels(name).inc(finding.repaired)
        # A count above 0 is still true as a least value. A 0 would claim what nobody knows.
        nothing = math.nan if report.unread else 0
        self._backlog.labels(name).set(report.backlog or nothing)
        self._stuck.labels(name).set(report.stuck_count or nothing)
        self._dead.labels(name).set(report.dead or nothing)
        self._unread.labels(name).set(len(report.unread))
        # No comparison is true of NaN, so the gauge that alerts watch assumes the worst instead.
        self._oldest.labels(name).set(max(report.oldest_overdue, report.unread_for))
        # Only a full cycle can show that the findings of the one before are gone.
        if report.complete or report.unrepaired:
            self._unrepaired.labels(name).set(report.unrepaired)
        if report.complete:
            self._last_full.labels(name).set(time.time())
