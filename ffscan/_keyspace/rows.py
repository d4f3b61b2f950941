"""Running a script for many keys of one node in one call, which is far cheaper than a call each."""

import hashlib
import importlib.resources
import itertools
from collections.abc import Sequence
from typing import Any

from ffscan._errors import ServerError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._io.connection import Command, pack
from ffscan.state._replies import MalformedReplyError

MAX_ROWS = 1000
"""One call for so many small keys holds a server for a few milliseconds."""
ALONE = -9
"""The reply for a row that needs a call of its own."""
_MAX_BYTES = 1 << 20

Row = tuple[Any, ...]
"""A key, and then the script's arguments for that key."""


def bytes_per_call(client: Client, key: bytes) -> int:
    """Fewer near `maxmemory`, where buffers would make the key's node evict."""
    budget = client.parts.router.gauge(client.node_for(key)).budget
    return min(_MAX_BYTES, budget)


class RowScript:
    """A script that is safe to repeat, and is built on rows.lua.

    Each of its rows begins with so many `keys`, which share a slot.
    """

    def __init__(self, package: str, name: str, keys: int = 1) -> None:
        self._keys = keys
        files = importlib.resources.files
        parts = files(__package__) / "rows.lua", files(package) / name
        self.source = b"".join(part.read_bytes() for part in parts)
        self.digest = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()

    async def together(self, client: Client, options: Command, rows: Sequence[Row]) -> list[Any]:
        """One call to the node of the first key. Gives each row a reply, `ALONE` or a lost link."""
        # A cluster refuses KEYS of several slots, but lets a script reach any key of its node.
        keys = [] if client.is_cluster else [key for row in rows for key in row[: self._keys]]
        tail = len(keys), *keys, *options, *itertools.chain.from_iterable(rows)
        for head in ("EVALSHA", self.digest), ("EVAL", self.source):
            (packed,) = pack([head + tail])
            (reply,) = await client.parts.router.send_packed(rows[0][0], packed, 1)
            if not isinstance(reply, ServerError):
                return _checked(reply, len(rows))
            if reply.code != "NOSCRIPT":
                break
        return [reply if reply.code == faults.LOST else ALONE] * len(rows)

    async def alone(self, client: Client, options: Command, rows: Sequence[Row]) -> list[Any]:
        """A call for each row, which follows redirects and waits out refusals."""
        calls = [(row[: self._keys], (*options, *row)) for row in rows]
        replies = await client.eval_many(self.source, calls, repeatable=True)
        return [each if isinstance(each, ServerError) else _checked(each, 1)[0] for each in replies]

    async def run(
        self,
        client: Client,
        options: Command,
        rows: Sequence[Row],
        *,
        to_one_node: bool,
        options_alone: Command | None = None,
    ) -> list[Any]:
        """A reply or an error for each row. `to_one_node` is quick if the keys lie on one."""
        replies = await self.together(client, options, rows) if to_one_node else [ALONE] * len(rows)
        if ALONE in replies:
            places = [place for place, reply in enumerate(replies) if reply == ALONE]
            later = await self.alone(client, options_alone or options, [rows[i] for i in places])
            for place, reply in zip(places, later, strict=True):
                replies[place] = reply
        return replies


def _checked(reply: Any, count: int) -> list[Any]:
    if not isinstance(reply, list) or len(reply) != count:
        raise MalformedReplyError("not one result for each key")
    return reply
