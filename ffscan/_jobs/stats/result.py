"""What `key_stats` returns. A figure is None where the server would not tell."""

from collections.abc import Mapping

import attrs

from ffscan._keyspace.primaries import Surroundings


@attrs.frozen(kw_only=True)
class Margins:
    """How far the estimates of the same names may be off, either way.

    Bytes have no margin if no such key was drawn, since nothing then shows how big they are.
    """

    keys: int
    bytes: int | None = None
    without_ttl: int | None = None
    without_ttl_bytes: int | None = None
    types: Mapping[str, int] = attrs.field(factory=dict, hash=False)


@attrs.frozen(kw_only=True)
class Sample:
    """What estimates rest on. They can miss a single huge key, or a few."""

    drawn: int
    selected: int
    """How many of the draws found a selected key."""
    confidence: float
    """The least share of samples in which a margin holds."""
    unseen_keys: int
    """How many keys a family may have, of which none was drawn."""
    finished: bool = False
    """Whether every slot of every database had its chance."""


@attrs.frozen(kw_only=True)
class Family:
    """Keys that look alike. Each matches the glob `pattern`, and is in one family alone."""

    pattern: str
    exclude: tuple[str, ...] = ()
    """The globs to leave out of `pattern`, in order to select just this family."""
    db: int | None = None
    """None for families of several databases taken as one."""
    keys: int
    bytes: int | None
    without_ttl: int | None
    without_ttl_bytes: int | None = None
    types: Mapping[str, int]
    """How many keys have each type, commonest first."""
    margins: Margins | None = None


Name = bytes
"""A key or a hash tag. The classes below have a field that hides the built-in type."""


@attrs.frozen(kw_only=True)
class BigKey:
    key: Name
    type: str | None
    bytes: int
    ttl: float | None
    """Seconds left when it was looked at. None if it has no TTL, or that is not known."""
    db: int = 0
    members: int | None = None
    """How many members, fields or entries it has. None for a string, or where asking would
    count as a use of the key."""
    is_estimate: bool = False
    """Whether it was too big to measure, so that `bytes` comes from a sample."""


@attrs.frozen(kw_only=True)
class Expiry:
    """The keys that expire in less than `within` seconds, and are in no earlier group."""

    within: float | None
    """None for the last group, which has no limit."""
    keys: int
    bytes: int | None
    margins: Margins | None = None


@attrs.frozen(kw_only=True)
class NodeLoad:
    """The keys in the slots that a primary owned when the scan ended."""

    address: str
    slots: int
    keys: int
    bytes: int | None
    margins: Margins | None = None


@attrs.frozen(kw_only=True)
class SlotLoad:
    slot: int
    node: str
    keys: int
    bytes: int | None
    tag: Name | None
    """The hash tag that made up most of the slot's heaviest page, if one did."""
    margins: Margins | None = None


@attrs.frozen(kw_only=True)
class KeyStats:
    """What the selected keys add up to. Bytes are the server's `MEMORY USAGE`.

    Lists are heaviest first, by bytes or else by keys. `nodes` is in the order of the slots, and
    `expiries` in that of time.
    """

    complete: bool
    """Whether every slot of every database was read to its end. A sample never is."""
    progress: float
    """An estimate of the share of the scan that is behind, from 0 to 1."""
    missing_slots: int
    """How many slots were skipped, or not read to their end, in some database."""
    keys: int
    bytes: int | None
    without_ttl: int | None
    without_ttl_bytes: int | None
    overcount_keys: int
    overcount_bytes: int | None
    """The most that was counted twice, after a failover or a reshard. 0 on a quiet server."""
    families: tuple[Family, ...]
    other_families: int
    """How many families are not in `families`."""
    others: Family | None
    """Those families as one, with the pattern `*`. None if there are none."""
    biggest: tuple[BigKey, ...]
    expiries: tuple[Expiry, ...]
    nodes: tuple[NodeLoad, ...]
    slots: tuple[SlotLoad, ...]
    """The heaviest slots. Empty on a standalone server."""
    unavailable: Mapping[str, str]
    """Each of `type`, `ttl` and `bytes` that the server would not tell, with cause and cure."""
    assumed: tuple[str, ...] = ()
    """What `complete` takes on trust, because a server does not give the evidence."""
    unvouched: tuple[str, ...] = ()
    """For each primary that cannot vouch for its idle times, why. Its slots are missing."""
    surroundings: Surroundings = attrs.field(factory=Surroundings)
    """Its `db` is the first of `dbs`, and its `other_dbs` leaves out all of those."""
    dbs: tuple[int, ...] = ()
    """The databases that were read. An empty one is left out, unless there is no other."""
    unread_dbs: Mapping[int, str] = attrs.field(factory=dict)
    """Each database that holds keys and was to be read but was not, with the cause."""
    taken_at: str = ""
    """When the count began, in ISO 8601 and UTC."""
    used_memory: int | None = None
    maxmemory: int | None = None
    """These two are the sums over the primaries. A `maxmemory` of 0 means no limit."""
    maxmemory_policy: str | None = None
    unexplained_bytes: int | None = None
    """The part of `used_memory` that is not in keys. None unless every key was counted."""
    estimated_keys: int = 0
    """How many keys were too big to measure, so that their sizes come from a sample."""
    sample: Sample | None = None
    """Set if the figures are estimates. They and each row but a big key then have `margins`."""
    margins: Margins | None = None

    @property
    def is_partial(self) -> bool:
        """Whether some keys had no chance to be counted or drawn, so that figures may be low."""
        return not (self.sample.finished if self.sample else self.complete)
