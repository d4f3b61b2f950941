"""What a comparison has found. None of it holds a value, so all of it may be printed."""

from collections.abc import Mapping
from typing import Literal

import attrs

from ffscan._jobs.compare.bookmark import Bookmark

DifferenceKind = Literal["missing", "extra", "type", "value", "ttl", "unchecked", "changing"]


@attrs.frozen
class Difference:
    """A key that was not shown to be the same on both sides.

    Attributes:
        key: Its name.
        db: The number of its database, as the first side has it.
        kind: It is `missing` from the second side, `extra` there, or differs in `type`, `value`
            or `ttl`. An `unchecked` key could not be judged, and a `changing` one never held still.
        detail: What differs, such as a field or two lengths, or "". It holds no value.
    """

    key: bytes
    db: int
    kind: DifferenceKind
    detail: str = ""


@attrs.frozen(kw_only=True)
class DifferingFamily:
    """The differences among the keys that fit `pattern` and none of `exclude`.

    Attributes:
        counts: How many there are of each kind that occurs.
        examples: Up to three of each kind.
    """

    pattern: str
    exclude: tuple[str, ...]
    counts: Mapping[str, int] = attrs.field(hash=False)
    examples: tuple[Difference, ...]


@attrs.frozen(kw_only=True)
class Compared:
    """How far a call of `compare_keys` has come. Counts include the runs that it has resumed.

    Attributes:
        state: Resuming from here skips no key that is still to be judged, and keeps the counts.
        progress: An estimate of the share of the work that is behind, from 0 to 1.
        keys: How many selected keys of the first side were judged. A scan may repeat a few.
        other_keys: The same for the second side.
        counts: How many differences there are of each kind that occurs.
        earlier: The part of `counts` that earlier runs have found, which is not in `families`.
        families: This call's differences, the largest family first. Empty for `on_progress`.
        dbs: The databases that this call has taken up, as the first side numbers them.
        complete: Whether every selected key of both sides has had its turn.
        left_out: Why some keys have not, each with its cure, if the job has ended all the same.
        touched: The servers on which reading a value has reset the key's idle time.
        assumed: What the result takes on trust, because a server does not give the evidence.
    """

    state: Bookmark = attrs.field(repr=False)
    progress: float = 0.0
    keys: int = 0
    other_keys: int = 0
    counts: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    earlier: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    families: tuple[DifferingFamily, ...] = ()
    dbs: tuple[int, ...] = ()
    complete: bool = False
    left_out: tuple[str, ...] = ()
    touched: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()

    @property
    def same(self) -> bool:
        """Whether every selected key that lasted was compared, and is the same on both sides."""
        return self.complete and not self.counts
