"""Getting keyed commands to the node that owns their slot, through redirects and failovers."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import trio

from ffscan._errors import AccessError, Error, NodeError, ServerError
from ffscan._io.connection import Command, Connection, pack
from ffscan._io.discovery import Discovery
from ffscan._io.endpoint import Endpoint, split_address
from ffscan._io.faults import RETRYABLE, UNREACHABLE, Redirect
from ffscan._io.pipeline import Parcel, Pipeline
from ffscan._io.replies import checked, expect, has_errors, transaction_outcome
from ffscan._io.view import View
from ffscan._tasks import back_off
from ffscan._text import printable
from ffscan.state import key_slot

_ASKING, _MULTI, _EXEC = pack([("ASKING",), ("MULTI",), ("EXEC",)])
_slot = functools.lru_cache(maxsize=4096)(key_slot)  # Scanners use the same few keys all the time.


@attrs.define
class Answer:
    values: list[Any]
    """One per command. Errors of every kind are values here, so that no success is lost."""
    socket: str = ""
    """Names the connection that answered last. A cursor is good only while this stays."""
    time: Any = None

    @property
    def now_ms(self) -> int:
        """The clock of the node that answered, if `clock` was set."""
        seconds, microseconds = expect(self.time, list)
        return int(seconds) * 1000 + int(microseconds) // 1000

    def checked(self, kind: type[ServerError] = ServerError) -> list[Any]:
        return checked(self.values, kind)


class Router:
    """Sends a command again only when it is certain not to have run, for up to `patience`."""

    def __init__(
        self, endpoint: Endpoint, discovery: Discovery, nursery: trio.Nursery, patience: float
    ) -> None:
        self._endpoint, self._discovery, self._nursery = endpoint, discovery, nursery
        self._patience = patience
        self._pipelines: dict[str, Pipeline] = {}
        self._routes: dict[int, str] = {}
        self._routed_by: View | None = None
        self._outages: dict[str, tuple[float, float]] = {}
        self._doubt, self._closed = trio.Event(), False
        nursery.start_soon(self._keep_routes_fresh)

    def address(self, key: bytes) -> str:
        """Where commands for `key` are sent at present."""
        if self._routed_by is not self._discovery.view:
            self._routed_by, self._routes = self._discovery.view, {}
        slot = _slot(key)
        if slot not in self._routes:
            self._routes[slot] = self._routed_by.owner(slot)
        return self._routes[slot]

    async def send(self, key: bytes, commands: Sequence[Command], *, clock: bool = False) -> Answer:
        """Pipeline commands that all belong to the slot of `key`."""
        if not commands:
            return Answer([])
        units = pack(commands)
        answer = await self._hop(self.address(key), units, 1, clock)
        if not has_errors(answer.values):
            return answer
        return await self._see_through(answer, key, units, 1, clock)

    async def transact(self, key: bytes, commands: Sequence[Command]) -> Answer:
        """Like `send`, in one MULTI. Raises what keeps the transaction from running."""
        units, width = [b"".join([_MULTI, *pack(commands), _EXEC])], len(commands) + 2
        answer = await self._hop(self.address(key), units, width, False)
        answer = await self._see_through(answer, key, units, width, False)
        return Answer(expect(answer.values[0], list), answer.socket)

    async def evaluate(self, key: bytes, script: bytes, calls: Sequence[Command]) -> Answer:
        """Run a script once per call, each being EVAL's arguments from the key count on."""
        digest = hashlib.sha1(script, usedforsecurity=False).hexdigest()
        answer = await self.send(key, [("EVALSHA", digest, *call) for call in calls])
        while missed := [i for i, value in enumerate(answer.values) if _code(value) == "NOSCRIPT"]:
            first, *rest = (calls[i] for i in missed)
            commands = [("EVAL", script, *first), *(("EVALSHA", digest, *call) for call in rest)]
            values = (await self.send(key, commands)).values
            if isinstance(values[0], NodeError):  # The script could not be loaded.
                values = [values[0] if _code(value) == "NOSCRIPT" else value for value in values]
            elif _code(values[0]) == "NOSCRIPT":
                values[0] = ServerError(str(values[0]))  # The script's own words.
            for i, value in zip(missed, values, strict=True):
                answer.values[i] = value
        return answer

    async def _see_through(
        self, answer: Answer, key: bytes, units: list[bytes], width: int, clock: bool
    ) -> Answer:
        """Follow up on refusals. A unit is a command, or a transaction with `width` replies."""

        async def again(indexes: list[int], address: str, *, asking: bool = False) -> None:
            hop = await self._hop(address, [units[i] for i in indexes], width, clock, asking)
            answer.socket, answer.time = hop.socket, hop.time
            for i, value in zip(indexes, hop.values, strict=True):
                answer.values[i] = value

        deadline = trio.current_time() + self._patience
        for misses in itertools.count():
            if asked := [i for i, value in enumerate(answer.values) if _code(value) == "ASK"]:
                await again(asked, self.target(answer.values[asked[0]]), asking=True)
            faults = {i: v for i, v in enumerate(answer.values) if isinstance(v, NodeError)}
            if faults:
                self._doubt.set()
            retry = [i for i, fault in faults.items() if _is_passing(fault)]
            if not retry or (misses > 1 and trio.current_time() >= deadline):
                break
            if misses and all(self._note_outage(faults[i]) > self._patience for i in retry):
                break
            moved = next((fault for fault in faults.values() if fault.code == "MOVED"), None)
            if isinstance(moved, Redirect):
                self._routes[key_slot(key)] = self.target(moved)
            await trio.sleep(back_off(misses if moved else misses + 1))
            await again(
                retry, self.target(moved) if isinstance(moved, Redirect) else self.address(key)
            )
        answer.values = [_naming_key(value, key) for value in answer.values]
        return answer

    def _note_outage(self, fault: NodeError) -> float:
        """Returns for how long commands have kept finding this node unreachable."""
        if fault.code != UNREACHABLE:
            return 0
        now = trio.current_time()
        since, last = self._outages.get(fault.node, (now, now))
        since = since if now - last < 1 else now
        self._outages[fault.node] = since, now
        return now - since

    async def _hop(
        self, address: str, units: list[bytes], width: int, clock: bool, asking: bool = False
    ) -> Answer:
        if asking:
            units, width = [_ASKING + unit for unit in units], width + 1
        if self._closed:
            await trio.lowlevel.checkpoint()
            raise Error("the client is closed; use it inside its `async with` block")
        if address not in self._pipelines:
            self._pipelines[address] = Pipeline(Connection(self._endpoint, address))
            self._nursery.start_soon(self._pipelines[address].run)
        parcel = Parcel(b"".join(units), len(units) * width, clock)
        await self._pipelines[address].deliver(parcel)
        values = parcel.values
        if width > 1:
            values = [
                transaction_outcome(values[i : i + width]) for i in range(0, len(values), width)
            ]
        return Answer(values, parcel.socket, parcel.time)

    def target(self, redirect: Redirect) -> str:
        """The address that a redirect points at."""
        local = redirect.node.startswith("/")
        host = redirect.host or ("localhost" if local else split_address(redirect.node)[0])
        return self._endpoint.locate(host, redirect.port)

    async def _keep_routes_fresh(self) -> None:
        try:
            while True:
                await self._doubt.wait()
                self._doubt = trio.Event()
                started = trio.current_time()
                with contextlib.suppress(Error):  # The commands that are waiting report their own.
                    await self._discovery.survey()
                await trio.sleep(back_off(5) + min(1, 4 * (trio.current_time() - started)))
        finally:
            self._closed = True


def _code(value: Any) -> str:
    return value.code if isinstance(value, ServerError) else ""


def _is_passing(fault: NodeError) -> bool:
    return fault.code in RETRYABLE and not isinstance(fault, AccessError)


def _naming_key(value: Any, key: bytes) -> Any:
    if isinstance(value, AccessError) and str(value).endswith("its keys"):
        return AccessError(f"{value}, such as {printable(key)}", code=value.code, node=value.node)
    return value
