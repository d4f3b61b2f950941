"""A delete or an expire, as a job on the walk."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError, ScanError
from ffscan._io.client import Client
from ffscan._jobs.backup.file import BackupFile, FileName, check_choice
from ffscan._jobs.cleaning import guards
from ffscan._jobs.cleaning.saving import MAX_KEY_SIZE, Saver, Unsaved
from ffscan._jobs.cleaning.writes import Delete, Expire, Sender, Write
from ffscan._keyspace.facts import read_facts
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.primaries import Surroundings, refuse_replica
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.selector import Selector, open_selector
from ffscan._keyspace.walk import KeyWalk, open_walk
from ffscan._keyspace.writer import Outcome, Writer
from ffscan._scan.hints import check_excludes
from ffscan._scan.options import Options
from ffscan.state import KeyFilter, ScanState


@attrs.frozen(kw_only=True)
class Changes:
    """How far a call of `delete_keys` or `expire_keys` has come.

    Attributes:
        state: Resuming from here skips no key that is still to be changed.
        keys: Those that were changed since the last call of `on_progress`. Empty in the result.
        changed: How many keys this call has changed or, in a dry run, would have.
        left_alone: How many of the right name and type it has not, because they failed a
            condition, were gone, or would expire soon enough anyway.
        spent: How much of `limit` is used: `changed`, and the writes whose outcome is not known.
        limit_reached: Whether it stopped at `limit`, with a key left to change.
        unvouched: For each primary that cannot vouch for its idle times, why. None of its keys was
            taken from then on, and its slots are gaps in `state`.
        unsaved: The first 1,000 keys that were left alone because they were too large to back up,
            or kept changing. Their slots are gaps in `state`.
        backup_id: The number that identifies the job's backup, if it has one.
        surroundings: The database, the others that hold keys, and how many keys were evicted.
    """

    state: ScanState = attrs.field(repr=False)
    keys: list[bytes] = attrs.field(factory=list, repr=False)
    changed: int = 0
    left_alone: int = 0
    spent: int = 0
    limit_reached: bool = False
    unvouched: tuple[str, ...] = ()
    unsaved: tuple[bytes, ...] = ()
    backup_id: int | None = None
    surroundings: Surroundings = attrs.field(factory=Surroundings)

    @property
    def complete(self) -> bool:
        """Whether every selected key has had its turn."""
        return self.state.complete and not self.limit_reached


BackupChoice = FileName | Literal[False] | None
"""False is the choice to have no backup, and None is no choice."""
OnProgress = Callable[[Changes], object]


def takes_every_key(selection: Selection) -> bool:
    """Whether nothing but exceptions narrows it. A pattern such as `?*` narrows next to nothing."""
    wanted = KeyFilter(selection.start.filter.patterns or None)
    if selection.where or selection.keys or selection.start.filter.type:
        return False
    length = max(map(len, wanted.patterns), default=0) + 1
    return all(wanted.accepts_name(bytes([byte]) * length) for byte in range(0x21, 0x7F))


@attrs.frozen(kw_only=True)
class Cleaning:
    """What to do to which keys. Making one checks it, and raises `ConfigError`."""

    write: Write
    selection: Selection
    options: Options
    all_keys: bool = _checks.field(_checks.flag, False)
    limit: int | None = _checks.field(_checks.whole(0, 10**18), None)
    keys_per_second: float | None = _checks.field(_checks.number(0.001, "keys"), None)
    dry_run: bool = _checks.field(_checks.flag, False)
    allow_eviction: bool = _checks.field(_checks.flag, False)
    backup: BackupChoice = _checks.field(check_choice, None)
    max_key_size: int = _checks.field(_checks.whole(1, 2**53), MAX_KEY_SIZE)

    def __attrs_post_init__(self) -> None:
        wanted = self.selection.start.filter
        if b"" in wanted.patterns + wanted.exclude:
            raise ConfigError("a pattern is empty; is it a variable that is not set?")
        if not self.dry_run:
            check_excludes(wanted.exclude, writes=True)
        if takes_every_key(self.selection) and not self.all_keys:
            raise ConfigError(
                f"this would {self.write.verb} every key; narrow it with a pattern, a type or a "
                "condition, or set all_keys to true"
            )

    def require_backup_choice(self) -> None:
        """Raise if it would delete keys by their idle times, and nobody has thought of a backup."""
        is_risky = self.write == Delete() and self.selection.where.idle_for and not self.dry_run
        if is_risky and self.backup is None:
            raise ConfigError(
                "a key in use can seem idle, so deleting by idle time needs a choice; add "
                'backup = "FILE" (--backup FILE), or backup = false (--no-backup)'
            )

    async def run(
        self,
        client: Client,
        resume: ScanState | None = None,
        on_progress: OnProgress | None = None,
        pace: Pace | None = None,
        trusted: set[str] | None = None,
        *,
        file: BackupFile | None = None,
    ) -> Changes:
        """Do it. Runs that follow each other can share a `pace`, and the `trusted` primaries.

        Unless it is a dry run, a job with a `backup` needs that as an open `file`.
        """
        self.require_backup_choice()
        assert file or self.dry_run or not self.backup
        unsaved = Unsaved()
        saver = Saver(file, self.max_key_size, unsaved) if file else None
        pace = pace or Pace(self.keys_per_second)
        state, columns, writes = (
            resume or self.selection.start,
            self.write.columns,
            not self.dry_run,
        )
        if self._previews_backup:
            columns = (*columns, "bytes")
        async with open_selector(client, self.selection, trusted) as selector:
            selector.wants_sure_sizes = True
            await self._check_servers(selector)
            await selector.require(columns)
            async with open_walk(selector, state, self.options, columns, writes=writes) as walk:
                try:
                    return await self._clean(walk, on_progress, pace, saver, unsaved)
                except ScanError as error:
                    error.state = unsaved.as_gaps(error.state)
                    raise

    async def _clean(
        self,
        walk: KeyWalk,
        on_progress: OnProgress | None,
        pace: Pace,
        saver: Saver | None,
        unsaved: Unsaved,
    ) -> Changes:
        selector, limit_reached = walk.selector, False

        def so_far(keys: list[bytes]) -> Changes:
            return Changes(
                state=unsaved.as_gaps(writer.state),
                keys=keys,
                changed=writer.changed,
                left_alone=writer.left_alone,
                spent=writer.spent,
                limit_reached=limit_reached,
                unvouched=selector.unvouched,
                unsaved=tuple(unsaved.keys),
                backup_id=saver.file.id if saver else None,
                surroundings=selector.primaries.surroundings,
            )

        async def report(keys: list[bytes]) -> None:
            if on_progress and inspect.isawaitable(result := on_progress(so_far(keys))):
                await result

        writer = Writer(
            walk=walk,
            verb=self.write.verb,
            send=None if self.dry_run else functools.partial(self._send, selector, saver),
            before_sending=functools.partial(self._check_room, selector),
            report=report,
            pace=pace,
            limit=self.limit,
            state=walk.state,
        )
        async for batch in walk:
            keys = list(
                dict.fromkeys(self.write.needed_by(batch.facts) if batch.facts.keys else ())
            )
            if keys and self._previews_backup:
                sizes = dict(zip(batch.facts.keys, batch.facts.sizes or (), strict=True))
                for key in [key for key in keys if sizes[key] > self.max_key_size]:
                    unsaved.add_large(key, self.max_key_size)
                keys = [key for key in keys if sizes[key] <= self.max_key_size]
            writer.left_alone += batch.examined - len(keys)
            if limit_reached := await self._needs_any(walk, await writer.change(keys)):
                await selector.primaries.hear_all()
                await report([])
                break
            writer.state = walk.state
            await report([])
        return so_far([])

    async def _needs_any(self, walk: KeyWalk, keys: list[bytes]) -> bool:
        """A key that the scan delivers twice may have been changed the first time."""
        if not keys:
            return False
        facts = await read_facts(walk.selector.client, keys, ["ttl"])
        walk.note_gone(set(keys) - set(facts.keys))
        return bool(self.write.needed_by(facts))

    async def _send(
        self, selector: Selector, saver: Saver | None, keys: list[bytes], is_first_try: bool
    ) -> list[Any]:
        """A reply for each key. One for which no server vouches any longer is unfit."""
        replies, kind = dict[bytes, Any](), self.selection.start.filter.type
        for some, terms in await selector.terms_of(keys):
            sender = Sender(selector.client, self.write, kind, selector.where, terms)
            send = functools.partial(saver.send, sender) if saver else sender.send
            answers = await send(some, to_one_node=is_first_try)
            if some == keys:
                return answers
            replies.update(zip(some, answers, strict=True))
        return [replies.get(key, Outcome.UNFIT) for key in keys]

    async def _check_servers(self, selector: Selector) -> None:
        client, servers = selector.client, list(selector.primaries.latest.values())
        for server in servers:
            if not (self.dry_run or client.is_cluster):
                await refuse_replica(client, server)
            if self._must_not_evict:
                guards.refuse_eviction(server)
        if isinstance(self.write, Expire):
            await guards.warn_of_eviction(client, servers)

    async def _check_room(self, selector: Selector, keys: list[bytes]) -> None:
        """A server can fill up during the job, not least with the TTLs that the job gives."""
        if not self._must_not_evict:
            return
        primaries, address = selector.primaries, selector.client.node_for(keys[0])
        if address not in primaries.latest or primaries.latest[address].evicts_keys_with_ttls:
            await primaries.hear(address)
        if address in primaries.latest:
            guards.refuse_eviction(primaries.latest[address])

    @property
    def _previews_backup(self) -> bool:
        return self.dry_run and bool(self.backup)

    @property
    def _must_not_evict(self) -> bool:
        return isinstance(self.write, Expire) and not self.allow_eviction
