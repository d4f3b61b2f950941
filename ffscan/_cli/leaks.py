"""`ffscan prune` without a target: look for the indexes that leak."""

from ffscan._cli.status import Status
from ffscan._io.endpoint import Endpoint
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options


def find(endpoint: Endpoint, selection: Selection, options: Options, style: str) -> Status:
    """Print each leak, in the style `table` or `jsonl`."""
    raise NotImplementedError
