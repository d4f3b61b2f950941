"""A job comes back for keys that a migration put out of reach, and not for keys that expired."""

import functools
import itertools

import attrs
import pytest
import trio

import ffscan
from ffscan._keyspace import walk
from ffscan._keyspace.writer import settle
from ffscan.state import (
    ALL_SLOTS,
    ScanState,
    Slots,
    SlotSet,
    Survey,
    Topology,
    key_slot,
    review,
    seemed_gone,
    take_up,
)
from ffscan.testing import Fault, SimulatedCluster
from tests.state.test_rule import BAR, A, B

SLOT = key_slot("{b}")


def repeated(before, after, *, writes):
    """The slots that a job must repeat: for lost writes, or else for keys that seemed gone."""
    state = attrs.evolve(take_up(ScanState.start(), before, writes=writes), slots=Slots(ALL_SLOTS))
    return review(state if writes else seemed_gone(state, ALL_SLOTS), after).remaining


undone = functools.partial(repeated, writes=True)
unanswered = functools.partial(repeated, writes=False)


def test_keys_that_keep_vanishing_in_a_half_migrated_slot_make_no_gap():
    cluster, numbers = SimulatedCluster(keys=["{b}1", "{b}2", "{b}short"]), itertools.count()
    cluster.strike("open_migration", slot=SLOT)

    async def job(client):
        async def replace_the_short_lived(progress):
            if progress.spent == progress.changed:  # No write is about to be sent.
                return
            doomed = [key for key in cluster.keys if key.startswith(b"{b}short")]
            await client.pipeline([("UNLINK", key) for key in doomed])
            await client.execute("SET", f"{{b}}short:{next(numbers)}", 1)

        return await ffscan.delete_keys(
            client, all_keys=True, limit=10**6, on_progress=replace_the_short_lived
        )

    done = cluster.run(job)
    assert done.left_alone
    assert done.complete
    assert not cluster.stable_keys


def test_keys_that_stay_out_of_reach_make_a_gap():
    cluster = SimulatedCluster()
    cluster.strike("call_off_migration", slot=SLOT)
    done = cluster.run(lambda client: ffscan.delete_keys(client, all_keys=True))
    assert done.state.gaps == SlotSet.of([SLOT])


@pytest.mark.parametrize("cursors", ["slots", "ordinary"])
def test_every_checkpoint_leads_back_to_keys_that_were_out_of_reach(cursors):
    cluster, saved = SimulatedCluster(cursors=cursors), []
    cluster.strike("call_off_migration", slot=SLOT)
    cluster.run(
        lambda client: ffscan.delete_keys(
            client, all_keys=True, patience=1, on_progress=saved.append
        )
    )
    survey = cluster.answer(Survey()).topology
    for each in saved:
        state = ScanState.from_token(each.state.to_token())
        assert SLOT in take_up(state, survey, writes=True).remaining


def test_a_checkpoint_leads_back_to_keys_whose_migration_no_survey_has_seen_yet():
    cluster, saved = SimulatedCluster(keys=["{b}1"]), []

    def migrate_before_the_first_write(progress):
        if not saved:
            cluster.strike("call_off_migration", slot=SLOT)
        saved.append(progress)

    delete = functools.partial(ffscan.delete_keys, match="{b}*", limit=10, patience=0.2)
    cluster.run(functools.partial(delete, on_progress=migrate_before_the_first_write))
    for each in saved:
        healed = SimulatedCluster(keys=["{b}1"])
        healed.strike("call_off_migration", slot=SLOT)
        healed.strike("undo_migration", slot=SLOT)
        assert healed.run(functools.partial(delete, resume=each.state)).changed == 1


def test_the_state_of_an_error_leads_back_to_keys_that_were_out_of_reach():
    cluster = SimulatedCluster()
    cluster.strike("call_off_migration", slot=SLOT, choice=1)  # to the second of three shards
    cluster.strike("lose_quorum", slot=16383)
    with pytest.raises(ffscan.StallError) as stopped:
        cluster.run(lambda client: ffscan.delete_keys(client, all_keys=True, patience=2))
    cluster.heal()
    cluster.strike("undo_migration", slot=SLOT)
    resume = stopped.value.state
    cluster.run(lambda client: ffscan.delete_keys(client, all_keys=True, resume=resume))
    assert not cluster.keys


@pytest.mark.parametrize("faults", [["depose"], ["join", "migrate_atomically", "fail_over"]])
def test_the_slots_of_a_new_primary_are_repeated_though_no_old_one_seems_lost(faults):
    cluster = SimulatedCluster(primaries=1)
    before = cluster.answer(Survey()).topology
    assert all(cluster.strike(kind, slot=SLOT) for kind in faults)
    assert SLOT in undone(before, cluster.answer(Survey()).topology)


@pytest.mark.parametrize("failovers", [0, 2])
def test_a_failover_there_and_back_is_seen_though_a_new_slot_explains_the_epoch(
    new_cluster, failovers
):
    cluster = new_cluster(size=2, replicas=1)

    async def survey():
        async with ffscan.connect(cluster.url) as client:
            return client.parts.discovery.view.topology

    before = trio.run(survey)
    for _ in range(failovers):
        cluster.fail_over(cluster.owners[0])
    cluster.settle()
    cluster.move_slot(16383, cluster.owners[0])
    assert (0 in undone(before, trio.run(survey))) is bool(failovers)


def test_a_half_migrated_slot_is_repeated_if_its_target_is_lost():
    cluster = SimulatedCluster(primaries=2)
    cluster.strike("open_migration", slot=SLOT)
    before = cluster.answer(Survey()).topology
    cluster.strike("fail_over", slot=16383)
    assert SLOT in undone(before, cluster.answer(Survey()).topology)


def test_a_resumed_job_makes_up_for_a_failover_though_it_has_changed_nothing_itself():
    cluster, saved = SimulatedCluster(keys=["{b}1"]), []

    async def job(client):
        await ffscan.delete_keys(client, match="{b}*", on_progress=saved.append)
        await client.execute("SET", "{b}1", "as the replica still has it")
        cluster.strike("fail_over", slot=SLOT)
        return await ffscan.delete_keys(client, match="{b}*", resume=saved[-2])

    assert cluster.run(job).changed == 1


def test_a_half_migrated_slot_is_repeated_if_its_target_has_joined_and_is_replaced():
    before = Topology([A, B])
    heir = attrs.evolve(B, id="heir", process="heir", owned=SlotSet(), importing=BAR)
    assert undone(before, Topology([A, B, heir])) == BAR


def cut_off(*, after, commands):
    """A cluster of one node, which answers so many commands and then misses some."""
    cuts = [Fault("lose_connection", after=gap) for gap in [after] + [1] * (commands - 1)]
    return SimulatedCluster(primaries=1, replicas=0, keys=["{b}1"], faults=cuts)


def test_a_job_waits_out_a_short_outage_at_any_moment():
    for moment in range(20):
        cluster = cut_off(after=moment, commands=4)
        assert cluster.run(functools.partial(ffscan.delete_keys, all_keys=True)).complete
        assert not cluster.keys
    assert not cluster.history  # The moments have reached the end of the job.


def test_a_long_outage_at_any_moment_leaves_a_state_to_resume():
    delete, errors = functools.partial(ffscan.delete_keys, all_keys=True, patience=0.1), []
    for moment in range(20):
        cluster = cut_off(after=moment, commands=100)
        try:
            cluster.run(delete)
        except ffscan.ScanError as error:
            errors.append(error)
            cluster.heal()
            cluster.run(functools.partial(delete, resume=error.state))
        assert not cluster.keys
    assert any("cannot hear from" in str(each) for each in errors)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 8))]
)
def test_a_migration_that_is_undone_during_the_closing_survey_leaves_no_key(seed):
    def run(moment):
        undo = Fault("undo_migration", after=moment)
        cluster = SimulatedCluster(primaries=2, replicas=0, keys=["{b}1"], faults=[undo], seed=seed)

        async def migrate_before_the_first_write(progress):
            if progress.spent and not cluster.history:
                await trio.sleep(0.5)  # Until the scan has made its own last survey.
                cluster.strike("call_off_migration", slot=SLOT)

        job = {"all_keys": True, "limit": 10, "on_progress": migrate_before_the_first_write}
        return cluster.run(functools.partial(ffscan.delete_keys, **job)), cluster.keys

    for moment in range(5, 20):
        done, left = run(moment)
        assert not (done.complete and left)


def test_a_migration_that_began_and_ended_between_two_surveys_unsettles_just_its_slot():
    """Its target has the greatest epoch already, as it has for most of a reshard."""
    cluster = SimulatedCluster()
    before = cluster.answer(Survey()).topology
    cluster.strike("call_off_migration", slot=SLOT, choice=0)
    cluster.strike("finish_migration", slot=SLOT)
    assert unanswered(before, cluster.answer(Survey()).topology) == SlotSet.of([SLOT])


@pytest.mark.parametrize(
    "faults",
    [
        ["call_off_migration", "finish_migration", "migrate_atomically"],
        ["migrate_atomically", "call_off_migration", "finish_migration"],
    ],
)
def test_a_slot_is_unsettled_if_it_has_left_its_owner_and_come_back(faults):
    cluster = SimulatedCluster(primaries=2)
    before = cluster.answer(Survey()).topology
    assert all(cluster.strike(kind, slot=SLOT) for kind in faults)
    assert SLOT in unanswered(before, cluster.answer(Survey()).topology)


@pytest.mark.parametrize(
    ("away", "back"),
    [
        (["migrate_atomically"], ["migrate_atomically"]),
        (["call_off_migration"], ["undo_migration"]),
    ],
)
def test_a_slot_is_repeated_if_its_keys_have_been_on_a_lost_primary_and_come_back(away, back):
    cluster, other = SimulatedCluster(primaries=2, keys=["{b}1", "{a}1"]), key_slot("{a}")
    before = cluster.answer(Survey()).topology
    assert all(cluster.strike(kind, slot=SLOT) for kind in away)
    assert cluster.strike("fail_over", slot=other)
    assert all(cluster.strike(kind, slot=SLOT) for kind in back)
    assert cluster.strike("migrate_atomically", slot=other)  # This explains the owner's new epoch.
    assert SLOT in undone(before, cluster.answer(Survey()).topology)


def test_a_slot_is_repeated_if_it_has_been_on_a_new_primary_and_come_back():
    before = Topology([A, B])
    heir = attrs.evolve(B, id="heir", process="heir", owned=SlotSet())
    after = Topology([attrs.evolve(A, epoch=9, received=1), B, heir])
    assert undone(before, after) == A.owned


def test_a_limit_that_is_used_up_does_not_take_keys_out_of_reach_for_changed():
    cluster = SimulatedCluster()
    cluster.strike("call_off_migration", slot=SLOT)
    done = cluster.run(lambda client: ffscan.delete_keys(client, match="{b}*", limit=0))
    assert not done.complete


def test_a_key_that_seems_gone_after_a_lost_reply_may_be_out_of_reach():
    assert settle([b"a"], [0], unanswered={b"a"}).gone == [b"a"]


@pytest.mark.parametrize("room", [0, 1000])
def test_keys_that_come_back_in_time_are_counted(monkeypatch, room):
    """No other key of their slot counts twice, unless there was no room to remember them."""
    monkeypatch.setattr(walk, "_MAX_REMEMBERED", room)
    cluster = SimulatedCluster(keys=[f"{{b}}{number}" for number in range(10)])
    cluster.strike("call_off_migration", slot=SLOT)
    cluster.strike("move_keys_back", slot=SLOT)

    async def count(client):
        async def undo():
            await trio.sleep(3)
            cluster.strike("undo_migration", slot=SLOT)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(undo)
            return await ffscan.key_stats(client)

    stats = cluster.run(count)
    assert stats.complete
    assert stats.keys == 10 if room else stats.keys - stats.overcount_keys == 10


def test_a_finished_job_is_reviewed_again_from_its_token():
    cluster = SimulatedCluster(keys=["{b}1"])

    async def job(client):
        token = (await ffscan.delete_keys(client, match="{b}*")).state.to_token()
        await client.execute("SET", "{b}1", "as the replica still has it")
        same = await ffscan.delete_keys(client, match="{b}*", resume=token)
        cluster.strike("fail_over", slot=SLOT)
        return same, await ffscan.delete_keys(client, match="{b}*", resume=token)

    assert [(each.changed, each.complete) for each in cluster.run(job)] == [(0, True), (1, True)]
