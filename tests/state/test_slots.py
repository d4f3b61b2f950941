import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffscan.state import ALL_SLOTS, Slots, SlotSet, key_slot

some_slots = st.sets(st.integers(0, 16383), max_size=30)


@pytest.mark.parametrize(
    ("key", "slot"),
    [(b"123456789", 0x31C3), (b"foo", 12182), (b"{foo}bar", 12182), ("x{foo}{y}", 12182), (b"", 0)],
)
def test_known_slots(key, slot):
    assert key_slot(key) == slot


def test_an_empty_tag_hashes_the_whole_key():
    assert key_slot(b"{}{foo}") != key_slot(b"foo")


@given(some_slots, some_slots)
def test_a_slot_set_behaves_like_a_set(a, b):
    x, y = SlotSet.of(a), SlotSet.of(b)
    assert [list(x & y), list(x | y), list(x - y)] == [sorted(a & b), sorted(a | b), sorted(a - b)]
    assert (x <= y, len(x), x.lowest) == (a <= b, len(a), min(a, default=-1))


def test_slots_are_named_as_ranges():
    assert str(SlotSet.of([0, 1, 2, 7, 16383])) == "0-2, 7, 16383"


@given(st.lists(st.tuples(st.booleans(), some_slots)))
def test_credit_only_grows_and_stays_apart_from_what_was_skipped(steps):
    slots = Slots()
    for credit, chosen in steps:
        after = (slots.credit if credit else slots.skip)(SlotSet.of(chosen))
        assert slots.done <= after.done
        assert not after.done & after.skipped
        assert after.done | after.skipped | after.remaining == ALL_SLOTS
        slots = after
