"""The loops that are checked: a scan, a job and a member walk, each on the real `ffscan.state`.

No time passes in them, so they never run out of patience, and every ending claims to be complete.
"""

import functools
from typing import NamedTuple

import attrs

from ffscan import state
from ffscan._errors import NodeError
from ffscan.state import _member_rule, _rule, _work
from ffscan.state._resume import use_replicas
from tests.exhaustive import model
from tests.exhaustive.explore import Step
from tests.exhaustive.model import NONE, World
from tests.exhaustive.replies import LOST, MEMBERS, NAME, Refusal, address_of, real_name, short_name
from tests.exhaustive.talks import Box, Talk, Talks

SHARD = 1, 4096
"""Slots 4 to 7."""
_SECTIONS = "server", "commandstats", "replication"
_WITNESS = ("CLUSTER", "NODES"), ("CLUSTER", "INFO"), *(("INFO", each) for each in _SECTIONS)


def _word(address: str, results: tuple) -> state.Node:
    nodes, health, *info = results[-len(_WITNESS) :]
    return state.parse_node(address, "", nodes, health, b"".join(info))


def _all_known(world: World) -> state.Topology:
    nodes = [state.Node(id=s.name, address=address_of(s.name), process="") for s in world.servers]
    return state.Topology(nodes, cluster=not world.named)


def _go(place, words: str, **more) -> Step:
    return Step(lambda _: place, words=words, **more)


class Task(NamedTuple):
    request: Box
    talk: Talk | Box
    """A box once it has its observation."""


class Scanning(NamedTuple):
    scan: Box
    topology: Box
    tasks: tuple[Task, ...] = ()
    served: frozenset[str] = NONE
    """The watched keys that were delivered or, in a job, truly answered for."""
    missed: frozenset[str] = NONE
    """Those that have seemed gone to a job since its latest review."""
    spared: frozenset[str] = NONE
    """Those that get no turn, as their slot is repeated only for keys that had seemed gone."""


class Scan:
    """Any request that is due may go next, and a survey may come at any time.

    With `at_once=2`, a survey and another request may be under way together, and be applied in
    either order.
    """

    def __init__(self, world: World, *, type: str | None = None, at_once: int = 1) -> None:
        scan = state.ScanState.start(type=type, shard=SHARD)
        scan = use_replicas(scan, world.reads_replicas)
        self.talks = Talks(scan.filter, world)
        self.box, self._at_once = self.talks.box, at_once
        self.watched = frozenset(key for key in world.lasting if key[0] in "xy")
        self.unknown, self._some_topology = self.box(None), self.box(state.Topology(()))
        self.start = Scanning(self.box(scan), self.unknown)
        self._due = functools.cache(self._due)
        self._absorb = functools.cache(self._absorb)
        self.through_token = functools.cache(self.through_token)

    def steps(self, place: Scanning) -> list[Step]:
        steps = [self._step_of(place, task) for task in place.tasks]
        if len(place.tasks) < self._at_once:
            for task, words in self._due(place.scan, place.topology):
                is_survey = isinstance(task.request.value, state.Survey)
                if all(isinstance(t.request.value, state.Survey) != is_survey for t in place.tasks):
                    tasks = (task, *place.tasks) if is_survey else (*place.tasks, task)
                    steps.append(_go(self._forgetting(place._replace(tasks=tasks)), words))
        return steps

    def _forgetting(self, place: Scanning) -> Scanning:
        """A survey that runs alone replaces the topology before anything can look at it."""
        topology, request = place.topology.value, place.tasks[0].request.value
        cannot_fail = topology and topology.cluster  # Some node of the model always answers.
        if self._at_once == 1 and isinstance(request, state.Survey) and cannot_fail:
            return place._replace(topology=self._some_topology)
        return place

    def _due(self, scan: Box, topology: Box) -> list[tuple[Task, str]]:
        watch = state.Watch(topology=topology.value, survey_took=1)
        requests = list(state.requests_due(scan.value, watch, now=0))
        if requests:
            requests.append(state.Survey.of(scan.value))
        return [self._task(each, topology) for each in dict.fromkeys(requests)]

    def _task(self, request: state.Request, topology: Box) -> tuple[Task, str]:
        match request:
            case state.Survey():
                return Task(self.box(request), self.talks.survey(topology.value)), "a survey begins"
            case state.ScanPage():
                words = f"a page is asked of {request.node.id}"
            case state.ReadSlots():
                words = f"a read of slots {request.slots} begins"
        return Task(self.box(request), self.talks.answering(request)), words

    def _step_of(self, place: Scanning, task: Task) -> Step:
        if isinstance(task.talk, Box):
            words = f"the answer to the {task.request.value.queue} is applied"
            return Step(lambda _: self._apply(place, task, task.talk), words=words)

        def then(replies: tuple) -> Scanning:
            talk = self.talks.after(task.talk, replies)
            if isinstance(talk, Box) and self._at_once == 1:
                return self._apply(place, task, talk)
            tasks = (Task(task.request, talk) if each is task else each for each in place.tasks)
            return place._replace(tasks=tuple(tasks))

        return Step(then, task.talk.ask)

    def _apply(self, place: Scanning, task: Task, observation: Box):
        is_first = place.topology is self.unknown
        scan, topology, keys = self._absorb(place.scan, is_first, task.request, observation)
        topology = topology or place.topology
        tasks = tuple(each for each in place.tasks if each is not task)
        return self.deliver(place, place._replace(scan=scan, topology=topology, tasks=tasks), keys)

    def _absorb(self, scan: Box, is_first: bool, request: Box, observation: Box) -> tuple:
        """What the earlier topology says bears only on when to give up."""
        watch = state.Watch(topology=None if is_first else self._some_topology.value)
        seen = attrs.evolve(observation.value, request=request.value)
        after = state.step(scan.value, watch, seen, now=0)
        topology = self.box(seen.topology) if isinstance(seen, state.Surveyed) else None
        return self.box(after.state), topology, frozenset(map(short_name, after.keys))

    def deliver(self, before: Scanning, after: Scanning, keys: frozenset[str]):
        return after._replace(served=after.served | keys & self.watched)

    def through_token(self, scan: Box) -> Box:
        return self.box(state.ScanState.from_token(scan.value.to_token()))

    def resumed(self, place: Scanning) -> Scanning | None:
        """A request that is dropped has changed nothing, so it need not have been begun."""
        if not place.tasks:
            return Scanning(self.through_token(place.scan), self.unknown, (), place.served)
        return None

    def is_safe(self, place: Scanning) -> bool:
        return place.served == self.watched

    def wrong(self, place: Scanning, world: World) -> str | None:
        missed = self.watched & world.lasting - place.served
        return missed and f"The scan is complete, and never delivered {', '.join(sorted(missed))}."

    def must_end(self, world: World) -> bool:
        return model.is_healthy(world)


class Reviewing(NamedTuple):
    scan: Box
    served: frozenset[str]
    takes_up: bool
    missed: frozenset[str] = NONE
    survey: Talk | None = None


class Working(NamedTuple):
    saved: Box
    """The state before this page, which is the latest to have been saved."""
    after: Scanning
    keys: tuple[str, ...]
    redirect: tuple[str, bool] | None = None
    """Where the first key's command goes next, and whether with ASKING."""


class Ended(NamedTuple):
    scan: Box
    served: frozenset[str]


class Job(Scan):
    """Looks up each watched key that the scan delivers or, if it `writes`, deletes it.

    A command goes first to any node at all, as the client's map of slots may be old.
    """

    def __init__(self, world: World, *, writes: bool) -> None:
        super().__init__(world)
        self._writes, self._known = writes, _all_known(world)
        self._addresses = [NAME] if world.named else [node.address for node in self._known.nodes]
        self._review = functools.cache(self._review)
        self._missed = functools.cache(self._missed)
        self.start = Reviewing(self.start.scan, NONE, takes_up=True)

    def steps(self, place) -> list[Step]:
        match place:
            case Reviewing(survey=None):
                first = self.talks.survey(self._known)
                then = functools.partial(self._surveying, place, first)
                return [Step(then, first.ask, "a review begins", _begin_review)]
            case Reviewing(survey=talk):
                return [Step(functools.partial(self._surveying, place, talk), talk.ask)]
            case Working():
                routes = (
                    [place.redirect] if place.redirect else [(a, False) for a in self._addresses]
                )
                command = "DEL" if self._writes else "EXISTS", real_name(place.keys[0])
                then = functools.partial(self._worked, place)
                return [Step(then, (to, (*[("ASKING",)] * asks, command))) for to, asks in routes]
            case Scanning():
                return super().steps(place)
        return []

    def _surveying(self, place: Reviewing, talk: Talk, replies: tuple):
        talk = self.talks.after(talk, replies)
        if isinstance(talk, Talk):
            return place._replace(survey=talk)
        if isinstance(talk.value, state.Failed):
            return place._replace(survey=None)
        scan, second_look = self._review(place.scan, talk, place.takes_up)
        if scan.value.finished:
            return Ended(scan, place.served)
        spared = model.within(self.watched - place.missed, second_look)
        return Scanning(scan, self.unknown, served=place.served, spared=spared)

    def _review(self, scan: Box, surveyed: Box, takes_up: bool) -> tuple[Box, state.SlotSet]:
        before, survey = scan.value, surveyed.value.topology
        if not takes_up:
            return self.box(state.review(before, survey)), _work.merely_unanswered(before, survey)
        after = state.take_up(before, survey, writes=self._writes)
        return self.box(_work.placed(after, before, survey, 1)), state.SlotSet()

    def deliver(self, before: Scanning, after: Scanning, keys: frozenset[str]):
        return self._next(before.scan, after, tuple(sorted(keys & self.watched - after.spared)))

    def _next(self, saved: Box, after: Scanning, keys: tuple[str, ...]):
        if keys:
            return Working(saved, after, keys)
        if after.scan.value.remaining:
            return after
        return Reviewing(after.scan, after.served, takes_up=False, missed=after.missed)

    def _worked(self, place: Working, replies: tuple):
        reply, after, key = LOST if replies is LOST else replies[-1], place.after, place.keys[0]
        if type(reply) is Refusal:
            code, *_, address = reply.words.split()
            redirect = (address, code == "ASK") if code in ("ASK", "MOVED") else None
            return place._replace(redirect=redirect)
        if not reply:
            scan = self._missed(after.scan, model.slot_of(key))
            after = after._replace(scan=scan, missed=after.missed | {key})
        elif not self._writes:
            after = after._replace(served=after.served | {key})
        return self._next(place.saved, after, place.keys[1:])

    def _missed(self, scan: Box, slot: int) -> Box:
        return self.box(state.seemed_gone(scan.value, state.SlotSet.of([slot])))

    def resumed(self, place) -> Reviewing | None:
        match place:
            case Working(saved=scan, after=Scanning(served=served)):
                return Reviewing(self.through_token(scan), served, takes_up=True)
            case Scanning(tasks=()) | Reviewing(survey=None) | Ended():
                return Reviewing(self.through_token(place.scan), place.served, takes_up=True)
        return None

    def is_safe(self, place) -> bool:
        return super().is_safe(place.after if isinstance(place, Working) else place)

    def wrong(self, place: Ended, world: World) -> str | None:
        if self._writes:
            left = "" if world.too_late else ", ".join(sorted(self.watched & world.existing))
            return left and f"The delete is complete, and has left {left}."
        missed = ", ".join(sorted(self.watched & world.lasting - place.served))
        return missed and f"The job is complete, and never found {missed}."

    def must_end(self, world: World) -> bool:
        return model.is_healthy(world) and model.is_in_reach(world)


def _begin_review(world: World) -> World:
    """A review answers for every loss before its first exchange, if it can reach who knows."""
    return world._replace(too_late=bool(world.named) and world.is_deposed(world[world.named]))


class Lending:
    """A page that has no witness of its own, and borrows that of the pages on either side."""

    start = ()
    _ASK = address_of("A"), (("MULTI",), ("CLUSTER", "GETKEYSINSLOT", 6, 9), *_WITNESS, ("EXEC",))

    def __init__(self, world: World) -> None:
        pass

    def steps(self, place: tuple) -> list[Step]:
        step = Step(lambda said: place if said is LOST else (*place, said[-1]), self._ASK)
        return [step] if len(place) < 3 else []

    def resumed(self, place: tuple) -> None:
        return None

    def is_safe(self, place: tuple) -> bool:
        return False

    def wrong(self, place: tuple, world: World) -> str | None:
        before, _, after = (_word(self._ASK[0], results) for results in place)
        was_away = 6 in before.held and place[0][0] and not place[1][0]
        if _rule.nothing_happened(before, after) and was_away:
            return "The second page borrows the witness of the others, and x6 was away."
        return None

    def must_end(self, world: World) -> bool:
        return model.is_healthy(world)


class Walking(NamedTuple):
    walk: Box
    survey: Talk | None = None
    served: frozenset[bytes] = NONE


class Members:
    """A walk through the set x6, whose two members come on different pages."""

    _KEY = real_name("x6")

    def __init__(self, world: World) -> None:
        self._talks = Talks(state.KeyFilter(), world)
        self._known = _all_known(world)
        self._turn = functools.cache(self._turn)
        self.start = Walking(self._walk(state.MemberState.start(self._KEY)))

    def _walk(self, saved: state.MemberState) -> Box:
        return self._talks.box(_member_rule.Walk(state=saved, patience=30))

    def steps(self, place: Walking) -> list[Step]:
        walk = place.walk.value
        if place.survey:
            return [Step(functools.partial(self._surveying, place), place.survey.ask)]
        if walk.finished:
            return []
        if not walk.places:
            return [_go(place._replace(survey=self._talks.survey(self._known)), "a survey begins")]
        node = walk.places[0]
        commands = [("TYPE", self._KEY)]
        if walk.state.type:
            commands.append(("SSCAN", self._KEY, walk.state.cursor_on(node.process)))
        asking = [("ASKING",)] if node.importing & walk.state.remaining else []
        ask = node.address, (*asking, ("MULTI",), *commands, *_WITNESS, ("EXEC",))
        return [Step(lambda said: self._after(place, self._read(node.address, said)), ask)]

    def _surveying(self, place: Walking, replies: tuple) -> Walking:
        talk = self._talks.after(place.survey, replies)
        return self._after(place, talk) if isinstance(talk, Box) else place._replace(survey=talk)

    def _read(self, address: str, said: tuple) -> Box:
        refusals = [said] if said is LOST else [each for each in said if type(each) is Refusal]
        if refusals:
            is_away = refusals[0].words.startswith("ASK")
            return self._talks.box(_member_rule.NotHere() if is_away else NodeError("refused"))
        type_name, *page = said[-1][: -len(_WITNESS)]
        witness = _word(address, said[-1])
        cursor, members = page[0] if page else (b"0", ())
        read = _member_rule.Read(witness, type_name.decode(), cursor.decode(), list(members))
        return self._talks.box(read)

    def _after(self, place: Walking, answer: Box) -> Walking:
        walk, members = self._turn(place.walk, answer)
        return Walking(walk, None, place.served.union(members))

    def _turn(self, walk: Box, box: Box) -> tuple[Box, list[bytes]]:
        match box.value:
            case state.Surveyed(topology=answer) | state.Failed(error=answer) | answer:
                after, members = _member_rule.turn(walk.value, answer, now=0)
        # These only decide when to give up, and would make every state a new one.
        timeless = {"waiting_since": None, "misses": 0, "beginnings": (), "pages": 0}
        return self._talks.box(attrs.evolve(after, earlier=None, **timeless)), members or []

    def resumed(self, place: Walking) -> Walking | None:
        if not place.survey:
            saved = state.MemberState.from_token(place.walk.value.state.to_token())
            return Walking(self._walk(saved), None, place.served)
        return None

    def is_safe(self, place: Walking) -> bool:
        return len(place.served) == len(MEMBERS)

    def wrong(self, place: Walking, world: World) -> str | None:
        is_short = "x6" in world.lasting and not self.is_safe(place)
        return "The walk has finished, and a member of x6 is missing." if is_short else None

    def must_end(self, world: World) -> bool:
        return model.is_healthy(world)
