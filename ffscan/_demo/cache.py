"""The demo's cache: what an imaginary shop has stored, faults included."""

from collections.abc import Iterator

from ffscan._demo.servers import Cluster
from ffscan._io.connection import Command

SESSIONS = [b"session:%d" % i for i in range(20_000)]
LASTING_SESSIONS = [key for i, key in enumerate(SESSIONS) if i % 4]
"""The shop's first fault: it gives a TTL to just one session in four."""

_PAGES = [b"page:%d" % i for i in range(20_000)]
CACHED_PAGES = _PAGES[:3000]
TAGS = {b"tag:%d" % i: _PAGES[i::40] for i in range(40)}
"""The second fault: these sets still list the pages that have expired."""

CARTS = [b"user:%d:cart" % i for i in range(2000)]
KEYS = frozenset([*SESSIONS, *CACHED_PAGES, *TAGS, *CARTS])

_FREE_BYTES = 3_000_000


def fill(cluster: Cluster) -> None:
    """Store the keys, and set each node's `maxmemory` a little above what it then uses."""
    cluster.pipe(_commands())
    for server in cluster.primaries:
        info = dict(line.partition(b":")[::2] for line in server.call("INFO", "memory").split())
        server.call("CONFIG", "SET", "maxmemory", int(info[b"used_memory"]) + _FREE_BYTES)


def empty(cluster: Cluster) -> None:
    for server in cluster.primaries:
        server.pipe([("FLUSHALL",), ("CONFIG", "SET", "maxmemory", 0)])


def value_of(session: bytes) -> bytes:
    return session.ljust(2500, b".")


def _commands() -> Iterator[Command]:
    lasting = set(LASTING_SESSIONS)
    for key in SESSIONS:
        yield "SET", key, value_of(key), *(() if key in lasting else ("EX", 3600))
    for key in CACHED_PAGES:
        yield "SET", key, "." * 1500, "EX", 3600
    for key, pages in TAGS.items():
        yield "SADD", key, *pages
    for key in CARTS:
        yield "HSET", key, "apples", 3
