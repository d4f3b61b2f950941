"""A request as the commands that answer it, for a driver with a Redis client of its own."""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import attrs

from ffscan._errors import AccessError, ConfigError, NodeError, ServerError
from ffscan._text import printable
from ffscan.state import _rule
from ffscan.state._filter import KeyFilter
from ffscan.state._listing import CannotList, Errand, reading_slots, unlistable
from ffscan.state._messages import (
    Failed,
    Observation,
    PageScanned,
    ReadSlots,
    Request,
    ScanPage,
    SlotsRead,
    Survey,
    Surveyed,
)
from ffscan.state._node_replies import STANDALONE, Peer, parse_peers
from ffscan.state._pages import page_commands, page_of
from ffscan.state._replies import Command, expect
from ffscan.state._surveys import absence_of, silent_among, topology_of
from ffscan.state._topology import Node, Topology
from ffscan.state._witness import Witnessed, info_commands, witnessing

T = TypeVar("T")

_Talk = Generator[tuple[str, Sequence[Command]], list[Any] | Exception, T]
Conversation = _Talk[Observation]
"""Yields an address and commands, is sent their replies, and returns an observation."""

_Lead = tuple[str, tuple[str, ...]]
"""A node's id, and the addresses to try for it."""


def conversation(
    request: Request,
    wanted: KeyFilter,
    *,
    seeds: Sequence[str],
    known: Topology | None = None,
    count: int = 1000,
    db: int = 0,
) -> Conversation:
    """The commands that answer `request`, as a generator that does no I/O.

    It yields `(address, commands)`. Send those in order on one connection, in RESP2, with no
    retry or redirect. Then `send` it the list of replies, with strings as bytes and an exception
    in place of each error reply. If the connection fails, send that exception in place of the list.
    It returns the observation, which is `Failed` if the servers gave no usable answer. It may be
    dropped at any point.

    Args:
        request: From `requests_due` or `next_addresses`.
        wanted: The scan's `state.filter`.
        seeds: Addresses, as `host:port`, from which a survey learns those of the nodes.
        known: The latest survey's result. With it, the seeds are needed only if all nodes are gone.
        count: SCAN's COUNT.
        db: The database that the connections have selected, which the state records.

    Raises:
        ConfigError: `seeds` is no list of addresses, or commands and replies differ in number.
    """
    if isinstance(seeds, str) or not seeds:
        raise ConfigError('seeds must be a list of addresses, such as ["localhost:6379"]')
    try:
        match request:
            case Survey():
                return Surveyed(request, (yield from _survey(seeds, known, db)))
            case ScanPage():
                return (yield from _scan_page(request, page_commands(request, wanted, count)))
            case ReadSlots():
                return (yield from _read_slots(request, wanted))
    except ServerError as error:
        return Failed(request, error)


def _scan_page(request: ScanPage, commands: list[Command]) -> _Talk[PageScanned]:
    primary, replica = request.node.address, request.replica
    if replica is None:
        said = yield from _witnessed(primary, commands, cluster=request.node.id != STANDALONE)
        return page_of(request, said.values, primary, said.witness)
    before = yield from _witnessed(primary)
    said = yield from _witnessed(replica.address, commands)
    after = yield from _witnessed(primary)
    page = page_of(
        request, said.values, replica.address, _rule.between(before.witness, after.witness)
    )
    return attrs.evolve(page, replica=said.witness)


def _read_slots(request: ReadSlots, wanted: KeyFilter) -> _Talk[SlotsRead]:
    errands = reading_slots(request, wanted)
    try:
        errand = next(errands)
        while True:
            try:
                results = yield from _run(errand)
            except ServerError as error:
                errand = errands.throw(error)
            else:
                errand = errands.send(results)
    except StopIteration as end:
        read: SlotsRead = end.value
        return read
    except CannotList:
        return unlistable(request)


def _run(errand: Errand) -> _Talk[list[Any]]:
    ask = _witnessed if errand.witnessed else _ask
    results = []
    for address in errand.addresses:
        result = yield from ask(address, errand.commands)
        results.append(result)
    return results


def _survey(seeds: Sequence[str], known: Topology | None, db: int) -> _Talk[Topology]:
    topology = yield from _round(seeds, known, db)
    if _rule.needs_second_round(topology):
        return _rule.join_rounds(topology, (yield from _round(seeds, topology, db)))
    return topology


def _round(seeds: Sequence[str], known: Topology | None, db: int) -> _Talk[Topology]:
    """A seed only names the nodes: behind a load balancer, it may be another node every time."""
    if known and known.cluster:
        topology = yield from _hear_all([(node.id, (node.address,)) for node in known.nodes], db)
        if topology.nodes:
            return topology
    leads: list[_Lead] = []
    errors = []
    for seed in seeds:
        try:
            (listing,) = yield from _ask(seed, [("CLUSTER", "NODES")])
            if isinstance(listing, ServerError) and "cluster support disabled" in listing.words:
                said = yield from _witnessed(seed, cluster=False)
                return Topology([said.witness], cluster=False, db=db)
            leads += [_lead(peer, seed) for peer in _members(expect(listing, bytes, seed))]
        except NodeError as error:
            errors.append(error)
    if errors and not leads:
        raise next((error for error in errors if isinstance(error, AccessError)), errors[0])
    topology = yield from _hear_all(leads, db)
    if not topology.nodes:
        addresses = sorted({address for _, each in leads for address in each})
        raise NodeError(f"no node answers at the addresses that the cluster announces: {addresses}")
    return topology


def _hear_all(leads: list[_Lead], db: int) -> _Talk[Topology]:
    """Ask these nodes, and all that any of them lists."""
    heard: dict[str, Node] = {}
    errors: dict[str, NodeError] = {}
    listed: list[Peer] = []
    waiting, called = list(leads), set[_Lead]()
    while waiting:
        id, addresses = lead = waiting.pop(0)
        if id in heard or lead in called:
            continue
        called.add(lead)
        try:
            said = yield from _hear(id, addresses)
        except NodeError as error:
            errors[id] = error
            continue
        heard[id] = said.witness
        peers = _members(said.listing)
        listed += peers
        waiting += [_lead(peer, said.witness.address) for peer in peers]
    silent = silent_among(dict.fromkeys(listed), heard)
    for peer in silent:
        if peer.slots and isinstance(errors[peer.id], AccessError):
            raise errors[peer.id]
    absent = {peer.id: absence_of(peer, errors[peer.id]) for peer in silent}
    return attrs.evolve(topology_of(heard.values(), silent, db), absent=list(absent.values()))


def _hear(id: str, addresses: tuple[str, ...]) -> _Talk[Witnessed]:
    failure = NodeError(f"node {id[:8]} has no address")
    for address in addresses:
        try:
            said = yield from _witnessed(address)
        except AccessError:
            raise
        except ServerError as error:
            failure = NodeError(str(error), node=address)
            continue
        if said.witness.id == id:
            return said
        failure = NodeError(f"another node than {id[:8]} answers at {address}", node=address)
    raise failure


def _members(listing: bytes) -> list[Peer]:
    """In a fixed order, so that the same replies always lead to the same commands."""
    peers = (peer for peer in parse_peers(listing) if "handshake" not in peer.flags)
    return sorted(peers, key=lambda peer: peer.id)


def _lead(peer: Peer, asked: str) -> _Lead:
    if "myself" in peer.flags and not peer.hosts:
        return peer.id, (asked,)
    return peer.id, tuple(f"{host}:{peer.port}" for host in peer.hosts if peer.port)


def _witnessed(
    address: str,
    commands: Sequence[Command] = (),
    *,
    cluster: bool = True,
) -> _Talk[Witnessed]:
    info = info_commands(cluster=cluster)
    talk = witnessing(address, "", commands, info, cluster=cluster)
    try:
        asked = next(talk)
        while True:
            asked = talk.send((yield from _ask(address, asked)))
    except StopIteration as end:
        said: Witnessed = end.value
    if not said.witness.process:
        raise AccessError(
            f"{address} has no run_id in INFO, so a restart would go unseen; use ffscan.scan"
        )
    return said


def _ask(address: str, commands: Sequence[Command]) -> _Talk[list[Any]]:
    replies = yield address, commands
    if isinstance(replies, Exception):
        problem = printable(str(replies) or type(replies).__name__)
        raise NodeError(f"cannot reach {address}: {problem}", code="LOST", node=address)
    if len(replies) != len(commands):
        raise ConfigError(f"send one reply for each command: {len(commands)}, not {len(replies)}")
    values = [_ours(address, reply) for reply in replies]
    if commands[-1] == ("EXEC",) and isinstance(values[-1], list):
        values[-1] = [_ours(address, result) for result in values[-1]]
    return values


def _ours(address: str, reply: Any) -> Any:
    """The reply, with another client's exception as ours. An unknown error is taken to pass."""
    if isinstance(reply, ServerError) or not isinstance(reply, Exception):
        return reply
    words = printable(str(reply))
    code = words.partition(" ")[0]
    kind = {"ERR": ServerError, "NOAUTH": AccessError, "NOPERM": AccessError}.get(code, NodeError)
    return kind(f"{address} answers {words}", code=code, node=address, words=words)
