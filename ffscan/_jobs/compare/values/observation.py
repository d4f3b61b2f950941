"""What one look at a key on both sides has shown. It holds no value, so it may be printed."""

from typing import Literal

import attrs

Mismatch = Literal["missing", "extra", "gone", "type", "value", "ttl", "unchecked", "changing"]

_JITTER_MS = 500
"""Two readings of one expiry are this close, unless the process was held up."""


@attrs.frozen
class Fingerprint:
    """What one side had. Compare two with `is_like`, since an expiry is never read exactly."""

    type: str = ""
    """As TYPE names it, or "" if only names are compared."""
    expires_ms: int | None = None
    """When it expires, on Trio's clock (`trio.current_time() * 1000`). None if it never does."""
    digest: int = attrs.field(default=0, repr=False)
    """32 bits of the value, or of the part that differs. It is 0 unless the values differ."""

    def is_like(self, other: "Fingerprint") -> bool:
        if self.type != other.type or self.digest != other.digest:
            return False
        if self.expires_ms is None or other.expires_ms is None:
            return self.expires_ms == other.expires_ms
        return abs(self.expires_ms - other.expires_ms) <= _JITTER_MS


@attrs.frozen
class Observation:
    """A key that is not plainly the same on both sides."""

    key: bytes
    kind: Mismatch
    """The second side lacked a `missing` key, the first an `extra` one, and both one that is
    `gone`. None of these comes with evidence. A `changing` key changed during this very look."""
    detail: str
    """What differs, in words, or ""."""
    first: Fingerprint | None
    """None if that side lacked the key."""
    second: Fingerprint | None

    def is_like(self, earlier: "Observation") -> bool:
        """Whether the key has held still on both sides since an earlier look."""
        pairs = (self.first, earlier.first), (self.second, earlier.second)
        return (
            self.kind == earlier.kind
            and self.kind != "changing"
            and all(now.is_like(then) if now and then else now is then for now, then in pairs)
        )
