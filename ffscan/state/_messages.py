"""What the pure core asks of the servers (requests), and what it is told (observations).

Each request has a `queue`. Requests of different queues may be under way at the same time, and
those of one queue go one after another.
"""

from collections.abc import Mapping, Sequence

import attrs

from ffscan._errors import ServerError
from ffscan.state._model import Doubt, Pass, ScanState
from ffscan.state._slots import NO_SLOTS, SlotSet
from ffscan.state._topology import Node, Topology


@attrs.frozen
class Survey:
    """Ask every node about itself. Take one survey at a time; an extra one never does harm.

    If there is more than one, ask them all again, and join the rounds with `join_rounds`.
    """

    confirms: SlotSet = NO_SLOTS
    """What had been read when the survey was requested. It can vouch for nothing later."""
    doubts: frozenset[Doubt] = frozenset()
    """Likewise, the doubts that it can lay to rest."""

    @property
    def queue(self) -> str:
        return "Survey"

    @classmethod
    def of(cls, state: ScanState) -> "Survey":
        """The survey to ask for in `state`. Make it before the first node is asked."""
        return cls(
            SlotSet.union(each.read for each in state.passes),
            frozenset(each.doubt for each in state.passes if each.doubt),
        )


@attrs.frozen
class ScanPage:
    """Send SCAN with `of.cursor` to `node`, and ask it about itself in the same transaction.

    With a `replica`, do that there instead, and ask `node` about itself before and after.
    """

    of: Pass
    node: Node
    replica: Node | None = None

    @property
    def queue(self) -> str:
        return f"ScanPage {self.node.id}"


@attrs.frozen
class ReadSlots:
    """List some of `slots` whole: on all `others`, on their owner `node`, and on `others` again."""

    slots: SlotSet
    node: Node
    others: tuple[Node, ...]

    @property
    def queue(self) -> str:
        return f"ReadSlots {self.node.id}"


Request = Survey | ScanPage | ReadSlots


@attrs.frozen
class Surveyed:
    """The answer to a `Survey`."""

    request: Survey
    topology: Topology
    took: float = 0.0
    """How many seconds it took. Slow surveys are taken less often."""


@attrs.frozen
class PageScanned:
    """The answer to a `ScanPage`: SCAN's `cursor` and `keys`, and who vouches for them."""

    request: ScanPage
    witness: Node
    """What the primary said of itself with this page, or on both sides of it."""
    cursor: str
    keys: list[bytes]
    replica: Node | None = None
    """What the replica said of itself, if one served the page."""
    sample: Sequence[bytes] = ()
    """The keys of a small SCAN from the same cursor, with no filter. It may prove slot order."""


@attrs.frozen
class Listing:
    """CLUSTER GETKEYSINSLOT for several slots on one node, and its word in that transaction."""

    witness: Node
    keys: Mapping[int, Sequence[bytes]]
    primaries: frozenset[str] = frozenset()
    """The ids of the primaries that it knows of, and does not know to be dead."""


@attrs.frozen
class SlotsRead:
    """The answer to a `ReadSlots`."""

    request: ReadSlots
    listings: Sequence[Listing]
    """In the order that `ReadSlots` gives, and all of the same slots. May be empty."""
    types: Mapping[bytes, str] = attrs.field(factory=dict)
    """Replies to TYPE, where there was one. `none` means that no listing node had the key."""
    oversized: SlotSet = NO_SLOTS
    """Slots that cannot be listed: they have too many keys, or the server refuses."""
    afterwards: Sequence[Node] = ()
    """What nodes said of themselves after the listings and after their replies to TYPE."""


@attrs.frozen
class Failed:
    """The request got no usable answer."""

    request: Request
    error: ServerError | None = None
    """Why. The scan waits out a `NodeError` other than an `AccessError`, and stops at any other."""


@attrs.frozen
class Abandoned:
    """The caller gives up on all that remains, which becomes the scan's gaps."""


Observation = Surveyed | PageScanned | SlotsRead | Failed | Abandoned
