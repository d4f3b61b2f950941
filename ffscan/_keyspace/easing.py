"""Easing off while a replica falls behind.

A primary keeps what a replica has not read yet in a buffer, and drops the replica when that
overflows. So a job sends its writes in stretches, and begins one only when every replica has
confirmed the last but one. What the application writes meanwhile is not held against the job.
"""

from collections.abc import Mapping

import attrs
import trio

from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._io.connection import pack
from ffscan._keyspace.vitals import Vitals
from ffscan._scan.notices import Notices
from ffscan._text import log

_STRETCH = 200_000
"""Bytes. Two stretches stay well below the smallest usual backlog, which is 1 MB."""
_PER_WRITE = 64
"""About how many bytes a write takes in the stream, on top of its key and value."""
_WAIT_MS = 100
_NOTICEABLE = 0.25


@attrs.define
class _Stream:
    """What a job has sent to one primary."""

    id: str = ""
    mark: int = 0
    """The primary's offset when the present stretch began."""
    sent: int = _STRETCH
    stuck: dict[str, int] = attrs.field(factory=dict)
    """The replicas that are not waited for, each with the offset at which it stands still."""

    def awaited(self, offsets: Mapping[str, int]) -> dict[str, int]:
        return {name: at for name, at in offsets.items() if self.stuck.get(name) != at}


class Easing:
    """Waits for replicas, unless one has confirmed nothing for `patience` seconds."""

    def __init__(self, client: Client, patience: float) -> None:
        self._client = client
        self._patience = patience
        self._streams: dict[str, _Stream] = {}
        self._notices = Notices()

    async def make_room(self, keys: list[bytes], values: int = 0) -> None:
        """Call this before writing to keys of one node, with the bytes of any values."""
        address = self._client.node_for(keys[0])
        stream = self._streams.setdefault(address, _Stream())
        size = sum(map(len, keys)) + _PER_WRITE * len(keys) + values
        if stream.sent + size > _STRETCH:
            try:
                await self._let_replicas_catch_up(keys[0], address, stream)
            except ServerError:
                return  # The write will meet the fault too, and knows what to do about it.
            stream.sent = 0
        stream.sent += size

    async def _let_replicas_catch_up(self, key: bytes, address: str, stream: _Stream) -> None:
        nodes, began = self._client.parts.nodes, trio.current_time()
        first_seen: dict[tuple[str, int], float] = {}
        is_confirmed = False
        while True:
            (info,) = await nodes.ask(address, ("INFO", "replication"))
            primary = Vitals.parse(address, info if isinstance(info, bytes) else b"")
            awaited = stream.awaited(primary.replica_offsets)
            behind = [(name, at) for name, at in awaited.items() if at < stream.mark]
            if is_confirmed or not behind or primary.stream != stream.id:
                stream.id, stream.mark = primary.stream, primary.number("master_repl_offset")
                return
            now = trio.current_time()
            if first_seen:
                await trio.sleep(min(now - began, _WAIT_MS / 1000))  # WAIT may be denied.
            first_seen = {each: first_seen.get(each, now) for each in behind}
            for (name, at), since in first_seen.items():
                if now - since >= self._patience:
                    stream.stuck[name] = at
                    log.warning(
                        "going on without replica %s of %s, which has confirmed nothing for %g s",
                        *(name, address, self._patience),
                    )
                elif now - began >= _NOTICEABLE:
                    self._notices.warn_once(
                        name, f"easing off, because replica {name} of {address} is behind"
                    )
            # A replica confirms once a second by itself, and at once when a client waits for it.
            # WAIT is about the writes of its own connection, so it must go the way that they went.
            (wait,) = pack([("WAIT", len(awaited), _WAIT_MS)])
            (count,) = await self._client.parts.router.send_packed(key, wait, 1)
            is_confirmed = isinstance(count, int) and count >= len(awaited)
