"""Turning each request of the pure core into its observation."""

import time
from collections.abc import Iterable

import attrs
import trio

from ffscan._errors import AccessError, NodeError
from ffscan._io.client import Client
from ffscan._io.connection import Command, Link
from ffscan._io.faults import Redirect
from ffscan._io.replies import expect, parse_page
from ffscan._io.view import View
from ffscan._io.witness import witnessed
from ffscan._tasks import back_off
from ffscan.state import (
    KeyFilter,
    Listing,
    Node,
    PageScanned,
    ReadSlots,
    ScanPage,
    SlotSet,
    SlotsRead,
)
from ffscan.state._passes import sequel
from ffscan.state._slot_reads import MAX_LISTED_KEYS, choose_batch

_LONGEST_RUN = 0.02
"""Seconds after which a run of pages ends. Surveys wait for the same connection."""


@attrs.frozen
class Observer:
    client: Client
    filter: KeyFilter
    rate: float | None
    _next_call: dict[str, float] = attrs.field(factory=dict)

    async def survey(self) -> View:
        view = await self.client._discovery.survey()
        if not any(node.sent for node in view.topology.nodes):
            return view
        later = await self.client._discovery.survey()
        return attrs.evolve(later, topology=later.topology.after(view.topology))

    async def scan_pages(self, request: ScanPage, count: int, most: int) -> list[PageScanned]:
        """The page that was asked for, and up to `most` in all while nothing else happens."""
        if request.replica:
            return [await self._scan_replica(request, request.replica, count)]

        def read(link: Link) -> list[PageScanned]:
            pages, asked, until = list[PageScanned](), request, time.monotonic() + _LONGEST_RUN
            while True:
                said = witnessed(link, [self._scan(asked, count)], cluster=nodes.cluster)
                pages.append(page := PageScanned(asked, said.witness, *parse_page(said.values[0])))
                if len(pages) == most or time.monotonic() > until or not (then := sequel(page)):
                    return pages
                asked = then

        nodes = self.client._nodes
        await self._keep_to_rate(request.node)
        return await nodes.converse(request.node.address, read)

    async def _scan_replica(self, request: ScanPage, replica: Node, count: int) -> PageScanned:
        nodes, primary = self.client._nodes, request.node.address
        before = (await nodes.witnessed(primary, replication=True)).witness
        for misses in range(4):  # Under steady writes, a healthy replica is a moment behind.
            await trio.sleep(back_off(misses))
            await self._keep_to_rate(replica)
            scan = self._scan(request, count)
            said = await nodes.witnessed(replica.address, [scan], replication=True)
            if said.witness.offset >= before.offset:
                break
        after = (await nodes.witnessed(primary)).witness
        return PageScanned(request, before.until(after), *parse_page(said.values[0]), said.witness)

    async def read_slots(self, request: ReadSlots) -> SlotsRead:
        nodes = self.client._nodes
        counts = [("CLUSTER", "COUNTKEYSINSLOT", slot) for slot in request.slots]
        sizes = await nodes.ask(request.node.address, *counts)
        batch, oversized = choose_batch(
            {slot: expect(size, int) for slot, size in zip(request.slots, sizes, strict=True)}
        )
        commands: list[Command] = [
            ("CLUSTER", "GETKEYSINSLOT", slot, MAX_LISTED_KEYS + 1) for slot in batch
        ]
        # SCAN is refused while a node loads its data, which a listing alone might not show.
        commands.append(("SCAN", 0, "COUNT", 1))
        listings, types = [], dict[bytes, str]()
        for node in (request.node, *request.others, request.node) if batch else ():
            await self._keep_to_rate(node)
            said = await nodes.witnessed(node.address, commands)
            listed = {
                slot: expect(keys, list) for slot, keys in zip(batch, said.values, strict=False)
            }
            oversized |= SlotSet.of(slot for slot in batch if len(listed[slot]) > MAX_LISTED_KEYS)
            listings.append(Listing(said.witness, listed))
            keys = (key for slot in batch - oversized for key in listed[slot])
            await self._learn_types(node.address, filter(self.filter.accepts_name, keys), types)
        return SlotsRead(request, listings, types, oversized)

    def _scan(self, request: ScanPage, count: int) -> Command:
        command: Command = ("SCAN", request.of.cursor.encode("latin-1"), "COUNT", count)
        if self.filter.match is not None:
            command = (*command, "MATCH", self.filter.match)
        if self.filter.type is not None:
            command = (*command, "TYPE", str(self.filter.type))
        return command

    async def _keep_to_rate(self, node: Node) -> None:
        if self.rate:
            due = max(trio.current_time(), self._next_call.get(node.id, 0))
            self._next_call[node.id] = due + 1 / self.rate
            await trio.sleep_until(due)

    async def _learn_types(
        self, address: str, keys: Iterable[bytes], types: dict[bytes, str]
    ) -> None:
        """Ask the node that listed the keys, since an ordinary read may not find them there."""
        unknown = [key for key in keys if types.get(key, "none") == "none"]
        for start in range(0, len(unknown), 500):
            some = unknown[start : start + 500]
            for key, reply in zip(some, await self._ask_types(address, some), strict=True):
                if isinstance(reply, Redirect) and reply.code == "ASK":
                    (reply,) = await self._ask_types(self.client._router.target(reply), [key])
                if isinstance(reply, AccessError) and self.filter.type:
                    raise reply
                if isinstance(reply, NodeError):
                    types.pop(key, None)
                else:
                    types[key] = expect(reply, bytes).decode("latin-1")

    async def _ask_types(self, address: str, keys: list[bytes]) -> list[object]:
        commands = [command for key in keys for command in (("ASKING",), ("TYPE", key))]
        values = await self.client._nodes.ask(address, *commands) if keys else []
        return [
            asking if isinstance(asking, AccessError) and isinstance(reply, Redirect) else reply
            for asking, reply in zip(values[::2], values[1::2], strict=True)
        ]
