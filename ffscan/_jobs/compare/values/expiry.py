"""Comparing when keys and hash fields expire.

A copy keeps either the time that is left or the date. Between servers whose clocks differ it cannot
keep both, so two expiries are the same if they agree in either way.
"""

from typing import Any, NamedTuple

import trio

from ffscan._errors import AccessError
from ffscan._io.client import Client
from ffscan._io.connection import Command, pack
from ffscan._io.lookup import KEY
from ffscan._jobs.compare.values import meaning
from ffscan._jobs.compare.values.meaning import ABSENT, NO_TTL, Disparity
from ffscan._jobs.compare.values.sides import Sides, ask
from ffscan.state._node_replies import info_field

_MOST_DOUBT_MS = 250
"""A slower reading gets no more benefit of the doubt. Its key is a suspect, and is read again."""
_FIELDS_AT_ONCE = 1000
(_INFO,) = pack([("INFO", "server")])


class Timed(NamedTuple):
    """Milliseconds that a server told at about `at_ms` on Trio's clock."""

    values: list[int]
    at_ms: int
    doubt_ms: int

    @classmethod
    def since(cls, started: float, values: list[int]) -> "Timed":
        """For replies that have just come, to commands that were sent at `started`."""
        half = (trio.current_time() - started) / 2
        return cls(
            values, round((started + half) * 1000), min(_MOST_DOUBT_MS, int(half * 1000)) + 2
        )


async def unequal_expiries(sides: Sides, key: bytes, first: Timed, second: Timed) -> list[int]:
    """The places where TTLs, as the nodes of `key` told them, differ beyond the tolerance."""
    shift = first.at_ms - second.at_ms
    slack = sides.tolerance_ms + first.doubt_ms + second.doubt_ms
    places = meaning.unequal_ttls(first.values, second.values, shift, slack)
    if all(NO_TTL in (first.values[i], second.values[i]) for i in places):
        return places
    one, other = await sides.on_both(lambda client: _clock(client, key))
    if not one.values or not other.values:
        return places
    shift += (one.values[0] - one.at_ms) - (other.values[0] - other.at_ms)
    slack += one.doubt_ms + other.doubt_ms
    by_date = set(meaning.unequal_ttls(first.values, second.values, shift, slack))
    return [place for place in places if place in by_date]


async def compare_fields(
    sides: Sides, key: bytes, first: dict[bytes, Any], second: dict[bytes, Any]
) -> Disparity | None:
    """How some fields of a hash differ, TTLs included.

    A field that has expired on one side is the same as one that is about to on the other.
    """
    fields = sorted(first.keys() | second.keys())
    for start in range(0, len(fields), _FIELDS_AT_ONCE):
        some = fields[start : start + _FIELDS_AT_ONCE]
        if found := await _compare_some(sides, key, some, first, second):
            return found
    return None


async def have_field_ttls(sides: Sides, key: bytes) -> bool:
    """Whether the key's node on either side has the feature."""
    return await _has_them(sides, sides.first, key) or await _has_them(sides, sides.second, key)


async def _compare_some(
    sides: Sides, key: bytes, fields: list[bytes], first: dict[bytes, Any], second: dict[bytes, Any]
) -> Disparity | None:
    one, other = await sides.on_both(lambda client: _field_ttls(sides, client, key, fields))

    def counts(field: bytes, ttl: int, opposite: dict[bytes, Any]) -> bool:
        is_going = ttl != NO_TTL and meaning.is_about_to_expire(ttl, sides.tolerance_ms)
        return field in opposite or not is_going

    contents = [
        {
            field: own[field]
            for field, ttl in zip(fields, ttls.values, strict=True)
            if field in own and counts(field, ttl, opposite)
        }
        for own, ttls, opposite in ((first, one, second), (second, other, first))
    ]
    if found := meaning.disparity("hash", contents[0], contents[1]):
        return found
    for place in await unequal_expiries(sides, key, one, other):
        if fields[place] in contents[0]:
            ttls = meaning.in_ttls(one.values[place], other.values[place])
            return Disparity("ttl", f"field {meaning.quoted(fields[place])} has {ttls}")
    return None


async def _field_ttls(sides: Sides, client: Client, key: bytes, fields: list[bytes]) -> Timed:
    if not await _has_them(sides, client, key):
        return Timed.since(trio.current_time(), [NO_TTL] * len(fields))
    started = trio.current_time()
    (ttls,) = await ask(client, [key], _question(fields))
    return Timed.since(started, ttls or [ABSENT] * len(fields))


async def _has_them(sides: Sides, client: Client, key: bytes) -> bool:
    refusal = await sides.refusal(client, key, _question([b"any"]))
    if isinstance(refusal, AccessError):
        raise refusal
    return refusal is None


def _question(fields: list[bytes]) -> Command:
    return "HPTTL", KEY, "FIELDS", len(fields), *fields


async def _clock(client: Client, key: bytes) -> Timed:
    """The date on the key's node, or no value if it does not tell. A reader may not run TIME."""
    started = trio.current_time()
    (info,) = await client.parts.router.send_packed(key, _INFO, 1)
    digits = info_field(info, b"server_time_usec") if isinstance(info, bytes) else ""
    return Timed.since(started, [int(digits) // 1000] if digits and digits.isdecimal() else [])
