"""Reading the list of keys that `--keys-from` names."""

from collections.abc import Iterator

import click


def read_keys(name: str) -> Iterator[bytes]:
    """The keys in a file, or in standard input if `name` is `-`."""
    with click.open_file(name, "rb") as file:
        yield from (line.removesuffix(b"\n") for line in file)
