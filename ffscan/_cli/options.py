"""Arguments that several commands take."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ffscan._errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])

URL_VARIABLE = "FFSCAN_URL"


def _address_map(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write it as ANNOUNCED=REACHABLE, each a host or host:port")
    return dict(pair.split("=", 1) for pair in pairs) or None


def parse_shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise ConfigError(f"shard must be I/N with I from 0 to N - 1, as in 0/2, not {text!r}")
    return int(parts[1]), int(parts[2])


def require_url(url: str | None) -> str:
    if not url:
        raise ConfigError(f"no URL; give one such as redis://localhost:6379, or set {URL_VARIABLE}")
    return url


def _all_of(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


connection = _all_of(
    click.argument("url", required=False, envvar=URL_VARIABLE),
    click.option("--password-file", metavar="FILE", help="Read the password from here."),
    click.option(
        "--map",
        "address_map",
        metavar="ANNOUNCED=REACHABLE",
        multiple=True,
        callback=_address_map,
        help="Reach an announced address at another. Can be repeated.",
    ),
)

flowfabric = _all_of(
    click.option("--namespace", metavar="N", help="Only executions in this namespace."),
    click.option("--instance-tag", metavar="K=V", help="Only executions with this tag."),
    click.option("--partitions", type=int, help="Their count, if the deployment does not say."),
    click.option("--tag-prefix", metavar="P", help="The P in the key tag {P:N}, if not detected."),
    click.option(
        "--dry-run", is_flag=True, default=None, help="List what would be done; write nothing."
    ),
)
