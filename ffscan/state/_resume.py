"""Whether, and from where, a saved state can go on."""

import attrs

from ffscan._errors import TokenError
from ffscan.state._model import Origin, ScanState
from ffscan.state._passes import void
from ffscan.state._slots import ALL_SLOTS, NO_SLOTS, Slots
from ffscan.state._topology import Topology

_ID_DIGITS = 12


def origin_of(topology: Topology) -> Origin:
    ids = [node.id if topology.cluster else node.process for node in topology.nodes]
    ids += [each.id for each in topology.absent]
    return Origin(
        cluster=topology.cluster, db=topology.db, ids=frozenset(id[:_ID_DIGITS] for id in ids)
    )


def reopen(state: ScanState, topology: Topology) -> ScanState:
    """Make a saved state ready to go on against `topology`, with its gaps to be tried again.

    Raises `TokenError` if it belongs to another cluster or database. A standalone server with
    a new `run_id` cannot be told from another server, so its scan starts afresh.
    """
    saved, found = state.origin, origin_of(topology)
    if saved is None:
        return state
    cure = "connect to where it came from, or start a new scan"
    if saved.cluster != found.cluster:
        kind = "cluster" if saved.cluster else "standalone server"
        raise TokenError(f"the saved scan is of a {kind}, and this is not one; {cure}")
    if saved.db != found.db:
        raise TokenError(f"the saved scan is of database {saved.db}, not {found.db}; {cure}")
    if saved.ids & found.ids:
        return attrs.evolve(state, slots=Slots(done=state.slots.done))
    if found.cluster:
        raise TokenError(f"the saved scan is of another cluster (no node id in common); {cure}")
    return afresh(state)


def afresh(state: ScanState) -> ScanState:
    """The same scan or job, with nothing done."""
    slots = Slots(done=ALL_SLOTS - state.scope)
    return ScanState(filter=state.filter, slots=slots, shard=state.shard, work=state.work)


def use_replicas(state: ScanState, allowed: bool) -> ScanState:
    """Let new passes run on replicas, or hand every pass back to the primaries."""
    if allowed:
        return attrs.evolve(state, replica_slots=ALL_SLOTS)
    passes = tuple(void(each) if each.replica else each for each in state.passes)
    return attrs.evolve(state, replica_slots=NO_SLOTS, passes=passes)
