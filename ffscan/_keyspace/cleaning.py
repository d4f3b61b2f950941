"""Carrying out a delete or an expire: within its limit, at its pace, and through failovers."""

import contextlib
import inspect
import itertools
import math
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import attrs
import trio

from ffscan import _checks
from ffscan._errors import ConfigError, NodeError, ScanError, ServerError, StallError
from ffscan._io import faults
from ffscan._io.client import Client, internals
from ffscan._keyspace import guards, repeats
from ffscan._keyspace.facts import read_facts
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.primaries import Surroundings
from ffscan._keyspace.selection import select
from ffscan._keyspace.selector import Selector, open_selector
from ffscan._keyspace.where import Where, check_where
from ffscan._keyspace.writes import Expire, Outcome, Write, Writer, settle
from ffscan._scan.options import Options
from ffscan._tasks import back_off, background
from ffscan._text import log, plural
from ffscan.state import KeyFilter, ScanState, Slots, SlotSet, Topology
from ffscan.state._rule import join_rounds, needs_second_round

_MAX_CHUNK = 2000
_CHUNKS_PER_LIMIT = 100
"""A crash wastes one chunk of a limit, so a chunk is at most a hundredth of it."""
_GRACE = 1.0
"""Seconds that a cancelled job waits for the replies to writes that it has sent."""
_MAX_REPEATS = 3
"""How often a job goes over a slot again, before it gives that up as a gap."""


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
        primaries: A fingerprint of the primaries that took the writes, or 0. A job that is resumed
            from these `Changes` starts over if they are others now, since writes may be undone.
        place: A fingerprint of the URL's addresses and database, or 0. It shows that a standalone
            server which has restarted is still the same.
        unvouched: For each primary that cannot vouch for its idle times, why. None of its keys was
            taken from then on, and its slots are gaps in `state`.
        surroundings: The database, the others that hold keys, and how many keys were evicted.
    """

    state: ScanState = attrs.field(repr=False)
    keys: list[bytes] = attrs.field(factory=list, repr=False)
    changed: int = 0
    left_alone: int = 0
    spent: int = 0
    limit_reached: bool = False
    primaries: int = attrs.field(default=0, repr=False)
    place: int = attrs.field(default=0, repr=False)
    unvouched: tuple[str, ...] = ()
    surroundings: Surroundings = attrs.field(factory=Surroundings)

    @property
    def complete(self) -> bool:
        """Whether every selected key has had its turn."""
        return self.state.complete and not self.limit_reached


OnProgress = Callable[[Changes], object]


def takes_every_key(wanted: KeyFilter, where: Where) -> bool:
    """Whether nothing narrows the selection. A pattern such as `?*` narrows next to nothing."""
    if where or wanted.type:
        return False
    length = len(wanted.match or b"") + 1
    return all(wanted.accepts_name(bytes([byte]) * length) for byte in range(0x21, 0x7F))


@attrs.frozen(kw_only=True)
class Cleaning:
    """What to do to which keys. Making one checks it, and raises `ConfigError`."""

    write: Write
    start: ScanState
    """The pattern, type and shard, as a scan that has done nothing yet."""
    where: Where = _checks.field(check_where)
    options: Options
    all_keys: bool = _checks.field(_checks.flag, False)
    limit: int | None = _checks.field(_checks.whole(0, 10**18), None)
    keys_per_second: float | None = _checks.field(_checks.number(0.001, "keys"), None)
    dry_run: bool = _checks.field(_checks.flag, False)
    allow_eviction: bool = _checks.field(_checks.flag, False)

    def __attrs_post_init__(self) -> None:
        if self.start.filter.match == b"":
            raise ConfigError("the pattern is empty; is it a variable that is not set?")
        if takes_every_key(self.start.filter, self.where) and not self.all_keys:
            raise ConfigError(
                f"this would {self.write.verb} every key; narrow it with a pattern, a type or a "
                "condition, or set all_keys to true"
            )

    async def run(
        self,
        client: Client,
        resume: Changes | None = None,
        on_progress: OnProgress | None = None,
        pace: Pace | None = None,
        trusted: set[str] | None = None,
    ) -> Changes:
        """Do it. Runs that follow each other can share a `pace`, and the `trusted` primaries."""
        pace = pace or Pace(self.keys_per_second)
        resume = resume or Changes(state=self.start)
        async with open_selector(client, self.where, trusted) as selector:
            return await _Run(self, selector, resume, on_progress, pace).finish()


class _Run:
    """One run of a `Cleaning`. It has one chunk of writes under way at a time."""

    def __init__(
        self,
        job: Cleaning,
        selector: Selector,
        resume: Changes,
        on_progress: OnProgress | None,
        pace: Pace,
    ) -> None:
        self._job = job
        self._selector = selector
        self._client = selector.client
        self._discovery = internals(self._client).discovery
        self._latest = self._discovery.view.topology
        """The latest survey that `_seen_open` and `_missing` have been told of."""
        self._seen_open = SlotSet()
        """The slots that some survey has found in migration, in this time through."""
        self._missing = repeats.Missing()
        self._on_progress = on_progress
        self._pace = pace
        self._so_far = Changes(state=resume.state, primaries=resume.primaries, place=resume.place)
        self._limit = math.inf if job.limit is None else job.limit
        self._chunk_size = _MAX_CHUNK
        if not job.dry_run:
            share_of_limit = max(1, self._limit / _CHUNKS_PER_LIMIT)
            self._chunk_size = int(min(_MAX_CHUNK, pace.step, share_of_limit))

    async def finish(self) -> Changes:
        await self._check_servers()
        await self._selector.require(self._job.write.columns)
        self._take_up_saved_job()
        for repeats_left in range(_MAX_REPEATS, -1, -1):
            before = self._discovery.view.topology
            self._seen_open = SlotSet()
            try:
                state = await self._go_through(before)
            except ScanError as error:
                error.state = self._safe_to_resume(error.state, before)
                raise
            if state is None:
                await self._selector.primaries.hear_all()
                await self._report(limit_reached=True)
                break
            undone, out_of_reach = await self._slots_to_repeat(before)
            again = (undone | out_of_reach) & state.slots.done
            if not again:
                await self._selector.primaries.hear_all()
                await self._report(state=state)
                break
            self._missing = self._missing.for_next_time(undone | state.gaps)
            done = state.slots.done - again
            if repeats_left:
                log.info("going over %s again, after a change", plural(len(again), "slot"))
                slots = Slots(done=done, skipped=state.gaps)
            else:
                log.warning(
                    "slots %s have not settled, so keys may be left in them; finish their "
                    "migration or failover, and run the job again",
                    again,
                )
                slots = Slots(done=done, skipped=state.gaps | again)
            await self._report(
                state=attrs.evolve(state, slots=slots, passes=()),
                primaries=repeats.fingerprint(self._discovery.view.topology),
            )
        return self._so_far

    async def _check_servers(self) -> None:
        servers = list(self._selector.primaries.latest.values())
        for server in servers:
            if not (self._job.dry_run or self._client.is_cluster):
                await guards.refuse_replica(self._client, server)
            if self._must_not_evict:
                guards.refuse_eviction(server)
        if isinstance(self._job.write, Expire):
            await guards.warn_of_eviction(self._client, servers)

    @property
    def _must_not_evict(self) -> bool:
        return isinstance(self._job.write, Expire) and not self._job.allow_eviction

    def _take_up_saved_job(self) -> None:
        """Refuse one that is from elsewhere, and start over if its writes may be undone."""
        saved, topology = self._so_far, self._discovery.view.topology
        state, primaries = saved.state, repeats.fingerprint(topology)
        place = guards.place_of(internals(self._client).nodes.endpoint)
        if state.origin or saved.primaries:
            guards.refuse_elsewhere(
                state,
                topology,
                is_same_place=saved.place == place,
                are_same_primaries=saved.primaries == primaries,
            )
        self._selector.refuse_stale_trust(state, saved.primaries)
        if saved.primaries not in (0, primaries) and not state.complete:
            log.warning("starting over: the primaries have changed, which can undo writes")
            state = self._job.start
        state = guards.bound_to(state, topology)
        self._so_far = attrs.evolve(saved, state=state, primaries=primaries, place=place)

    async def _slots_to_repeat(self, before: Topology) -> tuple[SlotSet, SlotSet]:
        """The slots whose writes may be undone, and those whose keys may have been out of reach."""
        if self._job.dry_run:
            return SlotSet(), SlotSet()
        after = await self._survey()
        if self._missing.slots and needs_second_round(after):  # A migration may end during one.
            after = join_rounds(after, await self._survey())
        undone = repeats.of_lost_primaries(before, after)
        return undone & self._job.start.remaining, self._out_of_reach(before, after)

    async def _survey(self) -> Topology:
        """Ask every node about itself, and try again for as long as a fault may pass."""
        deadline = trio.current_time() + self._job.options.patience
        misses = 0
        while True:
            try:
                return (await self._discovery.survey()).topology
            except ServerError as error:
                if not _may_pass(error):
                    raise
                if trio.current_time() >= deadline:
                    message = f"cannot confirm that no key is left: {error}"
                    raise StallError(message, self._so_far.state) from error
            misses += 1
            await trio.sleep(back_off(misses))

    def _out_of_reach(self, before: Topology, after: Topology) -> SlotSet:
        """The slots in which a key that seemed gone may have been away in a migration."""
        return self._missing.slots & (self._seen_open | repeats.unsettled(before, after))

    async def _go_through(self, before: Topology) -> ScanState | None:
        """Scan and write. Returns the last state, not yet reported, or None at the limit."""
        job = self._job
        state = self._so_far.state
        async with select(self._selector, state, job.options, job.write.columns) as batches:
            async for batch in batches:
                self._note_gone(batch.gone)
                keys = list(dict.fromkeys(job.write.needed_by(batch.facts)))
                self._count(left_alone=batch.examined - len(keys))
                if not await self._change_all(keys):
                    return None
                state = batch.state
                if not state.finished:
                    await self._report(state=self._safe_to_resume(state, before))
        return self._selector.vouched_part(state)

    def _note_gone(self, keys: Iterable[bytes]) -> None:
        """Take in the latest survey, and then these keys, which seem to be gone."""
        if self._latest is not self._discovery.view.topology:
            self._latest = self._discovery.view.topology
            self._seen_open |= self._latest.open
            self._missing.note_survey()
        self._missing.note(keys)

    def _safe_to_resume(self, state: ScanState, before: Topology) -> ScanState:
        """A resumed job does not know which keys seemed gone, so its state must lead to them."""
        state = self._selector.vouched_part(state)
        if not (self._missing.slots and before.cluster):
            return state
        unsure = self._missing.recent | self._out_of_reach(before, self._latest)
        return repeats.without_progress_in(state, unsure)

    async def _change_all(self, keys: list[bytes]) -> bool:
        """Returns False if the limit leaves one of them unchanged."""
        position = 0
        while position < len(keys):
            room = self._limit - self._so_far.spent
            if not room:
                # A key that the scan delivers twice may have been changed the first time.
                facts = await read_facts(self._client, keys[position:], ["ttl"])
                self._note_gone(set(keys[position:]) - set(facts.keys))
                return not self._job.write.needed_by(facts)
            chunk = keys[position : position + int(min(room, self._chunk_size))]
            position += len(chunk)
            if self._job.dry_run:
                self._count(changed=len(chunk), spent=len(chunk))
                await self._report(chunk)
            else:
                await self._change(chunk)
        return True

    async def _change(self, keys: list[bytes]) -> None:
        """Write one chunk, and try again for as long as a fault may pass."""
        job = self._job
        unanswered: set[bytes] = set()
        deadline = math.inf
        for misses in itertools.count():
            async with self._pace.turn(len(keys)):
                deadline = min(deadline, trio.current_time() + job.options.patience)
                await self._check_room(keys[0])
                self._count(spent=len(keys) - len(unanswered))
                if job.limit is not None:
                    await self._report()
                async with _outlasting_cancellation():
                    replies = await self._send(keys, is_first_try=not misses)
                    settled = settle(keys, replies, unanswered)
                    self._note_gone(settled.gone)
                    self._count(
                        changed=len(settled.changed),
                        left_alone=settled.left_alone,
                        spent=-settled.unspent,
                    )
                    await self._report(settled.changed)
            if not settled.failed:
                return
            keys, unanswered = list(settled.failed), settled.unanswered
            for error in settled.failed.values():
                if not _may_pass(error):
                    raise error
                # A refusal has been waited out already. A lost reply is always worth a second try.
                if (misses or faults.is_passing(error)) and trio.current_time() >= deadline:
                    raise StallError(f"cannot {job.write.verb} keys: {error}", self._so_far.state)
            await trio.sleep(back_off(misses + 1))

    async def _check_room(self, key: bytes) -> None:
        """A server can fill up during the job, not least with the TTLs that the job gives."""
        primaries, address = self._selector.primaries, self._client.node_for(key)
        server = primaries.latest.get(address)
        if self._must_not_evict and (not server or server.evicts_keys_with_ttls):
            await primaries.hear(address)
        if self._must_not_evict and address in primaries.latest:
            guards.refuse_eviction(primaries.latest[address])

    async def _send(self, keys: list[bytes], *, is_first_try: bool) -> list[Any]:
        """A reply for each key. One for which no server vouches any longer is unfit."""
        job, replies = self._job, dict[bytes, Any]()
        for some, terms in await self._selector.terms_of(keys):
            writer = Writer(self._client, job.write, job.start.filter.type, job.where, terms)
            answers = await writer.send(some, to_one_node=is_first_try)
            if some == keys:
                return answers
            replies.update(zip(some, answers, strict=True))
        return [replies.get(key, Outcome.UNFIT) for key in keys]

    def _count(self, **more: int) -> None:
        totals: dict[str, Any] = {name: getattr(self._so_far, name) + more[name] for name in more}
        self._so_far = attrs.evolve(self._so_far, **totals)

    async def _report(self, keys: list[bytes] | None = None, **news: Any) -> None:
        selector = self._selector
        news.update(unvouched=selector.unvouched, surroundings=selector.primaries.surroundings)
        self._so_far = attrs.evolve(self._so_far, **news)
        if self._on_progress:
            result = self._on_progress(attrs.evolve(self._so_far, keys=keys or []))
            if inspect.isawaitable(result):
                await result


def _may_pass(error: ServerError) -> bool:
    return faults.is_passing(error) or (type(error) is NodeError and error.code == faults.LOST)


@contextlib.asynccontextmanager
async def _outlasting_cancellation() -> AsyncIterator[None]:
    """A block that a cancellation reaches only after a short grace. None begins once cancelled."""
    await trio.lowlevel.checkpoint_if_cancelled()
    scope = trio.CancelScope(shield=True)

    async def watch() -> None:
        try:
            await trio.sleep_forever()
        finally:
            scope.relative_deadline = _GRACE

    async with background() as nursery:
        nursery.start_soon(watch)
        with scope:
            yield
    await trio.lowlevel.checkpoint_if_cancelled()
