"""Which key a member names."""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Self

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError

Target = str | bytes | Callable[[bytes, bytes], bytes | str | None]
"""A template, or a function of an index and a member. Its None says that no key is named."""
PLACEHOLDER = b"{member}"


def check_target(name: str, target: object) -> None:
    if _checks.is_async(target):
        raise ConfigError(f"{name} is called for every member, so it must be a plain function")
    is_template = isinstance(target, str | bytes) and PLACEHOLDER in _encoded(target)
    if not (is_template or callable(target)):
        raise ConfigError(
            f"{name} must contain {{member}}, which stands for each member, as in 'user:{{member}}'"
        )


def keys_by_template(template: Sequence[bytes], members: list[bytes]) -> list[bytes]:
    """`template` is the text around each `{member}`."""
    if list(template) == [b"", b""]:
        return members
    return [member.join(template) for member in members]


@attrs.frozen
class References:
    """Some members of one index, and the key that each of them names."""

    index: bytes
    type: str
    members: list[bytes] = attrs.field(repr=False)
    keys: list[bytes] = attrs.field(repr=False)
    template: Sequence[bytes] = ()
    """Empty if a function has named the keys."""
    weight: int = 0
    """About how many bytes a member takes, with its value."""

    @classmethod
    def of(cls, target: Target, index: bytes, type: str, members: list[bytes], weight: int) -> Self:
        if not callable(target):
            template = _encoded(target).split(PLACEHOLDER)
            return cls(index, type, members, keys_by_template(template, members), template, weight)
        named = {member: _checked(target(index, member)) for member in members}
        keys = {member: key for member, key in named.items() if key is not None}
        return cls(index, type, list(keys), list(keys.values()), (), weight)

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, span: slice) -> Self:
        members = self.members[span]
        return self if len(members) == len(self.members) else self._with(members, self.keys[span])

    def naming(self, keys: Container[bytes]) -> Self:
        """Those that name one of these keys."""
        return self._only(list(map(keys.__contains__, self.keys))) if keys else self._with([], [])

    def not_naming(self, keys: Container[bytes]) -> Self:
        return self._only([key not in keys for key in self.keys]) if keys else self

    def _only(self, mask: list[bool]) -> Self:
        members = list(itertools.compress(self.members, mask))
        keys = list(itertools.compress(self.keys, mask))
        return self._with(members, keys)

    def _with(self, members: list[bytes], keys: list[bytes]) -> Self:
        """Like `attrs.evolve`, which would take most of the time where indexes are small."""
        return type(self)(self.index, self.type, members, keys, self.template, self.weight)


def _checked(key: object) -> bytes | None:
    if key is not None and not isinstance(key, bytes | str):
        raise ConfigError(f"target must return a key's name or None, not {type(key).__name__}")
    return None if key is None else _encoded(key)


def _encoded(name: str | bytes) -> bytes:
    """As for a pattern, a byte that is no UTF-8 comes from the command line as a surrogate."""
    try:
        return name.encode(errors="surrogateescape") if isinstance(name, str) else name
    except UnicodeError:
        raise ConfigError("target has text that UTF-8 cannot spell; use bytes") from None
