"""Which server is the primary, when sentinels may be silent, behind the times or cut off.

A primary cannot be asked. After a failover it goes on calling itself one for seconds, and for good
if it is cut off. So the sentinels decide:

1. Each failover has a greater epoch than the one before, so the greatest epoch is the newest word.
2. A sentinel hears of a failover from the other sentinels, by way of the data servers. One that has
   lost both the majority of its peers and a replica may have missed one, so it confirms nothing.
3. A replica is promoted up to a second before any sentinel names it. From the start of a failover
   until then, no server is the primary.
"""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs

from ffscan.state._replies import MalformedReplyError, expect, parse_number

_PROMOTED = (b"reconf_slaves", b"update_config")
"""The stages of a failover in which its leader already names the new primary."""


class Primary(NamedTuple):
    host: str
    port: int
    epoch: int


@attrs.frozen
class Opinion:
    """What one sentinel says of a service."""

    primary: Primary
    in_touch: bool = True
    """Whether it would have heard of a failover."""
    promoting: bool = False
    """Whether it leads a failover that has no new primary yet."""
    replicas: int = 0
    """How many replicas it knows of, whether or not they are up."""


def questions(service: str) -> list[tuple[str, str, str]]:
    """MASTER has the epoch, but keeps the old address until every replica has been moved over."""
    subjects = ("MASTER", "GET-MASTER-ADDR-BY-NAME", "SENTINELS", "REPLICAS")
    return [("SENTINEL", subject, service) for subject in subjects]


def parse_opinion(replies: Sequence[Any]) -> Opinion:
    """From the replies to `questions`. Raises `ServerError` for a malformed one."""
    about, address, peers, replicas = (expect(reply, list) for reply in replies)
    words = b" ".join(expect(part, bytes) for part in address).decode("latin-1")
    named = re.fullmatch(r"([\w.-]+|[\w.]*:[\w:.%]+) ([1-9][0-9]{0,4})", words, re.ASCII)
    if not named or int(named[2]) > 65535:
        raise MalformedReplyError("a primary's address that is not a host and a port")
    fields = parse_fields(about)
    epoch = parse_number(fields.get(b"config-epoch", b""))
    stage = fields.get(b"failover-state")
    peers_up = sum(map(_is_up, peers))
    has_majority = 2 * (peers_up + 1) > len(peers) + 1
    return Opinion(
        Primary(named[1], int(named[2]), epoch),
        in_touch=has_majority or all(map(_is_up, replicas)),
        promoting=stage is not None and stage not in _PROMOTED,
        replicas=len(replicas),
    )


def parse_fields(entry: object) -> dict[bytes, bytes]:
    """A sentinel's description of a server, in which names and values take turns."""
    parts = expect(entry, list)
    pairs = zip(parts[::2], parts[1::2], strict=False)
    return {expect(name, bytes): value for name, value in pairs if isinstance(value, bytes)}


def _is_up(entry: object) -> bool:
    flags = parse_fields(entry).get(b"flags", b"").split(b",")
    return b"s_down" not in flags and b"disconnected" not in flags


def verdict(fresh: Sequence[Opinion], earlier: Iterable[Opinion]) -> Opinion | None:
    """The opinion to act on, or None if none of the `fresh` ones can be relied on.

    The `earlier` ones confirm nothing. They only keep an older epoch from being believed.
    """
    newest = max((each.primary.epoch for each in (*fresh, *earlier)), default=0)
    current = [each for each in fresh if each.in_touch and each.primary.epoch == newest]
    if not current:
        return None
    primary = statistics.mode(each.primary for each in current)
    return Opinion(primary, promoting=any(each.promoting for each in current))
