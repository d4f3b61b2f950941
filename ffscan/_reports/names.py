"""Names from a server, which may hold any bytes, as text that can be shown or put in JSON."""

import base64
import json
import re

PLAIN = bytes(set(range(0x20, 0x7F)) - set(b'"\\'))
_NOT_PLAIN = re.compile(b"[^%s]" % re.escape(PLAIN))
_LIKE_JSON = re.compile(rb'[\[{ ]*"')


def shown(key: bytes, longest: int = 120) -> str:
    """A key as `ffscan scan` shows it on a terminal, and cut short if it is very long."""
    text = (key if is_bare_on_a_line(key) else quote(key)).decode()
    return text if len(text) <= longest else text[: longest - 3] + "..."


def quote(key: bytes) -> bytes:
    escaped = _NOT_PLAIN.sub(lambda found: b"\\x%02x" % ord(found[0]), key)
    return b'"%s"' % escaped


def is_bare_on_a_line(key: bytes) -> bool:
    if not key or key != key.strip() or _LIKE_JSON.match(key):
        return False
    return key.decode(errors="surrogateescape").isprintable()


def json_field(name: str, value: bytes) -> dict[str, str]:
    """Bytes as text, or as base64 under another name if they are not UTF-8."""
    try:
        return {name: value.decode()}
    except UnicodeDecodeError:
        return {f"{name}_base64": base64.b64encode(value).decode()}


def to_json(record: object, indent: int | None = None) -> str:
    """JSON without a control character. `json` escapes all of them but DEL."""
    return json.dumps(record, indent=indent).replace("\x7f", "\\u007f")
