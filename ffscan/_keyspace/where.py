"""The conditions that a key must meet besides its name and type."""

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._keyspace.facts import Column, Facts


@attrs.frozen(kw_only=True)
class Where:
    """Conditions on a key, all of which must hold. With none it takes every key, and is false.

    Args:
        no_ttl: Only keys that never expire. A hash does if all of its fields do.
        idle_for: Only keys that were neither read nor written for so many seconds, on their
            primary or on its replicas. If a primary cannot vouch for that long, none of its keys
            is taken, and the job is not complete.
        trust_idle_times: Believe the idle times of the servers that are primaries when the job
            begins, even beyond what they can vouch for.
        larger_than: Only keys that take more bytes of memory than this.

    Raises:
        ConfigError: An argument is wrong. `idle_for` and `larger_than` must be above zero.
    """

    no_ttl: bool = _checks.field(_checks.flag, False)
    idle_for: float | None = _checks.field(_checks.seconds, None)
    trust_idle_times: bool = _checks.field(_checks.flag, False)
    larger_than: int | None = _checks.field(_checks.whole(1, 2**63), None)

    def __attrs_post_init__(self) -> None:
        if self.trust_idle_times and not self.idle_for:
            raise ConfigError(
                "trust_idle_times (--trust-idle-times) selects nothing by itself; "
                "add idle_for (--idle-for)"
            )

    @property
    def columns(self) -> frozenset[Column]:
        """What must be known about a key in order to judge it."""
        conditions: dict[Column, object] = {
            "ttl": self.no_ttl,
            "idle": self.idle_for,
            "bytes": self.larger_than,
        }
        return frozenset(column for column, condition in conditions.items() if condition)

    def __bool__(self) -> bool:
        return bool(self.columns)


check_where = _checks.holds(lambda value: isinstance(value, Where), "an ffscan.Where")


def matching(facts: Facts, where: Where) -> Facts:
    """The facts of the keys that meet the conditions. `facts` must have `where.columns`."""
    if where.no_ttl:
        assert facts.ttls_ms is not None
        facts = facts.only([ttl == -1 for ttl in facts.ttls_ms])
    if where.idle_for:
        assert facts.idles is not None
        facts = facts.only([idle >= where.idle_for for idle in facts.idles])
    if where.larger_than:
        assert facts.sizes is not None
        facts = facts.only([size > where.larger_than for size in facts.sizes])
    return facts
