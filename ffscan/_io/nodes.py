"""Talking to one particular node."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import trio

from ffscan._io.connection import Command, Connection, Link, Transport
from ffscan._io.endpoint import Endpoint
from ffscan._io.faults import client_closed
from ffscan._io.witness import witnessed
from ffscan._tasks import Owner, acquire
from ffscan.state._replies import MalformedReplyError
from ffscan.state._witness import Witnessed

T = TypeVar("T")

MAX_AT_ONCE = 64


class Nodes:
    """A connection of its own to each node, for cursors and surveys. Nothing is redirected."""

    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        self.endpoint = endpoint
        self.cluster = True
        self.owner = Owner()
        self._transport = transport
        self._closed = False
        self._connections: dict[str, Connection] = {}
        self._room = trio.Semaphore(MAX_AT_ONCE)

    async def converse(self, address: str, talk: Callable[[Link], T]) -> T:
        """Let `talk` use the link to `address`. Raises `Error` if closed or inherited."""
        self.owner.require()
        self._refuse_if_closed()
        if address not in self._connections:
            self._connections[address] = self._transport(self.endpoint, address)
        connection = self._connections[address]
        await acquire(self._room)
        try:
            self._refuse_if_closed()
            return await connection.converse(talk)
        except MalformedReplyError as error:
            raise MalformedReplyError(error.what, address) from None
        finally:
            self._room.release()
            if self._connections.get(address) is not connection:  # It was dropped meanwhile.
                connection.close()

    async def ask(self, address: str, *commands: Command) -> list[Any]:
        """Send commands to `address`. An error reply is a value; a failed link raises."""
        return await self.converse(address, lambda link: link.ask(*commands))

    async def witnessed(self, address: str, commands: Sequence[Command] = ()) -> Witnessed:
        """Run commands on `address`, along with what the node says about itself."""
        talk = functools.partial(witnessed, commands=commands, cluster=self.cluster)
        return await self.converse(address, talk)

    def keep_only(self, addresses: Collection[str]) -> None:
        """Close the connections to all other addresses."""
        for address in self._connections.keys() - addresses:
            self._connections.pop(address).close()

    def close(self) -> None:
        """Close every connection, and refuse to open another."""
        self._closed = True
        self.keep_only(())

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise client_closed()
