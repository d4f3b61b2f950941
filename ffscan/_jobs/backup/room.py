"""Whether a server has room for what a restore would put back."""

from ffscan._errors import ServerError
from ffscan._jobs.backup.format import KEY_HEAD
from ffscan._keyspace.rows import Row
from ffscan._keyspace.vitals import Vitals

_SPARE = 1 << 20
"""Bytes that a restore leaves free below `maxmemory`."""
_PER_KEY = 64
"""About the bytes that a key takes in the server's tables."""


def has_room(server: Vitals, rows: list[Row]) -> bool:
    """Whether it is seen to have room for these keys, and for the buffers that bring them."""
    limit = server.number("maxmemory")
    if not limit or not rows:
        return bool(server.policy) or not rows
    used = server.number("used_memory") - server.number("mem_not_counted_for_evict")
    need = sum(size_of(row) + _PER_KEY + 3 * (len(row[0]) + len(row[2])) for row in rows)
    return used + need + _SPARE <= limit


def no_room(server: Vitals) -> ServerError:
    problem = "does not tell how much room it has; grant +info"
    if server.policy:
        effect = "refuse writes" if server.policy == "noeviction" else "evict others"
        problem = (
            f"is so near its maxmemory that more keys would make it {effect}; "
            "make room and restore again"
        )
    return ServerError(
        f"{server.address} {problem}, or set allow_eviction (--allow-eviction)", node=server.address
    )


def size_of(row: Row) -> int:
    return int(KEY_HEAD.unpack_from(row[2])[0])
