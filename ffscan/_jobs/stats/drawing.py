"""Drawing keys of one database at random from each primary, without touching any.

The beginning of a SCAN is no fair sample, since newer servers go through a cluster's slots in
order. RANDOMKEY picks a slot by its number of keys, and then a key by its hash, so a key's chance
does not depend on its name or size. It removes each expired key that it hits, and tries again.
Those keys are in the server's count, so they are counted as draws here.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import attrs
import trio

from ffscan._errors import AccessError, Error, NodeError
from ffscan._io.connection import Command, Link
from ffscan._jobs.stats.estimate import Hit
from ffscan._jobs.stats.margins import Stratum
from ffscan._keyspace.facts import Column, Facts
from ffscan._keyspace.primaries import PRIMARIES_AT_ONCE
from ffscan._keyspace.selector import Selector
from ffscan._keyspace.vitals import Vitals
from ffscan._scan.observe import patient_survey
from ffscan._scan.options import Options
from ffscan._tasks import back_off, for_each
from ffscan._text import printable
from ffscan.state import ALL_SLOTS, SlotSet, Topology, key_slot
from ffscan.state._replies import expect, raise_first_error

_LEAST_DRAWS = 100
"""From each node and database, however small its share."""
_DRAWS_IN_A_RUN = 1000
_DRAWS_IN_A_TRIP = 60
"""They fit in one packet, so a server runs nothing between them and the INFO on either side.
A transaction would be surer, but a full server may refuse it."""
_PAGES_TO_FIND_A_KEY = 10
_EXPIRIES: Command = ("INFO", "stats")
_SIZES: Command = ("INFO", "keyspace")


class Draws(NamedTuple):
    """What one visit to a node has drawn."""

    keys: list[bytes]
    draws: int
    share: float
    """How often it can be expected to have hit any one key."""
    is_whole: bool = False


def keys_to_draw_from(selector: Selector, *, every_db: bool) -> int:
    """How many keys the primaries say they hold, of those that can have a selected one."""
    primaries, topology = selector.primaries, selector.client.parts.discovery.view.topology
    return sum(
        keys
        for address in _holders(topology, selector.selection.start.scope)
        if address in primaries.latest
        for db, keys in primaries.latest[address].keys_by_db.items()
        if every_db or db == primaries.db
    )


def _holders(topology: Topology, scope: SlotSet) -> list[str]:
    return [node.address for node in topology.primaries if (node.owned | node.importing) & scope]


class Drawing:
    """One database's part of a sample of `wanted` keys out of `total`."""

    def __init__(self, selector: Selector, options: Options, wanted: int, total: int) -> None:
        self.selector = selector
        self.state = selector.selection.start
        """Its slots are done once they have been drawn from."""
        self.strata: list[Stratum] = []
        self.hits: list[Hit] = []
        self._options = options
        self._wanted, self._total = wanted, total
        self._known: dict[bytes, tuple[str | None, int | None, int | None] | None] = {}
        """The type, TTL and size of each key that was drawn. None if it is not selected."""

    async def run(self, columns: Collection[Column], on_run: Callable[[int, Facts], None]) -> None:
        """`on_run` gets the number of draws, and the selected keys that are new among them.

        After a fault that may pass it begins again, as another node may have the keys by then.
        """
        selector, start, patience = self.selector, self.state, self._options.patience
        if not selector.client.is_cluster:
            for server in selector.primaries.latest.values():
                _refuse_to_draw_from_replica(server)
        await selector.require(["type"] if start.filter.type else [])
        await selector.begin(start)
        sample = functools.partial(self._sample_node, columns, on_run)
        deadline = math.inf
        for misses in itertools.count(1):
            topology = await patient_survey(selector.client, patience)
            unserved = start.scope - topology.claimed
            self.strata, self.hits = [], []
            try:
                if unserved and not self._options.allow_non_covered_slots:
                    raise NodeError(
                        f"no primary answers for slots {unserved}; bring it back, or sample the "
                        "others with allow_non_covered_slots (--allow-non-covered-slots)"
                    )
                await for_each(_holders(topology, start.scope), sample, at_once=PRIMARIES_AT_ONCE)
                break
            except NodeError as error:
                deadline = min(deadline, trio.current_time() + patience)
                if isinstance(error, AccessError) or trio.current_time() >= deadline:
                    raise
            await trio.sleep(back_off(misses))
        await selector.primaries.hear_all()
        slots = attrs.evolve(start.slots, done=ALL_SLOTS - unserved).skip(unserved)
        self.state = selector.vouched_part(attrs.evolve(start, slots=slots))

    async def _sample_node(
        self, columns: Collection[Column], on_run: Callable[[int, Facts], None], address: str
    ) -> None:
        nodes, db = self.selector.client.parts.nodes, self.selector.primaries.db
        size = await nodes.converse(address, lambda link: _size(db, *link.ask(_SIZES)))
        quota = max(_LEAST_DRAWS, self._wanted * size // max(1, size, self._total))
        drawn = collections.Counter[bytes]()
        draws, share, is_whole = 0, 0.0, False
        while draws < quota and not is_whole:
            if draws and self._options.rate:
                await trio.sleep(1 / self._options.rate)
            count = min(quota - draws, self._options.count or _DRAWS_IN_A_RUN)
            talk = _take_all if size <= quota else functools.partial(_draw, db=db, count=count)
            run = await nodes.converse(address, talk)
            if is_whole := run.is_whole:
                drawn, draws, share = collections.Counter(), 0, 0.0
            drawn.update(run.keys)
            draws, share = draws + run.draws, share + run.share
            on_run(run.draws, await self._look_at(run.keys, columns))
        stratum = Stratum(db=db, address=address, draws=draws, weight=1 / share, is_whole=is_whole)
        self.strata.append(stratum)
        self.hits += [
            Hit(stratum, key, *facts) for key in drawn.elements() if (facts := self._known[key])
        ]

    async def _look_at(self, drawn: list[bytes], columns: Collection[Column]) -> Facts:
        """The facts of the keys that are selected, and were not drawn before."""
        start = self.selector.selection.start
        keys = [key for key in dict.fromkeys(drawn) if key not in self._known]
        named = start.filter.among(keys)
        if (scope := start.scope) != ALL_SLOTS:
            named = [key for key in named if key_slot(key) in scope]
        facts = (await self.selector.judge(named, columns)).facts if named else Facts([])
        if start.filter.type:
            facts = facts.only(start.filter.accepts_type(printable(t)) for t in facts.types or ())
        names = {each: printable(each) for each in set(facts.types or ())}
        types = [names[each] for each in facts.types or ()]
        rows = itertools.zip_longest(types, facts.ttls_ms or (), facts.sizes or (), facts.keys)
        self._known |= dict.fromkeys(keys) | {row[3]: row[:3] for row in rows}
        return facts


def _refuse_to_draw_from_replica(server: Vitals) -> None:
    """Its RANDOMKEY skips expired keys without a trace, so they would be scaled up as live ones."""
    if server.is_replica:
        raise Error(
            f"{server.address} is a replica, where a sample would count keys that have expired; "
            f"use its primary, {server.text('master_host')}:{server.text('master_port')}, "
            "or count without a sample"
        )


def _draw(link: Link, db: int, count: int) -> Draws:
    if not _has_live_key(link):
        return Draws([], 0, 1.0, is_whole=True)
    keys: list[bytes] = []
    draws, share = 0, 0.0
    while draws < count:
        asked = [("RANDOMKEY",)] * min(_DRAWS_IN_A_TRIP, count - draws)
        sizes, before, *found, after = raise_first_error(
            link.ask(_SIZES, _EXPIRIES, *asked, _EXPIRIES)
        )
        if None in found:  # The last key has gone.
            return Draws([], 0, 1.0, is_whole=True)
        expired = max(0, _expired(after) - _expired(before))
        keys += [expect(each, bytes) for each in found]
        draws += len(found) + expired
        share += (len(found) + expired) / max(1, _size(db, sizes) - expired / 2)
    return Draws(keys, draws, share)


def _has_live_key(link: Link) -> bool:
    """Among keys that have all expired, one RANDOMKEY would hold the server to remove them all."""
    cursor = b"0"
    for _ in range(_PAGES_TO_FIND_A_KEY):
        cursor, keys = _page(link, cursor)
        if keys or cursor == b"0":
            return bool(keys)
    raise Error(
        f"nearly all keys on {link.address} have just expired or been deleted, and drawing from "
        "them could hold it up; try again when it has removed them, or count without a sample"
    )


def _take_all(link: Link) -> Draws:
    cursor, keys = _page(link, b"0")
    while cursor != b"0":
        cursor, more = _page(link, cursor)
        keys += more
    keys = list(dict.fromkeys(keys))
    return Draws(keys, len(keys), 1.0, is_whole=True)


def _page(link: Link, cursor: bytes) -> tuple[bytes, list[bytes]]:
    (reply,) = raise_first_error(link.ask(("SCAN", cursor, "COUNT", 100)))
    cursor, keys = expect(reply, list)
    return expect(cursor, bytes), expect(keys, list)


def _size(db: int, info: object) -> int:
    return _vitals(info).keys_by_db.get(db, 0)


def _expired(info: object) -> int:
    return _vitals(info).number("expired_keys")


def _vitals(info: object) -> Vitals:
    return Vitals.parse("", expect(raise_first_error([info])[0], bytes))
