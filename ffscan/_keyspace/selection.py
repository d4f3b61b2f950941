"""Which keys a call is about, and the state from which it begins."""

from collections.abc import Iterable
from typing import Self

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError, TokenError
from ffscan._keyspace.key_list import KeyList, ListedKey
from ffscan._keyspace.where import Where, check_where
from ffscan.state import ScanState
from ffscan.state._filter import Patterns

Resume = ScanState | str | None
Keys = Iterable[ListedKey] | None


@attrs.frozen
class Selection:
    """Everything that decides whether a key is taken."""

    start: ScanState = attrs.field(factory=ScanState.start)
    """The patterns, type and shard, as a scan that has done nothing yet."""
    where: Where = attrs.field(factory=Where)
    keys: KeyList | None = None
    """The keys to look at. None means that a scan finds them."""

    @classmethod
    def of(
        cls,
        *,
        match: Patterns = None,
        exclude: Patterns = None,
        keys: Keys | KeyList = None,
        type: str | None = None,
        where: Where | None = None,
        shard: tuple[int, int] | None = None,
    ) -> Self:
        """From a caller's arguments. Raises `ConfigError` if one is wrong."""
        _checks.optional(check_where)("where", where)
        start = ScanState.start(match=match, exclude=exclude, type=type, shard=shard)
        listed = keys if keys is None or isinstance(keys, KeyList) else KeyList(keys)
        return cls(start, where or Where(), listed)

    def state_from(self, resume: Resume) -> ScanState:
        """The state to begin with. Raises `TokenError` unless `resume` is of this selection."""
        if resume is None:
            return self.start
        saved = saved_state(resume)
        if saved.filter != self.start.filter:
            raise TokenError(
                f"the saved scan has {saved.filter}, not {self.start.filter}; "
                "resume it with its own filter, or start a new scan"
            )
        if saved.shard != self.start.shard:
            raise TokenError(
                f"the saved scan is of shard {saved.shard}, not {self.start.shard}; "
                "resume it with its own shard, or start a new scan"
            )
        return saved


def resumed_selection(
    resume: Resume,
    *,
    match: Patterns,
    exclude: Patterns,
    keys: Keys,
    type: str | None,
    where: Where | None,
    shard: tuple[int, int] | None,
) -> tuple[Selection, ScanState]:
    """For a call that only reads: a saved state supplies the patterns, type and shard not given."""
    if resume is not None:
        saved = resume = saved_state(resume)
        match = (saved.filter.patterns or None) if match is None else match
        exclude = saved.filter.exclude if exclude is None else exclude
        type = saved.filter.type if type is None else type
        shard = saved.shard if shard is None else shard
    selection = Selection.of(
        match=match, exclude=exclude, keys=keys, type=type, where=where, shard=shard
    )
    return selection, selection.state_from(resume)


def saved_state(resume: object) -> ScanState:
    if isinstance(resume, str | bytes):
        return ScanState.from_token(resume)  # type: ignore[arg-type]  # It explains bytes.
    if not isinstance(resume, ScanState):
        raise ConfigError("resume must be the state of an earlier page or result, or its token")
    return resume
