"""What the servers say about keys, asked without touching them: type, TTL, size and idle time."""

import itertools
from collections.abc import Collection, Iterable
from typing import Any, Literal

import attrs

from ffscan._errors import AccessError, NodeError, ServerError
from ffscan._io.client import Client
from ffscan._io.connection import Command
from ffscan._io.lookup import look_up
from ffscan._keyspace.primaries import PRIMARIES_AT_ONCE
from ffscan._keyspace.sizes import FIRST_LOOK, measure
from ffscan._tasks import for_each
from ffscan.state._replies import MalformedReplyError

Column = Literal["type", "ttl", "bytes", "idle"]

_QUESTIONS: dict[Column, Command] = {
    "type": ("TYPE",),
    "ttl": ("PTTL",),
    "bytes": ("MEMORY", "USAGE"),
    "idle": ("OBJECT", "IDLETIME"),
}
_REFERENCES: Command = ("OBJECT", "REFCOUNT")
_SUBJECTS: dict[Column, str] = {
    "type": "types",
    "ttl": "TTLs",
    "bytes": "sizes",
    "idle": "idle times",
}
_GONE: dict[Column, object] = {"type": b"none", "ttl": -2, "bytes": None, "idle": None}
"""The answer for a key that does not exist."""
PROBE_KEY = b"ffscan:probe"

SHARED = 2**31 - 1
"""OBJECT REFCOUNT of a small integer that keys share. Its idle time is no key's own."""
UNKNOWN_IDLE = -1


class UnanswerableError(ServerError):
    """A server cannot give one of the columns, for any key."""


@attrs.frozen
class Facts:
    """Parallel lists, with one place for each key. A column that was not read is None."""

    keys: list[bytes]
    types: list[bytes] | None = None
    ttls_ms: list[int] | None = None
    """-1 for a key without a TTL."""
    sizes: list[int] | None = None
    """In bytes of the server's memory."""
    idles: list[int] | None = None
    """In seconds. `UNKNOWN_IDLE` for a key whose value is `SHARED`."""
    estimated: list[bool] | None = None
    """Which keys are too big to measure, and are sized by a sample. None if none is."""

    def only(self, wanted: Iterable[object]) -> "Facts":
        """The facts of the keys in whose place `wanted` is true."""
        mask = list(wanted)
        if all(mask):
            return self

        def kept(column: list[Any] | None) -> Any:
            return None if column is None else list(itertools.compress(column, mask))

        return Facts(*map(kept, attrs.astuple(self, recurse=False)))


async def read_facts(client: Client, keys: list[bytes], columns: Collection[Column]) -> Facts:
    """Read `columns` for any keys, and leave out those that are gone. With none, ask nothing.

    It is fastest for keys of one node, such as a page. It changes no key's idle time.

    Raises:
        UnanswerableError: A node cannot give one of the columns.
        ServerError: A key is denied to this user, or its node stays away beyond all patience.
    """
    asked = [column for column in _QUESTIONS if column in columns]
    questions = [FIRST_LOOK if column == "bytes" else _QUESTIONS[column] for column in asked]
    if "idle" in asked:
        # Asked on both sides, so that a value which changes meanwhile is seen to be shared.
        asked[-1:] = ["idle"] * 3
        questions[-1:] = [_REFERENCES, _QUESTIONS["idle"], _REFERENCES]
    answers = await look_up(client.parts.router, keys, questions)
    gone: set[int] = set()
    for column, values in zip(asked, answers, strict=True):
        _check(column, values)
        if _GONE[column] in values:
            gone.update(place for place, value in enumerate(values) if value == _GONE[column])
    read = dict(zip(asked, answers, strict=True))
    if "idle" in asked:
        read["idle"] = _own_idle_times(*answers[-3:])
    facts = Facts(keys, read.get("type"), read.get("ttl"), read.get("bytes"), read.get("idle"))
    if gone:
        facts = facts.only(place not in gone for place in range(len(keys)))
    if facts.sizes:
        sizes, estimated = await measure(client, facts.keys, facts.sizes, facts.types)
        facts = attrs.evolve(facts, sizes=sizes, estimated=estimated)
    return facts


def _own_idle_times(before: list[int], idles: list[int], after: list[int]) -> list[int]:
    if SHARED not in before and SHARED not in after:
        return idles
    rows = zip(before, idles, after, strict=True)
    return [UNKNOWN_IDLE if SHARED in (first, last) else idle for first, idle, last in rows]


def _check(column: Column, values: list[Any]) -> None:
    """Raise unless each value is an answer."""
    expected = {bytes if column == "type" else int, type(_GONE[column])}
    if set(map(type, values)) <= expected:
        return
    odd = next(value for value in values if type(value) not in expected)
    if not isinstance(odd, ServerError):
        raise MalformedReplyError(f"something other than the keys' {_SUBJECTS[column]}")
    if reason := _why_unanswerable(column, odd):
        raise UnanswerableError(reason, code=odd.code, node=odd.node, words=odd.words)
    raise odd


async def unanswerable(client: Client, columns: Collection[Column]) -> dict[Column, str]:
    """Ask every primary, and return the columns that one cannot give, with cause and cure.

    A primary that does not answer is passed over. `read_facts` finds out about it later.
    """
    parts = client.parts
    asked = [column for column in _QUESTIONS if column in columns]
    questions = [(column, _QUESTIONS[column]) for column in asked]
    if "idle" in asked:
        questions.append(("idle", _REFERENCES))
    reasons: dict[Column, str] = {}

    async def probe(address: str) -> None:
        try:
            replies = await parts.nodes.ask(address, *[(*each, PROBE_KEY) for _, each in questions])
        except NodeError:
            return
        for (column, _), reply in zip(questions, replies, strict=True):
            if isinstance(reply, ServerError) and (reason := _why_unanswerable(column, reply)):
                reasons.setdefault(column, reason)

    if asked:
        addresses = [node.address for node in parts.discovery.view.topology.primaries]
        await for_each(addresses, probe, at_once=PRIMARIES_AT_ONCE)
    return {column: reasons[column] for column in asked if column in reasons}


def _why_unanswerable(column: Column, error: ServerError) -> str | None:
    """Cause and cure, if the error is about the question. None if it is about a key or a fault."""
    subject = _SUBJECTS[column]
    if isinstance(error, AccessError):
        return f"cannot read {subject}: {error}" if error.grant.startswith("+") else None
    if isinstance(error, NodeError) or error.code != "ERR":
        return None
    if "LFU" in error.words:
        return (
            f"cannot read idle times: {error.node} has an LFU maxmemory-policy, under which it "
            "keeps none; select by something other than idle time"
        )
    command = " ".join(map(str, _QUESTIONS[column]))
    return (
        f"cannot read {subject}: {error.node} does not offer {command} ({error.words}); "
        f"enable that command, or do without {subject}"
    )
