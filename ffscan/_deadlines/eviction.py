"""Telling whether a server may evict a sorted set, and with it every timer in it."""

import re

from ffscan._errors import AccessError, NodeError
from ffscan._findings import Finding
from ffscan._runner.context import ScanContext
from ffscan._runner.results import ScanResult

ASK = ("INFO", "memory")


def why_evictable(node: str, info: object) -> str | None:
    """The danger and its cure, from the reply to `ASK`. None if it shows none, or is a refusal."""
    if not isinstance(info, bytes) or not re.search(rb"^maxmemory:[1-9]", info, re.MULTILINE):
        return None
    policy = re.search(rb"^maxmemory_policy:(allkeys-[a-z]+)", info, re.MULTILINE)
    if policy is None:
        return None
    return (
        f"{node} has a maxmemory and the policy {policy[1].decode()}, so it may evict every timer "
        "at once; set maxmemory-policy to noeviction or a volatile one, or set allow_eviction if "
        "timers may be lost"
    )


async def report_eviction(ctx: ScanContext, key: str) -> None:
    """Record a finding if the node that holds `key` may evict it. Each is asked once a cycle."""
    client = ctx.client

    async def ask() -> None:
        replies = await client.batch([ASK], key=key)
        (info,) = replies.values
        if isinstance(info, NodeError) and not isinstance(info, AccessError):
            raise info
        if why := why_evictable(replies.node, info):
            finding = Finding(kind="evictable", partition=ctx.partition, key=key, detail=why)
            ctx.record(ScanResult(findings=[finding]))

    await ctx.once_per_cycle((report_eviction, client.node_for(key)), ask)
