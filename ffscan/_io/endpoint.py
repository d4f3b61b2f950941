"""Where to connect and as whom. A URL may hold a password, so no error here quotes from it."""

import re
import ssl
import threading
from collections.abc import Mapping
from typing import Unpack

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._io.credentials import USUAL_VARIABLES, Access, Credentials, PasswordVariables
from ffscan._io.tls import tls_context
from ffscan._io.url import SENTINEL_FORM, SENTINEL_OPTIONS, Url, decode, parse_options, split_url

_ADDRESS = re.compile(r"(?:\[(?P<v6>[\w:.%]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?", re.A)


@attrs.frozen(kw_only=True)
class Sentinel:
    """The name under which the sentinels know a primary, and how to log in to the sentinels."""

    service: str
    credentials: Credentials


@attrs.frozen(kw_only=True)
class Endpoint:
    """A parsed URL. An address is `host:port`, `[ipv6]:port` or a unix socket's path.

    With `sentinel`, the seeds are sentinels, and `db` and `credentials` are for the data servers.
    """

    seeds: tuple[str, ...]
    db: int
    timeout: float
    tls: ssl.SSLContext | None
    server_name: str | None
    address_map: Mapping[str, str]
    credentials: Credentials
    sentinel: Sentinel | None = None
    names_db: bool = attrs.field(default=False, eq=False)
    """Whether the URL names a database. If it does not, `db` is 0."""
    has_answered: threading.Event = attrs.field(factory=threading.Event, eq=False, repr=False)

    def locate(self, host: str, port: int) -> str:
        """The address at which to reach a node that announces `host` and `port`."""
        announced = join_address(host, port)
        announced_host = announced.rpartition(":")[0]
        mapped = self.address_map.get(announced) or self.address_map.get(announced_host)
        return join_address(*split_address(mapped, port)) if mapped else announced


def parse_endpoint(
    url: str, variables: PasswordVariables = USUAL_VARIABLES, /, **access: Unpack[Access]
) -> Endpoint:
    """Check a URL and the files that it names. Touches no network."""
    if unknown := sorted(access.keys() - Access.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    parts = split_url(url)
    # The seeds come first: if they are wrong, the options may be the rest of a password.
    seeds = _seeds(parts)
    options = parse_options(parts.query)
    username, _, password = map(decode, parts.userinfo.partition(":"))
    sentinel, db = _sentinel(parts, options, variables.sentinels), _db(parts, options)
    return Endpoint(
        seeds=seeds,
        sentinel=sentinel,
        db=db or 0,
        names_db=db is not None,
        timeout=_timeout(options.get("socket_timeout", "5")),
        tls=tls_context(parts, options),
        server_name=options.get("ssl_server_name"),
        address_map=_address_map(access.get("address_map") or {}),
        credentials=Credentials.choose(
            username or options.get("username"),
            password or options.get("password"),
            access,
            variables.servers,
        ),
    )


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str, default_port: int = 6379) -> tuple[str, int]:
    parts = _ADDRESS.fullmatch(address)
    port = int(parts["port"] or default_port) if parts else 0
    if not parts or not 0 < port < 65536:
        raise ConfigError(
            "an address must be host, host:port or [ipv6]:port, with a port from 1 to 65535"
        )
    return parts["v6"] or parts["name"], port


def _seeds(url: Url) -> tuple[str, ...]:
    if url.is_unix:
        return (decode(f"/{url.path}"),)
    port = 26379 if url.is_sentinel else 6379
    try:
        addresses = [split_address(host.strip(), port) for host in url.hosts.split(",")]
    except ConfigError as error:
        raise ConfigError(f"the URL's host or port is wrong: {error}") from None
    return tuple(join_address(*each) for each in addresses)


def _sentinel(url: Url, options: Mapping[str, str], variable: str) -> Sentinel | None:
    if not url.is_sentinel:
        if options.keys() & set(SENTINEL_OPTIONS):
            raise ConfigError(f"the URL has sentinel_ options; write it as {SENTINEL_FORM}")
        return None
    service = decode(url.path.partition("/")[0])
    if not service or not service.isprintable():
        raise ConfigError(f"the URL names no service; write it as {SENTINEL_FORM}")
    login = Credentials.for_sentinels(
        options.get("sentinel_username"), options.get("sentinel_password"), variable
    )
    return Sentinel(service=service, credentials=login)


def _db(url: Url, options: Mapping[str, str]) -> int | None:
    if url.is_unix:
        in_path = ""
    elif url.is_sentinel:
        in_path = url.path.partition("/")[2]
    else:
        in_path = url.path
    db = options.get("db", in_path.rstrip("/") or None)
    if db is None:
        return None
    if not re.fullmatch("[0-9]{1,9}", db):
        form = SENTINEL_FORM if url.is_sentinel else "redis://host:6379/0"
        raise ConfigError(f"the URL's database must be a number, as in {form}")
    return int(db)


def _timeout(text: str) -> float:
    try:
        seconds = float(text)
        _checks.seconds("socket_timeout", seconds)
    except ValueError:
        raise ConfigError("the URL's socket_timeout must be a number of seconds above 0") from None
    return min(seconds, 86_400)


def _address_map(mapping: Mapping[str, str]) -> dict[str, str]:
    try:
        for announced, reachable in mapping.items():
            split_address(announced)
            split_address(reachable)
    except (ConfigError, AttributeError, TypeError):
        raise ConfigError(
            "address_map must map announced addresses to reachable ones, each as host, "
            "host:port or [ipv6]:port"
        ) from None
    return dict(mapping)
