"""Asking primaries and their replicas whether keys are idle. `idle_rule.py` decides."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import trio

from ffscan._errors import AccessError, NodeError, ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.faults import Redirect
from ffscan._io.nodes import Nodes
from ffscan._keyspace import idle_rule
from ffscan._keyspace.idle_rule import Span
from ffscan._keyspace.primaries import PRIMARIES_AT_ONCE
from ffscan._keyspace.vitals import Vitals
from ffscan._tasks import back_off, for_each
from ffscan._text import log
from ffscan._units import format_duration
from ffscan.state import Node, SlotSet, key_slot
from ffscan.state._replies import expect

_TRIES = 8
"""How often a server is asked before it counts as silent. That takes about a second."""
_KEYS_AT_ONCE = 500


class Vouched(NamedTuple):
    """Keys that no replica has served, and what a write must find in order to take them as idle."""

    keys: list[bytes]
    stream: str
    """That of the primary which has vouched for them."""
    longest: int
    """The greatest idle time that is believed there."""


class _CannotVouch(Exception):
    """Its argument says which server, why not, and what to do."""


class IdleCheck:
    """One job's check of idle times. A primary that once fails it stays out of the job."""

    def __init__(self, client: Client, idle_for: float, trusted: Collection[str]) -> None:
        """`trusted` are the streams of the primaries whose history the user has vouched for."""
        self._client = client
        self._parts = client.parts
        self._idle_for = idle_for
        self._trusted = trusted
        self._passed_over: set[str] = set()
        """The replicas of trusted primaries that could not be asked."""
        self.slots = SlotSet()
        """The slots of the primaries that have failed the check."""
        self.reasons: dict[str, str] = {}
        """Why they have, by address."""

    async def hear_all(self, wanted: SlotSet) -> None:
        """Check each primary that has some of these slots, before any key is looked at."""
        addresses = [each.address for each in self._primaries if each.owned & wanted]
        await for_each(addresses, lambda each: self._check(each, []), at_once=PRIMARIES_AT_ONCE)

    async def vouch(self, keys: Sequence[bytes], idles: Sequence[int] = ()) -> list[Vouched]:
        """Those of the keys that can be idle, primary by primary.

        `idles` are the idle times that the primaries have just given. Without them, the caller
        must compare those itself, under the terms of `Vouched`.
        """
        shares = collections.defaultdict[str, list[int]](list)
        for place, key in enumerate(keys):
            shares[self._client.node_for(key)].append(place)
        vouched = []
        for address, places in shares.items():
            times = [idles[place] for place in places] if idles else []
            if each := await self._check(address, [keys[place] for place in places], times):
                vouched.append(each)
        return vouched

    async def _check(
        self, address: str, keys: list[bytes], idles: Sequence[int] = ()
    ) -> Vouched | None:
        if address not in self.reasons:
            try:
                return await self._hear_primary(address, keys, idles)
            except _CannotVouch as refusal:
                if address not in self.reasons:  # Several pages are looked at together.
                    self.reasons[address] = f"no key of {address} is taken as idle: {refusal}"
                    log.warning("%s", self.reasons[address])
        self.slots |= SlotSet.of(map(key_slot, keys))
        self.slots |= SlotSet.union(n.owned for n in self._primaries if n.address == address)
        return None

    async def _hear_primary(self, address: str, keys: list[bytes], idles: Sequence[int]) -> Vouched:
        try:
            primary, links = await _hear(self._parts.nodes, address)
        except ServerError as error:
            raise _CannotVouch(str(error)) from error
        if primary.is_replica:
            raise _CannotVouch("it is a replica, and sees none of its primary's reads; use that")
        trusted = primary.stream in self._trusted
        self._require_history(primary, links, trusted)
        longest = idle_rule.believable_up_to(primary, trusted=trusted)
        if idles:
            _require_possible(primary, idles, trusted)
            times = zip(keys, idles, strict=True)
            keys = [key for key, idle in times if self._idle_for <= idle <= longest]
        return Vouched(await self._unserved(primary, keys, trusted), primary.stream, longest)

    def _require_history(self, server: Vitals, links: Any, trusted: bool) -> None:
        if reason := idle_rule.why_no_idle_times(server):
            raise _CannotVouch(reason)
        if trusted:
            return
        if server.number("connected_slaves") and isinstance(links, ServerError):
            span = Span(0, f"it does not tell the age of its replicas' links ({links})")
        else:
            listed = links if isinstance(links, bytes) else b""
            span = idle_rule.span_of(server, list(map(int, re.findall(rb" age=(\d+)", listed))))
        if span.seconds < self._idle_for:
            raise self._short_of(server, span)

    def _short_of(self, server: Vitals, span: Span) -> _CannotVouch:
        cure = "Ask for no longer than that, or set trust_idle_times (--trust-idle-times) if you "
        cure += "know that no other server has served its keys"
        if self._trusted:
            cure = "It has restarted or been promoted since the job began, so it is not trusted"
        return _CannotVouch(
            f"{server.address} can vouch for {format_duration(span.seconds)}, not "
            f"{format_duration(self._idle_for)}, because {span.why}. {cure}"
        )

    async def _unserved(self, server: Vitals, keys: list[bytes], trusted: bool) -> list[bytes]:
        """The keys that no replica of this server has served, nor any replica of those."""
        addresses = self._replicas_of(server)
        counts = {len(addresses), server.number("connected_slaves"), self._replicas_due(server)}
        if len(counts) > 1 and not trusted:
            why = "a replica of it may have dropped off, and may be serving its keys"
            raise self._short_of(server, Span(0, why))
        for address in addresses:
            if trusted and address in self._passed_over:
                continue
            try:
                keys = await self._unserved_by(address, server, keys, trusted)
            except ServerError as error:
                why = f"its replica {address} cannot be asked ({error})"
                if not trusted:
                    raise self._short_of(server, Span(0, why)) from error
                self._passed_over.add(address)
                log.warning("%s is trusted, although %s", server.address, why)
        return keys

    async def _unserved_by(
        self, address: str, primary: Vitals, keys: list[bytes], trusted: bool
    ) -> list[bytes]:
        nodes = self._parts.replicas
        replica, links = await _hear(nodes, address)
        if replica.stream != primary.stream or replica.text("master_link_status") != "up":
            raise ServerError("what answers there is not in step with it")
        self._require_history(replica, links, trusted)
        least = idle_rule.least_on_replica(replica, self._idle_for, trusted=trusted)
        longest = idle_rule.believable_up_to(replica, trusted=trusted)
        idles = await self._idle_times_on(address, keys)
        _require_possible(replica, idles, trusted)
        keys = [key for key, idle in zip(keys, idles, strict=True) if least <= idle <= longest]
        return await self._unserved(replica, keys, trusted)

    async def _idle_times_on(self, replica: str, keys: list[bytes]) -> list[int]:
        """A key that has left, or has not arrived yet, has just been used."""
        opening = [("READONLY",)] if self._client.is_cluster else []
        replies: list[Any] = []
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            questions = [("OBJECT", "IDLETIME", key) for key in keys[start : start + _KEYS_AT_ONCE]]
            answers = await _ask(self._parts.replicas, replica, [*opening, *questions])
            if opening:
                expect(answers.pop(0), bytes, replica)
            replies += answers
        return [
            0 if reply is None or isinstance(reply, Redirect) else expect(reply, int, replica)
            for reply in replies
        ]

    def _replicas_due(self, server: Vitals) -> int:
        """How many replicas it must have linked, for none to be missing."""
        linked = server.number("connected_slaves")
        if self._client.is_cluster:
            return linked  # The cluster lists the others too.
        if (sentinels := self._parts.discovery.sentinels) and not server.is_replica:
            return max(linked, sentinels.replica_count)
        return max(linked, idle_rule.links_ever(server))

    def _replicas_of(self, server: Vitals) -> list[str]:
        if not self._client.is_cluster:
            locate = self._parts.nodes.endpoint.locate
            listed = server.table("slave[0-9]+").values()
            ports = ((each.get("ip", ""), each.get("port", "")) for each in listed)
            return [locate(ip, int(port)) for ip, port in ports if re.fullmatch(_PORT, port)]
        view = self._parts.discovery.view
        ids = {node.id for node in view.topology.nodes if node.address == server.address}
        heard = [node.address for node in view.topology.nodes if node.follows in ids]
        return heard + [a.error.node for a in view.absent.values() if a.peer.follows in ids]

    @property
    def _primaries(self) -> Iterable[Node]:
        return self._parts.discovery.view.topology.primaries


_PORT = "[1-9][0-9]{0,4}"


def _require_possible(server: Vitals, idles: Sequence[int], trusted: bool) -> None:
    if max(idles, default=0) > idle_rule.longest_idle_time(server, trusted=trusted):
        raise _CannotVouch(
            f"{server.address} can vouch for 0s, because it calls a key idle for "
            f"{format_duration(max(idles))}, which is longer than it has run. Its clock may have "
            "stepped back, or its policy may have been LFU. If its keys were copied there with "
            "their idle times, set trust_idle_times (--trust-idle-times)"
        )


async def _hear(nodes: Nodes, address: str) -> tuple[Vitals, Any]:
    """A server's vitals, and its reply to a request for the links to its replicas."""
    (info,) = await _ask(nodes, address, [("INFO",)])
    server = Vitals.parse(address, expect(info, bytes, address))
    if not server.number("connected_slaves"):
        return server, b""
    (links,) = await _ask(nodes, address, [("CLIENT", "LIST", "TYPE", "replica")])
    return server, links


async def _ask(nodes: Nodes, address: str, commands: Sequence[Command]) -> list[Any]:
    """Ask again if the link fails."""
    for misses in range(1, _TRIES):
        try:
            return await nodes.ask(address, *commands)
        except NodeError as error:
            if isinstance(error, AccessError):
                raise
        await trio.sleep(back_off(misses))
    return await nodes.ask(address, *commands)
