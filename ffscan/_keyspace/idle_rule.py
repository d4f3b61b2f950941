"""For how long a server can vouch for its idle times.

OBJECT IDLETIME is one process's record of its own clients. It misses the reads that went to an
earlier process, to an earlier primary or to a replica, and some policies make it miss all reads.
So a key is idle for a duration only if its primary, and each replica of that primary, can vouch
for all of that duration and has not seen the key used in it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ffscan._keyspace.vitals import Vitals

IDLE_CLOCK = 2**24
"""Seconds, about 194 days, after which a server's count of idle time starts again from zero."""
_LAST_DAY = IDLE_CLOCK - 86_400
"""A clock that steps back makes fresh keys seem idle for longer than this."""
_ROUNDING = 3
"""Seconds by which two of a server's figures can differ because each is in whole seconds."""

_POLICIES_THAT_COUNT_READS = frozenset(
    [
        "noeviction",
        "allkeys-lru",
        "allkeys-random",
        "volatile-lru",
        "volatile-random",
        "volatile-ttl",
    ]
)


class Span(NamedTuple):
    """How many seconds a server can vouch for, and why it cannot for more."""

    seconds: int
    why: str


def why_no_idle_times(server: Vitals) -> str | None:
    """Cause and cure, if its idle times are worthless whatever its history."""
    if not (server.policy and server.stream):
        return (
            f"{server.address} does not tell its policy and its history in INFO; "
            "grant +info, or select by something other than idle time"
        )
    if server.policy in _POLICIES_THAT_COUNT_READS:
        return None
    return (
        f"{server.address} has the maxmemory-policy {server.policy}, under which its idle times "
        "are not known to count reads; select by something other than idle time"
    )


def span_of(server: Vitals, link_ages: Sequence[int]) -> Span:
    """What a server can vouch for, given the age of each link to a replica of it.

    No server tells when it was promoted, but a promotion ends all links. A link is also no older
    than the replica's process, nor than the copy of the data on which it keeps its idle times.
    """
    spans = [Span(max(0, server.number("uptime_in_seconds")), "its process is no older than that")]
    if link_ages:
        why = "a replica's link is no older than that, so there may have been a failover before"
        spans.append(Span(min(link_ages), why))
    elif not server.is_replica and _has_replicated(server):
        spans.append(Span(0, "it has been a replica or has had one, and does not tell until when"))
    return min(spans)


def _has_replicated(server: Vitals) -> bool:
    """Each of these signs can be erased, so any of them counts."""
    has_counter = "total_net_repl_input_bytes" in server.fields  # From Redis 7.0 on.
    received = "total_net_repl_input_bytes" if has_counter else "master_repl_offset"
    had_other_stream = server.text("master_replid2").strip("0")
    return bool(server.number(received) or links_ever(server) or had_other_stream)


def links_ever(server: Vitals) -> int:
    """How often a replica has linked to it. Where nobody lists them, each may have been another."""
    return server.number("sync_full") + server.number("sync_partial_ok")


def longest_idle_time(server: Vitals, *, trusted: bool) -> int:
    """The greatest idle time that can be true on this server.

    One that exceeds the uptime comes from a clock that has stepped back, or from an LFU policy
    that was in force earlier. But under an LRU policy, a snapshot brings its idle times with it.
    """
    if trusted:
        return IDLE_CLOCK
    longest = server.number("uptime_in_seconds") + _ROUNDING
    has_loaded = server.is_replica or server.number("rdb_last_load_keys_loaded") > 0
    if has_loaded and server.policy.endswith("-lru"):
        return max(longest, IDLE_CLOCK // 2)
    return longest


def believable_up_to(server: Vitals, *, trusted: bool) -> int:
    """The greatest idle time for which a key is taken."""
    return min(_LAST_DAY, longest_idle_time(server, trusted=trusted))


def least_on_replica(replica: Vitals, idle_for: float, *, trusted: bool) -> float:
    """The idle time that a key must have on a replica. Loading the key there was no use of it."""
    since_loading = max(1, replica.number("uptime_in_seconds") - _ROUNDING)
    return min(idle_for, since_loading) if trusted else idle_for
