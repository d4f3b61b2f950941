"""Keys as output records. Every format is lossless, and gives exactly one record per key.

A key that cannot stand bare is put in double quotes, with `\\xNN` for each byte that is not
printable ASCII, and for `"` and `\\`. A bare key never starts with a double quote, and
`key_lists.py` cannot take it for anything else.
"""

import codecs
import itertools
import json
import math
import re
from collections.abc import Iterable, Sequence

from ffscan._keyspace.facts import Column, Facts
from ffscan._reports.names import PLAIN, is_bare_on_a_line, json_field, to_json
from ffscan._reports.names import quote as quote
from ffscan._reports.names import shown as shown
from ffscan._text import log, printable

COLUMNS = ("type", "ttl", "bytes")
"""What a record can have besides its key."""
TORN = b"\t(cut short)"
"""Ends the half of a record that a crash has left, so that it cannot pass for a shorter key."""

_QUOTED = re.compile(rb'"((?:[^"\\]|\\x[0-9a-fA-F]{2})*)"')
# A module's type has nine characters.
_WITH_COLUMNS = re.compile(
    rb"([^\t]*)(?:\t(?:-1|\d+|string|list|z?set|hash|stream|array|[\w-]{9})){1,3}"
)
_MISLEADING_STARTS = b'"', codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def terminator(style: str) -> bytes:
    return b"\0" if style == "nul" else b"\n"


def render(keys: list[bytes], style: str, *, terminal: bool) -> bytes:
    """The records for `keys`. On a terminal, no format lets a control character through."""
    if not keys:
        return b""
    # Most pages need no escape at all, and one test of the whole page is far quicker.
    joined = b"".join(keys)
    all_plain = all(keys) and not joined.translate(None, PLAIN)
    if style == "jsonl" and all_plain:
        return b'{"key": "%s"}\n' % b'"}\n{"key": "'.join(keys)
    if style == "jsonl":
        records = [_as_json(key) for key in keys]
    elif all_plain and (b" " not in joined or keys == list(map(bytes.strip, keys))):
        records = keys
    else:
        is_bare = is_bare_between_nuls if style == "nul" and not terminal else is_bare_on_a_line
        records = [key if is_bare(key) else quote(key) for key in keys]
    return terminator(style).join(records) + terminator(style)


def render_facts(facts: Facts, columns: Sequence[Column], style: str, *, terminal: bool) -> bytes:
    """Like `render`, with `columns` after each key: behind tabs, or as further fields of JSON."""
    if not columns or not facts.keys:
        return render(facts.keys, style, terminal=terminal)
    if style == "jsonl":
        lines = render(facts.keys, style, terminal=terminal).splitlines()
        heads = [line.removesuffix(b"}") for line in lines]
        template = b"%b" + "".join(f', "{name}": %b' for name in columns).encode() + b"}"
    else:
        # Quoted as for `lines` also between NULs, so that no tab in a key passes for a separator.
        heads = render(facts.keys, "lines", terminal=terminal).splitlines()
        template = b"%b" + b"\t%b" * len(columns)
    template += terminator(style)
    cells = [_cells(facts, column, as_json=style == "jsonl") for column in columns]
    return b"".join([template % row for row in zip(heads, *cells, strict=True)])


def render_members(
    indexes: list[bytes], members: list[bytes], style: str, *, terminal: bool
) -> bytes:
    """A record for each member: behind its index and a tab, or as a further field of JSON."""
    if style == "jsonl":
        lines = [render(each, style, terminal=terminal).splitlines() for each in (indexes, members)]
        pairs = zip(*lines, strict=True)
        # A member's field is named as a key's would be: `member`, or `member_base64`.
        return b"".join([b'%b, "member%b\n' % (a[:-1], b.removeprefix(b'{"key')) for a, b in pairs])
    lines = [render(each, "lines", terminal=terminal).splitlines() for each in (indexes, members)]
    template = b"%b\t%b" + terminator(style)
    return b"".join([template % pair for pair in zip(*lines, strict=True)])


def _cells(facts: Facts, column: Column, *, as_json: bool) -> list[bytes]:
    if column == "type":
        assert facts.types is not None
        names = {each: printable(each) for each in set(facts.types)}
        if as_json:
            names = {each: json.dumps(name) for each, name in names.items()}
        return [names[each].encode() for each in facts.types]
    if column == "ttl":
        assert facts.ttls_ms is not None
        never = b"null" if as_json else b"-1"
        return [never if ms < 0 else b"%d" % math.ceil(ms / 1000) for ms in facts.ttls_ms]
    assert facts.sizes is not None
    for key in itertools.compress(facts.keys, facts.estimated or ()):
        log.warning("%s is too big to measure, so its bytes are an estimate", printable(key[:200]))
    return [b"%d" % size for size in facts.sizes]


def unquote(field: bytes) -> bytes | None:
    """What `quote` was given, or None if this is not a quoted key."""
    quoted = _QUOTED.fullmatch(field)
    if not quoted:
        return None
    return re.sub(rb"\\x(..)", lambda found: bytes([int(found[1], 16)]), quoted[1])


def without_columns(record: bytes) -> bytes:
    """A record of `lines` or `nul`, less what `render_facts` has put after its key."""
    found = _WITH_COLUMNS.fullmatch(record) if b"\t" in record else None
    return found[1] if found else record


def is_bare_between_nuls(key: bytes) -> bool:
    """Text in UTF-16 or UTF-32, if it is split at its NULs, has empty pieces or lone newlines."""
    if key in (b"", b"\n") or b"\0" in key or key.startswith(_MISLEADING_STARTS):
        return False
    return without_columns(key) == key and not key.endswith(TORN)


def _as_json(key: bytes) -> bytes:
    return to_json(json_field("key", key)).encode()


def assumptions(assumed: Iterable[str]) -> str:
    """The end of a closing line that says "complete"."""
    return "".join(f"; this assumes that {each}" for each in sorted(assumed))
