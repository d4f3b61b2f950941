"""The rule by which a key that did not look the same is reported or let go. It does no I/O.

Two reads are never made at one instant, and a copy lags. So one look proves nothing. A difference
counts once the key has held still on both sides for `STILL_FOR`, and an absence only with the
core's evidence. A key that is seen to be the same just once is let go.
"""

import marshal
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from ffscan._jobs.compare.values import Fingerprint, Observation
from ffscan._jobs.compare.values.meaning import is_about_to_expire
from ffscan._keyspace.presence import Sighting

STILL_FOR = 3.0
"""Seconds. A copy that lags by more than this is different."""
_PAUSES = (0.2, 0.8, 2.0)
"""Those before the first further looks. They add up to `STILL_FOR`."""
_CROWD = 50_000
"""Bytes, which hold about a thousand suspects."""
_QUICK_PAUSE = 0.05
"""A key that keeps changing gets many chances to be caught between two writes."""
_RESTLESS_FOR = 7.0
_FEWEST_LOOKS = 6
_EVIDENCE_PAUSE = 0.5


class Suspect(NamedTuple):
    seen: Observation
    since: float
    """From when it has looked like that, on Trio's clock."""

    def is_ripe(self, now: float) -> bool:
        """Whether nothing but the evidence for an absence is still needed."""
        return self.seen.kind == "gone" or now - self.since >= STILL_FOR

    def is_harmless(self, tolerance: float) -> bool:
        """Whether it is on neither side, or on one where it is about to expire."""
        if self.seen.kind not in ("missing", "extra"):
            return self.seen.kind == "gone"
        held = self.seen.first or self.seen.second
        if held is None or held.expires_ms is None:
            return False
        return is_about_to_expire(held.expires_ms - self.since * 1000, tolerance * 1000)

    def given_up(self, kind: Literal["changing", "unchecked"], detail: str) -> "Suspect":
        return self._replace(seen=Observation(self.seen.key, kind, detail, None, None))


class Scrutiny(NamedTuple):
    """How much has been spent on some suspects."""

    looks: int
    """Not counting the first."""
    seconds: float

    @property
    def is_enough(self) -> bool:
        return self.looks >= _FEWEST_LOOKS and self.seconds >= _RESTLESS_FOR

    def next_pause(self, packed_bytes: int) -> float:
        """Early looks let a late copy pass soon. For a crowd they cost too much."""
        if not self.looks and packed_bytes > _CROWD:
            return STILL_FOR
        if self.looks < len(_PAUSES):
            return _PAUSES[self.looks]
        return _EVIDENCE_PAUSE if self.is_enough else _QUICK_PAUSE


class Settling(NamedTuple):
    """The rule, with the seconds that a job allows."""

    tolerance: float
    patience: float

    def sort_out(
        self, suspects: list[Suspect], found: Sighting, scrutiny: Scrutiny, now: float
    ) -> tuple[list[Suspect], list[Suspect]]:
        """Those that need another look, and those to report. The rest are let go.

        `found` is what a search with evidence has shown of the ripe ones that seemed absent.
        """
        unsettled, settled = list[Suspect](), list[Suspect]()
        for each in suspects:
            has_turned_up = each.seen.key in found.present
            if has_turned_up or not each.is_ripe(now):
                if scrutiny.is_enough:
                    settled.append(each.given_up("changing", ""))
                else:
                    unsettled.append(Suspect(each.seen, now) if has_turned_up else each)
            elif each.seen.key not in found.unknown:
                if not each.is_harmless(self.tolerance):
                    settled.append(each)
            elif scrutiny.is_enough and scrutiny.seconds >= self.patience:
                settled.append(each.given_up("unchecked", "not found while its slot was moving"))
            else:
                unsettled.append(each)
        return unsettled, settled


def follow(
    earlier: Mapping[bytes, Suspect], seen: Iterable[Observation], now: float
) -> list[Suspect]:
    """The suspects that are left after another look."""
    pairs = ((each, earlier[each.key]) for each in seen)
    return [Suspect(new, old.since if new.is_like(old.seen) else now) for new, old in pairs]


def packed(suspects: Iterable[Suspect]) -> bytes:
    """In this form they wait, in a fifth of the memory."""
    return marshal.dumps(
        [
            (seen.key, seen.kind, seen.detail, _flat(seen.first), _flat(seen.second), since)
            for seen, since in suspects
        ]
    )


def unpacked(data: bytes) -> list[Suspect]:
    return [
        Suspect(Observation(key, kind, detail, a and Fingerprint(*a), b and Fingerprint(*b)), since)
        for key, kind, detail, a, b, since in marshal.loads(data)
    ]


def _flat(mark: Fingerprint | None) -> tuple[str, int | None, int] | None:
    return (mark.type, mark.expires_ms, mark.digest) if mark else None
