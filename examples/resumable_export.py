"""Export every hash as a JSON line. Stop it at any point: the same command goes on from there.

    python examples/resumable_export.py redis://localhost:6379 [hashes.jsonl]

A hash may be exported twice, but none that exists throughout is left out.
"""

import json
import os
import sys
from pathlib import Path

import trio

import ffscan


def text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")  # JSON keeps these escapes, so no byte is lost.


async def export(url: str, output: Path) -> None:
    bookmark, draft = Path(f"{output}.token"), Path(f"{output}.token.new")
    if not bookmark.exists():
        if output.exists():
            sys.exit(f"{output} exists and has no bookmark; remove it, or choose another name")
        bookmark.write_text(f"0 {ffscan.ScanState.start(type='hash').to_token()}")
    size, token = bookmark.read_text().split()
    resume = ffscan.ScanState.from_token(token)

    with output.open("a") as file:
        if file.tell() < int(size):
            sys.exit(f"{output} is shorter than it was; remove {bookmark} too, and start again")
        file.truncate(int(size))  # Drop whatever was written after the last bookmark.
        async with (
            ffscan.connect(url) as client,
            ffscan.scan(client, resume=resume) as pages,
        ):
            async for page in pages:
                hashes = await client.pipeline(("HGETALL", key) for key in page.keys)
                for key, flat in zip(page.keys, hashes, strict=True):
                    fields = dict(zip(map(text, flat[::2]), map(text, flat[1::2]), strict=True))
                    if fields:  # It may have been deleted since the page.
                        print(json.dumps({"key": text(key), "fields": fields}), file=file)
                # The keys go to disk first, and only then the state that covers them.
                file.flush()
                os.fsync(file.fileno())
                draft.write_text(f"{output.stat().st_size} {page.state.to_token()}")
                draft.replace(bookmark)
    print(f"{output} is complete")


if __name__ == "__main__":
    trio.run(export, sys.argv[1], Path(sys.argv[2] if len(sys.argv) > 2 else "hashes.jsonl"))
