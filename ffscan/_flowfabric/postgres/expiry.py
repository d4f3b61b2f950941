"""Timing out a batch of one partition's suspensions, inside one transaction."""

from collections.abc import Mapping, Sequence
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


class SuspensionRow(NamedTuple):
    id: UUID
    now_ms: int
    ours: bool
    phase: str | None
    behavior: str | None
    takes_message: bool | None
    takes_signal: bool | None


def decide(facts: SuspensionRow) -> str | EntryResult:
    """The action to take on a due row, or the result if there is none."""
    if not facts.ours:
        return FOREIGN
    if facts.phase != "suspended":
        return "clean"
    action = action_of(facts.behavior)
    if action in _ENDINGS and not facts.takes_message:
        return EntryResult(
            "malformed", EntryStatus.FAILED, "its core's raw_fields is not a JSON object"
        )
    if action == "auto_resume" and not facts.takes_signal:
        return EntryResult(
            "malformed", EntryStatus.FAILED, "its member_map is not a JSON object of arrays"
        )
    return action


def preview(
    query: "Query", scope: Mapping[str, Any], ids: Sequence[UUID]
) -> dict[UUID, EntryResult]:
    results = dict.fromkeys(ids, GONE)
    for row in query(sql.FACTS, {**scope, "ids": list(ids)}):
        action = decide(facts := SuspensionRow(*row))
        results[facts.id] = EntryResult.planned(action) if isinstance(action, str) else action
    return results


def expire(
    query: "Query", scope: Mapping[str, Any], ids: Sequence[UUID]
) -> dict[UUID, EntryResult]:
    """FlowFabric's writers lock in several orders, so an execution with any lock taken is left."""
    results, actions = dict.fromkeys(ids, GONE), dict[UUID, str]()

    def ask(statement: str, ids: Sequence[UUID], **more: Any) -> list[tuple[Any, ...]]:
        return query(statement, {**scope, "ids": list(ids), **more}) if ids else []

    def lock(statement: str, ids: Sequence[UUID]) -> list[UUID]:
        """Returns the ids whose rows are now ours."""
        rows = ask(statement, ids)
        for id, taken in rows:
            if not taken:
                results[id] = LOCKED
                actions.pop(id, None)
        return [id for id, _ in rows if results[id] is not LOCKED]

    def those(*wanted: str) -> list[UUID]:
        return [id for id, action in actions.items() if action in wanted]

    due = lock(sql.LOCK_SUSPENSIONS, ids)
    lock(sql.LOCK_CORES, due)
    now_ms = None
    for row in ask(sql.FACTS, [id for id in due if results[id] is not LOCKED]):
        action, now_ms = decide(facts := SuspensionRow(*row)), facts.now_ms
        if isinstance(action, str):
            actions[facts.id] = action
        else:
            results[facts.id] = action
    lock(sql.LOCK_ATTEMPTS, those(*_ENDINGS))
    lock(sql.LOCK_WAITPOINTS, those(*_EVENTS))

    for statements, chosen in [
        (sql.CLEAN, those("clean")),
        (sql.ESCALATE, those("escalate")),
        (sql.RESUME, those("auto_resume")),
        (sql.END, those(*_ENDINGS)),
        # Events are read by rising id, so they come last, right before the commit.
        ([sql.ANNOUNCE], those(*_EVENTS)),
    ]:
        names = [actions[id] for id in chosen]
        for statement in statements:
            ask(
                statement,
                chosen,
                now_ms=now_ms,
                actions=names,
                outcomes=list(map(_EVENTS.get, names)),
            )
    return results | {id: _RESULTS[action] for id, action in actions.items()}
