"""The state of a simulated cluster. It is plain data: commands read it, and faults change it.

Replication is instant, until a fault gives a replica a `Copy` of its own. Gossip is instant too,
until a fault gives a node a `view` of its own.
"""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import attrs

from ffscan.state import SlotSet, key_slot
from ffscan.state._slots import SLOT_COUNT

Cursors = Literal["slots", "ordinary", "claimed"]


class Refusal(Exception):
    """An error reply. Its argument is the server's words."""


@attrs.define
class Value:
    """What a key holds: bytes, a dict of fields, a set, a list, or a dict of scores."""

    type: str
    content: Any
    expires_at: float | None = None
    used_at: float = 0.0

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


@attrs.frozen
class Copy:
    """A shard's data as it once was, on disk or on a node that no longer keeps up."""

    keys: dict[bytes, Value]
    offset: int
    stream: str
    linked: bool = False
    claims: SlotSet = attrs.field(factory=SlotSet)
    """For a deposed primary, the slots that it believes to own still."""
    epoch: int = 0


@attrs.frozen
class Rumour:
    """What gossip says of a shard."""

    primary: "SimulatedServer"
    owned: SlotSet
    epoch: int


@attrs.define(eq=False)
class SimulatedServer:
    name: str
    shard: "Shard" = attrs.field(repr=False)
    cursors: Cursors
    seed: int
    run: int = 0
    """How often it has been restarted. Each run has a hash seed of its own."""
    started_at: float = 0.0
    up: bool = True
    copy: Copy | None = None
    view: dict["Shard", Rumour] | None = attrs.field(default=None, repr=False)
    """The last that it heard of each shard, while gossip does not reach it."""
    taken: dict[int, "Shard"] = attrs.field(factory=dict, repr=False)
    """Slots that it still claims and marks as migrating, though their target has taken them."""
    sent: int = 0
    received: int = 0
    setslots: int = 0
    issued: set[int] = attrs.field(factory=set)
    has_script: bool = False
    """Whether EVAL has put the keyspace jobs' script in its cache."""

    @property
    def address(self) -> str:
        return f"{self.name}:6379"

    @property
    def id(self) -> str:
        return self.name.ljust(40, "0")

    @property
    def is_primary(self) -> bool:
        return self.shard.primary is self

    @property
    def is_deposed(self) -> bool:
        return self.copy is not None and bool(self.copy.claims)

    @property
    def keys(self) -> dict[bytes, Value]:
        return self.copy.keys if self.copy else self.shard.keys

    def hear_gossip(self) -> None:
        self.view, self.taken = None, {}

    def restart(self, now: float) -> None:
        self.run += 1
        self.started_at = now
        self.up = True
        self.sent = self.received = self.setslots = 0
        self.issued = set()
        self.has_script = False

    def position(self, name: bytes) -> int:
        """Where a key or a member lies in this process's hash tables. Never 0."""
        salted = b"%d %s %d %s" % (self.seed, self.name.encode(), self.run, name)
        return 1 + int.from_bytes(hashlib.blake2s(salted, digest_size=5).digest())


@attrs.define(eq=False)
class Shard:
    """A primary and its replicas."""

    owned: SlotSet
    epoch: int
    servers: list[SimulatedServer] = attrs.field(factory=list)
    """The primary comes first."""
    keys: dict[bytes, Value] = attrs.field(factory=dict)
    migrating: dict[int, "Shard"] = attrs.field(factory=dict, repr=False)
    importing: dict[int, "Shard"] = attrs.field(factory=dict, repr=False)
    offset: int = 0
    saved: Copy = attrs.field(factory=lambda: Copy({}, 0, ""))
    """The snapshot on its primary's disk."""
    promotions: int = 0
    promoted_at: float = 0.0
    has_quorum: bool = True

    @property
    def primary(self) -> SimulatedServer:
        return self.servers[0]

    @property
    def stream(self) -> str:
        return f"{self.primary.name}run{self.primary.run}stream{self.promotions}"

    @property
    def linked_replicas(self) -> list[SimulatedServer]:
        return [
            each for each in self.servers[1:] if each.up and (not each.copy or each.copy.linked)
        ]

    def keys_in(self, slot: int) -> list[bytes]:
        return sorted(key for key in self.keys if key_slot(key) == slot)

    def snapshot(self) -> Copy:
        return Copy(dict(self.keys), self.offset, self.stream)


class World:
    """All nodes, and the truth that a scan is judged by."""

    def __init__(self, *, primaries: int, replicas: int, cursors: str, seed: int) -> None:
        self.now = 0.0
        """Seconds since the cluster began."""
        self.shards: list[Shard] = []
        self.migrations: dict[int, Shard] = {}
        """The target of each open migration, whether or not both sides still mark it."""
        self.stable_keys: set[bytes] = set()
        self.strays: set[bytes] = set()
        self.slots: dict[int, bytes] = {}
        """The slots that faults aim at, each with a key or a hash tag that lies in it."""
        self.page_size = 3
        self.lists_slots = True
        self.cut_link = False
        """Whether the command that is about to be answered loses its connection."""
        self.numbers = itertools.count()
        self._replicas, self._cursors, self._seed = replicas, cursors, seed
        self._shard_numbers = itertools.count(1)
        for number in range(primaries):
            first, stop = (-(-n * SLOT_COUNT // primaries) for n in (number, number + 1))
            self.add_shard(SlotSet.span(first, stop))

    def add_shard(self, owned: SlotSet) -> Shard:
        number = next(self._shard_numbers)
        shard = Shard(owned, epoch=number if owned else 0)
        styles: tuple[Any, ...] = (self._cursors,)
        if self._cursors == "mixed":
            styles = "slots", "ordinary", "claimed"
        for place, letter in enumerate("abcdefghij"[: 1 + self._replicas]):
            style = styles[(self._seed + number + place) % len(styles)]
            shard.servers.append(
                SimulatedServer(
                    f"node{number}{letter}", shard, style, self._seed, started_at=self.now
                )
            )
        self.shards.append(shard)
        return shard

    @property
    def servers(self) -> Iterator[SimulatedServer]:
        return (server for shard in self.shards for server in shard.servers)

    def find(self, address: str) -> SimulatedServer | None:
        return next((server for server in self.servers if server.address == address), None)

    def owner(self, slot: int) -> Shard:
        return next(shard for shard in self.shards if slot in shard.owned)

    def view(self) -> dict[Shard, Rumour]:
        """What a node believes when it has heard all the news."""
        return {each: Rumour(each.primary, each.owned, each.epoch) for each in self.shards}

    def view_of(self, server: SimulatedServer) -> dict[Shard, Rumour]:
        """What `server` believes. A primary's own claim overrules what it has heard."""
        view, shard = server.view or self.view(), server.shard
        if server.copy and server.is_deposed:
            own = Rumour(server, server.copy.claims, server.copy.epoch)
        elif server.is_primary:
            own = Rumour(server, shard.owned | SlotSet.of(server.taken), shard.epoch)
        else:
            return view
        others = {each: Rumour(c.primary, c.owned - own.owned, c.epoch) for each, c in view.items()}
        return others | {shard: own}

    def remove(self, shard: Shard, key: bytes) -> None:
        del shard.keys[key]
        shard.offset += 1
        self.stable_keys.discard(key)
