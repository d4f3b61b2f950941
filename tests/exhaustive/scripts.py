"""Histories too long for a blind search. The moves are fixed, and ffscan's steps fall anywhere.

Each line of a script is one move, or several with no exchange in between, in the model's words.
"""

from collections.abc import Callable

from tests.exhaustive import menus
from tests.exhaustive import model as m
from tests.exhaustive.explore import Subject
from tests.exhaustive.menus import Menu, cluster, deleter, reader, typed
from tests.exhaustive.model import Moves, World
from tests.exhaustive.subjects import Members, Scan

_MOVES = *menus.EVERY, *menus.LOSSES, m.troubles_replica, m.drops_connection, m.awaits


def _play(world: World, line: str) -> World:
    """Raises `KeyError` with the words of a move that cannot be made."""
    for words in line.split("; "):
        world = dict(each for move in _MOVES for each in move(world))[words]
    return m.replicate(world)


def script(
    name: str,
    subject: Callable[[World], Subject],
    starts: list[World],
    *lines: str,
    given: str = "",
    resumes: bool = False,
) -> Menu:
    """The moves in `given` come before ffscan starts. With `resumes`, one more move is allowed."""

    def next_line(world: World) -> Moves:
        if world.played < len(lines) and not world.awaited:
            line = lines[world.played]
            yield line, _play(world, line)._replace(played=world.played + 1)

    starts = [_play(world, given) for world in starts] if given else starts
    moves = len(lines) + resumes
    return Menu(f"script: {name}", subject, starts, (next_line,), moves, moves, resumes)


def marks(node: str) -> str:
    return f"{node} alone marks slot 6, as importing"


def leaves(source: str, target: str) -> str:
    return f"{marks(target)}; x6 moves from {source} to {target}"


def returns(source: str, target: str) -> str:
    return f"x6 moves from {source} to {target}; {source} clears its mark on slot 6"


def jumps(source: str, target: str, slot: int = 6) -> str:
    return f"slot {slot} moves from {source} to {target} in one step"


def finished(target: str) -> str:
    return f"the migration of slot 6 to {target} is finished"


TWO, THREE = cluster("AB", top="A"), cluster("ABC", top="A")
OUT, BACK = leaves("A", "B"), returns("B", "A")
HALF_MOVED = "a migration of slot 6 from A to B is opened; x6 moves from A to B"
UNHEARD = "B takes slot 6, and A does not hear of it"

# fmt: off
SCRIPTS = {each.name: each for each in [
    # Readings that are not in one transaction
    script("full, a slot jumps and returns", Scan, cluster("AB", top="A", full=True),
           jumps("A", "B"), jumps("B", "A")),
    script("full, a slot returns with no new epoch", Scan,
           cluster("AB", top="A", full=True, movable=(6, 7)),
           f"{jumps('A', 'B')}; {jumps('B', 'A', 7)}", jumps("B", "A"), given=jumps("A", "B", 7)),
    script("full, an undo without counts", Scan, cluster("AB", top="A", full=True, hides="counts"),
           f"{HALF_MOVED}; nothing moves until A answers NODES",
           f"A clears its mark on slot 6; {BACK}"),
    script("full, a trip without counts", Scan, cluster("ABC", top="A", full=True, hides="counts"),
           f"{OUT}; nothing moves until B answers GETKEYSINSLOT", BACK, given=marks("C")),
    script("a slot jumps and returns while a replica is read", Scan, menus.REPLICAS,
           jumps("A", "B"), "a begins to lag", jumps("B", "A")),
    script("a replica lags behind a trip", Scan, menus.REPLICAS,
           OUT, "a begins to lag", BACK),
    script("a replica returns with another primary's data", Scan,
           [world.change("B", offset=9) for world in menus.REPLICAS],
           "a follows B instead", "a follows A instead; a begins to lag"),
    # Surveys
    script("a trip", Scan, TWO, OUT, BACK),
    script("a restart, then a trip", Scan, TWO, "A restarts with its data", OUT, BACK,
           given=f"{OUT}; {BACK}"),
    script("a trip between two silences", reader, TWO,
           "A answers again", OUT, f"{BACK}; A falls silent", "A answers again",
           given="A falls silent"),
    script("only a replica shows the mark", Scan, cluster("ABb", top="A", valkey=True),
           "B falls silent", given=OUT),
    script("a handover without counts", Scan, cluster("AB", top="A", hides="counts"),
           OUT, finished("B")),
    script("a trip between two failovers", Scan, cluster("ABa", top="A"),
           f"a takes over from A; {leaves('a', 'B')}", "A takes over from a", BACK),
    script("a promotion without a stream", Scan,
           [world.change("B", owned=m.NONE) for world in cluster("ABa", top="A", hides="stream")],
           OUT, "a takes over from A", returns("B", "a")),
    script("an importer misses a round", Scan, TWO, "B drops a connection", given=OUT),
    # Listings
    script("a key passes through an importer", Scan, TWO,
           "x6 moves from A to B", BACK, given=marks("B")),
    script("a key passes through a new importer", Scan, THREE,
           OUT, "x6 moves from B to A", given=marks("C")),
    script("a key passes through a node that ends unmarked", Scan, THREE,
           OUT, BACK, given=marks("C")),
    script("a key passes through a node that restarts", Scan, THREE,
           OUT, f"{BACK}; B restarts with its data", given=marks("C")),
    script("an importer takes the slot and hands it back", Scan, TWO,
           "x6 moves from A to B", f"{finished('B')}; {jumps('B', 'A')}", given=marks("B")),
    script("an importer takes the slot and hands it on", Scan, THREE,
           "x6 moves from A to B", f"{finished('B')}; {jumps('B', 'C')}", given=marks("B")),
    script("an importer takes the slot unheard", Scan, TWO, UNHEARD, given=OUT),
    script("an importer takes the slot and is cut off", Scan, TWO,
           f"{UNHEARD}; B says cluster_state:fail", given=OUT),
    script("an importer drops its mark", Scan, TWO,
           "B clears its mark on slot 6", given=HALF_MOVED),
    script("an importer steps down", Scan, cluster("ABb", top="A", valkey=True),
           "x6 moves from A to B", "b takes over from B; B begins to lag", given=marks("B")),
    script("a key goes to a node that was silent", Scan, THREE,
           f"B answers again; {OUT}", given=f"{marks('C')}; B falls silent"),
    script("a key goes to the owner's successor", Scan, cluster("ABa", top="A"),
           "gossip stops reaching B; a is promoted, and A does not hear of it; "
           "A says cluster_state:fail", "x6 moves from B to a", given=OUT),
    script("the target is silent, and another node imports", Scan, THREE,
           "B falls silent", given=f"{HALF_MOVED}; {marks('C')}"),
    script("a key dodges TYPE", typed, TWO,
           "x6 moves from A to B", "x6 moves from B to A", given=marks("B")),
    script("a key dodges TYPE with its slot", typed, THREE,
           f"{jumps('A', 'B')}; x6 moves from B to C; {jumps('B', 'A')}", "x6 moves from C to A",
           given=marks("C")),
    # Member walks
    script("a set goes to a silent node", Members, THREE,
           HALF_MOVED, given=f"{marks('C')}; B falls silent"),
    script("a set returns from a silent node", Members, THREE,
           f"A clears its mark on slot 6; {BACK}",
           given=f"{HALF_MOVED}; {marks('C')}; B falls silent"),
    # Jobs
    script("a slot jumps, and returns key by key", reader, TWO,
           f"{jumps('A', 'B')}; {leaves('B', 'A')}", finished("A")),
    script("a delete begins under a replaced primary", deleter, menus.lossy("Aa"),
           "A learns that it was replaced", given="a is promoted, and A does not hear of it"),
    script("a slot's earlier owner loses a delete", deleter, menus.lossy("AB", top="A"),
           jumps("B", "A"),
           f"{marks('B')}; B restarts from a snapshot that has deleted keys; {BACK}",
           given=f"{jumps('A', 'B')}; nothing moves until B answers DEL", resumes=True),
]}
# fmt: on
