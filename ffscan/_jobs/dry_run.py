"""What a scanner of the keyspace records in a dry run."""

from collections.abc import Sequence

from ffscan._runner.context import ScanContext
from ffscan._runner.results import Planned, ScanResult

_MAX_PLANNED = 1000
"""The most keys that a dry run lists in one cycle."""


class DryRun:
    """One cycle's plan. It counts every key as planned and unexamined, and lists the first."""

    def __init__(self, ctx: ScanContext, action: str) -> None:
        self._ctx = ctx
        self._action = action
        self._room = _MAX_PLANNED

    def plan(self, keys: Sequence[bytes]) -> None:
        listed = keys[: self._room]
        self._room -= len(listed)
        partition = self._ctx.partition
        planned = [Planned(partition=partition, action=self._action, target=key) for key in listed]
        self._ctx.record(
            ScanResult(planned=planned, unexamined=len(keys)),
            planned=len(keys),
            unlisted=len(keys) - len(listed),
        )
