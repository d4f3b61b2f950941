"""Reading settings from a TOML file. Files outlive releases: keys may be added, never changed."""

import difflib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ffscan._deadlines.scanner import DeadlineScanner
from ffscan._errors import ConfigError, describe
from ffscan._flowfabric.reconciler import IndexReconciler
from ffscan._flowfabric.suspensions import SuspensionTimeoutScanner
from ffscan._jobs.cleaning.scheduled import DeleteScanner, ExpireScanner
from ffscan._jobs.keys.scanner import KeyspaceScanner
from ffscan._jobs.prune.scheduled import PruneScanner
from ffscan._jobs.stats.policy import Policy
from ffscan._jobs.stats.scheduled import StatsScanner
from ffscan._service import values
from ffscan._service.policy_file import PolicyFile
from ffscan._service.toml_file import TomlFile
from ffscan._text import suggest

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
    "prune": PruneScanner,
    "stats": StatsScanner,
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
    "force": values.flag,
    "grace": values.seconds,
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
    "members_per_second": values.number,
    "name": values.text,
    "namespace": values.text,
    "no_ttl": values.flag,
    "partitions": values.whole,
    "policy": values.text,
    "rate": values.number,
    "repair": values.flag,
    "scan_keyspace": values.flag,
    "target": values.text,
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


class ConfigFile(TomlFile):
    """One config file."""

    noun = "config"
    tables = "scanners"
    max_length = MAX_LENGTH

    def settings(self) -> dict[str, Any]:
        """The settings in the file, with its scanners built."""
        return self._settings(self._scanner)

    def timer_settings(self) -> dict[str, Any]:
        """`settings` without importing anything. Any but a deadline scanner stands as None."""
        return self._settings(self._timers)

    def _settings(self, build: _Builder) -> dict[str, Any]:
        settings = self._parse(self._document(), {**_TOP_KEYS, "scanners": values.unchanged}, None)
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

    def _scanners(self, value: object, build: _Builder) -> list[Any]:
        tables = self._as_tables(value, "scanner")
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
        if "policy" in parsers:
            parsers["policy"] = self._policy
        return self._build(make, table, parsers, index)

    def _policy(self, value: object) -> Policy:
        if "://" in (name := values.text(value)):
            raise ValueError("must be the path of a file, and not a URL")
        try:
            return PolicyFile(self._path.parent / name).policy()
        except ConfigError as error:
            raise ValueError(f"is not usable: {error}") from None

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

    def _cure_for(self, key: str, known: Iterable[str], index: int | None) -> str:
        if key == "password":
            return "keep it in FFSCAN_PASSWORD, or in a file that password_file names"
        if index is not None and key in _TOP_KEYS:
            return "put it above the first [[scanners]]"
        return suggest(key, known)
