"""One look at some keys on both sides."""

from ffscan._jobs.compare.values.observation import Observation
from ffscan._jobs.compare.values.sides import Sides


async def look(sides: Sides, keys: list[bytes]) -> list[Observation]:
    """Those of the keys that are not plainly the same, in any order. They may lie on any nodes.

    Raises:
        ServerError: A node stayed away for longer than the client's patience, or denied a key.
    """
    raise NotImplementedError
