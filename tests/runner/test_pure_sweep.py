"""The sweep's transitions, called directly."""

from hypothesis import given
from hypothesis import strategies as st

from ffscan._deadlines.sweep import advance, begin, is_resting, left_behind, ours_among, seek
from ffscan.deadlines import Due, Entry, EntryResult, EntryStatus, Sweep

ENTRY = Entry(1, b"a")
STUCK = (EntryStatus.FAILED, EntryStatus.EARLY)
ENDED = list(EntryStatus)
statuses = st.lists(st.sampled_from(ENDED), min_size=1, max_size=30)
sizes = st.integers(1, 8)


def steps(sweep, statuses, batch):
    """The sweep after each batch, with the number of entries dealt with. Entry i has score i."""
    sweep, rank = begin(sweep, 1, 1000), 0
    for start in range(0, len(statuses), batch):
        end = min(start + batch, len(statuses))
        entries = [Entry(i, b"%d" % i) for i in range(start, end)]
        due = Due(entries, 1000, last=end == len(statuses), rank=rank)
        sweep = advance(sweep, due, [EntryResult("", each) for each in statuses[start:end]], 1, 0)
        rank = sweep.rank
        yield sweep, end


def after(*statuses):
    """The sweep after `ENTRY` has had one status in each of the cycles from 1."""
    sweep = Sweep()
    for cycle, status in enumerate(statuses, 1):
        due = Due([ENTRY], 1000, last=True)
        sweep = advance(begin(sweep, cycle, 1000), due, [EntryResult("", status)], cycle, 0)
    return sweep


@given(statuses, sizes)
def test_the_position_is_the_last_entry_and_the_rank_counts_what_stayed(statuses, batch):
    *under_way, (finished, _) = steps(Sweep(), statuses, batch)
    for sweep, end in under_way:
        assert sweep.after.score == end - 1
        assert sweep.rank == end - statuses[:end].count(EntryStatus.DONE)
    assert (finished.cutoff_ms, finished.after, finished.rank) == (None, None, 0)


@given(statuses, statuses, sizes)
def test_a_finished_sweep_accounts_for_exactly_what_it_left(earlier, later, batch):
    *_, (first, _) = steps(Sweep(), earlier, batch)
    *_, (second, _) = steps(first, later, batch)
    left = [i for i, s in enumerate(later) if s not in (EntryStatus.DONE, EntryStatus.FOREIGN)]
    was_stuck = {i for i, status in enumerate(earlier) if status in STUCK}
    assert left_behind(second) == len(left)
    assert second.oldest_left == min(left, default=None)
    assert set(second.tracked) == {b"%d" % i for i in left if later[i] in STUCK or i in was_stuck}


def test_three_failures_bring_ten_cycles_of_rest():
    sweep = after(*[EntryStatus.FAILED] * 3)
    assert [cycle for cycle in range(4, 20) if is_resting(sweep, ENTRY, cycle)] == [*range(4, 14)]


def test_a_new_score_ends_a_rest():
    assert not is_resting(after(*[EntryStatus.FAILED] * 3), Entry(2, ENTRY.member), 4)


def test_waiting_neither_counts_as_a_failure_nor_forgives_one():
    failed, waiting = EntryStatus.FAILED, EntryStatus.WAITING
    assert not is_resting(after(failed, failed, waiting), ENTRY, 4)
    assert is_resting(after(failed, failed, waiting, failed), ENTRY, 5)


def test_an_early_entry_never_rests():
    assert not is_resting(after(*[EntryStatus.EARLY] * 3), ENTRY, 4)


def test_a_mixed_backlog_is_estimated_from_the_share_that_was_ours():
    mixed = Due([], 0, last=False, mixed=True)
    assert ours_among(Sweep(seen=10, foreign=8), mixed, 100) == 20
    assert ours_among(Sweep(), mixed, 100) == 0
    assert ours_among(Sweep(), Due([], 0, last=False), 100) == 100


@given(st.sets(st.integers(0, 30)), st.integers(0, 35), st.integers(2, 8), st.integers(-1, 31))
def test_a_page_that_seek_accepts_starts_with_the_next_entry(scores, rank, size, position):
    entries, last = [Entry(score, b"") for score in sorted(scores)], Entry(position, b"")
    rows = entries[rank : rank + size]
    ahead = [each for each in entries if each > last]
    side = seek(rank, rows, size, last)
    if side == 0:
        assert [row for row in rows if row > last][:1] == ahead[:1]
    elif side > 0:
        assert rank >= len(entries) - len(ahead)
    else:
        assert rank + size <= len(entries) - len(ahead)
