"""One look at some keys on both sides: their sizes and TTLs first, and then their values.

Most keys are small and the same, so they are handled in columns, with next to no work for each.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import trio

from ffscan._io.client import Client
from ffscan._io.lookup import look_up
from ffscan._io.touching import leaving_idle_times
from ffscan._jobs.compare.values import meaning
from ffscan._jobs.compare.values.expiry import Timed, unequal_expiries
from ffscan._jobs.compare.values.meaning import ABSENT, Disparity
from ffscan._jobs.compare.values.observation import Fingerprint, Mismatch, Observation
from ffscan._jobs.compare.values.pieces import COUNTERS, compare_in_pieces
from ffscan._jobs.compare.values.sides import Sides, ask, checked, types_of
from ffscan._jobs.compare.values.whole import compare_whole
from ffscan._keyspace.sizes import FIRST_LOOK, measure
from ffscan._tasks import for_each

_PAIRS_AT_ONCE = 8
_PTTL = ("PTTL",)
_GUESSED_ITEM_BYTES = 1024
_HUGE = 1 << 20
"""More than is ever read whole."""
_LACKING: dict[tuple[bool, bool], Mismatch] = {
    (False, True): "missing",
    (True, False): "extra",
    (True, True): "gone",
}


class _Outline(NamedTuple):
    """What one side tells of the keys before any value is read."""

    ttls: Timed
    sizes: list[int]


async def look(sides: Sides, keys: list[bytes]) -> list[Observation]:
    """Those of the keys that are not plainly the same, in any order. They may lie on any nodes.

    Raises:
        ServerError: A node stayed away for longer than the client's patience, or denied a key.
        ScanError: The same happened during the walk of a huge key's members.
    """
    found: list[Observation] = []

    async def look_at(some: list[bytes]) -> None:
        found.extend(await _look_at(sides, some))

    first, second = sides.first.parts.router, sides.second.parts.router
    groups = [group for some in first.by_node(keys) for group in second.by_node(some)]
    with leaving_idle_times():
        await for_each(groups, look_at, at_once=_PAIRS_AT_ONCE)
    return found


async def _look_at(sides: Sides, keys: list[bytes]) -> list[Observation]:
    """For keys that lie on one node of each side."""
    first, second = await sides.on_both(lambda client: _outline(sides, client, keys))
    ttls = first.ttls.values, second.ttls.values
    found: dict[bytes, Disparity] = {}
    if ABSENT in ttls[0] or ABSENT in ttls[1]:
        for key, one, other in zip(keys, *ttls, strict=True):
            if kind := _LACKING.get((one == ABSENT, other == ABSENT)):
                found[key] = Disparity(kind, "")
    if not sides.names_only:
        late = await unequal_expiries(sides, keys[0], first.ttls, second.ttls)
        shared = keys
        sizes = [a if a > b else b for a, b in zip(first.sizes, second.sizes, strict=True)]
        if found:
            is_shared = [key not in found for key in keys]
            shared = list(itertools.compress(keys, is_shared))
            sizes = list(itertools.compress(sizes, is_shared))
        found |= await _compare_values(sides, shared, sizes)
        for place in late:
            if keys[place] not in found or found[keys[place]].kind == "unchecked":
                detail = meaning.in_ttls(ttls[0][place], ttls[1][place])
                found[keys[place]] = Disparity("ttl", detail)
    return await _observations(sides, keys, found, first.ttls, second.ttls) if found else []


async def _outline(sides: Sides, client: Client, keys: list[bytes]) -> _Outline:
    tells_sizes = not sides.names_only and not await sides.refusal(client, keys[0], FIRST_LOOK)
    started = trio.current_time()
    questions = [_PTTL, FIRST_LOOK] if tells_sizes else [_PTTL]
    columns = await look_up(client.parts.router, keys, questions)
    ttls = Timed.since(started, checked(columns[0]))
    if not tells_sizes:
        return _Outline(ttls, [] if sides.names_only else await _guess_sizes(client, keys))
    sizes = checked(columns[1])
    if None in sizes:
        sizes = [size or 0 for size in sizes]
    sizes, estimated = await measure(client, keys, sizes, None)
    if estimated:
        sizes = [max(size, _HUGE * mark) for size, mark in zip(sizes, estimated, strict=True)]
    return _Outline(ttls, sizes)


async def _guess_sizes(client: Client, keys: list[bytes]) -> list[int]:
    """From their lengths, for a server without MEMORY USAGE."""
    types = await types_of(client, keys)
    sizes: dict[bytes, int] = {}
    for type in COUNTERS.keys() & types:
        some = [key for key, each in zip(keys, types, strict=True) if each == type]
        unit = 1 if type == "string" else _GUESSED_ITEM_BYTES
        lengths = await ask(client, some, (COUNTERS[type],))
        sizes.update(zip(some, [(length or 0) * unit for length in lengths], strict=True))
    return [sizes.get(key, _HUGE) for key in keys]


async def _compare_values(
    sides: Sides, keys: list[bytes], sizes: list[int]
) -> dict[bytes, Disparity]:
    found: dict[bytes, Disparity] = {}
    if not keys:
        return found
    limit = sides.bytes_per_trip(keys[0])
    for trip in _trips(sizes, limit):
        key, size = keys[trip.start], sizes[trip.start]
        if size <= limit:
            found |= await compare_whole(sides, keys[trip])
        elif disparity := await compare_in_pieces(sides, key, size):
            found[key] = disparity
    return found


def _trips(sizes: list[int], limit: int) -> Iterator[slice]:
    """Runs that have at most `limit` bytes together. A larger key is a run by itself."""
    offsets = [0, *itertools.accumulate(sizes)]
    start = 0
    while start < len(sizes):
        end = max(start + 1, bisect.bisect_right(offsets, offsets[start] + limit) - 1)
        yield slice(start, end)
        start = end


async def _observations(
    sides: Sides, keys: list[bytes], found: dict[bytes, Disparity], first: Timed, second: Timed
) -> list[Observation]:
    places = [place for place, key in enumerate(keys) if key in found]

    async def fingerprints(client: Client) -> dict[int, Fingerprint]:
        side, ttls = (0, first) if client is sides.first else (1, second)
        present = [place for place in places if ttls.values[place] != ABSENT]
        names = [keys[place] for place in present]
        types = [""] * len(names) if sides.names_only else await types_of(client, names)
        return {
            place: Fingerprint(
                type,
                ttls.at_ms + ttl if (ttl := ttls.values[place]) >= 0 else None,
                found[key].digests[side],
            )
            for place, key, type in zip(present, names, types, strict=True)
        }

    one, other = await sides.on_both(fingerprints)
    return [
        Observation(keys[i], found[keys[i]].kind, found[keys[i]].detail, one.get(i), other.get(i))
        for i in places
    ]
