"""Connections whose commands do not count as a use of their keys."""

from collections.abc import Callable
from typing import TypeVar

import attrs

from ffscan._errors import NodeError
from ffscan._io import faults
from ffscan._io.connection import Connection, Link, Transport

T = TypeVar("T")


def untouching(transport: Transport) -> Transport:
    """The same transport, with `stop_touching` on each of its links."""
    return lambda endpoint, address: _Untouching(transport(endpoint, address))


def stop_touching(link: Link) -> None:
    """Leave idle times alone on this link from now on, if the server can (from 7.2 on). Blocks."""
    if link.is_untouching:
        return
    try:
        (reply,) = link.ask(("CLIENT", "NO-TOUCH", "ON"))
    except NodeError as error:
        raise faults.never_sent(error) from None
    if faults.is_passing(reply):
        raise reply
    link.is_untouching = True


@attrs.frozen
class _Untouching:
    _connection: Connection

    async def converse(self, talk: Callable[[Link], T]) -> T:
        def untouching_talk(link: Link) -> T:
            stop_touching(link)
            return talk(link)

        return await self._connection.converse(untouching_talk)

    def close(self) -> None:
        self._connection.close()
