"""Conversations as trees. A generator cannot be copied, so a branch replays the replies so far."""

import itertools
import operator
from collections.abc import Callable, Generator, Hashable, Mapping

import attrs

from ffscan import state
from tests.exhaustive.explore import Memo
from tests.exhaustive.model import World
from tests.exhaustive.replies import LOST, NAME, Refusal, address_of


def frozen(value) -> Hashable:
    """Something hashable, and equal for equal values."""
    freeze = _FREEZERS[type(value)]
    return freeze(value) if freeze else value


def _freezer(kind: type) -> Callable | None:
    if issubclass(kind, Exception):
        return lambda error: (kind, str(error))
    if issubclass(kind, list | tuple):
        return lambda items: tuple(map(frozen, items))
    if issubclass(kind, Mapping):
        return lambda items: (tuple(items), *map(frozen, items.values()))
    if kind is state.Node:
        return lambda node: (node, node.offset)  # Nodes compare equal whatever their offsets.
    if attrs.has(kind) and kind not in (state.SlotSet, state.Pass, state.KeyFilter):
        fields = operator.attrgetter("__class__", *attrs.fields_dict(kind))
        return lambda value: frozen(fields(value))
    return None


_FREEZERS = Memo(_freezer)


class Box:
    """A value of the core. Equal values share a box, which is quick to hash and to compare."""

    __slots__ = ("value",)

    def __init__(self, value) -> None:
        self.value = value


class Talk:
    """A point in a conversation, with what it asks there."""

    __slots__ = ("_begin", "_branches", "_heard", "_live", "ask")

    def __init__(self, begin: Callable[[], Generator], heard: tuple, live: Generator, ask) -> None:
        self._begin, self._heard, self._live, self._branches = begin, heard, live, {}
        self.ask = (ask[0], tuple(map(tuple, ask[1])))


class Talks:
    def __init__(self, wanted: state.KeyFilter, world: World) -> None:
        self._wanted, self._full = wanted, world.full
        self._seeds = [NAME] if world.named else [address_of("A")]
        self._boxes: dict[Hashable, Box] = {}
        self._roots = Memo(self._root)

    def box(self, value) -> Box:
        return self._boxes.setdefault(frozen(value), Box(value))

    def answering(self, request: state.Request) -> "Talk":
        return self._roots[request, None]

    def survey(self, known: state.Topology | None) -> "Talk":
        """Surveys share their trees: of what is known, they use only the ids and addresses."""
        leads = known and known.cluster and tuple((node.id, node.address) for node in known.nodes)
        return self._roots[state.Survey(), leads or None]

    def after(self, talk: Talk, replies: tuple) -> Talk | Box:
        """The next point of the conversation or, at its end, the observation."""
        key = id(replies)  # Equal replies are one object.
        if key not in talk._branches:
            live, talk._live = talk._live, None
            if live is None:
                live = talk._begin()
                next(live)
                for earlier in talk._heard:
                    live.send(as_sent(earlier))
            try:
                ask = live.send(as_sent(replies))
                talk._branches[key] = Talk(talk._begin, (*talk._heard, replies), live, ask)
            except StopIteration as end:
                talk._branches[key] = self.box(end.value)
        return talk._branches[key]

    def _root(self, key: tuple) -> Talk:
        request, leads = key
        nodes = [state.Node(id=id, address=address, process="") for id, address in leads or ()]
        known = state.Topology(nodes) if nodes else None

        def begin() -> Generator:
            talk = state.conversation(request, self._wanted, seeds=self._seeds, known=known)
            return _with_full_servers(talk) if self._full else talk

        live = begin()
        return Talk(begin, (), live, next(live))


def _with_full_servers(talk: Generator) -> Generator:
    """Transactions are refused, so a move can come between a command and the words around it."""
    replies = None
    while True:
        try:
            address, commands = talk.send(replies)
        except StopIteration as end:
            return end.value
        if ("MULTI",) in commands:
            refusals = [Exception("OOM command not allowed")] * (len(commands) - 2)
            replies = [b"OK", *refusals, Exception("EXECABORT Transaction discarded")]
            continue
        replies = []
        for _, part in itertools.groupby(commands, key=_is_about_the_node):
            said = yield address, list(part)
            if isinstance(said, Exception):
                replies = said
                break
            replies += said


def _is_about_the_node(command: tuple) -> bool:
    return command[0] == "INFO" or command[1:] in (("NODES",), ("INFO",))


def as_sent(reply):
    """A reply as a client library would give it."""
    if type(reply) is Refusal:
        return ConnectionError(reply.words) if reply is LOST else Exception(reply.words)
    return list(map(as_sent, reply)) if type(reply) is tuple else reply
