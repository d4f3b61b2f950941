"""The quick look at a page of executions. Its reads are not atomic, so it only names suspects."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from ffscan._errors import NodeError
from ffscan._flowfabric import rules
from ffscan._flowfabric.layout import ALL_EXECUTIONS, SUSPENSION_TIMEOUT, Keys, lane_index
from ffscan._flowfabric.rules import Core, Place, Suspension
from ffscan._flowfabric.tenancy import Tenancy
from ffscan._io.connection import Command
from ffscan._io.router import Router

_NO_CORE, _NO_SUSPENSION = Core(), Suspension()


@attrs.frozen
class Screened:
    suspects: set[bytes]
    lanes: set[bytes]
    verified: Mapping[bytes, Iterable[bytes]]
    """By index, the ids that are there and should be."""
    checked: int
    foreign: int


@attrs.frozen
class Screen:
    router: Router
    keys: Keys
    tenancy: Tenancy

    async def listed(self, ids: Sequence[bytes]) -> Screened:
        """Does each of these executions have the entries that its state calls for?"""
        cores = await self._cores(ids, rules.FIELDS_FOR_SCORE)
        lanes = {
            lane for core in cores.values() for lane in (core.lane_id, core.current_lane) if lane
        }
        if self.tenancy._filtered:
            cores = await self._ours(cores)
        suspensions = await self._suspensions(cores)
        suspects = set()
        wanted = collections.defaultdict[bytes, dict[bytes, Place]](dict)
        for id, core in cores.items():
            places = rules.places(core, suspensions.get(id, _NO_SUSPENSION))
            if places is None:
                suspects.add(id)
            for place in places or ():
                wanted[place.where][id] = place
        replies = await self._read([("ZMSCORE", self.keys.index(i), *wanted[i]) for i in wanted])
        for members, scores in zip(wanted.values(), replies, strict=True):
            for (id, place), score in zip(
                members.items(), _or_nothing(scores, len(members)), strict=True
            ):
                if not place.accepts(score and float(score)):
                    suspects.add(id)
        checked = sum(core.lifecycle_phase is not None for core in cores.values())
        verified = {index: members.keys() - suspects for index, members in wanted.items()}
        return Screened(suspects, lanes, verified, checked, foreign=len(ids) - len(cores))

    async def filed(self, index: bytes, ids: Sequence[bytes]) -> set[bytes]:
        """Do these members of `index` belong there, and in `all_executions`?"""
        cores = await self._cores(ids, rules.FIELDS_FOR_PLACE)
        suspects = await self.unlisted(ids)
        if index in rules.DEADLINE_INDEXES:
            suspensions = await self._suspensions(cores) if index == SUSPENSION_TIMEOUT else {}
            for id, core in cores.items():
                places = rules.places(core, suspensions.get(id, _NO_SUSPENSION))
                if not places or places[-1].where != index:
                    suspects.add(id)
            return suspects
        # The cores of one index are nearly all alike in these fields.
        belongs = {core: _only_index(core) == index for core in set(cores.values())}
        return suspects | {id for id, core in cores.items() if not belongs[core]}

    async def unlisted(self, ids: Sequence[bytes]) -> set[bytes]:
        (flags,) = await self._read([("SMISMEMBER", self.keys.index(ALL_EXECUTIONS), *ids)])
        if isinstance(flags, Exception):
            return set()
        return {id for id, listed in zip(ids, flags, strict=True) if not listed}

    async def _cores(self, ids: Sequence[bytes], fields: Sequence[bytes]) -> dict[bytes, Core]:
        replies = await self._read([(b"HMGET", self.keys.core(id), *fields) for id in ids])
        return {
            id: Core(*reply) if type(reply) is list else _NO_CORE
            for id, reply in zip(ids, replies, strict=True)
        }

    async def _suspensions(self, cores: dict[bytes, Core]) -> dict[bytes, Suspension]:
        ids = [id for id, core in cores.items() if core.lifecycle_phase == b"suspended"]
        replies = await self._read(
            [("HMGET", self.keys.suspension(id), *Suspension._fields) for id in ids]
        )
        return {
            id: Suspension(*reply)
            for id, reply in zip(ids, replies, strict=True)
            if type(reply) is list
        }

    async def _ours(self, cores: dict[bytes, Core]) -> dict[bytes, Core]:
        """Leave out other tenants. Those that cannot be told stay in, as suspects."""
        tag = self.tenancy.instance_tag
        tags: list[Any] = [None] * len(cores)
        if tag:
            tags = await self._read([("HGET", self.keys.tags(id), tag[0]) for id in cores])
        ours = {}
        for (id, core), value in zip(cores.items(), tags, strict=True):
            if core == _NO_CORE or isinstance(value, Exception):
                ours[id] = _NO_CORE
            elif self.tenancy._owns(core.namespace, value):
                ours[id] = core
        return ours

    async def _read(self, commands: list[Command]) -> list[Any]:
        """Replies, in which a key of the wrong type shows as an error."""
        return (await self.router.send(self.keys.tag, commands)).checked(NodeError)


def _only_index(core: Core) -> bytes | None:
    kind, lanes = rules.lane_kind(core), rules.lanes_of(core)
    return lane_index(lanes[0], kind) if kind and len(lanes) == 1 else None


def _or_nothing(scores: Any, count: int) -> list[Any]:
    return scores if isinstance(scores, list) else [None] * count
