"""One database on both sides, of which one side may not have it."""

from typing import Self

import attrs
import trio

from ffscan._io.client import Client
from ffscan._jobs.compare.values import Fingerprint, Observation, Sides, look
from ffscan._keyspace.facts import read_facts
from ffscan._keyspace.presence import Presence, Sighting, not_seen
from ffscan._text import printable


@attrs.frozen
class DatabasePair:
    db: int
    """Its number on the first side."""
    clients: tuple[Client | None, ...]
    """For each side, None if it can have no key in this database."""
    sides: Sides | None
    _presences: tuple[Presence | None, ...]

    @classmethod
    async def begin(
        cls,
        db: int,
        clients: tuple[Client | None, ...],
        *,
        tolerance: float,
        names_only: bool,
        patience: float,
    ) -> Self:
        first, second = clients
        sides = None
        if first and second:
            sides = await Sides.begin(first, second, tolerance=tolerance, names_only=names_only)
        presences = [await Presence.begin(each, patience) if each else None for each in clients]
        return cls(db, clients, sides, tuple(presences))

    async def look(self, keys: list[bytes]) -> list[Observation]:
        """Those of the keys that are not plainly the same."""
        if not keys:
            return []
        return await (look(self.sides, keys) if self.sides else self._look_at_one_side(keys))

    async def look_for_extras(self, keys: list[bytes]) -> list[Observation]:
        """Like `look`, but it passes every key that the first side has."""
        first = self.clients[0]
        return await self.look(await not_seen(first, keys) if first else keys)

    async def check_absences(self, seen: list[Observation]) -> Sighting:
        """Those of the keys that are, or may be, on a side that seemed to lack them."""
        found = Sighting(set(), set())
        for presence, kind in zip(self._presences, ("extra", "missing"), strict=True):
            keys = [each.key for each in seen if each.kind in (kind, "gone")]
            if presence and keys:
                present, unknown = await presence.look(keys, expects_none=True)
                found.present.update(present)
                found.unknown.update(unknown)
        return found

    async def _look_at_one_side(self, keys: list[bytes]) -> list[Observation]:
        first, second = self.clients
        client = first or second
        assert client
        seen = {key: Observation(key, "gone", "", None, None) for key in keys}
        detail = f"the {'second' if first else 'first'} side has no database {self.db}"
        for some in client.parts.router.by_node(keys):
            facts = await read_facts(client, some, ["type", "ttl"])
            now_ms = round(trio.current_time() * 1000)
            for key, name, ttl in zip(
                facts.keys, facts.types or (), facts.ttls_ms or (), strict=True
            ):
                held = Fingerprint(printable(name), now_ms + ttl if ttl >= 0 else None)
                if first:
                    seen[key] = Observation(key, "missing", detail, held, None)
                else:
                    seen[key] = Observation(key, "extra", detail, None, held)
        return list(seen.values())
