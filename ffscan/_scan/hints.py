"""Telling the user of a pattern that was probably not meant as the glob that it is."""

from ffscan._errors import ConfigError
from ffscan._text import log, printable
from ffscan.state import ScanState
from ffscan.state._lookalikes import Lookalike, lookalike
from ffscan.state._patterns import matcher


def check_excludes(patterns: tuple[bytes, ...], *, writes: bool) -> None:
    """An exclude that is no glob spares nothing. Refuse it before a write, and otherwise warn."""
    for pattern in patterns:
        if found := lookalike(pattern):
            message = (
                f"the exclude {_shown(pattern)} may not spare the keys that you mean: "
                f"{_advice(found)}, or {_shown(found.literal)} if you mean it as it stands"
            )
            if writes:
                raise ConfigError(message)
            log.warning("%s", message)


class Hints:
    """Watches the patterns that look like something else, until each has found a key."""

    def __init__(self, start: ScanState) -> None:
        patterns = () if start.origin else start.filter.patterns  # An earlier run may have.
        self._unseen = {each: found for each in patterns if (found := lookalike(each))}

    def note(self, keys: list[bytes]) -> None:
        for pattern in list(self._unseen):
            if any(map(matcher((pattern,)), keys)):
                del self._unseen[pattern]

    def give(self) -> None:
        """Call this when no more keys will come. Each hint is given once."""
        for pattern, found in self._unseen.items():
            log.warning("the pattern %s found no key: %s", _shown(pattern), _advice(found))
        self._unseen.clear()


def _advice(found: Lookalike) -> str:
    globs = " and ".join(map(_shown, found.globs))
    apart = " as separate patterns" if len(found.globs) > 1 else ""
    return f"it is read as a glob, but looks like {found.kind}; try {globs}{apart}"


def _shown(pattern: bytes) -> str:
    return f"'{printable(pattern)}'"
