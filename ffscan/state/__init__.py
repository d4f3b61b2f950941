"""The cluster scan as pure functions: no server, no clock, no Trio.

A driver is this loop, where `ask` turns a request into its observation by carrying out its
`conversation`:

    state, watch = ScanState.start(match="user:*"), Watch(patience=30)
    while requests := requests_due(state, watch, now()):
        state, watch, keys, _ = step(state, watch, ask(requests[0]), now())
        deliver(keys)

`step` and `requests_due` add the decisions to wait, stall or give up to the transitions themselves,
which are `advance`, `keys_of` and `next_addresses`. `_rule.py` says why they miss no key.
"""

from ffscan._errors import ServerError
from ffscan.state._conversation import Conversation, conversation
from ffscan.state._filter import KeyFilter, KeyType
from ffscan.state._member_state import MemberState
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
from ffscan.state._model import Doubt, Origin, Pass, Replica, ScanState, Work
from ffscan.state._node_replies import Peer, parse_node, parse_peers, standalone_node
from ffscan.state._patterns import matches, pinned_slot
from ffscan.state._replies import Command, parse_page
from ffscan.state._resume import reopen
from ffscan.state._rule import EpochCheck, check_epoch, join_rounds
from ffscan.state._slots import ALL_SLOTS, Slots, SlotSet, key_slot
from ffscan.state._topology import Absence, Assumption, Node, Topology
from ffscan.state._transitions import advance, keys_of, next_addresses
from ffscan.state._waiting import Step, Watch, requests_due, step
from ffscan.state._work import review, seemed_gone, take_up

__all__ = [
    "ALL_SLOTS",
    "Abandoned",
    "Absence",
    "Assumption",
    "Command",
    "Conversation",
    "Doubt",
    "EpochCheck",
    "Failed",
    "KeyFilter",
    "KeyType",
    "Listing",
    "MemberState",
    "Node",
    "Observation",
    "Origin",
    "PageScanned",
    "Pass",
    "Peer",
    "ReadSlots",
    "Replica",
    "Request",
    "ScanPage",
    "ScanState",
    "ServerError",
    "SlotSet",
    "Slots",
    "SlotsRead",
    "Step",
    "Survey",
    "Surveyed",
    "Topology",
    "Watch",
    "Work",
    "advance",
    "check_epoch",
    "conversation",
    "join_rounds",
    "key_slot",
    "keys_of",
    "matches",
    "next_addresses",
    "parse_node",
    "parse_page",
    "parse_peers",
    "pinned_slot",
    "reopen",
    "requests_due",
    "review",
    "seemed_gone",
    "standalone_node",
    "step",
    "take_up",
]
