"""`Again`, with which a handler repeats its timer."""

import datetime

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError

_check_after = _checks.holds(
    lambda value: type(value) in (int, float) and abs(value) <= 10**9,
    "a number of seconds from now, up to a billion (for a date, use at=)",
)
_check_at = _checks.holds(
    lambda value: isinstance(value, datetime.datetime) and value.utcoffset() is not None,
    "a datetime with a time zone, such as datetime.now(UTC)",
)


@attrs.frozen(kw_only=True)
class Again:
    """Return it from a `DeadlineScanner`'s handler, to have the timer fire once more.

    It is ignored if the timer was moved or cancelled while the handler ran.

    Args:
        after: Seconds from now, by the clock of the server that holds the timer.
        at: A datetime with a time zone. A time that has passed is due at once.

    Raises:
        ConfigError: Not exactly one of `after` and `at` is given, or it is wrong.
    """

    after: float | None = _checks.field(_check_after, None)
    at: datetime.datetime | None = _checks.field(_check_at, None)

    def __attrs_post_init__(self) -> None:
        if (self.after is None) == (self.at is None):
            raise ConfigError("give either after=seconds or at=datetime")
