"""Scan a Redis or Valkey cluster without missing a key, and run partitioned background scanners."""

import importlib
from typing import TYPE_CHECKING

# Names load on first use, so that `import ffscan.state` loads neither Trio nor redis-py.
_HOMES = {
    "_errors": (
        "AccessError",
        "ConfigError",
        "Error",
        "NoDataError",
        "NodeError",
        "ScanError",
        "ServerError",
        "StallError",
        "TokenError",
        "UncoveredSlotsError",
    ),
    "_flowfabric.reconciler": ("IndexReconciler",),
    "_flowfabric.suspensions": ("SuspensionTimeoutScanner",),
    "_io.client": ("Client", "connect"),
    "_io.batch": ("Replies",),
    "_runner.again": ("Again",),
    "_runner.context": ("ScanContext", "Scanner"),
    "_deadlines.lease_store": ("DeadLetter",),
    "_deadlines.scanner": ("DeadlineScanner", "DueItem"),
    "_jobs.cleaning.calls": ("delete_keys", "expire_keys"),
    "_jobs.cleaning.job": ("Changes",),
    "_keyspace.primaries": ("Surroundings",),
    "_jobs.keys.scanner": ("KeyspaceScanner",),
    "_keyspace.where": ("Where",),
    "_jobs.stats.census": ("key_stats",),
    "_jobs.stats.result": ("KeyStats",),
    "_runner.results": ("Planned", "Report", "ScanResult", "Stuck", "Summary"),
    "_runner.site": ("Partitioning",),
    "_flowfabric.site": ("Site",),
    "_findings": ("Finding",),
    "_jobs.keys.blocking": ("scan_keys", "scan_pages"),
    "_scan.driver": ("Page",),
    "_jobs.keys.pages": ("scan", "scan_step"),
    "_scan.members": ("MemberPage", "scan_members"),
    "_service.config": ("Config",),
    "_service.monitor": ("Monitor",),
    "_service.probes": ("Probe",),
    "_service.run": ("run_scanners",),
    "_service.settings": ("load_config",),
    "state": ("KeyType", "ScanState"),
}

__all__ = [
    "AccessError",
    "Again",
    "Changes",
    "Client",
    "Config",
    "ConfigError",
    "DeadLetter",
    "DeadlineScanner",
    "DueItem",
    "Error",
    "Finding",
    "IndexReconciler",
    "KeyStats",
    "KeyType",
    "KeyspaceScanner",
    "MemberPage",
    "Monitor",
    "NoDataError",
    "NodeError",
    "Page",
    "Partitioning",
    "Planned",
    "Probe",
    "Replies",
    "Report",
    "ScanContext",
    "ScanError",
    "ScanResult",
    "ScanState",
    "Scanner",
    "ServerError",
    "Site",
    "StallError",
    "Stuck",
    "Summary",
    "Surroundings",
    "SuspensionTimeoutScanner",
    "TokenError",
    "UncoveredSlotsError",
    "Where",
    "aio",
    "connect",
    "deadlines",
    "delete_keys",
    "expire_keys",
    "key_stats",
    "load_config",
    "run_scanners",
    "scan",
    "scan_keys",
    "scan_members",
    "scan_pages",
    "scan_step",
    "state",
]

if TYPE_CHECKING:
    from ffscan import aio, deadlines, state
    from ffscan._deadlines.lease_store import DeadLetter
    from ffscan._deadlines.scanner import DeadlineScanner, DueItem
    from ffscan._errors import (
        AccessError,
        ConfigError,
        Error,
        NoDataError,
        NodeError,
        ScanError,
        ServerError,
        StallError,
        TokenError,
        UncoveredSlotsError,
    )
    from ffscan._findings import Finding
    from ffscan._flowfabric.reconciler import IndexReconciler
    from ffscan._flowfabric.site import Site
    from ffscan._flowfabric.suspensions import SuspensionTimeoutScanner
    from ffscan._io.batch import Replies
    from ffscan._io.client import Client, connect
    from ffscan._jobs.cleaning.calls import delete_keys, expire_keys
    from ffscan._jobs.cleaning.job import Changes
    from ffscan._jobs.keys.blocking import scan_keys, scan_pages
    from ffscan._jobs.keys.pages import scan, scan_step
    from ffscan._jobs.keys.scanner import KeyspaceScanner
    from ffscan._jobs.stats.census import key_stats
    from ffscan._jobs.stats.result import KeyStats
    from ffscan._keyspace.primaries import Surroundings
    from ffscan._keyspace.where import Where
    from ffscan._runner.again import Again
    from ffscan._runner.context import ScanContext, Scanner
    from ffscan._runner.results import Planned, Report, ScanResult, Stuck, Summary
    from ffscan._runner.site import Partitioning
    from ffscan._scan.driver import Page
    from ffscan._scan.members import MemberPage, scan_members
    from ffscan._service.config import Config
    from ffscan._service.monitor import Monitor
    from ffscan._service.probes import Probe
    from ffscan._service.run import run_scanners
    from ffscan._service.settings import load_config
    from ffscan.state import KeyType, ScanState
else:

    def __getattr__(name: str) -> object:
        if name in ("aio", "deadlines", "state"):
            return importlib.import_module(f"ffscan.{name}")
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"ffscan.{home}"), name)
                return value
        raise AttributeError(f"module 'ffscan' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
