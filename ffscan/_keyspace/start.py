"""The state from which a call begins. Every scanning function reads its arguments this way."""

from ffscan._errors import ConfigError, TokenError
from ffscan.state import KeyFilter, ScanState

Resume = ScanState | str | None


def starting_state(
    match: bytes | str | None, type: str | None, shard: tuple[int, int] | None, resume: Resume
) -> ScanState:
    """A saved state brings its own pattern, type and shard. Those that are given must agree."""
    start = ScanState.start(match=match, type=type, shard=shard)
    if resume is None:
        return start
    saved = saved_state(resume)
    wanted = KeyFilter(
        saved.filter.match if match is None else match, saved.filter.type if type is None else type
    )
    require_same(saved, wanted, saved.shard if shard is None else start.shard)
    return saved


def saved_state(resume: object) -> ScanState:
    if isinstance(resume, str | bytes):
        return ScanState.from_token(resume)  # type: ignore[arg-type]  # It explains bytes.
    if not isinstance(resume, ScanState):
        raise ConfigError("resume must be the state of an earlier page or result, or its token")
    return resume


def require_same(saved: ScanState, wanted: KeyFilter, shard: tuple[int, int]) -> None:
    if saved.filter != wanted:
        raise TokenError(
            f"the saved scan has {saved.filter}, not {wanted}; "
            "resume it with its own filter, or start a new scan"
        )
    if saved.shard != shard:
        raise TokenError(
            f"the saved scan is of shard {saved.shard}, not {shard}; "
            "resume it with its own shard, or start a new scan"
        )
