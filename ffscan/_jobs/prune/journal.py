"""Sending a prune's writes, and reading what other runs have left. Each write is safe to repeat."""

import collections
import enum
import functools
import itertools
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import trio

from ffscan._errors import NodeError, ServerError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._io.touching import leaving_idle_times
from ffscan._jobs.prune.entry import JournalEntry, journal_of, journals
from ffscan._jobs.prune.target import References
from ffscan._keyspace.presence import Presence
from ffscan._keyspace.rows import Row, RowScript, bytes_per_call
from ffscan._scan.members import scan_members
from ffscan._tasks import back_off
from ffscan.state import SlotSet, key_slot
from ffscan.state._replies import expect
from ffscan.state._slots import keys_within

T = TypeVar("T")

SCRIPT = RowScript(__package__, "journal.lua", keys=2)
MEMBERS_PER_CALL = 2000
"""So many hold a server for three or four milliseconds."""
_PER_ROW = 10
"""An entry costs a server about as much as so many members, on top of its own."""
_FEW_JOURNALS = 20
_ENTRIES_PER_PAGE = 20


class Miss(enum.IntEnum):
    """Why a removal has written no entry."""

    GONE = 0
    """The index is not there, or has another type now."""
    NOTHING = 1
    """Each of the members has left it, or has a key."""


def new_id() -> bytes:
    return secrets.token_hex(12).encode()


class Journals:
    """All the journals of one database."""

    def __init__(self, client: Client, patience: float) -> None:
        self._client = client
        self._patience = patience

    def room_for(self, dead: References) -> int:
        """How many such members one call may carry."""
        fitting = bytes_per_call(self._client, dead.index) // 2 // max(1, dead.weight)
        return max(1, min(MEMBERS_PER_CALL, fitting))

    def calls(
        self, items: Iterable[T], about: Callable[[T], tuple[bytes, int]], most: int
    ) -> Iterator[list[T]]:
        """Lists for one node, of up to `most` members. `about` gives an item's index and count."""
        by_node = collections.defaultdict[str, list[T]](list)
        for item in items:
            by_node[self._client.node_for(about(item)[0])].append(item)
        for share in by_node.values():
            call, size = list[T](), 0
            for item in share:
                count = about(item)[1]
                if call and size + count > most:
                    yield call
                    call, size = [], 0
                call.append(item)
                size += count + _PER_ROW
            yield call

    async def remove(
        self, dead: Sequence[References], grace: float, take: Callable[[int, bytes, Any], None]
    ) -> None:
        """One call. `take` gets each place in `dead`, an id, and the packed entry or a `Miss`."""
        rows = [
            (
                each.index,
                self._of(each.index),
                new_id(),
                int(self._is_within_reach(each)),
                JournalEntry.asking_for(each, grace).pack(),
            )
            for each in dead
        ]
        send = functools.partial(self._run, "remove")
        await self._until_answered(rows, send, lambda at, reply: take(at, rows[at][2], reply))

    async def put_back(self, entries: Sequence[JournalEntry]) -> None:
        """It needs the indexes alone, so it does not wait for a migration."""
        rows = [(each.index, each.index, new_id(), 0, each.pack()) for each in entries]
        await self._until_answered(rows, functools.partial(self._run, "put back"))

    async def close(self, entries: dict[bytes, JournalEntry]) -> set[bytes]:
        """Put back these members, and delete the entries with these ids. Returns those it found.

        Both happen in one step, or else a failover could keep the deletion and lose the members.
        """
        found: set[bytes] = set()
        rows = [
            (each.index, self._of(each.index), id, 0, each.pack())
            for id, each in entries.items()
            if each.members
        ]
        bare = [
            ("HDEL", self._of(each.index), id) for id, each in entries.items() if not each.members
        ]

        def note(sent: Sequence[Row], at: int, reply: Any) -> None:
            if reply:
                found.add(sent[at][2])

        script = functools.partial(self._run, "put back")
        pipeline = functools.partial(self._client.pipeline, raise_on_error=False)
        await self._until_answered(rows, script, functools.partial(note, rows))
        await self._until_answered(bare, pipeline, functools.partial(note, bare))
        return found

    async def names_in_use(self, presence: Presence, slots: SlotSet) -> list[bytes]:
        """The journals that these slots may have. It takes a lookup for each, and no scan."""
        names = list(journals(cluster=self._client.is_cluster))
        names = keys_within(names, slots) if self._client.is_cluster else names
        found, deadline = list[bytes](), trio.current_time() + self._patience
        for misses in itertools.count():
            await trio.sleep(back_off(misses))
            sighting = await presence.look(names)
            found, names = [*found, *sighting.present], sorted(sighting.unknown)
            # Reading one settles it even in the middle of a migration, but takes two surveys.
            if len(names) <= _FEW_JOURNALS:
                break
            if trio.current_time() >= deadline:
                raise NodeError(
                    "an interrupted prune may have left members out of their indexes, in slots "
                    "that do not answer or keep moving; run the job again when they have settled",
                    code=faults.UNREACHABLE,
                )
        return found + names

    async def read(self, name: bytes) -> AsyncGenerator[tuple[bytes, bytes], None]:
        """The ids and packed entries of one journal. Raises `StallError` if it is out of reach."""
        walk = scan_members(self._client, name, count=_ENTRIES_PER_PAGE, patience=self._patience)
        async with walk as pages:
            async for page in pages:
                for id, packed in zip(page.members, page.values or (), strict=False):
                    yield id, expect(packed, bytes)

    def _of(self, index: bytes) -> bytes:
        return journal_of(index, cluster=self._client.is_cluster)

    def _is_within_reach(self, dead: References) -> bool:
        if not self._client.is_cluster:
            return True
        slot = key_slot(dead.index)
        return all(key_slot(key) == slot for key in dead.keys)

    async def _run(self, action: str, rows: list[Row]) -> list[Any]:
        return await SCRIPT.run(self._client, [action], rows, to_one_node=True)

    async def _until_answered(
        self,
        rows: Sequence[Row],
        send: Callable[[list[Row]], Awaitable[list[Any]]],
        take: Callable[[int, Any], None] = lambda _at, _reply: None,
    ) -> None:
        """`take` gets each place in `rows` with its reply, even if another row fails for good."""
        places, misses = list(range(len(rows))), 0
        deadline = trio.current_time() + self._patience
        while places:
            failed: dict[int, ServerError] = {}
            with leaving_idle_times():
                replies = await send([rows[at] for at in places])
            for at, reply in zip(places, replies, strict=True):
                if isinstance(reply, ServerError):
                    failed[at] = reply
                else:
                    take(at, reply)
            for error in failed.values():
                if not faults.may_pass(error) or (misses and trio.current_time() >= deadline):
                    raise error
            places, misses = list(failed), misses + 1
            if places:
                await trio.sleep(back_off(misses))
