"""Parsers for values as people write them in a config file.

Each takes what TOML gave, and returns the value that it means. A parser that refuses raises
`ValueError`, with words that can follow the key's name: "must be a whole number".
"""

import pkgutil
import re
from collections.abc import Callable
from typing import Any

from ffscan._errors import describe
from ffscan._units import parse_duration, parse_size

Parser = Callable[[object], Any]


def unchanged(value: object) -> object:
    return value


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text, in quotes")
    return value.strip()


def word(value: object) -> str:
    """Text whose letter case does not matter."""
    return text(value).lower()


def event_loop(value: object) -> str:
    if word(value) not in ("trio", "asyncio"):
        raise ValueError('must be "asyncio" or "trio"')
    return word(value)


def number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ValueError("must be a number") from None


def whole(value: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", str(value).strip()):
        raise ValueError("must be a whole number")
    return int(str(value))


def flag(value: object) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("true", "false"):
        raise ValueError("must be true or false")
    return spelling == "true"


def seconds(value: object) -> float:
    """A number of seconds, or a number with a unit."""
    if type(value) in (int, float):
        return number(value)
    spelling = str(value).strip().lower()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?|\.[0-9]+", spelling):
        return float(spelling)
    try:
        return parse_duration(spelling)
    except ValueError:
        raise ValueError(
            'must be a number of seconds, or like "500ms", "2s", "1m", "1h" or "1d"'
        ) from None


def duration(value: object) -> float:
    """Seconds, from a number that must have a unit, where a slip would select the wrong keys."""
    try:
        return parse_duration(str(value))
    except ValueError as error:
        raise ValueError(f"must be a duration: {error}") from None


def size(value: object) -> int:
    """Bytes, from a number that must have a unit."""
    try:
        return parse_size(str(value))
    except ValueError as error:
        raise ValueError(f"must be a size: {error}") from None


def shard(value: object) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(value))
    if not parts or int(parts[1]) >= int(parts[2]):
        raise ValueError('must be "I/N" with I from 0 to N - 1, as in "0/2"')
    return int(parts[1]), int(parts[2])


def texts(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError('must be a list of texts, as in ["a", "b"]')
    return [each.strip() for each in value]


def patterns(value: object) -> str | list[str]:
    """One glob or several."""
    return texts(value) if isinstance(value, list) else text(value)


def table(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(each, str) for each in value.values()):
        raise ValueError('must be a table with both sides in quotes, as in "10.0.0.1" = "host"')
    return {key.strip(): each.strip() for key, each in value.items()}


def imported(value: object) -> Any:
    """The Python object that `"module:name"` names. Importing its module runs that module."""
    name = text(value)
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError('must name a Python object, as in "module:name"')
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        # A script that calls sys.exit() on import would otherwise end the run, perhaps with 0.
        raise ValueError(
            f"cannot be imported ({describe(error)}); "
            "install its module, or put it beside the config file"
        ) from None
