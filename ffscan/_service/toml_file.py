"""Reading a TOML file that a person has written, with errors that name the line and the cure."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from ffscan._errors import ConfigError
from ffscan._io.passwords import may_hold_password
from ffscan._service import values
from ffscan._service.toml_limits import why_too_costly
from ffscan._text import printable, suggest


class TomlFile:
    """A file with one list of tables. It keeps its text, so that an error can name the line.

    Where a method takes `index`, that is the position of one of those tables, from 0.
    None stands for the top of the file.
    """

    noun: ClassVar[str]
    """What kind of file it is, as in "the config file"."""
    tables: ClassVar[str]
    """The name of the list, as in `[[scanners]]`."""
    max_length: ClassVar[int]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if may_hold_password(os.fspath(path)) and not os.path.exists(path):
            raise ConfigError(
                f"the {self.noun} file does not exist, and its name looks like a URL; "
                "give the path of a TOML file"
            )
        self._path = Path(path)
        try:
            with self._path.open(encoding="utf-8-sig") as file:
                self._text = file.read(self.max_length + 1)
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror}); check the path") from None
        except UnicodeDecodeError:
            raise self._error("is not UTF-8; save it in that encoding") from None
        if len(self._text) > self.max_length:
            raise self._error(
                f"is larger than {self.max_length // 1024} KiB; is it the right file?"
            )

    def _document(self) -> dict[str, Any]:
        if problem := why_too_costly(self._text):
            raise self._error(problem)
        try:
            return tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise self._error(
                f"is not valid TOML: {error}. Text needs straight quotes, and single ones if it "
                "has a backslash; true and false are lower case, spaces must be plain ones, a key "
                "can be set once, and Markdown's ``` lines must be left out"
            ) from None

    def _as_tables(self, value: object, noun: str) -> list[dict[str, Any]]:
        if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
            raise self._error(f"must begin each {noun} with [[{self.tables}]], in double brackets")
        return value

    def _parse(
        self, table: Mapping[str, Any], parsers: Mapping[str, values.Parser], index: int | None
    ) -> dict[str, Any]:
        """Parse each value with its key's parser. A key that has none is an error."""
        parsed = {}
        for key, value in table.items():
            if key not in parsers:
                cure = self._cure_for(key, parsers, index)
                raise self._error(f"has the unknown key {key[:60]!r}; {cure}", index, key)
            try:
                parsed[key] = parsers[key](value)
            except ValueError as error:
                raise self._error(f"has a wrong value: {key} {error}", index, key) from None
            except RecursionError:
                problem = f"has a wrong value: {key} is nested too deeply; give it one plain value"
                raise self._error(problem, index, key) from None
        return parsed

    def _cure_for(self, key: str, known: Iterable[str], index: int | None) -> str:
        """What to do about an unknown key."""
        return suggest(key, known)

    def _error(self, problem: str, index: int | None = None, key: str | None = None) -> ConfigError:
        place = str(self._path)
        if index is not None or key:
            place += f":{self._line_number(index, key)}"
        subject = "the file" if index is None else f"{self.tables}[{index}]"
        return ConfigError(printable(f"{place}: {subject} {problem}"))

    def _line_number(self, index: int | None, key: str | None) -> int:
        """The line on which the key is set or, failing that, on which its table begins."""
        offset = 0
        headers = list(re.finditer(rf"^[ \t]*\[\[\s*{self.tables}", self._text, re.MULTILINE))
        if index is not None and index < len(headers):
            offset = headers[index].start()
        if key:
            line_with_key = re.compile(rf"^[ \t\[\"']*{re.escape(key)}\b", re.MULTILINE)
            if found := line_with_key.search(self._text, offset):
                offset = found.start()
        return self._text.count("\n", 0, offset) + 1
