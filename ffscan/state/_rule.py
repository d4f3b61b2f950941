"""What can have happened between two readings. All credit, in every job, is granted here.

A node's *word* is what it says of itself at one moment, and a *survey* has the word of every node.
Nothing is known about the time between two words but what they show. So each function here gives
the slots for which the evidence is enough, and whatever it leaves out is read again.

It all rests on one fact. A key that is on a node at two moments can have been elsewhere in between
only if it has both left and come back. Nodes count the keys that they send and receive, and need a
new epoch to take back a whole slot. So if a node had all of a slot's keys and nothing has left it,
or has them all and nothing has come, then it had them all the while.

- A **page** of SCAN comes with its node's word, its *witness*. It counts for the slots that the
  node held, if nothing had left since the survey before it or nothing came until the survey after.
- A **listing** of a slot that moves asks every other primary, then the owner, then the others
  again. A key that the owner lacks just then is on another node, and shows in one of that node's
  two listings unless it both came and left in between.
- A **job** looks keys up and changes them with ordinary commands. A key that is found gives a true
  answer. One that seems gone may be away, unless its slot was *still* between two surveys. A write
  lasts as long as the primary that took it.
- A **member walk** finds its key in the same transaction as each page. It needs the rule only to
  call a key absent.

`tests/exhaustive` checks all this within bounds. Its `clauses.toml` gives, for most clauses, a
history that goes wrong without it, and says what each of the others is for.
"""

import enum
from collections.abc import Sequence

import attrs

from ffscan.state._messages import PageScanned, SlotsRead
from ffscan.state._model import Doubt, Pass, Work
from ffscan.state._slots import ALL_SLOTS, NO_SLOTS, SlotSet
from ffscan.state._topology import Node, Topology

# What two words of one node show


def is_same_reign(before: Node, after: Node) -> bool:
    """Whether one process has been the primary throughout. A promotion begins a new stream."""
    return (
        before.process == after.process
        and before.stream == after.stream
        and before.follows is None
        and after.follows is None
    )


def nothing_left(before: Node, after: Node) -> bool:
    """Whether no key has left by itself. A slot that leaves in one step is no longer owned."""
    return is_same_reign(before, after) and before.sent == after.sent and before.sent >= 0


def nothing_came(before: Node, after: Node) -> bool:
    return is_same_reign(before, after) and before.arrivals == after.arrivals


def no_slot_came_back(before: Node, after: Node) -> bool:
    """Whether a slot that it owns in both words was its own throughout. Epochs outlast restarts."""
    return before.epoch == after.epoch


def nothing_passed(before: Node, after: Node) -> bool:
    """Whether no key has both left and come, in either order."""
    return nothing_came(before, after) or (
        nothing_left(before, after) and no_slot_came_back(before, after)
    )


def nothing_happened(before: Node, after: Node) -> bool:
    """Whether the word was the same all the while. Any change raises a count, if it shows them."""
    return before == after and before.setslots is not None


def between(before: Node, after: Node) -> Node:
    """The word for something that was read between these two, and not in one transaction."""
    return attrs.evolve(
        after,
        ok=before.ok and after.ok and no_slot_came_back(before, after),
        owned=before.owned & after.owned,
        migrating=before.migrating | after.migrating,
        importing=before.importing | after.importing,
        offset=before.offset,
        received=before.received,
    )


# What a survey shows


def needs_second_round(first: Topology) -> bool:
    """Whether keys can have moved between one answer and the next.

    Counts of zero do not rule that out, since a restart clears them.
    """
    return len(first.nodes) + len(first.absent) > 1


def join_rounds(first: Topology, second: Topology) -> Topology:
    """Two rounds of questions as one survey, in which the answers have an order.

    Each node's `sent` is from before a look at all marks, and its `received` from after one.
    """

    def joined(node: Node) -> Node:
        was = first.by_id.get(node.id)
        if was is None or not is_same_reign(was, node):
            return attrs.evolve(node, sent=-1)
        return attrs.evolve(node, sent=was.sent)

    nodes = [joined(node) for node in second.nodes]
    marks = {node.id: node.marked for node in second.primaries}
    lost = SlotSet.union(node.marked - marks.get(node.id, NO_SLOTS) for node in first.primaries)
    return attrs.evolve(second, nodes=nodes, lost_marks=lost)


def disputed(survey: Topology) -> SlotSet:
    """The slots that cannot be read until the cluster settles.

    A primary serves the slot, and another has a claim to it that is no older, whether that one is
    healthy, cut off or silent. Or a replica has a mark on it, and the primary behind it is silent.
    """
    found = NO_SLOTS
    for node in survey.nodes:
        if node.serving:
            others = [(each.epoch, each.owned) for each in survey.primaries if each is not node]
            claims = (slots for epoch, slots in (*others, *survey.hearsay) if epoch >= node.epoch)
            found |= node.owned & SlotSet.union(claims)
        elif node.follows is not None and node.follows not in survey.by_id:
            found |= node.marked
    return found


def astray(survey: Topology) -> SlotSet:
    """The slots whose keys are leaving for a primary that does not say so, or is silent."""
    importing = SlotSet.union(node.importing for node in survey.primaries)
    leaving = SlotSet.union(node.migrating & node.owned for node in survey.primaries)
    heard = {node.id for node in survey.primaries}
    targets = (each for node in survey.primaries for each in node.targets)
    unheard = SlotSet.of(slot for slot, target in targets if target not in heard)
    return (leaving - (importing - unheard)) | survey.lost_marks


def alone(survey: Topology) -> dict[str, SlotSet]:
    """For each primary's id, the slots that have all their keys there."""
    elsewhere = survey.open | disputed(survey)
    return {node.id: node.held - elsewhere for node in survey.primaries}


# Pages


class EpochCheck(enum.Enum):
    UNCHANGED = enum.auto()
    """The pass may go on. This proves nothing about slots: the witness decides those."""
    SURVEY = enum.auto()
    """The cluster was reconfigured. The pass may go on, and a survey is due."""
    VOID = enum.auto()
    """The cursor is worthless: another process answers, or the node is no longer a primary."""


def check_epoch(current: Pass, node: Node) -> EpochCheck:
    """Compare what a pass recorded of its node with what that node says now."""
    if node.process == current.process and node.follows is None:
        return EpochCheck.UNCHANGED if node.epoch == current.epoch else EpochCheck.SURVEY
    return EpochCheck.VOID


def is_as_surveyed(page: PageScanned) -> bool:
    """Whether the page's node is in good health, and in the role that the latest survey saw."""
    return page.witness.ok and page.witness.stream == page.request.node.stream


def held_at(page: PageScanned) -> SlotSet:
    """The slots that a page can count for. Of any other, keys may be behind the cursor now."""
    return page.request.of.slots & page.witness.held


def is_beyond_doubt(page: PageScanned) -> bool:
    """Whether nothing had left since the survey before the page. If not, the next one decides."""
    return page.witness.sent == page.request.of.sent


def clears(doubt: Doubt, node: Node) -> bool:
    """Whether nothing has come since the pages in doubt, so that what had left is still away."""
    return node.arrivals == doubt.arrivals


def unmoved(current: Pass, survey: Topology) -> SlotSet:
    """The slots that no node has marked, and that none claims but the pass's and its replicas."""
    rivals = (node for node in survey.primaries if node.ok and node.id not in current.shard)
    return ALL_SLOTS - survey.open - SlotSet.union(node.owned for node in rivals)


def mirrors(current: Pass, page: PageScanned) -> bool:
    """Whether the pass's own replica served the page, and had all that its primary had."""
    assert current.replica
    return (
        page.replica is not None
        and page.replica.process == current.replica.process
        and page.replica.follows == current.node
        and page.replica.offset >= page.witness.offset
        and current.slots <= page.replica.mirrored
    )


# Listings


def listed_whole(read: SlotsRead) -> SlotSet:
    """The slots of which every lasting key is in some listing."""
    request, count = read.request, len(read.request.others)
    order = [node.id for node in (*request.others, request.node, *request.others)]
    words = [listing.witness for listing in read.listings]
    if [word.id for word in words] != order:
        return NO_SLOTS
    first, owner, second = words[:count], words[count], words[count + 1 :]
    surveyed = {node.id: node for node in (request.node, *request.others)}
    # A node that knows of a primary which is not asked may have sent keys there.
    is_enclosed = all(
        each.primaries <= set(order) or nothing_left(surveyed[each.witness.id], each.witness)
        for each in read.listings
    )
    if not (owner.serving and is_enclosed):
        return NO_SLOTS

    importing = SlotSet.union(node.importing for node in first + second)
    # A node that is cut off may have been deposed, but not by an older claim than its own.
    rivals = (node for node in first + second if node.ok or node.epoch >= owner.epoch)
    claimed = SlotSet.union(node.owned for node in rivals)
    whole = owner.owned - claimed - (owner.migrating - importing)
    for before, after in zip(first, second, strict=True):
        whole &= _not_passed_through(before, after)
        if not (before.received == after.received or before.setslots == after.setslots):
            # It may have taken keys and then their slot, and passed them on in one step.
            whole &= _kept(owner, _word_afterwards(read, owner))
    return whole


def _not_passed_through(before: Node, after: Node) -> SlotSet:
    if nothing_came(before, after) or nothing_left(before, after):
        return ALL_SLOTS
    # It takes keys only of slots that it owns or marks, and a mark that comes and goes counts two.
    counts = before.setslots, after.setslots
    if is_same_reign(before, after) and None not in counts and _at_most_one_apart(*counts):
        return ALL_SLOTS - before.owned - before.marked - after.owned - after.marked
    return NO_SLOTS


def _at_most_one_apart(before: int | None, after: int | None) -> bool:
    return (after or 0) - (before or 0) in (0, 1)


def _kept(before: Node, after: Node | None) -> SlotSet:
    """A slot that the node owned before is among these only if it has owned it throughout."""
    return after.owned if after and no_slot_came_back(before, after) else NO_SLOTS


def _word_afterwards(read: SlotsRead, node: Node) -> Node | None:
    return next((each for each in reversed(read.afterwards) if each.id == node.id), None)


def vouching_for_absence(read: SlotsRead) -> set[str]:
    """The nodes that still had each key which they had listed, unless that key had expired.

    One that hides its counts cannot show that, since a single move takes a key away.
    """

    def has_kept_its_keys(listed: Node) -> bool:
        after = _word_afterwards(read, listed)
        return (
            after is not None
            and listed.counts_moves
            and nothing_left(listed, after)
            and listed.setslots == after.setslots
            and listed.owned & read.request.slots <= _kept(listed, after)
        )

    words = [listing.witness for listing in read.listings]
    return {word.id for word in words} - {word.id for word in words if not has_kept_its_keys(word)}


# Jobs


def standing(survey: Topology) -> tuple[Node, ...]:
    """What a job keeps of a survey: each primary's reign and counts, and the slots it has alone.

    Of a primary that was silent, there is only its id.
    """
    slots = alone(survey)
    silent = tuple(Node(id=each.id, process="") for each in survey.absent if each.slots)
    return silent + tuple(
        Node(
            id=node.id,
            process=node.process,
            stream=node.stream,
            epoch=node.epoch,
            sent=node.sent,
            received=node.received,
            owned=slots[node.id],
        )
        for node in survey.primaries
    )


def still(before: Sequence[Node], after: Sequence[Node]) -> SlotSet:
    """The slots that had all their keys on one primary, from one `standing` to the next."""
    later = {node.id: node for node in after}
    return SlotSet.union(
        node.owned & later[node.id].owned
        for node in before
        if node.id in later and nothing_passed(node, later[node.id])
    )


def same_primaries(before: Sequence[Node], after: Sequence[Node]) -> bool:
    """Whether all were heard, each is still the primary, and no other has become one.

    Then no write is lost.
    """

    def reigns(nodes: Sequence[Node]) -> set[object]:
        # Where a node does not tell its stream, any new epoch may be a promotion.
        return {(node.process, node.stream or node.epoch) for node in nodes}

    return all(node.process for node in after) and reigns(before) == reigns(after)


def unanswered(work: Work, after: Sequence[Node]) -> SlotSet:
    """The slots in which a key that seemed gone may have been away."""
    return work.gone - still(work.since, after)


def roamed(work: Work, after: Sequence[Node]) -> SlotSet:
    """The slots whose writes may have gone to any primary, as they were not always still."""
    return work.roamed | (ALL_SLOTS - still(work.since, after))


def undone(work: Work, after: Sequence[Node]) -> SlotSet:
    """The slots whose writes may have been lost. Those of a lost primary have not been still."""
    if work.writes and not same_primaries(work.since, after):
        return roamed(work, after)
    return NO_SLOTS


# Members


def places(slot: SlotSet, survey: Topology) -> tuple[Node, ...]:
    """Where a key of this slot can be, in the order to ask. Empty while that is not known.

    The owner comes first, since its key is the live one. As in a listing, one node is asked in the
    middle, and each of the others both before and after it.
    """
    owners = [node for node in survey.primaries if node.serving and node.owned & slot]
    if not owners or disputed(survey) & slot:
        return ()
    (owner,) = owners
    importers = [node for node in survey.primaries if node is not owner and node.importing & slot]
    asked = (owner, *importers)
    return asked + asked[:-1]


def shows_absence(slot: SlotSet, before: Topology, after: Topology) -> bool:
    """Whether a key that none of its places had, between these two surveys, was nowhere."""

    def on_its_way(survey: Topology) -> tuple[Node, ...]:
        # While its slot is open, any primary can take the key and pass it on.
        everybody = sorted(survey.primaries, key=lambda node: node.id) if slot & survey.open else ()
        return (*places(slot, survey), *everybody)

    earlier, later = on_its_way(before), on_its_way(after)
    return (
        len(earlier) == len(later)
        and not slot & (astray(before) | astray(after))
        and all(map(nothing_passed, earlier, later))
    )
