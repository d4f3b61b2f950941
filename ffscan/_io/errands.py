"""Carrying out the core's errands, on all the nodes of each at once."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from ffscan._errors import ServerError
from ffscan._io.connection import Link
from ffscan._io.faults import unreachable
from ffscan._io.gauge import Gauge
from ffscan._io.nodes import MAX_AT_ONCE, Nodes
from ffscan._io.witness import witnessed
from ffscan._tasks import for_each
from ffscan.state._errands import Errand, Errands

T = TypeVar("T")


async def carry_out(errands: Errands[T], run: Callable[[Errand], Awaitable[list[Any]]]) -> T:
    """Give each errand to `run`, and return what the core makes of the results."""
    try:
        errand = next(errands)
        while True:
            errand = errands.send(await run(errand))
    except StopIteration as end:
        result: T = end.value
        return result


async def run_errand(
    nodes: Nodes, errand: Errand, gauge: Callable[[str], Gauge] | None = None
) -> list[Any]:
    """The result of one errand. With `gauge`, its commands keep to each node's budget."""
    results: list[Any] = [None] * len(errand.addresses)
    shares = errand.timeout_shares or [math.inf] * len(results)

    def talk(link: Link) -> Any:
        if errand.witnessed:
            return witnessed(link, errand.commands, cluster=True)
        return link.ask(*errand.commands)

    async def ask(position: int) -> None:
        address = errand.addresses[position]
        bounded = gauge(address).bound(talk) if gauge and errand.commands else talk
        try:
            with trio.move_on_after(shares[position] * nodes.endpoint.timeout):
                results[position] = await nodes.converse(address, bounded)
                return
            raise unreachable(address, "it does not answer", "check that it is running")
        except ServerError as error:
            results[position] = error

    await for_each(range(len(results)), ask, at_once=MAX_AT_ONCE)
    return results
