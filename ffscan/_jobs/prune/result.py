"""What a prune reports."""

import attrs

from ffscan._keyspace.primaries import Surroundings
from ffscan.state import ScanState


@attrs.frozen(kw_only=True)
class IndexFamily:
    """The selected indexes of one `type` that fit `pattern`, and what this call has seen of them.

    Attributes:
        indexes: How many there are.
        members: How many of their members were looked up.
        dead: How many of those had no key.
        resolves: Whether any member was seen to have a key.
        example: An index, a dead member of it, and the key that was looked for.
    """

    pattern: str
    type: str = "set"
    indexes: int = 0
    members: int = 0
    dead: int = 0
    resolves: bool = False
    example: tuple[bytes, bytes, bytes] | None = None


@attrs.frozen(kw_only=True)
class Pruned:
    """How far a call of `prune_members` has come.

    Attributes:
        state: Resuming from here skips no member that is still to be removed.
        removals: Each index with the members that have left it for good since the last call of
            `on_progress`. Empty in the result.
        removed: How many members this call has removed or, in a dry run, would have. They include
            those that an interrupted run had left in a journal.
        put_back: How many it has put back, because their keys came back or were out of reach.
        examined: How many members it has looked up.
        spent: How much of `limit` is used: the members that this call has taken out, for good or
            for now.
        limit_reached: Whether it stopped at `limit`, with a member left to remove.
        families: The families of the selected indexes, with the most dead members first. Empty
            until the job has ended, like `unresolved`.
        unresolved: The patterns of those that were left alone, since none of their members has a
            key. The slots of their indexes are gaps in `state`.
        backup_id: The number that identifies the job's backup, if it has one.
        surroundings: The database, the others that hold keys, and how many keys were evicted.
    """

    state: ScanState = attrs.field(repr=False)
    removals: list[tuple[bytes, list[bytes]]] = attrs.field(factory=list, repr=False)
    removed: int = 0
    put_back: int = 0
    examined: int = 0
    spent: int = 0
    limit_reached: bool = False
    families: tuple[IndexFamily, ...] = attrs.field(default=(), repr=False)
    unresolved: tuple[str, ...] = ()
    backup_id: int | None = None
    surroundings: Surroundings = attrs.field(factory=Surroundings)

    @property
    def complete(self) -> bool:
        """Whether every member of every selected index has had its turn."""
        return self.state.complete and not self.limit_reached and not self.unresolved
