"""Letting partitions that have few rows due share a transaction."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from uuid import UUID

import attrs
import trio

from ffscan._errors import NodeError, ServerError
from ffscan._flowfabric.postgres.expiry import Homes
from ffscan.deadlines import EntryResult

_GAP = 0.06
"""Seconds from one transaction to the next, unless that fills up. The first waits for none."""
_FULL = 15
"""Rows. PostgreSQL looks for every row in every partition named, so more would cost more each."""


@attrs.define
class _Gathering:
    homes: dict[UUID, int] = attrs.field(factory=dict)
    filling: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    ended: trio.Event = attrs.field(factory=trio.Event)
    results: dict[UUID, EntryResult] | None = None

    def has_room_for(self, homes: Homes) -> bool:
        """Two partitions could have an id in common, which one batch cannot tell apart."""
        return len(self.homes) + len(homes) <= _FULL and self.homes.keys().isdisjoint(homes)


class SharedTransactions:
    """The first partition of a group waits for the others, and then does the work of all."""

    def __init__(self, transact: Callable[[Homes], Awaitable[dict[UUID, EntryResult]]]) -> None:
        self._transact = transact
        self._open: _Gathering | None = None
        self._next_at = -math.inf

    async def attempt(self, homes: Homes) -> list[EntryResult] | None:
        """The results for one partition's rows, or None if it must try alone.

        Nobody knows whose fault it is when a shared transaction fails, so that gives None too.
        """
        if len(homes) >= _FULL:
            return None
        group = self._open
        if group and group.has_room_for(homes):
            group.homes.update(homes)
            await group.ended.wait()
        else:
            if group:
                group.filling.cancel()
            group = self._open = _Gathering(dict(homes))
            await self._lead(group)
        return None if group.results is None else [group.results[id] for id in homes]

    async def _lead(self, group: _Gathering) -> None:
        try:
            try:
                with group.filling:
                    await trio.sleep_until(self._next_at)
            finally:
                if self._open is group:
                    self._open = None
            self._next_at = trio.current_time() + _GAP
            with contextlib.suppress(NodeError, ServerError):
                group.results = await self._transact(group.homes)
        finally:
            group.ended.set()
