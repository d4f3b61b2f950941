"""Sending scripts, so that none runs twice unless its caller allows that.

The router sends a command again after a refusal such as BUSY, but a script can return those very
words after it has written something. There are three ways to deal with that:

1. In a transaction of its own. A refusal then comes in place of EXEC's list, and whatever is in
   the list is the script's own result. This is the usual way.
2. Where there are no transactions, after a rehearsal. An empty script with the same keys waits out
   the refusals, and then any reply to the real script is final.
3. As an ordinary command, if the caller says that the script is safe to repeat.
"""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs
import trio

from ffscan._errors import AccessError, NodeError, ServerError
from ffscan._io import faults, guard
from ffscan._io.batch import Batch, Reading, Replies, in_transaction
from ffscan._io.connection import Command, pack
from ffscan._io.router import Router
from ffscan.state._replies import MalformedReplyError, has_errors, transaction_outcome

Send = Callable[[Batch], Awaitable[Replies]]
"""One of the router's ways to send a batch."""

# For each command that runs a script, what to give it so that it runs nothing.
_EMPTY_SCRIPT = {
    **dict.fromkeys([b"EVAL", b"EVAL_RO"], "return"),
    **dict.fromkeys([b"EVALSHA", b"EVALSHA_RO"], "0" * 40),
    **dict.fromkeys([b"FCALL", b"FCALL_RO"], "-"),
}
_PASSED_ON = frozenset(["NOPERM", "OOM", "MISCONF", "NOREPLICAS", "READONLY"])
"""The troubles of a node that a command inside a script can meet."""


@attrs.frozen
class _Final:
    """Hides an error of a script that may have run, so that the router does not send it again."""

    error: ServerError


class Scripts:
    """Sends commands among which there are scripts. Errors are values."""

    def __init__(self, router: Router, *, cluster: bool) -> None:
        self._router = router
        self._has_transactions = True if cluster else None
        self._trial_lock = trio.Lock()

    async def run_once(self, keys: list[bytes], commands: Sequence[Command], send: Send) -> Replies:
        """Send the commands, routed by `keys`, so that no script among them runs twice."""
        batch = Batch(keys, pack(commands))
        scripts = [i for i, command in enumerate(commands) if guard.is_script(command)]
        if not scripts:
            return await send(batch)
        if await self._can_transact(keys[0]):
            replies = await _send_in_transactions(batch, scripts, send)
            left = [i for i in scripts if _may_be_about_the_transaction(replies.values[i])]
        else:
            replies = Replies([None] * len(commands))
            left = list(range(len(commands)))
        if left:
            later = await _send_rehearsed(batch.select(left), [commands[i] for i in left], send)
            _put(replies.values, left, later.values)
            replies = attrs.evolve(later, values=replies.values)
        for i in scripts:
            if isinstance(replies.values[i], _Final):
                replies.values[i] = own_error(replies.values[i].error, keys[i])
        return replies

    async def eval_once(self, source: bytes, keys: list[bytes], tails: list[Command]) -> list[Any]:
        """Run a script at most once for each tail, which is EVAL's arguments from the count on."""
        send = self._router.send_anywhere
        # The source goes with every call, since a script can itself answer NOSCRIPT.
        commands = [("EVAL", source, *tail) for tail in tails]
        values = (await self.run_once(keys, commands, send)).values
        denied = [i for i, value in enumerate(values) if _is_denied_eval(value)]
        if denied:
            # This user may still be allowed the scripts that someone else has loaded.
            digest = _digest(source)
            commands = [("EVALSHA", digest, *tails[i]) for i in denied]
            replies = await self.run_once([keys[i] for i in denied], commands, send)
            for i, value in zip(denied, replies.values, strict=True):
                refused = isinstance(value, ServerError) and not value.may_have_run
                if not refused and not _is_missing_script(value):
                    values[i] = value
        return values

    async def eval_repeatable(
        self, source: bytes, keys: list[bytes], tails: list[Command]
    ) -> list[Any]:
        """Like `eval_once`, for a script that may run twice. Its source is sent only if needed."""
        digest = _digest(source)
        batch = Batch(keys, pack([("EVALSHA", digest, *tail) for tail in tails]))
        values = (await self._router.send_anywhere(batch)).values
        if not has_errors(values):
            return values
        # First one call for each node loads the script. What is missed even then, as when the slot
        # has moved meanwhile, goes with its own copy.
        for one_copy_per_node in True, False:
            missed = [i for i, value in enumerate(values) if _is_missing_script(value)]
            if not missed:
                break
            again = batch.select(missed)
            loading: set[str] = set()
            for position, i in enumerate(missed):
                node = self._router.address(keys[i])
                if node not in loading or not one_copy_per_node:
                    loading.add(node)
                    (again.packed[position],) = pack([("EVAL", source, *tails[i])])
            _put(values, missed, (await self._router.send_anywhere(again)).values)
        for value in values:
            note_repeatable(value)
        return values

    async def _can_transact(self, key: bytes) -> bool:
        if self._has_transactions is None:
            async with self._trial_lock:
                if self._has_transactions is None:
                    self._has_transactions = await self._try_a_transaction(key)
        return bool(self._has_transactions)

    async def _try_a_transaction(self, key: bytes) -> bool | None:
        """Whether an empty transaction works, or None if the server cannot tell us at present."""
        # It takes a connection of its own, since a proxy may hang up on MULTI.
        with contextlib.closing(self._router.spare_connection(key)) as spare:
            try:
                replies = await spare.converse(lambda link: link.ask(["MULTI"], ["EXEC"]))
            except ServerError as error:
                replies = [error]
        outcome = transaction_outcome(replies)
        if faults.is_passing(outcome):
            return None
        return bool(outcome == [])


def own_error(error: ServerError, key: bytes) -> ServerError:
    """The error of a script that has started, without advice that is meant for a refusal."""
    if isinstance(error, AccessError) and error.code in _PASSED_ON:
        error = faults.naming_key(error, key)
    elif isinstance(error, NodeError) and error.words and error.code not in _PASSED_ON:
        code = error.words.partition(" ")[0]
        error = ServerError(error.words, code=code, node=error.node, words=error.words)
    error.may_have_run = True
    return error


def note_repeatable(value: Any) -> None:
    """Mark an error reply to a script that was sent as an ordinary command: it may have started."""
    if isinstance(value, ServerError) and value.words and not faults.is_passing(value):
        value.may_have_run = True


async def _send_in_transactions(batch: Batch, scripts: list[int], send: Send) -> Replies:
    """Send the batch, with the entry at each position in `scripts` in a transaction of its own."""
    packed = batch.packed.copy()
    for i in scripts:
        packed[i] = in_transaction(packed[i])
    return await send(Batch(batch.keys, packed, dict.fromkeys(scripts, _IN_TRANSACTION)))


async def _send_rehearsed(batch: Batch, commands: Sequence[Command], send: Send) -> Replies:
    """Rehearse the scripts among `commands`. Then send all but those whose rehearsal failed."""
    scripts = [i for i, command in enumerate(commands) if guard.is_script(command)]
    rehearsals = pack([_rehearsal(commands[i]) for i in scripts])
    replies = await send(Batch([batch.keys[i] for i in scripts], rehearsals))
    values: list[Any] = [None] * len(commands)
    _put(values, scripts, replies.values)
    ready = [i for i, value in enumerate(values) if not isinstance(value, NodeError)]
    if ready:
        real = Batch(batch.keys, batch.packed, dict.fromkeys(scripts, _ALONE))
        replies = await send(real.select(ready))
        _put(values, ready, replies.values)
    return attrs.evolve(replies, values=values)


def _rehearsal(command: Command) -> Command:
    """A command that a server refuses when it would refuse this script, and that runs nothing."""
    return (command[0], _EMPTY_SCRIPT[guard.name_of(command)], *command[2:])


def _read_transaction(replies: Sequence[Any], node: str) -> Any:
    """From the replies to MULTI, a script and EXEC: its result, or what kept it from running."""
    to_multi, to_script, _ = replies
    if to_multi != b"OK":
        return _read_alone([to_script], node)
    match transaction_outcome(replies):
        case ServerError() as refusal if to_script == b"QUEUED" or refusal is to_script:
            return refusal
        case [ServerError() as error]:
            return _Final(error)
        case [result]:
            return result
    return _Final(MalformedReplyError("not the one result of a transaction", node))


def _read_alone(replies: Sequence[Any], _node: str) -> Any:
    """Outside a transaction, only the link's own failure can show that nothing ran."""
    (reply,) = replies
    if isinstance(reply, ServerError) and reply.words:
        return _Final(reply)
    return reply


_IN_TRANSACTION = Reading(3, _read_transaction)
_ALONE = Reading(1, _read_alone)


def _may_be_about_the_transaction(value: Any) -> bool:
    """Whether a refusal may have been meant for the transaction, and not for the script.

    Redis 7.0 queues nothing when it is out of memory, and a proxy may queue only some commands.
    """
    if not isinstance(value, ServerError) or not value.words:
        return False
    return value.code == "OOM" or not isinstance(value, NodeError)


def _is_denied_eval(value: Any) -> bool:
    return isinstance(value, AccessError) and value.grant == "+eval" and not value.may_have_run


def _is_missing_script(value: Any) -> bool:
    return isinstance(value, ServerError) and value.code == "NOSCRIPT"


def _digest(source: bytes) -> bytes:
    return hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()


def _put(values: list[Any], positions: Sequence[int], new: Sequence[Any]) -> None:
    for position, value in zip(positions, new, strict=True):
        values[position] = value
