"""Every order of a prune's steps, an application's two writes, crashes and a failover.

The model has one member, its key and its journal entry. The key is on another node than the index,
and can be out of reach. The index's node has a replica, which lacks any number of the prune's
latest writes. The application's writes are never lost, since no prune could mend that.
"""

import collections
from typing import NamedTuple

PARTS = (
    "journal",
    "grace",
    "last look",
    "evidence",
    "second put-back",
    "closing in one step",
    "sweep at the end",
)


class World(NamedTuple):
    writes: tuple[str, ...]
    """What the application has still to do."""
    has_key: bool = False
    is_away: bool = False
    stored: tuple[bool, bool] = (True, False)
    """Whether the index has the member, and whether the journal has the entry."""
    replica: tuple[bool, bool] = (True, False)
    step: str = "first sweep"
    then: str = ""
    """The step that follows when the entry is closed."""
    is_back: bool = False
    grace_runs: bool = False
    """Whether the application was between its writes when the grace began, and still is."""
    has_new_primary: bool = False
    crashes: int = 2
    failovers: int = 1
    moves: int = 2


def of_application(world):
    if world.writes:
        write, *rest = world.writes
        world = world._replace(writes=tuple(rest), grace_runs=False)
        stored = (True, world.stored[1])
        if write == "key":
            yield "the key is written", world._replace(has_key=True)
        else:
            yield "the member is added", world._replace(stored=stored, replica=stored)


def of_faults(world):
    yield "the replica catches up", world._replace(replica=world.stored)
    if world.moves:
        yield (
            "the key's slot moves",
            world._replace(is_away=not world.is_away, moves=world.moves - 1),
        )
    if world.crashes:
        fresh = {"step": "first sweep", "is_back": False, "has_new_primary": False}
        yield "kill -9", world._replace(crashes=world.crashes - 1, **fresh)
    if world.failovers:
        yield "failover", world._replace(stored=world.replica, failovers=0, has_new_primary=True)


def of_prune(world, without):
    """The world after the prune's next step, or None while it has to wait."""
    member, entry = world.stored
    is_seen = world.has_key and not world.is_away
    is_absent = not is_seen and (not world.is_away or without == "evidence")
    out = {"step": "glance", "is_back": False, "grace_runs": len(world.writes) == 1}
    match world.step:
        case "first sweep":
            return world._replace(**out, then="look") if entry else world._replace(step="look")
        case "look" if member and is_absent:
            return world._replace(step="remove")
        case "look":
            return world._replace(step="review") if is_seen or not member else None
        case "remove" if member:
            return world._replace(**out, stored=(False, without != "journal"), then="review")
        case "remove":
            return world._replace(step="review")
        case "glance":
            return world._replace(step="put back" if is_seen else "last look")
        case "put back":
            return world._replace(stored=(True, entry), is_back=True, step="last look")
        case "last look" if world.grace_runs and without != "grace":
            return None
        case "last look":
            is_spared = world.is_back and without == "second put-back"
            if is_absent or is_spared or without == "last look":
                return world._replace(step="delete")
            return world._replace(step="close", then=world.then if is_seen else "look")
        case "close" if without == "closing in one step":
            return world._replace(stored=(True, entry), step="delete")
        case "close":
            return world._replace(stored=(True, False), step=world.then)
        case "delete":
            return world._replace(stored=(member, False), step=world.then)
        case "review" if world.has_new_primary:
            return world._replace(step="look", has_new_primary=False)
        case "review":
            return world._replace(step="done" if without == "sweep at the end" else "last sweep")
        case "last sweep" if entry:
            return world._replace(**out, then="last review")
        case "last sweep":
            return world._replace(step="last review")
        case "last review" if world.has_new_primary:
            return world._replace(step="last sweep", has_new_primary=False)
        case "last review":
            return world._replace(step="done")


def is_lost(world):
    return world.step == "done" and not world.writes and world.has_key and not world.stored[0]


def explore(without=None):
    """The shortest history that loses the member or None, and the worlds in which all has ended."""
    starts = [World(("key", "member")), World(("member", "key")), World(())]
    histories = {world: (f"the application will write {world.writes}",) for world in starts}
    queue, ends = collections.deque(starts), []
    while queue:
        world = queue.popleft()
        if is_lost(world):
            return histories[world], ends
        moves = list(of_application(world))
        if world.step != "done":
            moves += [*of_faults(world), (world.step, of_prune(world, without))]
        elif not moves:
            ends.append(world)
        for name, later in moves:
            if later and later not in histories:
                histories[later] = (*histories[world], name)
                queue.append(later)
    return None, ends
