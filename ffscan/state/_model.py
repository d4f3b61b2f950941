"""A scan's progress, as a value."""

import attrs

from ffscan._errors import ConfigError
from ffscan.state._filter import KeyFilter, Patterns
from ffscan.state._slots import ALL_SLOTS, NO_SLOTS, SLOT_COUNT, Slots, SlotSet
from ffscan.state._topology import Assumption, Node

UNSHARDED = (0, 1)
"""The shard of a scan that is not split."""


@attrs.frozen(kw_only=True)
class Replica:
    """The replica that serves a pass's pages."""

    id: str
    process: str


@attrs.frozen(kw_only=True)
class Doubt:
    """Pages that were read after keys had left their node, and before a survey saw where to.

    If the node has received none since, those keys are still away, and a survey finds their mark.
    """

    slots: SlotSet
    arrivals: int
    """The node's count at the first of these pages."""
    first: str
    last: str
    """The cursors that the first and the last of them were asked with."""


@attrs.frozen(kw_only=True)
class Pass:
    """One SCAN iteration over one primary's slots."""

    node: str
    process: str
    epoch: int
    slots: SlotSet
    """Slots that were held at every page so far, and that the cursor has yet to finish."""
    cursor: str = "0"
    read: SlotSet = NO_SLOTS
    """Slots that the cursor has finished. The next survey credits them, or drops them."""
    shard: frozenset[str] = frozenset()
    """The node and its replicas when the pass began. A failover among them undoes no reading."""
    slot_cursors: bool = False
    """Whether its reader's version suggests slot order, and no page has contradicted that."""
    landmarks: frozenset[int] | None = None
    """The evidence for that order so far. None if this pass does not collect any."""
    replica: Replica | None = None
    sent: int = 0
    """The node's count at the latest survey, which has accounted for all keys sent until then."""
    doubt: Doubt | None = None
    repeats: int = 0
    """How often in a row it has been sent back to repeat pages that were in doubt."""
    pages: int = attrs.field(default=0, eq=False)
    earlier_cursor: str = attrs.field(default="0", eq=False)
    """The cursor from when `pages` was last a power of two. A cycle comes back to it."""

    @property
    def in_slot_order(self) -> bool:
        """Whether its own pages have shown that the cursor visits slots in rising order."""
        return self.slot_cursors and len(self.landmarks or ()) >= 2


@attrs.frozen(kw_only=True)
class Origin:
    """Which deployment a state belongs to."""

    cluster: bool
    db: int
    ids: frozenset[str]
    """The first digits of each node id or, on a standalone server, of its `run_id`."""


@attrs.frozen(kw_only=True)
class Work:
    """What a job that looks keys up, or changes them, must keep beside its scan."""

    since: tuple[Node, ...]
    """The primaries at the latest review, each with the slots that it had alone."""
    writes: bool
    gone: SlotSet = NO_SLOTS
    """The slots in which a key has seemed gone since then."""
    roamed: SlotSet = NO_SLOTS
    """The slots that were not always still before then."""
    has_same_primaries: bool = True
    """Whether every review has found the primaries with which the job began."""
    is_done: bool = False
    """Whether the latest review has left nothing to do."""
    place: int = 0
    """A checksum of the job's URL, by which a standalone server is known after a restart."""
    listed: str = ""
    """A digest of the job's keys, if they come from a list and not from a scan."""


@attrs.frozen(kw_only=True)
class ScanState:
    """Everything that a scan has done, and all that is needed to go on with it.

    Save a page's state after you have handled its keys, never before.
    """

    filter: KeyFilter = attrs.field(factory=KeyFilter)
    slots: Slots = attrs.field(factory=Slots)
    passes: tuple[Pass, ...] = ()
    dropped: SlotSet = NO_SLOTS
    """Slots that fell out of a pass. They are listed whole, because they may move again."""
    oversized: SlotSet = NO_SLOTS
    """Slots that cannot be listed whole: they have too many keys, or the server refuses."""
    replica_slots: SlotSet = NO_SLOTS
    """Slots that may be read from a replica: none unless asked for, and none that were doubted."""
    trust_cursors: bool = True
    """False once a page has contradicted a slot order that earlier pages had shown."""
    survey_due: bool = False
    origin: Origin | None = None
    shard: tuple[int, int] = UNSHARDED
    """Which of how many equal ranges of slots this scan covers."""
    work: Work | None = None
    """None for a plain scan."""
    assumed: frozenset[Assumption] = frozenset()

    @classmethod
    def start(
        cls,
        *,
        match: Patterns = None,
        exclude: Patterns = None,
        type: str | None = None,
        shard: tuple[int, int] | None = None,
    ) -> "ScanState":
        """A scan that has done nothing yet. Slots that cannot hold a match have credit already.

        `match` is a glob or several, and `type` a type's name; None takes every key. No key that
        fits a glob in `exclude` is taken.

        With `shard=(i, n)` it covers the i-th of n equal ranges of slots, counted from 0, and the
        other slots have credit too. Raises `ConfigError` for a shard that does not exist, a type
        that is a slip of a well-known one, or a class that opens with `!`, as in `[!k]`.
        """
        wanted = KeyFilter(match, type, exclude=exclude)
        if shard is None:
            shard = UNSHARDED
        scope = wanted.slots & slots_of_shard(shard)
        return cls(filter=wanted, slots=Slots(done=ALL_SLOTS - scope), shard=(shard[0], shard[1]))

    @classmethod
    def from_token(cls, token: str) -> "ScanState":
        """Undo `to_token`. Raises `TokenError`, with the reason, for anything else."""
        from ffscan.state._token import decode

        return decode(token)

    def to_token(self) -> str:
        """This state as URL-safe text. It holds the filter, but no address and no credential."""
        from ffscan.state._token import encode

        return encode(self)

    def pass_on(self, node: str) -> Pass | None:
        """The pass over the primary with this id, if one is under way."""
        return next((each for each in self.passes if each.node == node), None)

    def without(self, slots: SlotSet) -> "ScanState":
        """This state with no progress in these slots, so that they are delivered again, whole."""
        slots &= self.scope
        passes = tuple(
            attrs.evolve(each, slots=each.slots - slots, read=each.read - slots)
            for each in self.passes
        )
        return attrs.evolve(self, slots=Slots(self.slots.done - slots, self.gaps), passes=passes)

    @property
    def scope(self) -> SlotSet:
        """The slots of its shard that can hold a match."""
        return self.filter.slots & slots_of_shard(self.shard)

    @property
    def in_passes(self) -> SlotSet:
        """The slots that some pass is reading, or has read and awaits credit for."""
        return SlotSet.union(each.slots | each.read for each in self.passes)

    @property
    def remaining(self) -> SlotSet:
        """The slots that have no credit and were not skipped."""
        return self.slots.remaining

    @property
    def gaps(self) -> SlotSet:
        """The slots that were skipped. Resuming from this state tries them again."""
        return self.slots.skipped

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to do. There may be `gaps`."""
        return not self.remaining and (self.work is None or self.work.is_done)

    @property
    def complete(self) -> bool:
        """Whether every slot has credit."""
        return self.finished and not self.gaps

    @property
    def progress(self) -> float:
        """An estimate of the share of the work that is behind, from 0 to 1."""
        ahead = float(len(self.remaining))
        for each in self.passes:
            ahead -= len(each.read) + _behind_cursor(each)
        return 1 - ahead / len(self.scope) if self.scope else 1.0


def slots_of_shard(shard: tuple[int, int]) -> SlotSet:
    """One range of slots. A range, so that a shard reads few nodes and skips much of each."""
    match shard:
        case (int(index), int(count)) if 0 <= index < count <= SLOT_COUNT:
            return SlotSet.span(SLOT_COUNT * index // count, SLOT_COUNT * (index + 1) // count)
    raise ConfigError(
        f"shard must be (I, N), with I from 0 to N - 1 and N at most {SLOT_COUNT:,}, not {shard!r}"
    )


def _behind_cursor(each: Pass) -> float:
    """An estimate of how many of a pass's unfinished slots its cursor has dealt with."""
    if not each.cursor.isdecimal() or len(each.cursor) > 20:
        return 0.0
    if not each.slot_cursors:
        return _share_of_table(int(each.cursor)) * len(each.slots)
    position, slot = divmod(int(each.cursor), SLOT_COUNT)
    passed = len(each.slots & SlotSet.span(0, slot))
    return passed + _share_of_table(position) if slot in each.slots else passed


def _share_of_table(position: int) -> float:
    """Servers walk a hash table by counting with the cursor's bits reversed."""
    return int(f"{position % 2**32:032b}"[::-1], 2) / 2**32
