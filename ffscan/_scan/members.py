"""Walking the members of one key. It sends and parses, and `state/_member_rule.py` decides."""

import contextlib
from collections.abc import AsyncIterator
from typing import Self

import attrs
import trio

from ffscan._errors import ConfigError, Error, ScanError, ServerError, TokenError
from ffscan._io.client import PATIENCE, Client
from ffscan._io.connection import Command, Link
from ffscan._io.touching import count_uses
from ffscan._io.witness import witnessed
from ffscan._scan.notices import Notices
from ffscan._scan.observe import Observer
from ffscan._scan.options import Options
from ffscan._tasks import back_off
from ffscan._text import printable
from ffscan.state import Failed, KeyFilter, MemberState, Node, ScanState, Survey, Surveyed
from ffscan.state._member_rule import SCAN_COMMANDS, Answer, NotHere, Read, Walk, turn
from ffscan.state._replies import MalformedReplyError, expect, parse_page

_DEFAULT_COUNT = 1000
"""Less than for keys, because a hash's page carries its values."""


@attrs.frozen
class MemberPage:
    """Some members of a key, perhaps none. Handle them first, and save `state` then."""

    members: list[bytes]
    values: list[bytes] | list[float] | None
    """For each member, a hash's value or a sorted set's score. None for a set."""
    state: MemberState


def scan_members(
    client: Client,
    key: bytes | str,
    *,
    match: bytes | str | None = None,
    count: int | None = None,
    resume: MemberState | str | None = None,
    patience: float = PATIENCE,
) -> contextlib.AbstractAsyncContextManager[AsyncIterator[MemberPage]]:
    """Walk a hash, set or sorted set. Use it as `async with scan_members(client, key) as pages`.

    A member that is in the key from start to finish is delivered at least once, through failovers,
    restarts and moves of the key's slot. A key that does not exist has no members. Cancelling the
    wait for a page loses nothing, and you may ask again.

    Args:
        client: A client from `ffscan.connect`.
        key: The key's name.
        match: A glob for the members, as for HSCAN. None takes them all.
        count: HSCAN's COUNT. None means 1,000.
        resume: The state of an earlier page or `ScanError`, or its token. It brings its `match`.
        patience: How many seconds without progress to put up with.

    Raises:
        ConfigError: An argument is wrong. `TokenError` if `resume` is of another walk or cluster.
        ScanError: While you iterate, if the key has another type or the walk cannot go on. Its
            `state` is a `MemberState`, which resumes it.
    """
    state = _starting_state(MemberState.start(key, match=match), resume, any_match=match is None)
    options = Options(count=count, patience=patience)
    return contextlib.aclosing(_MemberPages(client, state, options))


def _starting_state(fresh: MemberState, resume: object, *, any_match: bool) -> MemberState:
    if resume is None:
        return fresh
    if isinstance(resume, str):
        resume = MemberState.from_token(resume)
    if isinstance(resume, ScanState):
        raise TokenError("this is the state of a scan of keys, not of members; give it to scan")
    if not isinstance(resume, MemberState):
        raise ConfigError("resume must be the state of a page of members, or its token as text")
    if resume.key != fresh.key:
        raise TokenError(
            f"the saved walk is of the key {printable(resume.key[:200])}; "
            "resume it with that key, or start a new walk"
        )
    if not any_match and resume.match != fresh.match:
        raise TokenError(
            f"the saved walk has match {printable(resume.match or b'*')}; "
            "resume it with its own match, or start a new walk"
        )
    return resume


class _MemberPages:
    """The pages of a walk. Each is fetched when it is asked for."""

    def __init__(self, client: Client, state: MemberState, options: Options) -> None:
        self._observer = Observer(client, KeyFilter(), options, Notices())
        self._nodes = client.parts.nodes
        self._count = options.count or _DEFAULT_COUNT
        self._walk = Walk(state=state, patience=options.patience)
        self._one_at_a_time = trio.Lock()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> MemberPage:
        self._nodes.owner.require()
        async with self._one_at_a_time:
            self._walk = self._walk.waiting(trio.current_time())
            while not self._closed:
                if self._walk.finished:
                    raise StopAsyncIteration
                if page := self._apply(await self._ask()):
                    return page
        raise Error("the walk is closed; use its pages inside its `async with` block")

    async def aclose(self) -> None:
        self._closed = True

    def _apply(self, answer: Answer) -> MemberPage | None:
        try:
            self._walk, items = turn(self._walk, answer, trio.current_time())
        except ScanError:
            self._walk = self._walk.after_error()
            raise
        return None if items is None else _page(items, self._walk.state)

    async def _ask(self) -> Answer:
        if self._walk.should_pause:
            await trio.sleep(back_off(self._walk.misses))
        if not self._walk.places:
            return await self._survey()
        try:
            return await self._read(self._walk.places[0])
        except ServerError as error:
            return NotHere() if error.code == "ASK" else error

    async def _survey(self) -> Answer:
        (observation,) = await self._observer.answer(Survey.of(ScanState()), misses=0)
        if isinstance(observation, Surveyed):
            return observation.topology
        assert isinstance(observation, Failed)
        assert observation.error
        return observation.error

    async def _read(self, node: Node) -> Read:
        state = self._walk.state
        commands: list[Command] = [("TYPE", state.key)]
        if state.type:
            cursor = state.cursor_on(node.process).encode("latin-1")
            match = () if state.match is None else ("MATCH", state.match)
            scan = SCAN_COMMANDS[state.type]
            commands.append((scan, state.key, cursor, "COUNT", self._count, *match))
            commands.append(("TYPE", state.key))

        def talk(link: Link) -> Read:
            count_uses(link, False)
            asking = bool(node.importing & state.remaining)
            said = witnessed(link, commands, cluster=self._nodes.cluster, asking=asking)
            # With no transaction, a key that leaves just before its page would seem to end.
            types = [printable(expect(each, bytes)) for each in said.values[::2]]
            found = "none" if "none" in types else types[0]
            if not state.type:
                return Read(said.witness, found)
            next_cursor, items = parse_page(said.values[1])
            _check_items(items, state.type)
            return Read(said.witness, found, next_cursor, items)

        return await self._nodes.converse(node.address, talk)


def _check_items(items: list[bytes], type: str) -> None:
    if type != "set" and len(items) % 2:
        raise MalformedReplyError("a member without its value")
    if type == "zset":
        try:
            _scores(items)
        except ValueError:
            raise MalformedReplyError("a score that is no number") from None


def _scores(items: list[bytes]) -> list[float]:
    return list(map(float, items[1::2]))


def _page(items: list[bytes], state: MemberState) -> MemberPage:
    if state.type == "set":
        return MemberPage(items, None, state)
    values = _scores(items) if state.type == "zset" else items[1::2]
    return MemberPage(items[::2], values, state)
