"""Count a cluster's keys by their first segment.

python examples/scan_cluster.py redis://localhost:6379
"""

import collections
import sys

import trio

import ffscan


async def main(url: str) -> None:
    prefixes = collections.Counter[bytes]()
    async with ffscan.connect(url) as client, ffscan.scan(client) as pages:
        async for page in pages:
            # A key can come twice after a failover or a reshard, so these counts may run high.
            prefixes.update(key.partition(b":")[0] for key in page.keys)
    for prefix, count in prefixes.most_common(10):
        print(f"{count:>10,}  {prefix!r}")
    print(f"{prefixes.total():>10,}  in all")


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
