"""What the model's servers answer, in the words of real ones. Lists are tuples, to be hashable."""

import functools
import itertools
from typing import NamedTuple

from ffscan.state import key_slot
from tests.exhaustive.model import Server, World, remove, replicate, slot_of, within

NAME = "name:6379"
"""The address of a standalone server, whichever process is behind it."""
MEMBERS = b"m", b"n"


class Refusal(NamedTuple):
    """An error reply or, in place of all replies, a lost connection."""

    words: str


LOST = Refusal("the connection was lost")


def address_of(name: str) -> str:
    return f"{name}:6379"


@functools.cache
def real_name(key: str) -> bytes:
    """A name that really lies in the key's slot."""
    names = (f"{key}:{number}".encode() for number in itertools.count())
    return next(name for name in names if key_slot(name) == slot_of(key))


def short_name(name: bytes) -> str:
    return name.decode().partition(":")[0]


def server_at(world: World, address: str) -> Server:
    return world[world.named or address.partition(":")[0]]


def exchange(world: World, address: str, commands: tuple) -> tuple[tuple, World]:
    """The replies to commands that were sent together, and the world after them."""
    server = server_at(world, address)
    if server.silent:
        return LOST, world
    if world.drops == server.name:
        return LOST, world._replace(drops="")
    if world.awaited and world.awaited in ((server.name, w) for each in commands for w in each):
        world = world._replace(awaited=None)
    replies, queued, asking = [], None, False
    for command in commands:
        match command:
            case ("ASKING",):
                reply, asking = b"OK", True
            case ("MULTI",):
                reply, queued = b"OK", []
            case ("EXEC",):
                reply, queued, asking = tuple(queued), None, False
            case _:
                reply = _redirect(world, server, command, asking)
                if reply is None:
                    reply = _run(world, server, command)
                    if command[0] == "DEL" and reply == 1:
                        gone = frozenset([short_name(command[1])])
                        world = replicate(remove(world, server.name, gone))
                    if queued is not None:
                        queued.append(reply)
                        reply = b"QUEUED"
                asking = asking and queued is not None
        replies.append(reply)
    return tuple(replies), world


def _redirect(world: World, server: Server, command: tuple, asking: bool) -> Refusal | None:
    if command[0] not in ("TYPE", "EXISTS", "DEL", "SSCAN"):
        return None
    if world.named:
        is_refused = server.follows and command[0] == "DEL"
        return Refusal("READONLY You can't write against a replica.") if is_refused else None
    key = short_name(command[1])
    slot = slot_of(key)
    if not server.ok:
        return Refusal("CLUSTERDOWN The cluster is down")
    if slot in server.owned:
        target = dict(server.migrating).get(slot)
        is_away = target and key not in server.keys
        return Refusal(f"ASK {slot} {address_of(target)}") if is_away else None
    if asking and server.takes(key):
        return None
    claims = [(epoch, name) for name, _, epoch, owned in _roster(world, server) if slot in owned]
    return Refusal(f"MOVED {slot} {address_of(max(claims)[1])}")


def _run(world: World, server: Server, command: tuple):
    match command:
        case ("CLUSTER", *_) if world.named:
            return Refusal("ERR This instance has cluster support disabled")
        case ("CLUSTER", "NODES"):
            return _cluster_nodes(world, server)
        case ("CLUSTER", "INFO"):
            return b"cluster_state:ok\r\n" if server.ok else b"cluster_state:fail\r\n"
        case ("CLUSTER", "COUNTKEYSINSLOT", _):
            return 1 if world.listable else 1_000_000  # It only sizes a listing.
        case ("CLUSTER", "GETKEYSINSLOT", slot, _):
            return tuple(map(real_name, sorted(within(server.keys, [slot]))))
        case ("INFO", section):
            return "".join(f"{line}\r\n" for line in _info(world, server, section)).encode()
        case ("SCAN", 0, "COUNT", 1):
            return b"0", ()  # It only asks whether the node is loading, and nobody reads it.
        case ("SCAN", cursor, *_):
            return (_scan_in_order if world.ordered else _scan)(server, int(cursor))
        case ("SSCAN", name, cursor, *_):
            if short_name(name) not in server.keys:
                return b"0", ()
            page = int(int(cursor) > 0)
            return (b"0" if page else b"1"), (MEMBERS[(page + _seed(server)) % 2],)
        case ("TYPE", name):
            return b"set" if short_name(name) in server.keys else b"none"
        case ("EXISTS" | "DEL", name):
            return int(short_name(name) in server.keys)
    raise NotImplementedError(f"the model has no answer to {command}")


def _seed(server: Server) -> int:
    """A restart or a failover swaps the pages, so that a cursor of the other process skips keys."""
    return server.run + (server.name not in "AC")


def _page_of(server: Server, key: str) -> int:
    """At first, A has x on the second page and y on the first."""
    return (key.startswith("x") + _seed(server)) % 2


def _scan(server: Server, cursor: int) -> tuple:
    """Two pages, or one on an empty node."""
    page = int(cursor > 0)
    keys = sorted(key for key in server.keys if _page_of(server, key) == page)
    return (b"0" if page or not server.keys else b"1"), tuple(map(real_name, keys))


def _scan_in_order(server: Server, cursor: int) -> tuple:
    """One key a page. The cursor has a place in a slot, above the 14 bits of that slot."""
    places = sorted((slot_of(key), _page_of(server, key), key) for key in server.keys)
    place, slot = divmod(cursor, 16384)
    ahead = [each for each in places if each[:2] >= (slot, place)]
    if not ahead:
        return b"0", ()
    slot, place, key = ahead[0]
    return (b"%d" % ((place + 1) * 16384 + slot) if ahead[1:] else b"0"), (real_name(key),)


def _roster(world: World, server: Server) -> list[tuple]:
    """Every node as this one knows it. Of two claims that it has heard, it keeps the later."""
    heard = server.stale or world.roster
    roster = []
    for name, follows, epoch, owned in heard:
        if name == server.name:
            roster.append((name, server.follows, server.epoch, server.owned))
        else:
            later = (slots for _, _, other, slots in heard if other > epoch)
            roster.append((name, follows, epoch, owned.difference(*later)))
    return roster


def _cluster_nodes(world: World, server: Server) -> bytes:
    roster, lines = _roster(world, server), []
    epochs = {name: epoch for name, _, epoch, _ in roster}
    for name, follows, _, owned in roster:
        flags, slots = "slave" if follows else "master", [str(slot) for slot in sorted(owned)]
        if name == server.name:
            flags = f"myself,{flags}"
            slots += [f"[{slot}->-{target}]" for slot, target in sorted(server.migrating)]
            slots += [f"[{slot}-<-{world.owner(slot).name}]" for slot in sorted(server.importing)]
        elif not server.ok:
            flags += ",fail?"
        start = f"{name} {address_of(name)}@16379 {flags} {follows or '-'}"
        lines.append(" ".join([start, f"0 0 {epochs[follows or name]} connected", *slots]) + "\n")
    return "".join(lines).encode()


def _info(world: World, server: Server, section: str) -> list[str]:
    match section:
        case "server":
            version = "8.0.0" if world.ordered else "7.0.15"
            return ["# Server", f"redis_version:{version}", f"run_id:{server.name}{server.run}"]
        case "commandstats":
            calls = {
                "cluster|nodes": 1,
                "cluster|setslot": server.setslots,
                "migrate": server.sent,
                "restore-asking": server.received,
            }
            if world.hides == "marks":
                calls["cluster"] = calls.pop("cluster|nodes")
                del calls["cluster|setslot"]
            used = (f"cmdstat_{name}:calls={n},usec=1" for name, n in calls.items() if n)
            return [] if world.hides == "counts" else ["# Commandstats", *used]
        case "replication" if world.hides == "stream":
            return []
        case "replication":
            link = "up" if server.stream == world[server.follows or server.name].stream else "down"
            role = ["role:slave", f"master_link_status:{link}", "master_sync_in_progress:0"]
            stream = [f"master_replid:{server.stream}", f"master_repl_offset:{server.offset}"]
            return ["# Replication", *(role if server.follows else ["role:master"]), *stream]
    raise NotImplementedError(f"the model has no INFO {section}")


def in_words(address: str, commands: tuple, said: tuple) -> str:
    """An exchange in one line, without the witness that comes with most of them."""
    node = address.partition(":")[0]
    if said is LOST:
        return f"{node} does not answer"
    if commands[-1] == ("EXEC",) and not any(isinstance(each, Refusal) for each in said):
        commands, said = commands[commands.index(("MULTI",)) + 1 : -1], said[-1]
    witness = ("INFO",), ("MULTI",), ("EXEC",), ("ASKING",), ("CLUSTER", "NODES"), ("SCAN", 0)
    told = [
        f"{_plain(command[:3] if command[0] == 'CLUSTER' else command[:2])} -> [{_plain(reply)}]"
        for command, reply in zip(commands, said, strict=True)
        if command[:1] not in witness and command[:2] not in (*witness, ("CLUSTER", "INFO"))
    ]
    return f"{node}: {', '.join(told)}" if told else f"{node} tells of itself"


def _plain(value) -> str:
    if isinstance(value, tuple):
        return " ".join(filter(None, map(_plain, value)))
    return short_name(value) if isinstance(value, bytes) else str(value)
