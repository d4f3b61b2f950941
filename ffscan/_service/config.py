"""The settings of a run. Whatever can be checked without a server is checked at construction."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, TypeGuard

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._flowfabric.suspensions import SuspensionTimeoutScanner
from ffscan._io.credentials import Access, CredentialProvider
from ffscan._io.endpoint import Endpoint, parse_endpoint
from ffscan._io.url import is_postgres
from ffscan._runner.context import Scanner, check_interval
from ffscan._runner.results import Report
from ffscan._runner.site import check_partitions
from ffscan._text import install_hint

if TYPE_CHECKING:
    from ffscan._io.postgres.endpoint import PostgresEndpoint

_WRONG_BACKEND = {
    "postgres": (
        "works on Redis keys and indexes, and PostgreSQL has none; give a redis:// or valkey:// URL"
    ),
    "redis": "works on PostgreSQL tables; give a postgresql:// URL",
}
"""What to say of a scanner that cannot use the back end that the URL names."""


def _is_shard(value: object) -> bool:
    match value:
        case [int(index), int(count)]:
            return 0 <= index < count
    return False


def _is_prefix(value: object) -> object:
    return isinstance(value, str) and re.fullmatch(r"[\w-]+", value, re.ASCII)


def _is_names(value: object) -> TypeGuard[Collection[str]]:
    if isinstance(value, str) or not isinstance(value, Collection):
        return False
    return all(isinstance(each, str) for each in value)


def _is_backends(value: object) -> bool:
    return _is_names(value) and bool(value) and set(value) <= {"redis", "postgres"}


def _as_tuple(scanners: Iterable[Scanner] | None) -> tuple[Scanner, ...] | None:
    if scanners is None:
        return None
    if not isinstance(scanners, Iterable):
        raise ConfigError("scanners must be a list, even of one scanner")
    return tuple(scanners)


@attrs.frozen
class Config:
    """What `run_scanners` runs, and where. Every argument but `url` is keyword-only.

    Building one connects to nothing. It is frozen, so change it with `attrs.evolve`. Its repr
    hides the URL and the password. It can be pickled if its scanners, `on_report` and
    `credential_provider` can, and the pickle then holds the password.

    Args:
        url: A Redis or Valkey URL, as for `connect`, or a `postgresql://` one.
        scanners: At least one, each with a name of its own. None runs those of FlowFabric's
            scanners that can use the server.
        partitions: The count, from 1 to 16,384, for scanners that have none of their own. None
            takes the count that a FlowFabric deployment declares, or else 256.
        cycles: How many cycles each scanner runs. Each of them then waits for its slowest
            partition. None runs until cancelled.
        on_report: Called with a `Report` once per scanner and cycle, and awaited if it is async.
            That scanner's next cycle waits for it. An error in it ends the run.
        timeout: Seconds for one visit to one partition, for scanners with no `timeout` of their
            own.
        grace: Seconds that running deadline handlers, and scanners' tasks, get to finish once the
            run is cancelled. 0 cancels them at once.
        dry_run: Plan, and write nothing. Every scanner must have `supports_dry_run`.
        shard: `(i, n)` takes only the partitions whose number modulo n is i.
        tag_prefix: The P in FlowFabric's key tags `{P:N}`. None detects it.
        password: Beats a password in the URL.
        password_file: Read for each new connection. It beats `password`.
        credential_provider: One of redis-py's kind, asked for each new connection. It beats
            `password_file`.
        address_map: From the addresses that nodes announce to those at which they can be
            reached. Each is `host` or `host:port`.

    Raises:
        ConfigError: If an argument or a scanner is wrong, or a scanner cannot use this kind of
            server.
    """

    url: str = attrs.field(repr=lambda _: "<hidden>")
    scanners: tuple[Scanner, ...] | None = attrs.field(
        default=None, converter=_as_tuple, kw_only=True
    )
    partitions: int | None = _checks.field(check_partitions, None)
    cycles: int | None = _checks.field(_checks.whole(1, 10**9), None)
    on_report: Callable[[Report], object] | None = _checks.field(_checks.function, None)
    timeout: float = _checks.field(_checks.seconds, 30.0)
    grace: float = _checks.field(_checks.number(0, "seconds"), 1.0)
    dry_run: bool = _checks.field(_checks.flag, False)
    shard: tuple[int, int] = _checks.field(
        _checks.holds(_is_shard, "(i, n) with i from 0 to n - 1"), (0, 1)
    )
    tag_prefix: str | None = _checks.field(
        _checks.holds(_is_prefix, "a word such as 'fp' or 'p'"), None
    )
    password: str | None = attrs.field(default=None, repr=False, kw_only=True)
    password_file: str | os.PathLike[str] | None = attrs.field(default=None, kw_only=True)
    credential_provider: CredentialProvider | None = attrs.field(
        default=None, repr=False, kw_only=True
    )
    address_map: Mapping[str, str] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        endpoint_of(self)
        scanners = scanners_of(self)
        if not scanners:
            raise ConfigError("scanners is empty; list at least one, or leave it out")
        names = set()
        for position, scanner in enumerate(scanners):
            place = f"scanners[{position}]"
            _check_attributes(place, scanner)
            _check_fit(place, scanner, self)
            if scanner.name in names:
                raise ConfigError(f"scanners has two named {scanner.name!r}; give one another name")
            names.add(scanner.name)


def scanners_of(cfg: Config) -> tuple[Scanner, ...]:
    """The scanners that were given, or else those of FlowFabric that can use the server."""
    if cfg.scanners is not None:
        return cfg.scanners
    defaults: list[Scanner] = [SuspensionTimeoutScanner(), IndexReconciler()]
    return tuple(each for each in defaults if _backend_of(cfg) in _backends_of(each))


def endpoint_of(cfg: Config) -> "Endpoint | PostgresEndpoint":
    """Where to connect, and as whom."""
    access = Access(
        password=cfg.password,
        password_file=cfg.password_file,
        credential_provider=cfg.credential_provider,
        address_map=cfg.address_map,
    )
    if not is_postgres(cfg.url):
        return parse_endpoint(cfg.url, **access)
    try:
        from ffscan._io.postgres.endpoint import parse_postgres
    except ImportError:
        raise ConfigError(f"a PostgreSQL URL needs psycopg; {install_hint('postgres')}") from None
    return parse_postgres(cfg.url, access)


def _backend_of(cfg: Config) -> str:
    return "postgres" if is_postgres(cfg.url) else "redis"


def _backends_of(scanner: Scanner) -> Collection[str]:
    return getattr(scanner, "supported_backends", None) or ("redis", "postgres")


_SCANNER_ATTRIBUTES = {
    "name": _checks.text,
    "interval": check_interval,
    "scan_partition": _checks.async_function,
    "partitions": _checks.optional(check_partitions),
    "timeout": _checks.optional(_checks.seconds),
    "supported_backends": _checks.optional(
        _checks.holds(_is_backends, 'a tuple such as ("redis",)')
    ),
    "quiet_outcomes": _checks.optional(_checks.holds(_is_names, 'a set such as {"seen"}')),
    "check_run_config": _checks.optional(_checks.function),
    "find_partitioning": _checks.optional(_checks.async_function),
}


def _check_attributes(place: str, scanner: object) -> None:
    """Refuse an object that is no scanner. `place` names it in the error."""
    if isinstance(scanner, type):
        raise ConfigError(f"{place} is a class; give an instance, as in {scanner.__name__}()")
    for attribute, check in _SCANNER_ATTRIBUTES.items():
        check(f"{place}.{attribute}", getattr(scanner, attribute, None))


def _check_fit(place: str, scanner: Scanner, cfg: Config) -> None:
    """Refuse a scanner that, by its own account, cannot run with these settings."""
    if cfg.dry_run and not getattr(scanner, "supports_dry_run", False):
        raise ConfigError(
            f"dry_run is set, but {place} might write anyway; make it honour ctx.dry_run, "
            "and set its supports_dry_run to True"
        )
    backend = _backend_of(cfg)
    if backend not in _backends_of(scanner):
        raise ConfigError(f"{scanner.name} {_WRONG_BACKEND[backend]}, or leave this scanner out")
    check_run_config = getattr(scanner, "check_run_config", None)
    if check_run_config is not None:
        try:
            check_run_config(backend=backend, partitions=cfg.partitions)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
