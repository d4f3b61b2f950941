"""What nodes say about themselves, and what follows from hearing all of them."""

import enum
import functools
from collections.abc import Sequence

import attrs

from ffscan.state._slots import NO_SLOTS, SlotSet

SOCKET_MARK = "~"
"""Begins a `Node.process` that names a connection, because the node gives no `run_id`."""


@attrs.frozen(kw_only=True)
class Node:
    """One node's word about itself at one moment. What others say of it earns no credit.

    A standalone server is a primary that owns every slot.
    """

    id: str
    address: str = ""
    process: str
    """Its `run_id`. A cursor means nothing to any other process."""
    epoch: int = 0
    ok: bool = True
    """False if it may have been deposed: it is cut off from the majority, or has just started."""
    owned: SlotSet = NO_SLOTS
    migrating: SlotSet = NO_SLOTS
    importing: SlotSet = NO_SLOTS
    targets: frozenset[tuple[int, str]] = frozenset()
    """Each slot that it is migrating, with the id of the node that the mark names."""
    slot_cursors: bool = False
    """Whether its version suggests that SCAN visits slots in order. A pass has yet to show it."""
    follows: str | None = None
    """A replica's primary. None on a primary."""
    mirrored: SlotSet = NO_SLOTS
    """The slots that a linked and synced replica believes its primary to own."""
    offset: int = attrs.field(default=0, eq=False)
    """Its position in the replication stream."""
    stream: str = ""
    """The id of that stream, which a promotion begins anew. A standalone server adds its role."""
    sent: int = 0
    """A count that changes whenever a key leaves by MIGRATE, with or without a mark."""
    received: int = 0
    """A count that changes whenever a key arrives by MIGRATE."""
    setslots: int | None = None
    """A count of the commands that set or clear a mark, or give up a slot. None if unknown."""
    counts_moves: bool = True
    """Whether `sent` and `received` are real. Some services hide them, and they then read 0."""

    @property
    def serving(self) -> bool:
        """Whether it is a primary whose claims count."""
        return self.follows is None and self.ok

    @property
    def arrivals(self) -> int:
        """A count that changes whenever keys come back, by MIGRATE or with their whole slot.

        A node needs a new epoch to take back a slot that it gave away.
        """
        return self.received + self.epoch

    @functools.cached_property
    def marked(self) -> SlotSet:
        return self.migrating | self.importing

    @functools.cached_property
    def held(self) -> SlotSet:
        """The slots whose keys are all here, as far as this node knows."""
        return self.owned - self.marked if self.serving else NO_SLOTS


@attrs.frozen(kw_only=True)
class Absence:
    """A node that others list, and that did not answer a survey."""

    id: str
    address: str = ""
    slots: SlotSet = NO_SLOTS
    """The slots that it is said to own."""
    failed: bool = False
    """Whether the cluster has agreed that it is down."""
    reason: str = "it does not answer"


class Assumption(enum.StrEnum):
    """What a result takes on trust, because a server does not give the evidence."""

    NO_UNSEEN_MIGRATION = "no migration was undone, since a node does not count moved keys in INFO"
    NO_DEMOTION = "the server stayed the primary, since it does not tell its role in INFO"
    SOUND_PROXY = "the proxy's SCAN misses no key, since it hides the servers behind it"


@attrs.frozen(slots=False)
class Topology:
    """The result of a survey: every node that answered."""

    nodes: Sequence[Node]
    cluster: bool = attrs.field(default=True, kw_only=True)
    db: int = attrs.field(default=0, kw_only=True)
    hearsay: Sequence[tuple[int, SlotSet]] = attrs.field(default=(), kw_only=True)
    """The epoch and slots with which others list each primary that did not answer."""
    lost_marks: SlotSet = attrs.field(default=NO_SLOTS, kw_only=True)
    """The slots that some node had marked in the survey's first round, and not in its second."""
    absent: Sequence[Absence] = attrs.field(default=(), kw_only=True)
    is_proxy: bool = attrs.field(default=False, kw_only=True)

    @functools.cached_property
    def by_id(self) -> dict[str, Node]:
        return {node.id: node for node in self.nodes}

    @functools.cached_property
    def primaries(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.follows is None)

    @functools.cached_property
    def claimed(self) -> SlotSet:
        """The slots that some primary owns."""
        return SlotSet.union(node.owned for node in self.primaries)

    @functools.cached_property
    def open(self) -> SlotSet:
        """The slots whose keys may be spread over several primaries."""
        return SlotSet.union(node.marked for node in self.primaries) | self.lost_marks

    @property
    def assumed(self) -> frozenset[Assumption]:
        """What any credit that rests on this survey takes on trust."""
        if self.is_proxy:
            return frozenset([Assumption.SOUND_PROXY])
        if not all(node.counts_moves for node in self.primaries):
            return frozenset([Assumption.NO_UNSEEN_MIGRATION])
        if not self.cluster and not all(node.stream for node in self.nodes):
            return frozenset([Assumption.NO_DEMOTION])
        return frozenset()

    def replicas(self, primary: str) -> list[Node]:
        return [node for node in self.nodes if node.follows == primary]
