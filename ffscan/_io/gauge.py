"""Watching how much room a node has left, and keeping each round trip to it within that."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from ffscan._errors import AccessError, NodeError
from ffscan._io.batch import cut
from ffscan._io.connection import Command, Link, pack
from ffscan.state._budget import UNBOUNDED, budget_of

T = TypeVar("T")

_FRESH = 0.01
"""Seconds after which the next round trip takes the question with it."""
_STALE = 1.0
"""Seconds after which the question has to be answered before much is sent or asked for."""
_STALE_IF_CRAMPED = 0.1
_ROUND_TRIPS_IN_A_TURN = 16
_CRAMPED = 1 << 15
"""A budget below which the 17 to 40 KB of another connection are worth saving."""
(_QUESTION,) = pack([("INFO", "memory")])


class Gauge:
    """One node's budget of bytes. A node that will not tell its room is taken to have plenty."""

    def __init__(self) -> None:
        self.budget = UNBOUNDED
        self._evicts = True
        self.slow_commands = trio.Lock()
        """Held by whoever sends commands that take the node all the time that a round trip may."""
        self._read_at = -math.inf

    @property
    def turn(self) -> int:
        """The bytes to send before others get the connection. A survey must not wait long."""
        return self.budget * _ROUND_TRIPS_IN_A_TURN

    @property
    def is_cramped(self) -> bool:
        return self.budget < _CRAMPED

    @property
    def is_about_to_evict(self) -> bool:
        return self.is_cramped and self._evicts

    def bound(self, talk: Callable[[Link], T]) -> Callable[[Link], T]:
        """`talk`, on a link that keeps to the budget and keeps it up to date."""
        now = trio.current_time()

        def bounded_talk(link: Link) -> T:
            if not link.denies_info and self.age(now) > (
                _STALE_IF_CRAMPED if self.is_cramped else _STALE
            ):
                self.note(link.exchange(_QUESTION, 1)[0], now)
            return talk(_BoundedLink(link, self, now))

        return bounded_talk

    def age(self, now: float) -> float:
        return now - self._read_at

    def note(self, reply: Any, now: float) -> None:
        """Take in a reply to the question. After a refusal for good, it is not asked again."""
        if isinstance(reply, bytes):
            self.budget, self._read_at = budget_of(reply), now
            self._evicts = b"maxmemory_policy:noeviction" not in reply
        elif isinstance(reply, AccessError) or not isinstance(reply, NodeError):
            self.budget, self._read_at = UNBOUNDED, math.inf


class _BoundedLink(Link):
    """Makes several round trips of an exchange that is over the budget.

    They follow each other on one link, so transactions and ASKING work as they do in one.

    A server evicts before it runs a command. So a long reply costs no key if it is the last of its
    round trip, and on a cramped node no command follows the question or a SCAN.
    """

    def __init__(self, link: Link, gauge: Gauge, now: float) -> None:
        self.name, self.address = link.name, link.address
        self._link, self._gauge, self._now = link, gauge, now

    @property
    def denies_info(self) -> bool:
        return self._link.denies_info

    @denies_info.setter
    def denies_info(self, denies: bool) -> None:
        self._link.denies_info = denies

    def ask(self, *commands: Command) -> list[Any]:
        if self._gauge.is_cramped and len(commands) > 1 and commands[0][0] == "SCAN":
            return self.ask(commands[0]) + self.ask(*commands[1:])
        return super().ask(*commands)

    def exchange(self, packed: bytes, count: int) -> list[Any]:
        values: list[Any] = []
        for piece, commands in cut(packed, count, lambda: self._gauge.budget):
            values += self._round_trip(piece, commands)
        return values

    def _round_trip(self, packed: bytes, count: int) -> list[Any]:
        if self.denies_info or self._gauge.is_cramped or self._gauge.age(self._now) <= _FRESH:
            return self._link.exchange(packed, count)
        values = self._link.exchange(_QUESTION + packed, count + 1)
        self._gauge.note(values.pop(0), self._now)
        return values
