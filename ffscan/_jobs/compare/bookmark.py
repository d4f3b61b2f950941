"""Where a comparison stands, as a value that can be saved.

A comparison goes in rounds. A round takes each database in rising order, and walks its first side
and then its second. Another round follows for the slots in which a failover may have lost writes.

Tokens outlive releases. Never change what a version means: add one, and keep reading the old.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, Self

import attrs

from ffscan._errors import TokenError
from ffscan.state import ALL_SLOTS, ScanState, SlotSet

_PREFIX = "compare1."
_COUNT = attrs.validators.and_(attrs.validators.instance_of(int), attrs.validators.ge(0))


@attrs.frozen(kw_only=True)
class Bookmark:
    """All that is needed to go on with a comparison. It holds no key, address or credential."""

    terms: str = ""
    """The settings that decide what counts as a difference."""
    reigns: tuple[ScanState, ...] = ()
    """For each side, its primaries so far. What remains in one is due in the next round."""
    due: SlotSet = ALL_SLOTS
    """The slots of this round. None are left when the comparison has ended."""
    is_repeat: bool = False
    db: int = attrs.field(default=0, validator=_COUNT)
    side: int = attrs.field(default=0, validator=attrs.validators.in_((0, 1)))
    walked: ScanState | None = None
    """How far the keys of that database and side are judged, if any are."""
    gaps: SlotSet = attrs.field(factory=SlotSet)
    """The slots that a finished walk has left out."""
    keys: int = attrs.field(default=0, validator=_COUNT)
    other_keys: int = attrs.field(default=0, validator=_COUNT)
    counts: Mapping[str, int] = attrs.field(
        factory=dict, hash=False, validator=attrs.validators.deep_mapping(value_validator=_COUNT)
    )

    @property
    def remaining(self) -> SlotSet:
        """The slots that are left of the walk that is under way."""
        return self.walked.remaining if self.walked else self.due

    def to_token(self) -> str:
        """This bookmark as URL-safe text."""
        fields = json.dumps(attrs.asdict(self, recurse=False), default=_plain)
        return _PREFIX + base64.urlsafe_b64encode(_sealed(fields.encode())).decode()

    @classmethod
    def from_token(cls, token: str) -> Self:
        """Undo `to_token`. Raises `TokenError` for anything else."""
        try:
            sealed = base64.urlsafe_b64decode(token.strip().removeprefix(_PREFIX))
            if sealed != _sealed(sealed[4:]):
                raise ValueError
            fields = json.loads(sealed[4:])
            first, second = fields["reigns"] or ("", "")
            fields.update(
                reigns=tuple(map(ScanState.from_token, (first, second))) if first else (),
                walked=fields["walked"] and ScanState.from_token(fields["walked"]),
                due=_slots(fields["due"]),
                gaps=_slots(fields["gaps"]),
            )
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise TokenError(
                "the saved comparison is cut short, altered, or the token of something else; "
                "use an intact copy, or start a new comparison"
            ) from None


def _sealed(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4) + content


def _plain(value: ScanState | SlotSet) -> object:
    if isinstance(value, ScanState):
        return value.to_token()
    return [(span.start, span.stop) for span in value.ranges()]


def _slots(spans: Any) -> SlotSet:
    return SlotSet.union(SlotSet.span(start, stop) for start, stop in spans)
