"""Keeping an eye on the primaries while a job runs."""

import collections
from collections.abc import Mapping

import attrs
import trio

from ffscan._errors import ServerError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._keyspace.vitals import Vitals
from ffscan._tasks import for_each
from ffscan._text import plural

PRIMARIES_AT_ONCE = 32
_PERIOD = 1.0
_DATABASES_NAMED = 15


@attrs.frozen(kw_only=True)
class Surroundings:
    """Where a job ran, and what else went on there. None stands for what the servers did not tell.

    Attributes:
        db: The number of the job's database.
        other_dbs: How many keys each other database holds, if it holds any.
        evicted: How many keys the servers evicted while the job ran, for whatever cause. What
            they evicted to let it connect is not counted.
    """

    db: int = 0
    other_dbs: Mapping[int, int] | None = attrs.field(default=None, hash=False)
    evicted: int | None = None

    def __str__(self) -> str:
        parts = [f"this is database {self.db}"]
        if self.other_dbs is None:
            parts.append("the server does not say what other databases hold")
        others = list((self.other_dbs or {}).items())
        parts += [f"database {db} holds {plural(n, 'key')}" for db, n in others[:_DATABASES_NAMED]]
        if unnamed := len(others[_DATABASES_NAMED:]):
            parts.append(f"keys are in {plural(unnamed, 'more database')}")
        if self.evicted:
            parts.append(f"the server evicted at least {plural(self.evicted, 'key')} meanwhile")
        return "; ".join(parts)


class Primaries:
    """The latest vitals of each primary."""

    def __init__(self, client: Client) -> None:
        self._parts = client.parts
        self.db = self._parts.nodes.endpoint.db
        self.latest: dict[str, Vitals] = {}
        """By address. A primary that refuses INFO has no fields, and a silent one is left out."""
        self.surroundings = Surroundings(db=self.db)
        self._evicted = 0

    @property
    def addresses(self) -> list[str]:
        """Those of the latest survey, whether or not they have answered since."""
        return [node.address for node in self._parts.discovery.view.topology.primaries]

    @property
    def keys_by_db(self) -> dict[int, int]:
        """How many keys each database holds, if it holds any, as far as the primaries tell."""
        keys = collections.Counter[int]()
        for each in self.latest.values():
            keys.update(each.keys_by_db)
        return dict(sorted(keys.items()))

    @property
    def have_all_told(self) -> bool:
        """Whether each primary has answered INFO, so that no database can be overlooked."""
        return all(each in self.latest and self.latest[each].fields for each in self.addresses)

    def owners(self) -> list[str]:
        """For each slot, the address that served it at the latest survey."""
        return self._parts.discovery.view.owners()

    async def hear_all(self) -> None:
        addresses = self.addresses
        await for_each(addresses, self.hear, at_once=PRIMARIES_AT_ONCE)
        self.latest = {each: self.latest[each] for each in addresses if each in self.latest}
        self._sum_up()

    async def keep_hearing(self) -> None:
        while True:
            await trio.sleep(_PERIOD)
            await self.hear_all()

    async def hear(self, address: str) -> None:
        """Ask one primary. If it cannot answer, the job's own commands will meet the fault."""
        try:
            (info,) = await self._parts.nodes.ask(address, ("INFO",))
        except ServerError:
            return
        if faults.is_passing(info):
            return
        if isinstance(info, bytes):  # So that even the first call to it is cut to its room.
            self._parts.router.gauge(address).note(info, trio.current_time())
        now = Vitals.parse(address, info if isinstance(info, bytes) else b"")
        before, self.latest[address] = self.latest.get(address, now), now
        if before.text("run_id") == now.text("run_id"):
            self._evicted += max(0, now.number("evicted_keys") - before.number("evicted_keys"))

    def _sum_up(self) -> None:
        other_dbs = {db: count for db, count in self.keys_by_db.items() if db != self.db}
        if any(each.fields for each in self.latest.values()):
            self.surroundings = Surroundings(db=self.db, other_dbs=other_dbs, evicted=self._evicted)


async def refuse_replica(client: Client, server: Vitals) -> None:
    is_read_only = server.is_replica and server.number("slave_read_only")
    cure = f"use its primary, {server.text('master_host')}:{server.text('master_port')}"
    if not server.fields:  # HELLO needs no permission.
        (hello,) = await client.parts.nodes.ask(server.address, ("HELLO", 2))
        is_read_only, cure = isinstance(hello, list) and b"replica" in hello, "use its primary"
    if is_read_only:
        message = f"{server.address} is a replica and takes no writes; {cure}"
        raise ServerError(message, code="READONLY", node=server.address)
