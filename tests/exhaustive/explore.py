"""Every interleaving of a subject's steps with up to so many moves, the fewest moves first.

A state is a place of the subject and a world. Steps of the real code cost far more than anything
else, so each place keeps its set of worlds, and a step is taken once for all that answer alike.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Protocol

from tests.exhaustive import model, replies
from tests.exhaustive.model import Move, World

Place = Hashable
Ask = tuple[str, tuple]


class Step(NamedTuple):
    """One thing that ffscan may do next. `then` gives the next place, from the replies if any."""

    then: Callable[[tuple | None], Place]
    ask: Ask | None = None
    words: str = ""
    effect: Callable[[World], World] | None = None


class Subject(Protocol):
    start: Place

    def steps(self, place: Place) -> list[Step]:
        """None at the end. Always to take the first must be a fair schedule."""

    def resumed(self, place: Place) -> Place | None:
        """The place after a stop here, and a resume from the latest token."""

    def is_safe(self, place: Place) -> bool:
        """Whether it has done all that it owes, so that only its ending is left to check."""

    def wrong(self, place: Place, world: World) -> str | None:
        """What is untrue about stopping here."""

    def must_end(self, world: World) -> bool: ...


class Counterexample(AssertionError):
    """Its message is a history with the fewest moves."""


class Memo(dict):
    def __init__(self, compute):
        self.compute = compute

    def __missing__(self, key):
        value = self[key] = self.compute(key)
        return value


class Worlds:
    """The worlds that a menu of moves reaches, by number. None of this depends on ffscan."""

    def __init__(self, moves: Iterable[Move]) -> None:
        self.moves, self.all = list(moves), []
        self.number = Memo(lambda world: self.all.append(world) or len(self.all) - 1)
        self.after_move = Memo(self._after_move)
        self.after_step = Memo(lambda how: Memo(functools.partial(self._after_step, *how)))
        self._replies = {}

    def _after_move(self, number: int) -> dict[int, str]:
        found = (each for move in self.moves for each in move(self.all[number]))
        settled = ((words, model.replicate(world)) for words, world in found)
        # A script may go beyond what is promised, where the rule sees more than that.
        allowed = (each for each in settled if each[1].played or model.is_promised(each[1]))
        return {self.number[world]: words for words, world in allowed}

    def _after_step(self, ask: Ask | None, effect, number: int) -> tuple["Said", int]:
        before = self.all[number]
        said, after = replies.exchange(before, *ask) if ask else (None, before)
        after = effect(after) if effect else after
        said = self._replies.setdefault(said, Said(said))
        return said, number if after is before else self.number[after]


class Said:
    """Replies, of which equal ones are one object, and so are quick to look up."""

    __slots__ = ("replies",)

    def __init__(self, replies: tuple | None) -> None:
        self.replies = replies


class Spot:
    """A place, with the worlds in which it was reached and how it was first reached in each."""

    __slots__ = ("ends", "exits", "is_safe", "place", "reached")

    def __init__(self, place: Place, is_safe: bool) -> None:
        self.place, self.is_safe = place, is_safe
        self.exits: list[tuple[Step, Memo, dict[Said, Spot]]] | None = None
        self.reached: dict[int, tuple[Spot, object] | None] = {}
        self.ends: set[int] = set()


_MOVE, _RESUME = "move", "resume"


class Search:
    def __init__(self, subject: Subject, worlds: Worlds, starts: Iterable[World], *, resumes: bool):
        self._subject, self._worlds, self._resumes = subject, worlds, resumes
        self._spots = Memo(lambda place: Spot(place, subject.is_safe(place)))
        self._must_end = Memo(lambda number: subject.must_end(worlds.all[number]))
        self._waiting = collections.OrderedDict[Spot, list[int]]()
        self._latest: list[tuple[Spot, list[int]]] = []
        self._to_the_end = True
        self.moves, self.states = -1, 0
        self._visit(self._spots[subject.start], [worlds.number[each] for each in starts], None)

    def deepen(self, *, to_the_end: bool) -> None:
        """Explore the histories with one more move. The first call explores those with none.

        Unless `to_the_end`, a history is dropped once it can no longer give a wrong result.
        """
        self.moves, self._to_the_end = self.moves + 1, to_the_end
        latest, self._latest = self._latest, []
        for spot, numbers in latest:
            self._strike(spot, numbers)
        while self._waiting:
            spot, numbers = self._waiting.popitem(last=False)
            self._latest.append((spot, numbers))
            self._go_on(spot, numbers)
        if to_the_end:
            for spot, numbers in self._latest:
                for number in filter(self._must_end.__getitem__, numbers):
                    if number not in spot.ends:
                        self._require_an_end(spot, number)

    def _strike(self, spot: Spot, numbers: list[int]) -> None:
        """Only an exchange can tell when a move came, so moves wait for the next exchange."""
        if any(step.ask for step, _, _ in spot.exits):
            after = set().union(*map(self._worlds.after_move.__getitem__, numbers))
            self._visit(spot, after, (spot, _MOVE))
        if self._resumes and (place := self._subject.resumed(spot.place)):
            self._visit(self._spots[place], numbers, (spot, _RESUME))

    def _visit(self, spot: Spot, numbers: Iterable[int], how: tuple[Spot, object] | None) -> None:
        if self._to_the_end or not spot.is_safe:
            new = set(numbers).difference(spot.reached)
            if new:
                spot.reached.update(dict.fromkeys(new, how))
                self._waiting.setdefault(spot, []).extend(new)
                self.states += len(new)

    def _go_on(self, spot: Spot, numbers: list[int]) -> None:
        if spot.exits is None:
            after = self._worlds.after_step
            steps = self._subject.steps(spot.place)
            spot.exits = [(step, after[step.ask, step.effect], {}) for step in steps]
        if not spot.exits:
            for number in numbers:
                if wrong := self._subject.wrong(spot.place, self._worlds.all[number]):
                    raise self._failure(spot, number, [wrong])
        for exit in spot.exits:
            step, outcomes, nexts = exit
            alike = collections.defaultdict(list)
            for said, after in map(outcomes.__getitem__, numbers):
                alike[said].append(after)
            for said, afters in alike.items():
                if said not in nexts:
                    try:
                        nexts[said] = self._spots[step.then(said.replies)]
                    except Exception as error:
                        number = next(each for each in numbers if outcomes[each][0] is said)
                        last = [*_told(step, said), f"ffscan raises {error!r}"]
                        raise self._failure(spot, number, last) from error
                self._visit(nexts[said], afters, (spot, exit))

    def _require_an_end(self, first: Spot, first_number: int) -> None:
        spot, number, path = first, first_number, {}
        while spot.exits and number not in spot.ends:
            if (spot, number) in path:
                told = [line for each in path.values() for line in _told(*each)]
                lines = ["* the moves stop", *told, "It has been here before, and will never end."]
                raise self._failure(first, first_number, lines)
            step, outcomes, nexts = spot.exits[0]
            said, after = outcomes[number]
            path[spot, number] = step, said
            spot, number = nexts[said], after
        for spot, number in path:
            spot.ends.add(number)

    def _failure(self, spot: Spot, number: int, last: list[str]) -> Counterexample:
        lines = last[::-1]
        while how := spot.reached[number]:
            here, (spot, exit) = spot, how
            # The earliest world that leads here was reached with the fewest moves.
            if exit is _RESUME:
                lines.append("* ffscan is stopped, and resumed from its latest token")
            elif exit is _MOVE:
                moves = self._worlds.after_move
                before = next(each for each in spot.reached if number in moves[each])
                lines.append(f"* {moves[before][number]}")
                number = before
            else:
                step, outcomes, nexts = exit
                before = next(
                    each
                    for each in spot.reached
                    if outcomes[each][1] == number and nexts.get(outcomes[each][0]) is here
                )
                lines += reversed([*_told(step, outcomes[before][0])])
                number = before
        lines.append(_describe(self._worlds.all[number]))
        return Counterexample("\n".join([f"a history of {self.moves} moves (*):", *lines[::-1]]))


def _told(step: Step, said: Said) -> Iterator[str]:
    if step.words:
        yield f"  {step.words}"
    if step.ask:
        yield f"      {replies.in_words(*step.ask, said.replies)}"


def _describe(world: World) -> str:
    def about(server: model.Server) -> str:
        if server.follows:
            return f"{server.name} follows {server.follows}"
        marks = [f", migrates {slot} to {to}" for slot, to in sorted(server.migrating)]
        marks += [f", imports {slot}" for slot in sorted(server.importing)]
        has = ", ".join(sorted(server.keys)) or "no key"
        return f"{server.name} (epoch {server.epoch}) has {has}{''.join(marks)}"

    return f"At first, {'; '.join(map(about, world.servers))}."
