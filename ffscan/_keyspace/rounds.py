"""Writing to any slots without a scan, and again where a failover may have undone that."""

from collections.abc import Awaitable, Callable

import attrs
import trio

from ffscan._errors import ServerError
from ffscan._io.client import Client
from ffscan._scan.observe import patient_survey
from ffscan._tasks import back_off
from ffscan._text import log, plural
from ffscan.state import ScanState, SlotSet, review, take_up
from ffscan.state._work import Repeats


async def write_until_it_lasts(
    client: Client, write: Callable[[SlotSet], Awaitable[bool]], patience: float
) -> None:
    """Call `write` for the slots that are due. It answers whether it has any key in them.

    Raises `ServerError` if the nodes stay away, or the primaries do not settle.
    """
    state = take_up(ScanState.start(), await patient_survey(client, patience), writes=True)
    repeats = Repeats(patience)
    while await write(state.remaining):
        state = attrs.evolve(state, slots=state.slots.credit(state.remaining))
        state = review(state, await patient_survey(client, patience))
        if not state.remaining:
            return
        repeats = repeats.after(state, trio.current_time())
        if repeats.are_in_vain:
            raise ServerError("primaries keep changing; run the job again when they have settled")
        slots = plural(len(state.remaining), "slot")
        log.warning("going over %s again, in case a failover has undone some writes", slots)
        await trio.sleep(back_off(repeats.misses))
