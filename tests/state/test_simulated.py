"""The real client and scan on simulated clusters: nothing is missed, and every scan ends."""

import itertools

import pytest

import ffscan
from ffscan.state import (
    ReadSlots,
    ScanState,
    SlotSet,
    Survey,
    advance,
    key_slot,
    keys_of,
)
from ffscan.testing import Fault, SimulatedCluster
from tests.support.simulated import LOSSES, check_job, check_reader, check_seed

SEEDS_PER_BATCH = 50


def batch(number):
    return range(number * SEEDS_PER_BATCH, (number + 1) * SEEDS_PER_BATCH)


@pytest.mark.parametrize("number", range(2))
def test_no_seeded_scan_misses_a_key_or_fails_to_end(number):
    for seed in batch(number):
        check_seed(seed)


def test_a_slot_read_sees_keys_that_leave_one_by_one_and_come_back_in_one_step():
    slot = key_slot("{b}")
    for first, second, third in itertools.combinations_with_replacement(range(3, 12), 3):
        faults = [
            Fault("call_off_migration", after=first),
            Fault("finish_migration", after=second - first),
            Fault("migrate_atomically", after=third - second),
        ]
        cluster = SimulatedCluster(primaries=2, replicas=0, keys=["{b}1", "{b}2"], faults=faults)
        owner, other = cluster.answer(Survey()).topology.primaries
        read = cluster.answer(ReadSlots(SlotSet.of([slot]), owner, [other]))
        if slot in advance(ScanState.start(), read).slots.done:
            assert set(keys_of(ScanState.start(), read)) == cluster.stable_keys


def test_a_slot_read_does_not_count_if_keys_may_be_on_a_primary_that_it_did_not_ask():
    cluster = SimulatedCluster()
    *_, owner = primaries = cluster.answer(Survey.of(ScanState.start())).topology.primaries
    slot = key_slot("{d}")
    cluster.strike("call_off_migration", slot=slot)
    for others in [primaries[0]], [primaries[1]], primaries[:2]:
        read = cluster.answer(ReadSlots(SlotSet.of([slot]), owner, others))
        state, keys = ScanState.start(), cluster.stable_keys
        assert set(keys_of(state, read)) == (
            {key for key in keys if key_slot(key) == slot} if len(others) == 2 else set()
        )
        assert (slot in advance(state, read).slots.done) == (len(others) == 2)


@pytest.mark.parametrize("kinds", [(), ("bounce_keys",), LOSSES], ids=str)
def test_every_seeded_delete_completes_and_leaves_no_key(kinds):
    for seed in range(10, 20):
        check_job(seed, kinds)


@pytest.mark.parametrize("kinds", [(), ("bounce_keys",)], ids=str)
def test_every_seeded_reader_completes_and_misses_no_key(kinds):
    for seed in range(10, 20):
        check_reader(seed, kinds)


def test_a_delete_comes_back_for_keys_that_were_out_of_reach_while_a_mark_was_lost():
    for after in range(0, 120, 6):
        cluster = SimulatedCluster(faults=[Fault("call_off_migration", choice=after, after=after)])
        done = cluster.run(lambda client: ffscan.delete_keys(client, all_keys=True))
        assert not (done.state.complete and cluster.keys)


@pytest.mark.parametrize("kind", ["bounce_keys", "migrate_atomically"])
def test_pages_that_borrow_a_witness_count_only_if_the_next_one_is_the_same(kind):
    """Keys leave before one command and are back after it, wherever pages are read in a row."""

    async def scan(client):
        async with ffscan.scan(client, count=1000) as pages:
            return {key async for page in pages for key in page.keys}

    for after in range(15, 45):
        faults = [Fault(kind, choice=after, after=after), Fault(kind, choice=after, after=3)]
        cluster = SimulatedCluster(primaries=2, replicas=0, keys=120, faults=faults, seed=after)
        assert cluster.run(scan) == cluster.stable_keys, "missed keys"


@pytest.mark.soak
@pytest.mark.parametrize("number", range(200))
def test_nor_does_any_of_ten_thousand_seeds(number):
    for seed in batch(number):
        check_seed(seed)
    for seed in batch(number)[::5]:
        check_job(seed)
        check_reader(seed)


def scan_under_a_move_per_page(seed):
    """Returns whether the scan was complete, with every key, within 200 pages."""
    cluster = SimulatedCluster(seed=seed, cursors=["slots", "ordinary"][seed % 2])
    cluster.strike("open_migration", choice=seed)  # This one is left half done.

    async def scan(client):
        keys, moves = set(), iter(range(200))
        async with ffscan.scan(client, patience=5) as pages:
            async for page in pages:
                keys.update(page.keys)
                cluster.strike("migrate_atomically", choice=seed + next(moves))
        return page.state.complete and keys == cluster.stable_keys

    return cluster.run(scan)


@pytest.mark.parametrize("seed", range(10))
def test_the_scan_ends_under_one_slot_move_per_page(seed):
    assert scan_under_a_move_per_page(seed)
