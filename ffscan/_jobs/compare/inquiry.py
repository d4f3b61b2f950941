"""Looking at batches of keys until each key is settled, beside the walk that finds them.

Each batch has a task, so the pauses of all batches overlap. Batches are closed in the order in
which they came, so a bookmark never passes a key that is not settled. The walk is held up while
too many suspects wait.
"""

from collections.abc import Awaitable, Callable

import trio

from ffscan._jobs.compare.pair import DatabasePair
from ffscan._jobs.compare.result import Difference
from ffscan._jobs.compare.suspects import Scrutiny, Settling, Suspect, follow, packed, unpacked
from ffscan._jobs.compare.values import Observation
from ffscan._jobs.prune.waiting import Load

_MAX_WAITING = 16_000_000
"""Bytes, which hold some 200,000 suspects."""
_PER_BATCH = 16_000
"""About the bytes of a task and its bookmark."""
_LOOKS_AT_ONCE = 3
"""So that both sides can work while the replies to another look are read."""

FirstLook = Callable[[list[bytes]], Awaitable[list[Observation]]]
Close = Callable[[list[Difference]], Awaitable[None]]


class Inquiry:
    def __init__(self, nursery: trio.Nursery, rule: Settling) -> None:
        self._nursery = nursery
        self._rule = rule
        self._turns = trio.Semaphore(_LOOKS_AT_ONCE)
        self._load = Load()
        self.all_closed = trio.Event()
        """It is set when each batch so far is closed. Each new batch brings a new event."""
        self.all_closed.set()

    async def add(
        self, pair: DatabasePair, keys: list[bytes], first_look: FirstLook, close: Close
    ) -> None:
        """Begin with a batch, once there is room. `close` gets its differences in the end."""
        await self._load.wait_until_within(_MAX_WAITING)
        await self._turns.acquire()
        self._load.add(_PER_BATCH)
        earlier, closed = self.all_closed, trio.Event()
        self.all_closed = closed
        unread = [keys]  # The task lets go of them before it waits.

        async def handle() -> None:
            verdicts = await self._settle(pair, await self._begin(first_look, unread.pop()))
            await earlier.wait()
            await close(_differences(pair.db, verdicts))
            self._load.drop(_PER_BATCH + sum(map(len, verdicts)))
            closed.set()

        self._nursery.start_soon(handle)

    async def _begin(self, first_look: FirstLook, keys: list[bytes]) -> bytes:
        try:
            seen = await first_look(keys)
        finally:
            self._turns.release()
        now = trio.current_time()
        return self._put_off([Suspect(each, now) for each in seen])

    async def _settle(self, pair: DatabasePair, waiting: bytes) -> list[bytes]:
        """From packed suspects, the packed ones that are to be reported."""
        began, scrutiny, verdicts = trio.current_time(), Scrutiny(0, 0), []
        while waiting:
            await trio.sleep(scrutiny.next_pause(len(waiting)))
            async with self._turns:
                scrutiny = Scrutiny(scrutiny.looks + 1, trio.current_time() - began)
                self._load.drop(len(waiting))
                waiting, settled = await self._look_again(pair, waiting, scrutiny)
            if settled:
                verdicts.append(settled)
        return verdicts

    async def _look_again(
        self, pair: DatabasePair, waiting: bytes, scrutiny: Scrutiny
    ) -> tuple[bytes, bytes]:
        """The suspects that must wait further, and those that are to be reported."""
        earlier = {each.seen.key: each for each in unpacked(waiting)}
        suspects = follow(earlier, await pair.look(list(earlier)), now := trio.current_time())
        del earlier
        found = await pair.check_absences([each.seen for each in suspects if each.is_ripe(now)])
        unsettled, settled = self._rule.sort_out(suspects, found, scrutiny, now)
        return self._put_off(unsettled), self._put_off(settled)

    def _put_off(self, suspects: list[Suspect]) -> bytes:
        data = packed(suspects) if suspects else b""
        self._load.add(len(data))
        return data


def _differences(db: int, verdicts: list[bytes]) -> list[Difference]:
    return [
        Difference(seen.key, db, seen.kind, seen.detail)
        for data in verdicts
        for seen, _ in unpacked(data)
        if seen.kind != "gone"
    ]
