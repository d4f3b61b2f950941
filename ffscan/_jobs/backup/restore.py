"""`restore_keys`: putting back what a backup holds."""

import collections
import contextlib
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
from ffscan._jobs.backup.format import KEY_HEAD, Record, RecordKind
from ffscan._jobs.backup.members import BYTES_PER_CALL, members_in
from ffscan._jobs.backup.payloads import differ_only_in_order, fingerprint
from ffscan._jobs.backup.reader import Reader, open_reader
from ffscan._jobs.backup.result import Fate, Restored
from ffscan._jobs.backup.room import has_room, no_room, size_of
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
RESTORE_MEMBERS = RowScript(__package__, "restore_members.lua")
_PRUNED = b"%d" % RecordKind.PRUNED
_CHUNKS_AT_ONCE = 3
_MAX_NAMED = 20
_WARNINGS = {
    Fate.NEWER: "is different now, and is left alone",
    Fate.UNREADABLE: "has a value that the server cannot read",
    Fate.OTHER_TYPE: "has another type now, and is left alone",
}

_Item = tuple[bytes, bytes | None, int]
"""A key, one of its members or None for the whole, and the bytes that this takes."""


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
    """Put back what `delete_keys`, `expire_keys` or `prune_members` saved.

    It is safe to run twice.

    Args:
        client: A client from `ffscan.connect`, for the database that the backup is of.
        backup: The file.
        match, exclude: Only the keys, or indexes, whose names fit, as for `scan`.
        replace: Also overwrite keys, scores and values that exist and are different now.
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
    problems, noun = [], "member" if reader.has_members else "key"
    if reader.damaged_bytes:
        problems.append(
            f"backup {backup} is damaged or cut short, and the {noun}s in "
            f"{format_size(reader.damaged_bytes)} of it cannot be read; look for a sound copy"
        )
    if unreadable := job.counts[Fate.UNREADABLE]:
        problems.append(
            f"the server cannot read the values of {plural(unreadable, noun)}; restore them to "
            "the kind of server that they came from, as new or newer, and with the same modules"
        )
    if problems:
        rest = "The rest can be restored" if dry_run else "The rest has had its turn"
        raise BackupError(". Also, ".join(problems) + f". {rest}")
    return job.so_far([])


def _itemised(rows: list[Row], replies: list[Any]) -> tuple[list[_Item], list[int]]:
    """The keys or members of these rows, and the fate of each."""
    if rows[0][1] != _PRUNED:
        return [(row[0], None, size_of(row)) for row in rows], replies
    items = list[_Item]()
    for row in rows:
        members = members_in(row[2])
        size = size_of(row) // len(members)
        items += [(row[0], member, size) for member in members]
    return items, list(itertools.chain.from_iterable(replies))


def _after_lost_reply(reply: Any) -> Any:
    """What is found as saved is taken to be the work of the call whose reply was lost."""
    if isinstance(reply, list):
        return [_after_lost_reply(each) for each in reply]
    return Fate.RESTORED if reply == Fate.SAME else reply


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
    _named: dict[Fate, set[object]] = attrs.field(factory=lambda: collections.defaultdict(set))
    _passes: int = 0
    _of_members: bool = False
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

    def so_far(self, restored: list[_Item]) -> Restored:
        return Restored(
            keys=[key for key, _, _ in restored],
            sizes=[size for _, _, size in restored],
            of_members=self._of_members,
            members=[member for _, member, _ in restored if member is not None],
            restored=self.counts[Fate.RESTORED],
            same=self.counts[Fate.SAME],
            newer=self.counts[Fate.NEWER],
            expired=self.counts[Fate.EXPIRED],
            other_type=self.counts[Fate.OTHER_TYPE],
        )

    async def run(self, reader: Reader) -> None:
        self._of_members = reader.has_members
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
        owners, shares = self._primaries.owners(), collections.defaultdict[str, list[Row]](list)
        keys = self.start.filter.among([key for _, _, key, _ in records])
        self._hints.note(keys)
        if slots != ALL_SLOTS:
            keys = [key for key in keys if key_slot(key) in slots]
        wanted = set(keys)
        for kind, _, key, body in records:
            if key in wanted:
                shares[owners[key_slot(key)]].append((key, b"%d" % kind, body))
        for share in shares.values():
            size = bytes_per_call(self.client, share[0][0])
            if share[0][1] == _PRUNED:
                size = min(size, BYTES_PER_CALL)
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

    async def _report(self, rows: list[Row], replies: list[Any]) -> None:
        restored, fates = _itemised(rows, replies)
        if fates.count(Fate.RESTORED.value) < len(fates):
            pairs = list(zip(restored, fates, strict=True))
            restored = [item for item, fate in pairs if fate == Fate.RESTORED]
            self._left.update((key_slot(item[0]), fate) for item, fate in pairs if fate < Fate.SAME)
            for (key, member, _), fate in pairs:
                if fate in _WARNINGS:
                    self._name(key, None if fate == Fate.OTHER_TYPE else member, Fate(fate))
        # Each key that a further pass finds as saved has been counted by the first.
        self.counts.update(fates if self._passes == 1 else [it for it in fates if it != Fate.SAME])
        if self.on_progress and inspect.isawaitable(it := self.on_progress(self.so_far(restored))):
            await it

    def _name(self, key: bytes, member: bytes | None, fate: Fate) -> None:
        named = self._named[fate]
        if len(named) < _MAX_NAMED and (key, member) not in named:
            named.add((key, member))
            name = key[:200] if member is None else b"%b in %b" % (member[:200], key[:200])
            log.warning("%s %s", printable(name), _WARNINGS[fate])

    async def _require_room(self, rows: list[Row]) -> Vitals:
        if has_room(server := await self._vitals(rows), rows):
            return server
        rows_to_write = await self._to_be_written(rows)
        if has_room(server := await self._vitals(rows), rows_to_write):
            return server
        raise no_room(server)

    async def _require_room_everywhere(self, rows: list[Row]) -> None:
        """For rows that their node has not taken. A redirect may lead them to any primary."""
        await patient_survey(self.client, self.patience)
        await self._primaries.hear_all()
        if all(has_room(server, rows) for server in self._primaries.latest.values()):
            return
        rows = await self._to_be_written(rows)
        for server in self._primaries.latest.values():
            if not has_room(server, rows):
                raise no_room(server)

    async def _to_be_written(self, rows: list[Row]) -> list[Row]:
        replies = await self._fates(rows, dry_run=True)
        fates = [each if isinstance(each, list) else [each] for each in replies]
        return [row for row, each in zip(rows, fates, strict=True) if Fate.RESTORED in each]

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
        script = RESTORE_MEMBERS if rows[0][1] == _PRUNED else RESTORE
        if dry_run and script is RESTORE:
            head = KEY_HEAD.size
            rows = [(key, kind, body[:head] + fingerprint(body[head:])) for key, kind, body in rows]
        replies = await script.together(self.client, options, rows)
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
            later = await script.alone(self.client, options, again)
            for at, reply in zip(failed, later, strict=True):
                was_lost = at in errors and errors[at].code == faults.LOST and not dry_run
                replies[at] = _after_lost_reply(reply) if was_lost else reply
        return replies
