"""The quick look at a page of executions, which picks the suspects for a close look.

It reads cores and indexes in separate commands, so an execution that changes between two of them
looks wrong without being so. That is why nothing is reported from here.
"""

import collections
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from ffscan._errors import NodeError
from ffscan._flowfabric import rules
from ffscan._flowfabric.layout import ALL_EXECUTIONS, SUSPENSION_TIMEOUT, Command, Keys, lane_index
from ffscan._flowfabric.rules import Core, State, Suspension
from ffscan._flowfabric.tenancy import Tenant
from ffscan._io.client import Client
from ffscan._io.lookup import read_fields

_NO_CORE = Core()
_NO_SUSPENSION = Suspension()
_LANE_FIELDS = "lane_id", "current_lane"
_COLUMNS = {name: operator.itemgetter(place) for place, name in enumerate(Core._fields)}

_Rows = dict[bytes, Sequence[bytes | None]]
"""By id, the first fields of its `Core`, as they were read. Many never need to become one."""
_Wanted = collections.defaultdict[bytes, dict[bytes, float | None]]
"""By index and then by id, the score that an entry must have. None means that any will do."""


@attrs.frozen(kw_only=True)
class CheckedPage:
    """What a quick look at one page of `all_executions` has shown."""

    suspects: set[bytes]
    lanes: set[bytes]
    """The lanes that the cores name, those of other tenants included."""
    verified: Mapping[bytes, Collection[bytes]]
    """By index, the ids that are there and should be."""
    checked: int
    foreign: int


@attrs.frozen
class QuickLook:
    """Finds the suspects among one partition's executions, in a few round trips a page."""

    client: Client
    keys: Keys
    tenant: Tenant

    async def check_entries(self, ids: Sequence[bytes]) -> CheckedPage:
        """See whether each execution has the entries that its state calls for."""
        everyone = self.tenant.is_everyone
        fields = rules.FIELDS_FOR_SCORE if everyone else rules.FIELDS_FOR_TENANT
        rows = await self._read_rows(ids, fields)
        groups = _by_state(rows)
        lanes = {lane for name in _LANE_FIELDS for lane in _column(name, groups) if lane}
        if not everyone:
            rows = await self._without_other_tenants(rows)
            groups = _by_state(rows)
        checked = sum(len(group) for (phase, *_), group in groups.items() if phase is not None)
        foreign = len(ids) - len(rows)

        wanted, others = _wanted_by_state(groups)
        del rows, groups  # Kept over a round trip, they would keep the garbage collector busy.
        suspects = await self._want_one_by_one(wanted, others)
        suspects |= await self._not_in_place(wanted)

        return CheckedPage(
            suspects=suspects,
            lanes=lanes,
            verified={index: _without(members, suspects) for index, members in wanted.items()},
            checked=checked,
            foreign=foreign,
        )

    async def check_members(self, index: bytes, ids: Sequence[bytes]) -> set[bytes]:
        """Return those members of `index` that seem not to belong there, or are not listed."""
        cores = _as_cores(await self._read_rows(ids, rules.FIELDS_FOR_PLACE))
        suspects = await self.unlisted(ids)
        if index in rules.DEADLINE_INDEXES:
            return suspects | await self._without_that_deadline(index, cores)
        # The cores of one index are nearly all alike in these fields.
        belongs = {core: _only_lane_index(core) == index for core in set(cores.values())}
        return suspects | {id for id, core in cores.items() if not belongs[core]}

    async def unlisted(self, ids: Sequence[bytes]) -> set[bytes]:
        """Return those of `ids` that `all_executions` lacks. None are, if that is not a set."""
        (flags,) = await self._read([("SMISMEMBER", self.keys.index(ALL_EXECUTIONS), *ids)])
        if isinstance(flags, Exception):
            return set()
        return {id for id, listed in zip(ids, flags, strict=True) if not listed}

    async def _want_one_by_one(self, wanted: _Wanted, cores: dict[bytes, Core]) -> set[bytes]:
        """Add the entries of these executions to `wanted`. Returns those in an unknown state."""
        suspensions = await self._read_suspensions(cores)
        unknown = set()
        for id, core in cores.items():
            places = rules.places(core, suspensions.get(id, _NO_SUSPENSION))
            if places is None:
                unknown.add(id)
                continue
            for where, score, exact in places:
                wanted[where][id] = score if exact else None
        return unknown

    async def _not_in_place(self, wanted: _Wanted) -> set[bytes]:
        """Return the ids that lack an entry of `wanted`."""
        commands: list[Command] = [
            ("ZMSCORE", self.keys.index(index), *members) for index, members in wanted.items()
        ]
        suspects: set[bytes] = set()
        for members, scores in zip(wanted.values(), await self._read(commands), strict=True):
            if not isinstance(scores, list):
                suspects.update(members)
                continue
            for (id, right), score in zip(members.items(), scores, strict=True):
                if score is None or (right is not None and float(score) != right):
                    suspects.add(id)
        return suspects

    async def _without_that_deadline(self, index: bytes, cores: dict[bytes, Core]) -> set[bytes]:
        suspensions = await self._read_suspensions(cores) if index == SUSPENSION_TIMEOUT else {}
        suspects = set()
        for id, core in cores.items():
            places = rules.places(core, suspensions.get(id, _NO_SUSPENSION))
            if not places or places[-1].where != index:
                suspects.add(id)
        return suspects

    async def _without_other_tenants(self, rows: _Rows) -> _Rows:
        """An execution whose tenant cannot be told stays in, with no core, and so is a suspect."""
        cores = _as_cores(rows)
        tag_key = self.tenant.tag_key
        tags: list[Any] = [None] * len(cores)
        if tag_key:
            tags = await self._read([("HGET", self.keys.tags(id), tag_key) for id in cores])
        ours: _Rows = {}
        for (id, core), tag in zip(cores.items(), tags, strict=True):
            if core == _NO_CORE or isinstance(tag, Exception):
                ours[id] = _NO_CORE
            elif self.tenant.owns(core.namespace, tag):
                ours[id] = core
        return ours

    async def _read_rows(self, ids: Sequence[bytes], fields: Sequence[bytes]) -> _Rows:
        replies = await self._read_fields(map(self.keys.core, ids), fields)
        return {
            id: reply if type(reply) is list else _NO_CORE
            for id, reply in zip(ids, replies, strict=True)
        }

    async def _read_suspensions(self, cores: dict[bytes, Core]) -> dict[bytes, Suspension]:
        ids = [id for id, core in cores.items() if core.lifecycle_phase == b"suspended"]
        replies = await self._read_fields(map(self.keys.suspension, ids), Suspension._fields)
        return {
            id: Suspension(*reply)
            for id, reply in zip(ids, replies, strict=True)
            if type(reply) is list
        }

    async def _read(self, commands: list[Command]) -> list[Any]:
        """Trouble with the node is raised. The error for a key of the wrong type is a value."""
        replies = await self.client.batch(commands, key=self.keys.tag)
        return replies.checked(NodeError)

    async def _read_fields(self, keys: Iterable[bytes], fields: Sequence[bytes | str]) -> list[Any]:
        """Like `_read`, for the same fields of each of these hashes."""
        replies = await read_fields(self.client, list(keys), fields)
        return replies.checked(NodeError)


def _as_cores(rows: _Rows) -> dict[bytes, Core]:
    return {id: Core(*row) for id, row in rows.items()}


def _column(field: str, rows: Iterable[Sequence[bytes | None]]) -> Iterable[bytes | None]:
    """The value of one field in each row."""
    return map(_COLUMNS[field], rows)


def _without(ids: Collection[bytes], suspects: set[bytes]) -> Collection[bytes]:
    return set(ids) - suspects if suspects else ids


def _by_state(rows: _Rows) -> dict[State, _Rows]:
    """Group the rows by the fields that decide their indexes. A page has few such groups."""
    groups = collections.defaultdict[State, _Rows](dict)
    for id, row in rows.items():
        groups[rules.state_of(row)][id] = row
    return groups


def _wanted_by_state(groups: Mapping[State, _Rows]) -> tuple[_Wanted, dict[bytes, Core]]:
    """The entries that follow from the cores alone, and the cores from which none do."""
    wanted = _Wanted(dict)
    others: dict[bytes, Core] = {}
    for state, group in groups.items():
        filings = rules.filings(state)
        if not filings:
            others |= _as_cores(group)
        for where, score_from, fields, exact in filings:
            if exact:
                scores = map(score_from, *[_column(name, group.values()) for name in fields])
                wanted[where].update(zip(group, scores, strict=True))
            else:
                wanted[where].update(dict.fromkeys(group))
    return wanted, others


def _only_lane_index(core: Core) -> bytes | None:
    """The lane index that a core belongs in. None if there are two, or its state is unknown."""
    kind = rules.lane_kind(core)
    lanes = rules.lanes_of(core)
    return lane_index(lanes[0], kind) if kind and len(lanes) == 1 else None
