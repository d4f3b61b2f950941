"""Reading how timers stand, for a person to look at. docs/leases.md gives the stored format.

Nothing here writes or runs a script, and no command's cost grows with the size of a set. Whether a
claimed member is running or waits for a retry is only in its record, so a bounded number of records
is read. Beyond that number, the sizes of the keys give an estimate.
"""

import collections
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Literal, NamedTuple

import attrs

from ffscan._deadlines.lease_store import lease_keys
from ffscan._deadlines.units import misfiled_ranges, why_held
from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.replies import parse_score
from ffscan._scan.members import scan_members
from ffscan._text import printable

State = Literal["waiting", "overdue", "running", "retrying", "dead", "held"]
STATES: tuple[State, ...] = ("waiting", "overdue", "running", "retrying", "dead", "held")

PAGE = 500
"""The most members that one command names."""


@attrs.frozen
class Timer:
    """One member of one sorted set."""

    key: bytes
    member: bytes
    state: State
    due_ms: float | None = None
    """When it is next due or, while it runs, when it was. None if it is dead or held."""
    attempts: int = 0
    error: str = ""
    """Its last failure, or why it is held."""


class Size(NamedTuple):
    """How many members a sorted set has, how many of those are held, and what is kept beside it."""

    filed: int
    held: int
    records: int
    dead: int
    now_ms: int

    @property
    def exists(self) -> bool:
        return bool(self.filed or self.records or self.dead)


@attrs.frozen
class Overview:
    """How one sorted set stands."""

    counts: dict[State, int]
    """A retry whose wait is over counts as both retrying and overdue."""
    exact: bool
    """False if waiting, running and retrying are estimates. The other counts are always exact."""
    upcoming: list[Timer]
    """The first in line, of those that are neither running nor held."""
    examples: list[Timer]
    """Some that are running, retrying or held."""


class _Record(NamedTuple):
    is_leased: bool
    is_parked: bool
    """The member still has the score that ffscan gave it, so it was not moved or cancelled."""
    attempts: int
    due: float
    error: str


class _Stored(NamedTuple):
    """What a sorted set and its claims hold for one member."""

    member: bytes
    score: float | None
    record: _Record | None


class TimerSet:
    """Reads one sorted set and the keys beside it. Its methods raise what the client raises."""

    def __init__(self, client: Client, key: bytes, unit_ms: int) -> None:
        self.key = key
        self._client = client
        self._keys = lease_keys(key)
        self._unit_ms = unit_ms

    async def size(self) -> Size:
        keys = self._keys
        clock = await self._client.batch([("HLEN", keys.dead)], key=self.key, clock=True)
        (dead,) = clock.checked()
        filed, records, *held = await self._read(
            ("ZCARD", self.key),
            ("HLEN", keys.claims),
            *(("ZCOUNT", self.key, *ends) for ends in self._held_ranges(clock.now_ms)),
        )
        return Size(filed, sum(held), records, dead, clock.now_ms)

    async def overview(self, size: Size, *, top: int, most_records: int) -> Overview:
        """Count the timers, and list `top` of each kind.

        It reads up to `most_records` of the records whose time has passed, and as many of the rest.
        """
        checks, now_ms = self._keys.checks, size.now_ms
        passed, ahead, ahead_count, records, failed, filed, *overdue = await self._read(
            ("ZRANGEBYSCORE", checks, "-inf", now_ms, "LIMIT", 0, most_records),
            ("ZRANGEBYSCORE", checks, f"({now_ms}", "+inf", "LIMIT", 0, most_records),
            ("ZCOUNT", checks, f"({now_ms}", "+inf"),
            ("ZCARD", checks),
            ("ZCARD", self._keys.stuck),
            ("ZCARD", self.key),
            *(("ZCOUNT", self.key, *ends) for ends in self._usable_ranges(now_ms, due_only=True)),
        )
        entries = await self._entries(list(dict.fromkeys(ahead + passed)), now_ms)
        timers = self._timers(entries, now_ms)
        seen = collections.Counter(timer.state for timer in timers)

        # Members that are parked in the future are not waiting, whether or not they were read.
        unread_ahead = ahead_count - len(ahead)
        parked = unread_ahead + sum(self._is_parked_ahead(each, now_ms) for each in entries)
        # A record that has gone since it was listed was that of a handler which has just ended.
        ended = sum(each.record is None for each in entries[: len(ahead)])
        unread = max(0, records - len(entries))
        read_failed = sum(bool(each.record and each.record.error) for each in entries)
        unread_failed = min(unread, max(0, failed - read_failed))
        counts: dict[State, int] = {
            "waiting": max(0, filed - size.held - sum(overdue) - parked - ended),
            "overdue": sum(overdue),
            "running": seen["running"] + ended + min(unread - unread_failed, unread_ahead),
            "retrying": seen["retrying"] + unread_failed,
            "dead": size.dead,
            "held": size.held,
        }

        usable = self._usable_ranges(now_ms, due_only=False)
        first = await self._first(usable, top + seen["running"], now_ms)
        upcoming = [each for each in first if each.state != "running"][:top]
        examples = await self._first(self._held_ranges(now_ms), min(top, size.held), now_ms)
        for state in "running", "retrying":
            examples += earliest([each for each in timers if each.state == state], top)
        return Overview(counts, not unread, upcoming, examples)

    async def find(self, members: Sequence[bytes], now_ms: int) -> list[Timer]:
        """Those of `members` that are here. One that was filed again after it died comes twice."""
        timers = self._timers(await self._entries(members, now_ms), now_ms)
        for page in _pages(members):
            (letters,) = await self._read(("HMGET", self._keys.dead, *page))
            timers += [self._dead(*pair) for pair in zip(page, letters, strict=True) if pair[1]]
        return timers

    async def dead_letters(self) -> AsyncGenerator[list[Timer], None]:
        """Every dead letter at least once, a page at a time. Close it if you leave it early."""
        async with scan_members(self._client, self._keys.dead, count=PAGE) as pages:
            async for page in pages:
                pairs = zip(page.members, page.values or (), strict=True)
                yield [self._dead(*pair) for pair in pairs]

    async def _first(
        self, ranges: Sequence[tuple[str, str]], count: int, now_ms: int
    ) -> list[Timer]:
        """The `count` timers with the lowest scores in these ranges."""
        members: list[bytes] = []
        for ends in ranges:
            if room := count - len(members):
                (page,) = await self._read(("ZRANGEBYSCORE", self.key, *ends, "LIMIT", 0, room))
                members += page
        return self._timers(await self._entries(members, now_ms), now_ms)

    async def _entries(self, members: Sequence[bytes], now_ms: int) -> list[_Stored]:
        entries = []
        for page in _pages(members):
            scores, records = await self._read(
                ("ZMSCORE", self.key, *page), ("HMGET", self._keys.claims, *page)
            )
            for member, reply, text in zip(page, scores, records, strict=True):
                score = None if reply is None else parse_score(reply)
                try:
                    record = None if text is None else _parse_record(text, score, now_ms)
                except ValueError:
                    raise _not_ours(self._keys.claims, member) from None
                entries.append(_Stored(member, score, record))
        return entries

    def _timers(self, entries: Sequence[_Stored], now_ms: int) -> list[Timer]:
        timers = (_timer(self.key, entry, self._unit_ms, now_ms) for entry in entries)
        return [timer for timer in timers if timer]

    def _dead(self, member: bytes, letter: Any) -> Timer:
        attempts, _, error = letter.partition(b" ")
        if not attempts.isdigit():
            raise _not_ours(self._keys.dead, member)
        return Timer(self.key, member, "dead", None, int(attempts), printable(error))

    def _is_parked_ahead(self, entry: _Stored, now_ms: int) -> bool:
        _, score, record = entry
        return bool(record and record.is_parked and score and score * self._unit_ms > now_ms)

    def _held_ranges(self, now_ms: int) -> list[tuple[str, str]]:
        return [(repr(low), repr(high)) for low, high, _ in misfiled_ranges(self._unit_ms, now_ms)]

    def _usable_ranges(self, now_ms: int, *, due_only: bool) -> list[tuple[str, str]]:
        """The scores between those that are held, as ZCOUNT takes them."""
        last = now_ms / self._unit_ms if due_only else float("inf")
        ranges, start = [], "-inf"
        for low, high, _ in misfiled_ranges(self._unit_ms, now_ms):
            if low < last:
                ranges.append((start, f"({low!r}"))
                start = f"({high!r}"
        return [*ranges, (start, repr(last))]

    async def _read(self, *commands: Command) -> list[Any]:
        try:
            return (await self._client.batch(commands, key=self.key)).checked()
        except ServerError as error:
            if error.code != "WRONGTYPE":
                raise
            message = f"{printable(self.key)} is not a sorted set, so it holds no timers"
            raise ServerError(f"{message}; check the key", code=error.code) from None


def earliest(timers: Sequence[Timer], count: int) -> list[Timer]:
    """The `count` timers that are due first."""
    return sorted(timers, key=lambda each: (each.due_ms or 0, each.member))[:count]


def _parse_record(text: bytes, score: float | None, now_ms: int) -> _Record:
    owner, attempts, due, parked, ends, error = text.split(b" ", 5)
    is_leased = owner != b"-" and now_ms < int(ends)
    return _Record(is_leased, score == float(parked), int(attempts), float(due), printable(error))


def _timer(key: bytes, entry: _Stored, unit_ms: int, now_ms: int) -> Timer | None:
    """What an entry amounts to. None if the member is neither filed nor running."""
    member, score, record = entry
    if record and record.is_leased:
        return Timer(key, member, "running", record.due * unit_ms, record.attempts, record.error)
    if score is None:
        return None
    if why := why_held(score, unit_ms, now_ms):
        return Timer(key, member, "held", error=why)
    due_ms = score * unit_ms
    state: State = "overdue" if due_ms <= now_ms else "waiting"
    if record and record.is_parked:
        state = "retrying" if record.error else state
        return Timer(key, member, state, due_ms, record.attempts, record.error)
    return Timer(key, member, state, due_ms)


def _pages(members: Sequence[bytes]) -> list[Sequence[bytes]]:
    return [members[start : start + PAGE] for start in range(0, len(members), PAGE)]


def _not_ours(key: bytes, field: bytes) -> ServerError:
    return ServerError(
        f"{printable(key)} has the field {printable(field)}, which ffscan did not write; "
        "delete that field"
    )
