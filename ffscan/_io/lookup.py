"""Asking the same few read-only questions about many keys, with almost no work for each key.

The keys are taken to lie on one node, as those of a page do. So none is hashed, and each piece
goes out as one buffer. Only a key that meets an error is routed on its own.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import trio

from ffscan._errors import NodeError, ServerError
from ffscan._io import faults
from ffscan._io.batch import Batch, Replies
from ffscan._io.client import Client
from ffscan._io.connection import Command, pack
from ffscan._io.router import Router
from ffscan._tasks import back_off
from ffscan.state._budget import spans
from ffscan.state._replies import has_errors

KEY = b""
"""Stands for the key in a question."""

_COMMANDS_PER_FLUSH = 12_000
"""So many cheap reads keep a server busy for the 10 ms in which the client handles a page.

It takes them in 16 KB at a time, and serves its other clients in between.
"""
_LOST_REPLIES = 5
"""How often a question is asked again because its reply was lost."""
_EMPTY_WORD = b"$0\r\n\r\n"


async def look_up(
    router: Router, keys: Sequence[bytes], questions: Sequence[Command]
) -> list[list[Any]]:
    """For each question, a reply for each key. An error stands in its reply's place.

    A question is a command that is safe to repeat. The key goes in the place of `KEY`, or else at
    its end. Each key is asked the questions in their order.
    """
    answers: list[list[Any]] = [[] for _ in questions]
    if not questions:
        return answers
    forms = [_around_key(each if KEY in each else (*each, KEY)) for each in questions]
    outage = None
    for span in spans(keys, _COMMANDS_PER_FLUSH // len(questions)):
        piece = keys[span]
        values: list[Any] = [outage] * (len(piece) * len(forms))
        if outage is None:
            values = await _ask(router, piece, forms)
            if faults.is_passing(values[-1]):
                outage = values[-1]  # Later pieces must not each wait for the same fault again.
        for row, column in enumerate(answers):
            column += values[row * len(piece) : (row + 1) * len(piece)]
    return answers


async def read_fields(
    client: Client, keys: Sequence[bytes], fields: Sequence[bytes | str]
) -> Replies:
    """What `client.batch` returns for an HMGET of `fields` on each key. The keys share one slot.

    The fields are packed once, and not for each key.
    """
    head, tail = _around_key(("HMGET", KEY, *fields))
    packed = [b"%b$%d\r\n%b\r\n%b" % (head, len(key), key, tail) for key in keys]
    return await client.parts.router.send_to_slot(Batch(list(keys), packed))


def _around_key(command: Command) -> tuple[bytes, bytes]:
    """The packed command, before and after `KEY`."""
    head, _, tail = pack([command])[0].partition(_EMPTY_WORD)
    return head, tail


@functools.lru_cache(maxsize=1024)
def _length_line(length: int) -> bytes:
    return b"$%d\r\n" % length


def _pack_for_each(keys: Sequence[bytes], forms: list[tuple[bytes, bytes]]) -> bytes:
    """The first command for all keys, then the second, and so on. No Python runs for each key."""
    words = list(map(operator.add, map(_length_line, map(len, keys)), keys))
    packed = []
    for head, tail in forms:
        packed += [head, (b"\r\n" + tail + head).join(words), b"\r\n", tail]
    return b"".join(packed)


async def _ask(
    router: Router, keys: Sequence[bytes], forms: list[tuple[bytes, bytes]]
) -> list[Any]:
    """The replies to the first question for all keys, then those to the second, and so on."""
    packed = _pack_for_each(keys, forms)
    values = await router.send_packed(keys[0], packed, len(forms) * len(keys))
    if not has_errors(values):
        return values
    failed = {i % len(keys) for i, value in enumerate(values) if isinstance(value, ServerError)}
    for losses in range(_LOST_REPLIES):
        places = [(row, place) for place in sorted(failed) for row in range(len(forms))]
        routes = [keys[place] for _, place in places]
        commands = [_pack_for_each([keys[place]], [forms[row]]) for row, place in places]
        replies = await router.send_anywhere(Batch(routes, commands))
        failed = set()
        for (row, place), value in zip(places, replies.values, strict=True):
            values[row * len(keys) + place] = value
            if isinstance(value, NodeError) and value.code == faults.LOST:
                failed.add(place)
        if not failed:
            break
        await trio.sleep(back_off(losses + 1))
    return values
