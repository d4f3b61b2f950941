"""The second half of the protocol: after the grace, look a last time and close the entry."""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import attrs
import trio

from ffscan._errors import Error, ServerError
from ffscan._jobs.backup.file import BackupFile
from ffscan._jobs.backup.members import save_members
from ffscan._jobs.prune.entry import Entry
from ffscan._jobs.prune.journal import MEMBERS_PER_CALL
from ffscan._jobs.prune.target import References
from ffscan._jobs.prune.waiting import Agenda, Held
from ffscan._jobs.prune.workshop import MAX_LOAD, MEMBERS_PER_LOOK, PAUSE, Removals, Workshop
from ffscan._keyspace.presence import Sighting, glance
from ffscan._text import log, plural, printable
from ffscan.state import SlotSet, key_slot

_BRIEFLY = 1.0
"""Seconds that a job which is ending early waits for a node to answer."""


class Verdict(NamedTuple):
    """What the last look means for one entry."""

    returning: Entry
    """All that are live or unknown. A failover may have undone an earlier put-back of them."""
    removed: Entry
    unknown: References


def verdict_on(entry: Entry, named: References, seen: Sighting, back: Collection[bytes]) -> Verdict:
    """`back` are the members that were put back earlier."""
    unknown = named.naming(seen.unknown)
    staying = {*named.naming(seen.present).members, *unknown.members}
    return Verdict(entry.only(staying), entry.without(staying.union(back)), unknown)


@attrs.define
class Finisher:
    """Holds every entry that this job is to close, whether it wrote or found it."""

    shop: Workshop
    file: BackupFile | None
    _held: dict[bytes, Held] = attrs.field(factory=dict)
    _agenda: Agenda[Held] = attrs.field(factory=Agenda)

    def hold(self, held: Held, grace: float) -> None:
        self._held[held.id] = held
        self.shop.begin(held.batch, held.size)
        self._agenda.add(held, held.count, grace)

    async def keep_finishing(self) -> None:
        while True:
            await self._finish(await self._agenda.take(MEMBERS_PER_LOOK))

    async def adopt(self, slots: SlotSet, grace: float) -> None:
        """Take on the entries in the journals of these slots.

        Their age is not known, so each gets a whole grace. If their own run is still alive, both
        finish them, which does no harm.
        """
        journal = self.shop.journal
        for name in await journal.names_in_use(self.shop.presence, slots):
            async with contextlib.aclosing(journal.read(name)) as entries:
                async for id, packed in entries:
                    if id not in self._held:
                        await self._adopt(id, packed, name, grace)

    async def undo(self) -> None:
        """Put back all that is still out. What cannot be is left to the next run."""
        silent: set[str] = set()
        for call in self.shop.journal.calls(list(self._held.values()), _about, MEMBERS_PER_CALL):
            node = self.shop.client.node_for(call[0].index)
            if node in silent:
                continue
            silent.add(node)
            with trio.move_on_after(_BRIEFLY, shield=True), contextlib.suppress(Error):
                closed, _ = await self._close({each: Entry.unpack(each.packed) for each in call})
                silent.remove(node)
                for each in closed:
                    del self._held[each.id]
                    self.shop.ledger.put_back += each.count
                    self.shop.ledger.spent -= 0 if each.is_adopted else each.count
        if left := sum(each.count for each in self._held.values()):
            log.warning(
                "%s may be out of their indexes; the next prune puts back those whose keys exist",
                plural(left, "member"),
            )

    async def _adopt(self, id: bytes, packed: bytes, journal: bytes, grace: float) -> None:
        shop = self.shop
        try:
            entry = Entry.unpack(packed)
        except ValueError:
            raise ServerError(
                f"{printable(journal)} holds an entry that this version of ffscan cannot read; "
                "upgrade, or let the version that wrote it prune again"
            ) from None
        held = Held(id, entry.index, packed, len(entry.members), shop.ledger.batch, is_adopted=True)
        self.hold(held, max(grace, entry.grace_ms / 1000))
        named = entry.references()
        seen = await glance(shop.client, named.keys, expects_none=True)
        if live := frozenset(named.naming(seen.present).members):
            held.returned |= live
            await shop.journal.put_back([entry.only(live)])
        await shop.load.wait_until_within(MAX_LOAD)

    async def _finish(self, due: list[Held]) -> None:
        shop = self.shop
        entries = [Entry.unpack(each.packed) for each in due]
        named = [each.references() for each in entries]
        keys = [key for each in named for key in each.keys]
        seen = await shop.presence.look(keys, expects_none=True)
        verdicts = {
            held: verdict_on(entry, references, seen, held.returned)
            for held, entry, references in zip(due, entries, named, strict=True)
        }
        if self.file:
            removals = [each.removed.removal() for each in verdicts.values()]
            await save_members(self.file, shop.client.parts.nodes.endpoint.db, removals)

        def about(held: Held) -> tuple[bytes, int]:
            return held.index, len(verdicts[held].returning.members)

        self.shop.load.add(1)  # The job must not end between a release and its report.
        for call in shop.journal.calls(due, about, MEMBERS_PER_CALL):
            removed: Removals = []
            closed, found = await self._close({each: verdicts[each].returning for each in call})
            for held in call:
                if held in closed:
                    removed += self._settle(held, verdicts[held], was_there=held.id in found)
                else:
                    self._postpone(held, verdicts[held])
            await shop.report(removed)
        self.shop.load.drop(1)

    async def _close(self, returning: dict[Held, Entry]) -> tuple[set[Held], set[bytes]]:
        """Returns the entries that are closed, and the ids of those that were still there.

        In a slot that is migrating, members are put back and their entry has to stay.
        """
        migrating = self.shop.presence.migrating
        staying = {
            held: entry
            for held, entry in returning.items()
            if entry.members and key_slot(held.index) in migrating
        }
        await self.shop.journal.put_back(list(staying.values()))
        closing = {held.id: entry for held, entry in returning.items() if held not in staying}
        return returning.keys() - staying.keys(), await self.shop.journal.close(closing)

    def _postpone(self, held: Held, verdict: Verdict) -> None:
        now = trio.current_time()
        held.returned |= frozenset(verdict.returning.members)
        held.deadline = min(held.deadline, now + self.shop.patience)
        if now < held.deadline:
            self._agenda.add(held, held.count, PAUSE)
        else:
            self.shop.give_up(held.index)
            self._release(held)

    def _settle(self, held: Held, verdict: Verdict, *, was_there: bool) -> Removals:
        shop, removed = self.shop, verdict.removed.members
        returned = held.count - len(removed)
        if not held.is_adopted:
            shop.ledger.spent -= returned
            # Those that were put back earlier may have been so for want of an answer.
            back = held.returned.difference(verdict.returning.members)
            again = Entry.unpack(held.packed).only(back).references() if back else None
            for unsure in filter(None, [verdict.unknown, again]):
                shop.doubt(unsure, held.batch, held.deadline)
        elif verdict.unknown:
            shop.give_up(held.index)
        self._release(held)
        if held.is_adopted and not was_there:
            return []  # The run that wrote it has finished it, and reports it.
        shop.ledger.removed += len(removed)
        shop.ledger.put_back += returned
        return [(held.index, removed)] if removed else []

    def _release(self, held: Held) -> None:
        del self._held[held.id]
        self.shop.end(held.batch, held.size)


def _about(held: Held) -> tuple[bytes, int]:
    return held.index, held.count
