"""Arguments that several commands take."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import click

from ffscan._cli.key_lists import read_keys
from ffscan._io.client import PATIENCE
from ffscan._io.endpoint import parse_endpoint
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.where import Where
from ffscan._service import values
from ffscan._service.url import URL_VARIABLE, require_url
from ffscan._units import parse_duration, parse_size

F = TypeVar("F", bound=Callable[..., Any])


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    """Text that `parse` makes a value of, or refuses with a `ValueError`."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _seconds_or_duration(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return parse_duration(text)


def _path(text: str) -> Path:
    """A flag whose value was forgotten takes the URL, and errors about a file quote its name."""
    if "://" in text:
        raise ValueError("that is a URL; give the path of a file")
    return Path(text)


def _text(text: str) -> str:
    """As for a path: errors about a value quote it, and the URL may hold a password."""
    if re.match(r"(redis|valkey|unix|postgres)[\w+]*://", text, re.I):
        raise ValueError("that is a URL; give this flag a value of its own")
    return text


TEXT = _Parsed("text", _text)
PATH = _Parsed("file", _path)
SHARD = _Parsed("I/N", values.shard)
DURATION = _Parsed("duration", parse_duration)
SIZE = _Parsed("size", parse_size)
SECONDS = _Parsed("seconds", _seconds_or_duration)
"""A duration whose unit may be left out."""


def _gathering_selection(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hand the command one `selection` in place of the flags that make it up."""

    @functools.wraps(command)
    def call(match: tuple[str, ...], keys_from: str | None, **flags: Any) -> Any:
        written = [each for each in flags.values() if isinstance(each, Path)]
        selection = Selection.of(
            match=match or None,
            keys=None if keys_from is None else read_keys(keys_from, written),
            where=Where(**{name: flags.pop(name) for name in attrs.fields_dict(Where)}),
            **{name: flags.pop(name) for name in ("exclude", "type", "shard")},
        )
        if selection.keys:
            selection.keys.load()  # So that a bad list shows before anything else is done.
        return command(selection=selection, **flags)

    return call


def _gathering_endpoint(command: Callable[..., Any]) -> Callable[..., Any]:
    """Hand the command one `endpoint` in place of the URL and the flags that go with it."""

    @functools.wraps(command)
    def call(url: str | None, password_file: Any, address_map: Any, **flags: Any) -> Any:
        url = require_url(url)
        endpoint = parse_endpoint(url, password_file=password_file, address_map=address_map)
        return command(endpoint=endpoint, **flags)

    return call


def address_pairs(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write it as ANNOUNCED=REACHABLE, each a host or host:port")
    return dict(pair.split("=", 1) for pair in pairs) or None


def all_of(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


connection = all_of(
    click.argument("url", required=False, envvar=URL_VARIABLE),
    click.option("--password-file", metavar="FILE", help="Read the password from here."),
    click.option(
        "--map",
        "address_map",
        metavar="ANNOUNCED=REACHABLE",
        multiple=True,
        callback=address_pairs,
        help="Reach an announced address at another. Can be repeated.",
    ),
)

endpoint = all_of(connection, _gathering_endpoint)
"""Gives a command `endpoint`. One that also reads a config file takes `connection` instead."""

patterns = all_of(
    click.option(
        "--match",
        metavar="PATTERN",
        multiple=True,
        help="Only keys that fit this glob. Repeatable.",
    ),
    click.option(
        "--exclude",
        metavar="PATTERN",
        multiple=True,
        help="No key that fits this glob. Repeatable.",
    ),
)
"""Gives a command `match` and `exclude`, as tuples."""

selection = all_of(
    patterns,
    click.option(
        "--keys-from",
        type=TEXT,
        metavar="FILE",
        help="Only the keys listed in this file, with no scan. - is standard input.",
    ),
    click.option("--type", type=TEXT, help="Only keys of this type."),
    click.option("--no-ttl", is_flag=True, help="Only keys that never expire."),
    click.option("--idle-for", type=DURATION, help="Only keys unused for so long, such as 30d."),
    click.option(
        "--trust-idle-times", is_flag=True, help="Believe them beyond what a server can vouch for."
    ),
    click.option("--larger-than", type=SIZE, help="Only keys above this size, such as 1MB."),
    click.option("--shard", type=SHARD, help="Only share I of N of the slots, counted from 0."),
    _gathering_selection,
)
"""Gives a command `selection`."""

checkpoint = all_of(
    click.option(
        "--checkpoint", type=PATH, metavar="FILE", help="Keep progress here, and go on from it."
    )
)

key_format = all_of(
    click.option(
        "--format", "style", type=click.Choice(["lines", "nul", "jsonl"], False), default="lines"
    )
)
"""Gives a command `style`."""

tuning = all_of(
    click.option("--count", type=int, help="SCAN's COUNT."),
    click.option("--rate", type=float, help="At most so many SCAN calls per second on each node."),
    click.option(
        "--patience",
        type=SECONDS,
        default=PATIENCE,
        show_default=True,
        help="How long to wait out a fault.",
    ),
    click.option(
        "--allow-non-covered-slots", is_flag=True, help="Finish without slots that nobody serves."
    ),
)
"""Gives a command keyword arguments for the scan's `Options`."""

flowfabric = all_of(
    click.option("--namespace", type=TEXT, metavar="N", help="Only executions in this namespace."),
    click.option("--instance-tag", type=TEXT, metavar="K=V", help="Only executions with this tag."),
    click.option("--partitions", type=int, help="Their count, if the deployment does not say."),
    click.option(
        "--tag-prefix", type=TEXT, metavar="P", help="The P in the key tag {P:N}, if not detected."
    ),
    click.option(
        "--dry-run", is_flag=True, default=None, help="List what would be done; write nothing."
    ),
)
