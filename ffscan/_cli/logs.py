"""What goes to stderr. A record is one line, whatever a server or a key has put into it."""

import contextlib
import datetime
import json
import logging
import sys
import traceback

from ffscan._text import printable

log = logging.getLogger("ffscan")


def say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ffscan: {printable(line)}", file=sys.stderr, flush=True)


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, because a progress bar replaces it while it is shown."""

    def __init__(self, style: str) -> None:
        super().__init__()
        self._style = style

    def emit(self, record: logging.LogRecord) -> None:
        message, level = printable(record.getMessage()), record.levelname.lower()
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        stamp = time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if record.exc_info and (frames := traceback.extract_tb(record.exc_info[2])):
            message += printable(f" (at {frames[-1].filename}:{frames[-1].lineno})")
        if self._style == "json":
            scanner = getattr(record, "scanner", None)
            line = json.dumps(
                {"time": stamp, "level": level, "scanner": scanner, "message": message}
            )
        elif self._style == "text":
            line = f"{stamp} {level:7} {message}"
        else:
            line = f"ffscan: {'error: ' * (level == 'error')}{message}"
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr, flush=True)


def log_to_stderr(style: str = "plain") -> logging.Handler:
    """`style` is `plain` for one-off commands, and `text` or `json` for a service."""
    handler = _Stderr(style)
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False
    return handler
