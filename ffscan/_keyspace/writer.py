"""Changing the keys of a walk: in chunks, at a pace, within a cap, and again after a fault."""

import contextlib
import enum
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import attrs
import trio

from ffscan._errors import Error, ServerError, StallError
from ffscan._io import faults
from ffscan._keyspace.easing import Easing
from ffscan._keyspace.pace import Pace
from ffscan._keyspace.walk import KeyWalk
from ffscan._tasks import back_off, background
from ffscan.state import ScanState

_MAX_CHUNK = 2000
_CHUNKS_PER_LIMIT = 100
"""A crash wastes one chunk of a limit, so a chunk is at most a hundredth of it."""
_GRACE = 1.0
"""Seconds that a cancelled job waits for the replies to writes that it has sent."""

Send = Callable[[list[bytes], bool], Awaitable[list[Any]]]
"""Takes keys, and whether this is their first try. Gives an `Outcome` or an error for each."""


class Outcome(enum.IntEnum):
    """The reply to one write."""

    CHANGED = 1
    ALREADY_SO = 0
    """The key is gone, or its life is short enough."""
    UNFIT = -1
    """The key no longer meets a condition."""


@attrs.define(kw_only=True)
class Writer:
    """Has one chunk of writes under way at a time. Each write must be safe to repeat."""

    walk: KeyWalk
    verb: str
    send: Send | None
    """None in a dry run."""
    before_sending: Callable[[list[bytes]], Awaitable[None]]
    """May refuse a chunk, by raising."""
    report: Callable[[list[bytes]], Awaitable[None]]
    """Is told the keys that were changed. Under a limit, it is also called before each chunk."""
    pace: Pace
    limit: int | None
    state: ScanState
    """That of the latest batch which is done with."""
    changed: int = 0
    left_alone: int = 0
    spent: int = 0
    _easing: Easing = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._easing = Easing(self.walk.selector.client, self.walk.options.patience)

    async def change(self, keys: list[bytes]) -> list[bytes]:
        """Returns those that the limit leaves unchanged."""
        limit = math.inf if self.limit is None else self.limit
        size: float = _MAX_CHUNK
        if self.send:
            size = min(size, self.pace.step, max(1, limit / _CHUNKS_PER_LIMIT))
        position = 0
        while position < len(keys) and self.spent < limit:
            chunk = keys[position : position + int(min(limit - self.spent, size))]
            position += len(chunk)
            if self.send:
                await self._write(self.send, chunk)
            else:
                self.changed += len(chunk)
                self.spent += len(chunk)
                await self.report(chunk)
        return keys[position:]

    async def _write(self, send: Send, keys: list[bytes]) -> None:
        """Write one chunk, and try again for as long as a fault may pass."""
        unanswered: set[bytes] = set()
        deadline = math.inf
        for misses in itertools.count():
            await self._easing.make_room(keys)
            async with self.pace.turn(len(keys)):
                deadline = min(deadline, trio.current_time() + self.walk.options.patience)
                await self.before_sending(keys)
                self.spent += len(keys) - len(unanswered)
                if self.limit is not None:
                    await self.report([])
                async with outlasting_cancellation():
                    settled = settle(keys, await send(keys, not misses), unanswered)
                    self.walk.note_gone(settled.gone)
                    self.changed += len(settled.changed)
                    self.left_alone += settled.left_alone
                    self.spent -= settled.unspent
                    await self.report(settled.changed)
            if not settled.failed:
                return
            keys, unanswered = list(settled.failed), settled.unanswered
            for error in settled.failed.values():
                if not (isinstance(error, ServerError) and faults.may_pass(error)):
                    raise error
                # A refusal has been waited out already. A lost reply is always worth a second try.
                if (misses or faults.is_passing(error)) and trio.current_time() >= deadline:
                    raise StallError(f"cannot {self.verb} keys: {error}", self.state)
            await trio.sleep(back_off(misses + 1))


@attrs.define
class Settled:
    """What came of one attempt at some writes."""

    changed: list[bytes] = attrs.field(factory=list)
    left_alone: int = 0
    gone: list[bytes] = attrs.field(factory=list)
    """The keys that may not have been there, whether they count as changed or as left alone."""
    unspent: int = 0
    """How many of the keys were certainly not changed, by this attempt or an earlier one."""
    failed: dict[bytes, Error] = attrs.field(factory=dict)
    unanswered: set[bytes] = attrs.field(factory=set)
    """Those of the failed keys that may have been changed."""


def settle(keys: list[bytes], replies: list[Any], unanswered: set[bytes]) -> Settled:
    """Sort the replies. An earlier write to each key in `unanswered` may have run.

    If such a key is found to be as it should be, that write is taken to have changed it.
    """
    if replies.count(Outcome.CHANGED.value) == len(keys):
        return Settled(changed=keys)
    settled = Settled()
    for key, reply in zip(keys, replies, strict=True):
        in_doubt = key in unanswered
        if reply == Outcome.ALREADY_SO:
            settled.gone.append(key)
        if reply == Outcome.CHANGED or (reply == Outcome.ALREADY_SO and in_doubt):
            settled.changed.append(key)
            continue
        if isinstance(reply, Error):
            settled.failed[key] = reply
            if in_doubt or (isinstance(reply, ServerError) and reply.code == faults.LOST):
                in_doubt = True
                settled.unanswered.add(key)
        else:
            settled.left_alone += 1
        if not in_doubt:
            settled.unspent += 1
    return settled


@contextlib.asynccontextmanager
async def outlasting_cancellation() -> AsyncIterator[None]:
    """A block that a cancellation reaches only after a short grace. None begins once cancelled."""
    await trio.lowlevel.checkpoint_if_cancelled()
    scope = trio.CancelScope(shield=True)

    async def watch() -> None:
        try:
            await trio.sleep_forever()
        finally:
            scope.relative_deadline = _GRACE

    async with background() as nursery:
        nursery.start_soon(watch)
        with scope:
            yield
    await trio.lowlevel.checkpoint_if_cancelled()
