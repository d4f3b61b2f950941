"""A request as the commands that answer it, for a driver with a Redis client of its own."""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from ffscan._errors import AccessError, ConfigError, NodeError, ServerError
from ffscan._text import printable
from ffscan.state._errands import Errand, Errands
from ffscan.state._filter import KeyFilter
from ffscan.state._listing import CannotList, reading_slots, unlistable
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
from ffscan.state._node_replies import STANDALONE
from ffscan.state._pages import page_commands, page_of, reading_replica
from ffscan.state._replies import Command
from ffscan.state._surveys import NoCluster, Surveyor, leads_from, standalone_survey
from ffscan.state._topology import Topology
from ffscan.state._witness import Witnessed, info_commands, witnessing

T = TypeVar("T")

_Talk = Generator[tuple[str, Sequence[Command]], list[Any] | Exception, T]
Conversation = _Talk[Observation]
"""Yields an address and commands, is sent their replies, and returns an observation."""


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


def _survey(seeds: Sequence[str], known: Topology | None, db: int) -> _Talk[Topology]:
    surveyor = Surveyor(seeds, db, locate="{}:{}".format)
    leads = leads_from(known) if known and known.cluster else []
    try:
        return (yield from _one_by_one(surveyor.survey(leads))).topology
    except NoCluster as seed:
        address = seed.node
    said = yield from _witnessed(address, cluster=False)
    return standalone_survey(said.witness, known, db)


def _scan_page(request: ScanPage, commands: list[Command]) -> _Talk[PageScanned]:
    if request.replica:
        return (yield from _one_by_one(reading_replica(request, request.replica, commands)))
    address = request.node.address
    said = yield from _witnessed(address, commands, cluster=request.node.id != STANDALONE)
    return page_of(request, said.values, address, said.witness)


def _read_slots(request: ReadSlots, wanted: KeyFilter) -> _Talk[SlotsRead]:
    try:
        return (yield from _one_by_one(reading_slots(request, wanted)))
    except CannotList:
        return unlistable(request)


def _one_by_one(errands: Errands[T]) -> _Talk[T]:
    """Run errands, asking one address at a time."""
    try:
        errand = next(errands)
        while True:
            errand = errands.send((yield from _run(errand)))
    except StopIteration as end:
        result: T = end.value
        return result


def _run(errand: Errand) -> _Talk[list[Any]]:
    ask = _witnessed if errand.witnessed else _ask
    results: list[Any] = []
    for address in errand.addresses:
        try:
            results.append((yield from ask(address, errand.commands)))
        except ServerError as error:
            results.append(error)
    return results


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
            f"{address} has no run_id in INFO, so a restart would go unseen; use ffscan.scan",
            node=address,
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
