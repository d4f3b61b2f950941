"""Sending commands that do not count as a use of their keys, which servers allow from 7.2 on."""

import contextlib
import contextvars
from collections.abc import Iterator

from ffscan._errors import NodeError, ServerError
from ffscan._io import faults
from ffscan._io.connection import Link

IS_USE = contextvars.ContextVar("whether this task's commands count as uses", default=True)


@contextlib.contextmanager
def leaving_idle_times() -> Iterator[None]:
    """What this task and its children send through a client in the block is no use of a key."""
    token = IS_USE.set(False)
    try:
        yield
    finally:
        IS_USE.reset(token)


def count_uses(link: Link, wanted: bool) -> None:
    """Make the next commands on this link count as uses, or not if that is possible. Blocks."""
    if link.counts_uses == wanted or link.must_count_uses:
        return
    try:
        (reply,) = link.ask(("CLIENT", "NO-TOUCH", "OFF" if wanted else "ON"))
    except NodeError as error:
        raise faults.never_sent(error) from None
    if not isinstance(reply, ServerError):
        link.counts_uses = wanted
    elif wanted or faults.is_passing(reply):
        raise reply
    else:
        link.must_count_uses = True
