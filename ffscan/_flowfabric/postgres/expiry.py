"""Timing out a batch of suspensions, inside one transaction."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from ffscan._flowfabric.expiry import CLEANED, FOREIGN, action_of
from ffscan._flowfabric.postgres import sql
from ffscan.deadlines import GONE, EntryResult, EntryStatus

if TYPE_CHECKING:
    from ffscan._io.postgres.session import Query

LOCKED = EntryResult("locked", EntryStatus.WAITING)
_ENDINGS = {"fail": "failed", "cancel": "cancelled", "expire": "expired"}
_EVENTS = {**_ENDINGS, "auto_resume": "resumable"}
_RESULTS = {
    **{action: EntryResult(outcome) for action, outcome in _ENDINGS.items()},
    "auto_resume": EntryResult("resumed"),
    "escalate": EntryResult("escalated"),
    "clean": CLEANED,
}

Homes = Mapping[UUID, int]
"""The executions of a batch, each with its partition."""


class SuspensionRow(NamedTuple):
    now_ms: int
    behavior: str | None
    takes_signal: bool | None


class CoreRow(NamedTuple):
    ours: bool
    phase: str | None = None
    takes_message: bool | None = None
    attempt: int | None = None
    flow: UUID | None = None
    namespace: str | None = None


def decide(suspension: SuspensionRow, core: CoreRow) -> str | EntryResult:
    """The action to take on a due row, or the result if there is none."""
    if not core.ours:
        return FOREIGN
    if core.phase != "suspended":
        return "clean"
    action = action_of(suspension.behavior)
    if action in _ENDINGS and not core.takes_message:
        return EntryResult(
            "malformed", EntryStatus.FAILED, "its core's raw_fields is not a JSON object"
        )
    if action == "auto_resume" and not suspension.takes_signal:
        return EntryResult(
            "malformed", EntryStatus.FAILED, "its member_map is not a JSON object of arrays"
        )
    return action


def preview(query: "Query", scope: Mapping[str, Any], homes: Homes) -> dict[UUID, EntryResult]:
    batch = _ExpiryTransaction(query, scope, homes, locks=False)
    batch.examine()
    return batch.results | {id: EntryResult.planned(action) for id, action in batch.actions.items()}


def expire(query: "Query", scope: Mapping[str, Any], homes: Homes) -> dict[UUID, EntryResult]:
    """FlowFabric's writers lock in several orders, so an execution with any lock taken is left."""
    batch = _ExpiryTransaction(query, scope, homes, locks=True)
    batch.examine()
    batch.lock_the_rest()
    batch.write()
    return batch.results | {id: _RESULTS[action] for id, action in batch.actions.items()}


class _ExpiryTransaction:
    """What one transaction has found out about its executions."""

    def __init__(
        self, query: "Query", scope: Mapping[str, Any], homes: Homes, *, locks: bool
    ) -> None:
        self.results = dict.fromkeys(homes, GONE)
        self.actions: dict[UUID, str] = {}
        self._query, self._scope, self._homes, self._locks = query, dict(scope), homes, locks
        self._cores: dict[UUID, CoreRow] = {}

    def examine(self) -> None:
        """Read the suspensions that are still due, and then their cores, and decide."""
        due = self._read(sql.SUSPENSIONS, self._homes)
        cores = self._read(sql.CORES, due)
        no_core = CoreRow(ours=self._scope["namespace"] is None and self._scope["tag"] is None)
        for id, row in due.items():
            if self.results[id] is LOCKED:
                continue
            suspension = SuspensionRow(*row)
            self._scope["now_ms"] = suspension.now_ms
            self._cores[id] = CoreRow(*cores[id]) if id in cores else no_core
            action = decide(suspension, self._cores[id])
            if isinstance(action, str):
                self.actions[id] = action
            else:
                self.results[id] = action

    def lock_the_rest(self) -> None:
        self._read(sql.ATTEMPTS, self._those(*_ENDINGS))
        self._leave(self._ask(sql.LOCK_WAITPOINTS, self._those(*_EVENTS)))

    def write(self) -> None:
        for statements, ids in [
            (sql.CLEAN, self._those("clean")),
            (sql.ESCALATE, self._those("escalate")),
            (sql.RESUME, self._those("auto_resume")),
            (sql.END, self._those(*_ENDINGS)),
            # Events are read by rising id, so they come last, right before the commit.
            ([sql.ANNOUNCE], self._those(*_EVENTS)),
        ]:
            for statement in statements:
                self._ask(statement, ids)

    def _those(self, *wanted: str) -> list[UUID]:
        return [id for id, action in self.actions.items() if action in wanted]

    def _read(self, select: str, ids: Collection[UUID]) -> dict[UUID, list[Any]]:
        """Each execution's row, if it has one and no one else has locked it."""
        if not self._locks:
            return self._ask(select, ids)
        rows = self._ask(select + sql.LOCKING, ids)
        # A row that was skipped must not pass for absent.
        self._leave(self._ask(select, [id for id in ids if id not in rows]))
        return rows

    def _leave(self, locked: Collection[UUID]) -> None:
        for id in locked:
            self.results[id] = LOCKED
            self.actions.pop(id, None)

    def _ask(self, statement: str, ids: Collection[UUID]) -> dict[UUID, list[Any]]:
        if not ids:
            return {}
        homes = [self._homes[id] for id in ids]
        known: dict[str, Any] = {"ids": list(ids), "homes": homes, "partitions": sorted(set(homes))}
        if self.actions:
            actions, cores = [self.actions[id] for id in ids], [self._cores[id] for id in ids]
            known |= {
                "actions": actions,
                "outcomes": [_EVENTS.get(action) for action in actions],
                "attempts": [core.attempt for core in cores],
                "flows": [core.flow for core in cores],
                "namespaces": [core.namespace for core in cores],
            }
        return {id: rest for id, *rest in self._query(statement, self._scope | known)}
