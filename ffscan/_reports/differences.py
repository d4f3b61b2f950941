"""What `ffscan compare` prints. Keys and fields are named, and no value is."""

import typing
from collections.abc import Iterator, Mapping

from ffscan._jobs.compare.result import Compared, Difference, DifferenceKind, DifferingFamily
from ffscan._reports.names import PLAIN, json_field, shown, to_json
from ffscan._text import plural, printable

_KINDS: tuple[str, ...] = typing.get_args(DifferenceKind)
_HEADING = "Family, with examples"
_FAMILIES = 30
_WIDEST_NAME = 56
_IN_WORDS = {
    "missing": "missing from the second",
    "extra": "extra in the second",
    "type": "of another type",
    "value": "with another value",
    "ttl": "with another expiry",
}


def as_json(each: Difference) -> bytes:
    detail = each.detail.encode(errors="backslashreplace")
    if not (each.key + detail).translate(None, PLAIN):  # Most need no escape, which is far quicker.
        template = b'{"key": "%b", "db": %d, "difference": "%b", "detail": "%b"}\n'
        return template % (each.key, each.db, each.kind.encode(), detail)
    fields = {"db": each.db, "difference": each.kind, "detail": each.detail}
    return to_json({**json_field("key", each.key), **fields}).encode() + b"\n"


def as_table(found: Compared) -> str:
    """A row for each family and kind of difference. No name is wrapped, so it can be copied."""
    if not found.families:
        return ""
    families, rest = found.families[:_FAMILIES], found.families[_FAMILIES:]
    rows = [(_HEADING, "Difference", "Keys", list[str]())]
    for family in families:
        for kind in filter(family.counts.get, _KINDS):
            examples = list(_examples(family, kind, with_db=len(found.dbs) > 1))
            rows.append(
                (printable(family.pattern) or '""', kind, f"{family.counts[kind]:,}", examples)
            )
    for kind in _KINDS:
        if count := sum(family.counts.get(kind, 0) for family in rest):
            rows.append(("(other families)", kind, f"{count:,}", []))
    width = min(_WIDEST_NAME, max(len(name) for name, *_ in rows))
    lines = []
    for name, kind, keys, examples in rows:
        lines += [f"{name:<{width}}  {kind:<10}  {keys:>10}", *examples]
    return "\n".join(lines) + "\n"


def _examples(family: DifferingFamily, kind: str, *, with_db: bool) -> Iterator[str]:
    for each in family.examples:
        if each.kind == kind:
            place = f" in database {each.db}" * with_db
            detail = f"  ({printable(each.detail)})" if each.detail else ""
            yield f"  {shown(each.key)}{place}{detail}"


def tally(counts: Mapping[str, int]) -> str:
    """Such as "2 keys missing from the second, 1 key changing"."""
    return ", ".join(
        f"{plural(counts[kind], 'key')} {_IN_WORDS.get(kind, kind)}"
        for kind in filter(counts.get, _KINDS)
    )


def verdict(found: Compared) -> str:
    """One word or two. Keys that are unchecked or changing are neither a difference nor a pass."""
    if not found.complete:
        return "incomplete"
    if found.same:
        return "the same"
    return "different" if any(map(found.counts.get, _IN_WORDS)) else "undecided"
