"""Changing keys with a backup: dump them, put that on disk, and change those still the same."""

import enum
import hashlib
import math
from typing import Any

import attrs
import trio

from ffscan._errors import NodeError
from ffscan._io import faults
from ffscan._jobs.backup.file import BackupError, BackupFile
from ffscan._jobs.backup.format import SIZE_BYTES
from ffscan._jobs.cleaning.writes import Sender
from ffscan._keyspace.rows import MAX_ROWS
from ffscan._keyspace.writer import Outcome
from ffscan._tasks import open_nursery
from ffscan._text import log, printable
from ffscan._units import format_size
from ffscan.state import ScanState, SlotSet, key_slot

MAX_KEY_SIZE = 10_000_000
_TRIES = 4
_MAX_NAMED = 1000
_CLOCK_LAG = 0.2
"""Seconds by which the clock behind a server's idle times may lag."""


class Reply(enum.IntEnum):
    """What change.lua answers besides an `Outcome` or a dump."""

    DIFFERENT = -2
    TOO_LARGE = -3
    LATER = -4
    """The call has dumped as many bytes as it may."""


@attrs.define
class Unsaved:
    """The keys that a job leaves alone because they cannot be saved."""

    keys: dict[bytes, None] = attrs.field(factory=dict)
    """The first of them."""
    _slots: SlotSet = attrs.field(factory=SlotSet)

    def add(self, key: bytes, why: str) -> Outcome:
        log.warning("%s cannot be backed up, and is left alone: %s", printable(key[:200]), why)
        self._slots |= SlotSet.of([key_slot(key)])
        if len(self.keys) < _MAX_NAMED:
            self.keys[key] = None
        return Outcome.UNFIT

    def add_large(self, key: bytes, limit: int) -> Outcome:
        cure = "raise max_key_size (--max-key-size) to take it"
        return self.add(key, f"it is over {format_size(limit)}; {cure}")

    def as_gaps(self, state: ScanState) -> ScanState:
        """This state, with their slots as gaps, so that a resume comes back."""
        if not self._slots:
            return state
        state = state.without(self._slots)
        return attrs.evolve(state, slots=state.slots.skip(self._slots))


@attrs.define
class Saver:
    """Sends one job's writes, each only once the file holds what it changes."""

    file: BackupFile
    max_key_size: int
    unsaved: Unsaved
    _digests: dict[bytes, str] = attrs.field(factory=dict, repr=False)
    """Of what the file holds, for each key whose write has not been answered yet."""
    _touched: dict[bytes, float] = attrs.field(factory=dict)
    """When each of those was dumped, if the server took that for a use."""

    async def send(self, sender: Sender, keys: list[bytes], *, to_one_node: bool) -> list[Any]:
        """An `Outcome`'s number or an error for each key."""
        replies: dict[bytes, Any] = {}

        async def send_part(pending: list[bytes]) -> None:
            different = Reply.DIFFERENT.value
            for _ in range(_TRIES):
                await self._save_and_change(sender, pending, replies, to_one_node)
                pending = [key for key in pending if replies[key] == different]
            for key in pending:
                replies[key] = self.unsaved.add(key, "it keeps changing; try again when it rests")

        async with open_nursery() as nursery:  # The server works on one while another is saved.
            for start in range(0, len(keys), MAX_ROWS):
                nursery.start_soon(send_part, keys[start : start + MAX_ROWS])
        return [replies[key] for key in keys]

    async def _save_and_change(
        self, sender: Sender, keys: list[bytes], replies: dict[bytes, Any], to_one_node: bool
    ) -> None:
        if again := [key for key in keys if key in self._digests]:
            keys = [key for key in keys if key not in self._digests]
            await self._change(sender, again, replies, to_one_node)
        while keys:
            dumps = await sender.dump(keys, self.max_key_size, to_one_node=to_one_node)
            bodies, later = {}, []
            for key, dump in zip(keys, dumps, strict=False):
                if type(dump) is bytes:
                    bodies[key] = dump
                elif type(dump) is list:
                    bodies[key], self._touched[key] = dump[0], trio.current_time()
                elif dump == Reply.LATER:
                    later.append(key)
                else:
                    replies[key] = self._without_dump(key, dump)
            keys = later + keys[len(dumps) :]
            if not bodies:
                continue
            try:
                db = sender.client.parts.nodes.endpoint.db
                await self.file.add(sender.write.kind, db, bodies.items())
            except BackupError as error:
                replies.update(dict.fromkeys([*bodies, *keys], error))
                return
            for key, body in bodies.items():
                digest = hashlib.sha1(body[SIZE_BYTES:], usedforsecurity=False)
                self._digests[key] = digest.hexdigest()
            await self._change(sender, list(bodies), replies, to_one_node)

    async def _change(
        self, sender: Sender, keys: list[bytes], replies: dict[bytes, Any], to_one_node: bool
    ) -> None:
        groups: list[tuple[list[bytes], float | None]] = [(keys, None)]
        if touched := [key for key in keys if key in self._touched]:
            # These were idle until they were dumped, and must have been idle since.
            since = trio.current_time() - max(self._touched[key] for key in touched)
            others = [key for key in keys if key not in self._touched]
            groups = [(touched, max(0, math.floor(since - _CLOCK_LAG))), (others, None)]
        for some, idle_for in groups:
            answers = await sender.change_saved(
                some, self._digests, self.max_key_size, idle_for, to_one_node=to_one_node
            )
            replies.update(zip(some, answers, strict=True))
        for key in keys:
            if type(replies[key]) is int:
                del self._digests[key]
                self._touched.pop(key, None)

    def _without_dump(self, key: bytes, reply: Any) -> Any:
        if reply == Reply.TOO_LARGE:
            return self.unsaved.add_large(key, self.max_key_size)
        if isinstance(reply, NodeError) and reply.code == faults.LOST:
            return faults.never_sent(reply)  # That is true of the write.
        return reply
