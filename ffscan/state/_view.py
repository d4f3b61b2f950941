"""The result of a survey, with the nodes that did not answer."""

import functools
import re
from collections.abc import Mapping

import attrs

from ffscan._errors import NodeError
from ffscan.state._node_replies import Peer
from ffscan.state._slots import ALL_SLOTS
from ffscan.state._topology import Topology


@attrs.frozen
class Absentee:
    """A node that is listed, and did not answer."""

    peer: Peer
    error: NodeError


@attrs.frozen
class View:
    """What the nodes said about themselves, and by id those that said nothing."""

    topology: Topology
    absent: Mapping[str, Absentee] = attrs.field(factory=dict)

    @functools.cached_property
    def processes(self) -> dict[str, str]:
        """The process that answered at each address."""
        return {node.address: node.process for node in self.topology.nodes}

    def owners(self) -> list[str]:
        """The best address to try for each slot. A better claim overwrites a worse one."""
        claims = [(each.error.node, each.peer.slots) for each in self.absent.values()]
        best_first = sorted(self.topology.primaries, key=lambda node: (not node.ok, -node.epoch))
        claims += [(node.address, node.owned) for node in reversed(best_first)]
        owners = [self.topology.nodes[0].address] * len(ALL_SLOTS)
        for address, slots in claims:
            if address:
                lowest_first = f"{slots.bits:b}"[::-1]
                for run in re.finditer("1+", lowest_first):
                    owners[run.start() : run.end()] = [address] * len(run[0])
        return owners
