"""Putting together what the nodes said in a survey."""

from collections.abc import Container, Iterable

from ffscan._errors import ServerError
from ffscan.state._node_replies import Peer
from ffscan.state._topology import Absence, Node, Topology


def silent_among(listed: Iterable[Peer], heard: Container[str]) -> list[Peer]:
    """The entries of nodes that did not answer.

    Where lists differ, a node's last entry stands for it: it has the most slots and the worst news.
    """
    return sorted((peer for peer in listed if peer.id not in heard), key=_slots_and_bad_news)


def topology_of(heard: Iterable[Node], silent: Iterable[Peer], db: int) -> Topology:
    """One round of a survey, without its absences."""
    in_order = sorted(heard, key=lambda node: (node.owned.lowest, node.id))
    hearsay = [(peer.epoch, peer.slots) for peer in silent if peer.slots]
    return Topology(in_order, db=db, hearsay=hearsay)


def absence_of(peer: Peer, error: ServerError) -> Absence:
    failed = "fail" in peer.flags
    return Absence(
        id=peer.id, address=error.node, slots=peer.slots, failed=failed, reason=str(error)
    )


def _slots_and_bad_news(peer: Peer) -> tuple[int, bool, bool]:
    return len(peer.slots), "fail" in peer.flags, "fail?" in peer.flags
