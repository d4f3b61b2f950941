"""What can happen to a simulated cluster.

Each fault returns one line of the story, or None if it cannot strike just now. None leads into a
case that the manual lists as invisible to every client, such as keys on a node that has no mark.
The exception is a loss of writes, and a key that is lost so is no longer among the stable keys.
"""

import random
from collections.abc import Callable, Iterable
from typing import TypeVar

import attrs

from ffscan import _checks
from ffscan.state import SlotSet, key_slot
from ffscan.state._slots import hash_tag
from ffscan.testing._model import Copy, Shard, SimulatedServer, Value, World

T = TypeVar("T")
_Strike = Callable[[World, "Picker"], str | None]
_STRIKES: dict[str, _Strike] = {}
_MAX_JOINED = 2


class Picker:
    """Makes a fault's choices from one number, unless the caller has named the slot."""

    def __init__(self, choice: int, slot: int | None = None) -> None:
        self._random = random.Random(choice)
        self._slot = slot

    def one(self, options: Iterable[T]) -> T | None:
        listed = list(options)
        return self._random.choice(listed) if listed else None

    def slot(self, options: Iterable[int]) -> int | None:
        return self.one(slot for slot in sorted(options) if self._slot in (None, slot))

    def shard(self, world: World) -> Shard:
        if self._slot is not None:
            return world.owner(self._slot)
        return self._random.choice(world.shards)

    def up_to(self, most: int) -> int:
        return self._random.randint(0, most)


def _fault(strike: _Strike) -> _Strike:
    _STRIKES[strike.__name__] = strike
    return strike


def strike(world: World, kind: str, picker: Picker) -> str | None:
    return _STRIKES[kind](world, picker)


# Migrations


@_fault
def open_migration(world: World, pick: Picker) -> str | None:
    slot = _open(world, pick)
    if slot is None:
        return None
    source, target = world.owner(slot), world.migrations[slot]
    moved = _carry(slot, source, target, pick.up_to(3))
    return f"slot {slot} begins to migrate from {_name(source)} to {_name(target)}; {moved}"


@_fault
def move_keys(world: World, pick: Picker) -> str | None:
    slot = _half_migrated(world, pick)
    if slot is None:
        return None
    return _carry(slot, world.owner(slot), world.migrations[slot], 1 + pick.up_to(2))


@_fault
def move_keys_back(world: World, pick: Picker) -> str | None:
    slot = _half_migrated(world, pick)
    if slot is None:
        return None
    return _carry(slot, world.migrations[slot], world.owner(slot), 1 + pick.up_to(2))


@_fault
def finish_migration(world: World, pick: Picker) -> str | None:
    slot = _half_migrated(world, pick)
    if slot is None:
        return None
    source, target = world.owner(slot), _close(world, slot)
    _carry(slot, source, target)
    view, taken = source.primary.view, source.primary.taken
    _hand_over(world, slot, target)
    story = f"the migration of slot {slot} is finished, and {_name(target)} owns it"
    if view is None:
        return story
    source.primary.view, source.primary.taken = view, taken | {slot: target}
    source.primary.setslots -= 1  # It is told nothing, and will learn by gossip.
    return f"{story}, but {_name(source)} has not heard"


@_fault
def undo_migration(world: World, pick: Picker) -> str | None:
    slot = _half_migrated(world, pick)
    if slot is None:
        return None
    moved = _carry(slot, _close(world, slot), world.owner(slot))
    return f"the migration of slot {slot} is undone; {moved}"


@_fault
def call_off_migration(world: World, pick: Picker) -> str | None:
    """The first step of undoing one: the source drops its mark while its keys are away."""
    slot = _open(world, pick) if _all_marked(world) else None
    if slot is None:
        return None
    source = world.owner(slot)
    moved = _carry(slot, source, world.migrations[slot])
    del source.migrating[slot]
    source.primary.setslots += 1
    return f"a migration is opened; {moved}; then {_name(source)} drops its mark"


@_fault
def bounce_keys(world: World, pick: Picker) -> str | None:
    """Repeated, this opens a migration and undoes it again and again."""
    return undo_migration(world, pick) or call_off_migration(world, pick)


@_fault
def migrate_atomically(world: World, pick: Picker) -> str | None:
    slot = pick.slot(_movable(world))
    target = None if slot is None else pick.one(_others(world, slot))
    if slot is None or target is None:
        return None
    _carry(slot, world.owner(slot), target, counted=False)
    _hand_over(world, slot, target)
    return f"slot {slot} moves to {_name(target)} in one step"


@_fault
def leave_stray(world: World, pick: Picker) -> str | None:
    """Its slot is one that never moves, so it never becomes a live key."""
    key = b"stray:%d" % next(world.numbers)
    shard = pick.one(_others(world, key_slot(key)))
    if shard is None or key_slot(key) in world.slots:
        return None
    shard.keys[key] = Value("string", b"stray")
    shard.offset += 1
    world.strays.add(key)
    return f"the stray key {key.decode()} is left on {_name(shard)}"


# Nodes and links


@_fault
def fail_over(world: World, pick: Picker) -> str | None:
    shard = pick.shard(world)
    may_lose_marks = _all_well(world) and _all_marked(world) and pick.up_to(2)
    if not _promote(world, shard):
        return None
    story = f"{_name(shard)} takes over from {shard.servers[1].name}"
    if may_lose_marks and (shard.migrating or shard.importing):  # As a Redis replica does.
        shard.migrating, shard.importing = {}, {}
        return f"{story}, without its marks"
    return story


@_fault
def restart(world: World, pick: Picker) -> str | None:
    shard = pick.shard(world)
    server = pick.one([shard.primary, *shard.servers])
    if server is None or not _all_marked(world):
        return None
    server.restart(world.now)
    if server.is_primary:
        shard.saved = shard.snapshot()
    return f"{server.name} restarts with its data"


@_fault
def fail_over_losing_writes(world: World, pick: Picker) -> str | None:
    """A replica that is behind takes over. If there is none, one falls behind for next time."""
    shard = pick.shard(world)
    heir = pick.one(each for each in shard.servers[1:] if each.copy and not each.is_deposed)
    if heir is None or heir.copy is None:
        return _hold_back(shard, pick, linked=True)
    if not _all_marked(world) or any(server.is_deposed for server in world.servers):
        return None
    old, lost = shard.primary, _go_back(world, shard, heir.copy)
    heir.copy = None
    _crown(world, heir)
    return f"{heir.name} takes over from {old.name}, though it is behind; {lost}"


@_fault
def restart_losing_writes(world: World, pick: Picker) -> str | None:
    """The snapshot is from the start, or from the shard's last restart or failover."""
    shard = pick.shard(world)
    if not _all_marked(world):
        return None
    shard.primary.restart(world.now)
    return f"{_name(shard)} restarts from an old snapshot; {_go_back(world, shard, shard.saved)}"


@_fault
def kill(world: World, pick: Picker) -> str | None:
    server = pick.shard(world).primary
    others_up = any(each.up and not each.is_deposed for each in world.servers if each is not server)
    is_news_late = any(each.view for each in world.servers)
    is_only_witness = is_news_late and any(each.is_deposed for each in server.shard.servers)
    if not (server.up and others_up and _all_marked(world)) or is_only_witness:
        return None
    server.up = False
    return f"{server.name} dies"


@_fault
def depose(world: World, pick: Picker) -> str | None:
    shard = pick.shard(world)
    old, copy = shard.primary, attrs.evolve(shard.snapshot(), claims=shard.owned, epoch=shard.epoch)
    if not _all_well(world) or shard.migrating or shard.importing or not shard.owned:
        return None
    if not _promote(world, shard):
        return None
    old.copy = copy
    return f"{old.name} is cut off, and does not hear that {_name(shard)} has replaced it"


@_fault
def delay_gossip(world: World, pick: Picker) -> str | None:
    """A node hears no more news. If it is in that state already, the news reaches it."""
    shard = pick.shard(world)
    server = pick.one([shard.primary, *shard.servers])
    if server is None:
        return None
    if server.view:
        server.hear_gossip()
        return f"gossip reaches {server.name} again"
    server.view = world.view()
    return f"gossip stops reaching {server.name}"


@_fault
def lose_quorum(world: World, pick: Picker) -> str | None:
    if any(server.is_deposed for server in world.servers):
        return None
    shard = pick.shard(world)
    shard.has_quorum = not shard.has_quorum
    return f"{_name(shard)} reports that the cluster is {'up' if shard.has_quorum else 'down'}"


@_fault
def cut_replica(world: World, pick: Picker) -> str | None:
    return _hold_back(pick.shard(world), pick, linked=False)


@_fault
def lag_replica(world: World, pick: Picker) -> str | None:
    return _hold_back(pick.shard(world), pick, linked=True)


@_fault
def lose_connection(world: World, pick: Picker) -> str | None:
    if not _all_marked(world) or any(server.is_deposed for server in world.servers):
        return None
    world.cut_link = True
    return "a connection is lost"


@_fault
def join(world: World, pick: Picker) -> str | None:
    if not _all_well(world) or sum(map(_is_newcomer, world.shards)) >= _MAX_JOINED:
        return None
    return f"{_name(world.add_shard(SlotSet()))} joins, with no slots"


@_fault
def leave(world: World, pick: Picker) -> str | None:
    """A shard that has joined gives its few slots away, and is forgotten."""
    busy = [*world.migrations.values(), *map(world.owner, world.migrations)]
    shard = pick.one(each for each in world.shards if _is_newcomer(each) and each not in busy)
    if shard is None or not _all_well(world):
        return None
    heir = world.shards[0]
    for slot in shard.owned:
        _carry(slot, shard, heir)
        _hand_over(world, slot, heir)
    world.shards.remove(shard)
    for server in world.servers:  # Each is told to forget it.
        server.hear_gossip()
    return f"{_name(shard)} gives its slots to {_name(heir)} and leaves"


@_fault
def heal(world: World, pick: Picker) -> str | None:
    """Migrations stay half done, unless the nodes cannot list slots."""
    caught_up = not any(server.copy or server.view for server in world.servers)
    can_be_read = world.lists_slots or not world.migrations
    if _all_well(world) and _all_marked(world) and caught_up and can_be_read:
        return None
    for shard in world.shards:
        shard.has_quorum = True
    for server in world.servers:
        server.copy = None
        server.hear_gossip()
        if not server.up:
            server.restart(world.now)
    for slot in world.migrations:
        _mark(world, slot)
    while not world.lists_slots and world.migrations:
        finish_migration(world, pick)
    return "all nodes are back, in touch and caught up"


# Other clients


@_fault
def write_key(world: World, pick: Picker) -> str | None:
    slot = pick.slot(world.slots)
    if slot is None:
        return None
    tag = hash_tag(world.slots[slot]) or world.slots[slot]
    key = b"{%s}new:%d" % (tag, next(world.numbers))
    if key_slot(key) != slot:
        return None
    shard = world.owner(slot).migrating.get(slot) or world.owner(slot)
    shard.keys[key] = Value("string", b"1", used_at=world.now)
    shard.offset += 1
    return f"{key!r} is written on {_name(shard)}"


@_fault
def delete_key(world: World, pick: Picker) -> str | None:
    shard = pick.shard(world)
    key = pick.one(sorted(shard.keys.keys() - world.strays))
    if key is None:
        return None
    world.remove(shard, key)
    return f"{key!r} is deleted"


FAULT_KINDS = tuple(_STRIKES)


@attrs.frozen
class Fault:
    """One step of a schedule. Every schedule is valid: a fault that cannot strike is passed over.

    Raises `ConfigError` for a `kind` that is not in `FAULT_KINDS`.
    """

    kind: str = attrs.field(validator=lambda _, f, v: _checks.one_of(*FAULT_KINDS)(f.name, v))
    choice: int = 0
    """Decides which slot, node or key it strikes."""
    after: int = 0
    """How many commands are answered between the fault before it and this one."""


def _name(shard: Shard) -> str:
    return shard.primary.name


def _is_newcomer(shard: Shard) -> bool:
    return len(shard.owned) < 100


def _all_well(world: World) -> bool:
    up = all(server.up and not server.is_deposed for server in world.servers)
    return up and all(shard.has_quorum for shard in world.shards)


def _all_marked(world: World) -> bool:
    return all(
        slot in target.importing and slot in world.owner(slot).migrating
        for slot, target in world.migrations.items()
    )


def _others(world: World, slot: int) -> list[Shard]:
    return [shard for shard in world.shards if slot not in shard.owned]


def _movable(world: World) -> set[int]:
    return world.slots.keys() - world.migrations.keys() if _all_well(world) else set()


def _half_migrated(world: World, pick: Picker) -> int | None:
    return pick.slot(world.migrations) if _all_well(world) else None


def _open(world: World, pick: Picker) -> int | None:
    slot = pick.slot(_movable(world))
    target = None if slot is None else pick.one(_others(world, slot))
    if slot is None or target is None:
        return None
    world.migrations[slot] = target
    _mark(world, slot)
    return slot


def _mark(world: World, slot: int) -> None:
    source, target = world.owner(slot), world.migrations[slot]
    _inform(world, source, target)
    source.migrating[slot], target.importing[slot] = target, source
    source.primary.setslots += 1
    target.primary.setslots += 1


def _close(world: World, slot: int) -> Shard:
    source, target = world.owner(slot), world.migrations.pop(slot)
    source.migrating.pop(slot, None)
    target.importing.pop(slot, None)
    source.primary.setslots += 1
    target.primary.setslots += 1
    return target


def _carry(
    slot: int, source: Shard, target: Shard, most: int | None = None, *, counted: bool = True
) -> str:
    keys = source.keys_in(slot)[:most]
    for key in keys:
        target.keys[key] = source.keys.pop(key)
    source.offset += 1
    target.offset += 1
    if keys and counted:
        source.primary.sent += 1
        target.primary.received += len(keys)
    return f"{len(keys)} of the keys of slot {slot} move from {_name(source)} to {_name(target)}"


def _hand_over(world: World, slot: int, target: Shard) -> None:
    """A node raises its epoch for a new slot only if that is not the greatest already."""
    source = world.owner(slot)
    source.owned -= SlotSet.of([slot])
    target.owned |= SlotSet.of([slot])
    greatest = max(shard.epoch for shard in world.shards)
    if target.epoch != greatest:
        target.epoch = greatest + 1
    _inform(world, source, target)


def _inform(world: World, *shards: Shard) -> None:
    """The two sides of a migration know the present, even if later news will not reach them."""
    for server in (shard.primary for shard in shards if shard.primary.view):
        server.view, server.taken = world.view(), {}


def _promote(world: World, shard: Shard) -> bool:
    """Let the first replica take over, unless it is dead or would lose data."""
    if len(shard.servers) < 2 or not shard.servers[1].up or shard.servers[1].copy:
        return False
    _crown(world, shard.servers[1])
    return True


def _crown(world: World, heir: SimulatedServer) -> None:
    shard = heir.shard
    shard.servers.remove(heir)
    shard.servers.insert(0, heir)
    for server in shard.servers:
        server.hear_gossip()
    shard.promotions += 1
    shard.promoted_at = world.now
    shard.epoch = 1 + max(each.epoch for each in world.shards)
    shard.saved = shard.snapshot()


def _go_back(world: World, shard: Shard, copy: Copy) -> str:
    """Lose the writes since `copy`. A key that has moved to another shard does not come back."""
    elsewhere = {key for each in world.shards if each is not shard for key in each.keys}
    slots = shard.owned | SlotSet.of(shard.importing)
    kept = {
        key: value
        for key, value in copy.keys.items()
        if key in world.strays or (key_slot(key) in slots and key not in elsewhere)
    }
    gone, back = shard.keys.keys() - kept.keys(), kept.keys() - shard.keys.keys()
    expired = {key for key, value in shard.keys.items() if value.has_expired(world.now)}
    world.stable_keys -= gone | expired
    shard.keys, shard.offset = kept, copy.offset
    for replica in shard.linked_replicas:  # They copy their primary afresh.
        replica.copy = None
    return f"keys that are lost: {sorted(gone)}; keys that come back: {sorted(back)}"


def _hold_back(shard: Shard, pick: Picker, *, linked: bool) -> str | None:
    replica = pick.one(each for each in shard.servers[1:] if not each.copy)
    if replica is None:
        return None
    replica.copy = attrs.evolve(shard.snapshot(), linked=linked)
    return f"{replica.name} {'falls behind' if linked else 'loses its link to'} {_name(shard)}"
