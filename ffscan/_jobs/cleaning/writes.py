"""The two changes that can be made to a key, and how each is sent.

Both are safe to repeat.
"""

import contextlib
import hashlib
import importlib.resources
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs

from ffscan import _checks
from ffscan._errors import ServerError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._io.connection import Command, pack
from ffscan._io.touching import leaving_idle_times
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.selector import WriteChecks
from ffscan._keyspace.where import Where
from ffscan.state._replies import has_errors

_SCRIPT = importlib.resources.files(__package__).joinpath("change.lua").read_bytes()
CHANGE_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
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

    verb: ClassVar[str] = "delete"
    past: ClassVar[str] = "deleted"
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
        may_touch = isinstance(self.write, Expire) or self.terms.lasting_fields is not None
        with leaving_idle_times() if may_touch else contextlib.nullcontext():
            return await (self._send_together(keys) if to_one_node else self._send_each(keys))

    async def _send_together(self, keys: list[bytes]) -> list[Any]:
        """Keys that turn out to lie elsewhere are routed afterwards."""
        router = self.client.parts.router
        replies = await router.send_packed(keys[0], self._packed(keys), len(keys))
        if has_errors(replies):
            refused = [
                place
                for place, reply in enumerate(replies)
                if isinstance(reply, ServerError) and reply.code != faults.LOST
            ]
            later = await self._send_each([keys[place] for place in refused])
            for place, reply in zip(refused, later, strict=True):
                replies[place] = reply
        return replies

    async def _send_each(self, keys: list[bytes]) -> list[Any]:
        """Route each key by itself, and wait out refusals."""
        if not self._needs_script:
            commands = [("UNLINK", key) for key in keys]
            return await self.client.pipeline(commands, raise_on_error=False)
        calls = [([key], each) for key, each in zip(keys, self._arguments(keys), strict=True)]
        return await self.client.eval_many(_SCRIPT, calls, repeatable=True)

    @property
    def _needs_script(self) -> bool:
        # An expire always does, because Redis 6.2 has no PEXPIRE LT.
        return bool(self.type or self.where or isinstance(self.write, Expire))

    def _arguments(self, keys: list[bytes]) -> Iterator[Command]:
        """The script's ARGV for each key."""
        where, terms, life_ms = self.where, self.terms, self.write.life_ms
        kind = self.type.lower() if self.type else ""
        idleness = (where.idle_for, terms.longest_idle, terms.stream) if where.idle_for else ()
        rest = where.larger_than or "", *idleness
        no_ttl = b"key" if where.no_ttl else b""
        for key in keys:
            if terms.lasting_fields is not None:
                no_ttl = b"field " + terms.lasting_fields.get(key, b"")
            yield life_ms(key), kind, no_ttl, *rest

    def _packed(self, keys: list[bytes]) -> bytes:
        if not self._needs_script:
            return b"".join([_PACKED_UNLINK % (len(key), key) for key in keys])
        calls = zip(keys, self._arguments(keys), strict=True)
        commands = [("EVALSHA", CHANGE_DIGEST, 1, key, *arguments) for key, arguments in calls]
        return b"".join(pack(commands))
