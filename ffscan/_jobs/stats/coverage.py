"""How much of a deployment a census has read, and how much of its memory that explains."""

from collections.abc import Collection, Mapping

import attrs

from ffscan._jobs.stats.drawing import Drawing
from ffscan._jobs.stats.result import KeyStats
from ffscan._keyspace.primaries import Primaries, Surroundings
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.vitals import Vitals
from ffscan._keyspace.walk import KeyWalk
from ffscan.state import ALL_SLOTS, ScanState, SlotSet

_NO_OTHER_DB = (
    "no other database holds keys, since a server does not list its databases in INFO; "
    "grant +info, or name the database in the URL, as in redis://host/0"
)
_NOT_REACHED = "the count stopped before it got there"


class Coverage:
    """Knows the databases that hold keys, and the walk over each one that has been begun."""

    primaries: Primaries
    """Those of the latest walk."""

    def __init__(self, selection: Selection, start: ScanState, *, every_db: bool) -> None:
        self.refusals: dict[int, str] = {}
        """For each database that this user cannot read, why."""
        self._selection = selection
        self._earlier = start.slots.done | start.in_passes
        """What an earlier call has read is not counted in this one."""
        self._every_db = every_db
        self._walks: dict[int, KeyWalk | Drawing] = {}
        self._sizes: dict[int, int] = {}
        """How many keys each database held when it was first seen to hold any."""
        self._at_start: list[Vitals] = []
        """Of all primaries, or empty unless each has told."""

    def begin(self, walk: KeyWalk | Drawing) -> None:
        self.primaries = primaries = walk.selector.primaries
        if not self._walks and primaries.have_all_told:
            self._at_start = list(primaries.latest.values())
        self._walks[primaries.db] = walk
        self._note_sizes()

    def next_db(self) -> int | None:
        """The database to read now. A primary that was silent at first may have named it since."""
        self._note_sizes()
        return next((db for db in self._unread if db not in self.refusals), None)

    def progress_at(self, state: ScanState) -> float:
        """The share of the work that is behind, if the latest walk has come as far as `state`."""
        ended = dict.fromkeys([*self._walks, *self.refusals], 1.0)
        return self._weighed(ended | {self.primaries.db: state.progress})

    def added_to(self, figures: KeyStats) -> KeyStats:
        """A tally's figures, with what they cover and what the servers say of their memory."""
        states = {db: walk.state.without(self._earlier) for db, walk in self._walks.items()}
        missing = SlotSet.union(ALL_SLOTS - each.slots.done for each in states.values())
        assumed = {str(each) for state in states.values() for each in state.assumed}
        may_lack_dbs = self._every_db and not (self._at_start or self.primaries.have_all_told)
        if may_lack_dbs:
            assumed.add(_NO_OTHER_DB)
        has_every_db = not (self._unread or may_lack_dbs)
        reasons = (why for walk in self._walks.values() for why in walk.selector.unvouched)
        dbs = sorted([db for db in states if db in self._sizes] or states)
        stats = attrs.evolve(
            figures,
            complete=has_every_db and all(each.complete for each in states.values()),
            progress=self._weighed({db: _share_read(each) for db, each in states.items()}),
            missing_slots=len(ALL_SLOTS if self._unread else missing),
            assumed=tuple(sorted(assumed)),
            unvouched=tuple(dict.fromkeys(reasons)),
            dbs=tuple(dbs),
            unread_dbs={db: self.refusals.get(db, _NOT_REACHED) for db in self._unread},
            surroundings=self._surroundings(dbs[0]),
        )
        stats = _with_memory(stats, self._at_start, has_every_key=self._has_every_key(stats))
        if not stats.sample:
            return stats
        sample = attrs.evolve(stats.sample, finished=stats.complete)
        return attrs.evolve(stats, complete=False, sample=sample)

    def _note_sizes(self) -> None:
        self._sizes = self.primaries.keys_by_db | self._sizes

    @property
    def _unread(self) -> list[int]:
        return sorted(self._sizes.keys() - self._walks.keys()) if self._every_db else []

    def _weighed(self, shares: Mapping[int, float]) -> float:
        """One share for all the databases to read, in which each weighs as much as it has keys."""
        weights = {db: self._sizes.get(db, 0) for db in (*self._walks, *self._unread)}
        if len(weights) == 1 or not any(weights.values()):
            return shares[self.primaries.db]
        return sum(shares.get(db, 0) * keys for db, keys in weights.items()) / sum(weights.values())

    def _surroundings(self, db: int) -> Surroundings:
        if self.primaries.surroundings.other_dbs is None:
            return Surroundings(db=db)
        others = self.primaries.keys_by_db.items()
        each_walk = [walk.selector.primaries.surroundings for walk in self._walks.values()]
        return Surroundings(
            db=db,
            other_dbs={other: keys for other, keys in others if other not in self._walks},
            evicted=sum(each.evicted or 0 for each in each_walk),
        )

    def _has_every_key(self, stats: KeyStats) -> bool:
        return (
            stats.complete
            and not stats.missing_slots
            and not stats.surroundings.other_dbs
            and self._selection in (Selection(), Selection.of(match="*"))
        )


def _share_read(state: ScanState) -> float:
    return state.progress - len(state.gaps) / max(1, len(state.scope))


def _with_memory(stats: KeyStats, servers: Collection[Vitals], *, has_every_key: bool) -> KeyStats:
    used, limits = _from_each(servers, "used_memory"), _from_each(servers, "maxmemory")
    policies = sorted({each.policy for each in servers} - {""})
    unexplained = None
    if has_every_key and used and stats.bytes is not None:
        unexplained = max(0, sum(used) - stats.bytes)
    return attrs.evolve(
        stats,
        used_memory=sum(used) if used else None,
        maxmemory=(sum(limits) if all(limits) else 0) if limits else None,
        maxmemory_policy=", ".join(policies) or None,
        unexplained_bytes=unexplained,
    )


def _from_each(servers: Collection[Vitals], name: str) -> list[int]:
    """A field of each server, or nothing if one leaves it out."""
    if all(name in each.fields for each in servers):
        return [each.number(name) for each in servers]
    return []
