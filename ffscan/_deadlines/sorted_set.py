"""A sorted set as a source of deadlines: each member's score is the time at which it is due."""

import math
import secrets
from collections.abc import Sequence
from typing import Any

from ffscan._deadlines.sweep import Due, Entry, Sweep, seek, sleep_before
from ffscan._errors import ServerError
from ffscan._io.batch import Replies
from ffscan._io.client import Client
from ffscan._io.connection import Command, pack
from ffscan._io.replies import parse_list, parse_score, parse_scored, parse_time
from ffscan._text import printable
from ffscan.state._replies import expect

_SEEKING_PAGE = 50
"""The fewest rows in a page that looks for the sweep's position."""
_ABSENT = b"ffscan:probe:" + secrets.token_hex(8).encode()
"""A member that is in no set."""
_REMOVE_UNLESS_MOVED = b"""
for i = 1, #ARGV, 2 do
  if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[i])) == tonumber(ARGV[i + 1]) then
    redis.call('ZREM', KEYS[1], ARGV[i])
  end
end
"""
_REMOVE_NOTHING = b"""
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then
  redis.call('ZREM', KEYS[1], ARGV[1])
end
"""


class SortedSet:
    """A `Source` that reads the sorted set `key`. It pages by rank, so depth costs nothing.

    `unit_ms` is the milliseconds per unit of score: 1000 for seconds. With `all_ours=False` the
    backlog is estimated from the share of entries that have not been `FOREIGN` so far.

    A missing key is an empty set. The methods raise `ServerError` for a key of another type, and
    whatever the client raises.
    """

    def __init__(
        self, client: Client, key: bytes | str, *, unit_ms: int, all_ours: bool = True
    ) -> None:
        self.key = key.encode() if isinstance(key, str) else key
        self.unit_ms = unit_ms
        self._client = client
        self._all_ours = all_ours

    async def fetch(self, sweep: Sweep, limit: int) -> Due:
        """The sweep's next entries, as `Source.fetch` describes. It changes nothing."""
        if sweep.cutoff_ms is not None or sweep.after is not None:
            return await self.read_page(sweep, limit, sweep.cutoff_ms)
        head, _ = await self.read_head()
        if head.last:
            return head
        return await self.read_page(sweep, limit, head.now_ms)

    async def read_head(self, *also: Command) -> tuple[Due, list[Any]]:
        """A `Due` without entries, whose `last` says that none is due, and the replies to `also`.

        Most cycles end here, so this reads one entry and builds next to nothing.
        """
        replies = await self._client.batch([_head_of(self.key), *also], key=self.key, clock=True)
        head, *others = self._values(replies)
        scores, _ = parse_scored(head, replies.node)
        now_ms = replies.now_ms
        if scores and scores[0] <= now_ms / self.unit_ms:
            return Due((), now_ms, last=False), others
        next_due_ms = self._in_ms(scores[0]) if scores else None
        return Due((), now_ms, last=True, next_due_ms=next_due_ms), others

    async def read_page(
        self, sweep: Sweep, limit: int, cutoff_ms: int | None, slack: int = 0
    ) -> Due:
        """Like `fetch`, for what is due by `cutoff_ms`, or by now if that is None.

        Up to `slack` entries more than `sweep.rank` may lie behind the sweep, at no extra cost.
        """
        # A page starts one entry early, so that the overlap shows that nothing was skipped.
        rank = max(0, sweep.rank - 1)
        size = limit + slack + 2
        step_back = max(size, _SEEKING_PAGE) // 2
        while True:
            rows, now_ms, total = await self._read(rank, size, cutoff_ms)
            side = seek(rank, rows, size, sweep.after)
            if side == 0:
                break
            if side > 0:
                rank = max(0, rank - step_back)
                step_back *= 2
            else:
                rank += size - 1
            size = max(size, _SEEKING_PAGE)

        if cutoff_ms is None:
            cutoff_ms = now_ms
        cutoff = cutoff_ms / self.unit_ms
        fresh = [row for row in rows if sweep.after is None or row > sweep.after]
        due = [row for row in fresh if row.score <= cutoff]
        later = fresh[len(due) :]
        rank += len(rows) - len(fresh)
        last = (len(rows) < size or bool(later)) and len(due) <= limit
        return Due(
            due[:limit],
            cutoff_ms if sweep.cutoff_ms is None else now_ms,
            last=last,
            rank=rank,
            total=max(len(due), total - rank) if due else 0,
            mixed=not self._all_ours,
            node=self._client.node_for(self.key),
            next_due_ms=self._in_ms(later[0].score) if last and later else None,
        )

    async def read_range(self, low: float, high: float, limit: int) -> tuple[list[Entry], int]:
        """The first entries whose scores lie from `low` to `high`, and how many there are."""
        commands: list[Command] = [
            ("ZRANGE", self.key, low, high, "BYSCORE", "LIMIT", 0, limit, "WITHSCORES"),
            ("ZCOUNT", self.key, low, high),
        ]
        replies = await self._client.batch(commands, key=self.key)
        flat, total = self._values(replies)
        return list(map(Entry, *parse_scored(flat, replies.node))), expect(total, int, replies.node)

    async def still_filed(self, entries: Sequence[Entry]) -> list[bool]:
        """Whether each entry is still in the set, with the same score."""
        if not entries:
            return []
        command: Command = ("ZMSCORE", self.key, *(entry.member for entry in entries))
        replies = await self._client.batch([command], key=self.key)
        scores = parse_list(self._values(replies)[0], len(entries), replies.node)
        return [
            score is not None and parse_score(score, replies.node) == entry.score
            for entry, score in zip(entries, scores, strict=True)
        ]

    async def remove(self, entries: Sequence[Entry]) -> None:
        """Remove each entry whose score has not changed. If cancelled, that may still happen."""
        if not entries:
            return
        pairs = [part for entry in entries for part in (entry.member, entry.score)]
        await self._run(_REMOVE_UNLESS_MOVED, pairs)

    async def check_removal(self) -> None:
        """Raise what `remove` would, if the server refuses it at present. It changes nothing."""
        await self._run(_REMOVE_NOTHING, [_ABSENT])

    async def _run(self, script: bytes, args: Command) -> None:
        (reply,) = await self._client.eval_many(script, [([self.key], args)], repeatable=True)
        if isinstance(reply, Exception):
            raise reply

    async def _read(
        self, rank: int, size: int, cutoff_ms: int | None
    ) -> tuple[list[Entry], int, int]:
        """A page of entries, the server's time, and how many are due, or 0 without a cutoff."""
        commands: list[Command] = [("ZRANGE", self.key, rank, rank + size - 1, "WITHSCORES")]
        if cutoff_ms is not None:
            commands.append(("ZCOUNT", self.key, "-inf", cutoff_ms / self.unit_ms))
        replies = await self._client.batch(commands, key=self.key, clock=True)
        values = self._values(replies)
        entries = list(map(Entry, *parse_scored(values[0], replies.node)))
        total = 0 if cutoff_ms is None else expect(values[1], int, replies.node)
        return entries, replies.now_ms, total

    def _in_ms(self, score: float) -> float | None:
        due_ms = score * self.unit_ms
        return due_ms if math.isfinite(due_ms) else None

    def _values(self, replies: Replies) -> list[Any]:
        try:
            return replies.checked()
        except ServerError as error:
            if error.code != "WRONGTYPE":
                raise
            raise ServerError(
                f"{printable(self.key)} is not a sorted set", code=error.code
            ) from None


async def seconds_until_due(client: Client, keys: Sequence[bytes], unit_ms: int) -> list[float]:
    """For each of these sorted sets of one node, the time until its first entry is due.

    It is one round trip, and follows no redirect, so that no key waits for another. A set that
    cannot be read gets 0, as does one with an entry that is due. An empty one gets infinity.
    """
    packed = b"".join(pack([("TIME",), *map(_head_of, keys)]))
    time, *heads = await client.parts.router.send_packed(keys[0], packed, 1 + len(keys))
    now_ms = parse_time(time)

    def until_due(head: Any) -> float:
        if isinstance(head, Exception):
            return 0
        scores, _ = parse_scored(head)
        due_ms = scores[0] * unit_ms if scores else math.inf
        if due_ms <= now_ms:
            return 0
        return sleep_before(due_ms, now_ms) if due_ms < math.inf else math.inf

    return list(map(until_due, heads))


def _head_of(key: bytes) -> Command:
    return b"ZRANGE", key, b"0", b"0", b"WITHSCORES"
