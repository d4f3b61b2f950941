"""What one report can be compared by, from a census or from the JSON of an earlier one."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ffscan._errors import ConfigError
from ffscan._jobs.stats.result import Family, KeyStats
from ffscan._keyspace.selection import Selection
from ffscan._text import printable

MAX_SIZE = 100_000_000
_CURE = "give a file that `ffscan stats --format json` wrote"


@attrs.frozen(kw_only=True)
class Purview:
    """Which keys a report is about, in a form that JSON can hold."""

    match: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    conditions: Mapping[str, object] = attrs.field(factory=dict)
    """Whatever selected the keys besides their names."""


def purview_of(selection: Selection) -> Purview:
    names, where, shard = selection.start.filter, selection.where, selection.start.shard
    conditions = {
        "type": names.type and str(names.type),
        "no_ttl": where.no_ttl,
        "idle_for": where.idle_for,
        "larger_than": where.larger_than,
        "shard": shard and shard[1] > 1 and f"{shard[0]}/{shard[1]}",
        "keys_from": selection.keys and selection.keys.digest,
    }
    return Purview(
        match=tuple(each.decode(errors="backslashreplace") for each in names.patterns),
        exclude=tuple(each.decode(errors="backslashreplace") for each in names.exclude),
        conditions={name: value for name, value in conditions.items() if value},
    )


@attrs.frozen
class FamilyTotal:
    """One family in one report."""

    db: int | None
    pattern: str
    keys: int
    bytes: int | None
    keys_margin: int = 0
    bytes_margin: int | None = 0


@attrs.frozen
class BlindSpot:
    """What a sample may have missed."""

    keys: int
    """Of a family that it does not list."""
    bytes: int | None
    """In a few huge keys: the memory that it does not explain, if the servers told."""


@attrs.frozen(kw_only=True)
class Baseline:
    families: tuple[FamilyTotal, ...]
    """Heaviest first."""
    unlisted: FamilyTotal | None = None
    """The families that the report does not list, as one."""
    complete: bool
    """Also true of a sample that was finished."""
    blind_spot: BlindSpot | None = None
    """None unless the report is of a sample."""
    taken_at: str = ""
    purview: Purview | None
    """None for a report of ffscan 0.2, which records neither this nor its database."""
    dbs: frozenset[int] = frozenset()
    other_dbs: frozenset[int] | None = None
    """The databases that held keys and were not read, if the server told."""

    def knows(self, db: int | None) -> bool:
        """Whether the database was read, or was empty."""
        return db in self.dbs or (self.other_dbs is not None and db not in self.other_dbs)


def baseline_of(stats: KeyStats, purview: Purview) -> Baseline:
    others, unread = stats.others, stats.surroundings.other_dbs
    return Baseline(
        families=tuple(map(_total_of, stats.families)),
        unlisted=FamilyTotal(None, "*", others.keys, others.bytes) if others else None,
        complete=not stats.is_partial,
        blind_spot=_blind_spot(stats.sample.unseen_keys, stats.used_memory, stats.bytes)
        if stats.sample
        else None,
        taken_at=stats.taken_at,
        purview=purview,
        dbs=frozenset(stats.dbs),
        other_dbs=None if unread is None else frozenset(unread),
    )


def _total_of(family: Family) -> FamilyTotal:
    margins = (family.margins.keys, family.margins.bytes) if family.margins else (0, 0)
    return FamilyTotal(family.db, family.pattern, family.keys, family.bytes, *margins)


def _blind_spot(unseen_keys: int, used_memory: int | None, size: int | None) -> BlindSpot:
    return BlindSpot(unseen_keys, used_memory and max(0, used_memory - (size or 0)))


def read_baseline(path: Path, output: os.stat_result) -> Baseline:
    """The report in a file, which must not be the `output` of the new one."""

    def refusal(problem: str) -> ConfigError:
        return ConfigError(printable(f"--since {path}: {problem}"))

    try:
        with path.open("rb") as file:
            if path.is_file() and os.path.samestat(os.fstat(file.fileno()), output):
                raise refusal(
                    "the output goes to this file too, and a shell empties it for > before ffscan "
                    "starts; send the output to a file of another name"
                )
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise refusal(f"it cannot be read ({error.strerror}); check the path") from None
    if not data.strip():
        raise refusal(f"it is empty; {_CURE}")
    if len(data) > MAX_SIZE:
        raise refusal(f"it is larger than {MAX_SIZE // 10**6} MB; {_CURE}")
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise refusal(f"it is not JSON, or is cut short ({error}); {_CURE}, without 2>&1") from None
    try:
        return _from_record(record)
    except ValueError as error:
        raise refusal(f"it is no report of stats, as {error}; {_CURE}") from None


def _from_record(record: object) -> Baseline:
    families = [_total(each) for each in _field(record, "families", list)]
    rest = _field(record, "more_families", list, None)
    others = _field(record, "others" if rest is None else "unlisted", dict, None)
    baseline = Baseline(
        families=(*families, *map(_total, rest or ())),
        unlisted=_total(others) if others else None,
        complete=_field(record, "complete", bool),
        purview=None,
    )
    if sample := _field(record, "sample", dict, None):
        memory = (_field(record, name, int, None) for name in ("used_memory", "bytes"))
        baseline = attrs.evolve(
            baseline,
            complete=_field(sample, "finished", bool),
            blind_spot=_blind_spot(_field(sample, "unseen_keys", int), *memory),
        )
    selection = _field(record, "selection", dict, None)
    if selection is None:
        return baseline
    unread = _field(_field(record, "surroundings", dict), "other_dbs", dict, None)
    if not all(map(str.isdecimal, unread or ())):
        raise ValueError("its 'other_dbs' is damaged")
    return attrs.evolve(
        baseline,
        taken_at=printable(_field(record, "taken_at", str)[:40]),
        purview=Purview(
            match=_list_of(selection, "match", str),
            exclude=_list_of(selection, "exclude", str),
            conditions=_field(selection, "conditions", dict),
        ),
        dbs=frozenset(_list_of(record, "dbs", int)),
        other_dbs=None if unread is None else frozenset(map(int, unread)),
    )


def _total(row: object) -> FamilyTotal:
    margins = _field(row, "margins", dict, None) or {"keys": 0, "bytes": 0}
    return FamilyTotal(
        db=_field(row, "db", int, None),
        pattern=printable(_field(row, "pattern", str)),
        keys=_field(row, "keys", int),
        bytes=_field(row, "bytes", int, None),
        keys_margin=_field(margins, "keys", int),
        bytes_margin=_field(margins, "bytes", int, None),
    )


def _field(record: object, name: str, *kinds: type | None) -> Any:
    """A field that has one of these types. With None among them, it may be missing."""
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and None not in kinds:
        raise ValueError(f"it lacks {name!r}")
    if value is not None and type(value) not in kinds:
        raise ValueError(f"its {name!r} is damaged")
    if type(value) is int and not 0 <= value < 2**63:
        raise ValueError(f"its {name!r} is out of range")
    return value


def _list_of(record: object, name: str, kind: type) -> tuple[Any, ...]:
    return tuple(_field({name: each}, name, kind) for each in _field(record, name, list))
