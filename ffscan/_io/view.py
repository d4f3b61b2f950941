"""The result of a survey, with the nodes that did not answer."""

from collections.abc import Mapping

import attrs

from ffscan._errors import NodeError
from ffscan._io.replies import Peer
from ffscan.state import SlotSet, Topology


@attrs.frozen
class Absentee:
    """A node that is listed, and did not answer."""

    peer: Peer
    error: NodeError


@attrs.frozen
class View:
    topology: Topology
    absent: Mapping[str, Absentee] = attrs.field(factory=dict)

    @property
    def covered(self) -> SlotSet:
        """The slots that can be read without any absent node."""
        return (
            self.topology.claimed - self.topology.astray if self.absent else self.topology.claimed
        )

    def awaited(self, *, hopeless_too: bool) -> SlotSet:
        """What absent primaries may hold. Hopeless is one that has failed and has no replica."""
        return SlotSet.union(
            each.peer.slots | self.topology.astray
            for id, each in self.absent.items()
            if hopeless_too or "fail" not in each.peer.flags or self.topology.replicas(id)
        )

    def owner(self, slot: int) -> str:
        """The best address to try for `slot`."""
        owners = [node for node in self.topology.primaries if slot in node.owned]
        if owners:
            return max(owners, key=lambda node: (node.ok, node.epoch)).address
        away = (each.error.node for each in self.absent.values() if slot in each.peer.slots)
        return next(filter(None, away), self.topology.nodes[0].address)
