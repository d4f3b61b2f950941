"""What `find_leaks` returns."""

from collections.abc import Mapping

import attrs

Name = bytes
"""A key or a member. `Leak` has a field that hides the built-in type."""


@attrs.frozen(kw_only=True)
class Leak:
    """Indexes that name many keys which do not exist. The figures are estimates from a sample.

    `match`, `exclude`, `type` and `target` are the arguments with which `prune_members` mends it.
    """

    db: int
    match: str
    exclude: tuple[str, ...]
    type: str
    target: str
    indexes: int
    members: int
    dead: int
    """How many of the members have no key."""
    bytes: int | None
    """What the dead members take. None if the server tells no sizes."""
    live_example: Name = attrs.field(repr=False)
    dead_example: Name = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Leaks:
    leaks: tuple[Leak, ...]
    """The largest comes first."""
    indexes: int
    """How many indexes were selected."""
    dbs: tuple[int, ...]
    """The databases that were searched."""
    missed: Mapping[int | None, str]
    """Why a database was not searched in full. None stands for those that could not be listed."""

    @property
    def complete(self) -> bool:
        return not self.missed
