"""Talking to one particular node, with its word about itself attached to the answer."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import attrs
import trio

from ffscan._errors import NodeError, ServerError
from ffscan._io.connection import Command, Connection, Replies
from ffscan._io.endpoint import Endpoint
from ffscan._io.replies import checked, expect, parse_node, standalone_node
from ffscan._tasks import acquire
from ffscan.state import Node

_MAX_AT_ONCE = 64
_NODES, _HEALTH = ("CLUSTER", "NODES"), ("CLUSTER", "INFO")


@attrs.frozen
class Witnessed:
    values: list[Any]
    witness: Node
    listing: bytes = b""
    """The node's reply to CLUSTER NODES."""


def transaction_outcome(replies: Sequence[Any]) -> Any:
    """From the replies to MULTI ... EXEC: the results, or the error that kept it from running."""
    return next((reply for reply in replies if isinstance(reply, ServerError)), replies[-1])


class Nodes:
    """A connection of its own to each node, for cursors and surveys. Nothing is redirected."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.cluster = True
        self._connections: dict[str, Connection] = {}
        self._without_info: set[str] = set()
        self._room = trio.Semaphore(_MAX_AT_ONCE)

    async def ask(self, address: str, *commands: Command) -> Replies:
        if address not in self._connections:
            self._connections[address] = Connection(self.endpoint, address)
        connection = self._connections[address]
        await acquire(self._room)
        try:
            return await connection.ask(*commands)
        finally:
            self._room.release()
            if self._connections.get(address) is not connection:  # It was dropped meanwhile.
                connection.close()

    async def witnessed(
        self, address: str, commands: Sequence[Command] = (), *, replication: bool = False
    ) -> Witnessed:
        """Run `commands` in one transaction with the witness. Any error reply is raised."""
        info: list[Command] = [("INFO", "server", "commandstats", *["replication"] * replication)]
        if address in self._without_info:
            info = []
        try:
            if not self.cluster:
                return await self._on_standalone(address, commands, info)
            try:
                return await self._in_transaction(address, commands, info)
            except NodeError as error:
                if error.code != "OOM":
                    raise
            return await self._between_witnesses(address, commands, info)
        except ServerError as error:
            if not (info and _refuses_info(error)):
                raise
        self._without_info.add(address)
        return await self.witnessed(address, commands)

    def is_open(self, address: str) -> bool:
        return address in self._connections

    def close(self, *, keep: Collection[str] = ()) -> None:
        for address in self._connections.keys() - keep:
            self._connections.pop(address).close()
            self._without_info.discard(address)

    async def _on_standalone(
        self, address: str, commands: Sequence[Command], info: list[Command]
    ) -> Witnessed:
        replies = await self.ask(address, *commands, *info)
        about = expect(replies.values.pop(), bytes) if info else b""
        return Witnessed(checked(replies.values), standalone_node(address, replies.socket, about))

    async def _in_transaction(
        self, address: str, commands: Sequence[Command], info: list[Command]
    ) -> Witnessed:
        replies = await self.ask(address, ("MULTI",), *commands, _NODES, _HEALTH, *info, ("EXEC",))
        values = expect(transaction_outcome(replies.values), list)
        return _split(address, replies.socket, values, len(commands))

    async def _between_witnesses(
        self, address: str, commands: Sequence[Command], info: list[Command]
    ) -> Witnessed:
        """Redis 7.0 queues nothing when it is out of memory, so the witness goes on both sides."""
        replies = await self.ask(address, _NODES, *commands, _NODES, _HEALTH, *info)
        listing, *values = checked(replies.values)
        result = _split(address, replies.socket, values, len(commands))
        before = _split(address, replies.socket, [listing, *values[len(commands) + 1 :]], 0)
        return attrs.evolve(result, witness=before.witness.until(result.witness))


def _split(address: str, socket: str, values: list[Any], count: int) -> Witnessed:
    listing, health, *info = (expect(value, bytes) for value in values[count:])
    witness = parse_node(address, socket, listing, health, b"".join(info))
    return Witnessed(checked(values[:count]), witness, listing)


def _refuses_info(error: ServerError) -> bool:
    return re.search(r"(?<![|\w])info['`]|command:? info\b", str(error), re.IGNORECASE) is not None
