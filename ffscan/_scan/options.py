"""How a scan is tuned."""

from typing import Literal, TypedDict

import attrs

from ffscan import _checks
from ffscan._io.client import PATIENCE
from ffscan.state import Pass

DEFAULT_COUNT = 8000
"""A page of this size holds a server for a millisecond or two."""
_NODES_PER_COUNT = 100
"""The witness grows with the cluster, so the default page does too: one more per so many nodes."""
_FIRST_COUNT = 500
"""Until a pass has shown slot order, each of its keys must be hashed. So it begins small."""
_PAGES_IN_A_RUN = 32
_KEYS_IN_A_RUN = 32_000
_KEYS_IN_ALL_RUNS = 200_000
_RAMP = 1000
"""A run grows by one page for each so many keys, so a short scan reads no further ahead."""


class Tuning(TypedDict, total=False):
    """The keyword arguments of `Options`, for signatures."""

    count: int | None
    allow_non_covered_slots: bool
    read_from: Literal["primary", "replica"]
    patience: float


@attrs.frozen(kw_only=True)
class Options:
    count: int | None = _checks.field(_checks.whole(1, 1_000_000), None)
    allow_non_covered_slots: bool = _checks.field(_checks.flag, False)
    read_from: str = _checks.field(_checks.one_of("primary", "replica"), "primary")
    patience: float = _checks.field(_checks.seconds, PATIENCE)
    rate: float | None = _checks.field(_checks.per_second, None)

    def page_size(self, nodes: int, current: Pass) -> int:
        if not self.count and current.slot_cursors and current.cursor == "0":
            return _FIRST_COUNT
        return self.count or DEFAULT_COUNT * max(1, nodes // _NODES_PER_COUNT)

    def run_length(self, streak: int, nodes: int) -> int:
        """How many pages to read in one trip to a thread, after so many good ones in a row.

        The trip and its witness cost more than a small page. Memory sets the limit.
        """
        if self.rate:
            return 1
        count = self.count or DEFAULT_COUNT
        room = min(_KEYS_IN_A_RUN, _KEYS_IN_ALL_RUNS // nodes) // count
        return max(1, min(_PAGES_IN_A_RUN, room, 1 + streak * count // _RAMP))
