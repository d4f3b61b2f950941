"""Where a password comes from."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, Self, TypedDict

import attrs

from ffscan._errors import AccessError, ConfigError, Error

PASSWORD_VARIABLE = "FFSCAN_PASSWORD"
SENTINEL_PASSWORD_VARIABLE = "FFSCAN_SENTINEL_PASSWORD"


@attrs.frozen
class PasswordVariables:
    """The environment variables that hold one deployment's passwords."""

    servers: str
    sentinels: str


USUAL_VARIABLES = PasswordVariables(PASSWORD_VARIABLE, SENTINEL_PASSWORD_VARIABLE)


class CredentialProvider(Protocol):
    """What redis-py's credential providers offer: `(password,)` or `(username, password)`."""

    def get_credentials(self) -> tuple[str] | tuple[str, str]: ...


class Access(TypedDict, total=False):
    """What a URL cannot say. The first of the three password sources that is given wins."""

    credential_provider: CredentialProvider | None
    password_file: str | os.PathLike[str] | None
    password: str | None
    address_map: Mapping[str, str] | None


@attrs.frozen
class Credentials:
    """Who to log in as. A file or a provider is asked anew for each connection."""

    # In `redis://secret@host`, what stands for the user name was meant as a password.
    username: str | None = attrs.field(repr=False)
    password: bytes = attrs.field(repr=False)
    file: str | os.PathLike[str] | None
    provider: CredentialProvider | None = attrs.field(repr=False)
    are_for_sentinels: bool = False

    @classmethod
    def choose(
        cls,
        username: str | None,
        in_url: str | None,
        access: Access,
        variable: str = PASSWORD_VARIABLE,
    ) -> Self:
        """What `access` gives beats the URL, which beats the environment."""
        provider, file = access.get("credential_provider"), access.get("password_file")
        if provider is not None and not hasattr(provider, "get_credentials"):
            raise ConfigError("credential_provider must have a get_credentials method")
        given = access.get("password")
        if not isinstance(given, str | None):
            raise ConfigError("password must be text")
        in_environment = os.environ.get(variable, "") if given is None else ""
        password = encode(given or in_url or "") or os.fsencode(in_environment)
        if file:
            _read_password(file)
        return cls(username, password, file, provider)

    @classmethod
    def for_sentinels(cls, username: str | None, in_url: str | None, variable: str) -> Self:
        """The sentinels' own login. No source of the data servers' password feeds it."""
        in_environment = os.fsencode(os.environ.get(variable, ""))
        return cls(
            username, encode(in_url or "") or in_environment, None, None, are_for_sentinels=True
        )

    def get_credentials(self) -> tuple[bytes, ...]:
        """The arguments of AUTH, if any. Blocks: the provider or the file is asked every time."""
        try:
            if self.provider:
                return tuple(map(encode, self.provider.get_credentials()))
            password = _read_password(self.file) if self.file else self.password
            if self.username:
                return encode(self.username), password
            return (password,) if password else ()
        except Exception as error:
            # What a provider raises may hold the secret, so only ffscan's own words are shown.
            reason = error if isinstance(error, Error) else type(error).__name__
        raise AccessError(f"cannot get the credentials: {reason}")


def encode(secret: str | bytes) -> bytes:
    """What a server is sent. Bytes that are not UTF-8, which Python holds as escapes, come back."""
    if isinstance(secret, bytes):
        return secret
    with contextlib.suppress(UnicodeError):  # That error holds the secret.
        return secret.encode(errors="surrogateescape")
    raise ConfigError(
        "the user name or password is not valid Unicode; percent-encode its bytes in the URL"
    )


def _read(path: str) -> bytes:
    with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return encode(file.read(1 << 16).rstrip("\r\n"))


_read_pipe = functools.cache(_read)  # A pipe can be read once.


def _read_password(path: str | os.PathLike[str]) -> bytes:
    try:
        read = _read if Path(path).is_file() else _read_pipe
        password = read(os.fspath(path))
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", "not a path")
        raise ConfigError(f"cannot read password_file ({reason}); check its path") from None
    if not password:
        raise ConfigError("password_file is empty; write the password into it")
    return password
