"""Errands: how the core asks for commands to be sent, whoever sends them.

`conversation` hands them to a user's driver one address at a time. ffscan's own driver asks all
the addresses of an errand at once.
"""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import attrs

from ffscan._errors import ServerError
from ffscan.state._replies import Command

T = TypeVar("T")


@attrs.frozen
class Errand:
    """The same commands for several nodes of a cluster, which may be asked in any order.

    Its result has an item for each address: a `Witnessed` if `witnessed`, and else the replies.
    Where asking a node has failed, the item is the `ServerError`.
    """

    addresses: Sequence[str]
    commands: Sequence[Command] = ()
    witnessed: bool = attrs.field(kw_only=True)
    timeout_shares: Sequence[float] = attrs.field(default=(), kw_only=True)
    """For each address, how much of the usual timeout it is worth. If empty, none is cut short."""


Errands = Generator[Errand, list[Any], T]
"""Yields errands, and is sent the result of each."""


def from_all(errand: Errand) -> Errands[list[Any]]:
    """The result of an errand that needs every node's answer. Raises the first failure."""
    results = yield errand
    for result in results:
        if isinstance(result, ServerError):
            raise result
    return results
