"""Checking the shape of the replies that a scan gets. A malformed reply raises."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from ffscan._errors import ServerError
from ffscan.state._budget import size_of

T = TypeVar("T")
Command = Sequence[bytes | str | int | float]

_PLAIN = frozenset([bytes, list, int, type(None)])


class MalformedReplyError(ServerError):
    """A reply that no Redis or Valkey gives. `Nodes` adds the address where `node` is empty."""

    def __init__(self, what: str, node: str = "") -> None:
        super().__init__(
            f"{node or 'the server'} sent a malformed reply ({what}); is it Redis or Valkey?",
            node=node,
            may_have_run=True,
        )
        self.what = what


def expect(reply: Any, kind: type[T], node: str = "") -> T:
    """Return `reply` if it has this type. Raise it if it is an error."""
    if isinstance(reply, kind):
        return reply
    if isinstance(reply, ServerError):
        raise reply
    raise MalformedReplyError(f"{type(reply).__name__} in place of {kind.__name__}", node)


def raise_first_error(values: list[Any], kind: type[ServerError] = ServerError) -> list[Any]:
    """The replies, unless one is an error of this kind, which is raised."""
    if has_errors(values):
        for value in values:
            if isinstance(value, kind):
                raise value.with_traceback(None)
    return values


def has_errors(values: list[Any]) -> bool:
    """A quick test that is true if any value is an error. It may be true of rare others too."""
    return not _PLAIN.issuperset(map(type, values))


def transaction_outcome(replies: Sequence[Any]) -> Any:
    """From the replies to MULTI ... EXEC: the results, or the error that kept it from running."""
    return next((reply for reply in replies if isinstance(reply, ServerError)), replies[-1])


def parse_page(reply: Any, node: str = "") -> tuple[str, list[bytes]]:
    """The cursor and the items of a reply to SCAN, SSCAN or ZSCAN. A cursor is opaque text."""
    match expect(reply, list, node):
        case [bytes(cursor), list(items)] if cursor:
            return cursor.decode("latin-1"), parse_keys(items, node)
    raise MalformedReplyError("no cursor and keys", node)


def parse_keys(reply: Any, node: str = "") -> list[bytes]:
    """A reply that must be a list of strings."""
    keys = expect(reply, list, node)
    try:
        size_of(keys)
    except TypeError:
        raise MalformedReplyError("a list that holds more than strings", node) from None
    return keys


def parse_number(digits: bytes, node: str = "") -> int:
    if not re.fullmatch(rb"-?\d{1,20}", digits):
        raise MalformedReplyError("an unreadable number", node)
    return int(digits)
