"""What a checkpoint holds: a job, how far it has come, and its counters.

A plain scan is stored as its token alone. Any other job is one line of JSON, whose fields
docs/selection.md describes. Checkpoints outlive releases. Never change what a version means: add
one, and keep reading the old.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from ffscan._errors import TokenError
from ffscan._jobs.compare.bookmark import Bookmark
from ffscan._keyspace.where import Where
from ffscan._text import printable
from ffscan.state import ALL_SLOTS, ScanState, Topology, Work
from ffscan.state._model import UNSHARDED
from ffscan.state._rule import standing
from ffscan.state._token import MAX_TOKEN_LENGTH
from ffscan.state._topology import SOCKET_MARK

VERSION = 1
MAX_LENGTH = MAX_TOKEN_LENGTH + 4096

StateT = TypeVar("StateT", ScanState, Bookmark)


@attrs.frozen
class Job:
    """All that must be the same for a command to go on from a checkpoint, but for the filter."""

    command: str
    where: Where = attrs.field(factory=Where)
    shard: tuple[int, int] | None = None
    settings: Mapping[str, str | float | None] = attrs.field(factory=dict)
    """The command's own, each under the name of its flag, such as `ttl`."""

    @property
    def terms(self) -> dict[str, Any]:
        """The conditions and settings that are in force, by name."""
        terms = {**attrs.asdict(self.where), **self.settings}
        del terms["trust_idle_times"]  # A job that a server cannot vouch for can go on with it.
        return {
            name: each for name, each in terms.items() if each is not None and each is not False
        }


def encode(job: Job, state: ScanState | Bookmark, counters: Mapping[str, int]) -> str:
    if job.command == "scan" and not job.terms and not counters:
        return state.to_token()
    return json.dumps(
        {
            "ffscan_checkpoint": VERSION,
            "command": job.command,
            "terms": job.terms,
            "counters": counters,
            "token": state.to_token(),
        }
    )


def decode(text: str, job: Job, kind: type[StateT]) -> tuple[StateT, dict[str, int]]:
    """The state and the counters. Raises `TokenError` unless `text` is a checkpoint of `job`."""
    command, terms, counters, token = _fields(text)
    state = (Bookmark if command == "compare" else ScanState).from_token(token)
    # A comparison checks its own shard.
    saved = command, terms, state.shard if isinstance(state, ScanState) else UNSHARDED
    wanted = job.command, job.terms, job.shard or UNSHARDED
    if saved != wanted or not isinstance(state, kind):
        raise TokenError(
            f"it belongs to another job, `{_spell(*saved)}`, and this is `{_spell(*wanted)}`; "
            "run that job, or name another file"
        )
    return state, counters


def with_work(state: ScanState, fingerprint: int, survey: Topology) -> ScanState:
    """Convert a checkpoint of ffscan 0.2.0, which kept a fingerprint of its primaries as a counter.

    If they are others now, its writes may be undone, so its work names no primary at all.
    """
    if state.work or not fingerprint:
        return state
    is_named = not any(node.process.startswith(SOCKET_MARK) for node in survey.primaries)
    primaries = sorted((n.id, n.epoch, n.process if is_named else "") for n in survey.primaries)
    if fingerprint == 1 + zlib.crc32(repr(primaries).encode()) and (is_named or survey.cluster):
        return attrs.evolve(state, work=Work(since=standing(survey), writes=True, roamed=ALL_SLOTS))
    if not state.origin:
        raise TokenError(
            "the checkpoint cannot be shown to have been begun on this server; "
            "connect to where it came from, or name another file"
        )
    return attrs.evolve(state, work=Work(since=(), writes=True))


def _fields(text: str) -> tuple[str, dict[str, Any], dict[str, int], str]:
    if not text.lstrip().startswith("{"):
        return "scan", {}, {}, text
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"ffscan_checkpoint": int(version)} if version > VERSION:
            raise TokenError(
                f"it has format version {version}, from a newer ffscan; "
                "upgrade ffscan, or name another file"
            )
        case {
            "ffscan_checkpoint": 1,
            "command": str(command),
            "terms": dict(terms),
            "counters": dict(counters),
            "token": str(token),
        } if all(type(count) is int and count >= 0 for count in counters.values()):
            return command, terms, counters, token
    raise TokenError(
        "it is cut short, altered or something else; use an intact copy, or name another file"
    )


def _spell(command: str, terms: Mapping[str, Any], shard: tuple[int, int]) -> str:
    """The job, much as it is typed."""
    units = {"idle_for": "s", "ttl": "s", "jitter": "s", "ttl_tolerance": "s", "larger_than": "B"}
    words = [command]
    for name, value in terms.items():
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            words.append(str(value).removesuffix(".0") + units.get(name, ""))
    if shard != UNSHARDED:
        words.append(f"--shard {shard[0]}/{shard[1]}")
    return printable(" ".join(words)[:200])
