"""Hashes that have no TTL of their own, and expire all the same because all of their fields do."""

from collections.abc import Mapping
from typing import Any

import attrs
import trio

from ffscan._errors import AccessError, NodeError, ServerError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.touching import leaving_idle_times
from ffscan._keyspace.facts import PROBE_KEY, Facts, read_facts
from ffscan._tasks import back_off
from ffscan.state._replies import expect, parse_page

_HASHES_AT_ONCE = 200
_FIRST_FIELDS = 5
"""Most hashes show a field that lasts at once."""
_MORE_FIELDS = 200
_TRIES = 5


async def has_field_ttls(client: Client, address: str) -> bool:
    """Whether a server has the feature. Raises `AccessError` if this user cannot look at fields."""
    commands = ("HPTTL", PROBE_KEY, "FIELDS", 1, ""), ("HSCAN", PROBE_KEY, 0), ("TYPE", PROBE_KEY)
    try:
        replies = await client.parts.nodes.ask(address, *commands)
    except NodeError:
        return True  # The job's own commands will meet the fault.
    if isinstance(replies[0], ServerError) and replies[0].code == "ERR":
        return False
    for reply in replies:
        if isinstance(reply, AccessError) and reply.grant.startswith("+"):
            raise reply
    return True


async def with_field_ttls(client: Client, facts: Facts) -> Facts:
    """These facts, in which a hash whose fields all expire has the TTL of the last of them."""
    assert facts.ttls_ms is not None
    found = await _look_at_hashes(client, facts.only([ttl == -1 for ttl in facts.ttls_ms]))
    ttls = {key: each for key, each in found.items() if isinstance(each, int)}
    return attrs.evolve(facts, ttls_ms=list(map(ttls.get, facts.keys, facts.ttls_ms)))


async def lasting_fields(client: Client, keys: list[bytes]) -> dict[bytes, bytes]:
    """For each of the keys that is a hash, a field without a TTL if it has one."""
    found = await _look_at_hashes(client, Facts(keys))
    return {key: each for key, each in found.items() if isinstance(each, bytes)}


async def _look_at_hashes(client: Client, facts: Facts) -> dict[bytes, bytes | int]:
    """For each hash among the keys, a field that lasts, or else the TTL of its last field."""
    if facts.types is None:
        facts = await read_facts(client, facts.keys, ["type"])
    assert facts.types is not None
    hashes = facts.only([each == b"hash" for each in facts.types]).keys
    found: dict[bytes, bytes | int] = {}
    for start in range(0, len(hashes), _HASHES_AT_ONCE):
        found |= await _walk(client, hashes[start : start + _HASHES_AT_ONCE])
    return found


async def _walk(client: Client, hashes: list[bytes]) -> Mapping[bytes, bytes | int]:
    """Walk each hash until a field turns up that lasts."""
    ttls = dict.fromkeys(hashes, 0)
    lasting: dict[bytes, bytes] = {}
    cursors = dict.fromkeys(hashes, "0")
    count = _FIRST_FIELDS
    while cursors:
        walks = {key: ("HSCAN", key, at, "COUNT", count, "NOVALUES") for key, at in cursors.items()}
        pages = {key: parse_page(reply) for key, reply in (await _ask(client, walks)).items()}
        questions: dict[bytes, Command] = {
            key: ("HPTTL", key, "FIELDS", len(fields), *fields)
            for key, (_, fields) in pages.items()
            if fields
        }
        for key, reply in (await _ask(client, questions)).items():
            if -1 in expect(reply, list):
                lasting[key] = pages.pop(key)[1][reply.index(-1)]
            else:
                ttls[key] = max(ttls[key], *reply)
        cursors = {key: cursor for key, (cursor, _) in pages.items() if cursor != "0"}
        count = _MORE_FIELDS
    return {**ttls, **lasting}


async def _ask(client: Client, commands: Mapping[bytes, Command]) -> dict[bytes, Any]:
    """The reply for each key that is still a hash. All are asked again if a reply is lost."""
    for misses in range(_TRIES):
        await trio.sleep(back_off(misses))
        with leaving_idle_times():
            replies = await client.pipeline(commands.values(), raise_on_error=False)
        codes = [each.code if isinstance(each, ServerError) else "" for each in replies]
        if faults.LOST not in codes:
            break
    answers = zip(commands, replies, codes, strict=True)
    return {key: reply for key, reply, code in answers if code != "WRONGTYPE"}
