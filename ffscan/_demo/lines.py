"""What a chapter of the demo has to say."""

import attrs

from ffscan._jobs.stats.result import KeyStats


@attrs.frozen
class Statement:
    """A sentence with measured figures, and whether they agree with what was planted."""

    sentence: str
    holds: bool


Line = str | Statement | KeyStats
"""Narration, a statement, or statistics to show as a table of families."""
