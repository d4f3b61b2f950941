"""Metrics and probes for one run, from its reports."""

import contextlib
import importlib.util
import threading
import time
from typing import TYPE_CHECKING

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._runner.results import Report
from ffscan._service import probes
from ffscan._service.config import Config, scanners_of
from ffscan._service.probes import History, Probe
from ffscan._text import install_hint

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from ffscan._service.metrics import Metrics

check_port = _checks.whole(1, 65535)


class Monitor:
    """Turns the reports of a run into metrics, and into the answers to two probes.

    Use it as `on_report`, as in `attrs.evolve(cfg, on_report=monitor)`, or call it from your own.
    Any thread or event loop may use it. It expects reports from the moment it is made, so make it
    just before the run.

    Args:
        cfg: The run, whose scanners and intervals say what to expect.
        registry: Where the metrics go. None means prometheus-client's default registry, or no
            metrics if that is not installed. Monitors in one registry share its series.

    Raises:
        ConfigError: If `cfg` is no `Config`, or `registry` is no registry.
    """

    def __init__(self, cfg: Config, *, registry: "CollectorRegistry | None" = None) -> None:
        if not isinstance(cfg, Config):
            raise ConfigError("Monitor takes a Config, as in ffscan.Config(url=...)")
        now = time.monotonic()
        self._histories = {
            each.name: History(
                name=each.name, interval=each.interval, began=now, has_cycles=bool(cfg.cycles)
            )
            for each in scanners_of(cfg)
        }
        self._gauges = {
            each.name: getattr(each, "ffscan_gauges", dict) for each in scanners_of(cfg)
        }
        self._lock = threading.Lock()
        self._registry: CollectorRegistry | None = None
        self._metrics: Metrics | None = None
        if importlib.util.find_spec("prometheus_client"):
            from ffscan._service.metrics import metrics_in, registry_or_default

            self._registry = registry_or_default(registry)
            self._metrics = metrics_in(self._registry)
            for name, history in self._histories.items():
                self._metrics.expect(name, history.interval)
        elif registry is not None:
            raise _needs_prometheus()

    def __call__(self, report: Report) -> None:
        """Take in a report. Raises `ConfigError` if its scanner is not one of `cfg`'s."""
        name = report.scanner
        with self._lock:
            if name not in self._histories:
                raise ConfigError(
                    f"this Monitor knows no scanner {name!r}; make it from the Config that is run"
                )
            self._histories[name] = probes.take_in(self._histories[name], report, time.monotonic())
            if self._metrics:
                self._metrics.observe(report)
                self._metrics.set_gauges(name, self._gauges[name]())

    def health(self) -> Probe:
        """Whether every scanner is still ticking. Trouble with a server does not change that."""
        with self._lock:
            return probes.health(self._histories.values(), time.monotonic())

    def readiness(self) -> Probe:
        """Whether every scanner is still ticking, and has covered its partitions lately."""
        with self._lock:
            return probes.readiness(self._histories.values(), time.monotonic())

    def serve(self, port: int, *, host: str = "127.0.0.1") -> contextlib.ExitStack:
        """Start to serve `/metrics`, `/healthz` and `/readyz` over HTTP, from a daemon thread.

        Returns:
            What stops the server: call its `close()`, or use it in a `with`. Stopping blocks for
            up to a tenth of a second.

        Raises:
            ConfigError: If prometheus-client is not installed, or the address cannot be used.
        """
        check_port("port", port)
        _checks.text("host", host)
        if self._registry is None:
            raise _needs_prometheus()
        from ffscan._service.web import serve

        answers = {"/healthz": self.health, "/readyz": self.readiness}
        return serve(host, port, self._registry, answers)


def _needs_prometheus() -> ConfigError:
    return ConfigError(f"metrics need prometheus-client; {install_hint('metrics')}")
