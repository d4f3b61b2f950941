"""Every error that ffscan raises. Messages name the cause and the cure, and hold no secret.

Error
├── ConfigError             the caller's input is wrong
│   └── TokenError          a token, state or checkpoint does not fit
├── ServerError             the server refused one command
│   └── NodeError           the node is at fault, whatever the command
│       └── AccessError     credentials, certificate or ACL: waiting does not help
├── NoDataError             there is nothing to scan where data was expected
└── ScanError               a scan stopped; `state` resumes it
    ├── UncoveredSlotsError
    └── StallError
"""

from typing import TYPE_CHECKING, Any

from ffscan._text import printable

if TYPE_CHECKING:
    from ffscan.state import ScanState, SlotSet


class Error(Exception):
    """The base of all of ffscan's errors. Each can be pickled and copied with its fields."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the constructor with the message alone, which is not enough for all.
        return _restore, (type(self), self.args), self.__dict__


def _restore(kind: type[Error], args: tuple[Any, ...]) -> Error:
    return kind.__new__(kind, *args)


class ConfigError(Error, ValueError):
    """An argument, a URL or a config file is wrong."""


class TokenError(ConfigError):
    """A scan cannot be resumed from this token or state."""


class ServerError(Error):
    """A command failed.

    Attributes:
        code: The first word of the server's reply, such as `WRONGTYPE`. It is `UNREACHABLE` if the
            command was never sent, and `LOST` if no reply came.
        node: The address of the node, or "" if it is not known.
        words: The server's error reply, made safe to show, or "" if there was no such reply.
        may_have_run: Whether the command may have had an effect: its reply was lost or
            unreadable, or it is a script that failed after it had started.
        key: From `Client.pipeline`, the command's first key. Otherwise, or if it has none, None.
        position: From `Client.pipeline`, the command's index, counted from 0. Otherwise None.
    """

    key: bytes | None = None
    position: int | None = None

    def __init__(
        self,
        message: str,
        *,
        code: str = "",
        node: str = "",
        words: str = "",
        may_have_run: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.node = node
        self.words = words
        self.may_have_run = may_have_run or (code == "LOST" and not words)


class NodeError(ServerError):
    """A node is unreachable or cannot serve at present, whatever the command.

    Attributes:
        problem: The message without its cure, or "" if the message has no separate cure.
    """

    problem: str = ""


class AccessError(NodeError):
    """The server does not accept these credentials, or denies this user a command.

    Attributes:
        grant: The ACL rule that the user lacks, such as `+eval` or `~user:1`. It is `~` or `&`
            alone for a key or a channel whose name is not known, and "" if no rule is known.
    """

    grant: str = ""


class NoDataError(Error):
    """A scanner found none of the data that it works on."""


class ScanError(Error):
    """A scan stopped early. Resuming from `state` skips nothing that was not delivered.

    From `scan_members`, `state` is a `MemberState`. From `compare_keys`, it is like the
    `state` of its result.
    """

    def __init__(self, message: str, state: "ScanState") -> None:
        super().__init__(message)
        self.state = state


class UncoveredSlotsError(ScanError):
    """No reachable primary serves `slots`."""

    @property
    def slots(self) -> "SlotSet":
        return self.state.remaining


class StallError(ScanError):
    """The scan made no progress for as long as it was allowed to wait."""


def describe(error: BaseException) -> str:
    """One line about an error."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    try:
        text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    except Exception:  # A user's exception may have a broken __str__.
        text = type(error).__name__
    return printable(text[:600].removesuffix(": "))
