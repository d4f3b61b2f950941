"""The bound on what was counted twice, for each way in which a scan repeats itself."""

import attrs
import pytest

from ffscan._jobs.stats.tally import Tally
from ffscan._keyspace.facts import Facts
from ffscan.state import ALL_SLOTS, Pass, ScanState
from ffscan.state._model import Doubt

FIRST = Pass(node="a", process="p", epoch=1, slots=ALL_SLOTS, cursor="5", pages=1)
SECOND = attrs.evolve(FIRST, cursor="9", pages=2)
THIRD = attrs.evolve(FIRST, cursor="9", pages=3)
IN_DOUBT = attrs.evolve(SECOND, doubt=Doubt(slots=ALL_SLOTS, arrivals=0, first="5", last="5"))
RESTARTED = attrs.evolve(FIRST, process="q")
LISTED = None

CASES = {
    "one pass": ([(FIRST, "ab"), (SECOND, "cd")], 0),
    "a restart": ([(FIRST, "ab"), (RESTARTED, "ba"), (attrs.evolve(SECOND, process="q"), "c")], 2),
    "a new pass that looks like the old one": ([(FIRST, "ab"), (FIRST, "ab"), (SECOND, "c")], 2),
    "a repeated page": ([(FIRST, "ab"), (IN_DOUBT, "cde"), (THIRD, "cde")], 3),
    "a slot that is dropped and listed": ([(FIRST, "ab"), (LISTED, "abcd")], 2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_bound_is_what_was_repeated(case):
    pages, repeated = CASES[case]
    tally = Tally(top=1, cluster=True)
    tally.begin(0, ScanState.start(), {})
    for current, names in pages:
        keys = [b"{tag}" + name.encode() for name in names]
        tally.add(
            Facts(keys, sizes=[10] * len(keys)), ScanState(passes=(current,) if current else ())
        )
    stats = tally.result(["node"] * len(ALL_SLOTS), [])
    assert stats.overcount_keys == repeated
    assert stats.overcount_bytes == 10 * repeated
