"""The true sizes of keys, measured without holding a server for long or touching a key.

MEMORY USAGE looks at the first so many items of a collection, and takes the rest to be alike. An
item is a member or a field, or in a list or a stream a node of a few KB. The reply does not say
how many items there are, but each takes some bytes, so even a wrong reply sets a limit on that.
The limit shows whether a look has covered them all, and what a longer look can cost.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command, Link
from ffscan._io.lookup import KEY, look_up
from ffscan._io.touching import count_uses
from ffscan._keyspace.vitals import Vitals
from ffscan.state._replies import expect

_FIRST_ITEMS = 64
FIRST_LOOK: Command = ("MEMORY", "USAGE", KEY, "SAMPLES", _FIRST_ITEMS)
"""For every key. It is exact for strings and small collections."""
MOST_ITEMS = 40_000
"""For all the keys of a round trip. So many take a server 5 to 15 ms. rows.lua has it too."""
_NEARLY_MOST_ITEMS = MOST_ITEMS - 1000

_LEAST_ITEM_BYTES = {b"set": 12, b"hash": 20, b"zset": 40, b"list": 40, b"stream": 40}
_SURELY_EXACT = _FIRST_ITEMS * min(_LEAST_ITEM_BYTES.values())
_COUNTERS = {"set": "SCARD", "hash": "HLEN", "zset": "ZCARD", "list": "LLEN", "stream": "XLEN"}
_KEEPS_SIZES = (8, 8)
"""From this version on, Redis keeps count of each key's bytes, and samples nothing."""


async def measure(
    client: Client, keys: list[bytes], first: list[int], types: list[bytes] | None
) -> tuple[list[int], list[bool] | None]:
    """From the replies to `FIRST_LOOK`, the keys' sizes, and which are estimates if any is."""
    if (types and types.count(b"string") == len(types)) or max(first) <= _SURELY_EXACT:
        return first, None
    kinds = await _kinds_of_large(client, keys, first, types)
    quick = {keys[place]: first[place] for place in kinds}
    kind_of = {keys[place]: kind for place, kind in kinds.items()}
    items = {key: _most_items(size, kind_of[key]) for key, size in quick.items()}
    items = {key: count for key, count in items.items() if count > _FIRST_ITEMS}
    if not items:
        return first, None
    sizes = await _look(client, items, MOST_ITEMS)
    doubtful = {key: items[key] for key in sizes if items[key] > MOST_ITEMS}
    # Where items differ, two long looks give the very same size only if both have covered them all.
    uneven = {key: count for key, count in doubtful.items() if sizes[key] != quick[key]}
    for key, size in (await _look(client, uneven, _NEARLY_MOST_ITEMS)).items():
        if size == sizes[key]:
            del doubtful[key]
    estimated = await _too_many_members(client, {key: kind_of[key].decode() for key in doubtful})
    marks = [key in estimated for key in keys] if estimated else None
    return list(map(sizes.get, keys, first)), marks


async def perhaps_smaller(client: Client, sizes: Mapping[bytes, int], limit: int) -> list[bytes]:
    """Those keys, among some with estimated sizes, that may take no more than `limit` bytes."""
    keys = list(sizes)
    types, first = await look_up(client.parts.router, keys, [("TYPE",), FIRST_LOOK])
    kinds = [each if isinstance(each, bytes) else b"" for each in types]
    names = dict(zip(keys, map(bytes.decode, kinds), strict=True))
    counts = await count_members(client, names, may_evict=True)
    return [
        key
        for key, kind, quick in zip(keys, kinds, first, strict=True)
        if _least_size(kind, quick, sizes[key], counts.get(key)) <= limit
    ]


def _least_size(kind: bytes, quick: object, estimate: int, members: int | None) -> int:
    """The bytes that a key can be relied on to have, after a first look and a long one."""
    if quick == estimate and kind != b"zset":  # Its items are alike. Scores may sort them by size.
        return estimate
    least_item = _LEAST_ITEM_BYTES.get(kind, 0)
    if members is None:
        return min(estimate, MOST_ITEMS * least_item)
    if members <= MOST_ITEMS:
        return estimate
    unseen = 0 if kind in (b"list", b"stream") else members - MOST_ITEMS
    return estimate * MOST_ITEMS // members + unseen * least_item


async def affordable_parts(client: Client, keys: list[bytes]) -> Iterator[list[bytes]]:
    """The keys, in their order, in parts that one call of a script can measure."""
    (replies,) = await look_up(client.parts.router, keys, [FIRST_LOOK])
    unknown = MOST_ITEMS * max(_LEAST_ITEM_BYTES.values())
    first = [each if isinstance(each, int) else unknown if each else 0 for each in replies]
    kinds = await _kinds_of_large(client, keys, first, None)
    costs = [_most_items(size, kinds.get(place, b"set")) for place, size in enumerate(first)]
    return _parts(keys, costs)


@contextlib.asynccontextmanager
async def turn_to_measure(client: Client, key: bytes) -> AsyncIterator[None]:
    """Keeps the long looks of several tasks from going to the key's node in one round trip."""
    async with client.parts.router.gauge(client.node_for(key)).slow_commands:
        yield


async def count_members(
    client: Client, types: Mapping[bytes, str | None], *, may_evict: bool = False
) -> dict[bytes, int]:
    """How many members each collection has, where the server tells without counting a use.

    A server sets up a latency histogram at each command's first use. That costs a full one some
    keys, so it is asked only with `may_evict`.
    """
    by_node: dict[str, dict[bytes, Command]] = {}
    for key, kind in types.items():
        if kind in _COUNTERS:
            by_node.setdefault(client.node_for(key), {})[key] = _COUNTERS[kind], key
    counts: dict[bytes, Any] = {}
    for address, questions in by_node.items():
        if client.parts.router.gauge(address).is_about_to_evict and not may_evict:
            continue
        with contextlib.suppress(ServerError):
            replies = await _ask_untouching(client, address, list(questions.values()))
            counts.update(zip(questions, replies, strict=False))
    return {key: count for key, count in counts.items() if isinstance(count, int)}


async def _ask_untouching(client: Client, address: str, commands: list[Command]) -> list[Any]:
    """The replies, or none at all if the server would count the commands as uses."""
    ask = client.parts.router.gauge(address).bound(lambda link: link.ask(*commands))

    def talk(link: Link) -> list[Any]:
        count_uses(link, False)
        return [] if link.counts_uses else ask(link)

    return await client.parts.nodes.converse(address, talk)


def _most_items(size: int, kind: bytes) -> int:
    """The most items that a key can have, if some look at it gave this size."""
    return size // _LEAST_ITEM_BYTES[kind] if kind in _LEAST_ITEM_BYTES else 0


def _parts(keys: Sequence[bytes], items: Sequence[int]) -> Iterator[list[bytes]]:
    """Runs of keys that have at most `MOST_ITEMS` together. A bigger key is a run by itself."""
    part: list[bytes] = []
    total = 0
    for key, count in zip(keys, items, strict=True):
        total += count
        if part and total > MOST_ITEMS:
            yield part
            part, total = [], count
        part.append(key)
    if part:
        yield part


async def _kinds_of_large(
    client: Client, keys: list[bytes], first: list[int], types: list[bytes] | None
) -> dict[int, bytes]:
    """By place, the types of the keys for which the first look may not be enough.

    A key whose type is denied is taken for a set, which can have the most items.
    """
    places = [place for place, size in enumerate(first) if size > _SURELY_EXACT]
    if types is not None:
        return {place: types[place] for place in places if types[place] != b"string"}
    (replies,) = await look_up(client.parts.router, [keys[i] for i in places], [("TYPE",)])
    kinds = [each if isinstance(each, bytes) else b"set" for each in replies]
    return dict(zip(places, kinds, strict=True))


async def _look(client: Client, items: Mapping[bytes, int], samples: int) -> dict[bytes, int]:
    """The sizes of those keys that still exist. `items` has the most items that each can have."""
    question = ("MEMORY", "USAGE", KEY, "SAMPLES", samples)
    sizes = {}
    for part in _parts(list(items), list(items.values())):
        async with turn_to_measure(client, part[0]):
            (replies,) = await look_up(client.parts.router, part, [question])
        for key, reply in zip(part, replies, strict=True):
            if reply is not None:
                sizes[key] = expect(reply, int)
    return sizes


async def _too_many_members(client: Client, types: Mapping[bytes, str]) -> set[bytes]:
    """Those of the keys that a long look may not have covered."""
    addresses = {key: client.node_for(key) for key in types}
    sampling = {each for each in set(addresses.values()) if await _samples(client, each)}
    sampled = {key: kind for key, kind in types.items() if addresses[key] in sampling}
    counts = await count_members(client, sampled)
    return {key for key in sampled if key not in counts or counts[key] > MOST_ITEMS}


async def _samples(client: Client, address: str) -> bool:
    """Whether this server's MEMORY USAGE may come from a sample."""
    with contextlib.suppress(ServerError):
        (info,) = await client.parts.nodes.ask(address, ("INFO", "server"))
        version = Vitals.parse(address, expect(info, bytes, address)).text("redis_version")
        return tuple(map(int, re.findall("[0-9]{1,9}", version))) < _KEEPS_SIZES
    return True
