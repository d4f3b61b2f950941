"""A small deployment that knows the truth, as a value, and the moves that can strike it.

`is_promised` holds the only histories that menus leave out on purpose. docs/checking.md names them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

NONE = frozenset()


class Server(NamedTuple):
    name: str
    epoch: int = 0
    follows: str | None = None
    owned: frozenset[int] = NONE
    migrating: frozenset[tuple[int, str]] = NONE
    """Each marked slot, with the node that the mark names."""
    importing: frozenset[int] = NONE
    keys: frozenset[str] = NONE
    had: frozenset[str] = NONE
    """The keys that have left it, and that its disk or a lagging replica may still have."""
    run: int = 0
    stream: str = ""
    sent: int = 0
    received: int = 0
    setslots: int = 0
    offset: int = 0
    ok: bool = True
    silent: bool = False
    """Whether ffscan cannot reach it."""
    stale: tuple | None = None
    """While no gossip reaches it: the `roster` that it last heard."""

    def marks(self, slot: int) -> bool:
        return slot in self.importing or slot in dict(self.migrating)

    def takes(self, key: str) -> bool:
        """Whether MIGRATE can move this key to or from here."""
        return not self.follows and slot_of(key) in self.owned | self.importing


class World(NamedTuple):
    servers: tuple[Server, ...]
    lasting: frozenset[str]
    """The keys that have not expired. A job's deletes do not change this."""
    movable: tuple[int, ...] = ()
    """The slots that migrations may touch."""
    valkey: bool = False
    """Whether replicas inherit their primary's marks."""
    ordered: bool = False
    """Whether SCAN visits slots in order, and the server's version says so."""
    listable: bool = True
    """False if every slot is said to have too many keys for a listing."""
    named: str | None = None
    """Where the one name of a standalone server points. None in a cluster."""
    lossy: bool = False
    """Whether servers keep `had`, which only a job that writes has any use for."""
    reads_replicas: bool = False
    """Whether servers keep an `offset`, which only a scan of replicas has any use for."""
    hides: str = ""
    """What INFO leaves out: "stream", "counts", or "marks" for Redis 6.2's one count of CLUSTER."""
    too_late: bool = False
    """Whether a failover or a loss has come since the latest review began, which may not see it."""
    full: bool = False
    """Whether servers refuse transactions, as Redis 7.0 does when it is out of memory."""
    played: int = 0
    """How many lines of a script have been played."""
    awaited: tuple[str, str] | None = None
    """A node, and a command that it has to answer before the script goes on."""
    drops: str = ""
    """A node that will fail to answer once."""

    def __getitem__(self, name: str) -> Server:
        (server,) = [each for each in self.servers if each.name == name]
        return server

    @property
    def primaries(self) -> list[Server]:
        return [each for each in self.servers if not each.follows]

    @property
    def roster(self) -> tuple:
        return tuple((each.name, each.follows, each.epoch, each.owned) for each in self.servers)

    def owner(self, slot: int) -> Server:
        """Of two claims, the one with the greater epoch is true."""
        return max((each for each in self.servers if slot in each.owned), key=lambda s: s.epoch)

    def is_deposed(self, server: Server) -> bool:
        return bool(server.owned) and self.owner(min(server.owned)).name != server.name

    @property
    def in_office(self) -> list[Server]:
        return [each for each in self.primaries if not self.is_deposed(each)]

    @property
    def existing(self) -> frozenset[str]:
        return NONE.union(*(each.keys for each in self.in_office))

    def change(self, name: str, **fields) -> "World":
        if self.reads_replicas and "keys" in fields:
            fields.setdefault("offset", self[name].offset + 1)
        changed = (each._replace(**fields) if each.name == name else each for each in self.servers)
        return self._replace(servers=tuple(changed))


def slot_of(key: str) -> int:
    """A key is a letter and its slot, as in "x6". A node's lowest slot has no key and stays."""
    return int(key[1:])


def within(keys: frozenset[str], slots) -> frozenset[str]:
    return frozenset(key for key in keys if slot_of(key) in slots)


def replicate(world: World) -> World:
    """Replicas keep up, unless they are stale. A failover that loses writes makes its own lag."""
    for each in world.servers:
        if each.follows and not each.stale:
            primary = world[each.follows]
            data = {"keys": primary.keys, "stream": primary.stream, "offset": primary.offset}
            world = world.change(each.name, **data)
            if world.valkey:
                marks = {"migrating": primary.migrating, "importing": primary.importing}
                world = world.change(each.name, **marks)
    return world


def remove(world: World, name: str, keys: frozenset[str]) -> World:
    server = world[name]
    had = server.had | keys if world.lossy else NONE
    return world.change(name, keys=server.keys - keys, had=had)


def is_promised(world: World) -> bool:
    """False for the cases under "What it cannot see" in docs/scanning.md."""
    for holder in world.in_office:
        for slot in map(slot_of, holder.keys):
            owner = world.owner(slot)
            if owner.name == holder.name:
                continue
            if slot not in holder.importing:
                return False  # A stray.
            if holder.silent and (slot, holder.name) not in owner.migrating:
                return False  # The only mark that leads to the key is out of reach.
    if all(each.silent for each in world.servers):
        return False  # Nothing can be learned, as if time stood still.
    is_split = any(world.is_deposed(each) and not each.silent for each in world.primaries)
    return not is_split or any(not each.silent and not each.stale for each in world.servers)


def is_healthy(world: World) -> bool:
    """Whether a scan has nothing to wait for. A slot may be half migrated."""
    return (
        all(each.ok and not each.silent and not each.stale for each in world.servers)
        and not (world.named and world[world.named].follows)
        and (world.listable or not any(s.importing or s.migrating for s in world.servers))
        and all(
            slot in world[target].importing
            for each in world.primaries
            for slot, target in each.migrating
        )
    )


def is_in_reach(world: World) -> bool:
    """Whether ordinary commands reach every key. While a migration is undone, they do not."""
    return all(
        slot in each.owned or (slot, each.name) in world.owner(slot).migrating
        for each in world.primaries
        for slot in map(slot_of, each.keys)
    )


Moves = Iterator[tuple[str, World]]
Move = Callable[[World], Moves]


def together(first: Move, second: Move) -> Move:
    """Two moves with no exchange in between, which count as one."""
    return lambda world: (
        (f"{words}, and {more}", end)
        for words, halfway in first(world)
        for more, end in second(replicate(halfway))
    )


# Migrations


def _routes(world: World) -> Iterator[tuple[int, Server, Server]]:
    for slot in world.movable:
        source = world.owner(slot)
        for target in world.in_office:
            if slot not in target.owned and not source.stale:
                yield slot, source, target


def _setslot(world: World, name: str, slot: int, *, to: str = "", importing: bool = False) -> World:
    server = world[name]
    others = frozenset(each for each in server.migrating if each[0] != slot)
    return world.change(
        name,
        migrating=others | {(slot, to)} if to else others,
        importing=server.importing | {slot} if importing else server.importing - {slot},
        setslots=server.setslots + 1,
    )


def _gain(world: World, name: str, slot: int) -> World:
    """The node with the greatest epoch gains a slot without a new one."""
    server, greatest = world[name], max(each.epoch for each in world.servers)
    epoch = greatest if server.epoch == greatest else greatest + 1
    return world.change(name, owned=server.owned | {slot}, epoch=epoch)


def opens(world: World) -> Moves:
    for slot, source, target in _routes(world):
        if not source.marks(slot) and not target.marks(slot):
            marked = _setslot(world, target.name, slot, importing=True)
            words = f"a migration of slot {slot} from {source.name} to {target.name} is opened"
            yield words, _setslot(marked, source.name, slot, to=target.name)


def imports(world: World) -> Moves:
    """MIGRATE needs no mark on its source."""
    for slot, _, target in _routes(world):
        if not target.marks(slot):
            words = f"{target.name} alone marks slot {slot}, as importing"
            yield words, _setslot(world, target.name, slot, importing=True)


def moves_key(world: World) -> Moves:
    for source in world.in_office:
        for key in sorted(within(source.keys, world.movable)):
            for target in world.in_office:
                redirects = slot_of(key) in dict(target.migrating)
                if target is not source and target.takes(key) and not redirects:
                    if target.stale and slot_of(key) in target.owned:
                        continue  # It may have lost the slot, and would then lose the key.
                    after = remove(world, source.name, frozenset([key]))
                    after = after.change(source.name, sent=source.sent + 1)
                    after = after.change(
                        target.name, keys=target.keys | {key}, received=target.received + 1
                    )
                    yield f"{key} moves from {source.name} to {target.name}", after


def _finishable(world: World) -> Iterator[tuple[int, Server, Server, World]]:
    for slot, source, target in _routes(world):
        if slot in target.importing and not within(source.keys, [slot]) and not target.stale:
            yield slot, source, target, _gain(_setslot(world, target.name, slot), target.name, slot)


def finishes(world: World) -> Moves:
    for slot, source, target, after in _finishable(world):
        after = _setslot(after, source.name, slot).change(source.name, owned=source.owned - {slot})
        yield f"the migration of slot {slot} to {target.name} is finished", after


def finishes_unheard(world: World) -> Moves:
    for slot, source, target, after in _finishable(world):
        words = f"{target.name} takes slot {slot}, and {source.name} does not hear of it"
        yield words, after.change(source.name, stale=world.roster)


def undoes(world: World) -> Moves:
    """An undo is this on the source, keys that move back, and this on the target."""
    for slot in world.movable:
        for each in world.in_office:
            if each.marks(slot):
                words = f"{each.name} clears its mark on slot {slot}"
                yield words, _setslot(world, each.name, slot)


def migrates_atomically(world: World) -> Moves:
    for slot, source, target in _routes(world):
        if not source.marks(slot) and not target.marks(slot) and not target.stale:
            keys = within(source.keys, [slot])
            after = remove(world, source.name, keys).change(
                source.name, owned=source.owned - {slot}
            )
            after = _gain(after, target.name, slot).change(target.name, keys=target.keys | keys)
            yield f"slot {slot} moves from {source.name} to {target.name} in one step", after


# Restarts and failovers


def _restart(world: World, name: str) -> World:
    """Marks, slots and the epoch are on disk. The counts of commands are not."""
    run = world[name].run + 1
    return world.change(name, run=run, stream=f"{name}r{run}", sent=0, received=0, setslots=0)


def _lose_writes(world: World, name: str, before: Server) -> World | None:
    """The deleted keys that `before` once had are back on `name`. None if there are none."""
    back = frozenset(filter(world[name].takes, before.had & world.lasting - world.existing))
    after = world.change(name, keys=world[name].keys | back)
    return after._replace(too_late=True) if back else None


def _promote(world: World, replica: Server) -> World:
    """The old primary is left as it was. The marks of others name the new one."""
    old, epoch = world[replica.follows], 1 + max(each.epoch for each in world.servers)
    fields = {"owned": old.owned, "had": old.had, "stream": f"{replica.name}e{epoch}"}
    world = world.change(replica.name, follows=None, epoch=epoch, **fields)
    for each in world.servers:
        marks = ((slot, replica.name if to == old.name else to) for slot, to in each.migrating)
        world = world.change(each.name, migrating=frozenset(marks))
    return world._replace(too_late=world.lossy)


def _demote(world: World, name: str) -> World:
    successor = world.owner(min(world[name].owned)).name
    cleared = dict.fromkeys(["owned", "migrating", "importing", "had"], NONE)
    return world.change(name, follows=successor, stale=None, ok=True, **cleared)


def _candidates(world: World) -> Iterator[tuple[Server, Server]]:
    for each in world.servers:
        if each.follows and not each.stale and not world[each.follows].stale:
            yield world[each.follows], each


def restarts(world: World) -> Moves:
    for each in world.in_office:
        yield f"{each.name} restarts with its data", _restart(world, each.name)


def restarts_losing_writes(world: World) -> Moves:
    for each in world.in_office:
        if after := _lose_writes(_restart(world, each.name), each.name, each):
            yield f"{each.name} restarts from a snapshot that has deleted keys", after


def fails_over(world: World) -> Moves:
    for old, new in _candidates(world):
        yield f"{new.name} takes over from {old.name}", _demote(_promote(world, new), old.name)


def fails_over_losing_writes(world: World) -> Moves:
    for old, new in _candidates(world):
        if after := _lose_writes(_demote(_promote(world, new), old.name), new.name, old):
            yield f"{new.name}, which lacks the deletes, takes over from {old.name}", after


def crashes(world: World) -> Moves:
    """The replica takes over, and the old primary will come back as a new process."""
    for old, new in _candidates(world):
        after = _restart(_demote(_promote(world, new), old.name), old.name)
        after = after.change(old.name, silent=True)
        yield f"{old.name} crashes, and {new.name} takes over", after
        if after := _lose_writes(after, new.name, old):
            yield f"{old.name} crashes, and {new.name}, which lacks the deletes, takes over", after


def deposes(world: World) -> Moves:
    """What is written to the old primary from now on will be lost."""
    for old, new in _candidates(world):
        after = _promote(world, new).change(old.name, stale=world.roster)
        yield f"{new.name} is promoted, and {old.name} does not hear of it", after


def repoints(world: World) -> Moves:
    (primary,) = world.in_office
    if world.named != primary.name:
        yield f"the name is pointed at {primary.name}", world._replace(named=primary.name)


# Gossip, reach and time


def misses_gossip(world: World) -> Moves:
    for each in world.in_office:
        if not each.stale:
            yield f"gossip stops reaching {each.name}", world.change(each.name, stale=world.roster)


def hears(world: World) -> Moves:
    for each in world.servers:
        if each.stale and world.is_deposed(each):
            yield f"{each.name} learns that it was replaced", _demote(world, each.name)
        elif each.stale and not each.follows:
            kept = frozenset(slot for slot in each.owned if world.owner(slot) is each)
            marks = frozenset(mark for mark in each.migrating if mark[0] in kept)
            after = world.change(each.name, stale=None, owned=kept, migrating=marks)
            yield f"gossip reaches {each.name}", after


def troubles_replica(world: World) -> Moves:
    for each in world.servers:
        if each.follows and each.stale:
            yield f"{each.name} catches up", world.change(each.name, stale=None)
        elif each.follows:
            yield f"{each.name} begins to lag", world.change(each.name, stale=world.roster)
            yield f"{each.name} restarts with its data", _restart(world, each.name)
            for other in world.in_office:
                if other.name != each.follows:
                    words = f"{each.name} follows {other.name} instead"
                    yield words, world.change(each.name, follows=other.name)


def falls_silent(world: World) -> Moves:
    """One node at a time."""
    if not any(each.silent for each in world.servers):
        for each in world.primaries:
            yield f"{each.name} falls silent", world.change(each.name, silent=True)


def answers_again(world: World) -> Moves:
    for each in world.servers:
        if each.silent:
            yield f"{each.name} answers again", world.change(each.name, silent=False)


def loses_touch(world: World) -> Moves:
    """One node at a time."""
    cut_off = [each for each in world.servers if not each.ok]
    for each in cut_off or world.primaries:
        words = f"{each.name} says cluster_state:{'fail' if each.ok else 'ok'}"
        yield words, world.change(each.name, ok=not each.ok)


def expires(world: World) -> Moves:
    for key in sorted(within(world.lasting, world.movable)):
        servers = tuple(each._replace(keys=each.keys - {key}) for each in world.servers)
        yield f"{key} expires", world._replace(servers=servers, lasting=world.lasting - {key})


def awaits(world: World) -> Moves:
    """Holds a script back, where its next move must follow one of ffscan's steps."""
    for each in world.primaries:
        for command in "NODES", "GETKEYSINSLOT", "DEL":
            after = world._replace(awaited=(each.name, command))
            yield f"nothing moves until {each.name} answers {command}", after


def drops_connection(world: World) -> Moves:
    for each in world.primaries:
        yield f"{each.name} drops a connection", world._replace(drops=each.name)
