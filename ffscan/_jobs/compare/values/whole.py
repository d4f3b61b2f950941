"""Comparing values that are small enough to be read whole, many in a round trip."""

import collections
from collections.abc import Sequence
from typing import Any

from ffscan._io.connection import Command
from ffscan._io.lookup import KEY
from ffscan._jobs.compare.values import meaning
from ffscan._jobs.compare.values.expiry import compare_fields, have_field_ttls
from ffscan._jobs.compare.values.meaning import CHANGED, TYPE_OF_PAYLOAD, Disparity
from ffscan._jobs.compare.values.sides import Sides, ask, types_of
from ffscan._tasks import for_each

_DUMP = ("DUMP",)
_READS: dict[str, Command] = {
    "string": ("GET",),
    "list": ("LRANGE", KEY, 0, -1),
    "set": ("SMEMBERS",),
    "zset": ("ZRANGE", KEY, 0, -1, "WITHSCORES"),
    "hash": ("HGETALL",),
    "stream": ("XINFO", "STREAM", KEY, "FULL", "COUNT", 0),
}
_HASHES_AT_ONCE = 100


async def compare_whole(sides: Sides, keys: list[bytes]) -> dict[bytes, Disparity]:
    """Those of the keys that differ. All their values together fit in one round trip."""
    by_type, untyped = await _not_proved_equal(sides, keys)
    found: dict[bytes, Disparity] = {}
    timed_hashes = []
    if untyped:
        types = await sides.on_both(lambda client: types_of(client, untyped))
        for key, one, other in zip(untyped, *types, strict=True):
            if disparity := meaning.of_types(one, other):
                found[key] = disparity
            elif one == "hash" and await have_field_ttls(sides, key):
                timed_hashes.append(key)
            else:
                by_type[one].append(key)

    async def compare_type(type: str) -> None:
        for key, one, other in await _read(sides, type, by_type[type]):
            if one is None or other is None:
                found[key] = CHANGED
            elif meaning.are_plainly_equal(type, one, other):
                continue
            elif disparity := _disparity(type, one, other):
                found[key] = disparity

    async def compare_hash(row: tuple[bytes, Any, Any]) -> None:
        key, *replies = row
        one, other = (meaning.content_of("hash", reply or []) for reply in replies)
        if disparity := await compare_fields(sides, key, one, other) if all(replies) else CHANGED:
            found[key] = disparity

    await for_each(list(by_type), compare_type, at_once=len(_READS))
    if timed_hashes:
        rows = await _read(sides, "hash", timed_hashes)
        await for_each(rows, compare_hash, at_once=_HASHES_AT_ONCE)
    return found


async def _not_proved_equal(
    sides: Sides, keys: list[bytes]
) -> tuple[dict[str, list[bytes]], list[bytes]]:
    """The keys that DUMP leaves open: by type where both payloads show the same, and the rest."""
    by_type = collections.defaultdict[str, list[bytes]](list)
    for client in sides.first, sides.second:
        if await sides.refusal(client, keys[0], _DUMP):
            return by_type, keys
    first, second = await sides.on_both(lambda client: ask(client, keys, _DUMP))
    untyped = []
    type_of = TYPE_OF_PAYLOAD.get
    for place in meaning.unequal_payloads(first, second):
        one, other = first[place], second[place]
        if one and other and (type := type_of(one[0])) and type == type_of(other[0]):
            by_type[type].append(keys[place])
        else:
            untyped.append(keys[place])
    return by_type, untyped


async def _read(sides: Sides, type: str, keys: list[bytes]) -> Sequence[tuple[bytes, Any, Any]]:
    replies = await sides.on_both(lambda client: ask(client, keys, _READS[type]))
    return list(zip(keys, *replies, strict=True))


def _disparity(type: str, one: Any, other: Any) -> Disparity | None:
    return meaning.disparity(type, meaning.content_of(type, one), meaning.content_of(type, other))
