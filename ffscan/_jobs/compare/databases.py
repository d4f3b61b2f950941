"""Which databases a comparison takes, and how far it has come through them."""

import contextlib
from collections.abc import AsyncIterator, Collection

from ffscan._errors import AccessError
from ffscan._io.client import Client, in_database
from ffscan._keyspace.primaries import Primaries
from ffscan.state import ALL_SLOTS

_COSTS = (4, 1)
"""What a key of each side takes, roughly. Values are read in the walk over the first."""


class Databases:
    """With `every_db`, those that hold keys on either side or are `listed`, and database 0."""

    def __init__(
        self, clients: tuple[Client, ...], listed: Collection[int], *, every_db: bool
    ) -> None:
        self._clients, self._listed, self._every_db = clients, listed, every_db
        self._primaries = [Primaries(each) for each in clients]
        self._keys: list[dict[int, int]] = [{}, {}]
        self.lowest = 0 if every_db else self._primaries[0].db

    async def hear(self) -> bool:
        """Ask both sides what they hold. False if a database may have been overlooked."""
        for side, primaries in enumerate(self._primaries):
            await primaries.hear_all()
            keys = primaries.keys_by_db
            self._keys[side] = keys if self._every_db else {self.lowest: keys.get(primaries.db, 0)}
        return not self._every_db or all(map(self._has_told, (0, 1)))

    @property
    def omits_listed_keys(self) -> bool:
        return not self._every_db and any(db != self.lowest for db in self._listed)

    def after(self, db: int) -> int | None:
        known = {*self._keys[0], *self._keys[1], *self._listed} if self._every_db else ()
        return min((each for each in known if each > db), default=None)

    def progress(self, db: int, side: int, share: float) -> float:
        """The share of a round that is behind, at this `share` of one walk."""
        costs = {
            (number, each): count * _COSTS[each]
            for each, keys in enumerate(self._keys)
            for number, count in {db: 1, **keys}.items()
        }
        behind = sum(cost for walk, cost in costs.items() if walk < (db, side))
        return (behind + share * costs[db, side]) / max(1, sum(costs.values()))

    @contextlib.asynccontextmanager
    async def open(self, db: int) -> AsyncIterator[tuple[Client | None, ...]]:
        """A client for each side, or None for one that refuses `db` and has no key in it."""
        async with contextlib.AsyncExitStack() as stack:
            opened: list[Client | None] = []
            for side, client in enumerate(self._clients):
                number = db if self._every_db else self._primaries[side].db
                try:
                    opened.append(await stack.enter_async_context(in_database(client, number)))
                except AccessError:
                    if db in self._keys[side] or not self._has_told(side):
                        raise
                    opened.append(None)
            yield tuple(opened)

    def _has_told(self, side: int) -> bool:
        survey = self._clients[side].parts.discovery.view.topology
        return self._primaries[side].have_all_told and survey.claimed == ALL_SLOTS
