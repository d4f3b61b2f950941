"""A sweeper that finds its work done by another gives way, and a lone one does not."""

import functools

import trio

import ffscan
from ffscan._demo.executions import FUTURE, PAST, Execution, config_hash, storing
from ffscan._flowfabric import expiry, suspensions
from ffscan._flowfabric.pace import MAX_WIDTH, Effort, adjust
from ffscan.deadlines import GONE, EntryResult
from tests.support.running import run

WON, LOST = [EntryResult("failed")], [GONE]


def after(*batches):
    return functools.reduce(adjust, batches, Effort())


def test_a_lone_sweeper_reaches_full_width_and_never_pauses():
    assert after(*[WON] * 30) == Effort(MAX_WIDTH, 0)


def test_a_few_entries_that_vanish_are_no_lost_race():
    assert after(WON * 40 + LOST * 10).pause == 0


def test_other_tenants_entries_do_not_hide_a_lost_race():
    assert after([expiry.FOREIGN] * 40 + LOST).pause > 0


def test_a_steady_loser_sends_one_batch_at_a_time_and_waits_a_fifth_of_a_second():
    assert after(*[WON] * 30, *[LOST] * 30) == Effort(1, 0.2)


def test_only_a_steady_loser_stands_by_and_one_win_ends_that():
    histories = [LOST] * 4, [LOST] * 5, [*[LOST] * 30, WON]
    assert [after(*each).stands_by for each in histories] == [False, True, False]


def test_a_sweeper_that_stands_by_sleeps_through_deadlines(server, monkeypatch):
    server.pipe([config_hash(1), *storing([Execution(0, timeout_at=FUTURE)])])
    wakes, scanner = [], ffscan.SuspensionTimeoutScanner()
    monkeypatch.setattr(ffscan.ScanContext, "wake_in", lambda ctx, seconds: wakes.append(seconds))
    run(server, scanner)
    assert len(wakes) == 1
    monkeypatch.setattr(Effort, "stands_by", True)
    run(server, scanner)
    assert len(wakes) == 1


def test_the_pause_ends_soon_after_the_rival_has():
    assert after(*[LOST] * 30, *[WON] * 4).pause == 0


def test_a_fault_lets_the_whole_queue_find_out_about_the_node():
    assert after(LOST, [EntryResult.from_error(ffscan.NodeError("silent"))]).width == MAX_WIDTH


async def test_a_loser_waits_before_its_next_batch_and_a_winner_does_not(autojump_clock):
    turns, times = suspensions._Turns(), []
    for results in WON, LOST, LOST:
        async with turns.take(1):
            times.append(trio.current_time())
            turns.learn(results)
    assert times[0] == times[1] < times[2]


def test_what_a_rival_finished_after_the_fetch_costs_no_call(server, monkeypatch):
    executions = [Execution(0, timeout_at=PAST) for _ in range(3)]
    server.pipe([config_hash(1), *storing(executions)])
    real_read, real_call, called = expiry.pre_read, expiry.script_call, []

    def pre_read(*arguments):
        server.call("ZREM", executions[0].index("suspension_timeout"), executions[0].id)
        return real_read(*arguments)

    def script_call(keys, id, *rest):
        called.append(id.decode())
        return real_call(keys, id, *rest)

    monkeypatch.setattr(expiry, "pre_read", pre_read)
    monkeypatch.setattr(expiry, "script_call", script_call)
    assert run(server, ffscan.SuspensionTimeoutScanner()).outcomes == {"gone": 1, "failed": 2}
    assert set(called) == {it.id for it in executions[1:]}
