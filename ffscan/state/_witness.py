"""The commands that attach a node's word about itself to an answer, and what they come to."""

from collections.abc import Generator, Sequence
from typing import Any

import attrs

from ffscan._errors import NodeError
from ffscan.state import _rule
from ffscan.state._node_replies import parse_node, standalone_node
from ffscan.state._replies import (
    Command,
    MalformedReplyError,
    expect,
    raise_first_error,
    transaction_outcome,
)
from ffscan.state._topology import Node

_NODES, _HEALTH = ("CLUSTER", "NODES"), ("CLUSTER", "INFO")
_ASKING = ("ASKING",)


@attrs.frozen
class Witnessed:
    """The replies to some commands, and what the node said about itself as it ran them."""

    values: list[Any]
    witness: Node
    listing: bytes = b""
    """The node's reply to CLUSTER NODES."""


def witnessing(
    address: str,
    socket: str,
    commands: Sequence[Command],
    info: list[Command],
    *,
    cluster: bool,
    asking: bool = False,
) -> Generator[list[Command], list[Any], Witnessed]:
    """Yields commands to send on one link, and is sent their replies. An error reply is raised.

    With `asking`, the commands may use a slot that the node is importing.
    """
    count = len(commands)
    if not cluster:
        values = (yield [*commands, *info]) if commands or info else []
        about = b"".join(expect(section, bytes) for section in values[count:])
        return Witnessed(raise_first_error(values[:count]), standalone_node(address, socket, about))

    witness = [_NODES, _HEALTH, *info]
    permit = [_ASKING] if asking else []  # It holds for one command, or for one transaction.
    replies = yield [*permit, ("MULTI",), *commands, *witness, ("EXEC",)]
    raise_first_error(replies[: len(permit)])
    try:
        return _split(address, socket, _results(replies[len(permit) :]), count)
    except NodeError as error:
        if error.code != "OOM":
            raise
    # Redis up to 7.0 queues nothing when out of memory, so the witness goes on both sides.
    singly = [each for command in commands for each in (*permit, command)]
    values = raise_first_error((yield [*witness, *singly, *witness]))
    if asking:
        del values[len(witness) : -len(witness) : 2]
    before = _split(address, socket, values[: len(witness)], 0)
    after = _split(address, socket, values[len(witness) :], count)
    return attrs.evolve(after, witness=_rule.between(before.witness, after.witness))


def info_commands(*, cluster: bool) -> list[Command]:
    """One command for each section, since Redis 6.2 refuses to give several at once."""
    sections = ["server", "replication", "commandstats"] if cluster else ["server", "replication"]
    return [("INFO", section) for section in sections]


def _results(replies: list[Any]) -> list[Any]:
    values = expect(transaction_outcome(replies), list)
    queued = len(replies) - 2
    if len(values) != queued:
        raise MalformedReplyError(f"{len(values)} results for {queued} commands in a transaction")
    return values


def _split(address: str, socket: str, values: list[Any], count: int) -> Witnessed:
    listing, health, *info = (expect(value, bytes) for value in values[count:])
    witness = parse_node(address, socket, listing, health, b"".join(info))
    return Witnessed(raise_first_error(values[:count]), witness, listing)
