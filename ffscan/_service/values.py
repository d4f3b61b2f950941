"""Values as people write them in a config file. A refusal is a ValueError."""

import functools
import pkgutil
import re
from collections.abc import Callable
from typing import Any, NewType

import cattrs

from ffscan._errors import describe

Seconds = NewType("Seconds", float)
Shard = NewType("Shard", tuple[int, int])
Word = NewType("Word", str)
"""Text whose letter case does not matter."""
Importable = NewType("Importable", object)
Texts = NewType("Texts", list[str])
Table = NewType("Table", dict[str, str])

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def parse_shard(value: object) -> tuple[int, int]:
    parts = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(value))
    if not parts or int(parts[1]) >= int(parts[2]):
        raise ValueError('must be "I/N" with I from 0 to N - 1, as in "0/2"')
    return int(parts[1]), int(parts[2])


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text, in quotes")
    return value.strip()


def _word(value: object) -> str:
    return _text(value).lower()


def _seconds(value: object) -> float:
    if type(value) in (int, float):
        return _number(value)
    parts = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(ms|s|m|h)?", str(value).strip().lower())
    if not parts:
        raise ValueError('must be a number of seconds, or like "500ms", "2s", "1m" or "1h"')
    return float(parts[1]) * _UNITS[parts[2] or "s"]


def _number(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise ValueError("must be a number") from None


def _whole(value: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", str(value).strip()):
        raise ValueError("must be a whole number")
    return int(str(value))


def _flag(value: object) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false"):
        raise ValueError("must be true or false")
    return word == "true"


def _texts(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError('must be a list of texts, as in ["a", "b"]')
    return list(map(_text, value))


def _mapping(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(each, str) for each in value.values()):
        raise ValueError('must be a table with both sides in quotes, as in "10.0.0.1" = "host"')
    return {key.strip(): each.strip() for key, each in value.items()}


def _imported(value: object) -> Any:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name := _text(value)):
        raise ValueError('must name a Python object, as in "module:name"')
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise ValueError(
            f"cannot be imported ({describe(error)}); "
            "install its module, or put it beside the config file"
        ) from None


def _apply(parse: Callable[[object], object], value: object, _: object) -> object:
    return parse(value)


converter = cattrs.Converter(detailed_validation=False)
for _kind, _parse in {
    str: _text,
    Word: _word,
    int: _whole,
    float: _number,
    bool: _flag,
    Seconds: _seconds,
    Shard: parse_shard,
    Importable: _imported,
    Texts: _texts,
    Table: _mapping,
}.items():
    converter.register_structure_hook(_kind, functools.partial(_apply, _parse))
