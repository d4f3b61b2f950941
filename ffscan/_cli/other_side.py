"""The second deployment of `ffscan compare`. It shares no password or address with the first."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import click

from ffscan._cli import options
from ffscan._errors import ConfigError, Error, describe
from ffscan._io.credentials import PasswordVariables
from ffscan._io.endpoint import parse_endpoint

_URL_VARIABLE = "FFSCAN_OTHER_URL"
_VARIABLES = PasswordVariables("FFSCAN_OTHER_PASSWORD", "FFSCAN_OTHER_SENTINEL_PASSWORD")


@contextlib.contextmanager
def naming_the_other_side() -> Iterator[None]:
    """An error in the block says that it is of OTHER_URL, and advises that side's own settings."""
    try:
        yield
    except Error as error:
        text = re.sub("FFSCAN_(?=URL|PASSWORD|SENTINEL)", "FFSCAN_OTHER_", describe(error))
        text = re.sub("--(?=map|password-file)", "--other-", text)
        kind = ConfigError if isinstance(error, ConfigError) else Error
        raise kind(f"OTHER_URL: {text}") from None


def _gathering(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def call(other_url: str | None, other_password_file: Any, other_map: Any, **flags: Any) -> Any:
        if not other_url:
            raise ConfigError(
                "compare needs two URLs, as in `ffscan compare redis://old:6379 redis://new:6379`"
            )
        with naming_the_other_side():
            other = parse_endpoint(
                other_url, _VARIABLES, password_file=other_password_file, address_map=other_map
            )
        return command(other=other, **flags)

    return call


endpoint = options.all_of(
    click.argument("other_url", required=False, envvar=_URL_VARIABLE),
    click.option(
        "--other-password-file", metavar="FILE", help="As --password-file, for OTHER_URL."
    ),
    click.option(
        "--other-map",
        metavar="ANNOUNCED=REACHABLE",
        multiple=True,
        callback=options.address_pairs,
        help="As --map, for OTHER_URL.",
    ),
    _gathering,
)
"""Gives a command `other`."""
