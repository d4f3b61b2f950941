"""Whether keys exist, with the core's evidence for each that does not. No idle time is touched."""

import itertools
from typing import NamedTuple, Self

from ffscan._errors import ServerError
from ffscan._io import faults
from ffscan._io.client import Client
from ffscan._io.lookup import look_up
from ffscan._io.touching import leaving_idle_times
from ffscan._keyspace.rows import MAX_ROWS, bytes_per_call
from ffscan._scan.observe import patient_survey
from ffscan._tasks import for_each
from ffscan.state import ALL_SLOTS, SlotSet, Topology
from ffscan.state._budget import spans
from ffscan.state._replies import expect
from ffscan.state._rule import standing, still
from ffscan.state._slots import keys_within

_NODES_AT_ONCE = 32


class Sighting(NamedTuple):
    """What a look at some keys has shown. Those that are in neither set were not there."""

    present: set[bytes]
    unknown: set[bytes]


async def glance(client: Client, keys: list[bytes], *, expects_none: bool = False) -> Sighting:
    """Look without evidence, so a key that is not there may merely be out of reach.

    `expects_none` changes no answer. It is quicker if few of the keys exist, and slower otherwise.
    """
    found = Sighting(set(), set())

    async def ask(some: list[bytes]) -> None:
        (replies,) = await look_up(client.parts.router, some, [("EXISTS",)])
        if replies.count(0) + replies.count(1) == len(replies):
            found.present.update(itertools.compress(some, replies))
            return
        for key, reply in zip(some, replies, strict=True):
            if isinstance(reply, ServerError) and faults.may_pass(reply):
                found.unknown.add(key)
            elif isinstance(reply, ServerError):
                raise reply
            elif expect(reply, int):
                found.present.add(key)

    with leaving_idle_times():  # EXISTS is no use anyway, but a job's link then keeps its mode.
        if keys and expects_none and not client.is_cluster:
            counted = await _count_in_runs(client, keys)
            keys = [key for run, count in counted if count != 0 for key in run]
        await for_each(client.parts.router.by_node(keys), ask, at_once=_NODES_AT_ONCE)
    return found


async def not_seen(client: Client, keys: list[bytes]) -> list[bytes]:
    """Those of the keys that a glance does not find. It is quickest if there are few."""
    if keys and not client.is_cluster:
        with leaving_idle_times():
            counted = await _count_in_runs(client, keys)
        keys = [key for run, count in counted if count != len(run) for key in run]
    return list(itertools.filterfalse((await glance(client, keys)).present.__contains__, keys))


async def _count_in_runs(client: Client, keys: list[bytes]) -> list[tuple[list[bytes], object]]:
    """On one server, an EXISTS of many keys settles them all if it finds all or none."""
    runs = [keys[span] for span in spans(keys, MAX_ROWS, bytes_per_call(client, keys[0]))]
    counts = await client.pipeline([("EXISTS", *run) for run in runs], raise_on_error=False)
    return list(zip(runs, counts, strict=True))


class Presence:
    """Looks at keys between two surveys. The survey after one look is the one before the next."""

    def __init__(self, client: Client, patience: float, survey: Topology) -> None:
        self._client = client
        self._patience = patience
        self._latest = survey

    @classmethod
    async def begin(cls, client: Client, patience: float) -> Self:
        return cls(client, patience, await patient_survey(client, patience))

    @property
    def migrating(self) -> SlotSet:
        """The slots whose keys could be on two nodes at the latest survey."""
        return self._latest.open

    @property
    def unserved(self) -> SlotSet:
        """The slots for which no primary answered at the latest survey."""
        serving = (node.owned for node in self._latest.primaries if node.serving)
        return ALL_SLOTS - SlotSet.union(serving)

    async def look(self, keys: list[bytes], *, expects_none: bool = False) -> Sighting:
        """A key that was not found is unknown, unless its slot has been still.

        Several tasks may look at once. Raises `ServerError` if the nodes stay away.
        """
        before, unserved = self._latest, self.unserved
        # Waiting for a node that is away would hold up the answers of all the others.
        asked = keys_within(keys, ALL_SLOTS - unserved) if unserved else keys
        found = await glance(self._client, asked, expects_none=expects_none)
        after = self._latest = await patient_survey(self._client, self._patience)
        if unsettled := (ALL_SLOTS - still(standing(before), standing(after))) | unserved:
            found.unknown.update(set(keys_within(keys, unsettled)) - found.present)
        return found
