"""Property-test the scan's transitions with Hypothesis. It needs no server.

python examples/property_test.py
"""

from hypothesis import given, settings
from hypothesis import strategies as st

from ffscan import state


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sets(st.integers(0, 16383)), min_size=1, max_size=5))
def test_a_slot_that_is_away_for_one_page_gets_no_credit(absences: list[set[int]]) -> None:
    node = state.Node(id="a", process="run-1", owned=state.ALL_SLOTS)
    topology = state.Topology([node])
    scan = state.advance(state.ScanState.start(), state.Surveyed(state.Survey(), topology))

    for number, away in enumerate(absences, 1):
        request = state.next_addresses(scan, topology)
        (page,) = (each for each in request if isinstance(each, state.ScanPage))
        witness = state.Node(id="a", process="run-1", owned=node.owned - state.SlotSet.of(away))
        cursor = "0" if number == len(absences) else str(number)
        scan = state.advance(scan, state.PageScanned(page, witness, cursor, keys=[]))

    scan = state.advance(scan, state.Surveyed(state.Survey.of(scan), topology))
    assert set(scan.remaining) == set().union(*absences)


if __name__ == "__main__":
    test_a_slot_that_is_away_for_one_page_gets_no_credit()
    print("the property holds")
