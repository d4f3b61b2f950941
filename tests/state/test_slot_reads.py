"""What a slot read may conclude while keys move."""

import attrs
import pytest

from ffscan.state import Listing, ReadSlots, ScanState, SlotsRead, advance, keys_of
from ffscan.state._listing import _live_primaries
from ffscan.state._witness import Witnessed
from tests.state.test_rule import BAR, A, B

OWNER, IMPORTER = A, attrs.evolve(B, importing=BAR, setslots=0)


def read(*looks, **more):
    listings = [Listing(node, {BAR.lowest: keys}) for node, keys in looks]
    return SlotsRead(ReadSlots(BAR, A, (B,)), listings, **more)


def earns_credit(observation, **filter):
    return advance(ScanState.start(**filter), observation).slots.done == BAR


@pytest.mark.parametrize(
    ("marked", "change", "whole"),
    [
        pytest.param(True, {"received": 5}, True, id="it only takes"),
        pytest.param(True, {"sent": 5}, True, id="it only gives"),
        pytest.param(True, {"sent": 1, "received": 1}, False, id="keys may pass through it"),
        pytest.param(False, {"sent": 1, "received": 1}, True, id="those of other slots do"),
        pytest.param(False, {"sent": 1, "received": 1, "setslots": 2}, False, id="a brief mark"),
        pytest.param(False, {"process": "b2"}, False, id="it restarts"),
    ],
)
def test_another_node_between_its_two_listings(marked, change, whole):
    other = IMPORTER if marked else attrs.evolve(B, setslots=0)
    looks = (other, []), (OWNER, []), (attrs.evolve(other, **change), [])
    assert earns_credit(read(*looks)) is whole


def test_the_owner_must_be_listed_between_the_others():
    """In any other order, a key that goes from one of the others to another would be missed."""
    assert not earns_credit(read((OWNER, []), (IMPORTER, []), (OWNER, [])))


@pytest.mark.parametrize(("other", "whole"), [(IMPORTER, True), (B, False)])
def test_a_migrating_slot_needs_a_node_that_admits_to_importing_it(other, whole):
    looks = (other, []), (attrs.evolve(OWNER, migrating=BAR), []), (other, [])
    assert earns_credit(read(*looks)) is whole


@pytest.mark.parametrize(("sent", "delivered"), [(0, []), (1, [b"bar"])])
def test_none_means_expired_unless_the_node_has_sent_keys_since(sent, delivered):
    looks = (IMPORTER, []), (OWNER, [b"bar"]), (IMPORTER, [])
    observation = read(*looks, types={b"bar": "none"}, afterwards=[attrs.evolve(OWNER, sent=sent)])
    assert keys_of(ScanState.start(), observation) == delivered
    assert earns_credit(observation, type="hash") is (sent == 0)


@pytest.mark.parametrize(
    ("flags", "change", "expected"),
    [
        ("master,fail?", {"sent": 1}, True),
        ("master,fail?", {"process": "restarted"}, True),
        ("master,fail?", {}, False),
        ("master,fail", {"sent": 1}, False),
        ("master,noaddr", {"sent": 1}, False),
    ],
)
def test_keys_may_have_gone_to_an_unasked_primary_unless_it_is_dead(flags, change, expected):
    listing = f"unasked :0@0 {flags} - 0 0 0 disconnected\n".encode()
    said = Witnessed([], attrs.evolve(OWNER, **change), listing)
    owner = Listing(said.witness, {BAR.lowest: []}, _live_primaries(said))
    assert earns_credit(SlotsRead(ReadSlots(BAR, OWNER, ()), [owner])) is not expected


@pytest.mark.parametrize("change", [{"setslots": 1}, {"epoch": 9}, {"owned": A.owned - BAR}])
def test_nor_does_none_mean_expired_if_the_whole_slot_may_have_left_in_one_step(change):
    owner = attrs.evolve(OWNER, setslots=0)
    looks = (B, []), (owner, [b"bar"]), (B, [])
    observation = read(*looks, types={b"bar": "none"}, afterwards=[attrs.evolve(owner, **change)])
    assert keys_of(ScanState.start(), observation) == [b"bar"]
    assert not earns_credit(observation, type="hash")


@pytest.mark.parametrize(
    ("afterwards", "whole"),
    [
        pytest.param([OWNER], True, id="the owner has kept it"),
        pytest.param([attrs.evolve(OWNER, owned=A.owned - BAR)], False, id="it has lost it"),
        pytest.param([attrs.evolve(OWNER, epoch=9)], False, id="it may have got it back"),
        pytest.param([], False, id="it was not asked"),
    ],
)
def test_a_node_that_took_keys_and_cleared_a_mark_may_have_owned_the_slot(afterwards, whole):
    looks = (IMPORTER, []), (OWNER, []), (attrs.evolve(B, received=5, setslots=1), [])
    assert earns_credit(read(*looks, afterwards=afterwards)) is whole
