"""Reading settings from a TOML file. Files outlive releases: keys may be added, never changed."""

import codecs
import difflib
import inspect
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ffscan._errors import ConfigError, describe
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._flowfabric.suspensions import SuspensionTimeoutScanner
from ffscan._runner.deadline_scanner import DeadlineScanner
from ffscan._runner.keyspace_scanner import KeyspaceScanner
from ffscan._service.values import Importable, Seconds, Shard, Table, Texts, Word, converter
from ffscan._text import printable, suggest

MAX_BYTES = 256 * 1024
MAX_SCANNERS = 100

_TOP = {
    **dict.fromkeys(["url", "password_file", "namespace", "instance_tag", "metrics_host"], str),
    **dict.fromkeys(["partitions", "metrics_port"], int),
    **dict.fromkeys(["tag_prefix", "log_format"], Word),
    "timeout": Seconds,
    "dry_run": bool,
    "shard": Shard,
    "address_map": Table,
}
_BUILT_IN: dict[str, Callable[..., Any]] = {
    "suspension_timeout": SuspensionTimeoutScanner,
    "index_reconciler": IndexReconciler,
    "deadline": DeadlineScanner,
    "keyspace": KeyspaceScanner,
}
_DURATIONS = dict.fromkeys(["interval", "timeout", "handler_timeout"], Seconds)
_SCANNER = {
    **dict.fromkeys(["name", "namespace", "instance_tag", "key", "match", "type"], str),
    **dict.fromkeys(["max_repairs", "partitions", "batch", "count"], int),
    **dict.fromkeys(["repair", "scan_keyspace"], bool),
    **dict.fromkeys(["via", "unit"], Word),
    "rate": float,
    "lanes": Texts,
    "handler": Importable,
    **_DURATIONS,
}


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a file, with its scanners built."""
    if "://" in os.fspath(path):
        raise ConfigError("the config file's name is a URL; give the path of a TOML file")
    return _File(Path(path)).settings()


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror}); check the path") from None
        if len(data) > MAX_BYTES:
            raise self._error(f"is larger than {MAX_BYTES // 1024} KiB; is it the right file?")
        try:
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            self._text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
        except UnicodeDecodeError:
            raise self._error("is not UTF-8; save it in that encoding") from None

    def settings(self) -> dict[str, Any]:
        try:
            document = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise self._error(
                f"is not valid TOML: {error}. Text needs straight quotes, true and false are "
                "lower case, spaces must be plain ones, and a key can be set once"
            ) from None
        tables = document.pop("scanners", None)
        settings = self._convert(document, {**_TOP, "scanners": None}, None)
        # A filter that slipped into this table would be dropped without a word.
        for key in settings.get("address_map", ()):
            if key in _TOP or difflib.get_close_matches(key, [*_TOP, *_SCANNER], cutoff=0.85):
                raise self._error(f"has {key} in [address_map]; put it above that table", None, key)
        if "password_file" in settings:
            settings["password_file"] = self._path.parent / settings["password_file"]
        if tables is not None:
            if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
                raise self._error("must begin each scanner with [[scanners]], in double brackets")
            if len(tables) > MAX_SCANNERS:
                raise self._error(f"has more than {MAX_SCANNERS} scanners; use partitions instead")
            if (folder := str(self._path.resolve().parent)) not in sys.path:
                sys.path.append(folder)
            settings["scanners"] = [self._scanner(each, i) for i, each in enumerate(tables)]
        return settings

    def _scanner(self, table: dict[str, Any], index: int) -> Any:
        if "kind" not in table:
            raise self._error(f'needs a kind: {", ".join(_BUILT_IN)} or "module:name"', index)
        kind = str(table.pop("kind")).strip()
        if ":" in kind:
            make = self._convert({"kind": kind}, {"kind": Importable}, index)["kind"]
            if not callable(make):  # It is a scanner already.
                self._convert(table, {"kind": None}, index)
                return make
            try:
                parameters = inspect.signature(make).parameters.values()
            except ValueError:
                raise self._error(f"has the kind {kind!r}, which makes no scanner", index) from None
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
            names = table if takes_any else [each.name for each in parameters]
            kinds: dict[str, Any] = {name: _DURATIONS.get(name) for name in names}
        elif make := _BUILT_IN.get(kind.lower()):
            kinds = {name: _SCANNER[name] for name in inspect.signature(make).parameters}
        else:
            raise self._error(
                f"has the unknown kind {kind!r}; {suggest(kind, _BUILT_IN)}", index, "kind"
            )
        arguments = self._convert(table, {**kinds, "kind": None}, index)
        try:
            return make(**arguments)
        except Exception as error:
            raise self._error(f"is wrong: {describe(error)}", index) from None

    def _convert(
        self, table: Mapping[str, Any], kinds: Mapping[str, Any], index: int | None
    ) -> dict[str, Any]:
        """A key whose kind is None is passed on as it is."""
        converted = {}
        for key, value in table.items():
            if key not in kinds:
                misplaced = index is not None and key in _TOP
                cure = "put it above the first [[scanners]]" if misplaced else suggest(key, kinds)
                if key == "password":
                    cure = "keep it in FFSCAN_PASSWORD, or in a file that password_file names"
                raise self._error(f"has the unknown key {key[:60]!r}; {cure}", index, key)
            try:
                converted[key] = converter.structure(value, kinds[key]) if kinds[key] else value
            except ValueError as error:
                raise self._error(f"has a wrong value: {key} {error}", index, key) from None
        return converted

    def _error(self, problem: str, index: int | None = None, key: str | None = None) -> ConfigError:
        """`index` is that of the scanner's table, if the problem is in one."""
        place = str(self._path)
        if index is not None or key:
            heads = list(re.finditer(r"^[ \t]*\[\[\s*scanners", self._text, re.MULTILINE))
            at = heads[index].start() if index is not None and index < len(heads) else 0
            line = re.compile(rf"^[ \t\[\"']*{re.escape(key or '')}\b", re.MULTILINE)
            found = line.search(self._text, at) if key else None
            place += ":" + str(self._text.count("\n", 0, found.start() if found else at) + 1)
        subject = "the file" if index is None else f"scanners[{index}]"
        return ConfigError(printable(f"{place}: {subject} {problem}"))
