"""The close look at a suspect: one atomic read, the findings that follow, and their repair."""

import importlib.resources
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from ffscan._errors import Error, NodeError
from ffscan._flowfabric import rules
from ffscan._flowfabric.layout import ALL_EXECUTIONS, Keys
from ffscan._flowfabric.rules import Core, Problem, Snapshot, Suspension
from ffscan._flowfabric.tenancy import Tenancy
from ffscan._io.connection import Command
from ffscan._runner.context import ScanContext
from ffscan._runner.results import Finding, Planned, ScanResult
from ffscan._text import log, printable

_SCRIPT = importlib.resources.files(__package__).joinpath("repair.lua").read_bytes()
_TRIES = 10


@attrs.define
class Ledger:
    """What the partitions of one cycle have reported, and how much they may still repair."""

    repairs_left: int
    said: set[tuple[int, str, bytes | None, bytes | None]] = attrs.field(factory=set)
    capped: bool = False
    failures: dict[int, Exception] = attrs.field(factory=dict)
    """Why a partition's repairs failed, by the task that ran into it."""


@attrs.frozen
class Examiner:
    ctx: ScanContext
    partition: int
    keys: Keys
    tenancy: Tenancy
    ledger: Ledger
    repair: bool

    async def examine(self, id: bytes, seen_in: Collection[bytes], *, waited: bool) -> bool:
        """Report, and perhaps repair, whatever is wrong with one execution.

        Returns false if it has no core and has not `waited`: retention deletes in steps.
        """
        indexes = {*seen_in, *rules.DEADLINE_INDEXES} - {ALL_EXECUTIONS}
        for _ in range(_TRIES):
            order = sorted(indexes)
            reads = self._reads(id, order)
            replies = (await self.ctx.client._router.transact(self.keys.tag, reads)).checked(
                NodeError
            )
            exists, core, suspension, listed, *scores = replies
            tag = scores.pop() if self.tenancy.instance_tag else None
            readable = exists and not isinstance(core, Exception)
            if self.tenancy._filtered and (not readable or isinstance(tag, Exception)):
                if self._is_news("unattributed", id, None):
                    self.ctx.record(unattributed=1)
                return True
            if readable and not self.tenancy._owns(Core(*core).namespace, tag):
                return True
            if not exists and not waited:
                return False
            if exists and not readable:
                self.report(id, Problem("unknown_state", None, "the core is not a hash"))
                return True
            if exists and not rules.indexes_to_read(Core(*core)) <= indexes:
                indexes |= rules.indexes_to_read(Core(*core))
                continue
            snapshot = Snapshot(
                core=Core(*core) if exists else None,
                suspension=Suspension()
                if isinstance(suspension, Exception)
                else Suspension(*suspension),
                listed=None if isinstance(listed, Exception) else bool(listed),
                scores={
                    index: score and float(score)
                    for index, score in zip(order, scores, strict=True)
                    if not isinstance(score, Exception)
                },
            )
            if await self._settle(id, rules.diagnose(snapshot), reads, replies):
                return True
        raise Error(f"{printable(id)} changes too fast to be repaired; the next cycle tries again")

    def report(self, id: bytes | None, problem: Problem, *, repaired: bool = False) -> None:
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
        if not self.repair or not problem.fix or id is None:
            return
        change = printable(" ".join([problem.fix[0], finding.key, *problem.fix[1:]]))
        if repaired:
            self.ctx.record(repaired=1)
            log.info(
                "repaired %s: %s %s (%s)", problem.kind, change, printable(id), _before(problem)
            )
        elif self.ctx.dry_run and self.ledger.repairs_left:
            self.ledger.repairs_left -= 1
            planned = Planned(partition=self.partition, action=change, target=id)
            self.ctx.record(ScanResult(planned=[planned]), planned=1)
        elif self.ctx.partition not in self.ledger.failures:
            self.ctx.record(capped=1)
            if not self.ledger.capped:
                self.ledger.capped = True
                log.warning("repairs stop for this cycle at max_repairs; the rest is only reported")

    async def _settle(
        self, id: bytes, problems: list[Problem], reads: list[Command], replies: list[Any]
    ) -> bool:
        """Repair as much as is allowed, and report it all. False if the execution has changed."""
        allowed = self.ledger.repairs_left if self.repair and not self.ctx.dry_run else 0
        if self.ctx.partition in self.ledger.failures:
            allowed = 0
        chosen = [problem for problem in problems if problem.fix][:allowed]
        if chosen:
            self.ledger.repairs_left -= len(chosen)
            writes: list[Command] = [
                (p.fix[0], self.keys.index(p.where or b""), *p.fix[1:], id) for p in chosen
            ]
            call = _script_call(reads, replies, writes)
            answer = await self.ctx.client._router.evaluate(self.keys.tag, _SCRIPT, [call])
            if answer.values != [1]:
                self.ledger.repairs_left += len(chosen)
                if not isinstance(error := answer.values[0], Exception):
                    return False
                # The audit goes on, and fails at its end: what is wrong is still worth knowing.
                self.ledger.failures[self.ctx.partition], chosen = error, []
        for problem in problems:
            self.report(id, problem, repaired=problem in chosen)
        return True

    def _reads(self, id: bytes, indexes: Sequence[bytes]) -> list[Command]:
        keys, tag = self.keys, self.tenancy.instance_tag
        return [
            ("EXISTS", keys.core(id)),
            ("HMGET", keys.core(id), *Core._fields),
            ("HMGET", keys.suspension(id), *Suspension._fields),
            ("SISMEMBER", keys.index(ALL_EXECUTIONS), id),
            *(("ZSCORE", keys.index(index), id) for index in indexes),
            *([("HGET", keys.tags(id), tag[0])] if tag else []),
        ]

    def _is_news(self, kind: str, id: bytes | None, index: bytes | None) -> bool:
        """An execution is met once per index that it is in, and a cursor may repeat it."""
        entry = self.partition, kind, id, index
        news = entry not in self.ledger.said
        self.ledger.said.add(entry)
        return news


def _before(problem: Problem) -> str:
    if problem.kind in ("missing_entry", "unlisted"):
        return "was absent"
    return "had " + problem.detail.partition(",")[0] if problem.detail else "was listed"


def _script_call(
    reads: Sequence[Command], replies: list[Any], writes: Sequence[Command]
) -> Command:
    keys = list(dict.fromkeys(command[1] for command in (*reads, *writes)))
    call = [len(keys), *keys, _encode(replies), len(reads)]
    for name, key, *args in (*reads, *writes):
        call += [len(args), name, keys.index(key) + 1, *args]
    return call


def _encode(reply: Any) -> bytes:
    """The twin of `encode` in the script."""
    if isinstance(reply, list):
        return b"".join(map(_encode, reply))
    if reply is None or isinstance(reply, Exception):
        return b"-" if reply is None else b"!"
    text = reply if isinstance(reply, bytes) else b"%d" % reply
    return b"%d:%s" % (len(text), text)
