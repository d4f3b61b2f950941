"""The transitions one at a time, and under arbitrary answers."""

import copy
import subprocess
import sys

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffscan
from ffscan.state import (
    ALL_SLOTS,
    EpochCheck,
    Failed,
    Node,
    PageScanned,
    ScanPage,
    ScanState,
    SlotSet,
    Survey,
    Surveyed,
    Topology,
    advance,
    check_epoch,
    join_rounds,
    key_slot,
    keys_of,
    next_addresses,
)

LOW, HIGH = SlotSet.span(0, 8192), SlotSet.span(8192, 16384)
A = Node(id="a", process="a1", owned=LOW)
B = Node(id="b", process="b1", owned=HIGH)
BAR = SlotSet.of([key_slot("bar")])  # one of A's


def survey(state, *nodes):
    return advance(state, Surveyed(Survey.of(state), Topology(nodes)))


def page(state, witness, cursor="0", keys=()):
    (current,) = (each for each in state.passes if each.node == witness.id)
    return PageScanned(ScanPage(current, witness), witness, cursor, list(keys))


@pytest.fixture
def begun():
    return survey(ScanState.start(), A, B)


def test_all_primaries_are_asked_at_once(begun):
    requests = next_addresses(begun, Topology([A, B]))
    assert [(each.node.id, each.of.slots) for each in requests] == [("a", LOW), ("b", HIGH)]


def test_credit_needs_a_survey_that_began_after_the_last_page(begun):
    too_early = Survey.of(begun)
    read = advance(begun, page(begun, A))
    assert not advance(read, Surveyed(too_early, Topology([A, B]))).slots.done
    assert not survey(read).slots.done  # Nobody answered.
    assert survey(read, A, B).slots.done == LOW


def test_an_unchanged_epoch_earns_no_credit_for_a_slot_that_was_away(begun):
    away = page(begun, attrs.evolve(A, migrating=BAR), "7", [b"bar", b"b"])
    assert keys_of(begun, away) == [b"b"]
    state = advance(begun, away)
    state = survey(advance(state, page(state, A)), A, B)
    assert state.slots.done == LOW - BAR


def test_a_slot_that_two_nodes_claim_is_credited_to_neither(begun):
    state = survey(advance(begun, page(begun, A)), A, attrs.evolve(B, owned=HIGH | BAR))
    assert state.slots.done == LOW - BAR


def test_a_failover_that_a_survey_catches_halfway_undoes_no_reading():
    replica, heir = Node(id="r", process="r1", follows="a"), Node(id="r", process="r1", owned=LOW)
    state = survey(ScanState.start(), A, replica, B)
    state = survey(advance(state, page(state, A)), A, heir, B)
    assert not state.slots.done
    assert survey(state, heir, B).slots.done == LOW


def test_a_slot_is_not_listed_while_its_importer_is_silent():
    source = attrs.evolve(A, migrating=BAR)
    requests = next_addresses(survey(ScanState.start(), source), Topology([source]))
    assert [type(each) for each in requests] == [ScanPage]


@pytest.mark.parametrize(
    ("at_the_page", "at_the_survey", "credit"),
    [
        pytest.param((1, 0), (9, 0), LOW, id="keys only leave"),
        pytest.param((0, 1), (0, 9), LOW, id="keys only arrive"),
        pytest.param((1, 1), (1, 1), LOW, id="they are back before the page"),
        pytest.param((0, 0), (1, 1), LOW, id="they leave after the page"),
        pytest.param((1, 0), (1, 1), SlotSet(), id="they may be away at the page"),
    ],
)
def test_keys_sent_and_received_without_a_mark(begun, at_the_page, at_the_survey, credit):
    then, now = (attrs.evolve(A, sent=s, received=r) for s, r in (at_the_page, at_the_survey))
    state = ScanState.from_token(advance(begun, page(begun, then)).to_token())
    assert survey(state, now, B).slots.done == credit


def test_a_new_epoch_may_mean_that_keys_came_back_with_their_slot(begun):
    state = advance(begun, page(begun, attrs.evolve(A, sent=1)))
    assert not survey(state, attrs.evolve(A, sent=1, epoch=9), B).slots.done


def test_pages_in_doubt_are_repeated_for_a_slot_that_is_too_large_to_list(begun):
    state = attrs.evolve(begun, oversized=BAR)
    for cursor, sent in ("7", 0), ("8", 1), ("0", 1):
        state = advance(state, page(state, attrs.evolve(A, sent=sent), cursor))
    state = survey(ScanState.from_token(state.to_token()), attrs.evolve(A, sent=1, received=1), B)
    assert (state.slots.done, state.passes[0].slots, state.passes[0].cursor) == (
        SlotSet(),
        LOW,
        "7",
    )


def test_a_page_that_bears_on_many_slots_is_repeated_before_they_are_all_listed(begun):
    state, rounds = begun, 0
    while not state.dropped:
        rounds += 1
        state = advance(state, page(state, attrs.evolve(A, sent=rounds, received=rounds - 1), "7"))
        state = ScanState.from_token(state.to_token())
        state = survey(state, attrs.evolve(A, sent=rounds, received=rounds), B)
    assert rounds == 13
    assert state.dropped == LOW


def test_a_mark_holds_when_its_node_is_silent_in_a_surveys_second_round(begun):
    state = advance(begun, page(begun, source := attrs.evolve(A, sent=1)))
    topology = join_rounds(Topology([source, attrs.evolve(B, importing=BAR)]), Topology([source]))
    state = advance(state, Surveyed(Survey.of(state), topology))
    assert state.slots.done == LOW - BAR
    assert [type(each) for each in next_addresses(state, topology)] == [Survey]


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, EpochCheck.UNCHANGED),
        ({"epoch": 9}, EpochCheck.SURVEY),
        ({"process": "a2"}, EpochCheck.VOID),
        ({"follows": "b"}, EpochCheck.VOID),
    ],
)
def test_the_epoch_check(begun, change, verdict):
    assert check_epoch(begun.passes[0], attrs.evolve(A, **change)) is verdict


def test_a_new_epoch_forces_a_survey(begun):
    state = advance(begun, page(begun, attrs.evolve(A, epoch=9), "7"))
    assert isinstance(next_addresses(state, Topology([A, B]))[0], Survey)


@pytest.mark.parametrize("cursor", ["007", str(2**64 - 1), "1-{06S}-9"])
def test_a_cursor_is_opaque_text(begun, cursor):
    state = ScanState.from_token(advance(begun, page(begun, A, cursor)).to_token())
    assert next_addresses(state, Topology([A, B]))[0].of.cursor == cursor
    assert 0 <= state.progress <= 1


def test_a_cursor_that_does_not_move_is_a_stall(begun):
    state = advance(begun, page(begun, A, "7"))
    with pytest.raises(ffscan.StallError) as caught:
        advance(state, page(state, A, "7"))
    assert caught.value.state == state


def test_a_cycle_of_cursors_is_a_stall(begun):
    def go_round(state):
        for cursor in ["9", "8", *["1", "2", "3", "4", "5"] * 4]:
            state = advance(state, page(state, A, cursor))

    with pytest.raises(ffscan.StallError, match="never end"):
        go_round(begun)


def arbitrary(node):
    slots = st.sampled_from([LOW, HIGH, ALL_SLOTS, LOW - BAR, BAR])
    return st.builds(
        attrs.evolve,
        st.just(node),
        owned=slots,
        importing=st.sampled_from([SlotSet(), SlotSet(), BAR]),
        process=st.sampled_from([node.process] * 3 + ["new"]),
        epoch=st.integers(0, 1),
        slot_cursors=st.booleans(),
    )


@given(st.data())
def test_credit_only_grows_and_no_input_is_changed(data):
    state, topology = ScanState.start(), None
    for step in range(1, 20):
        if state.finished:
            break
        request = data.draw(st.sampled_from(next_addresses(state, topology)))
        if isinstance(request, Survey):
            topology = Topology([data.draw(arbitrary(A)), data.draw(arbitrary(B))])
            observation = Surveyed(request, topology)
        elif isinstance(request, ScanPage):
            cursor = data.draw(st.sampled_from(["0", str(20_000 + step * 600)]))
            observation = PageScanned(request, data.draw(arbitrary(request.node)), cursor, [b"bar"])
        else:
            observation = Failed(request)
        inputs = copy.deepcopy((state, observation))
        after = advance(state, observation)
        assert (state, observation) == inputs
        assert state.slots.done <= after.slots.done
        state = after


def test_the_core_loads_neither_trio_nor_redis():
    code = "import ffscan.state, sys; print({'trio', 'redis', 'hiredis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_loads():
    assert [
        name for name in ffscan.__all__ if not getattr(ffscan, name).__name__.endswith(name)
    ] == []
