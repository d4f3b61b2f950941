"""A ready-made scanner that calls a handler for what is due in a sorted set of deadlines."""

import datetime
import zlib
from collections.abc import Awaitable, Callable
from typing import ClassVar, Literal, TypeVar

import attrs
import trio

from ffscan import _checks
from ffscan._awaiting import must_be_awaited
from ffscan._deadlines import eviction
from ffscan._deadlines.claims import LeaseTerms
from ffscan._deadlines.dry_run import list_what_is_due
from ffscan._deadlines.lease_holder import LeaseHolder
from ffscan._deadlines.lease_store import DeadLetter, LeaseStore
from ffscan._deadlines.sorted_set import SortedSet
from ffscan._deadlines.workers import DueItem as DueItem
from ffscan._deadlines.workers import Workers
from ffscan._errors import ConfigError, NodeError, ScanError, ServerError
from ffscan._io.client import PATIENCE, Client, with_trio
from ffscan._io.faults import LOST
from ffscan._runner.again import Again
from ffscan._runner.context import ScanContext, check_interval
from ffscan._runner.site import check_partitions
from ffscan.state._replies import raise_first_error

T = TypeVar("T")

_PLACEHOLDER = "{partition}"
_LONGEST_WAIT = 30 * 86_400
"""The most seconds in a lease or a back-off, so that a score that they move is still a date."""


def _check_wait(least: float, hint: str = "") -> _checks.Check:
    return _checks.holds(
        lambda value: type(value) in (int, float) and least <= value <= _LONGEST_WAIT,
        f"a number of seconds, at least {least} and at most 30 days{hint}",
    )


@attrs.frozen(kw_only=True)
class DeadlineScanner:
    """Calls `handler(ctx, item)` for each member of a sorted set whose time has come.

    Any number of processes may run it: each claims a member for `lease` seconds before it starts
    the handler, and renews the claim while that runs. Delivery is at least once. A plain function
    runs in a thread. A member whose score only makes sense in another unit is held, as stuck.

    When the handler returns, the member is removed, or filed anew if it returned `Again`, unless
    it was moved or cancelled meanwhile. Text that it returns is the name under which the member is
    counted. If it raises, or takes longer than `handler_timeout`, the member is reported as stuck
    and tried again, and after `max_attempts` it becomes a dead letter. A `NodeError` fails the
    partition and uses up no attempt.

    Once the run is cancelled no handler starts. Those that end within `Config.grace` are settled,
    and the others are cancelled and their members stay. A dry run lists the members with their due
    dates, and calls no handler. A bad argument raises `ConfigError`.
    """

    name: str = _checks.field(_checks.text)
    key: str = _checks.field(_checks.text)
    """One key, or a template in which `{partition}` stands for the partition's number."""
    unit: Literal["seconds", "milliseconds"] = _checks.field(
        _checks.one_of("seconds", "milliseconds")
    )
    """What the scores count, as Unix time. The server's clock decides what is due."""
    handler: Callable[[ScanContext, DueItem], object] = _checks.field(_checks.handler)
    partitions: int | None = _checks.field(check_partitions, None)
    """How many keys the template stands for. None takes `Config.partitions`."""
    interval: float = _checks.field(check_interval, 1.0)
    batch: int = _checks.field(_checks.whole(1, 1000), 50)
    """How many handlers run at once in each partition."""
    handler_timeout: float = _checks.field(_checks.seconds, 10.0)
    rate: float | None = _checks.field(_checks.per_second, None)
    """The most items per second, over all partitions. None means no cap."""
    concurrency: int = _checks.field(_checks.whole(1, 100_000), 500)
    """How many handlers run at once, over all partitions."""
    lease: float = _checks.field(_check_wait(0.1, " (leave it out for 30 seconds)"), 30.0)
    """For how many seconds a claim keeps other processes off a member."""
    max_attempts: int = _checks.field(_checks.whole(1, 10**6), 20)
    """How often a member is tried before it becomes a dead letter."""
    backoff: float = _checks.field(_check_wait(0), 1.0)
    """The seconds before the first retry. Each further one waits twice as long, up to an hour."""
    allow_eviction: bool = _checks.field(_checks.flag, False)
    """Accept a server whose `maxmemory-policy` lets it evict the sorted sets."""

    runs_on_trio: ClassVar[bool] = True
    supports_dry_run: ClassVar[bool] = True
    supported_backends: ClassVar[tuple[str, ...]] = ("redis",)
    quiet_outcomes: ClassVar[frozenset[str]] = frozenset({"error"})

    def __attrs_post_init__(self) -> None:
        if _PLACEHOLDER not in self.key:
            if self.partitions not in (None, 1):
                raise ConfigError(f"key must contain {_PLACEHOLDER} when there are partitions")
            object.__setattr__(self, "partitions", 1)

    @property
    def unit_ms(self) -> int:
        """Milliseconds per unit of score."""
        return 1000 if self.unit == "seconds" else 1

    def check_run_config(self, *, backend: str, partitions: int | None) -> None:
        """Raise `ConfigError` if nothing says how many keys the template stands for."""
        if not (self.partitions or partitions):
            raise ConfigError("key is a template; set partitions too")

    async def scan_partition(self, ctx: ScanContext) -> None:
        """Start the handlers of everything that is due in this partition's sorted set."""
        key = self._key_of(ctx.partition)
        if not self.allow_eviction:
            await eviction.report_eviction(ctx, key)
        if ctx.dry_run:
            with ctx.without_deadline():
                await list_what_is_due(ctx, SortedSet(ctx.client, key, unit_ms=self.unit_ms))
        else:
            await ctx.shared((LeaseHolder, key), lambda: self._holder(ctx, key)).visit()

    def key_for(self, member: bytes | str) -> str:
        """The sorted set in which `member` belongs.

        Its partition is the CRC-32 of its bytes, as zlib computes it, modulo `partitions`. Text
        counts as UTF-8. Raises `ConfigError` if `key` is a template and `partitions` is not set.
        """
        return self._key_of(zlib.crc32(_as_member(member)) % self._partition_count())

    @must_be_awaited
    async def schedule(
        self,
        client: Client,
        member: bytes | str,
        *,
        after: float | None = None,
        at: datetime.datetime | None = None,
        timeout: float = PATIENCE,
    ) -> None:
        """File `member`, or move its deadline. If this is cancelled, that may still happen.

        Args:
            client: From `ffscan.connect`, or a handler's `ctx.client`.
            member: It goes into the sorted set that `key_for` names.
            after: Seconds from now, by the clock of the server that holds the set.
            at: A datetime with a time zone. A time that has passed is due at once.
            timeout: The most seconds to wait for the server. The default outlasts a failover.

        Raises:
            ConfigError: Not exactly one of `after` and `at` is given, or an argument is wrong.
            NodeError: The server is down, or has not answered in time.
            ServerError: The server refused, or may evict the set and `allow_eviction` is not set.
        """
        key = self.key_for(member)
        when = Again(after=after, at=at)

        async def file(client: Client, _: object) -> None:
            # ZCOUNT brings the clock of the node that holds the set, wherever that is by now.
            reads = [("ZCOUNT", key, 0, 0), *([] if self.allow_eviction else [eviction.ASK])]
            replies = await client.batch(reads, key=key, clock=when.at is None)
            raise_first_error(replies.values[:1])
            if why := eviction.why_evictable(replies.node, replies.values[-1]):
                raise ServerError(why, node=replies.node)
            if when.at is None:
                due_ms = replies.now_ms + (when.after or 0) * 1000
            else:
                due_ms = when.at.timestamp() * 1000
            await client.execute("ZADD", key, due_ms / self.unit_ms, member)

        await _within(timeout, client, file)

    @must_be_awaited
    async def cancel(
        self, client: Client, member: bytes | str, *, timeout: float = PATIENCE
    ) -> bool:
        """Remove `member` or its dead letter, and return whether there was either.

        A handler that has started goes on. It waits, raises and is cancelled as `schedule` is.
        """
        key = self.key_for(member)

        async def remove(client: Client, _: object) -> bool:
            was_filed = bool(await client.execute("ZREM", key, member))
            return await LeaseStore(client, key.encode()).forget(_as_member(member)) or was_filed

        return await _within(timeout, client, remove)

    async def dead(self, client: Client, *, timeout: float = PATIENCE) -> list[DeadLetter]:
        """The dead letters of all partitions, each with its `member`, `attempts` and `error`.

        It changes nothing, and raises as `schedule` does. `timeout` is for each page of them.
        """
        keys = self._keys()

        async def read(client: Client, on_answer: Callable[[], None]) -> list[DeadLetter]:
            letters = []
            for key in keys:
                letters += await LeaseStore(client, key).dead_letters(on_answer)
                on_answer()
            return letters

        return await _within(timeout, client, read)

    @must_be_awaited
    async def revive(
        self, client: Client, member: bytes | str, *, timeout: float = PATIENCE
    ) -> bool:
        """File a dead letter as due now, with no attempts used. Returns whether there was one.

        It raises and is cancelled as `schedule` is. `timeout` is for each partition.
        """
        # A producer with a rule of its own may have filed it in any partition.
        likeliest = self.key_for(member).encode()
        keys = sorted(self._keys(), key=lambda key: key != likeliest)

        async def find(client: Client, on_answer: Callable[[], None]) -> bool:
            for key in keys:
                if await LeaseStore(client, key, unit_ms=self.unit_ms).revive(_as_member(member)):
                    return True
                on_answer()
            return False

        return await _within(timeout, client, find)

    def _keys(self) -> list[bytes]:
        return [self._key_of(number).encode() for number in range(self._partition_count())]

    def _partition_count(self) -> int:
        if self.partitions is None:
            raise ConfigError(
                "key is a template, and a producer cannot see Config.partitions; "
                "set partitions on the DeadlineScanner itself"
            )
        return self.partitions

    def _key_of(self, partition: int) -> str:
        return self.key.replace(_PLACEHOLDER, str(partition))

    def _holder(self, ctx: ScanContext, key: str) -> LeaseHolder:
        terms = LeaseTerms(
            name=self.name,
            unit_ms=self.unit_ms,
            lease=self.lease,
            max_attempts=self.max_attempts,
            backoff=self.backoff,
            batch=self.batch,
        )
        return LeaseHolder(ctx, key.encode(), terms, ctx.shared(Workers, self._workers))

    def _workers(self) -> Workers:
        return Workers(
            self.handler, timeout=self.handler_timeout, concurrency=self.concurrency, rate=self.rate
        )


async def _within(
    timeout: float, client: Client, work: Callable[[Client, Callable[[], None]], Awaitable[T]]
) -> T:
    """Do `work` on Trio, or raise `NodeError`. Its second argument starts the time anew."""
    _checks.seconds("timeout", timeout)

    async def limited(client: Client) -> T:
        def on_answer() -> None:
            scope.relative_deadline = timeout

        with trio.move_on_after(timeout) as scope:
            try:
                return await work(client, on_answer)
            except ScanError as error:
                raise NodeError(str(error)) from error
        raise NodeError(
            f"the server has not answered in {timeout:g} s; check that it is running, "
            "or raise timeout",
            code=LOST,
        )

    return await with_trio(client, limited)


def _as_member(member: object) -> bytes:
    if isinstance(member, bytes):
        return member
    if not isinstance(member, str):
        raise ConfigError(f"member must be text or bytes, not {type(member).__name__}")
    try:
        return member.encode()
    except UnicodeEncodeError:
        raise ConfigError("member is not valid Unicode text; give it as bytes") from None
