"""Carrying one sorted set's claims and settlements to the server, so that no outage loses one."""

import collections
import math

from ffscan._deadlines.claims import Settlement
from ffscan._deadlines.lease_store import BURIED, UPDATES_PER_CALL, Claimed, LeaseStore
from ffscan._errors import ServerError
from ffscan._runner.context import ScanContext
from ffscan._runner.results import ScanResult
from ffscan._text import log, printable


class Courier:
    """Keeps what the server has yet to confirm, and counts and logs what it has confirmed."""

    def __init__(self, ctx: ScanContext, store: LeaseStore, scanner_name: str) -> None:
        self.unsent: list[Settlement] = []
        self.unanswered: dict[bytes, int] = {}
        """The tokens of claims whose reply never came, each with a server time before it."""
        self._ctx = ctx
        self._store = store
        self._name = scanner_name

    async def claim(self, token: bytes, count: int, cutoff_ms: float) -> tuple[list[Claimed], int]:
        """The claims, and how many members became dead letters instead.

        If the reply is lost or this is cancelled, the next `flush` releases whatever was claimed.
        """
        since_ms = self._store.now_ms
        try:
            claims, buried = await self._store.claim(token, count, cutoff_ms)
        except BaseException as error:
            if not isinstance(error, ServerError) or error.may_have_run:
                self.unanswered[token] = since_ms
            raise
        for member, why in buried:
            self._note_dead_letter(member, why)
        return claims, len(buried)

    async def flush(self) -> None:
        """Send all that waits, and keep what fails. Calls must not overlap."""
        for token, since_ms in list(self.unanswered.items()):
            await self._store.abandon(token, since_ms)
            del self.unanswered[token]
        for _ in range(math.ceil(len(self.unsent) / UPDATES_PER_CALL)):
            sent = self.unsent[:UPDATES_PER_CALL]
            verdicts = await self._store.update([each.update for each in sent])
            del self.unsent[: len(sent)]
            outcomes = collections.Counter([each.outcome for each in sent if each.outcome])
            self._ctx.record(ScanResult(outcomes=outcomes))
            for each, verdict in zip(sent, verdicts, strict=True):
                if verdict == BURIED:
                    self._note_dead_letter(each.update.member, each.error or "")

    def _note_dead_letter(self, member: bytes, why: str) -> None:
        self._ctx.record(dead=1)
        line = "%s: %s in partition %d is now a dead letter: %s"
        words = self._name, printable(member[:200]), self._ctx.partition, why
        log.warning(line, *words, extra={"scanner": self._name})


async def report_error(error: Exception) -> None:
    """As a task, this puts `error` into the partition's next report."""
    raise error.with_traceback(None)
