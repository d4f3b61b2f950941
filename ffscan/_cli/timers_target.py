"""Which timers `ffscan timers` works on, from its flags or from a config file."""

import os
from typing import Any

import attrs
import click

from ffscan._cli import options
from ffscan._cli.timers_members import from_argument
from ffscan._deadlines.scanner import DeadlineScanner
from ffscan._errors import ConfigError
from ffscan._io.credentials import PASSWORD_VARIABLE
from ffscan._io.endpoint import Endpoint, parse_endpoint
from ffscan._service.config_file import ConfigFile, no_handler
from ffscan._service.url import URL_VARIABLE, has_password, require_url
from ffscan._text import printable, suggest


@attrs.frozen
class Target:
    """A server, the sorted sets on it, and the members that the command line names."""

    endpoint: Endpoint
    scanner: DeadlineScanner
    """It knows its partitions, and is never run."""
    members: list[bytes]
    unit_is_typed: bool
    """The unit came from a flag, so it may not be the one that the real scanner has."""

    @property
    def keys(self) -> list[bytes]:
        return [self.key_of(number) for number in range(self.scanner.partitions or 1)]

    def key_of(self, partition: int) -> bytes:
        return self.scanner.key.replace("{partition}", str(partition)).encode()

    def scanner_of(self, key: bytes) -> DeadlineScanner:
        """A scanner of that one partition, for a member that need not be where `key_for` says."""
        return attrs.evolve(self.scanner, key=key.decode(), partitions=1)

    def __str__(self) -> str:
        count = self.scanner.partitions or 1
        partitions = f" ({count:,} partitions)" if count > 1 else ""
        place = f"database {self.endpoint.db} of {self.endpoint.seeds[0]}"
        return printable(f"{self.scanner.key}{partitions} in {place}")


def find_target(
    *,
    url: str | None,
    members: tuple[str, ...],
    key: str | None,
    unit: Any,
    partitions: int | None,
    config: str | None,
    name: str | None,
    password_file: str | None,
    address_map: dict[str, str] | None,
    allow_eviction: bool = False,
) -> Target:
    """As for `ffscan run`, flags beat the environment, which beats the file."""
    if url and "://" not in url and url != os.environ.get(URL_VARIABLE):
        members = (url, *members)
        url = os.environ.get(URL_VARIABLE)
    try:
        named = [from_argument(options.TEXT(each)) for each in members]
    except click.BadParameter:
        raise click.UsageError("a URL stands among the members; give one, before them") from None

    settings: dict[str, Any] = {}
    if config is not None:
        if key is not None or unit or partitions is not None:
            raise click.UsageError("--config gives the key, unit and partitions; drop their flags")
        settings = ConfigFile(config).timer_settings()
        scanner = _choose([each for each in settings.get("scanners", ()) if each], name)
        scanner = attrs.evolve(scanner, partitions=scanner.partitions or settings.get("partitions"))
    elif key is None or unit is None or name is not None:
        raise click.UsageError("give either --key and --unit, or --config and perhaps --name")
    else:
        scanner = DeadlineScanner(
            name="timers", key=key, unit=unit, partitions=partitions, handler=no_handler
        )
    if scanner.partitions is None:
        cure = "give --partitions" if config is None else "set partitions in the config file"
        raise ConfigError(f"the key contains {{partition}}; {cure}")
    scanner = attrs.evolve(scanner, allow_eviction=allow_eviction or scanner.allow_eviction)

    if not (has_password(url) or os.environ.get(PASSWORD_VARIABLE)):
        password_file = password_file or settings.get("password_file")
    endpoint = parse_endpoint(
        require_url(url or settings.get("url")),
        password_file=password_file,
        address_map=address_map or settings.get("address_map"),
    )
    return Target(endpoint, scanner, list(dict.fromkeys(named)), unit_is_typed=config is None)


def _choose(scanners: list[DeadlineScanner], name: str | None) -> DeadlineScanner:
    chosen = [each for each in scanners if name in (None, each.name)]
    if len(chosen) == 1:
        return chosen[0]
    names = [each.name for each in scanners]
    if chosen:
        raise ConfigError(f"the config file has several sets; --name one of: {', '.join(names)}")
    problem = 'the config file has no scanner with kind = "deadline"'
    if name is not None and names:
        problem += f" that is named {name!r}; {suggest(name, names)}"
    raise ConfigError(f"{problem} (for a scanner that is made in Python, give --key and --unit)")
