"""The transport seam: all that the client needs in order to talk to a node.

Sockets are one transport, and a test can supply another that answers from memory. So the code
that uses a transport starts no thread, opens no socket and reads no clock but Trio's.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import hiredis

from ffscan._errors import ConfigError
from ffscan._io.endpoint import Endpoint

T = TypeVar("T")
Command = Sequence[bytes | str | int | float]


def pack(commands: Sequence[Command]) -> list[bytes]:
    """Each command as the bytes that a server reads."""
    try:
        return list(map(hiredis.pack_command, map(tuple, commands)))  # type: ignore[arg-type]
    except (TypeError, UnicodeError):
        raise ConfigError("a command's parts must be bytes, UTF-8 text or numbers") from None


class Link:
    """One unbroken line to one server process, such as a socket. It sends nothing twice."""

    name: str
    """Begins with `SOCKET_MARK`, and is never used for another link."""
    address: str
    denies_info = False
    """Set once the server has refused INFO on this link."""
    counts_uses = True
    """False while the server leaves idle times alone for this link."""
    must_count_uses = False
    """Set once the server has refused to."""

    def exchange(self, packed: bytes, count: int) -> list[Any]:
        """Send packed commands and return their `count` replies. May block.

        An error reply is a value, made by `faults.from_reply`. A failure of the link is raised as
        a `NodeError`, whose code is `UNREACHABLE` if nothing was sent and `LOST` otherwise.
        """
        raise NotImplementedError

    def ask(self, *commands: Command) -> list[Any]:
        """Like `exchange`, for commands that are not packed yet."""
        return self.exchange(b"".join(pack(commands)), len(commands))


class Connection(Protocol):
    """The way to one address. It makes a link on demand, and a new one after a failure."""

    async def converse(self, talk: Callable[[Link], T]) -> T:
        """Call `talk` with the link, which nobody else uses meanwhile, and return its result."""

    def close(self) -> None:
        """End the present link, if there is one."""


Transport = Callable[[Endpoint, str], Connection]
"""Makes a connection to an address, without waiting for anything."""
