"""What the two halves of a prune share: `Remover` takes members out, and `Finisher` decides."""

from collections.abc import Awaitable, Callable

import attrs
import trio

from ffscan._io.client import Client
from ffscan._jobs.prune.journal import Journals
from ffscan._jobs.prune.ledger import Ledger
from ffscan._jobs.prune.target import References
from ffscan._jobs.prune.waiting import Agenda, Load, Suspects
from ffscan._keyspace.presence import Presence
from ffscan._scan.notices import Notices

MEMBERS_PER_LOOK = 10_000
"""One survey serves so many."""
MAX_LOAD = 22_000_000
"""No more is read while so many bytes are put off. That bounds the journals too."""
PAUSE = 0.2
"""Seconds before another try at what a migration or a failover was in the way of."""

Removals = list[tuple[bytes, list[bytes]]]


@attrs.frozen(kw_only=True)
class Workshop:
    client: Client
    patience: float
    presence: Presence
    journal: Journals
    ledger: Ledger
    report: Callable[[Removals], Awaitable[None]]
    load: Load = attrs.field(factory=Load)
    doubted: Agenda[Suspects] = attrs.field(factory=Agenda)
    notices: Notices = attrs.field(factory=Notices)

    def begin(self, batch: int, size: int) -> None:
        self.ledger.begin_work(batch)
        self.load.add(size)

    def end(self, batch: int, size: int) -> None:
        self.ledger.end_work(batch)
        self.load.drop(size)

    def doubt(self, references: References, batch: int, deadline: float) -> None:
        """Have these members looked at again, while there is patience left for them."""
        if not references:
            return
        now = trio.current_time()
        if now >= deadline:
            self.give_up(references.index)
            return
        again = Suspects(references, batch, min(deadline, now + self.patience))
        self.begin(batch, again.size)
        self.doubted.add(again, len(references), PAUSE)

    def give_up(self, index: bytes) -> None:
        self.ledger.leave_gaps([index])
        self.notices.warn_once(
            "unsettled",
            "some slots have not settled, so dead members may be left; finish their migration or "
            "failover, and run the job again",
        )
