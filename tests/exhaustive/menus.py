"""What is checked: for each subject, the worlds it starts in, the moves, and how many of them."""

import functools
import gc
from collections.abc import Callable

import attrs

from tests.exhaustive import model as m
from tests.exhaustive.explore import Search, Subject, Worlds
from tests.exhaustive.model import Move, Server, World
from tests.exhaustive.subjects import Job, Lending, Members, Scan


def cluster(names: str, keys: str = "x6", *, top: str = "", **more) -> list[World]:
    """A capital is a primary, and its small letter is its replica. A has every key.

    Keys x and y are watched, and others are only traffic. There is a world for each primary in
    `top` (by default all) with the greatest epoch, and for a survey that asks A first or last.
    """
    primaries = [name for name in names if name.isupper()]
    lasting, worlds = frozenset(keys.split()), []
    for greatest in top or primaries:
        for order in primaries, primaries[::-1]:
            servers = [
                Server(name, 1 + i + 5 * (name == greatest), owned=frozenset([i]), stream=name)
                for i, name in enumerate(order)
            ]
            servers += [Server(name, follows=name.upper()) for name in names if name.islower()]
            world = World(tuple(servers), lasting, **{"movable": (6,), **more})
            world = world.change("A", owned=world["A"].owned | {4, 5, 6, 7}, keys=lasting)
            worlds.append(m.replicate(world))
    return list(dict.fromkeys(worlds))


def standalone(keys: str = "x6 y6", **more) -> list[World]:
    lasting = frozenset(keys.split())
    primary = Server("A", 1, owned=frozenset([0, 6]), keys=lasting, stream="A")
    return [m.replicate(World((primary, Server("a", follows="A")), lasting, named="A", **more))]


def after(worlds: list[World], *moves: Move) -> list[World]:
    """The worlds that these moves lead to, in this order. They count against no bound."""
    for move in moves:
        worlds = [m.replicate(each) for world in worlds for _, each in move(world)]
    return list(filter(m.is_promised, dict.fromkeys(worlds)))


@attrs.frozen
class Menu:
    name: str
    subject: Callable[[World], Subject]
    starts: list[World]
    moves: tuple[Move, ...]
    small: int
    """The most moves in a history, in CI. `nox -s exhaustive` follows as many to their end."""
    large: int
    """The most in `nox -s exhaustive`."""
    resumes: bool = False
    """Whether a stop and a resume is among the moves."""

    def search(self) -> Search:
        subject = self.subject(self.starts[0])
        return Search(subject, Worlds(self.moves), self.starts, resumes=self.resumes)

    def explore(self, moves: int, *, to_the_end: int) -> int:
        """Raises `Counterexample`, or returns the number of states."""
        gc.disable()  # Collecting would take longer than the search, which drops nothing.
        try:
            search = self.search()
            for count in range(moves + 1):
                search.deepen(to_the_end=count <= to_the_end)
            return search.states
        finally:
            gc.enable()


RESHARD = m.opens, m.moves_key, m.finishes, m.undoes, m.migrates_atomically
UNDO = m.imports, m.moves_key, m.undoes
RELAY = m.moves_key, m.finishes, m.migrates_atomically
FAILOVER = m.restarts, m.fails_over, m.crashes, m.deposes, m.hears, m.answers_again
LOSSES = m.restarts_losing_writes, m.fails_over_losing_writes
GOSSIP = m.finishes_unheard, m.misses_gossip, m.hears
SILENCE = m.falls_silent, m.answers_again
EVERY = tuple(
    dict.fromkeys([*RESHARD, *UNDO, *FAILOVER, *GOSSIP, *SILENCE, m.loses_touch, m.expires])
)
NAMED = m.restarts, m.fails_over, m.deposes, m.hears, m.repoints, *SILENCE
LEAVES, RETURNS = m.together(m.imports, m.moves_key), m.together(m.moves_key, m.undoes)
STARTS, HANDS_OVER = m.together(m.opens, m.moves_key), m.together(LEAVES, m.finishes)
TRIPS = LEAVES, RETURNS
SWAPS = HANDS_OVER, m.migrates_atomically

typed = functools.partial(Scan, type="set")
overlapping = functools.partial(Scan, at_once=2)
reader, deleter = functools.partial(Job, writes=False), functools.partial(Job, writes=True)

TWO = cluster("AB", top="A")
SHARD_OF_TWO = cluster("ABa", top="A")
IMPORTING = after(TWO, m.imports)
VALKEY = after(cluster("ABab", top="B", valkey=True), m.opens)
HALF_MOVED = after(cluster("ABa", top="B"), m.opens, m.moves_key)
BOTH_IMPORT = after(cluster("ABC", top="A"), m.imports, m.imports)
ONE_HAS_IT = after(cluster("ABC", top="A"), m.imports, m.moves_key)
REPLICAS = cluster("ABa", top="A", reads_replicas=True)
lossy = functools.partial(cluster, lossy=True)
AWAY = after(TWO, LEAVES)
THREE = cluster("ABC", top="C")
IN_ORDER = cluster("AB", "f4 f5 x6 f7", top="B", ordered=True)


def _menus(prefix: str, subject: Callable[[World], Subject], *rows: tuple) -> list[Menu]:
    return [Menu(f"{prefix}: {name}", subject, *rest) for name, *rest in rows]


# fmt: off
MENUS = {menu.name: menu for menu in [
    *_menus(
        "scan", Scan,
        ("every move", cluster("ABa", "x6 y6", top="B"), EVERY, 1, 2, True),
        ("every move, half moved", HALF_MOVED, EVERY, 1, 2, True),
        ("reshard", cluster("AB"), RESHARD, 1, 3),
        ("reshard of two slots", cluster("AB", "x6 t7", top="B", movable=(6, 7)), RESHARD, 1, 2),
        ("undo", TWO, UNDO, 3, 4, True),
        ("undo with restarts", IMPORTING, (*UNDO, m.restarts), 1, 3),
        ("undo with silence", TWO, (*UNDO, m.opens, *SILENCE), 2, 4),
        ("three nodes", BOTH_IMPORT, (*RELAY, m.undoes), 1, 2),
        ("a third node joins", ONE_HAS_IT, UNDO, 1, 3),
        ("relay", after(cluster("AB"), m.opens), RELAY, 2, 5),
        ("failover", SHARD_OF_TWO, (*FAILOVER, *SILENCE, m.loses_touch), 2, 3, True),
        ("failover on Valkey", VALKEY, (*FAILOVER, m.moves_key, m.undoes, m.falls_silent), 1, 2),
        ("slots in order", IN_ORDER, (*UNDO, m.finishes, m.fails_over, m.restarts), 1, 3),
        ("no listing", cluster("AB", top="B", listable=False), (*RESHARD, m.imports), 2, 4),
        ("Redis 6.2", cluster("AB", top="A", hides="marks"), (*UNDO, m.finishes), 3, 5),
        ("replicas", REPLICAS, (*UNDO, m.troubles_replica), 2, 3),
        ("standalone", standalone(), NAMED, 5, 8, True),
        ("trips", TWO, TRIPS, 3, 4),
        ("trips with restarts", TWO, (*TRIPS, m.restarts), 2, 3),
        ("trips with silence", TWO, (*TRIPS, STARTS, *SILENCE), 2, 3),
        ("trips among three", after(THREE, LEAVES), (*TRIPS, m.moves_key), 1, 2),
        ("trips on 6.2", after(cluster("ABC", top="C", hides="marks"), LEAVES), TRIPS, 1, 2),
        ("swaps", cluster("AB"), SWAPS, 1, 3),
        ("swaps, importing", IMPORTING, (m.together(m.moves_key, m.finishes), *SWAPS), 2, 3),
        ("away, with faults", AWAY, (m.moves_key, m.undoes, m.restarts, *SILENCE), 1, 3),
        ("replicas, trips", REPLICAS, (*TRIPS, m.troubles_replica), 1, 3),
        ("replicas, swaps", REPLICAS, (HANDS_OVER, STARTS, m.fails_over, m.restarts), 1, 2),
    ),
    *_menus("typed scan", typed,
        ("reshard", after(cluster("AB"), m.opens), (*RESHARD, m.expires, m.restarts), 1, 2),
        ("swaps", AWAY, (m.finishes, RETURNS, m.imports, *SWAPS), 1, 3),
    ),
    *_menus("overlapping scan", overlapping,
        ("undo", TWO, UNDO, 1, 3),
        ("reshard and failover", SHARD_OF_TWO, (*RESHARD, *FAILOVER), 1, 2),
    ),
    *_menus("borrowed witness", Lending,
        ("every move", SHARD_OF_TWO, (*RESHARD, *UNDO, *FAILOVER), 3, 4),
        ("hidden counts", cluster("AB", top="A", hides="counts"), UNDO, 6, 6),
    ),
    *_menus("members", Members,
        ("every move", SHARD_OF_TWO, EVERY, 2, 3, True),
        ("every move, half moved", HALF_MOVED, EVERY, 1, 2, True),
        ("reshard", cluster("AB"), (*RESHARD, m.imports), 3, 5),
        ("three nodes", BOTH_IMPORT, (*RELAY, m.undoes), 2, 3),
        ("a third node joins", ONE_HAS_IT, UNDO, 2, 4),
        ("trips and swaps", cluster("AB"), (*TRIPS, STARTS, *SWAPS, m.restarts, *SILENCE), 2, 3),
    ),
    *_menus("lookup", reader,
        ("every move", SHARD_OF_TWO, EVERY, 1, 2, True),
        ("every move, half moved", HALF_MOVED, EVERY, 1, 2, True),
        ("undo", cluster("AB", "x6 y6", top="A"), UNDO, 2, 3, True),
        ("reshard", cluster("AB"), (*RELAY, m.imports, m.undoes), 1, 3),
        ("trips", TWO, (*TRIPS, m.restarts), 1, 3),
        ("swaps", cluster("AB"), (*SWAPS, *TRIPS), 1, 2),
    ),
    *_menus("delete", deleter,
        ("every move", lossy("ABa", top="A"), (*EVERY, *LOSSES), 1, 2, True),
        ("undo", TWO, UNDO, 2, 4, True),
        ("failover", lossy("Aa"), (*FAILOVER, *LOSSES, *SILENCE, m.loses_touch), 2, 3, True),
        ("failover, no stream", lossy("Aa", hides="stream"), (m.fails_over, *LOSSES), 3, 4),
        ("moves and losses", lossy("AB"), (m.migrates_atomically, *LOSSES, *SILENCE), 1, 2, True),
        ("standalone", standalone("x6", lossy=True), (*NAMED, *LOSSES), 3, 5, True),
    ),
]}
# fmt: on
