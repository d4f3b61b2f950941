"""The commands of a page, and the observation that their replies come to."""

from typing import Any

import attrs

from ffscan.state import _rule
from ffscan.state._cursors import wants_sample
from ffscan.state._errands import Errand, Errands, from_all
from ffscan.state._filter import KeyFilter
from ffscan.state._messages import PageScanned, ScanPage
from ffscan.state._replies import Command, parse_page
from ffscan.state._topology import Node

_TRIES_ON_A_REPLICA = 4
"""Under steady writes, a healthy replica is a moment behind."""


def page_commands(request: ScanPage, wanted: KeyFilter, count: int) -> list[Command]:
    """SCAN and, while a filter hides the proof of slot order, a small SCAN without one."""
    cursor = request.of.cursor.encode("latin-1")
    command: Command = ("SCAN", cursor, "COUNT", count)
    if wanted.match is not None:
        command = (*command, "MATCH", wanted.match)
    if wanted.type is not None:
        command = (*command, "TYPE", str(wanted.type))
    if wants_sample(request.of, wanted):
        return [command, ("SCAN", cursor, "COUNT", 5)]
    return [command]


def page_of(request: ScanPage, replies: list[Any], address: str, witness: Node) -> PageScanned:
    cursor, keys = parse_page(replies[0], address)
    sample = parse_page(replies[1], address)[1] if len(replies) > 1 else []
    return PageScanned(request, witness, cursor, keys, sample=sample)


def reading_replica(
    request: ScanPage, replica: Node, commands: list[Command]
) -> Errands[PageScanned]:
    """The errands of a page from a replica, which is read between two words from its primary."""
    ask_primary = Errand([request.node.address], witnessed=True)
    (before,) = yield from from_all(ask_primary)
    for _ in range(_TRIES_ON_A_REPLICA):
        (said,) = yield from from_all(Errand([replica.address], commands, witnessed=True))
        if said.witness.offset >= before.witness.offset:
            break
    (after,) = yield from from_all(ask_primary)
    witness = _rule.between(before.witness, after.witness)
    page = page_of(request, said.values, replica.address, witness)
    return attrs.evolve(page, replica=said.witness)
