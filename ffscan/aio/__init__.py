"""ffscan for asyncio, under the same names, with the same arguments, results and errors.

Each call is carried to Trio, which runs on a thread of its own, so your loop is never blocked.
Everything that needs no event loop, such as `Config`, `Where` and the errors, is in `ffscan`.
"""

from ffscan._awaiting import must_be_awaited
from ffscan._jobs.backup import restore
from ffscan._jobs.cleaning import calls
from ffscan._jobs.compare import calls as comparing
from ffscan._jobs.keys import pages
from ffscan._jobs.prune import calls as pruning
from ffscan._jobs.prune.leaks import search
from ffscan._jobs.stats import census
from ffscan._scan import members
from ffscan.aio._client import Client, bridged, bridged_scan, bridged_with_other, connect
from ffscan.aio._context import ScanContext
from ffscan.aio._run import run_scanners

__all__ = [
    "Client",
    "ScanContext",
    "compare_keys",
    "connect",
    "delete_keys",
    "expire_keys",
    "find_leaks",
    "key_stats",
    "prune_members",
    "restore_keys",
    "run_scanners",
    "scan",
    "scan_members",
    "scan_step",
]

scan = bridged_scan(pages.scan)
scan_members = bridged_scan(members.scan_members)
scan_step = bridged(pages.scan_step)
key_stats = bridged(census.key_stats)
find_leaks = bridged(search.find_leaks)
delete_keys = must_be_awaited(bridged(calls.delete_keys))
expire_keys = must_be_awaited(bridged(calls.expire_keys))
compare_keys = must_be_awaited(bridged_with_other(comparing.compare_keys))
prune_members = must_be_awaited(bridged(pruning.prune_members))
restore_keys = must_be_awaited(bridged(restore.restore_keys))
