"""The story of a full cache.

Each chapter does one job with ffscan, and checks the result against what was planted, or against
what the servers tell a plain client. It leaves the cache fit for the next chapter.
"""

import statistics
import time
from collections.abc import Iterator

import trio

from ffscan._deadlines.scanner import DeadlineScanner, DueItem
from ffscan._demo import cache
from ffscan._demo.lines import Line, Statement
from ffscan._demo.servers import Cluster, Server
from ffscan._io.client import Client
from ffscan._jobs.backup.restore import restore_keys
from ffscan._jobs.cleaning.calls import delete_keys
from ffscan._jobs.keys.pages import scan
from ffscan._jobs.prune.calls import prune_members
from ffscan._jobs.prune.leaks.search import find_leaks
from ffscan._jobs.stats.census import key_stats
from ffscan._keyspace.where import Where
from ffscan._runner.context import ScanContext
from ffscan._service.config import Config
from ffscan._service.run import run_scanners
from ffscan._text import plural
from ffscan._units import format_size
from ffscan.state import key_slot


async def scan_while_slots_move(cluster: Cluster, client: Client) -> list[Line]:
    """Both scans go through one reshard, which begins when the plain loop has read one node."""
    first, *others = cluster.primaries
    slots = sorted(set(map(key_slot, cache.KEYS)))[-30:]
    to_move = list(slots)
    seen_plainly = set(_plain_scan(first))
    seen: set[bytes] = set()
    async with scan(client, count=100) as pages:
        async for page in pages:
            seen.update(page.keys)
            if to_move:
                cluster.move_slot(to_move.pop(), first)
    seen_plainly.update(key for server in others for key in _plain_scan(server))
    moved = {key for slot in slots for key in first.call("CLUSTER", "GETKEYSINSLOT", slot, 1000)}
    missed = cache.KEYS - seen_plainly
    return [
        f"In mid-scan, {len(slots) - len(to_move)} slots move from the last node to the first.",
        Statement(
            f"A plain loop of SCAN over each node missed {len(missed):,} keys, without an error.",
            holds=missed == moved,
        ),
        Statement(
            f"ffscan saw {len(seen):,} of {len(cache.KEYS):,} keys.", holds=seen == cache.KEYS
        ),
    ]


def _plain_scan(server: Server) -> Iterator[bytes]:
    cursor = 0
    while True:
        reply, keys = server.call("SCAN", cursor, "COUNT", 1000)
        yield from keys
        if not (cursor := int(reply)):
            return


async def find_the_family(cluster: Cluster, client: Client) -> list[Line]:
    stats = await key_stats(client)
    worst = stats.families[0]
    sizes = (
        server.pipe(("MEMORY", "USAGE", key) for key in server.call("KEYS", "session:*"))
        for server in cluster.primaries
    )
    planted = "session:*", sum(map(sum, sizes)), len(cache.LASTING_SESSIONS)
    used, limit = format_size(stats.used_memory or 0), format_size(stats.maxmemory or 0)
    return [
        f"The nodes use {used} of their {limit}. ffscan groups the keys by itself:",
        stats,
        Statement(
            f"{worst.pattern} takes {format_size(worst.bytes or 0)}, "
            f"and {worst.without_ttl or 0:,} of its keys will never expire.",
            holds=(worst.pattern, worst.bytes, worst.without_ttl) == planted,
        ),
    ]


async def mend_the_index(cluster: Cluster, client: Client) -> list[Line]:
    leaks = (await find_leaks(client)).leaks
    if not leaks:
        return [Statement("ffscan found no leak.", holds=False)]
    leak = leaks[0]
    pruned = await prune_members(
        client, match=leak.match, exclude=leak.exclude, type=leak.type, target=leak.target
    )
    left = [page for tag in cluster.pipe(("SMEMBERS", key) for key in cache.TAGS) for page in tag]
    dead = sum(map(len, cache.TAGS.values())) - len(cache.CACHED_PAGES)
    return [
        "Sets list the cached pages by tag. Pages expire, but their names stay.",
        Statement(
            f"ffscan found {plural(len(leaks), 'leak')}, in "
            f"{leak.indexes:,} sets named {leak.match}.",
            holds=(len(leaks), leak.match, leak.indexes) == (1, "tag:*", len(cache.TAGS)),
        ),
        Statement(
            f"It removed {pruned.removed:,} dead members, and left the {len(left):,} live ones.",
            holds=pruned.removed == dead and sorted(left) == sorted(cache.CACHED_PAGES),
        ),
    ]


async def delete_and_undo(cluster: Cluster, client: Client) -> list[Line]:
    backup = cluster.primaries[0].folder / "sessions.ffb"  # It goes when the servers go.
    lasting = cache.LASTING_SESSIONS
    deleted = await delete_keys(client, match="session:*", where=Where(no_ttl=True), backup=backup)
    left = {key for server in cluster.primaries for key in server.call("KEYS", "*")}
    restored = await restore_keys(client, backup)
    values = cluster.pipe(("GET", key) for key in lasting)
    intact = sum(value == cache.value_of(key) for key, value in zip(lasting, values, strict=True))
    return [
        Statement(
            f"ffscan deleted {deleted.changed:,} sessions that had no TTL, and no other key.",
            holds=deleted.changed == len(lasting) and left == cache.KEYS - set(lasting),
        ),
        "That logged the customers out. Luckily, each key was saved first.",
        Statement(
            f"It restored {restored.restored:,} sessions, and {intact:,} match byte for byte.",
            holds=restored.restored == intact == len(lasting),
        ),
    ]


async def run_timers(cluster: Cluster, client: Client) -> list[Line]:
    carts = cache.CARTS[:150]
    bought, abandoned = carts[:50], carts[50:]
    reminded: list[bytes] = []
    delays_ms: list[float] = []
    waiting = trio.CancelScope()

    async def remind(ctx: ScanContext, item: DueItem) -> None:
        reminded.append(item.member)
        delays_ms.append(time.time() * 1000 - item.score)
        if set(abandoned) <= set(reminded):
            waiting.cancel()

    timers = DeadlineScanner(name="carts", key="reminders", unit="milliseconds", handler=remind)
    for i, cart in enumerate(carts):
        await timers.schedule(client, cart, after=0.5 + i / len(carts))
    for cart in bought:
        await timers.cancel(client, cart)
    with waiting, trio.move_on_after(10):
        await run_scanners(Config(cluster.url, scanners=[timers]))
    if not reminded:
        return [Statement("No reminder ran.", holds=False)]
    return [
        f"{len(carts)} carts each get a reminder. {len(bought)} are bought, which cancels theirs.",
        Statement(
            f"{len(reminded)} reminders ran, one for each cart that was left.",
            holds=sorted(reminded) == sorted(abandoned),
        ),
        Statement(
            f"None ran early. The median delay was {statistics.median(delays_ms):,.0f} ms.",
            holds=min(delays_ms) >= 0,
        ),
    ]
