"""What one server says of itself in INFO, and what follows from that for a job."""

import functools
import re
from collections.abc import Mapping
from typing import Self

import attrs

from ffscan._text import printable

_LEAST_ROOM = 1 << 20
"""Bytes. With less to spare, the buffers of a few clients are enough to fill a server."""


@attrs.frozen
class Vitals:
    """The fields of one reply to INFO. A field that the server left out reads as "" or 0."""

    address: str
    fields: Mapping[str, str] = attrs.field(repr=False)

    @classmethod
    def parse(cls, address: str, info: bytes) -> Self:
        lines = info.decode(errors="replace").splitlines()
        return cls(address, dict(line.split(":", 1) for line in lines if ":" in line))

    def text(self, name: str) -> str:
        return printable(self.fields.get(name, ""))

    def number(self, name: str) -> int:
        return _whole(self.text(name))

    def table(self, names: str) -> dict[str, dict[str, str]]:
        """The fields whose names fit a regular expression, each with its `name=value` pairs."""
        return {
            name: dict(re.findall("([^,=]+)=([^,]*)", self.text(name)))
            for name in self.fields
            if re.fullmatch(names, name)
        }

    @property
    def policy(self) -> str:
        return self.text("maxmemory_policy")

    @property
    def stream(self) -> str:
        """The id of its replication stream. A restart or a promotion begins a new one."""
        return self.text("master_replid")

    @property
    def is_replica(self) -> bool:
        return self.text("role") == "slave"

    @property
    def replica_offsets(self) -> dict[str, int]:
        """How much of the stream each connected replica has confirmed, by its address."""
        rows = self.table("slave[0-9]{1,9}").values()
        return {f"{row.get('ip')}:{row.get('port')}": _whole(row.get("offset", "")) for row in rows}

    @functools.cached_property
    def _dbs(self) -> dict[int, dict[str, str]]:
        return {int(name[2:]): row for name, row in self.table("db[0-9]{1,9}").items()}

    @property
    def keys_by_db(self) -> dict[int, int]:
        return {db: _whole(row.get("keys", "")) for db, row in self._dbs.items()}

    def hashes_with_field_ttls(self, db: int) -> int | None:
        """None if the server has no such TTLs, or no key in that database."""
        row = self._dbs.get(db, {})
        count = row.get("subexpiry") or row.get("keys_with_volatile_items")
        return None if count is None else _whole(count)

    @property
    def evicts_keys_with_ttls(self) -> bool:
        """Whether it is a key's TTL that allows the server to evict it."""
        return self.policy.startswith("volatile-") and self.number("maxmemory") > 0

    @property
    def is_full(self) -> bool:
        """Whether it has less than a tenth of its `maxmemory` to spare."""
        limit = self.number("maxmemory")
        used = self.number("used_memory") - self.number("mem_not_counted_for_evict")
        return limit > 0 and limit - used < max(_LEAST_ROOM, limit / 10)


def _whole(text: str) -> int:
    return int(text) if re.fullmatch("-?[0-9]{1,20}", text) else 0
