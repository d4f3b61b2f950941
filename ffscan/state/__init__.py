"""The cluster scan as pure functions: no server, no clock, no Trio.

A driver is this loop, where `ask` turns a request into its observation:

    state, topology = ScanState.start(match="user:*"), None
    while not state.finished:
        observation = ask(next_addresses(state, topology)[0])
        if isinstance(observation, Surveyed):
            topology = observation.topology
        deliver(keys_of(state, observation))
        state = advance(state, observation)
"""

from ffscan.state._filter import KeyFilter, KeyType
from ffscan.state._messages import (
    Abandoned,
    Failed,
    Listing,
    Observation,
    PageScanned,
    ReadSlots,
    Request,
    ScanPage,
    SlotsRead,
    Survey,
    Surveyed,
)
from ffscan.state._model import Pass, ScanState
from ffscan.state._passes import EpochCheck, check_epoch
from ffscan.state._patterns import matches, pinned_slot
from ffscan.state._resume import reopen
from ffscan.state._rule import advance, keys_of, next_addresses
from ffscan.state._slots import ALL_SLOTS, Slots, SlotSet, key_slot
from ffscan.state._topology import Node, Topology

__all__ = [
    "ALL_SLOTS",
    "Abandoned",
    "EpochCheck",
    "Failed",
    "KeyFilter",
    "KeyType",
    "Listing",
    "Node",
    "Observation",
    "PageScanned",
    "Pass",
    "ReadSlots",
    "Request",
    "ScanPage",
    "ScanState",
    "SlotSet",
    "Slots",
    "SlotsRead",
    "Survey",
    "Surveyed",
    "Topology",
    "advance",
    "check_epoch",
    "key_slot",
    "keys_of",
    "matches",
    "next_addresses",
    "pinned_slot",
    "reopen",
]
