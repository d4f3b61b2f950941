"""Reading settings from a TOML file. Files outlive releases: keys may be added, never changed."""

import difflib
import inspect
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ffscan._deadlines.scanner import DeadlineScanner
from ffscan._errors import ConfigError, describe
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._flowfabric.suspensions import SuspensionTimeoutScanner
from ffscan._io.passwords import may_hold_password
from ffscan._jobs.cleaning.scheduled import DeleteScanner, ExpireScanner
from ffscan._jobs.keys.scanner import KeyspaceScanner
from ffscan._service import values
from ffscan._service.toml_limits import why_too_costly
from ffscan._text import printable, suggest

MAX_LENGTH = 256 * 1024
MAX_SCANNERS = 100

_TOP_KEYS: dict[str, values.Parser] = {
    "url": values.text,
    "password_file": values.text,
    "address_map": values.table,
    "partitions": values.whole,
    "tag_prefix": values.word,
    "timeout": values.seconds,
    "grace": values.seconds,
    "event_loop": values.event_loop,
    "dry_run": values.flag,
    "shard": values.shard,
    "namespace": values.text,
    "instance_tag": values.text,
    "log_format": values.word,
    "metrics_host": values.text,
    "metrics_port": values.whole,
}
_BUILT_IN_KINDS: dict[str, Callable[..., Any]] = {
    "suspension_timeout": SuspensionTimeoutScanner,
    "index_reconciler": IndexReconciler,
    "deadline": DeadlineScanner,
    "keyspace": KeyspaceScanner,
    "delete": DeleteScanner,
    "expire": ExpireScanner,
}
_DURATION_KEYS: dict[str, values.Parser] = {
    "interval": values.seconds,
    "timeout": values.seconds,
    "handler_timeout": values.seconds,
}
"""These are parsed for a user's own scanner too. Its other keys stay as TOML gave them."""
_SCANNER_KEYS: dict[str, values.Parser] = {
    **_DURATION_KEYS,
    "all_keys": values.flag,
    "allow_eviction": values.flag,
    "backoff": values.seconds,
    "backup": values.unchanged,
    "batch": values.whole,
    "concurrency": values.whole,
    "count": values.whole,
    "exclude": values.patterns,
    "handler": values.imported,
    "idle_for": values.duration,
    "instance_tag": values.text,
    "jitter": values.duration,
    "key": values.text,
    "keys_per_second": values.number,
    "lanes": values.texts,
    "larger_than": values.size,
    "lease": values.seconds,
    "limit": values.whole,
    "match": values.patterns,
    "max_attempts": values.whole,
    "max_key_size": values.size,
    "max_repairs": values.whole,
    "name": values.text,
    "namespace": values.text,
    "no_ttl": values.flag,
    "partitions": values.whole,
    "rate": values.number,
    "repair": values.flag,
    "scan_keyspace": values.flag,
    "trust_idle_times": values.flag,
    "ttl": values.duration,
    "type": values.text,
    "unit": values.word,
    "via": values.word,
}
"""Every argument of every built-in scanner."""

_Builder = Callable[[dict[str, Any], int], Any]


def no_handler(_ctx: object, _item: object) -> None:
    """Stands in for a handler, whose module an operator's machine may not have."""
    raise AssertionError("this scanner was made only to reach its timers")


class ConfigFile:
    """One config file. It keeps its text, so that an error can name the line.

    Where a method takes `index`, that is the position of a `[[scanners]]` table, from 0.
    None stands for the top of the file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if may_hold_password(os.fspath(path)) and not os.path.exists(path):
            raise ConfigError(
                "the config file does not exist, and its name looks like a URL; "
                "give the path of a TOML file"
            )
        self._path = Path(path)
        try:
            with self._path.open(encoding="utf-8-sig") as file:
                self._text = file.read(MAX_LENGTH + 1)
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror}); check the path") from None
        except UnicodeDecodeError:
            raise self._error("is not UTF-8; save it in that encoding") from None
        if len(self._text) > MAX_LENGTH:
            raise self._error(f"is larger than {MAX_LENGTH // 1024} KiB; is it the right file?")

    def settings(self) -> dict[str, Any]:
        """The settings in the file, with its scanners built."""
        return self._settings(self._scanner)

    def timer_settings(self) -> dict[str, Any]:
        """`settings` without importing anything. Any but a deadline scanner stands as None."""
        return self._settings(self._timers)

    def _settings(self, build: _Builder) -> dict[str, Any]:
        if problem := why_too_costly(self._text):
            raise self._error(problem)
        try:
            document = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise self._error(
                f"is not valid TOML: {error}. Text needs straight quotes, and single ones if it "
                "has a backslash; true and false are lower case, spaces must be plain ones, a key "
                "can be set once, and Markdown's ``` lines must be left out"
            ) from None
        settings = self._parse(document, {**_TOP_KEYS, "scanners": values.unchanged}, None)
        self._refuse_settings_in(settings.get("address_map", {}))
        if "password_file" in settings:
            settings["password_file"] = self._path.parent / settings["password_file"]
        if "scanners" in settings:
            settings["scanners"] = self._scanners(settings["scanners"], build)
        return settings

    def wrong_value(self, key: str, error: ConfigError) -> ConfigError:
        """An error about a key at the top of the file, with that key's line."""
        return self._error(f"has a wrong value: {error}", None, key)

    def _refuse_settings_in(self, address_map: Mapping[str, str]) -> None:
        """A setting below `[address_map]` belongs to that table, where it would have no effect."""
        for key in address_map:
            if difflib.get_close_matches(key, [*_TOP_KEYS, *_SCANNER_KEYS], cutoff=0.85):
                raise self._error(f"has {key} in [address_map]; put it above that table", None, key)

    def _scanners(self, tables: object, build: _Builder) -> list[Any]:
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            raise self._error("must begin each scanner with [[scanners]], in double brackets")
        if len(tables) > MAX_SCANNERS:
            raise self._error(f"has more than {MAX_SCANNERS} scanners; use partitions instead")
        # The modules that the tables name may lie beside the file.
        folder = str(self._path.resolve().parent)
        if folder not in sys.path:
            sys.path.append(folder)
        return [build(table, index) for index, table in enumerate(tables)]

    def _timers(self, table: dict[str, Any], index: int) -> Any:
        if str(table.get("kind")).strip().lower() != "deadline":
            return None
        return self._scanner({**table, "handler": f"{__name__}:no_handler"}, index)

    def _scanner(self, table: dict[str, Any], index: int) -> Any:
        if "kind" not in table:
            raise self._error(f'needs a kind: {", ".join(_BUILT_IN_KINDS)} or "module:name"', index)
        kind = str(table.pop("kind")).strip()
        if ":" in kind:
            return self._users_scanner(kind, table, index)
        make = _BUILT_IN_KINDS.get(kind.lower())
        if make is None:
            cure = suggest(kind, _BUILT_IN_KINDS)
            raise self._error(f"has the unknown kind {kind!r}; {cure}", index, "kind")
        parsers = {name: _SCANNER_KEYS[name] for name in inspect.signature(make).parameters}
        if isinstance(backup := table.get("backup"), str) and backup and "://" not in backup:
            table["backup"] = self._path.resolve().parent / backup
        return self._build(make, table, parsers, index)

    def _users_scanner(self, kind: str, table: dict[str, Any], index: int) -> Any:
        """`kind` names a scanner, or a class or function that makes one."""
        named = self._parse({"kind": kind}, {"kind": values.imported}, index)["kind"]
        if not callable(named):
            # It is a scanner already, so any other key in its table is a mistake.
            return self._build(lambda: named, table, {}, index)
        try:
            parameters = inspect.signature(named).parameters
        except ValueError:
            raise self._error(f"has the kind {kind!r}, which makes no scanner", index) from None
        takes_any_key = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        keys = list(table if takes_any_key else parameters)
        parsers = {key: _DURATION_KEYS.get(key, values.unchanged) for key in keys}
        return self._build(named, table, parsers, index)

    def _build(
        self,
        make: Callable[..., Any],
        table: Mapping[str, Any],
        parsers: Mapping[str, values.Parser],
        index: int,
    ) -> Any:
        # "kind" has been taken out of the table. It is listed so that it can be suggested.
        arguments = self._parse(table, {**parsers, "kind": values.unchanged}, index)
        try:
            return make(**arguments)
        except (Exception, SystemExit) as error:
            raise self._error(f"is wrong: {describe(error)}", index) from None

    def _parse(
        self, table: Mapping[str, Any], parsers: Mapping[str, values.Parser], index: int | None
    ) -> dict[str, Any]:
        """Parse each value with its key's parser. A key that has none is an error."""
        parsed = {}
        for key, value in table.items():
            if key not in parsers:
                if key == "password":
                    cure = "keep it in FFSCAN_PASSWORD, or in a file that password_file names"
                elif index is not None and key in _TOP_KEYS:
                    cure = "put it above the first [[scanners]]"
                else:
                    cure = suggest(key, parsers)
                raise self._error(f"has the unknown key {key[:60]!r}; {cure}", index, key)
            try:
                parsed[key] = parsers[key](value)
            except ValueError as error:
                raise self._error(f"has a wrong value: {key} {error}", index, key) from None
            except RecursionError:
                problem = f"has a wrong value: {key} is nested too deeply; give it one plain value"
                raise self._error(problem, index, key) from None
        return parsed

    def _error(self, problem: str, index: int | None = None, key: str | None = None) -> ConfigError:
        place = str(self._path)
        if index is not None or key:
            place += f":{self._line_number(index, key)}"
        subject = "the file" if index is None else f"scanners[{index}]"
        return ConfigError(printable(f"{place}: {subject} {problem}"))

    def _line_number(self, index: int | None, key: str | None) -> int:
        """The line on which the key is set or, failing that, on which its table begins."""
        offset = 0
        headers = list(re.finditer(r"^[ \t]*\[\[\s*scanners", self._text, re.MULTILINE))
        if index is not None and index < len(headers):
            offset = headers[index].start()
        if key:
            line_with_key = re.compile(rf"^[ \t\[\"']*{re.escape(key)}\b", re.MULTILINE)
            if found := line_with_key.search(self._text, offset):
                offset = found.start()
        return self._text.count("\n", 0, offset) + 1
