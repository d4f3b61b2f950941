"""Walking one key's members, and why that misses none. `_rule.py` judges the evidence.

HSCAN, SSCAN and ZSCAN keep nothing on the server. A cursor is a place in the order of the members'
hashes, and the seed of that hash belongs to the process. So a member is returned if it is in the
key at every page of one iteration on one process, whatever becomes of the key between pages.

1. Each page comes with a witness and the key's type, from the same transaction. It counts only
   if the process is the one that issued the cursor, is a serving primary, and has the key. Where
   there is no transaction, the node must have the key both before the page and after it.
2. Each process has a cursor of its own. A key that moves is walked from 0 in its new place, and
   one that comes back goes on where it was.
3. A node can be wrong about itself: it may have been deposed. So a survey of all nodes chooses
   where to read, and the last page is held back until another survey agrees with that choice.
4. A key moves whole, so it is on its slot's owner or on a node that is importing that slot. It is
   absent only if the owner, the importers and the owner again all lack it, and the surveys before
   and after show that it cannot have gone back and forth in between.

Time is an argument, in seconds on any clock that does not run backwards.
"""

from typing import Any, NamedTuple

import attrs

from ffscan._errors import (
    AccessError,
    NodeError,
    ScanError,
    ServerError,
    StallError,
    UncoveredSlotsError,
)
from ffscan._text import printable
from ffscan.state import _rule
from ffscan.state._member_state import MemberState
from ffscan.state._model import ScanState
from ffscan.state._resume import origin_of, reopen
from ffscan.state._topology import SOCKET_MARK, Node, Topology

SCAN_COMMANDS = {"hash": "HSCAN", "set": "SSCAN", "zset": "ZSCAN"}
_MAX_CURSORS = 16
_MAX_SOCKETS = 5
_MAX_BEGINNINGS = 10


@attrs.frozen
class Read:
    """A node's answer: the key's type and, if that was known before, a page."""

    witness: Node
    type: str
    cursor: str = "0"
    items: list[bytes] = attrs.field(factory=list)


@attrs.frozen
class NotHere:
    """The node does not have the key."""


Answer = Topology | Read | NotHere | ServerError


@attrs.frozen(kw_only=True)
class Walk:
    """A running walk: its state, and what it remembers beside that and does not save."""

    state: MemberState
    patience: float
    places: tuple[Node, ...] = ()
    """Where to ask for the key, in order. With none, a survey is next."""
    search: Topology | None = None
    """The latest survey, for as long as every node asked since has lacked the key."""
    last_page: Read | None = None
    """The page that ended an iteration, until a survey confirms it."""
    checked: bool = False
    """Whether a survey has shown that the state belongs here."""
    waiting_since: float | None = None
    misses: int = 0
    """How many tries in a row have come to nothing."""
    beginnings: tuple[float, ...] = ()
    """When each iteration of this run began."""
    pages: int = 0
    earlier: tuple[str, str] | None = None
    """The process and cursor from when `pages` was last a power of two. A cycle comes back."""

    @property
    def finished(self) -> bool:
        return self.checked and self.state.finished

    @property
    def should_pause(self) -> bool:
        """Whether to back off now. A search does not: the shorter it is, the likelier it counts."""
        return self.misses > 0 and not self.places and self.search is None

    def waiting(self, now: float) -> "Walk":
        """This walk, once the caller waits for a page. Asking again does not restart the wait."""
        return self if self.waiting_since is not None else attrs.evolve(self, waiting_since=now)

    def after_error(self) -> "Walk":
        """This walk with all its patience again, for a caller that goes on after an error."""
        return Walk(state=self.state, patience=self.patience)


class Turn(NamedTuple):
    walk: Walk
    items: list[bytes] | None = None
    """What to deliver before `walk.state` is saved. None if there is no page."""


def turn(walk: Walk, answer: Answer, now: float) -> Turn:
    """Apply the answer of `walk.places[0]` or, if there are no places, of a survey.

    Raises:
        TokenError: The state belongs to another cluster or database.
        UncoveredSlotsError: Patience has run out, and nobody serves the key's slot.
        StallError: Patience has run out otherwise, or the walk would never end.
        ScanError: The key has a wrong type, or a command failed in a way that waiting cannot cure.
    """
    match answer:
        case Topology():
            return _after_survey(_meet(walk, answer), answer, now)
        case NotHere() | Read(type="none"):
            return Turn(attrs.evolve(walk, places=walk.places[1:]))
        case Read():
            return _after_read(walk, answer, now)
        case _:
            return _after_failure(walk, answer, now)


def _meet(walk: Walk, topology: Topology) -> Walk:
    """Check where the state is from, and forget the cursors of primaries that have stepped down."""
    state = walk.state
    if reopen(ScanState(origin=state.origin), topology).origin is None:
        state = attrs.evolve(state, finished=False)  # It may be another standalone server.
    replicas = {node.process for node in topology.nodes if node.follows is not None}
    cursors = tuple(each for each in state.cursors if each[0] not in replicas)
    state = attrs.evolve(state, cursors=cursors, origin=origin_of(topology))
    return attrs.evolve(walk, state=state, checked=True)


def _after_survey(walk: Walk, topology: Topology, now: float) -> Turn:
    slot = walk.state.remaining
    if not slot:
        return Turn(walk)
    places = _rule.places(slot, topology)
    if not places:
        return _wait_for_owner(walk, topology, now)
    last_page, search = walk.last_page, walk.search
    walk = attrs.evolve(walk, places=places, search=topology, last_page=None)
    if last_page:
        if any(node.process == last_page.witness.process for node in places):
            return _finish(walk, last_page.items)
        return _miss(walk, now, "the key keeps moving")
    if search:
        if _rule.shows_absence(slot, search, topology):
            return _finish(walk, [])
        trouble = "its slot is half migrated and one side is silent, or keys keep moving"
        return _miss(_lost(walk), now, trouble)
    return Turn(walk)


def _after_read(walk: Walk, read: Read, now: float) -> Turn:
    state, node = walk.state, walk.places[0]
    if not (_rule.is_same_reign(node, read.witness) and read.witness.ok):
        return _miss(_lost(walk), now, f"{node.address} keeps changing, or is cut off")
    if read.type not in SCAN_COMMANDS:
        raise _error(ScanError, state, f"it is a {read.type}; give a hash, a set or a sorted set")
    walk = attrs.evolve(walk, places=(node,), search=None)
    if state.type is None:
        return Turn(attrs.evolve(walk, state=attrs.evolve(state, type=read.type)))
    if read.cursor == "0":
        return Turn(attrs.evolve(walk, places=(), last_page=read, misses=0))

    sent, bookmark = state.cursor_on(node.process), (node.process, read.cursor)
    if read.cursor == sent or bookmark == walk.earlier:
        raise _error(
            StallError,
            state,
            f"{node.address} answers with a cursor that it was given, so the walk would never "
            "end; if that is a proxy, connect to the server behind it",
        )
    if sent == "0":
        walk = _count_beginning(walk, node, now)
    others = [each for each in state.cursors if each[0] != node.process]
    pages = walk.pages + 1
    walk = attrs.evolve(
        walk,
        state=attrs.evolve(state, cursors=(*others, bookmark)[-_MAX_CURSORS:]),
        pages=pages,
        earlier=bookmark if pages.bit_count() == 1 else walk.earlier,
        misses=0,
        waiting_since=None,
    )
    return Turn(walk, read.items)


def _count_beginning(walk: Walk, node: Node, now: float) -> Walk:
    """An iteration that is begun anew time after time would look like progress."""
    count = len(walk.beginnings)
    if count >= _MAX_SOCKETS and node.process.startswith(SOCKET_MARK):
        raise _error(
            StallError,
            walk.state,
            f"the connection to {node.address} keeps being lost, and without INFO a cursor "
            "cannot outlive it; grant +info, or raise the server's timeout",
        )
    if count >= _MAX_BEGINNINGS and now - walk.beginnings[0] >= walk.patience:
        raise _error(
            StallError,
            walk.state,
            f"it had to start over {count} times, because the key keeps moving or its server "
            "keeps restarting. Resume when that is over",
        )
    return attrs.evolve(walk, beginnings=(*walk.beginnings, now))


def _after_failure(walk: Walk, error: ServerError, now: float) -> Turn:
    state = walk.state
    if error.code == "WRONGTYPE":
        problem = f"it is no longer a {state.type}, so it was replaced; start a new walk"
        raise _error(ScanError, state, problem) from error
    if isinstance(error, AccessError) or not isinstance(error, NodeError):
        raise _error(ScanError, state, str(error)) from error
    return _miss(_lost(walk), now, str(error))


def _wait_for_owner(walk: Walk, topology: Topology, now: float) -> Turn:
    slot, walk = walk.state.remaining, _lost(walk)
    if slot & _rule.disputed(topology):
        return _miss(walk, now, f"the cluster has not settled who owns slot {slot}")
    if slot & topology.claimed:
        return _miss(walk, now, "its node reports that the cluster is down")
    cause = next((each.reason for each in topology.absent if each.slots & slot), "unassigned")
    trouble = f"no reachable primary serves slot {slot} ({cause})"
    return _miss(walk, now, trouble, UncoveredSlotsError)


def _lost(walk: Walk) -> Walk:
    """The walk with no idea of where the key is."""
    return attrs.evolve(walk, places=(), search=None)


def _miss(walk: Walk, now: float, trouble: str, kind: type[ScanError] = StallError) -> Turn:
    walk = walk.waiting(now)
    assert walk.waiting_since is not None
    waited = now - walk.waiting_since
    if waited >= walk.patience:
        problem = f"no progress for {waited:.0f} s: {trouble}. Resume when that is over"
        raise _error(kind, walk.state, problem)
    return Turn(attrs.evolve(walk, misses=walk.misses + 1))


def _finish(walk: Walk, items: list[bytes]) -> Turn:
    state = attrs.evolve(walk.state, cursors=(), finished=True)
    return Turn(attrs.evolve(walk, state=state), items)


def _error(kind: type[ScanError], state: Any, problem: str) -> ScanError:
    """`state` is a `MemberState`, where the errors of a scan of keys have a `ScanState`."""
    return kind(f"cannot walk {printable(state.key[:200])}: {problem}", state)
