"""A recurring clean-up: give a day to live to each session key that has no expiry.

python examples/keyspace_scanner.py redis://localhost:6379
"""

import sys

import trio

import ffscan


async def set_expiry(ctx: ffscan.ScanContext, page: ffscan.Page) -> None:
    changed = await ctx.client.pipeline(("EXPIRE", key, 86_400, "NX") for key in page.keys)
    ctx.record(given_expiry=sum(changed))


sessions = ffscan.KeyspaceScanner(
    name="sessions", match="session:*", handler=set_expiry, interval=3600
)
summary = trio.run(ffscan.run_scanners, ffscan.Config(sys.argv[1], scanners=[sessions], cycles=1))
print(dict(summary.outcomes))
sys.exit(0 if summary.clean else 1)
