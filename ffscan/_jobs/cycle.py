"""One cycle of a scanner that scans the keyspace, on a cluster that may be ill or rebuilt."""

from collections.abc import Awaitable, Callable

import attrs

from ffscan._errors import ScanError, TokenError, UncoveredSlotsError
from ffscan._runner.context import ScanContext
from ffscan._scan.driver import Page, open_scan
from ffscan._scan.options import Options
from ffscan._text import log
from ffscan.state import ScanState, Slots


@attrs.frozen
class _Position:
    state: ScanState
    failure: Exception | None = None
    """The first error that came of handling a page of this scan."""


async def scan_cycle(
    ctx: ScanContext,
    start: ScanState,
    options: Options,
    handle: Callable[[Page], Awaitable[object]],
) -> None:
    """Scan from `start`, and `handle` each page. It returns only if all of that went well.

    No trouble in one place keeps the scanner from the keys in another:

    - If `handle` raises, the other pages get their turn, and then its first error is raised.
    - Slots that nobody serves are left out, and then `UncoveredSlotsError` is raised.
    - A scan that stops with a `ScanError` is resumed in the next cycle. If that finishes no
      further slot, the cycle after it starts afresh.
    - If the cluster turns out to have been rebuilt, the scan starts afresh at once.

    This takes over `ctx.position`, and holds off the visit's deadline: the scan has its own
    patience, and `handle` needs a time limit of its own.
    """
    options = attrs.evolve(options, allow_non_covered_slots=True)

    async def scan_from(position: _Position) -> _Position:
        ctx.record(position=position)
        async with open_scan(ctx.client, position.state, options) as pages:
            async for page in pages:
                failure = position.failure
                try:
                    await handle(page)
                except Exception as error:
                    failure = failure or error
                position = _Position(page.state, failure)
                ctx.record(position=position)
        return position

    began = ctx.position or _Position(start)
    with ctx.without_deadline():
        try:
            ended = await scan_from(began)
        except TokenError:
            log.warning("starting over: the cluster is not the one that the scan began on")
            ended = await scan_from(_Position(start))
        except ScanError:
            if ctx.position.state.slots == began.state.slots:
                ctx.record(position=None)
            raise
    ctx.record(position=None)
    if ended.state.gaps:
        raise uncovered(ended.state) from ended.failure
    if ended.failure:
        raise ended.failure


def uncovered(state: ScanState) -> UncoveredSlotsError:
    """The error for a cycle that ended with gaps. Its state would resume with those slots."""
    return UncoveredSlotsError(
        f"no reachable primary serves slots {state.gaps}, so this cycle went without them. "
        "Restore them, and the next cycle covers them",
        attrs.evolve(state, slots=Slots(done=state.slots.done)),
    )
