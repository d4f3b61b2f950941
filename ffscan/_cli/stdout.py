"""Writing to stdout without a buffer, and without a slow reader holding up a signal."""

import array
import contextlib
import errno
import fcntl
import os
import select
import stat
import sys
import termios

import trio

from ffscan._cli.formats import TORN
from ffscan._errors import Error
from ffscan._tasks import run_in_thread

_FD = 1


class OutputError(Error):
    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write the output: {cause.strerror}")


class Stdout:
    """Writes records that end in `terminator`, and counts the bytes in `written`."""

    def __init__(self, terminator: bytes = b"\n") -> None:
        self.written = 0
        self.is_terminal = os.isatty(_FD)
        self._terminator = terminator
        if sys.stdout is None:
            raise OutputError(OSError(errno.EBADF, "stdout is closed"))
        self._mode = os.fstat(_FD).st_mode
        self._lock = trio.StrictFIFOLock()

    async def write(self, records: bytes) -> None:
        if records:
            async with self._lock:
                await run_in_thread(lambda: self._write(records))

    def taken(self) -> int:
        """How many of the bytes written are safe: not still in a pipe, which may be closed."""
        written = self.written  # Read first, because another thread may be writing.
        waiting = array.array("i", [0])
        try:
            if stat.S_ISFIFO(self._mode):
                fcntl.ioctl(_FD, termios.FIONREAD, waiting)
            elif stat.S_ISREG(self._mode):
                os.fsync(_FD)
        except OSError as error:
            raise OutputError(error) from None
        return written - waiting[0]

    async def wait_until_taken(self) -> None:
        """Wait until all the output is safe. Raises `OutputError` if the reader leaves first."""
        hang_ups = select.poll()
        hang_ups.register(_FD, select.POLLERR)
        while True:
            gone = hang_ups.poll(0)
            if self.taken() >= self.written:
                return
            if gone:
                raise OutputError(OSError(errno.EPIPE, os.strerror(errno.EPIPE)))
            await trio.sleep(0.01)

    def end_torn_record(self) -> None:
        """If a crash left half a record in the file, end it so that it passes for no key."""
        if stat.S_ISREG(self._mode):
            with contextlib.suppress(OSError), open("/dev/stdout", "rb") as file:
                file.seek(-1, os.SEEK_END)
                if file.read() != self._terminator:
                    os.write(_FD, TORN + self._terminator)

    def _write(self, records: bytes) -> None:
        # A pipe takes up to PIPE_BUF bytes whole or not at all, so no kill cuts a record in two.
        piece = select.PIPE_BUF if stat.S_ISFIFO(self._mode) else len(records)
        start = 0
        while start < len(records):
            end = start + piece
            last_terminator = records.rfind(self._terminator, start, end)
            if last_terminator >= 0:
                end = last_terminator + 1
            try:
                count = os.write(_FD, records[start:end])
            except BlockingIOError:
                select.select([], [_FD], [])
                continue
            except OSError as error:
                raise OutputError(error) from None
            start += count
            self.written += count
