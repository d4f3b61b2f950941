"""The two changes that can be made to a key, and how each is sent.

Both are safe to repeat.
"""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import attrs

from ffscan import _checks
from ffscan._errors import ServerError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.touching import leaving_idle_times
from ffscan._jobs.backup.format import RecordKind
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.rows import MAX_ROWS, Row, RowScript, bytes_per_call
from ffscan._keyspace.selector import WriteChecks
from ffscan._keyspace.sizes import affordable_parts, turn_to_measure
from ffscan._keyspace.where import Where
from ffscan.state._budget import spans
from ffscan.state._replies import has_errors

CHANGE = RowScript(__package__, "change.lua")
_PER_ROW = 100
"""About the bytes that a row of the script has besides its key."""
_PACKED_UNLINK = b"*2\r\n$6\r\nUNLINK\r\n$%d\r\n%b\r\n"
_CENTURY = 100 * 365 * 86_400


def _seconds_from(low: float) -> _checks.Check:
    return _checks.holds(
        lambda value: type(value) in (int, float) and low <= value <= _CENTURY,
        f"a number of seconds from {low} to 100 years",
    )


@attrs.frozen
class Delete:
    """Remove the key."""

    jitter: ClassVar[float] = 0
    verb: ClassVar[str] = "delete"
    past: ClassVar[str] = "deleted"
    kind: ClassVar[RecordKind] = RecordKind.DELETED
    columns: ClassVar[tuple[Column, ...]] = ()

    def life_ms(self, key: bytes) -> int:
        """The life that it leaves a key."""
        return 0

    def needed_by(self, facts: Facts) -> list[bytes]:
        """The keys that this would change."""
        return facts.keys


@attrs.frozen
class Expire:
    """Give the key `ttl` seconds to live, and up to `jitter` more, unless it has less already."""

    ttl: float = _checks.field(_seconds_from(0.001))
    jitter: float = _checks.field(_seconds_from(0), 0)

    verb: ClassVar[str] = "expire"
    past: ClassVar[str] = "set to expire"
    kind: ClassVar[RecordKind] = RecordKind.GIVEN_TTL
    columns: ClassVar[tuple[Column, ...]] = ("ttl",)

    def life_ms(self, key: bytes) -> int:
        """The jitter follows from the name, so a key that comes twice gets the same life again."""
        share = zlib.crc32(key) / 2**32
        return round((self.ttl + share * self.jitter) * 1000)

    def needed_by(self, facts: Facts) -> list[bytes]:
        """The keys that this would change."""
        assert facts.ttls_ms is not None
        lives = zip(facts.keys, facts.ttls_ms, strict=True)
        return [key for key, left in lives if left < 0 or left > self.life_ms(key)]


Write = Delete | Expire


@attrs.frozen
class Sender:
    """Sends one kind of write. A key's reply is an `Outcome`'s number, or an error."""

    client: Client
    write: Write
    type: str | None
    where: Where
    terms: WriteChecks

    async def send(self, keys: list[bytes], *, to_one_node: bool) -> list[Any]:
        """`to_one_node` is quick if the keys lie on one, as those of a page do."""
        # An expire always needs the script, because Redis 6.2 has no PEXPIRE LT.
        if self.type or self.where or isinstance(self.write, Expire):
            return await self._change(keys, {}, self._options(), to_one_node)
        return await (self._unlink_together(keys) if to_one_node else self._unlink_each(keys))

    async def dump(self, keys: list[bytes], max_size: int, *, to_one_node: bool) -> list[Any]:
        """The replies of one call, which is for the first of the keys and perhaps not for all."""
        keys = next(self._parts(keys))
        if self.where.larger_than:
            keys = next(await affordable_parts(self.client, keys))
        room, options = bytes_per_call(self.client, keys[0]), self._options(max_size)
        with leaving_idle_times():
            rows = self._rows(keys, {keys[0]: "first"})
            return await self._run(
                (*options, room), rows, to_one_node, (*options, room // len(keys))
            )

    async def change_saved(
        self,
        keys: list[bytes],
        digests: Mapping[bytes, str],
        max_size: int,
        idle_for: float | None,
        *,
        to_one_node: bool,
    ) -> list[Any]:
        """Change the keys that still have these digests. `idle_for` overrides the selection's."""
        return await self._change(keys, digests, self._options(max_size, idle_for), to_one_node)

    async def _change(
        self, keys: list[bytes], digests: Mapping[bytes, str], options: Command, to_one_node: bool
    ) -> list[Any]:
        may_touch = (
            digests or isinstance(self.write, Expire) or self.terms.lasting_fields is not None
        )
        replies: list[Any] = []
        with leaving_idle_times() if may_touch else contextlib.nullcontext():
            runs = await affordable_parts(self.client, keys) if self.where.larger_than else [keys]
            for part in itertools.chain.from_iterable(map(self._parts, runs)):
                replies += await self._run((*options, ""), self._rows(part, digests), to_one_node)
        return replies

    async def _run(
        self, options: Command, rows: list[Row], to_one_node: bool, alone: Command | None = None
    ) -> list[Any]:
        turn = turn_to_measure(self.client, rows[0][0])
        usual = self.write.life_ms(rows[0][0]), self._no_ttl, len(rows[0])
        options, alone = (*options, *usual), (*(alone or options), *usual)
        async with turn if self.where.larger_than else contextlib.nullcontext():
            return await CHANGE.run(
                self.client, options, rows, to_one_node=to_one_node, options_alone=alone
            )

    def _parts(self, keys: list[bytes]) -> Iterator[list[bytes]]:
        """The keys for each call of the script."""
        if keys:
            size = bytes_per_call(self.client, keys[0]) // 2
            most = max(1, min(MAX_ROWS, size // _PER_ROW))
            yield from (keys[span] for span in spans(keys, most, size))

    def _options(self, max_size: int | None = None, idle_for: float | None = None) -> Command:
        """The script's first six arguments."""
        where, terms = self.where, self.terms
        least = (where.idle_for or "") if idle_for is None else idle_for
        kind = self.type.lower() if self.type else ""
        return (
            kind,
            where.larger_than or "",
            least,
            terms.longest_idle,
            terms.stream,
            max_size or "",
        )

    def _rows(self, keys: list[bytes], last: Mapping[bytes, str]) -> list[Row]:
        """Each word costs both sides time, so rows end where the rest would be alike in all."""
        life_ms, fields = self.write.life_ms, self.terms.lasting_fields
        if fields is not None:
            return [(k, life_ms(k), b"field " + fields.get(k, b""), last.get(k, b"")) for k in keys]
        if last:
            no_ttl = self._no_ttl
            return [(key, b"%d" % life_ms(key), no_ttl, last.get(key, b"")) for key in keys]
        if self.write.jitter:
            return [(key, b"%d" % life_ms(key)) for key in keys]
        return list(zip(keys))

    @property
    def _no_ttl(self) -> bytes:
        return b"key" if self.where.no_ttl else b""

    async def _unlink_together(self, keys: list[bytes]) -> list[Any]:
        """Keys that turn out to lie elsewhere are routed afterwards."""
        router = self.client.parts.router
        packed = b"".join([_PACKED_UNLINK % (len(key), key) for key in keys])
        replies = await router.send_packed(keys[0], packed, len(keys))
        if has_errors(replies):
            refused = [
                place
                for place, reply in enumerate(replies)
                if isinstance(reply, ServerError) and reply.code != faults.LOST
            ]
            later = await self._unlink_each([keys[place] for place in refused])
            for place, reply in zip(refused, later, strict=True):
                replies[place] = reply
        return replies

    async def _unlink_each(self, keys: list[bytes]) -> list[Any]:
        """Route each key by itself, and wait out refusals."""
        return await self.client.pipeline([("UNLINK", key) for key in keys], raise_on_error=False)
