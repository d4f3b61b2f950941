import re

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffscan
from ffscan.state import (
    Absence,
    Node,
    ScanState,
    Slots,
    SlotSet,
    Surveyed,
    Topology,
    advance,
    next_addresses,
    reopen,
)
from ffscan.testing import SimulatedCluster


def halfway():
    cluster = SimulatedCluster()
    cluster.strike("open_migration")
    state, topology = ScanState.start(), None
    for n in range(8):
        requests = next_addresses(state, topology)
        answer = cluster.answer(requests[n % len(requests)])
        if isinstance(answer, Surveyed):
            topology = answer.topology
        state = advance(state, answer)
    assert state.passes
    return state, topology


STATE, TOPOLOGY = halfway()
TOKEN = STATE.to_token()


def test_a_token_is_short_and_url_safe():
    assert re.fullmatch(r"ffs1\.[A-Za-z0-9_-]{1,600}", TOKEN)


@given(
    st.none() | st.binary().filter(lambda match: b"[!" not in match),
    st.sampled_from([None, "hash", "ReJSON-RL"]),
)
def test_any_filter_survives(match, type):
    state = ScanState.start(match=match, type=type)
    assert ScanState.from_token(state.to_token()) == state


def test_every_cut_and_every_changed_character_is_refused():
    for i, char in enumerate(TOKEN):
        for broken in TOKEN[:i], TOKEN[:i] + ("A" if char != "A" else "B") + TOKEN[i + 1 :]:
            with pytest.raises(ffscan.TokenError, match="cut short"):
                ScanState.from_token(broken)


@pytest.mark.parametrize(
    ("token", "reason"),
    [
        (TOKEN.replace("ffs1", "ffs5", 1), "newer ffscan"),
        (TOKEN + "A" * 2**20, "oversized"),
        (b"x", "is text"),
    ],
    ids=["newer", "oversized", "bytes"],
)
def test_a_refusal_gives_the_reason(token, reason):
    with pytest.raises(ffscan.TokenError, match=reason):
        ScanState.from_token(token)


@pytest.mark.parametrize(
    ("topology", "reason"),
    [
        (Topology([Node(id="other", process="x")]), "another cluster"),
        (attrs.evolve(TOPOLOGY, db=3), "database 0, not 3"),
        (attrs.evolve(TOPOLOGY, cluster=False), "is of a cluster"),
    ],
)
def test_a_state_from_elsewhere_is_refused(topology, reason):
    with pytest.raises(ffscan.TokenError, match=reason):
        reopen(STATE, topology)


def test_a_silent_node_in_common_is_enough():
    silent = Absence(id=TOPOLOGY.nodes[0].id)
    assert reopen(STATE, Topology([Node(id="new", process="x")], absent=[silent])) == STATE


def test_one_node_in_common_is_enough_and_gaps_are_tried_again():
    gaps = SlotSet.span(0, 10)
    state = attrs.evolve(STATE, passes=(), slots=Slots(SlotSet.span(10, 16384), gaps))
    state = ScanState.from_token(state.to_token())
    assert (state.finished, state.complete, state.gaps) == (True, False, gaps)
    assert reopen(state, Topology(TOPOLOGY.nodes[:1])).remaining == gaps
