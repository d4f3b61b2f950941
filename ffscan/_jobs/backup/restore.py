"""`restore_keys`: putting back what a backup holds."""

import collections
import contextlib
import enum
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import trio

from ffscan import _checks
from ffscan._awaiting import must_be_awaited
from ffscan._errors import ConfigError, ServerError
from ffscan._io import faults
from ffscan._io.client import PATIENCE, Client, check_client
from ffscan._io.touching import leaving_idle_times
from ffscan._jobs.backup.file import BackupError, FileName, check_file_name
from ffscan._jobs.backup.format import KEY_HEAD, Record
from ffscan._jobs.backup.payloads import differ_only_in_order, fingerprint
from ffscan._jobs.backup.reader import Reader, open_reader
from ffscan._keyspace.easing import Easing
from ffscan._keyspace.primaries import Primaries, refuse_replica
from ffscan._keyspace.rounds import write_until_it_lasts
from ffscan._keyspace.rows import ALONE, MAX_ROWS, Row, RowScript, bytes_per_call
from ffscan._keyspace.vitals import Vitals
from ffscan._scan.hints import Hints, check_excludes
from ffscan._scan.observe import patient_survey
from ffscan._tasks import back_off, open_nursery, require_trio
from ffscan._text import log, plural, printable
from ffscan._units import format_size
from ffscan.state import ALL_SLOTS, ScanState, SlotSet, key_slot
from ffscan.state._budget import spans
from ffscan.state._filter import Patterns
from ffscan.state._replies import has_errors

RESTORE = RowScript(__package__, "restore.lua")
_CHUNKS_AT_ONCE = 3
_MAX_NAMED = 20
_SPARE = 1 << 20
"""Bytes that a restore leaves free below `maxmemory`."""
_PER_KEY = 64
"""About the bytes that a key takes in the server's tables."""


class Fate(enum.IntEnum):
    """What restore.lua answers for one key."""

    RESTORED = 1
    SAME = 0
    NEWER = -1
    EXPIRED = -2
    UNREADABLE = -3


@attrs.frozen(kw_only=True)
class Restored:
    """How far a call of `restore_keys` has come.

    Attributes:
        keys: Those that were restored since the last call of `on_progress`. Empty in the result.
        sizes: The bytes of memory that each of `keys` took when it was saved.
        restored: How many keys have got their value or their expiry back or, in a dry run, would.
        same: How many were already as the backup has them.
        newer: How many exist and are different now, and were left alone.
        expired: How many would have expired by now, and were not put back.
    """

    keys: list[bytes] = attrs.field(factory=list, repr=False)
    sizes: list[int] = attrs.field(factory=list, repr=False)
    restored: int = 0
    same: int = 0
    newer: int = 0
    expired: int = 0


@must_be_awaited
async def restore_keys(
    client: Client,
    backup: FileName,
    *,
    match: Patterns = None,
    exclude: Patterns = None,
    replace: bool = False,
    dry_run: bool = False,
    allow_eviction: bool = False,
    on_progress: Callable[[Restored], object] | None = None,
    patience: float = PATIENCE,
) -> Restored:
    """Put back the keys that `delete_keys` or `expire_keys` saved. It is safe to run twice.

    Args:
        client: A client from `ffscan.connect`, for the database that the backup is of.
        backup: The file.
        match, exclude: Only the keys whose names fit, as for `scan`.
        replace: Also overwrite keys that exist and are different now.
        dry_run: Write nothing, and report what would be restored.
        allow_eviction: Go on although a server has no room for the keys.
        on_progress: Called with `Restored` after each chunk, and awaited if need be.
        patience: The seconds for which to wait out lost replies and silent replicas.

    Raises:
        ConfigError: An argument is wrong, or the file is no backup of this database.
        ServerError: A server is full, refuses a write, or stays away.
        Error: Part of the file is damaged, or a server cannot read some values. All else has been
            restored by then.
    """
    require_trio()
    check_client(client)
    check_file_name("backup", backup)
    _checks.optional(_checks.function)("on_progress", on_progress)
    job = _Restore(
        client=client,
        start=ScanState.start(match=match, exclude=exclude),
        replace=replace,
        dry_run=dry_run,
        allow_eviction=allow_eviction,
        on_progress=on_progress,
        patience=patience,
    )
    with open_reader(Path(backup)) as reader, leaving_idle_times():
        await reader.survey(client.parts.nodes.endpoint.db)
        await job.run(reader)
    problems = []
    if reader.damaged_bytes:
        problems.append(
            f"backup {backup} is damaged or cut short, and the keys in "
            f"{format_size(reader.damaged_bytes)} of it cannot be read; look for a sound copy"
        )
    if unreadable := job.counts[Fate.UNREADABLE]:
        problems.append(
            f"the server cannot read the values of {plural(unreadable, 'key')}; restore them to "
            "the kind of server that they came from, as new or newer, and with the same modules"
        )
    if problems:
        rest = "The rest can be restored" if dry_run else "The rest has had its turn"
        raise BackupError(". Also, ".join(problems) + f". {rest}")
    return job.so_far([])


def has_room(server: Vitals, rows: list[Row]) -> bool:
    """Whether it is seen to have room for these keys, and for the buffers that bring them."""
    limit = server.number("maxmemory")
    if not limit or not rows:
        return bool(server.policy) or not rows
    used = server.number("used_memory") - server.number("mem_not_counted_for_evict")
    need = sum(_size(row) + _PER_KEY + 3 * (len(row[0]) + len(row[2])) for row in rows)
    return used + need + _SPARE <= limit


def _no_room(server: Vitals) -> ServerError:
    problem = "does not tell how much room it has; grant +info"
    if server.policy:
        effect = "refuse writes" if server.policy == "noeviction" else "evict others"
        problem = (
            f"is so near its maxmemory that more keys would make it {effect}; "
            "make room and restore again"
        )
    return ServerError(
        f"{server.address} {problem}, or set allow_eviction (--allow-eviction)", node=server.address
    )


def _size(row: Row) -> int:
    return int(KEY_HEAD.unpack_from(row[2])[0])


@attrs.define(kw_only=True)
class _Restore:
    """One restore. Its rows are those of restore.lua."""

    client: Client
    start: ScanState
    """Holds the patterns."""
    on_progress: Callable[[Restored], object] | None
    replace: bool = _checks.field(_checks.flag)
    dry_run: bool = _checks.field(_checks.flag)
    allow_eviction: bool = _checks.field(_checks.flag)
    patience: float = _checks.field(_checks.number(0, "seconds"))
    counts: collections.Counter[int] = attrs.field(factory=collections.Counter)
    _left: collections.Counter[tuple[int, int]] = attrs.field(factory=collections.Counter)
    """By slot and fate, how many keys are not as saved. A further pass counts those anew."""
    _passes: int = 0
    _hints: Hints = attrs.field(init=False)
    _primaries: Primaries = attrs.field(init=False)
    _easing: Easing = attrs.field(init=False)
    _sending: trio.Lock = attrs.field(factory=trio.Lock, init=False)
    _reporting: trio.Lock = attrs.field(factory=trio.Lock, init=False)

    def __attrs_post_init__(self) -> None:
        wanted = self.start.filter
        if b"" in wanted.patterns + wanted.exclude:
            raise ConfigError("a pattern is empty; is it a variable that is not set?")
        check_excludes(wanted.exclude, writes=not self.dry_run)
        self._hints = Hints(self.start)
        self._primaries = Primaries(self.client)
        self._easing = Easing(self.client, self.patience)

    def so_far(self, restored: list[Row]) -> Restored:
        return Restored(
            keys=[row[0] for row in restored],
            sizes=[int(KEY_HEAD.unpack_from(row[2])[0]) for row in restored],
            restored=self.counts[Fate.RESTORED],
            same=self.counts[Fate.SAME],
            newer=self.counts[Fate.NEWER],
            expired=self.counts[Fate.EXPIRED],
        )

    async def run(self, reader: Reader) -> None:
        await self._primaries.hear_all()
        if self.dry_run:
            await self._pass(reader, ALL_SLOTS)
        else:
            if not self.client.is_cluster:
                for server in list(self._primaries.latest.values()):
                    await refuse_replica(self.client, server)
            write = functools.partial(self._pass, reader)
            await write_until_it_lasts(self.client, write, self.patience)
        self._hints.give()

    async def _pass(self, reader: Reader, slots: SlotSet) -> bool:
        """Restore the wanted keys of these slots, and return whether there is any.

        A few chunks are under way at once, so that the servers work while the file is read.
        """
        self._passes += 1
        for slot, fate in [each for each in self._left if each[0] in slots]:
            self.counts[fate] -= self._left.pop((slot, fate))
        has_keys = False
        places = trio.Semaphore(_CHUNKS_AT_ONCE)

        async def restore(rows: list[Row]) -> None:
            fates = await self._restore(rows)
            async with self._reporting:
                await self._report(rows, fates)
            places.release()

        blocks: Any = reader.blocks()
        async with contextlib.aclosing(blocks), open_nursery() as nursery:
            async for records in blocks:
                for rows in self._chunks(records, slots):
                    has_keys = True
                    await places.acquire()
                    nursery.start_soon(restore, rows)
        return has_keys

    def _chunks(self, records: list[Record], slots: SlotSet) -> Iterator[list[Row]]:
        """The rows of the wanted keys, in pieces that each go to one node in one call."""
        rows = {key: (key, b"%d" % kind, body) for kind, _, key, body in records}
        owners, shares = self._primaries.owners(), collections.defaultdict[str, list[Row]](list)
        keys = self.start.filter.among(list(rows))
        self._hints.note(keys)
        if slots != ALL_SLOTS:
            keys = [key for key in keys if key_slot(key) in slots]
        for key in keys:
            shares[owners[key_slot(key)]].append(rows[key])
        for share in shares.values():
            size = bytes_per_call(self.client, share[0][0])
            for span in spans([row[0] + row[2] for row in share], MAX_ROWS, size):
                yield share[span]

    async def _restore(self, rows: list[Row]) -> list[Any]:
        if self.dry_run:
            return await self._fates(rows, dry_run=True)
        async with self._sending:
            await self._easing.make_room([row[0] for row in rows], sum([len(r[2]) for r in rows]))
            server = None if self.allow_eviction else await self._require_room(rows)
            if server and server.number("maxmemory"):  # The next look at its room must see these.
                return await self._fates(rows, dry_run=False)
        return await self._fates(rows, dry_run=False)

    async def _report(self, rows: list[Row], fates: list[Any]) -> None:
        restored = rows
        if fates.count(Fate.RESTORED.value) < len(rows):
            restored = [row for row, fate in zip(rows, fates, strict=True) if fate == Fate.RESTORED]
            self._name(rows, fates, Fate.NEWER, "is different now, and is left alone")
            self._name(rows, fates, Fate.UNREADABLE, "has a value that the server cannot read")
            self._left.update(
                (key_slot(row[0]), fate)
                for row, fate in zip(rows, fates, strict=True)
                if fate < Fate.SAME
            )
        # Each key that a further pass finds as saved has been counted by the first.
        self.counts.update(fates if self._passes == 1 else [it for it in fates if it != Fate.SAME])
        if self.on_progress and inspect.isawaitable(it := self.on_progress(self.so_far(restored))):
            await it

    def _name(self, rows: list[Row], fates: list[Any], fate: Fate, words: str) -> None:
        keys = [row[0] for row, each in zip(rows, fates, strict=True) if each == fate]
        for key in keys[: max(0, _MAX_NAMED - self.counts[fate])]:
            log.warning("%s %s", printable(key[:200]), words)

    async def _require_room(self, rows: list[Row]) -> Vitals:
        if has_room(server := await self._vitals(rows), rows):
            return server
        rows_to_write = await self._to_be_written(rows)
        if has_room(server := await self._vitals(rows), rows_to_write):
            return server
        raise _no_room(server)

    async def _require_room_everywhere(self, rows: list[Row]) -> None:
        """For rows that their node has not taken. A redirect may lead them to any primary."""
        await patient_survey(self.client, self.patience)
        await self._primaries.hear_all()
        if all(has_room(server, rows) for server in self._primaries.latest.values()):
            return
        rows = await self._to_be_written(rows)
        for server in self._primaries.latest.values():
            if not has_room(server, rows):
                raise _no_room(server)

    async def _to_be_written(self, rows: list[Row]) -> list[Row]:
        fates = await self._fates(rows, dry_run=True)
        return [row for row, fate in zip(rows, fates, strict=True) if fate == Fate.RESTORED]

    async def _vitals(self, rows: list[Row]) -> Vitals:
        address = self.client.node_for(rows[0][0])
        await self._primaries.hear(address)
        return self._primaries.latest.get(address, Vitals(address, {}))

    async def _fates(self, rows: list[Row], *, dry_run: bool) -> list[Any]:
        fates = await self._send(rows, dry_run)
        for place in [place for place, fate in enumerate(fates) if type(fate) is bytes]:
            (key, kind, body), present = rows[place], fates[place]
            fates[place] = Fate.NEWER
            if differ_only_in_order(body[KEY_HEAD.size :], present):
                (fate,) = await self._send([(key, kind, body[: KEY_HEAD.size] + present)], dry_run)
                fates[place] = Fate.NEWER if type(fate) is bytes else fate
        return fates

    async def _send(self, rows: list[Row], dry_run: bool) -> list[Any]:
        """Try again for as long as a fault may pass."""
        options = int(self.replace), int(dry_run)
        deadline = trio.current_time() + self.patience
        if dry_run:
            head = KEY_HEAD.size
            rows = [(key, kind, body[:head] + fingerprint(body[head:])) for key, kind, body in rows]
        replies = await RESTORE.together(self.client, options, rows)
        for misses in itertools.count():
            if ALONE not in replies and not has_errors(replies):
                break
            failed = {
                at: it
                for at, it in enumerate(replies)
                if it == ALONE or isinstance(it, ServerError)
            }
            if not failed:
                break
            errors = {at: it for at, it in failed.items() if isinstance(it, ServerError)}
            for error in errors.values():
                # A refusal has been waited out already. A lost reply is always worth another try.
                is_late = trio.current_time() >= deadline and (
                    misses > 1 or faults.is_passing(error)
                )
                if is_late or not faults.may_pass(error):
                    raise error
            if errors:
                await trio.sleep(back_off(misses + 1))
            again = [rows[at] for at in failed]
            if not (dry_run or self.allow_eviction):
                await self._require_room_everywhere(again)
            later = await RESTORE.alone(self.client, options, again)
            for at, reply in zip(failed, later, strict=True):
                was_lost = at in errors and errors[at].code == faults.LOST and not dry_run
                replies[at] = Fate.RESTORED if was_lost and reply == Fate.SAME else reply
        return replies
