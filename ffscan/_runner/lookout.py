"""Sparing a partition the visits that would find nothing to do.

A lookout only ever says that a visit can wait. All work, and all trouble, is left to the visits.
"""

import collections
import contextlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

import trio

from ffscan._errors import Error
from ffscan._runner.context import ScanContext, Scanner

_PATIENCE = 0.25
"""Seconds after which a glance is given up, and each of its partitions is visited."""
_MOST_AT_ONCE = 500


class Lookout(Protocol):
    """Watches a scanner's partitions between their visits."""

    def group_of(self, ctx: ScanContext) -> Hashable | None:
        """Partitions of one group can share a read. None means that this one must be visited."""

    async def quiet_for(self, group: Sequence[ScanContext]) -> Sequence[float]:
        """For each partition, the seconds until it has work. 0 if it has some now, or may have."""

    def puts_off(self, ctx: ScanContext) -> bool:
        """Whether to leave out the extra visit whose time has come. It can ask for it again."""


def lookout_of(scanner: Scanner) -> Lookout | None:
    """That of a built-in scanner. A subclass inherits none, since its visits may do more."""
    return vars(type(scanner)).get("_lookout")


def in_groups(lookout: Lookout, contexts: Iterable[ScanContext]) -> list[list[ScanContext]]:
    """The partitions for each glance. Those that belong to no group are left out."""
    groups = collections.defaultdict(list)
    for ctx in contexts:
        groups[lookout.group_of(ctx)].append(ctx)
    groups.pop(None, None)
    return [
        group[start : start + _MOST_AT_ONCE]
        for group in groups.values()
        for start in range(0, len(group), _MOST_AT_ONCE)
    ]


async def glance(lookout: Lookout, group: Sequence[ScanContext]) -> Sequence[float]:
    """`Lookout.quiet_for`, or 0 for each partition if that fails or is slow."""
    with trio.move_on_after(_PATIENCE), contextlib.suppress(Error):
        return await lookout.quiet_for(group)
    return [0] * len(group)
