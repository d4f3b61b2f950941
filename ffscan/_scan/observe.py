"""Turning each request of the pure core into its observation."""

from collections.abc import Iterable

import attrs
import trio

from ffscan._errors import AccessError, ConfigError, NodeError, ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.faults import Redirect
from ffscan._io.nodes import Witnessed
from ffscan._io.replies import expect, parse_page
from ffscan._io.view import View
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
from ffscan.state._slot_reads import MAX_LISTED_KEYS, choose_batch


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

    async def scan_page(self, request: ScanPage, count: int) -> PageScanned:
        command: Command = ("SCAN", request.of.cursor.encode("latin-1"), "COUNT", count)
        if self.filter.match is not None:
            command = (*command, "MATCH", self.filter.match)
        if self.filter.type is not None:
            command = (*command, "TYPE", str(self.filter.type))
        if request.replica is None:
            said = await self._scan_on(request.node, [command])
            return PageScanned(request, said.witness, *parse_page(said.values[0]))
        nodes, primary = self.client._nodes, request.node.address
        before = (await nodes.witnessed(primary, replication=True)).witness
        for misses in range(4):  # Under steady writes, a healthy replica is a moment behind.
            await trio.sleep(back_off(misses))
            said = await self._scan_on(request.replica, [command], replication=True)
            if said.witness.offset >= before.offset:
                break
        after = (await nodes.witnessed(primary)).witness
        return PageScanned(request, before.until(after), *parse_page(said.values[0]), said.witness)

    async def read_slots(self, request: ReadSlots) -> SlotsRead:
        nodes = self.client._nodes
        counts = [("CLUSTER", "COUNTKEYSINSLOT", slot) for slot in request.slots]
        sizes = (await nodes.ask(request.node.address, *counts)).values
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
            said = await self._scan_on(node, commands)
            listed = {
                slot: expect(keys, list) for slot, keys in zip(batch, said.values, strict=False)
            }
            oversized |= SlotSet.of(slot for slot in batch if len(listed[slot]) > MAX_LISTED_KEYS)
            listings.append(Listing(said.witness, listed))
            keys = (key for slot in batch - oversized for key in listed[slot])
            await self._learn_types(node.address, filter(self.filter.accepts_name, keys), types)
        return SlotsRead(request, listings, types, oversized)

    async def _scan_on(
        self, node: Node, commands: list[Command], *, replication: bool = False
    ) -> Witnessed:
        if self.rate:
            due = max(trio.current_time(), self._next_call.get(node.id, 0))
            self._next_call[node.id] = due + 1 / self.rate
            await trio.sleep_until(due)
        try:
            return await self.client._nodes.witnessed(
                node.address, commands, replication=replication
            )
        except ServerError as error:
            if "unknown type name" in str(error):
                raise ConfigError(
                    f"the server knows no type {self.filter.type!r}; "
                    "check its spelling, and that its module is loaded"
                ) from None
            raise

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
        values = (await self.client._nodes.ask(address, *commands)).values if keys else []
        return [
            asking if isinstance(asking, AccessError) and isinstance(reply, Redirect) else reply
            for asking, reply in zip(values[::2], values[1::2], strict=True)
        ]
