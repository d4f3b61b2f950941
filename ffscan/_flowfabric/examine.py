"""The close look at a suspect: one atomic read, the findings that follow, and their repair."""

import importlib.resources
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from ffscan._errors import Error, NodeError
from ffscan._findings import Finding
from ffscan._flowfabric import rules
from ffscan._flowfabric.layout import ALL_EXECUTIONS, Command, Keys
from ffscan._flowfabric.rules import Core, Problem, Snapshot, Suspension
from ffscan._flowfabric.tenancy import Tenant
from ffscan._runner.context import ScanContext
from ffscan._runner.results import Planned, ScanResult
from ffscan._text import log, printable

_SCRIPT = importlib.resources.files(__package__).joinpath("repair.lua").read_bytes()
_MAX_READS = 10
"""How often a suspect is read in one go, when it keeps changing between the read and the repair."""


@attrs.define
class CycleState:
    """What all partitions share in one cycle: the findings so far, and the cap on repairs."""

    repairs_left: int
    reported: set[tuple[int, str, bytes | None, bytes | None]] = attrs.field(factory=set)
    """The partition, kind, execution and index of each finding."""
    warned_of_cap: bool = False
    repair_errors: dict[int, Exception] = attrs.field(factory=dict)
    """Why a repair failed, by the `ctx.partition` of the visit that met the error."""


@attrs.frozen(kw_only=True)
class Examiner:
    """Examines the suspects of one partition."""

    ctx: ScanContext
    partition: int
    """Where the executions lie. The visit of partition -1 examines those of other partitions."""
    keys: Keys
    tenant: Tenant
    cycle: CycleState
    repair: bool

    async def examine(self, id: bytes, seen_in: Collection[bytes], *, waited: bool) -> bool:
        """Report, and perhaps repair, whatever is wrong with one execution.

        Returns false if it has no core and the caller has not `waited`. Retention deletes an
        execution in steps, so the caller must ask again a little later.
        """
        indexes = {*seen_in, *rules.DEADLINE_INDEXES} - {ALL_EXECUTIONS}
        for _ in range(_MAX_READS):
            order = sorted(indexes)
            reads = self._reads(id, order)
            answer = await self.ctx.client.batch(reads, key=self.keys.tag, atomic=True)
            replies = answer.checked(NodeError)
            exists, fields, suspension, listed, *scores = replies
            tag = scores.pop() if self.tenant.tag_key else None
            core = Core(*fields) if exists and not isinstance(fields, Exception) else None

            if not self.tenant.is_everyone and (core is None or isinstance(tag, Exception)):
                if self._is_news("unattributed", id, None):
                    self.ctx.record(unattributed=1)
                return True
            if core is None:
                if exists:
                    self.report(id, Problem("unknown_state", None, "the core is not a hash"))
                    return True
                if not waited:
                    return False
            elif not self.tenant.owns(core.namespace, tag):
                return True
            elif not rules.indexes_to_read(core) <= indexes:
                # Only the core says which lanes matter, and all must be read at one instant.
                indexes |= rules.indexes_to_read(core)
                continue

            snapshot = _snapshot(core, suspension, listed, dict(zip(order, scores, strict=True)))
            if await self._repair_and_report(id, rules.diagnose(snapshot), reads, replies):
                return True
        raise Error(f"{printable(id)} changes too fast to be repaired; the next cycle tries again")

    def report(self, id: bytes | None, problem: Problem, *, repaired: bool = False) -> None:
        """Record a finding, once a cycle. `id` is None for a problem with a whole index."""
        if not self._is_news(problem.kind, id, problem.where) and not repaired:
            return
        key = self.keys.index(problem.where) if problem.where else self.keys.core(id or b"")
        finding = Finding(
            kind=problem.kind,
            partition=self.partition,
            execution_id=None if id is None else id.decode(errors="backslashreplace"),
            key=key.decode(errors="backslashreplace"),
            detail=problem.detail,
            repaired=repaired,
        )
        self.ctx.record(ScanResult(findings=[finding]), **{problem.kind: 1})
        if self.repair and problem.fix and id is not None:
            self._record_repair(id, problem, finding)

    def _record_repair(self, id: bytes, problem: Problem, finding: Finding) -> None:
        """Count a repair that was asked for as made, planned or capped."""
        command, *score = problem.fix
        change = printable(" ".join([command, finding.key, *score]))
        if finding.repaired:
            self.ctx.record(repaired=1)
            before = _describe_before(problem)
            log.info("repaired %s: %s %s (%s)", problem.kind, change, printable(id), before)
        elif self.ctx.dry_run and self.cycle.repairs_left:
            self.cycle.repairs_left -= 1
            planned = Planned(partition=self.partition, action=change, target=id)
            self.ctx.record(ScanResult(planned=[planned]), planned=1)
        elif self.ctx.partition not in self.cycle.repair_errors:
            self.ctx.record(capped=1)
            if not self.cycle.warned_of_cap:
                self.cycle.warned_of_cap = True
                log.warning("repairs stop for this cycle at max_repairs; the rest is only reported")

    async def _repair_and_report(
        self, id: bytes, problems: list[Problem], reads: list[Command], replies: list[Any]
    ) -> bool:
        """Repair as much as is allowed, and report it all. False if the execution has changed."""
        fixable = [problem for problem in problems if problem.fix]
        chosen = fixable[: self._repairs_allowed()]
        if chosen:
            # Take them from the cap before the write, as other tasks run while it is under way.
            self.cycle.repairs_left -= len(chosen)
            call = _script_call(reads, replies, [self._write(id, each) for each in chosen])
            (reply,) = await self.ctx.client.eval_many(_SCRIPT, [call], repeatable=True)
            if reply != 1:
                self.cycle.repairs_left += len(chosen)
                if not isinstance(reply, Exception):
                    return False
                # The audit goes on, and fails at its end: what is wrong is still worth knowing.
                self.cycle.repair_errors[self.ctx.partition] = reply
                chosen = []
        for problem in problems:
            self.report(id, problem, repaired=problem in chosen)
        return True

    def _repairs_allowed(self) -> int:
        if not self.repair or self.ctx.dry_run or self.ctx.partition in self.cycle.repair_errors:
            return 0
        return self.cycle.repairs_left

    def _reads(self, id: bytes, indexes: Sequence[bytes]) -> list[Command]:
        keys = self.keys
        reads: list[Command] = [
            ("EXISTS", keys.core(id)),
            ("HMGET", keys.core(id), *Core._fields),
            ("HMGET", keys.suspension(id), *Suspension._fields),
            ("SISMEMBER", keys.index(ALL_EXECUTIONS), id),
            *(("ZSCORE", keys.index(index), id) for index in indexes),
        ]
        if self.tenant.tag_key:
            reads.append(("HGET", keys.tags(id), self.tenant.tag_key))
        return reads

    def _write(self, id: bytes, problem: Problem) -> Command:
        command, *score = problem.fix
        return command, self.keys.index(problem.where or b""), *score, id

    def _is_news(self, kind: str, id: bytes | None, index: bytes | None) -> bool:
        """An execution is met once per index that it is in, and a cursor may repeat it."""
        finding = self.partition, kind, id, index
        news = finding not in self.cycle.reported
        self.cycle.reported.add(finding)
        return news


def _snapshot(
    core: Core | None, suspension: Any, listed: Any, scores: Mapping[bytes, Any]
) -> Snapshot:
    """Parse the replies, among which an error stands for a key of the wrong type."""
    return Snapshot(
        core=core,
        suspension=Suspension() if isinstance(suspension, Exception) else Suspension(*suspension),
        listed=None if isinstance(listed, Exception) else bool(listed),
        scores={
            index: None if score is None else float(score)
            for index, score in scores.items()
            if not isinstance(score, Exception)
        },
    )


def _describe_before(problem: Problem) -> str:
    """What a repair has replaced, so that it can be undone from the log."""
    if problem.old_score is not None:
        return f"had score {rules.score_text(problem.old_score)}"
    return "was listed" if problem.kind == "missing_core" else "was absent"


def _script_call(
    reads: Sequence[Command], replies: list[Any], writes: Sequence[Command]
) -> tuple[list[Any], list[Any]]:
    """The keys and the arguments for repair.lua, whose opening comment gives their form."""
    commands = [*reads, *writes]
    keys = list(dict.fromkeys(command[1] for command in commands))
    arguments: list[Any] = [_encode(replies), len(reads)]
    for name, key, *rest in commands:
        arguments += [len(rest), name, keys.index(key) + 1, *rest]
    return keys, arguments


def _encode(reply: Any) -> bytes:
    """The twin of `encode` in repair.lua."""
    if isinstance(reply, list):
        return b"".join(map(_encode, reply))
    if reply is None:
        return b"-"
    if isinstance(reply, Exception):
        return b"!"
    text = reply if isinstance(reply, bytes) else b"%d" % reply
    return b"%d:%s" % (len(text), text)
