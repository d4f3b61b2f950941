"""Arguments that several commands take."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ffscan._service.settings import URL_VARIABLE

F = TypeVar("F", bound=Callable[..., Any])


def _address_map(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write it as ANNOUNCED=REACHABLE, each a host or host:port")
    return dict(pair.split("=", 1) for pair in pairs) or None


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
