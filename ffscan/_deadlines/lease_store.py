"""What leases keep on the server: the names of the keys, and calls of lease.lua."""

import functools
import importlib.resources
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from ffscan._deadlines.units import misfiled_ranges
from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.replies import parse_list, parse_score
from ffscan._scan.members import scan_members
from ffscan._text import printable
from ffscan.state import ALL_SLOTS, key_slot
from ffscan.state._replies import expect

SCRIPT = importlib.resources.files(__package__).joinpath("lease.lua").read_bytes()

NOT_OWNER, APPLIED, BURIED = range(3)
"""What can come of an `Update`."""
UPDATES_PER_CALL = 990
"""Each takes four arguments, and ElastiCache Serverless allows 3,999 in a command."""


class LeaseKeys(NamedTuple):
    """A sorted set, and the keys in its slot that hold version 1 of the stored format."""

    members: bytes
    claims: bytes
    checks: bytes
    stuck: bytes
    dead: bytes


def lease_keys(key: bytes) -> LeaseKeys:
    """Each name ends with the whole of `key`, so no two sets share one."""
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    if not (tag and closed):
        can_be_a_tag = key and b"}" not in key
        tag = key if can_be_a_tag else b"%d" % _numbers_by_slot()[key_slot(key)]
    kinds = (b"claims", b"checks", b"stuck", b"dead")
    return LeaseKeys(key, *(b"ffscan:lease1:{%b}:%b:%b" % (tag, kind, key) for kind in kinds))


@functools.cache
def _numbers_by_slot() -> dict[int, int]:
    """For each slot, the smallest whole number whose digits hash to it."""
    numbers: dict[int, int] = {}
    for number in itertools.count():
        numbers.setdefault(key_slot(b"%d" % number), number)
        if len(numbers) == len(ALL_SLOTS):
            break
    return numbers


@attrs.frozen
class DeadLetter:
    """A member that has used up its attempts, and is no longer in its sorted set."""

    member: bytes
    attempts: int
    error: str
    """Why its last attempt failed."""


class Claimed(NamedTuple):
    """A member that a claim has taken."""

    member: bytes
    score: float
    """As it was filed, before any claim moved it."""
    attempt: int


class Update(NamedTuple):
    """A renewal or a settlement. It has no effect unless `token` still owns the member."""

    member: bytes
    token: bytes
    verb: bytes
    detail: bytes = b""


class Failing(NamedTuple):
    """A member that has failed, and will be tried again."""

    member: bytes
    score: float
    retry_score: float
    error: str


class Standing(NamedTuple):
    """How a sorted set stands. The two lists are samples."""

    now_ms: int
    due: int
    oldest_score: float | None
    """The lowest among those that are due."""
    next_score: float | None
    """The lowest that is not due: by the cutoff after a claim, and otherwise by `now_ms`."""
    misfiled_count: int
    misfiled: list[tuple[bytes, float]]
    failing_count: int
    failing: list[Failing]
    dead: int


class LeaseStore:
    """The steps of the protocol for one sorted set. Each is one round trip.

    They raise what the client raises. `standing` is what the latest reply has said, if anything.
    """

    def __init__(
        self,
        client: Client,
        key: bytes,
        *,
        unit_ms: int = 1,
        lease: float = 0,
        max_attempts: int = 0,
    ) -> None:
        self.key = key
        self.standing: Standing | None = None
        self.now_ms = int(time.time() * 1000)
        """The server's time at the latest reply. Until there is one, our own stands in."""
        self._client = client
        self._keys = lease_keys(key)
        self._unit_ms = unit_ms
        self._settings = (unit_ms, round(lease * 1000), max_attempts)

    async def look(self) -> bool:
        """Read the standing, and erase records that have no member. True if more may be left."""
        return bool(await self._call(b"look", ()))

    async def claim(
        self, token: bytes, count: int, cutoff_ms: float
    ) -> tuple[list[Claimed], list[tuple[bytes, str]]]:
        """Take up to `count` members. Returns the claims, and the new dead letters with why."""
        buried, *rows = expect(await self._call(b"claim", (token, count, cutoff_ms)), list)
        claims = map(Claimed, rows[0::3], map(float, rows[1::3]), rows[2::3])
        return list(claims), [(member, printable(why)) for member, why in buried]

    async def update(self, updates: Sequence[Update]) -> list[int]:
        """Returns `NOT_OWNER`, `APPLIED` or `BURIED` for each. Many take several round trips."""
        verdicts = []
        for first in range(0, len(updates), UPDATES_PER_CALL):
            part = updates[first : first + UPDATES_PER_CALL]
            words = list(itertools.chain.from_iterable(part))
            verdicts += parse_list(await self._call(b"update", words), len(part))
        return verdicts

    async def abandon(self, token: bytes, since_ms: int) -> None:
        """Release whatever was claimed with `token`, which was first used after `since_ms`."""
        await self._call(b"abandon", (token, since_ms))

    async def forget(self, member: bytes) -> bool:
        """Drop a cancelled member's record and dead letter. True if it was a dead letter."""
        # Commands for one key are served while the slot migrates, which the script may not be.
        reads = [("HEXISTS", self._keys.claims, member), ("HEXISTS", self._keys.dead, member)]
        replies = await self._client.batch(reads, key=self._keys.members)
        return any(replies.checked()) and bool(await self._call(b"forget", (member,)))

    async def revive(self, member: bytes) -> bool:
        """File a dead letter as due now. False if there is none."""
        return bool(await self._call(b"revive", (member,)))

    async def dead_letters(self, on_page: Callable[[], object] = lambda: None) -> list[DeadLetter]:
        """All of them, in the order of their members."""
        records: dict[bytes, Any] = {}
        async with scan_members(self._client, self._keys.dead) as pages:
            async for page in pages:
                on_page()
                records.update(zip(page.members, page.values or (), strict=True))
        letters = []
        for member, record in sorted(records.items()):
            attempts, _, error = record.partition(b" ")
            letters.append(DeadLetter(member, int(attempts), printable(error)))
        return letters

    async def _call(self, step: bytes, arguments: Command) -> Any:
        ranges = misfiled_ranges(self._unit_ms, self.now_ms)
        ends = [end for each in ranges for end in (each.low, each.high)]
        words = [step, *self._settings, len(ranges), *ends, *arguments]
        try:
            (reply,) = await self._client.eval_many(SCRIPT, [(self._keys, words)], repeatable=True)
            result, standing = parse_list(reply, 2)
        except ServerError as error:
            if error.code != "WRONGTYPE":
                raise
            key = printable(self._keys.members)
            raise ServerError(f"{key} is not a sorted set", code=error.code) from None
        self.standing = None
        if standing is not None:
            self.standing = _parse_standing(standing)
            self.now_ms = self.standing.now_ms
        return result


def _parse_standing(reply: Any) -> Standing:
    fields = parse_list(reply, len(Standing._fields))
    now_ms, due, oldest, following, misfiled_count, misfiled, failing_count, failing, dead = fields
    return Standing(
        now_ms,
        due,
        None if oldest is None else parse_score(oldest),
        None if following is None else parse_score(following),
        misfiled_count,
        [(member, parse_score(score)) for member, score in misfiled],
        failing_count,
        [
            Failing(member, parse_score(score), parse_score(retry_score), printable(error))
            for member, score, retry_score, error in failing
        ],
        dead,
    )
