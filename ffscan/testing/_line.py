"""One client's line to a simulated node: transactions, ASKING, READONLY and routing by slot."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ffscan._io import faults
from ffscan._keyspace.rows import ALONE
from ffscan.state import key_slot
from ffscan.testing import _data_commands, _node_commands
from ffscan.testing._data_commands import Key
from ffscan.testing._model import Refusal, SimulatedServer, World
from ffscan.testing._node_commands import claims_of, not_modelled
from ffscan.testing._scripts import TWINS

_SCRIPTING = frozenset(b"EVAL EVALSHA EVAL_RO EVALSHA_RO FCALL FCALL_RO".split())


@attrs.frozen
class _Call:
    """A command that is understood, and has not run yet."""

    name: bytes
    run: Callable[[], Any]
    keys: Sequence[Key] = ()


class SimulatedLine:
    def __init__(self, world: World, server: SimulatedServer) -> None:
        self.server = server
        self._world = world
        self._run = server.run
        self._asking = self._reads_replica = False
        self._queued: list[_Call] | None = None
        self._is_aborted = False

    @property
    def is_open(self) -> bool:
        """Whether the process that it was opened to is still there."""
        is_member = self.server.shard in self._world.shards
        return is_member and self.server.up and self.server.run == self._run

    @property
    def in_transaction(self) -> bool:
        return self._queued is not None

    def answer(self, command: list[bytes]) -> Any:
        """The reply as the client parses it, with an error reply as a value."""
        name = command[0].upper()
        try:
            return self._answer(name, command[1:])
        except Refusal as refusal:
            self._is_aborted = self.in_transaction
            return faults.from_reply(self.server.address, str(refusal))
        finally:
            if name != b"ASKING" and not self.in_transaction:
                self._asking = False

    def _answer(self, name: bytes, words: list[bytes]) -> Any:
        if name in (b"EXEC", b"DISCARD") and not words:
            return self._end_transaction(name)
        call = self._understand(name, words)
        self._route([call])
        if self._queued is None:
            return self._result(call)
        if name == b"MULTI":
            raise not_modelled(b"MULTI inside MULTI")  # Servers differ in whether it aborts.
        self._queued.append(call)
        return b"QUEUED"

    def _end_transaction(self, name: bytes) -> Any:
        queued, self._queued = self._queued, None
        if queued is None:
            raise Refusal(f"ERR {name.decode()} without MULTI")
        if name == b"DISCARD":
            return b"OK"
        self._route(queued)
        if self._is_aborted:
            raise Refusal("EXECABORT Transaction discarded because of previous errors.")
        return [self._result(call) for call in queued]

    def _result(self, call: _Call) -> Any:
        try:
            return call.run()
        except Refusal as error:
            refusal = error
        except (TypeError, ValueError, IndexError):
            refusal = not_modelled(call.name, b"with these arguments")
        return faults.from_reply(self.server.address, str(refusal))

    def _understand(self, name: bytes, words: list[bytes]) -> _Call:
        world, server = self._world, self.server
        if name in (b"ASKING", b"MULTI", b"READONLY", b"READWRITE") and not words:
            return _Call(name, functools.partial(self._switch, name))
        if name in _node_commands.COMMANDS:
            return _Call(name, lambda: _node_commands.COMMANDS[name](world, server, words))
        if name in _SCRIPTING:
            return self._understand_script(name, words)
        if name in (b"MEMORY", b"OBJECT") and words:
            name, words = name + b" " + words[0].upper(), words[1:]
        function = _data_commands.COMMANDS.get(name)
        if function is None:
            raise not_modelled(name)
        if not words:
            raise Refusal("ERR wrong number of arguments")
        if name in _data_commands.COUNTING:
            keys = [Key(world, server, word) for word in words]
            return _Call(name, lambda: sum(map(function, keys)), keys)
        key = Key(world, server, words[0])
        return _Call(name, functools.partial(function, key, *words[1:]), [key])

    def _understand_script(self, name: bytes, words: list[bytes]) -> _Call:
        """There is no Lua here. The scripts of the keyspace jobs have twins in Python."""
        match name, words:
            case b"EVAL", [source, count, *arguments]:
                digest = hashlib.sha1(source, usedforsecurity=False).hexdigest()
            case b"EVALSHA", [source, count, *arguments]:
                digest = source.decode("latin-1").lower()
            case _:
                digest = ""
        if digest not in TWINS:
            raise not_modelled(name, b"with this script")
        if self._reads_replica and not self.server.is_primary:
            raise not_modelled(name, b"on a replica")
        twin, key_named = TWINS[digest], functools.partial(Key, self._world, self.server)
        keys, arguments = list(map(key_named, arguments[: int(count)])), arguments[int(count) :]
        width = twin.width or int(arguments[twin.options - 1])

        def handle(at: int) -> Any:
            key, rest = key_named(arguments[at]), arguments[at + 1 : at + width]
            own = list(map(key_named, arguments[at : at + twin.keys]))
            call = _Call(name, lambda: twin.handle(key, arguments[: twin.options], *rest), own)
            try:
                if not keys:
                    self._route([call])
            except Refusal:
                return ALONE
            return call.run()

        def run() -> list[Any]:
            if name == b"EVALSHA" and not self.server.has_script:
                raise Refusal("NOSCRIPT No matching script.")
            self.server.has_script = True
            return list(map(handle, range(twin.options, len(arguments), width)))

        return _Call(name, run, keys)

    def _switch(self, name: bytes) -> bytes:
        if name == b"ASKING":
            self._asking = True
        elif name == b"MULTI":
            self._queued, self._is_aborted = [], False
        else:
            self._reads_replica = name == b"READONLY"
        return b"OK"

    def _route(self, calls: list[_Call]) -> None:
        """Raise unless this node may run the calls. A transaction is judged as a whole."""
        keys = {key.name: key for call in calls for key in call.keys}
        if not keys:
            return
        slot, *other_slots = set(map(key_slot, keys))
        if other_slots:
            raise Refusal("CROSSSLOT Keys in request don't hash to the same slot")
        server, shard = self.server, self.server.shard
        if server.is_primary and not shard.has_quorum:
            raise Refusal("CLUSTERDOWN The cluster is down")
        is_owner = slot in claims_of(server)
        migrating = shard.migrating | server.taken
        target = migrating.get(slot) if is_owner and server.is_primary else None
        is_importing = self._asking and server.is_primary and slot in shard.importing
        if target or is_importing:
            missing = sum(key.peek() is None for key in keys.values())
            if target and missing == len(keys):
                raise Refusal(f"ASK {slot} {target.primary.address}")
            if missing and len(keys) > 1:
                raise Refusal("TRYAGAIN Multiple keys request during rehashing of slot")
        elif not (is_owner or self._serves_from_copy(slot, calls)):
            claims = self._world.view_of(server).values()
            owner = next(each.primary for each in claims if slot in each.owned)
            raise Refusal(f"MOVED {slot} {owner.address}")

    def _serves_from_copy(self, slot: int, calls: list[_Call]) -> bool:
        only_reads = not any(call.name in _data_commands.WRITING for call in calls)
        return self._reads_replica and only_reads and slot in self.server.shard.owned
