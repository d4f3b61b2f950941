"""What a restore has made of each key or member, and of all so far."""

import enum

import attrs


class Fate(enum.IntEnum):
    """What the scripts answer for one key or member."""

    RESTORED = 1
    SAME = 0
    NEWER = -1
    EXPIRED = -2
    UNREADABLE = -3
    OTHER_TYPE = -4


@attrs.frozen(kw_only=True)
class Restored:
    """How far a call of `restore_keys` has come.

    Attributes:
        keys: Those that were restored since the last call of `on_progress`. Empty in the result.
        sizes: The bytes of memory that each of `keys` took when it was saved.
        of_members: Whether the backup is that of a prune. The counts are then of members.
        members: With such a backup, the member that was put back into each of `keys`.
        restored: How many keys have got their value or their expiry back or, in a dry run, would.
        same: How many were already as the backup has them.
        newer: How many exist and are different now, and were left alone.
        expired: How many would have expired by now, and were not put back.
        other_type: How many members were not put back because their index has another type now.
    """

    keys: list[bytes] = attrs.field(factory=list, repr=False)
    sizes: list[int] = attrs.field(factory=list, repr=False)
    of_members: bool = False
    members: list[bytes] = attrs.field(factory=list, repr=False)
    restored: int = 0
    same: int = 0
    newer: int = 0
    expired: int = 0
    other_type: int = 0
