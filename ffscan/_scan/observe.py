"""Sending each request of the pure core to the servers, and making an observation of the reply."""

import collections
import functools
import itertools
from typing import Any

import trio

from ffscan._errors import ServerError
from ffscan._io import faults
from ffscan._io.client import Client, check_client
from ffscan._io.errands import carry_out, run_errand
from ffscan._scan.notices import Notices, unknown_type
from ffscan._scan.options import Options
from ffscan._scan.runs import Calm, Run
from ffscan._scan.sizing import Sizer
from ffscan._tasks import back_off, require_trio
from ffscan.state import (
    Failed,
    KeyFilter,
    Node,
    Observation,
    PageScanned,
    ReadSlots,
    Request,
    ScanPage,
    SlotsRead,
    Survey,
    Surveyed,
    Topology,
)
from ffscan.state._cursors import wants_sample
from ffscan.state._errands import Errand
from ffscan.state._listing import CannotList, reading_slots, unlistable
from ffscan.state._pages import reading_replica

_LONGEST_RUN = 0.1
"""Seconds. After a run of pages that took longer, runs shrink: surveys wait for the connection."""


async def survey(client: Client) -> Topology:
    """A whole survey, with the nodes that were absent. Raises `ServerError` if there is none."""
    return (await client.parts.discovery.survey(whole=True)).topology


async def patient_survey(client: Client, patience: float) -> Topology:
    """Try again for up to `patience` seconds, as long as the fault may pass."""
    deadline = trio.current_time() + patience
    misses = 0
    while True:
        try:
            return await survey(client)
        except ServerError as error:
            if not faults.may_pass(error) or trio.current_time() >= deadline:
                raise
        misses += 1
        await trio.sleep(back_off(misses))


class Observer:
    """Answers the requests of one scan."""

    def __init__(
        self, client: Client, wanted: KeyFilter, options: Options, notices: Notices
    ) -> None:
        require_trio()
        check_client(client)
        self._client = client
        self._nodes, self._discovery = client.parts.nodes, client.parts.discovery
        client.parts.router.lender = self._nodes
        self._gauge = client.parts.router.gauge
        self._filter, self._options, self._notices = wanted, options, notices
        self._node_count = 1
        self._next_call: dict[str, float] = {}
        self._good_pages = collections.Counter[str]()
        """For each queue, how many pages in a row have brought progress."""
        self._calm: dict[str, Calm] = {}
        self._sizers: dict[str, Sizer] = {}

    async def answer(self, request: Request, misses: int) -> list[Observation]:
        """One observation or, for a run of pages, several in order. Pauses first after misses."""
        if misses:
            self._good_pages[request.queue] = 0
            # A slot read misses when keys move under it, and is soon worth another try.
            await trio.sleep(back_off(min(misses, 3) if isinstance(request, ReadSlots) else misses))
        try:
            match request:
                case Survey():
                    return [await self._survey(request)]
                case ScanPage():
                    return [*await self._scan_pages(request)]
                case ReadSlots():
                    return [await self._read_slots(request)]
        except ServerError as error:
            if "unknown type name" in error.words:
                raise unknown_type(self._filter.type) from None
            return [Failed(request, error)]

    def is_light(self, observation: Observation, most: int) -> bool:
        """Whether its keys are known to have at most so many bytes, without adding them up."""
        if not isinstance(observation, PageScanned):
            return False
        return self._sizer(observation.request.replica or observation.request.node).heaviest <= most

    async def knows_type(self, name: str) -> bool | None:
        """Whether the server has an ACL category for a type, as it has for each of its own.

        Redis answers SCAN for a type that it does not know with no keys. None if it will not say.
        """
        address = self._discovery.view.topology.nodes[0].address
        try:
            (reply,) = await self._nodes.ask(address, ("ACL", "CAT", name))
        except ServerError:
            return None
        if isinstance(reply, ServerError):
            return False if "Unknown category" in reply.words else None
        return True

    async def _scan_pages(self, request: ScanPage) -> list[PageScanned]:
        """The page that was asked for, and some that follow it while nothing else happens."""
        if request.replica:
            return [await self._scan_replica(request, request.replica)]
        queue = request.queue
        length = self._options.run_length(self._good_pages[queue], self._node_count)
        sizer = self._sizer(request.node)
        run = Run(request, length, self._page_size, sizer, self._nodes.cluster)
        calm = self._calm.pop(queue, Calm())
        await self._keep_to_rate(request.node, calls=self._calls(request))
        read = sizer.gauge.bound(functools.partial(run.read, calm=calm))
        started = trio.current_time()
        pages, self._calm[queue] = await self._nodes.converse(request.node.address, read)
        self._good_pages[queue] += len(pages)
        if trio.current_time() - started > _LONGEST_RUN:
            self._good_pages[queue] //= 2
        return pages

    async def _survey(self, request: Survey) -> Surveyed:
        started = trio.current_time()
        topology = await survey(self._client)
        self._node_count = max(1, len(topology.nodes))
        return Surveyed(request, topology, trio.current_time() - started)

    async def _scan_replica(self, request: ScanPage, replica: Node) -> PageScanned:
        sizer, most = self._sizer(replica), self._page_size(request)
        if sizer.needs_trial:
            trial = functools.partial(sizer.try_out, request=request, most=most)
            await self._nodes.converse(replica.address, sizer.gauge.bound(trial))
        misses = itertools.count()

        async def run(errand: Errand) -> list[Any]:
            if replica.address in errand.addresses:
                await trio.sleep(back_off(next(misses)))
                await self._keep_to_rate(replica, calls=self._calls(request))
            return await self._run(errand)

        page = await carry_out(
            reading_replica(request, replica, sizer.commands(request, most)), run
        )
        sizer.note(page)
        return page

    async def _read_slots(self, request: ReadSlots) -> SlotsRead:
        # All waiting is done first: the closer the listings are in time, the likelier they count.
        for node in (*request.others, request.node, *request.others):
            await self._keep_to_rate(node)
        gauges = [self._gauge(node.address) for node in (request.node, *request.others)]
        errands = reading_slots(request, self._filter, lambda: min(each.budget for each in gauges))
        try:
            return await carry_out(errands, self._run)
        except CannotList as refusal:
            self._notices.warn_once("listing", f"slots that move get another pass: {refusal}")
            return unlistable(request)

    async def _run(self, errand: Errand) -> list[Any]:
        return await run_errand(self._nodes, errand, self._gauge)

    def _sizer(self, node: Node) -> Sizer:
        if node.address not in self._sizers:
            gauge, paced = self._gauge(node.address), bool(self._options.rate)
            self._sizers[node.address] = Sizer(gauge, self._filter, paced=paced)
        return self._sizers[node.address]

    def _page_size(self, request: ScanPage) -> int:
        return self._options.page_size(self._node_count, request.of)

    def _calls(self, request: ScanPage) -> int:
        return 1 + wants_sample(request.of, self._filter)

    async def _keep_to_rate(self, node: Node, calls: int = 1) -> None:
        if self._options.rate:
            due = max(trio.current_time(), self._next_call.get(node.id, 0))
            self._next_call[node.id] = due + calls / self._options.rate
            await trio.sleep_until(due)
