"""Judging keys by a job's conditions, with nothing but figures that the servers can vouch for."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Collection, Mapping
from typing import NamedTuple

import attrs
import trio

from ffscan._errors import AccessError, NodeError
from ffscan._io.client import Client, check_client
from ffscan._keyspace.facts import (
    UNKNOWN_IDLE,
    Column,
    Facts,
    UnanswerableError,
    read_facts,
    unanswerable,
)
from ffscan._keyspace.field_ttls import has_field_ttls, lasting_fields, with_field_ttls
from ffscan._keyspace.idle import IdleCheck
from ffscan._keyspace.idle_rule import IDLE_CLOCK, why_no_idle_times
from ffscan._keyspace.primaries import Primaries
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.sizes import perhaps_smaller
from ffscan._keyspace.where import matching
from ffscan._scan.notices import Notices
from ffscan._tasks import background, require_trio
from ffscan._text import log, printable
from ffscan.state import ScanState, key_slot

_EXISTENCE: tuple[Column, ...] = ("type",)
"""What is asked about a listed key, which no scan has shown to exist."""


@attrs.frozen(kw_only=True)
class WriteChecks:
    """What some writes must check beyond the selection itself."""

    lasting_fields: Mapping[bytes, bytes] | None = None
    """For each hash that has one, a field without a TTL. None if no field has a TTL."""
    stream: str = ""
    """That of the primary which has vouched for the keys' idle times."""
    longest_idle: int = 0


class Judged(NamedTuple):
    facts: Facts
    """Those of the keys that meet the conditions."""
    gone: Collection[bytes]
    """The keys that were not there."""


@contextlib.asynccontextmanager
async def open_selector(
    client: Client, selection: Selection, trusted: set[str] | None = None
) -> AsyncIterator["Selector"]:
    """A selector for one job.

    Args:
        trusted: The primaries that `where.trust_idle_times` is about, by their streams. An empty
            set is filled with those of the present, so runs that share it share their trust.

    Raises:
        UnanswerableError: A primary cannot answer one of the conditions.
    """
    require_trio()
    check_client(client)
    where = selection.where
    if selection.keys:
        await trio.to_thread.run_sync(selection.keys.load, abandon_on_cancel=True)
    with contextlib.suppress(NodeError):  # The job has the patience to wait for that.
        await client.parts.discovery.survey()
    primaries = Primaries(client)
    await primaries.hear_all()
    trusted = set() if trusted is None else trusted
    if where.trust_idle_times and not trusted:
        trusted.update(each.stream for each in primaries.latest.values())
    selector = Selector(client, selection, primaries, trusted)
    await selector.require(selector.columns)
    if where.idle_for and where.idle_for >= IDLE_CLOCK:
        log.warning("servers count idle time up to 194 days, so no key will seem idle for longer")
    async with background() as nursery:
        nursery.start_soon(primaries.keep_hearing)
        yield selector


class Selector:
    """Looks at keys for one job, and remembers the slots for which no server can vouch."""

    def __init__(
        self, client: Client, selection: Selection, primaries: Primaries, trusted: Collection[str]
    ) -> None:
        self.client = client
        self.selection = selection
        self.where = where = selection.where
        self.wants_sure_sizes = False
        """Set by a job that changes keys, also for its preview."""
        self.columns = where.columns.union(_EXISTENCE if selection.keys else ())
        """What is read of every key."""
        self.primaries = primaries
        self._idle = IdleCheck(client, where.idle_for, trusted) if where.idle_for else None
        self._found_field_ttls = False
        """Whether a primary had hashes with field TTLs at the start, or could not rule that out."""
        self._notices = Notices()

    async def unanswerable(self, columns: Collection[Column]) -> dict[Column, str]:
        """The columns that some primary cannot give, with cause and cure."""
        reasons = await unanswerable(self.client, columns)
        for server in self.primaries.latest.values():
            if "idle" in columns and (reason := why_no_idle_times(server)):
                reasons.setdefault("idle", f"cannot read idle times: {reason}")
            count = server.hashes_with_field_ttls(self.primaries.db)
            if "ttl" in columns and (count or not server.fields):
                try:
                    self._found_field_ttls |= await has_field_ttls(self.client, server.address)
                except AccessError as error:
                    reasons.setdefault("ttl", f"cannot read the TTLs of hash fields: {error}")
        return reasons

    async def require(self, columns: Collection[Column]) -> None:
        """Raise `UnanswerableError` unless every primary can give all of `columns`."""
        for reason in (await self.unanswerable(columns)).values():
            raise UnanswerableError(reason)

    async def begin(self, state: ScanState) -> None:
        """Find out which primaries cannot vouch for their keys, before any is looked at."""
        if self._idle:
            await self._idle.hear_all(state.scope)

    async def judge(self, keys: list[bytes], columns: Collection[Column]) -> Judged:
        """Read `columns` and those of the conditions. It is fastest for keys of one node."""
        if self._idle and (doubted := self._idle.slots):
            keys = [key for key in keys if key_slot(key) not in doubted]
        facts = await read_facts(self.client, keys, self.columns.union(columns))
        gone = set(keys) - set(facts.keys) if len(facts.keys) < len(keys) else ()
        if self.selection.keys and (wanted := self.selection.start.filter).type:
            facts = facts.only(wanted.accepts_type(printable(each)) for each in facts.types or ())
        if (
            facts.ttls_ms
            and (address := self.client.node_for(keys[0])) not in self.primaries.latest
        ):
            await self.primaries.hear(address)
        if facts.ttls_ms and self._meets_field_ttls:
            facts = await with_field_ttls(self.client, facts)
        if self._idle and facts.idles:
            if UNKNOWN_IDLE in facts.idles:
                self._notices.warn_once(
                    "shared values",
                    "some keys hold a small integer that the server shares between keys. They "
                    "have no idle time of their own, so they are not selected as idle",
                )
            vouched = await self._idle.vouch(facts.keys, facts.idles)
            idle = {key for each in vouched for key in each.keys}
            facts = facts.only(map(idle.__contains__, facts.keys))
        if self.where.larger_than and any(facts.estimated or ()):
            self._notices.warn_once(
                "estimated sizes", "some keys are too big to measure, and are judged by an estimate"
            )
        facts = matching(facts, self.where)
        return Judged(await self._surely_large(facts) if self.wants_sure_sizes else facts, gone)

    async def _surely_large(self, facts: Facts) -> Facts:
        """Leave out the keys that only an estimate puts over `larger_than`."""
        if not (self.where.larger_than and facts.sizes and any(facts.estimated or ())):
            return facts
        sizes = zip(facts.keys, facts.sizes, strict=True)
        estimates = dict(itertools.compress(sizes, facts.estimated or ()))
        doubted = await perhaps_smaller(self.client, estimates, self.where.larger_than)
        for key in doubted:
            log.warning(
                "%s is left alone: it is too big to measure, and may be below the size limit; "
                "to take it, give a lower limit or select it by name",
                printable(key[:120]),
            )
        return facts.only(key not in doubted for key in facts.keys)

    async def terms_of(self, keys: list[bytes]) -> list[tuple[list[bytes], WriteChecks]]:
        """Just before a write: the keys that may still get it, and what it must check for each.

        Since the keys were judged, a replica may have served them, or their primary been replaced.
        """
        if self.where.no_ttl and not self._meets_field_ttls:
            address = self.client.node_for(keys[0])
            server = self.primaries.latest.get(address)
            if not server or server.hashes_with_field_ttls(self.primaries.db) is not None:
                await self.primaries.hear(address)
        terms = WriteChecks()
        if self.where.no_ttl and self._meets_field_ttls:
            terms = WriteChecks(lasting_fields=await lasting_fields(self.client, keys))
        if not self._idle:
            return [(keys, terms)]
        return [
            (each.keys, attrs.evolve(terms, stream=each.stream, longest_idle=each.longest))
            for each in await self._idle.vouch(keys)
            if each.keys
        ]

    def vouched_part(self, state: ScanState) -> ScanState:
        """This state, with the slots that no server can vouch for as gaps."""
        if not (self._idle and self._idle.slots):
            return state
        state = state.without(self._idle.slots)
        return attrs.evolve(state, slots=state.slots.skip(self._idle.slots))

    @property
    def unvouched(self) -> tuple[str, ...]:
        """For each primary whose keys are left out, why they are."""
        return tuple(self._idle.reasons.values()) if self._idle else ()

    @property
    def _meets_field_ttls(self) -> bool:
        servers, db = self.primaries.latest.values(), self.primaries.db
        return self._found_field_ttls or any(each.hashes_with_field_ttls(db) for each in servers)
