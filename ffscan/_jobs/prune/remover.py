"""The first half of the protocol: look, move the dead members into the journal, and look again."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import trio

from ffscan._jobs.prune.entry import JournalEntry
from ffscan._jobs.prune.finisher import Finisher
from ffscan._jobs.prune.guard import FamilyGuard
from ffscan._jobs.prune.journal import Miss
from ffscan._jobs.prune.target import References
from ffscan._jobs.prune.waiting import HeldEntry, Suspects
from ffscan._jobs.prune.workshop import MAX_LOAD, MEMBERS_PER_LOOK, Workshop
from ffscan._keyspace.easing import Easing
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.presence import glance
from ffscan._keyspace.writer import outlasting_cancellation
from ffscan.state import key_slot
from ffscan.state._replies import expect

_LOOKS_AT_ONCE = 3
"""The servers work for one while the client works for another."""
_WRITES_AT_ONCE = 2
"""The server has the next call at hand when it ends one. A limit or a pace needs them in turn."""
_STEPS_PER_LOOK = 20
"""Under a pace, a look serves about a second of removals, so that it is not stale by then."""
_CALLS_PER_LIMIT = 100
"""A crash wastes one call's share of a limit."""


@attrs.define(kw_only=True)
class Remover:
    """Takes the members that the walk reads. Its work goes on in `nursery`."""

    shop: Workshop
    nursery: trio.Nursery
    guard: FamilyGuard
    finisher: Finisher | None
    """None in a dry run."""
    pace: Pace
    limit: int | None
    grace: float
    note_gone: Callable[[list[bytes]], None]
    _gathered: list[Suspects] = attrs.field(factory=list)
    _gathered_members: int = 0
    _looks: trio.Semaphore = attrs.field(factory=lambda: trio.Semaphore(_LOOKS_AT_ONCE))
    _writing: trio.Semaphore = attrs.field(init=False)
    _making_room: trio.Lock = attrs.field(factory=trio.Lock)
    _easing: Easing = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        is_free = self.limit is None and self.pace.is_unlimited
        self._writing = trio.Semaphore(_WRITES_AT_ONCE if is_free else 1)
        self._easing = Easing(self.shop.client, self.shop.patience)
        self.nursery.start_soon(self._keep_looking_again)

    async def take(self, references: References) -> None:
        most = int(min(MEMBERS_PER_LOOK, self.pace.step * _STEPS_PER_LOOK))
        for start in range(0, len(references), most):
            suspects = Suspects(references[start : start + most], self.shop.ledger.batch)
            self.shop.begin(suspects.batch, suspects.size)
            self._gathered.append(suspects)
            self._gathered_members += len(suspects.references) + 1
            if self._gathered_members >= most:
                await self.flush()

    async def flush(self) -> None:
        """Begin on what has been taken, and wait until there is room for more."""

        async def work(gathered: list[Suspects]) -> None:
            await self._examine(gathered)
            self._looks.release()

        if self._gathered:
            await self._looks.acquire()
            self.nursery.start_soon(work, self._gathered)
            self._gathered, self._gathered_members = [], 0
            await self.shop.load.wait_until_within(MAX_LOAD)

    async def _keep_looking_again(self) -> None:
        while True:
            await self._examine(await self.shop.doubted.take(MEMBERS_PER_LOOK))

    async def _examine(self, gathered: list[Suspects]) -> None:
        shop = self.shop
        if shop.ledger.limit_reached:
            self._leave(gathered)
        else:
            await self._remove_all(await self._sift(gathered))
        for each in gathered:
            shop.end(each.batch, each.size)

    async def _sift(self, gathered: list[Suspects]) -> list[Suspects]:
        """The first look. Returns the members that are dead, and may be removed now."""
        shop, doomed = self.shop, []
        present, unknown = await shop.presence.look(
            [key for each in gathered for key in each.references.keys]
        )
        migrating = shop.presence.migrating if self.finisher else None
        for each in gathered:
            named = each.references
            if migrating and key_slot(named.index) in migrating:
                # The index and its journal may be on two nodes, so no script can reach both.
                doubted = named.not_naming(present)
                settled = named.naming(present)
            else:
                doubted, settled = named.naming(unknown), named.not_naming(unknown)
            shop.doubt(doubted, each.batch, each.deadline)
            dead = settled.not_naming(present)
            shop.ledger.examined += len(settled)
            if not self.guard.admits(settled, dead, resolves=len(dead) < len(settled)):
                shop.ledger.leave_gaps([named.index])
            elif dead:
                doomed.append(each.narrowed(dead))
        return doomed

    async def _remove_all(self, doomed: list[Suspects]) -> None:
        if not doomed:
            return
        journal = self.shop.journal
        most: float = min(journal.room_for(each.references) for each in doomed)
        if self.finisher:
            most = min(most, self.pace.step, max(1, self._limit / _CALLS_PER_LIMIT))
        size = int(most)
        pieces = [
            each.narrowed(each.references[start : start + size])
            for each in doomed
            for start in range(0, len(each.references), size)
        ]
        for call in journal.calls(pieces, _about, size):
            async with self._writing:
                taken = await self._remove(self._within_limit(call))
            if self.shop.client.is_cluster:  # On one server, the script has just looked.
                await self._look_again(taken)

    def _within_limit(self, call: list[Suspects]) -> list[Suspects]:
        ledger, allowed = self.shop.ledger, []
        room = 0 if ledger.limit_reached else self._limit - ledger.spent
        for each in call:
            fitting = each.references[: int(min(room, len(each.references)))]
            room -= len(fitting)
            if fitting:
                allowed.append(each.narrowed(fitting))
            if len(fitting) < len(each.references):
                self._leave([each])
        return allowed

    def _leave(self, left: list[Suspects]) -> None:
        """The limit keeps these from their turn, so their work never ends."""
        self.shop.ledger.limit_reached = True
        for each in left:
            self.shop.ledger.begin_work(each.batch)

    async def _remove(self, call: list[Suspects]) -> list[tuple[HeldEntry, JournalEntry]]:
        shop, finisher, taken = self.shop, self.finisher, list[tuple[HeldEntry, JournalEntry]]()
        dead = [each.references for each in call]
        count = sum(map(len, dead))
        if not count:
            return taken
        if not finisher:
            shop.ledger.spent += count
            shop.ledger.removed += count
            await shop.report([(each.index, each.members) for each in dead])
            return taken

        def take(at: int, id: bytes, reply: Any) -> None:
            asked = call[at]
            shop.ledger.spent -= len(asked.references)
            if reply == Miss.GONE:
                shop.ledger.note_gone(asked.references.index)
                self.note_gone([asked.references.index])
            elif reply != Miss.NOTHING:
                entry = JournalEntry.unpack(expect(reply, bytes))
                held = HeldEntry(
                    id, entry.index, reply, len(entry.members), asked.batch, asked.deadline
                )
                shop.ledger.spent += held.count
                finisher.hold(held, self.grace)
                taken.append((held, entry))

        # The replicas get each member twice, since it is in the entry too.
        weight = 2 * sum(len(each) * each.weight for each in dead)
        async with self._making_room:
            await self._easing.make_room([each.index for each in dead], weight)
        async with self.pace.turn(count):
            shop.ledger.spent += count
            if self.limit is not None:
                await shop.report([])
            async with outlasting_cancellation():
                await shop.journal.remove(dead, self.grace, take)
        return taken

    async def _look_again(self, taken: list[tuple[HeldEntry, JournalEntry]]) -> None:
        """A key that was cached just before the removal need not wait for the grace to end."""
        named = [entry.references() for _, entry in taken]
        keys = [key for each in named for key in each.keys]
        if not (present := (await glance(self.shop.client, keys, expects_none=True)).present):
            return
        returning = []
        for (held, entry), references in zip(taken, named, strict=True):
            if live := frozenset(references.naming(present).members):
                held.returned |= live
                returning.append(entry.only(live))
        await self.shop.journal.put_back(returning)

    @property
    def _limit(self) -> float:
        return math.inf if self.limit is None else self.limit


def _about(suspects: Suspects) -> tuple[bytes, int]:
    return suspects.references.index, len(suspects.references)
