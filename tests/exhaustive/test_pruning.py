"""The protocol of a prune loses no member, and needs each of its parts for that."""

import pytest

from tests.exhaustive.pruning import PARTS, explore


def test_no_order_of_events_loses_a_member_or_leaves_an_entry():
    loss, ends = explore()
    assert loss is None
    assert not any(world.stored[1] for world in ends)
    assert {world.has_key for world in ends} == {True, False}


def test_a_member_that_is_dead_throughout_goes_unless_its_key_was_out_of_reach():
    _, ends = explore()
    assert {w.stored[0] for w in ends if not w.has_key and w.moves == 2 and w.failovers} == {False}


@pytest.mark.parametrize("part", PARTS)
def test_some_order_loses_a_member_without_each_part(part):
    loss, _ = explore(without=part)
    assert loss
