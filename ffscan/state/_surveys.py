"""A survey: whom to ask about themselves, and what their answers come to."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import attrs

from ffscan._errors import AccessError, NodeError, ServerError
from ffscan.state import _rule
from ffscan.state._errands import Errand, Errands, from_all
from ffscan.state._node_replies import Peer, parse_peers, role_of
from ffscan.state._replies import MalformedReplyError, expect
from ffscan.state._slots import SlotSet
from ffscan.state._topology import Absence, Node, Topology
from ffscan.state._view import Absentee, View
from ffscan.state._witness import Witnessed


class NoCluster(NodeError):
    """The seed at `node` is a standalone server."""


class Lead(NamedTuple):
    """An address at which a node may be found."""

    id: str
    address: str
    timeout_share: float


def standalone_survey(server: Node, known: Topology | None, db: int) -> Topology:
    """The survey of a server that is no cluster. Raises `NodeError` if it has been demoted.

    Its name may lead to the new primary by then, which only a new connection finds out.
    """
    if known and role_of(server) == "slave" and "master" in map(role_of, known.nodes):
        raise NodeError(
            f"{server.address} was the primary and is now a replica; "
            "wait until that name leads to the new primary, or connect to the new one",
            code="READONLY",
            node=server.address,
        )
    return Topology([server], cluster=False, db=db)


def leads_from(known: Topology) -> list[Lead]:
    """Where the nodes of an earlier survey were."""
    heard = [_lead(node.id, node.address, node.owned, failed=False) for node in known.nodes]
    absent = [_lead(each.id, each.address, each.slots, failed=each.failed) for each in known.absent]
    return [lead for lead in heard + absent if lead.address]


@attrs.frozen
class Surveyor:
    """Makes the errands of a cluster's surveys."""

    seeds: Sequence[str]
    """They only name the nodes: behind a load balancer, one may be another node every time."""
    db: int
    locate: Callable[[str, int], str]
    """The address at which to reach a node that announces this host and port."""

    def survey(self, leads: Sequence[Lead]) -> Errands[View]:
        """One round of questions, or two if it matters in which order the nodes answered."""
        first = yield from self.round(leads)
        if not _rule.needs_second_round(first.topology):
            return first
        second = yield from self.round(leads_from(first.topology))
        return attrs.evolve(second, topology=_rule.join_rounds(first.topology, second.topology))

    def round(self, leads: Sequence[Lead]) -> Errands[View]:
        """Ask every node once. Raises if none answers, or if a primary shuts us out."""
        if leads:
            try:
                return (yield from self._hear_all(leads))
            except NodeError:
                pass  # The seeds may know where the nodes are now.
        return (yield from self._hear_all((yield from self._ask_seeds())))

    def leads_in(self, listing: bytes, asked: str) -> list[Lead]:
        """Where the nodes are, by the reply of the one at `asked` to CLUSTER NODES."""
        return [lead for peer in _members(listing, asked) for lead in self._leads_to(peer, asked)]

    def _leads_to(self, peer: Peer, asked: str) -> list[Lead]:
        addresses = [self.locate(host, peer.port) for host in peer.hosts if peer.port]
        if "myself" in peer.flags and not peer.hosts:
            addresses = [asked]
        return [_lead(peer.id, each, peer.slots, failed="fail" in peer.flags) for each in addresses]

    def _ask_seeds(self) -> Errands[list[Lead]]:
        leads: list[Lead] = []
        errors: list[NodeError] = []
        for seed in self.seeds:
            try:
                errand = Errand([seed], [("CLUSTER", "NODES")], witnessed=False)
                ((listing,),) = yield from from_all(errand)
                leads += self.leads_in(expect(listing, bytes, seed), seed)
            except ServerError as error:
                if "cluster support disabled" in error.words:
                    raise NoCluster(f"{seed} is no node of a cluster", node=seed) from None
                if not isinstance(error, NodeError):
                    raise
                errors.append(error)
        if not leads:
            raise most_telling(errors or [NodeError("no node of the cluster has an address")])
        return leads

    def _hear_all(self, first_leads: Sequence[Lead]) -> Errands[View]:
        """Follow these leads, and those to every node that any node lists."""
        leads = list(first_leads)
        heard: dict[str, Node] = {}
        failures: dict[tuple[str, str], NodeError] = {}
        listed: dict[Peer, list[Lead]] = {}
        while True:
            wave: dict[str, Lead] = {}
            for lead in leads:
                if lead.id not in heard and (lead.id, lead.address) not in failures:
                    wave.setdefault(lead.id, lead)
            if not wave:
                break
            ids, addresses, shares = zip(*wave.values(), strict=True)
            answers = yield Errand(addresses, witnessed=True, timeout_shares=shares)
            for id, address, said in zip(ids, addresses, answers, strict=True):
                if isinstance(said, ServerError) or said.witness.id != id:
                    failures[id, address] = _why_unheard(id, address, said)
                    continue
                heard[id] = said.witness
                for peer in _members(said.listing, address):
                    if peer not in listed:
                        listed[peer] = self._leads_to(peer, address)
                        leads += listed[peer]
        if not heard:
            raise most_telling(list(failures.values()))
        silent = [
            Absentee(peer, failures[peer.id, its[0].address] if its else _no_address(peer))
            for peer, its in listed.items()
            if peer.id not in heard
        ]
        return _view(heard.values(), silent, self.db)


def most_telling(errors: Sequence[NodeError]) -> NodeError:
    """The one to report of several nodes' failures. Waiting cannot mend a denial."""
    return next((error for error in errors if isinstance(error, AccessError)), errors[0])


def _lead(id: str, address: str, slots: SlotSet, *, failed: bool) -> Lead:
    """A survey is as slow as its slowest node, so those that matter less get less time.

    None is passed over: a replica may have been promoted, and a failed node may hold a mark.
    """
    if failed:
        return Lead(id, address, 0.05)
    return Lead(id, address, 0.5 if slots else 0.2)


def _members(listing: bytes, asked: str) -> list[Peer]:
    """In a fixed order, so that the same replies always lead to the same commands."""
    try:
        peers = [peer for peer in parse_peers(listing) if "handshake" not in peer.flags]
    except MalformedReplyError as error:
        raise MalformedReplyError(error.what, asked) from None
    if not any("myself" in peer.flags for peer in peers):
        raise MalformedReplyError("CLUSTER NODES without a line for the node itself", asked)
    return sorted(peers, key=lambda peer: peer.id)


def _why_unheard(id: str, address: str, said: Witnessed | ServerError) -> NodeError:
    if isinstance(said, NodeError):
        return said
    if isinstance(said, ServerError):
        problem = f"what answers there is no cluster node ({said})"
    else:
        problem = f"another node than {id[:8]} answers there"
    return NodeError(f"cannot reach {address}: {problem}", code="UNREACHABLE", node=address)


def _no_address(peer: Peer) -> NodeError:
    return NodeError(f"node {peer.id[:8]} has no address", code="UNREACHABLE")


def _view(heard: Iterable[Node], silent: Sequence[Absentee], db: int) -> View:
    """Where lists differ about a silent node, the one with most slots and worst news stands."""
    absent = {each.peer.id: each for each in sorted(silent, key=_slots_and_bad_news)}
    for each in absent.values():
        if each.peer.slots and isinstance(each.error, AccessError):
            raise each.error
    topology = Topology(
        sorted(heard, key=lambda node: (node.owned.lowest, node.id)),
        db=db,
        hearsay=[(each.peer.epoch, each.peer.slots) for each in silent if each.peer.slots],
        absent=[_absence(each.peer, each.error) for each in absent.values()],
    )
    return View(topology, absent)


def _absence(peer: Peer, error: NodeError) -> Absence:
    failed = "fail" in peer.flags
    return Absence(
        id=peer.id, address=error.node, slots=peer.slots, failed=failed, reason=str(error)
    )


def _slots_and_bad_news(absentee: Absentee) -> tuple[int, bool, bool]:
    peer = absentee.peer
    return len(peer.slots), "fail" in peer.flags, "fail?" in peer.flags
