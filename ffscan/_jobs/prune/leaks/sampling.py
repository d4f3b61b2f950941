"""Fair samples, of bounded size, of the indexes of each family and of their members."""

import heapq
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.touching import leaving_idle_times
from ffscan._jobs.prune.leaks.templates import Template
from ffscan.state._replies import expect, parse_keys


class _Commands(NamedTuple):
    length: str
    draw: str
    find: str


COMMANDS = {
    "set": _Commands("SCARD", "SRANDMEMBER", "SMISMEMBER"),
    "zset": _Commands("ZCARD", "ZRANDMEMBER", "ZMSCORE"),
    "hash": _Commands("HLEN", "HRANDFIELD", ""),
}
LONGEST_NAME = 1024
"""A longer member is taken for data, and not for the name of a key."""
_TYPES_ASKED = 20
_PER_COMMAND = 500
_PER_ROUND_TRIP = 2000


@attrs.define
class SampledIndex:
    key: bytes
    size: int
    stands_for: float
    """How many indexes of its family it represents."""
    count: int = 0
    members: list[bytes] = attrs.field(factory=list)


@attrs.define(eq=False)
class SampledFamily:
    """Indexes of one type that look alike, and what has been found out about them."""

    type: str
    scope: str
    """The caller's pattern that selected them."""
    pattern: str
    exclude: tuple[str, ...]
    indexes: int
    sample: list[SampledIndex] = attrs.field(factory=list)
    witnesses: dict[bytes, float] = attrs.field(factory=dict)
    """Members that were found from a sample of the keys, with how many each represents."""
    ttls: dict[Template, dict[bytes, int]] = attrs.field(factory=dict)
    """For each likely template, the members whose keys exist, with the PTTL of those."""
    vanish_when_empty: set[Template] = attrs.field(factory=set)
    """The templates whose keys are lists or sets without a TTL, like the queues of a registry."""

    @property
    def members(self) -> set[bytes]:
        return {member for index in self.sample for member in index.members}.union(self.witnesses)


class IndexDraw:
    """Priority sampling: an index's chance grows with its size, so a huge one is never missed."""

    def __init__(self, room: int, chance: random.Random) -> None:
        self._room, self._chance = room, chance
        self._heap: list[tuple[float, bytes, int]] = []

    def add(self, key: bytes, size: int) -> None:
        push = heapq.heappush if len(self._heap) <= self._room else heapq.heappushpop
        push(self._heap, (size / (1 - self._chance.random()), key, size))

    def drawn(self) -> list[SampledIndex]:
        bar = heapq.heappop(self._heap)[0] if len(self._heap) > self._room else 0
        sizes = {key: size for _, key, size in self._heap}
        return [SampledIndex(key, size, max(1, bar / size)) for key, size in sizes.items()]


async def draw_members(client: Client, family: SampledFamily, room: int) -> None:
    """Share `room` among the sampled indexes, and have the server draw their members at random."""
    commands, sample = COMMANDS[family.type], family.sample
    counts = await ask(client, [((commands.length, index.key), 1) for index in sample])
    for index, count in zip(sample, counts, strict=True):
        index.count = expect(count or 0, int)
    total = sum(index.count * index.stands_for for index in sample)
    draws: list[tuple[SampledIndex, int]] = []
    for index in sample:
        if index.count and index.size / index.count < 2 * LONGEST_NAME:
            share = room * index.count * index.stands_for / total
            wanted = min(index.count, math.ceil(share))
            starts = range(0, wanted, _PER_COMMAND)
            draws += [(index, min(_PER_COMMAND, wanted - start)) for start in starts]
    replies = await ask(client, [((commands.draw, index.key, n), n) for index, n in draws])
    for (index, _), reply in zip(draws, replies, strict=True):
        index.members += (each for each in parse_keys(reply or []) if len(each) <= LONGEST_NAME)
    for index in sample:
        index.members = list(dict.fromkeys(index.members))


async def members_among(client: Client, kind: str, key: bytes, words: list[bytes]) -> list[bytes]:
    """Those of the words that are members of a set or a sorted set."""
    parts = [words[start : start + _PER_COMMAND] for start in range(0, len(words), _PER_COMMAND)]
    replies = await ask(client, [((COMMANDS[kind].find, key, *part), len(part)) for part in parts])
    return [
        word
        for part, reply in zip(parts, replies, strict=True)
        for word, found in zip(part, expect(reply or [], list), strict=False)
        if found
    ]


async def living(client: Client, template: Template, members: Sequence[bytes]) -> dict[bytes, int]:
    """The members whose keys exist, with the PTTL of those."""
    ttls = await ask(client, [(("PTTL", template.key(member)), 1) for member in members])
    return {member: ttl for member, ttl in zip(members, ttls, strict=True) if ttl != -2}


async def are_collections(client: Client, keys: Iterable[bytes]) -> bool:
    """Whether the first few keys are mostly lists, sets or sorted sets."""
    types = await ask(client, [(("TYPE", key), 1) for key in itertools.islice(keys, _TYPES_ASKED)])
    return 2 * sum(each in (b"list", b"set", b"zset") for each in types) > len(types)


async def ask(client: Client, commands: Iterable[tuple[Command, int]]) -> list[Any]:
    """Send commands, each with its cost in members. A key whose type has changed answers None."""
    replies: list[Any] = []
    with leaving_idle_times():
        for part in _round_trips(commands):
            for reply in await client.pipeline(part, raise_on_error=False):
                if isinstance(reply, ServerError) and reply.code != "WRONGTYPE":
                    raise reply
                replies.append(None if isinstance(reply, ServerError) else reply)
    return replies


def _round_trips(commands: Iterable[tuple[Command, int]]) -> Iterator[list[Command]]:
    part: list[Command] = []
    total = 0
    for command, cost in commands:
        part.append(command)
        total += cost
        if total >= _PER_ROUND_TRIP:
            yield part
            part, total = [], 0
    yield part
