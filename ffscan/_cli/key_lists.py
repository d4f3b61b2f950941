"""Reading the list of keys that `--keys-from` names. It undoes what `formats.py` does.

A key may stand bare only where `scan` would print it bare, so no record has two readings.
"""

import base64
import codecs
import contextlib
import functools
import io
import json
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from ffscan._cli import formats
from ffscan._errors import ConfigError
from ffscan._keyspace.key_list import ListedKey
from ffscan._reports.names import is_bare_on_a_line
from ffscan._text import printable

_CHUNK = 1 << 16
_ORDINARY = re.compile(rb"[!#-~]+")
_JSON_OBJECT = re.compile(rb'\s*\{\s*"')
_HOW_TO_QUOTE = (
    'put the key in double quotes, with \\xNN for each ", \\ and byte that is not printable ASCII'
)


def read_keys(name: str, written: Iterable[Path] = ()) -> Iterator[ListedKey]:
    """The keys in a file, or in standard input if `name` is `-`.

    Raises `ConfigError` if that cannot be read, has an unclear record, or is among the files that
    the command writes: stdout, stderr and `written`.
    """
    title = "the list on standard input" if name == "-" else f"the list {printable(name)}"
    try:
        with (
            open(0 if name == "-" else name, "rb", closefd=name != "-") as source,
            tempfile.TemporaryFile() as copy,
        ):
            _check_source(source, title, written)
            has_nul = False  # Any NUL decides the format, and a pipe cannot be read twice.
            for chunk in _as_utf8(source):
                has_nul |= b"\0" in chunk
                copy.write(chunk)
            copy.seek(0)
            yield from _keys(copy, title, has_nul=has_nul)
    except OSError as error:
        raise ConfigError(
            f"cannot read {title}: {error.strerror}; "
            "give --keys-from a file with one key on each line, or - for standard input"
        ) from None
    except UnicodeError:
        raise ConfigError(f"{title} begins as UTF-16 but is not; save it as UTF-8") from None


def _check_source(source: IO[bytes], title: str, written: Iterable[Path]) -> None:
    if source.isatty():
        raise ConfigError(f"{title} is a terminal; pipe the keys in, or name a file")
    status = os.fstat(source.fileno())
    outputs: dict[str, int | Path] = {"the output": 1, "stderr": 2}
    outputs |= {printable(str(path)): path for path in written}
    for name, output in outputs.items():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(output)):
                emptied = "" if status.st_size else ", and a shell's > has emptied it already"
                raise ConfigError(
                    f"{title} is the same file as {name}, which this command writes to{emptied}; "
                    "use two files"
                )


def _as_utf8(source: io.BufferedReader) -> Iterator[bytes]:
    """The content less its byte-order mark. Only UTF-16 is decoded: a key can be any bytes."""
    head = source.read(_CHUNK)
    chunks = _chunks(source, head.removeprefix(codecs.BOM_UTF8))
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return map(str.encode, codecs.iterdecode(chunks, "utf-16"))
    return chunks


def _chunks(file: IO[bytes], head: bytes = b"") -> Iterator[bytes]:
    yield head
    yield from iter(functools.partial(file.read, _CHUNK), b"")


def _keys(file: IO[bytes], title: str, *, has_nul: bool) -> Iterator[ListedKey]:
    records, parse = (_nul_records(file), _from_nul) if has_nul else (file, _from_line)
    for number, record in enumerate(records, 1):
        try:
            key = parse(record)
        except ValueError as error:
            place = f"NUL-ended record {number}" if has_nul else f"line {number}"
            raise ConfigError(f"{title}, {place}: {error}") from None
        if key is not None:
            yield key


def _nul_records(file: IO[bytes]) -> Iterator[bytes]:
    """Each with its NUL, as a file gives each line with its newline."""
    begun: list[bytes] = []
    for chunk in _chunks(file):
        *ends, rest = chunk.split(b"\0")
        for end in ends:
            yield b"".join([*begun, end, b"\0"])
            begun.clear()
        begun.append(rest)
    if any(begun):
        yield b"".join(begun)


def _from_nul(whole: bytes) -> bytes | None:
    record = whole.removesuffix(b"\0")
    if record.endswith(b"\n" + formats.TORN) or (record == whole and b"\n" in record):
        raise ValueError("lines are mixed with NUL-ended records; keep each format in its own file")
    if record.endswith(formats.TORN):
        return None
    field = formats.without_columns(record)
    if field.startswith(b'"'):
        return _unquoted(field)
    if not formats.is_bare_between_nuls(field):
        raise ValueError(
            "it may be a key, or a piece of text in another encoding; "
            f"save the list as UTF-8, or {_HOW_TO_QUOTE}"
        )
    return field


def _from_line(line: bytes) -> ListedKey | None:
    record = line.rstrip(b"\r\n")
    if _ORDINARY.fullmatch(record):
        return record
    record = record.removeprefix(codecs.BOM_UTF8)  # Files that were joined have several.
    if not record.strip() or record.endswith(formats.TORN):
        return None
    if _JSON_OBJECT.match(record):
        return _from_json(record)
    field = formats.without_columns(record)
    if field.startswith(b'"'):
        return _unquoted(field)
    if not is_bare_on_a_line(field):
        raise ValueError(f"{_doubt(field)}, or {_HOW_TO_QUOTE}")
    return field


def _doubt(field: bytes) -> str:
    """Why a line cannot stand bare, and one cure."""
    if b"\t" in field or not field:
        return "a tab may be part of the key or begin another column; remove the other columns"
    if field != field.strip(b" "):
        return "a space at its edge may or may not be part of the key; remove it"
    if field.decode(errors="replace").encode() != field:
        return "it may be raw bytes, or text that is not UTF-8; save the list as UTF-8"
    if not field.decode().isprintable():
        return "an invisible character may or may not be part of the key; remove it"
    return "it may be a key or a JSON array; write one key on each line"


def _unquoted(field: bytes) -> bytes:
    key = formats.unquote(field)
    if key is None:
        raise ValueError(f"it begins with a quote, but is not one quoted key; {_HOW_TO_QUOTE}")
    return key


def _from_json(record: bytes) -> ListedKey:
    match _json_fields(record):
        case key, [] | [None]:
            return key
        case key, [int(db)] if not isinstance(db, bool) and 0 <= db < 2**31:
            return db, key
    raise ValueError('its "db" is not the number of one database; mend it, or leave it out')


def _json_fields(record: bytes) -> tuple[bytes, list[object]]:
    """The key, and the value of each field named `db`."""
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(record.decode(), object_pairs_hook=list)
        dbs = [value for name, value in fields if name == "db"]
        match [pair for pair in fields if pair[0] in ("key", "key_base64")]:
            case [("key", str(text))]:
                return text.encode(), dbs
            case [("key_base64", str(text))]:
                return base64.b64decode(text, validate=True), dbs
    raise ValueError(
        'it looks like JSON, but is not a whole object with one "key" or "key_base64" as text; '
        f"mend it, or {_HOW_TO_QUOTE}"
    )
