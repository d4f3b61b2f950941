"""The second half of the protocol: after the grace, look a last time and close the entry."""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import attrs
import trio

from ffscan._errors import Error, ServerError
from ffscan._jobs.backup.file import BackupFile
from ffscan._jobs.backup.members import save_members
from ffscan._jobs.prune.entry import JournalEntry
from ffscan._jobs.prune.journal import MEMBERS_PER_CALL
from ffscan._jobs.prune.target import References
from ffscan._jobs.prune.waiting import Agenda, HeldEntry
from ffscan._jobs.prune.workshop import MAX_LOAD, MEMBERS_PER_LOOK, PAUSE, Removals, Workshop
from ffscan._keyspace.presence import Sighting, glance
from ffscan._keyspace.writer import outlasting_cancellation
from ffscan._text import log, plural, printable
from ffscan.state import SlotSet, key_slot

_BYTES_PER_MEMBER = 256
_BRIEFLY = 1.0
"""Seconds that a job which is ending early waits for a node to answer."""


class LastLook(NamedTuple):
    """What the last look means for one entry."""

    returning: JournalEntry
    """All that are live or unknown. A failover may have undone an earlier put-back of them."""
    removed: JournalEntry
    unknown: References


def verdict_on(
    entry: JournalEntry, named: References, seen: Sighting, back: Collection[bytes]
) -> LastLook:
    """`back` are the members that were put back earlier."""
    unknown = named.naming(seen.unknown)
    staying = {*named.naming(seen.present).members, *unknown.members}
    return LastLook(entry.only(staying), entry.without(staying.union(back)), unknown)


@attrs.define
class Finisher:
    """Holds every entry that this job is to close, whether it wrote or found it."""

    shop: Workshop
    file: BackupFile | None
    _held: dict[bytes, HeldEntry] = attrs.field(factory=dict)
    _agenda: Agenda[HeldEntry] = attrs.field(factory=Agenda)

    def hold(self, held: HeldEntry, grace: float) -> None:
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
                entries = {each.id: JournalEntry.unpack(each.packed) for each in call}
                split = {id: each for id, each in entries.items() if self._is_split(each)}
                await self.shop.journal.put_back(list(split.values()))
                await self.shop.journal.close({id: entries[id] for id in entries.keys() - split})
                silent.remove(node)
                for held in call:
                    del self._held[held.id]
                    self.shop.ledger.put_back += held.count
                    self.shop.ledger.spent -= 0 if held.is_adopted else held.count
        if left := sum(each.count for each in self._held.values()):
            log.warning(
                "%s may be out of their indexes; the next prune puts back those whose keys exist",
                plural(left, "member"),
            )

    async def _adopt(self, id: bytes, packed: bytes, journal: bytes, grace: float) -> None:
        shop = self.shop
        try:
            entry = JournalEntry.unpack(packed)
        except ValueError:
            raise ServerError(
                f"{printable(journal)} holds an entry that this version of ffscan cannot read; "
                "upgrade, or let the version that wrote it prune again"
            ) from None
        held = HeldEntry(
            id, entry.index, packed, len(entry.members), shop.ledger.batch, is_adopted=True
        )
        self.hold(held, max(grace, entry.grace_ms / 1000))
        named = entry.references()
        seen = await glance(shop.client, named.keys, expects_none=True)
        if live := frozenset(named.naming(seen.present).members):
            held.returned |= live
            await shop.journal.put_back([entry.only(live)])
        await shop.load.wait_until_within(MAX_LOAD)

    async def _finish(self, due: list[HeldEntry]) -> None:
        shop = self.shop
        entries = [JournalEntry.unpack(each.packed) for each in due]
        named = [each.references() for each in entries]
        keys = [key for each in named for key in each.keys]
        seen = await shop.presence.look(keys, expects_none=True)
        verdicts = {
            held: verdict_on(entry, references, seen, held.returned)
            for held, entry, references in zip(due, entries, named, strict=True)
        }
        for held, (returning, _, unknown) in list(verdicts.items()):
            if held.is_adopted and unknown and trio.current_time() < held.deadline:
                # This job may not select their index, so it could not take them out again.
                returning = returning.without(set(unknown.members))
            elif not self._is_split(returning):
                continue
            await self._postpone(held, returning)
            del verdicts[held]
        if self.file:
            removals = [each.removed.removal() for each in verdicts.values()]
            await save_members(self.file, shop.client.parts.nodes.endpoint.db, removals)

        def about(held: HeldEntry) -> tuple[bytes, int]:
            return held.index, len(verdicts[held].returning.members)

        shop.load.add(1)  # The job must not end between a release and its report.
        for call in shop.journal.calls(verdicts, about, MEMBERS_PER_CALL):
            async with outlasting_cancellation():
                found = await shop.journal.close(
                    {each.id: verdicts[each].returning for each in call}
                )
                removed: Removals = []
                for held in call:
                    removed += self._settle(held, verdicts[held], was_there=held.id in found)
                await shop.report(removed)
        shop.load.drop(1)

    def _is_split(self, entry: JournalEntry) -> bool:
        """Whether members must go back, while their index and its journal may be on two nodes."""
        return bool(entry.members) and key_slot(entry.index) in self.shop.presence.migrating

    async def _postpone(self, held: HeldEntry, returning: JournalEntry) -> None:
        """Put these back, and keep the entry. Once the patience is over, the next run has it."""
        now = trio.current_time()
        if returning.members:
            await self.shop.journal.put_back([returning])
            held.returned |= frozenset(returning.members)
        if now >= held.deadline:
            self.shop.give_up(held.index)
            self._release(held)
        else:
            held.deadline = min(held.deadline, now + self.shop.patience)
            self._agenda.add(held, held.count, PAUSE)

    def _settle(self, held: HeldEntry, verdict: LastLook, *, was_there: bool) -> Removals:
        shop, removed = self.shop, verdict.removed.members
        returned = held.count - len(removed)
        if not held.is_adopted:
            shop.ledger.spent -= returned
            # Those that were put back earlier may have been so for want of an answer.
            back = held.returned.difference(verdict.returning.members)
            again = JournalEntry.unpack(held.packed).only(back).references() if back else None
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

    def _release(self, held: HeldEntry) -> None:
        del self._held[held.id]
        self.shop.end(held.batch, held.size)


def _about(held: HeldEntry) -> tuple[bytes, int]:
    """Members with long values count as several, so that no call is very large."""
    return held.index, max(held.count, held.length // _BYTES_PER_MEMBER)
