"""Getting commands to the node that owns their slot, through redirects and failovers.

A command is sent again only after an error that proves that it did not run. A script can return
any error, so the scripts of users come here by way of `scripts.py`.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import trio

from ffscan._errors import AccessError, Error, NodeError, ServerError
from ffscan._io import faults
from ffscan._io.batch import Batch, Reading, Replies, cut
from ffscan._io.connection import Connection, Transport, pack
from ffscan._io.discovery import Discovery
from ffscan._io.endpoint import Endpoint, split_address
from ffscan._io.faults import Redirect
from ffscan._io.gauge import Gauge
from ffscan._io.nodes import Nodes
from ffscan._io.outbox import Outbox
from ffscan._tasks import Owner, back_off, open_nursery
from ffscan.state import key_slot
from ffscan.state._budget import USUAL_BYTES, spans
from ffscan.state._replies import has_errors
from ffscan.state._slots import SLOT_COUNT, checksums
from ffscan.state._view import View

CHUNK_ENTRIES = 2000

(_ASKING,) = pack([("ASKING",)])
_ONE_REPLY = Reading(1, lambda replies, _node: replies[0])
_cached_slot = functools.lru_cache(maxsize=4096)(key_slot)  # Scanners keep using the same few keys.
_LONGEST_CACHED = 1024


class Router:
    """Sends batches, and waits out passing faults for up to `patience` seconds.

    Its tasks run in `nursery`. Errors of every kind are returned as values, so no success is lost.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        transport: Transport,
        discovery: Discovery,
        nursery: trio.Nursery,
        patience: float,
    ) -> None:
        self.lender: Nodes | None = None
        """Set by a scan, whose connections then carry the commands for nodes with little room."""
        self._endpoint = endpoint
        self._transport = transport
        self._discovery = discovery
        self._nursery = nursery
        self._patience = patience
        self._outboxes: dict[str, Outbox] = {}
        self._gauges = collections.defaultdict[str, Gauge](Gauge)
        self._owners: list[str] = []
        self._owners_from: View | None = None
        self._outages: dict[str, tuple[float, float]] = {}
        self._survey_wanted = trio.Event()
        self._closed = False
        self._owner = Owner()
        nursery.start_soon(self._survey_when_wanted)

    def close(self) -> None:
        """Refuse all further commands. Cancelling the nursery ends those that are under way."""
        self._closed = True

    def address(self, key: bytes) -> str:
        """Where commands for `key` are sent at present."""
        slot = _cached_slot(key) if len(key) <= _LONGEST_CACHED else key_slot(key)
        return self._current_owners()[slot]

    def by_node(self, keys: list[bytes]) -> list[list[bytes]]:
        """The keys, in a list for each address to which some of them are sent at present."""
        if not self._discovery.view.topology.cluster:
            return [keys] if keys else []
        owners, groups = self._current_owners(), collections.defaultdict(list)
        for key, checksum in zip(keys, checksums(keys), strict=True):
            groups[owners[checksum % SLOT_COUNT]].append(key)
        return list(groups.values())

    def gauge(self, address: str) -> Gauge:
        """The budget of bytes that all round trips to `address` keep to."""
        return self._gauges[address]

    def spare_connection(self, key: bytes) -> Connection:
        """A new connection to the owner of `key`, which the caller must close."""
        self._refuse_if_closed()
        return self._transport(self._endpoint, self.address(key))

    async def send_to_slot(self, batch: Batch, *, clock: bool = False) -> Replies:
        """Send entries that all belong to one slot, in one piece."""
        if not batch.keys:
            await trio.lowlevel.checkpoint()
            self._refuse_if_closed()
            return Replies([])
        address = self.address(batch.keys[0])
        replies = await self._send_once(address, batch, clock=clock)
        if has_errors(replies.values):
            await self._follow_up(batch, replies, self._patience, clock=clock)
        return replies

    async def send_packed(self, key: bytes, packed: bytes, count: int) -> list[Any]:
        """Send `count` commands to the owner of `key`, once. A redirect is returned as it is."""
        address = self.address(key)
        values: list[Any] = []
        for piece, commands in cut(packed, count, lambda: self.gauge(address).turn):
            if values and _is_link_failure(values[-1]):
                return values + [faults.never_sent(values[-1])] * (count - len(values))
            values += (await self._outbox(address).send(piece, commands, clock=False)).values
        return values

    async def send_anywhere(self, batch: Batch) -> Replies:
        """Send entries for any slots. The nodes work at once, each on one chunk at a time."""
        if len(batch.keys) <= 1:
            return await self.send_to_slot(batch)
        values: list[Any] = [None] * len(batch.keys)
        shares = self._by_owner(batch, range(len(values)))
        if len(shares) == 1:
            await self._send_share(batch, *shares.popitem(), values)
            return Replies(values)
        async with open_nursery() as nursery:
            for address, positions in shares.items():
                nursery.start_soon(self._send_share, batch, address, positions, values)
        return Replies(values)

    async def _send_share(
        self, batch: Batch, address: str, positions: Sequence[int], values: list[Any]
    ) -> None:
        """Send what one node owned at the start, and put the replies into `values`.

        A chunk is followed up before the next is sent, which keeps the order for each key.
        """
        patience = self._patience
        rerouted = False
        outage: NodeError | None = None
        size = min(USUAL_BYTES, self.gauge(address).turn)
        for span in spans([batch.packed[i] for i in positions], CHUNK_ENTRIES, size):
            chunk_positions = positions[span]
            chunk = batch.select(chunk_positions)
            replies = Replies([outage] * len(chunk_positions))
            if outage is None:
                if rerouted:
                    owners = self._by_owner(chunk, range(len(chunk_positions)))
                    await self._send_parts(chunk, owners, replies)
                else:
                    replies = await self._send_once(address, chunk)
                if has_errors(replies.values):
                    rerouted = rerouted or any(map(faults.is_passing, replies.values))
                    await self._follow_up(chunk, replies, patience)
                    # Later chunks must not each wait for the same fault all over again.
                    gave_up = any(map(faults.is_passing, replies.values))
                    patience = 0 if gave_up else self._patience
                    if all(map(_is_link_failure, replies.values)):
                        outage = faults.never_sent(replies.values[-1])
            for position, value in zip(chunk_positions, replies.values, strict=True):
                values[position] = value

    async def _follow_up(
        self, batch: Batch, replies: Replies, patience: float, *, clock: bool = False
    ) -> None:
        """Send refused entries again, and put what comes of that into `replies`."""
        values = replies.values
        deadline = trio.current_time() + patience
        pending: Sequence[int] = range(len(values))
        for misses in itertools.count():
            asked = self._by_ask_target(values, pending)
            await self._send_parts(batch, asked, replies, clock=clock, asking=True)
            if any(isinstance(values[i], NodeError) for i in pending):
                self._survey_wanted.set()
            pending = [i for i in pending if faults.is_passing(values[i])]
            if not pending:
                break
            if misses > 1 and trio.current_time() >= deadline:
                break
            if misses and all(self._note_outage(values[i]) > self._patience for i in pending):
                break
            # The first MOVED is followed at once. Anything else needs time to pass.
            moved = any(_is_redirect(values[i], "MOVED") for i in pending)
            await trio.sleep(back_off(misses if moved else misses + 1))
            owners = self._after_moves(batch, values, pending)
            await self._send_parts(batch, owners, replies, clock=clock)
        for position, value in enumerate(values):
            if isinstance(value, AccessError):
                values[position] = faults.naming_key(value, batch.keys[position])

    async def _send_parts(
        self,
        batch: Batch,
        parts: Mapping[str, Sequence[int]],
        replies: Replies,
        *,
        clock: bool = False,
        asking: bool = False,
    ) -> None:
        """Send the entries at some positions to each address, and update `replies`."""

        async def send_part(address: str, positions: Sequence[int]) -> None:
            new = await self._send_once(
                address, batch.select(positions), clock=clock, asking=asking
            )
            replies.node = new.node
            replies.connection = new.connection
            replies.time_reply = new.time_reply
            for position, value in zip(positions, new.values, strict=True):
                replies.values[position] = value

        if parts:
            async with open_nursery() as nursery:
                for address, positions in parts.items():
                    nursery.start_soon(send_part, address, positions)

    async def _send_once(
        self, address: str, batch: Batch, *, clock: bool = False, asking: bool = False
    ) -> Replies:
        """One round trip. With `asking`, ASKING goes before each entry."""
        outbox = self._outbox(address)
        if not batch.readings and not asking:
            return await outbox.send(b"".join(batch.packed), len(batch.packed), clock=clock)
        prefix = _ASKING if asking else b""
        readings = [batch.readings.get(i, _ONE_REPLY) for i in range(len(batch.packed))]
        count = sum(reading.reply_count for reading in readings)
        if asking:
            count += len(readings)
        replies = await outbox.send(prefix + prefix.join(batch.packed), count, clock=clock)
        unread = iter(replies.values)
        replies.values = []
        for reading in readings:
            permission = next(unread) if asking else None
            value = reading.value(list(itertools.islice(unread, reading.reply_count)), address)
            if isinstance(permission, ServerError) and isinstance(value, Redirect):
                value = permission  # The refusal of ASKING is why the entry was redirected again.
            replies.values.append(value)
        return replies

    def _outbox(self, address: str) -> Outbox:
        self._refuse_if_closed()
        if address not in self._outboxes:
            connection = self._transport(self._endpoint, address)
            outbox = Outbox(
                connection,
                address,
                self.gauge(address),
                lender=lambda: self.lender,
                surveyed=lambda: self._discovery.view.processes.get(address),
            )
            self._outboxes[address] = outbox
            self._nursery.start_soon(outbox.run)
        return self._outboxes[address]

    def _refuse_if_closed(self) -> None:
        self._owner.require()
        if self._closed:
            raise faults.client_closed()

    def _current_owners(self) -> list[str]:
        """The address for each slot: that of the latest survey, or of a MOVED since then."""
        view = self._discovery.view
        if view is not self._owners_from:
            self._owners = view.owners()
            self._owners_from = view
        return self._owners

    def _by_owner(self, batch: Batch, positions: Sequence[int]) -> dict[str, Sequence[int]]:
        owners = self._current_owners()
        if not self._discovery.view.topology.cluster:
            return {owners[0]: positions}
        keys = batch.keys
        groups = collections.defaultdict(list)
        for position in positions:
            groups[owners[key_slot(keys[position])]].append(position)
        return dict(groups)

    def _by_ask_target(self, values: list[Any], positions: Iterable[int]) -> dict[str, list[int]]:
        """The positions that hold an ASK, by the address that it names."""
        groups = collections.defaultdict(list)
        for position in positions:
            if _is_redirect(values[position], "ASK"):
                groups[self._target(values[position])].append(position)
        return groups

    def _after_moves(
        self, batch: Batch, values: list[Any], positions: Sequence[int]
    ) -> dict[str, list[int]]:
        """Learn from each MOVED, and group the positions by where they should go now."""
        owners = self._current_owners()
        slots = {}
        for position in positions:
            value = values[position]
            if _is_redirect(value, "MOVED"):
                slots[position] = value.slot
                owners[value.slot] = self._target(value)
            else:
                slots[position] = key_slot(batch.keys[position])
        groups = collections.defaultdict(list)
        for position, slot in slots.items():
            groups[owners[slot]].append(position)
        return groups

    def _target(self, redirect: Redirect) -> str:
        """The address that a redirect points at."""
        if redirect.host:
            host = redirect.host
        elif redirect.node.startswith("/"):
            host = "localhost"
        else:
            host, _ = split_address(redirect.node)
        return self._endpoint.locate(host, redirect.port)

    def _note_outage(self, fault: NodeError) -> float:
        """Returns for how long commands have kept finding this node unreachable."""
        if fault.code != faults.UNREACHABLE:
            return 0
        now = trio.current_time()
        since, last_seen = self._outages.get(fault.node, (now, now))
        if now - last_seen >= 1:
            since = now
        self._outages[fault.node] = since, now
        return now - since

    async def _survey_when_wanted(self) -> None:
        while True:
            await self._survey_wanted.wait()
            self._survey_wanted = trio.Event()
            started = trio.current_time()
            with contextlib.suppress(Error):  # The commands that are waiting report their own.
                await self._discovery.survey()
            duration = trio.current_time() - started
            await trio.sleep(back_off(5) + min(1, 4 * duration))


def _is_redirect(value: Any, code: str) -> bool:
    return isinstance(value, Redirect) and value.code == code


def _is_link_failure(value: Any) -> bool:
    return isinstance(value, NodeError) and value.code in (faults.UNREACHABLE, faults.LOST)
