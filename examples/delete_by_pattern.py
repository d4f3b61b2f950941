"""Delete the keys that match a pattern, after a preview and only if they are within a cap.

python examples/delete_by_pattern.py redis://localhost:6379 --match 'tmp:*'
python examples/delete_by_pattern.py redis://localhost:6379 --match 'tmp:*' --delete
"""

import argparse
import sys

import trio

import ffscan


async def main(url: str, match: str, cap: int, delete: bool) -> str | None:
    async with ffscan.connect(url) as client:
        keys: set[bytes] = set()
        async with ffscan.scan(client, match=match) as pages:
            async for page in pages:
                keys.update(page.keys)
                if len(keys) > cap:
                    return f"more than {cap} keys match, so none was deleted; see --cap"

        print(f"{len(keys)} keys match, such as {sorted(keys)[:10]}")
        if delete:
            deleted = await client.pipeline(("UNLINK", key) for key in keys)
            print(f"deleted {sum(deleted)}")
        else:
            print("this was a preview; add --delete to delete them")
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--match", default="tmp:*")
    parser.add_argument("--cap", type=int, default=1000)
    parser.add_argument("--delete", action="store_true")
    args = parser.parse_args()
    sys.exit(trio.run(main, args.url, args.match, args.cap, args.delete))
