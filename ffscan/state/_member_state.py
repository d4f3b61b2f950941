"""A walk through one key's members, as a value and as text.

A token is `ffm<version>.` and then URL-safe base64 of a checksum and JSON. Tokens outlive
releases. Never change what a version means: add one, and keep reading the old.
"""

import base64
import hashlib
import json
import re
from typing import Any

import attrs

from ffscan._errors import ConfigError, TokenError
from ffscan.state._filter import KeyFilter, stored_pattern
from ffscan.state._model import Origin
from ffscan.state._slots import NO_SLOTS, SlotSet, key_slot

_VERSION = 1
_CHECKSUM_BYTES = 6


@attrs.frozen(kw_only=True)
class MemberState:
    """All that is needed to go on with `scan_members`.

    Save a page's state after you have handled its members, never before.
    """

    key: bytes
    match: bytes | None = None
    type: str | None = None
    """`hash`, `set` or `zset`. None until the key has been found."""
    cursors: tuple[tuple[str, str], ...] = ()
    """Each server process that has served pages, with its next cursor. The latest comes last."""
    finished: bool = False
    origin: Origin | None = None

    @classmethod
    def start(cls, key: bytes | str, *, match: bytes | str | None = None) -> "MemberState":
        """A walk that has done nothing yet. Raises `ConfigError` for a wrong argument."""
        if isinstance(key, str):
            key = key.encode(errors="surrogateescape")
        if not isinstance(key, bytes):
            raise ConfigError(f"key must be bytes or text, not {type(key).__name__}")
        return cls(key=key, match=None if match is None else KeyFilter([match]).match)

    @classmethod
    def from_token(cls, token: str) -> "MemberState":
        """Undo `to_token`. Raises `TokenError`, with the reason, for anything else."""
        if not isinstance(token, str):
            raise TokenError(f"a token is text, not {type(token).__name__}")
        token = token.strip()
        if re.match(r"ffs[0-9]+\.", token):
            raise TokenError("this is the token of a scan of keys, not of members; give it to scan")
        parts = re.fullmatch(r"ffm([1-9][0-9]{0,5})\.(.*)", token, re.DOTALL)
        if parts and int(parts[1]) > _VERSION:
            raise TokenError(
                f"the token has format version {parts[1]}, from a newer ffscan; "
                "upgrade ffscan, or start a new walk"
            )
        try:
            body = base64.urlsafe_b64decode(token.partition(".")[2] + "==")[_CHECKSUM_BYTES:]
            if _seal(body) != token:
                raise ValueError("checksum")
            return _state(*json.loads(body))
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise TokenError(
                "the token is cut short, altered or not from scan_members; "
                "use an intact copy, or start a new walk"
            ) from None

    def to_token(self) -> str:
        """This state as URL-safe text. It holds the key's name, but no address or credential."""
        origin = self.origin
        fields = [
            self.key.decode("latin-1"),
            None if self.match is None else self.match.decode("latin-1"),
            self.type,
            self.cursors,
            self.finished,
            origin and [origin.cluster, origin.db, sorted(origin.ids)],
        ]
        return _seal(json.dumps(fields, separators=(",", ":")).encode())

    @property
    def remaining(self) -> SlotSet:
        """The key's slot, until the walk has finished."""
        return NO_SLOTS if self.finished else SlotSet.of([key_slot(self.key)])

    def cursor_on(self, process: str) -> str:
        """The cursor to send to this process. It never gets one that another has issued."""
        return dict(self.cursors).get(process, "0")


def _seal(body: bytes) -> str:
    checksum = hashlib.blake2b(body, digest_size=_CHECKSUM_BYTES).digest()
    return f"ffm{_VERSION}." + base64.urlsafe_b64encode(checksum + body).decode().rstrip("=")


def _state(*fields: Any) -> MemberState:
    key, match, type_name, cursors, finished, origin = fields
    if origin:
        cluster, db, ids = origin
        origin = Origin(cluster=cluster, db=db, ids=frozenset(ids))
    return MemberState(
        key=key.encode("latin-1"),
        match=None if match is None else stored_pattern(match),
        type=type_name,
        cursors=tuple((process, cursor) for process, cursor in cursors),
        finished=finished,
        origin=origin,
    )
