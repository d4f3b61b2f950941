"""Which key a member names."""

from collections.abc import Callable

from ffscan._errors import ConfigError
from ffscan._io.guard import to_bytes

Target = str | bytes | Callable[[bytes, bytes], bytes | str | None]
"""A template, or a function of an index and a member. Its None says that no key is named."""
PLACEHOLDER = b"{member}"


def check_target(name: str, target: object) -> None:
    if callable(target):
        return
    if not isinstance(target, str | bytes) or PLACEHOLDER not in to_bytes(target):
        raise ConfigError(
            f"{name} must contain {{member}}, which stands for each member, as in 'cache:{{member}}'"
        )
