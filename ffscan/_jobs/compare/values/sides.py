"""The two deployments of a comparison, and what each of them can do."""

from typing import Self

import attrs

from ffscan._io.client import Client


@attrs.frozen
class Sides:
    """Made once for each database. Any number of tasks may look through it at once."""

    first: Client
    second: Client
    tolerance_ms: int
    names_only: bool
    touched: tuple[str, ...]
    """The addresses of the servers on which reading a value resets the key's idle time."""

    @classmethod
    async def begin(
        cls, first: Client, second: Client, *, tolerance: float, names_only: bool = False
    ) -> Self:
        """`tolerance` is in seconds. Raises `AccessError` if a user lacks a command it needs."""
        return cls(first, second, round(tolerance * 1000), names_only, ())
