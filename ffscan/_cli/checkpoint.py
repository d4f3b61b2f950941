"""A checkpoint file: one line with a scan token, never ahead of the output."""

import collections
import os
from pathlib import Path

import trio

from ffscan._cli.stdout import Stdout
from ffscan._errors import ConfigError, TokenError
from ffscan.state import ScanState
from ffscan.state._token import MAX_TOKEN_LENGTH


class Checkpoint:
    saved: ScanState

    def __init__(self, path: Path, out: Stdout) -> None:
        self._path, self._out = path, out
        self._pending = collections.deque[tuple[int, ScanState]]()

    def load(self) -> ScanState | None:
        """None if the file is absent or empty. A file that is refused is left as it is."""
        try:
            if self._path.exists() and not self._path.is_file():
                raise ConfigError(f"checkpoint {self._path} is not a regular file; name one")
            with self._path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_TOKEN_LENGTH + 1)
            return ScanState.from_token(text) if text else None
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"cannot read checkpoint {self._path}: {error.strerror}") from None
        except TokenError as error:
            raise TokenError(f"checkpoint {self._path}: {error}") from None

    def note(self, state: ScanState) -> None:
        """`state` holds once all the output so far has been taken."""
        if self._pending and self._pending[-1][0] == self._out.written:
            self._pending.pop()
        self._pending.append((self._out.written, state))

    def save(self) -> None:
        taken, state = self._out.taken(), None
        while self._pending and self._pending[0][0] <= taken:
            _, state = self._pending.popleft()
        if state:
            self.write(state)

    async def keep_saving(self) -> None:
        while True:
            await trio.sleep(1)
            self.save()

    def write(self, state: ScanState) -> None:
        self.saved = state
        target = self._path.resolve()
        draft = target.with_name(f".{target.name}.new")
        try:
            with draft.open("w") as file:
                print(state.to_token(), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(target)
        except OSError as error:
            raise ConfigError(
                f"cannot write checkpoint {self._path}: {error.strerror}; choose another place"
            ) from None
