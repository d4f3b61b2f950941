"""Carrying out the errands of a slot read, on several nodes at once."""

from collections.abc import Callable
from typing import Any

from ffscan._errors import ServerError
from ffscan._io.connection import Link
from ffscan._io.gauge import Gauge
from ffscan._io.nodes import Nodes
from ffscan._io.witness import witnessed
from ffscan._tasks import for_each
from ffscan.state import KeyFilter, ReadSlots, SlotsRead
from ffscan.state._listing import Errand, reading_slots


async def read_slots(
    nodes: Nodes, gauge: Callable[[str], Gauge], request: ReadSlots, wanted: KeyFilter
) -> SlotsRead:
    """Raises `CannotList`, or the `ServerError` of a node that failed."""
    addresses = [node.address for node in (request.node, *request.others)]
    errands = reading_slots(request, wanted, lambda: min(gauge(each).budget for each in addresses))
    try:
        errand = next(errands)
        while True:
            try:
                results = await _run(nodes, gauge, errand)
            except ServerError as error:
                errand = errands.throw(error)
            else:
                errand = errands.send(results)
    except StopIteration as end:
        read: SlotsRead = end.value
        return read


async def _run(nodes: Nodes, gauge: Callable[[str], Gauge], errand: Errand) -> list[Any]:
    results: dict[str, Any] = {}

    def talk(link: Link) -> Any:
        if errand.witnessed:
            return witnessed(link, errand.commands, cluster=nodes.cluster)
        return link.ask(*errand.commands)

    async def run_on(address: str) -> None:
        results[address] = await nodes.converse(address, gauge(address).bound(talk))

    await for_each(errand.addresses, run_on, at_once=len(errand.addresses))
    return [results[address] for address in errand.addresses]
