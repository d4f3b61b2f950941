"""Reading a policy from a TOML file. Files outlive releases: keys may be added, never changed."""

from collections.abc import Iterable
from typing import Any

from ffscan._errors import ConfigError
from ffscan._jobs.stats.policy import Declared, Policy
from ffscan._service import values
from ffscan._service.toml_file import TomlFile
from ffscan._text import log, printable, suggest
from ffscan.state._filter import KeyFilter
from ffscan.state._patterns import sorter

MAX_FAMILIES = 2000
MAX_PATTERN_LENGTH = 1000


def _glob(value: object) -> str:
    if isinstance(value, list):
        raise ValueError("must be one glob; give each a [[families]] table of its own")
    pattern = values.text(value)
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"is over {MAX_PATTERN_LENGTH:,} characters long; end it sooner, with a *")
    try:
        KeyFilter(match=pattern)
    except ConfigError as error:
        raise ValueError(f"must be a glob: {error}") from None
    return pattern


def _count(value: object) -> int:
    if (count := values.whole(value)) < 0:
        raise ValueError("must be 0 or more; for no limit, leave it out")
    return count


def _lifetime(value: object) -> float:
    if not (seconds := values.duration(value)):
        raise ValueError("must be above zero; for no limit, leave it out")
    return seconds


_FAMILY_KEYS: dict[str, values.Parser] = {
    "match": _glob,
    "durable": values.flag,
    "max_ttl": _lifetime,
    "max_keys": _count,
    "max_bytes": values.size,
    "max_key_bytes": values.size,
}


class PolicyFile(TomlFile):
    """One policy file."""

    noun = "policy"
    tables = "families"
    max_length = 1024 * 1024

    def policy(self) -> Policy:
        document = self._parse(self._document(), {"families": values.unchanged}, None)
        if "families" not in document:
            raise self._error("declares no [[families]]; `ffscan stats --write-policy` drafts them")
        tables = self._as_tables(document["families"], "family")
        if len(tables) > MAX_FAMILIES:
            raise self._error(f"has more than {MAX_FAMILIES:,} families; use wider patterns")
        policy = tuple(self._family(table, index) for index, table in enumerate(tables))
        self._check_order([each.match for each in policy])
        return policy

    def _family(self, table: dict[str, Any], index: int) -> Declared:
        settings = self._parse(table, _FAMILY_KEYS, index)
        if "match" not in settings:
            raise self._error('needs a pattern, as in match = "session:*"', index)
        if settings.get("durable") and "max_ttl" in settings:
            problem = (
                "is durable, but its max_ttl says that every key must expire; drop one of them"
            )
            raise self._error(problem, index, "max_ttl")
        return Declared(**settings)

    def _check_order(self, patterns: list[str]) -> None:
        """Refuse a family that is declared twice, and warn of one that an earlier family hides."""
        texts = [each.encode() for each in patterns]
        for index, number in enumerate(sorter(texts)(texts)):
            if patterns.index(patterns[index]) < index:
                raise self._error(
                    "repeats an earlier family; make one table of them", index, "match"
                )
            if number <= index and not set(wider := patterns[number - 1]) & set("?[\\"):
                problem = (
                    f"gets no keys, because '{printable(wider)}' comes first; move it above that"
                )
                log.warning("%s", self._error(problem, index, "match"))

    def _cure_for(self, key: str, known: Iterable[str], index: int | None) -> str:
        if index is None and key in _FAMILY_KEYS:
            return "put it below a [[families]] line"
        if index is None and key in ("url", "scanners"):
            return "this looks like a config file, and a policy has only [[families]]"
        return suggest(key, known)
