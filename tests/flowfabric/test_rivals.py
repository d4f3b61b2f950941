"""A sweeper that finds its work done by another gives way, and a lone one does not."""

import functools
import itertools

import trio

import ffscan
from ffscan._demo.executions import PAST, Execution, config_hash, storing
from ffscan._flowfabric import expiry
from ffscan._flowfabric.pace import MAX_WIDTH, Effort, Rivalry, adjust, contest
from ffscan._flowfabric.turns import Turns
from ffscan.deadlines import GONE, Entry, EntryResult
from tests.support.running import run, running
from tests.support.servers import now_ms, wait_until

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


def stands_by(*races):
    """After these races, each of which is a deadline and its result."""
    rivalry = Rivalry()
    for score, results in races:
        rivalry = contest(rivalry, [Entry(score, b"id")], results)
    return rivalry.stands_by


def test_a_sweeper_stands_by_from_its_second_loss_in_a_row_until_it_wins_a_later_deadline():
    assert not stands_by()
    assert stands_by((1, WON), (2, LOST), (3, LOST))
    assert not stands_by((1, LOST), (2, LOST), (3, WON))


def test_a_lone_sweeper_that_signals_beat_now_and_then_does_not_stand_by():
    assert not stands_by((1, LOST))
    assert not stands_by((1, LOST), (2, WON), (3, LOST))


def test_the_winner_of_the_latest_deadline_goes_on_whatever_the_order_of_the_replies():
    for races in itertools.permutations([(1, LOST), (2, LOST), (3, WON)]):
        assert not stands_by(*races)


def test_an_entry_that_stays_in_its_index_decides_nothing():
    assert stands_by((1, LOST), (2, LOST), (3, [expiry.FOREIGN]))
    assert not stands_by((1, LOST), (2, [expiry.STALE]))


class Partition:
    def __init__(self):
        self.wakes = []
        self.wake_in = self.wakes.append


async def test_one_that_stands_by_checks_deadlines_one_by_one_and_catches_up_once_it_wins():
    turns, partitions = Turns(), [Partition() for _ in range(3)]
    first, second, third = partitions
    assert not turns.puts_off(first)
    turns.learn([Entry(1, b"a"), Entry(1, b"b")], LOST * 2)
    assert all(turns.puts_off(each) for each in partitions)
    assert (set(first.wakes), second.wakes, third.wakes) == ({0.1}, [], [])
    assert not turns.puts_off(first)
    assert (second.wakes, third.wakes) == ([0.2], [])
    turns.learn([Entry(2, b"id")], WON)
    assert (second.wakes, third.wakes) == ([0.2, 0], [0])
    turns.learn([Entry(3, b"a"), Entry(3, b"b")], LOST * 2)
    assert (turns.puts_off(third), third.wakes) == (True, [0, 0.1])


def test_a_sweeper_whose_rival_has_stopped_takes_over_without_a_tick(server, monkeypatch):
    lost, real_read = [Execution(0, timeout_at=PAST) for _ in range(2)], expiry.pre_read
    later = [Execution(n, timeout_at=now_ms() + 700) for n in range(4)]
    server.pipe([config_hash(4), *storing([*lost, *later])])

    def pre_read(*arguments):
        server.pipe([("ZREM", it.index("suspension_timeout"), it.id) for it in lost])
        return real_read(*arguments)

    monkeypatch.setattr(expiry, "pre_read", pre_read)
    sizes = [("ZCARD", it.index("suspension_timeout")) for it in later]
    with running(server, ffscan.SuspensionTimeoutScanner(interval=3600)):
        wait_until(lambda: not any(server.pipe(sizes)), "all timeouts")
    assert all(server.call("HGET", it.key("core"), "completed_at") for it in later)


def test_the_pause_ends_soon_after_the_rival_has():
    assert after(*[LOST] * 30, *[WON] * 4).pause == 0


def test_a_fault_lets_the_whole_queue_find_out_about_the_node():
    assert after(LOST, [EntryResult.from_error(ffscan.NodeError("silent"))]).width == MAX_WIDTH


async def test_a_loser_waits_before_its_next_batch_and_a_winner_does_not(autojump_clock):
    turns, times = Turns(), []
    for score, results in enumerate([WON, LOST, LOST, LOST]):
        async with turns.take(1):
            times.append(trio.current_time())
            turns.learn([Entry(score, b"id")], results)
    assert times[0] == times[2] < times[3]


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
