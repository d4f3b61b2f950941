"""Keys as output records. Every format is lossless, and gives exactly one record per key.

A key that cannot stand bare is put in double quotes, with `\\xNN` for each byte that is not
printable ASCII, and for `"` and `\\`. A bare key never starts with a double quote.
"""

import base64
import json
import re

_PLAIN = bytes(set(range(0x20, 0x7F)) - set(b'"\\'))


def terminator(style: str) -> bytes:
    return b"\0" if style == "nul" else b"\n"


def render(keys: list[bytes], style: str, *, terminal: bool) -> bytes:
    if not keys:
        return b""
    plain = all(keys) and not b"".join(keys).translate(None, _PLAIN)
    if style == "jsonl":
        if plain:
            return b'{"key": "%s"}\n' % b'"}\n{"key": "'.join(keys)
        keys = [_as_json(key) for key in keys]
    elif not plain:
        is_bare = _has_no_nul if style == "nul" and not terminal else _is_printable
        keys = [key if is_bare(key) and key[:1] != b'"' else quote(key) for key in keys]
    return terminator(style).join(keys) + terminator(style)


def quote(key: bytes) -> bytes:
    return b'"%s"' % re.sub(b"[^%s]" % re.escape(_PLAIN), lambda m: b"\\x%02x" % m[0][0], key)


def _has_no_nul(key: bytes) -> bool:
    return b"\0" not in key


def _is_printable(key: bytes) -> bool:
    return bool(key) and key.decode(errors="surrogateescape").isprintable()


def _as_json(key: bytes) -> bytes:
    try:
        record = {"key": key.decode()}
    except UnicodeDecodeError:
        record = {"key_base64": base64.b64encode(key).decode()}
    return json.dumps(record).replace("\x7f", "\\u007f").encode()
