"""A checkpoint file, which is never ahead of the output. `job.py` says what is in it."""

import collections
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Generic

import trio

from ffscan._cli.job import MAX_LENGTH, Job, StateT, decode, encode
from ffscan._cli.lock import is_open_as, locked
from ffscan._cli.stdout import Stdout
from ffscan._cli.streams import divert_stderr
from ffscan._errors import ConfigError, TokenError


@contextlib.contextmanager
def claim(path: Path) -> Iterator[None]:
    """Reserve a checkpoint for this process, or raise `ConfigError` and leave it as it is."""
    with contextlib.ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise ConfigError(f"checkpoint {path} is not a regular file; name one")
            _refuse_streams(path)
            stack.enter_context(locked(_beside(path, "lock")))
        except BlockingIOError:
            raise ConfigError(
                f"checkpoint {path} is in use by another process; "
                "wait for that one to end, or name another file"
            ) from None
        except OSError as error:
            raise _unwritable(path, error) from None
        yield


def _refuse_streams(path: Path) -> None:
    """Refuse a stdout or stderr that is one of the checkpoint's files.

    These files get replaced or removed, and whatever was written to them would go too.
    """
    if is_open_as(path, 2) and path.stat().st_size:
        divert_stderr()  # The refusal itself would spoil the token.
        raise ConfigError(f"stderr goes to checkpoint {path}; send it to another file")
    files = {
        f"checkpoint {path}": path,
        f"the draft of checkpoint {path}": _beside(path, "new"),
        f"the lock file of checkpoint {path}": _beside(path, "lock"),
    }
    for stream, descriptor in ("the output", 1), ("stderr", 2):
        for name, file in files.items():
            if is_open_as(file, descriptor):
                raise ConfigError(f"{stream} goes to {name}; send it to another file")


def _beside(path: Path, suffix: str) -> Path:
    """A hidden file next to the one that `path` leads to."""
    folder, name = os.path.split(os.path.realpath(path))
    return Path(folder, f".{name}.{suffix}")


def _unwritable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"cannot write checkpoint {path}: {error.strerror}; choose another place")


class Checkpoint(Generic[StateT]):
    """Saves a state once the output that led to it is safe. Use it only inside `claim`."""

    saved: StateT
    """The state that was written last."""

    def __init__(self, path: Path, out: Stdout, job: Job, kind: type[StateT]) -> None:
        self._path, self._out, self._job = path, out, job
        self._kind: type[StateT] = kind
        self.counters: dict[str, int] = {}
        """Numbers that outlast a resume. `load` fills them in, and every write saves them."""
        # The states that wait to be saved, each after the count of bytes that must be taken first.
        self._pending: collections.deque[tuple[int, StateT]] = collections.deque()

    def load(self) -> StateT | None:
        """None if the file is absent or empty. Raises `TokenError` if it is another job's.

        It writes nothing. The caller must still compare the state's filter with its own.
        """
        try:
            with self._path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_LENGTH + 1)
            if not text:
                return None
            state, self.counters = decode(text, self._job, self._kind)
            return state
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"cannot read checkpoint {self._path}: {error.strerror}") from None
        except TokenError as error:
            raise TokenError(f"checkpoint {self._path}: {error}") from None

    def note(self, state: StateT) -> None:
        """Queue `state`, to be saved once all the output so far has been taken."""
        if self._pending and self._pending[-1][0] == self._out.written:
            self._pending.pop()
        self._pending.append((self._out.written, state))

    def save(self) -> None:
        """Write the latest queued state whose output has been taken, if there is one."""
        taken = self._out.taken()
        state = None
        while self._pending and self._pending[0][0] <= taken:
            _, state = self._pending.popleft()
        if state:
            self.write(state)

    def write_counters(self, **counters: int) -> None:
        """Set some counters, and put them on disk at once beside the state written last."""
        self.counters.update(counters)
        self.write(self.saved)

    async def keep_saving(self) -> None:
        while True:
            await trio.sleep(1)
            self.save()

    def write(self, state: StateT) -> None:
        """Replace the file in one step, so that a crash leaves the old token or the new one."""
        self.saved = state
        draft = _beside(self._path, "new")
        try:
            draft.unlink(missing_ok=True)  # A leftover may be read-only, or a link.
            with draft.open("x") as file:
                print(encode(self._job, state, self.counters), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(self._path.resolve())
        except OSError as error:
            raise _unwritable(self._path, error) from None
