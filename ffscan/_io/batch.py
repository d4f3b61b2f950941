"""Commands that are packed and ready to send, and the replies that come back for them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from ffscan._errors import ConfigError, ServerError
from ffscan._io.connection import pack
from ffscan._io.replies import parse_time
from ffscan.state._replies import raise_first_error

_MULTI, _EXEC = pack([("MULTI",), ("EXEC",)])


@attrs.define
class Replies:
    """What `Client.batch` returns.

    Attributes:
        values: One reply for each command. An error stands in its command's place.
        node: The address of the node that answered last, or "" if there was no command.
        connection: A name for the socket that answered last, or "" if none did. A cursor of SSCAN
            or the like is good only while this stays the same.
    """

    values: list[Any]
    node: str = ""
    connection: str = ""
    time_reply: Any = attrs.field(default=None, repr=False)
    """The raw reply to TIME, which `now_ms` reads."""

    @property
    def now_ms(self) -> int:
        """The node's clock just before the commands ran, in milliseconds since 1970.

        Raises `ConfigError` if the clock was not asked for, and `ServerError` if TIME failed.
        """
        if self.time_reply is None:
            raise ConfigError("now_ms needs a batch that has a command, and clock=True")
        return parse_time(self.time_reply, self.node)

    def checked(self, kind: type[ServerError] = ServerError) -> list[Any]:
        """Return `values`, or raise the first of them that is an error of this kind."""
        return raise_first_error(self.values, kind)


class Reading(NamedTuple):
    """How to make one value of the replies to one entry of a batch."""

    reply_count: int
    value: Callable[[Sequence[Any], str], Any]
    """Takes the replies and the address of the node."""


@attrs.define
class Batch:
    """Entries that are each sent, and sent again, as a whole: a command or a transaction."""

    keys: list[bytes]
    """The key that each entry is routed by."""
    packed: list[bytes]
    readings: dict[int, Reading] = attrs.field(factory=dict)
    """By position, for each entry whose value is not simply its one reply."""

    def select(self, positions: Sequence[int]) -> "Batch":
        """The batch of the entries at these positions."""
        keys = [self.keys[i] for i in positions]
        packed = [self.packed[i] for i in positions]
        if not self.readings:
            return Batch(keys, packed)
        readings = {new: self.readings[i] for new, i in enumerate(positions) if i in self.readings}
        return Batch(keys, packed, readings)


def in_transaction(*packed: bytes) -> bytes:
    """The packed commands between MULTI and EXEC, which add two replies."""
    return b"".join([_MULTI, *packed, _EXEC])


def cut(packed: bytes, count: int, size: Callable[[], int]) -> Iterator[tuple[bytes, int]]:
    """`count` packed commands, in pieces of up to `size()` bytes or of one command, with counts."""
    start = 0
    while count > 1 and len(packed) > (limit := start + size()):
        end, commands = _end_of_command(packed, start), 1
        while (further := _end_of_command(packed, end)) <= limit:
            end, commands = further, commands + 1
        yield packed[start:end], commands
        start, count = end, count - commands
    yield packed[start:], count


def _end_of_command(packed: bytes, start: int) -> int:
    position = packed.index(b"\n", start) + 1
    for _ in range(int(packed[start + 1 : position])):
        body = packed.index(b"\n", position) + 1
        position = body + int(packed[position + 1 : body]) + 2
    return position
