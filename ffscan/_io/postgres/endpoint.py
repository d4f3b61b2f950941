"""Where to connect and as whom."""

import re
from collections.abc import Mapping
from typing import Any

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict

from ffscan._errors import ConfigError
from ffscan._io.credentials import Access, Credentials
from ffscan._io.endpoint import split_userinfo
from ffscan._text import printable


@attrs.frozen
class PostgresEndpoint:
    name: str
    options: Mapping[str, Any] = attrs.field(repr=False)
    credentials: Credentials


def parse_postgres(url: str, access: Access) -> PostgresEndpoint:
    """libpq's own messages quote the URL, so none is passed on."""
    if access.get("address_map"):
        raise ConfigError(
            "address_map is for clusters; with PostgreSQL, put the address in the URL"
        )
    rest = url.strip().partition("://")[2]
    if "@" in split_userinfo(rest)[0]:
        raise ConfigError("the URL has a stray @; in a user name or password, write it as %40")
    try:
        options = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        options = None
    if options is None or not re.fullmatch("[0-9,]*", str(options.get("port", ""))):
        raise ConfigError(
            "the URL has an unknown option or a malformed part; "
            "write it as postgresql://user@host:5432/database?sslmode=require"
        )
    in_url = str(options.pop("password", "")).encode()
    name = f"PostgreSQL at {options.get('host', 'its default host')}:{options.get('port', 5432)}"
    options = {
        "connect_timeout": 3,
        "application_name": "ffscan",
        **options,
        "client_encoding": "UTF8",
    }
    return PostgresEndpoint(printable(name), options, Credentials.choose(None, in_url, access))
