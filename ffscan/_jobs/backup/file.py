"""Opening a backup file, and adding to it so that what was added survives any crash."""

import contextlib
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import trio

from ffscan import _checks
from ffscan._errors import ConfigError, Error
from ffscan._jobs.backup import format
from ffscan._jobs.backup.format import HEADER_SIZE, Header, RecordKind

FileName = str | os.PathLike[str]
ANY_BACKUP = -1
"""Stands for the id of the backup that a resumed job began with, where that is not known."""


class BackupError(Error):
    """A backup cannot be written, or not all of it can be read."""


def check_file_name(name: str, value: object) -> None:
    """The value is not quoted, since it may be a URL with a password."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not isinstance(text, str) or not text or "://" in text or "\0" in text:
        raise ConfigError(f"{name} must be the path of a file")


def check_choice(name: str, value: object) -> None:
    """A file's name, False for no backup, or None if the caller has not said."""
    if value is not False:
        _checks.optional(check_file_name)(name, value)


@contextlib.contextmanager
def opened(path: Path, flags: int) -> Iterator[BinaryIO]:
    """A regular file, locked for one writer or for any number of readers."""
    writes = flags != os.O_RDONLY
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(path, flags | os.O_NONBLOCK, 0o600)
            stack.callback(os.close, descriptor)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise ConfigError(f"backup {path} is not a regular file; name one")
            fcntl.flock(descriptor, (fcntl.LOCK_EX if writes else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"backup {path} is in use by another job; let that one end") from None
        except OSError as error:
            message = f"cannot open backup {path}: {error.strerror}; check the path"
            raise ConfigError(message) from None
        yield stack.enter_context(open(descriptor, "rb", closefd=False))


def require_known_version(path: Path, header: Header) -> None:
    if header.version > format.VERSION:
        raise ConfigError(
            f"backup {path} has format version {header.version}, from a newer ffscan; upgrade"
        )


class BackupFile:
    """A backup that is open for adding to."""

    def __init__(self, path: Path, descriptor: int, id: int, length: int) -> None:
        self.path = path
        self.id = id
        self.length = length
        self._descriptor = descriptor
        self._lock = trio.Lock()

    @property
    def is_empty(self) -> bool:
        return self.length == HEADER_SIZE

    async def add(self, kind: RecordKind, db: int, bodies: Iterable[tuple[bytes, bytes]]) -> None:
        """Returns once the records are on disk. Raises `BackupError` if they may not be."""
        block = format.pack_block(self.id, kind, db, bodies)
        async with self._lock:
            await trio.to_thread.run_sync(self._add, block)

    def _add(self, block: bytes) -> None:
        try:
            _write(self._descriptor, block, self.length)
            os.fsync(self._descriptor)
            self.length += len(block)
            # Only now, so that the header is never ahead of the disk.
            _write(self._descriptor, format.pack_header(self.id, self.length), 0)
        except OSError as error:
            raise BackupError(
                f"cannot write backup {self.path}: {error.strerror}; it holds every key that was "
                "changed, so mend that and resume the job, or start one with another file"
            ) from None


@contextlib.contextmanager
def open_backup(name: FileName, resumed: int | None = None) -> Iterator[BackupFile]:
    """Begin a backup, or go on with the one whose id is `resumed`.

    Raises `ConfigError`, and leaves the file as it is, if it holds anything else.
    """
    path = Path(name)
    if resumed is not None and not os.path.exists(path):
        raise ConfigError(
            f"backup {path} is gone, and the job that is resumed has one; name the file that it "
            "began with, or start a new job"
        )
    with opened(path, os.O_RDWR | os.O_CREAT) as file:
        try:
            id, length = _begin(path, file) if resumed is None else _go_on(path, file, resumed)
        except OSError as error:
            message = f"cannot write backup {path}: {error.strerror}; choose another place"
            raise ConfigError(message) from None
        yield BackupFile(path, file.fileno(), id, length)


def backup_for_one_call(
    name: FileName | Literal[False] | None, dry_run: bool, resumed: int | None
) -> contextlib.AbstractContextManager[BackupFile | None]:
    """The file for a call of the library, if it needs one. `resumed` is as for `open_backup`."""
    if name and not dry_run:
        return open_backup(name, resumed)
    if resumed and resumed != ANY_BACKUP and not dry_run:
        raise ConfigError("the job that is resumed has a backup; pass the same file as backup")
    return contextlib.nullcontext()


@contextlib.contextmanager
def backup_for_one_cycle(
    name: FileName | Literal[False] | None, dry_run: bool
) -> Iterator[BackupFile | None]:
    """A file whose name no other cycle or process has. It is removed if it stays empty."""
    if dry_run or not name:
        yield None
        return
    named = Path(name)
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    path = named.parent / f"{named.stem}-{stamp}-{secrets.token_hex(4)}{named.suffix}"
    with open_backup(path) as file:
        try:
            yield file
        finally:
            if file.is_empty:
                path.unlink(missing_ok=True)


def _begin(path: Path, file: BinaryIO) -> tuple[int, int]:
    size, header = os.fstat(file.fileno()).st_size, format.read_header(file)
    if size and not header:
        raise ConfigError(f"{path} exists, and is not a sound backup; name a new file")
    if header and max(size, header.length) > HEADER_SIZE:
        raise ConfigError(
            f"{path} is the backup of an earlier job; name a new file, or resume that job"
        )
    id = 1 + secrets.randbelow(2**63 - 1)
    os.fchmod(file.fileno(), 0o600)
    _write(file.fileno(), format.pack_header(id, HEADER_SIZE), 0)
    os.fsync(file.fileno())
    folder = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # The file's name must survive a crash too.
    finally:
        os.close(folder)
    return id, HEADER_SIZE


def _go_on(path: Path, file: BinaryIO, id: int) -> tuple[int, int]:
    """Cut off a torn write. No key was changed on the strength of it."""
    header = format.read_header(file)
    cure = "name the file that it began with, or start a new job"
    if not header or id not in (header.id, ANY_BACKUP):
        raise ConfigError(f"{path} is not the backup of the job that is resumed; {cure}")
    require_known_version(path, header)
    if os.fstat(file.fileno()).st_size < header.length:
        raise ConfigError(f"the backup {path} of the job that is resumed is cut short; {cure}")
    later = format.sound_blocks(file, header.id, header.length)
    length = max((block.end for block, _ in later), default=header.length)
    os.ftruncate(file.fileno(), length)
    return header.id, length


def _write(descriptor: int, data: bytes, at: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], at + done)
