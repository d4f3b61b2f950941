"""`SimulatedCluster`: a model, a schedule of faults, and the ways to talk to it."""

import collections
import contextlib
import functools
import random
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Set
from typing import Any, Literal, TypeVar

import trio
import trio.testing

from ffscan import _checks
from ffscan._errors import ConfigError, NodeError
from ffscan._io.client import PATIENCE, Client, open_client
from ffscan._io.connection import Command
from ffscan._io.endpoint import Endpoint, parse_endpoint
from ffscan._io.guard import to_bytes
from ffscan._runner.wrong_loop import needs_asyncio
from ffscan.aio._client import bridged_client
from ffscan.state import KeyFilter, Observation, Request, conversation, key_slot
from ffscan.state._slots import SLOT_COUNT
from ffscan.testing._faults import FAULT_KINDS, Fault, Picker, strike
from ffscan.testing._model import Value, World
from ffscan.testing._transport import SimulatedConnection, SimulatedLink, seeded

T = TypeVar("T")

_TAGS = "bfcgad"
"""Hash tags for keys that are given as a count. Two lie in each third of the slots."""
_CALM = 10
"""Commands between the last fault and the healing."""
_WORD = bytes | str | int | float
_check_count = _checks.whole(0, 10**6)
_check_seed = _checks.whole(0, 2**64)
_check_request = _checks.holds(
    lambda value: isinstance(value, Request), "one request, such as next_addresses(...)[0]"
)
_check_command = _checks.holds(
    lambda value: isinstance(value, list | tuple) and value, 'a list of words, such as ["PING"]'
)


class SimulatedCluster:
    """A cluster in memory, on which ffscan's real client and scans run, with no socket or thread.

    Faults strike between commands, from the moment that the first client has connected. When they
    have run out, the cluster heals, so a scan must be able to end. A command that is not modelled
    gets an error reply that says so.

    Args:
        primaries: How many, from 1 to 100.
        replicas: How many for each primary, from 0 to 9.
        keys: A count, or names of strings, or a mapping from names to values. A value is text, a
            number or bytes for a string, a dict for a hash, or a set.
        faults: A count of faults that `seed` chooses, or a schedule of your own.
        seed: Decides the faults, hash seeds, delays and the order of tasks. On a mock clock, the
            same arguments give the same run.
        cursors: "slots" has slot-ordered cursors, "ordinary" has not, "claimed" has ordinary ones
            and reports a version with slot order, and "mixed" has some nodes of each kind.
        lists_slots: False takes away the commands that list a slot, as some servers do.

    Raises:
        ConfigError: An argument is wrong.
    """

    def __init__(
        self,
        *,
        primaries: int = 3,
        replicas: int = 1,
        keys: int | Iterable[bytes | str] | Mapping[Any, Any] = 30,
        faults: int | Iterable[Fault] = 0,
        seed: int = 0,
        cursors: Literal["slots", "ordinary", "claimed", "mixed"] = "slots",
        lists_slots: bool = True,
    ) -> None:
        _checks.whole(1, 100)("primaries", primaries)
        _checks.whole(0, 9)("replicas", replicas)
        _check_seed("seed", seed)
        _checks.one_of("slots", "ordinary", "claimed", "mixed")("cursors", cursors)
        _checks.flag("lists_slots", lists_slots)
        schedule = _schedule_of(faults, seed)
        if isinstance(keys, Iterator | Set):  # So that the repr makes the same cluster again.
            keys = sorted(keys, key=_word)
        self.history: list[str] = []
        """The faults that have struck so far, a line each."""
        self._arguments = (
            f"primaries={primaries}, replicas={replicas}, keys={keys!r}, "
            f"faults={faults if isinstance(faults, int) else schedule}, seed={seed}, "
            f"cursors={cursors!r}, lists_slots={lists_slots}"
        )
        self._seed = seed
        self._world = World(primaries=primaries, replicas=replicas, cursors=cursors, seed=seed)
        self._world.lists_slots = lists_slots
        _store(self._world, keys)
        healing = [Fault("heal", after=_CALM)] if schedule else []
        self._schedule = collections.deque([*schedule, *healing])
        self._commands = self._last_fault_at = 0
        self._connecting = self._clients = 0
        self._clock_start = 0.0
        self._lock = threading.RLock()
        """Under asyncio, each client reaches the model from a thread of its own."""
        self._session = contextlib.ExitStack()

    def __repr__(self) -> str:
        return f"SimulatedCluster({self._arguments})"

    @property
    def stable_keys(self) -> frozenset[bytes]:
        """The first keys, less those deleted, expired or lost since. A scan must deliver them all.

        A key that comes back, because the write that deleted it was lost, is not among them.
        """
        with self._lock:
            return frozenset(self._world.stable_keys - self._expired_keys())

    @property
    def keys(self) -> frozenset[bytes]:
        """All live keys at present."""
        with self._lock:
            stored = {key for shard in self._world.shards for key in shard.keys}
            return frozenset(stored - self._world.strays - self._expired_keys())

    @property
    def addresses(self) -> list[str]:
        """Those of the primaries at present, and then those of the replicas."""
        servers = sorted(self._world.servers, key=lambda server: not server.is_primary)
        return [server.address for server in servers]

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Client]:
        """A real `Client`. No fault strikes while it connects. Under Trio, use a mock clock.

        Under asyncio it is a `ffscan.aio.Client`, and waiting takes real time.
        Several may be open at once. The cluster's time passes only while one is.
        """
        on_trio = trio.lowlevel.in_trio_run()
        async with self._connect() if on_trio else bridged_client(self._connect) as client:
            yield client

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        endpoint = parse_endpoint("redis://" + ",".join(self.addresses))
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._in_use())
            self._connecting += 1
            try:
                opening = open_client(endpoint, PATIENCE, self._connection)
                client = await stack.enter_async_context(opening)
            finally:
                self._connecting -= 1
            yield client

    def run(self, work: Callable[..., Awaitable[T]], /, *args: Any) -> T:
        """Return `await work(client, *args)`, run on a mock clock that jumps when all tasks wait.

        An exception that comes out has the history as a note. A later run finds the cluster as
        this one left it, with the faults that are still to come.
        """
        _checks.function("work", work)
        if trio.lowlevel.in_trio_run():
            raise ConfigError("run starts Trio itself; in async code, use cluster.connect()")

        async def main() -> T:
            async with self.connect() as client:
                running = work(client, *args)
                if not isinstance(running, Awaitable):
                    raise ConfigError("work must be an async function that takes the client")
                return await running

        try:
            return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        except BaseException as error:  # What `pytest.fail` raises is no `Exception`.
            if needs_asyncio(error):
                error.add_note("run uses Trio; in a test under asyncio, use cluster.connect()")
            error.add_note("\n".join([f"{self!r} went through:", *(self.history or ["no fault"])]))
            raise

    def answer(self, request: Request, wanted: KeyFilter | None = None) -> Observation:
        """Answer a request of `ffscan.state`, with faults between the commands behind it.

        `wanted` is the scan's `state.filter`, and None takes every key. It needs no Trio.
        """
        _check_request("request", request)
        talk = conversation(request, wanted or KeyFilter(), seeds=self.addresses)
        try:
            address, commands = next(talk)
            while True:
                try:
                    replies: list[Any] | Exception = self.call(address, *commands)
                except NodeError as error:
                    replies = error
                address, commands = talk.send(replies)
        except StopIteration as end:
            observation: Observation = end.value
            return observation

    def call(self, address: str, *commands: Command) -> list[Any]:
        """Send commands to one node, and return its replies, with error replies as values.

        Raises `NodeError` if the node is down, or the connection is lost.
        """
        for command in commands:
            _check_command("a command", command)
        with self._lock:
            return self._link(address).ask(*commands)

    def strike(self, kind: str, *, slot: int | None = None, choice: int = 0) -> bool:
        """Let one of `FAULT_KINDS` strike now, and return whether it could.

        With `slot`, it strikes that slot or its owner. `choice` decides everything else. Only a
        slot that has held a key can migrate. Raises `ConfigError` for an unknown kind or slot.
        """
        fault = Fault(kind, choice)
        _check_seed("choice", choice)
        _checks.optional(_checks.whole(0, SLOT_COUNT - 1))("slot", slot)
        with self._lock:
            story = strike(self._world, fault.kind, Picker(fault.choice, slot))
        if story is not None:
            unit = "command" if self._commands == 1 else "commands"
            self.history.append(f"after {self._commands} {unit}: {story}")
        return story is not None

    def heal(self) -> None:
        """Drop the faults that are still to come, and bring all nodes back.

        Slots stay where they are, even half migrated.
        """
        self._schedule.clear()
        self._world.cut_link = False
        self.strike("heal")

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """From its first client to its last, the cluster follows Trio's clock and seeds Trio."""
        if not self._clients:
            self._session.enter_context(seeded(self._seed))
            self._clock = trio.lowlevel.current_clock()
            self._clock_start = self._clock.current_time() - self._world.now
        self._clients += 1
        try:
            yield
        finally:
            self._follow_clock()
            self._clients -= 1
            if not self._clients:
                self._session.close()

    def _follow_clock(self) -> None:
        if self._clients:
            self._world.now = self._clock.current_time() - self._clock_start

    def _expired_keys(self) -> set[bytes]:
        """Those that no command has yet come across and removed."""
        self._follow_clock()
        return {
            key
            for shard in self._world.shards
            for key, value in shard.keys.items()
            if value.has_expired(self._world.now)
        }

    def _connection(self, endpoint: Endpoint, address: str) -> SimulatedConnection:
        return SimulatedConnection(
            functools.partial(self._link, address), f"{self._seed} {address}", self._lock
        )

    def _link(self, address: str) -> SimulatedLink:
        return SimulatedLink(self._world, address, self._before_command)

    def _before_command(self) -> None:
        self._follow_clock()
        if self._connecting:
            return
        schedule = self._schedule
        while schedule and self._commands - self._last_fault_at >= schedule[0].after:
            fault = schedule.popleft()
            self._last_fault_at = self._commands
            self.strike(fault.kind, choice=fault.choice)
        self._commands += 1


def _schedule_of(faults: int | Iterable[Fault], seed: int) -> list[Fault]:
    if isinstance(faults, int):
        return _random_faults(faults, seed)
    schedule = list(faults) if isinstance(faults, Iterable) else None
    if schedule is None or not all(isinstance(each, Fault) for each in schedule):
        raise ConfigError("faults must be a count, or a list of ffscan.testing.Fault")
    for fault in schedule:
        _check_count("a fault's after", fault.after)
        _check_seed("a fault's choice", fault.choice)
    return schedule


def _random_faults(count: int, seed: int) -> list[Fault]:
    """Each seed favours a few kinds, since a fault of the rule often needs one kind many times."""
    _check_count("faults", count)
    chance = random.Random(seed)
    kinds = chance.sample(FAULT_KINDS, chance.randint(1, 4))
    kinds.append(chance.choice(["open_migration", "bounce_keys", "migrate_atomically"]))
    longest = chance.choice([2, 4, 8])
    return [
        Fault(chance.choice(kinds), chance.randrange(1000), chance.randint(0, longest))
        for _ in range(count)
    ]


def _store(world: World, keys: int | Iterable[bytes | str] | Mapping[Any, Any]) -> None:
    if isinstance(keys, bytes | str) or not isinstance(keys, int | Iterable):
        raise ConfigError("keys must be a count, a list of names or a mapping, even for one key")
    if isinstance(keys, int):
        _check_count("keys", keys)
        keys = [f"{{{_TAGS[number % len(_TAGS)]}}}key:{number}" for number in range(keys)]
    values = keys if isinstance(keys, Mapping) else dict.fromkeys(map(_word, keys), b"1")
    for name, content in values.items():
        key = _word(name)
        world.owner(key_slot(key)).keys[key] = _value_of(content)
        world.slots.setdefault(key_slot(key), key)
        world.stable_keys.add(key)
    for shard in world.shards:
        shard.saved = shard.snapshot()
    # COUNT is a hint. Small pages leave room for faults, whatever COUNT a scan asks for.
    world.page_size = max(3, len(values) // 10 // len(world.shards))


def _value_of(content: object) -> Value:
    if isinstance(content, Mapping | Set) and not content:
        raise ConfigError("a server holds no empty hash or set; give it a member, or leave it out")
    if isinstance(content, Mapping):
        return Value("hash", {_word(field): _word(each) for field, each in content.items()})
    if isinstance(content, Set):
        return Value("set", dict.fromkeys(sorted(map(_word, content))))
    if not isinstance(content, _WORD):
        raise ConfigError(
            f"a key's value must be text, bytes, a number, a dict or a set, "
            f"not {type(content).__name__}"
        )
    return Value("string", to_bytes(content))


def _word(word: object) -> bytes:
    if not isinstance(word, _WORD):
        raise ConfigError(
            f"a name, field or member must be text, bytes or a number, not {type(word).__name__}"
        )
    return to_bytes(word)
