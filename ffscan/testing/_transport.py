"""The transport that leads to simulated nodes, and what makes a run on it repeatable."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import hiredis
import trio

from ffscan import _tasks
from ffscan._errors import NodeError
from ffscan._io import faults
from ffscan._io.connection import Link
from ffscan.state._topology import SOCKET_MARK
from ffscan.testing._line import SimulatedLine
from ffscan.testing._model import World

T = TypeVar("T")


class SimulatedLink(Link):
    def __init__(self, world: World, address: str, before_command: Callable[[], object]) -> None:
        self.name = f"{SOCKET_MARK}{next(world.numbers)}"
        self.address = address
        self._world = world
        self._before_command = before_command
        self._line: SimulatedLine | None = None
        self._is_broken = False

    @property
    def is_usable(self) -> bool:
        return not self._is_broken and (self._line is None or self._line.is_open)

    def exchange(self, packed: bytes, count: int) -> list[Any]:
        commands = hiredis.Reader()
        commands.feed(packed)
        return [self._answer(commands.gets()) for _ in range(count)]

    def _answer(self, command: list[bytes]) -> Any:
        world = self._world
        if not (self._line and self._line.in_transaction):  # No fault splits a transaction.
            self._before_command()
        is_cut, world.cut_link = world.cut_link, False
        if self._line is None:
            server = world.find(self.address)
            if server is None or not server.up:
                raise self._failure("nothing listens there", faults.UNREACHABLE)
            self._line = SimulatedLine(world, server)
        if is_cut or not self.is_usable:
            raise self._failure("it closed the connection", faults.LOST)
        return self._line.answer(command)

    def _failure(self, problem: str, code: str) -> NodeError:
        self._is_broken = True
        return NodeError(f"cannot reach {self.address}: {problem}", code=code, node=self.address)


class SimulatedConnection:
    """Each conversation takes a millisecond or so, by the seed, so that tasks interleave."""

    def __init__(
        self, new_link: Callable[[], SimulatedLink], seed: str, lock: "threading.RLock"
    ) -> None:
        self._lock = lock
        self._new_link = new_link
        self._delays = random.Random(seed)
        self._link: SimulatedLink | None = None

    async def converse(self, talk: Callable[[Link], T]) -> T:
        await trio.sleep(self._delays.uniform(0.0001, 0.001))
        with self._lock:
            if self._link is None or not self._link.is_usable:
                self._link = self._new_link()
            result = talk(self._link)
        await trio.sleep(self._delays.uniform(0.0001, 0.001))
        return result

    def close(self) -> None:
        self._link = None


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed ffscan's jitter and Trio's order of tasks for the block, and then put both back."""
    # Trio has no public switch for this. Its own plugins for pytest and Hypothesis use these two.
    scheduler: Any = trio._core._run  # noqa: SLF001
    switch = "_ALLOW_DETERMINISTIC_SCHEDULING"
    generators = _tasks.JITTER, vars(scheduler)["_r"]
    states, was_on = [each.getstate() for each in generators], getattr(scheduler, switch)
    setattr(scheduler, switch, True)
    for each in generators:
        each.seed(seed)
    try:
        yield
    finally:
        setattr(scheduler, switch, was_on)
        for each, state in zip(generators, states, strict=True):
            each.setstate(state)
