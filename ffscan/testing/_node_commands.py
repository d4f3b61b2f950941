"""The commands in which a simulated node speaks about itself, and those that list its keys."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ffscan.state import SlotSet, key_slot, matches
from ffscan.state._slots import SLOT_COUNT
from ffscan.testing._model import Refusal, Rumour, SimulatedServer, World

_START_OF_TIME = 1_700_000_000


def not_modelled(*words: bytes) -> Refusal:
    name = b" ".join(words).decode(errors="replace").upper()
    return Refusal(f"ERR the simulated cluster does not model {name}; use a real server for it")


def options_of(command: bytes, words: Sequence[bytes], *modelled: bytes) -> dict[bytes, bytes]:
    for name in words[::2]:
        if name.upper() not in modelled:
            raise not_modelled(command, name)
    return {name.upper(): value for name, value in zip(words[::2], words[1::2], strict=True)}


def cluster(world: World, server: SimulatedServer, words: list[bytes]) -> Any:
    name = words[0].upper()
    if name == b"NODES":
        view = world.view_of(server)
        lines = (_line(server, each, view[shard]) for shard in view for each in shard.servers)
        return "".join(lines).encode()
    if name == b"INFO":
        healthy = server.shard.has_quorum or not server.is_primary
        return b"cluster_state:ok\r\n" if healthy else b"cluster_state:fail\r\n"
    if name in (b"COUNTKEYSINSLOT", b"GETKEYSINSLOT") and world.lists_slots:
        slot = int(words[1])
        is_used = slot in world.slots or slot in map(key_slot, world.strays)
        keys = [key for key in server.keys if key_slot(key) == slot] if is_used else []
        return len(keys) if name == b"COUNTKEYSINSLOT" else sorted(keys)[: int(words[2])]
    raise not_modelled(b"CLUSTER", name)


def _line(teller: SimulatedServer, server: SimulatedServer, claim: Rumour) -> str:
    """`server`'s line in the CLUSTER NODES of `teller`."""
    shard, primary, owned, epoch = server.shard, claim.primary, claim.owned, claim.epoch
    if server.copy and server.is_deposed and server is not primary:  # It has not stepped down.
        primary, owned, epoch = server, SlotSet(), server.copy.epoch
    flags = ["myself"] if server is teller else []
    flags.append("master" if server is primary else "slave")
    if not server.up:
        flags.append("fail?")
    slots = [_as_listed(owned)] if server is primary and owned else []
    if server is teller and server.is_primary:
        migrating = shard.migrating | server.taken
        slots += [f"[{slot}->-{to.primary.id}]" for slot, to in migrating.items()]
        slots += [f"[{slot}-<-{source.primary.id}]" for slot, source in shard.importing.items()]
    follows = "-" if server is primary else primary.id
    head = f"{server.id} {server.address}@16379 {','.join(flags)} {follows} 0 0 {epoch} connected"
    return " ".join([head, *slots]) + "\n"


@functools.lru_cache(maxsize=256)
def _as_listed(slots: SlotSet) -> str:
    return str(slots).replace(",", "")


def info(world: World, server: SimulatedServer, words: list[bytes]) -> bytes:
    copy = server.copy
    linked = server.shard.primary.up and (copy is None or copy.linked)
    offset = copy.offset if copy else server.shard.offset
    stream = copy.stream if copy and not copy.linked else server.shard.stream
    as_replica = [
        "role:slave",
        f"master_replid:{stream}",
        f"master_link_status:{'up' if linked else 'down'}",
        "master_sync_in_progress:0",
        f"slave_repl_offset:{offset}",
    ]
    sections = {
        b"server": [
            f"redis_version:{'7.0.0' if server.cursors == 'ordinary' else '7.4.0'}",
            "redis_mode:cluster",
            f"run_id:{server.name}run{server.run}",
            f"uptime_in_seconds:{int(world.now - server.started_at)}",
        ],
        b"memory": ["maxmemory_policy:noeviction"],
        b"replication": as_replica,
        b"commandstats": [
            f"cmdstat_migrate:calls={server.sent}",
            f"cmdstat_restore-asking:calls={server.received}",
            f"cmdstat_cluster|setslot:calls={server.setslots}",
        ],
    }
    if server.is_primary or server.is_deposed:
        sections[b"replication"] = [
            "role:master",
            f"connected_slaves:{len(server.shard.linked_replicas)}",
            f"master_replid:{stream}",
            f"master_replid2:{server.shard.promotions}",
            f"master_repl_offset:{offset}",
            "total_net_repl_input_bytes:0",
        ]
    lines = []
    for name in [word.lower() for word in words] or sections:
        if name not in sections:
            raise not_modelled(b"INFO", name)
        lines += [f"# {name.decode().title()}", *sections[name]]
    return "".join(line + "\r\n" for line in lines).encode()


def client(world: World, server: SimulatedServer, words: list[bytes]) -> bytes:
    if [word.lower() for word in words] != [b"list", b"type", b"replica"]:
        raise not_modelled(b"CLIENT", *words[:1])
    shard = server.shard
    replicas = shard.linked_replicas if server.is_primary else []
    starts = (max(shard.promoted_at, server.started_at, each.started_at) for each in replicas)
    return b"".join(b"flags=S age=%d\n" % (world.now - start) for start in starts)


def scan(world: World, server: SimulatedServer, words: list[bytes]) -> list[Any]:
    cursor, options = int(words[0]), options_of(b"SCAN", words[1:], b"MATCH", b"COUNT", b"TYPE")
    count = int(options.get(b"COUNT", 10))
    if count < 1:
        raise Refusal("ERR syntax error")
    if server.cursors == "claimed" and cursor and cursor not in server.issued:
        return [b"0", []]  # As some servers answer a cursor that they did not issue.
    in_slot_order = server.cursors == "slots"
    start = (cursor % SLOT_COUNT, cursor // SLOT_COUNT) if in_slot_order else (0, cursor)
    table = sorted(
        ((key_slot(key) if in_slot_order else 0, server.position(key)), key) for key in server.keys
    )
    ahead = [entry for entry in table if entry[0] >= start]
    size = min(world.page_size, count)
    slot, position = ahead[size][0] if len(ahead) > size else (0, 0)
    following = position * SLOT_COUNT + slot if in_slot_order else position
    server.issued.add(following)

    def is_wanted(key: bytes) -> bool:
        value = server.keys[key]
        alive = not value.has_expired(world.now)
        right_type = options.get(b"TYPE", b"").lower() in (b"", value.type.encode())
        return alive and right_type and matches(options.get(b"MATCH", b"*"), key)

    return [b"%d" % following, [key for _, key in ahead[:size] if is_wanted(key)]]


def time(world: World, server: SimulatedServer, words: list[bytes]) -> list[bytes]:
    return [b"%d" % part for part in divmod(int((_START_OF_TIME + world.now) * 1e6), 10**6)]


def claims_of(server: SimulatedServer) -> SlotSet:
    """The slots for which `server` answers keyed commands."""
    if server.copy:
        return server.copy.claims
    return server.shard.owned | SlotSet.of(server.taken) if server.is_primary else SlotSet()


COMMANDS: dict[bytes, Callable[[World, SimulatedServer, list[bytes]], Any]] = {
    b"CLIENT": client,
    b"CLUSTER": cluster,
    b"INFO": info,
    b"SCAN": scan,
    b"TIME": time,
    b"PING": lambda world, server, words: words[0] if words else b"PONG",
}
