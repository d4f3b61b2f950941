"""Where a run takes place, and how a scanner's data is divided there."""

from typing import TYPE_CHECKING, Any, Literal

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._io.client import Client

if TYPE_CHECKING:
    from ffscan._io.postgres.database import Database

MAX_PARTITIONS = 16_384
WHOLE = -1
"""The partition number of work that belongs to no partition."""

check_partitions = _checks.whole(1, MAX_PARTITIONS)


@attrs.frozen(kw_only=True)
class BaseSite:
    """The server and the settings of a run, as far as the runner uses them. See `ffscan.Site`."""

    _client: Client | None = attrs.field(default=None, repr=False)
    _database: "Database | None" = attrs.field(default=None, repr=False)
    partitions: int | None = None
    """`Config.partitions`: the count that the user gave, if any."""
    dry_run: bool = False
    shard: tuple[int, int] = (0, 1)
    """`Config.shard`: this process is number i of n."""

    @property
    def backend(self) -> Literal["redis", "postgres"]:
        """The kind of server. Valkey counts as `"redis"`."""
        return "redis" if self._database is None else "postgres"

    @property
    def client(self) -> Client:
        """The client that all scanners share. Raises `ConfigError` on PostgreSQL."""
        if self._client is None:
            raise ConfigError("this scanner sends Redis commands; give it a Redis or Valkey URL")
        return self._client

    @property
    def database(self) -> "Database":
        """The PostgreSQL pool that all scanners share. Raises `ConfigError` on Redis."""
        if self._database is None:
            raise ConfigError("this scanner sends SQL; give it a PostgreSQL URL")
        return self._database


@attrs.frozen
class Partitioning:
    """What `find_partitioning` returns. A count outside 1 to 16,384 raises `ConfigError`."""

    count: int = attrs.field(validator=lambda _, field, value: check_partitions(field.name, value))
    """The partitions are numbered from 0 to one less than this."""
    layout: Any = attrs.field(default=None, kw_only=True)
    """Anything else that was found out. The scanner gets it back as `ctx.layout`."""
    whole: bool = attrs.field(default=False, kw_only=True)
    """Whether every shard also visits partition -1, for work that belongs to no partition."""
