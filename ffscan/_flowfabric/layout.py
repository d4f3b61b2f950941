"""FlowFabric's key names, and finding out which layout a deployment uses."""

import contextlib
import copy
import functools
import re
from collections.abc import Sequence

import attrs

from ffscan import _checks
from ffscan._errors import AccessError, ConfigError, Error, NoDataError, NodeError, ServerError
from ffscan._flowfabric.postgres import schema
from ffscan._flowfabric.site import Site
from ffscan._io.client import Client
from ffscan._tasks import open_nursery
from ffscan._text import log, printable

Command = Sequence[bytes | str | int | float]

WHOLE = -1
"""The partition number of the work that belongs to no partition."""
DEFAULT_PARTITIONS = 256
MAX_PARTITIONS = 16_384
DEFAULT_LANE = b"default"
CONFIG_KEY = b"ff:config:partitions"
LANES_KEY = b"ff:idx:lanes"

# An index is named by what follows the partition's tag in its key.
ALL_EXECUTIONS = b"all_executions"
SUSPENSION_TIMEOUT = b"suspension_timeout"
LEASE_EXPIRY = b"lease_expiry"

_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


@functools.lru_cache(maxsize=4096)
def lane_index(lane: bytes, kind: bytes) -> bytes:
    """The name of one of a lane's indexes, such as `eligible`."""
    return b"lane:%s:%s" % (lane, kind)


@attrs.frozen
class Keys:
    """The keys of one partition, which all lie in the slot of `tag`."""

    tag: bytes

    def index(self, name: bytes) -> bytes:
        return b"ff:idx:%s:%s" % (self.tag, name)

    def execution(self, id: bytes, part: bytes) -> bytes:
        return b"ff:exec:%s:%s:%s" % (self.tag, id, part)

    def core(self, id: bytes) -> bytes:
        return b"ff:exec:%s:%s:core" % (self.tag, id)

    def suspension(self, id: bytes) -> bytes:
        return self.execution(id, b"suspension:current")

    def tags(self, id: bytes) -> bytes:
        return self.execution(id, b"tags")

    def waitpoint(self, waitpoint: bytes) -> tuple[bytes, bytes]:
        """The waitpoint's hash, and that of its condition."""
        key = b"ff:wp:%s:%s" % (self.tag, waitpoint)
        return key, key + b":condition"

    def attempt(self, id: bytes, number: bytes) -> tuple[bytes, bytes]:
        """The attempt's hash, and that of its output stream."""
        name = b"%s:%s:%s" % (self.tag, id, number)
        return b"ff:attempt:" + name, b"ff:stream:%s:meta" % name

    def is_well_formed(self, id: bytes) -> bool:
        """Whether `id` is a UUID, alone or after this partition's tag."""
        return _UUID.fullmatch(id.removeprefix(self.tag + b":")) is not None


@attrs.frozen
class Layout:
    """How a deployment names its partitions, and how many it has."""

    prefix: str
    """`fp`, or `p` in the old layout."""
    partitions: int

    def keys(self, partition: int) -> Keys:
        return Keys(f"{{{self.prefix}:{partition}}}".encode())


async def default_partitions(site: Site) -> int:
    """The count for a scanner that has none: the configured one, else FlowFabric's, else 256.

    On PostgreSQL this also checks that FlowFabric's tables are there.
    """
    if site.backend == "postgres":
        return await _count_in_tables(site)
    if site.partitions:
        return site.partitions
    try:
        declared = await _declared_layout(site.client)
    except AccessError as error:
        raise _reworded(error, f"{error}, or set partitions") from None
    return declared.partitions if declared else DEFAULT_PARTITIONS


async def find_layout(client: Client, partitions: int | None, prefix: str | None) -> Layout:
    """Learn from the server whichever of `partitions` and `prefix` is None.

    Raises `NoDataError` if there is no sign of FlowFabric, and `ConfigError` if its data would be
    missed with what was given.
    """
    try:
        declared = await _declared_layout(client)
    except NodeError as error:
        if not partitions:
            message = f"cannot read {CONFIG_KEY.decode()}: {error}, or set partitions"
            raise _reworded(error, message) from None
        declared = None
    if declared and partitions and partitions < declared.partitions:
        raise ConfigError(
            f"partitions is {partitions}, but the deployment has {declared.partitions}, and the "
            "rest would go unscanned; leave it out, or split the work with shard"
        )
    if not partitions:
        partitions = declared.partitions if declared else DEFAULT_PARTITIONS
    prefixes = [prefix] if prefix else ["fp", "p"]
    candidates = [Layout(each, partitions) for each in prefixes]
    if declared and prefix in (None, declared.prefix):
        return await _confirm(client, Layout(declared.prefix, partitions), candidates)

    in_use = await _in_use(client, candidates)
    if len(in_use) > 1:
        raise ConfigError("there is data under both {fp:N} and {p:N}; choose with tag_prefix")
    if not in_use:
        tags = " or ".join(f"{{{each}:N}}" for each in prefixes)
        raise NoDataError(
            f"found no FlowFabric data (no partition index under {tags}); "
            "check the URL, its database number and tag_prefix"
        )
    return in_use[0]


async def _count_in_tables(site: Site) -> int:
    columns = await schema.require_tables(site.database)
    if site.partitions:
        return site.partitions
    declared = await schema.declared_partitions(site.database, columns)
    # FlowFabric's server takes its count from its own settings, so the rows have a say too.
    highest = await schema.highest_partition(site.database)
    count = max(declared or DEFAULT_PARTITIONS, highest + 1)
    _checks.whole(1, MAX_PARTITIONS)("the database's partition count", count)
    return count


def _reworded(error: NodeError, message: str) -> NodeError:
    """The same error, with all its fields, under another message."""
    reworded = copy.copy(error)
    reworded.args = (message,)
    return reworded


async def _declared_layout(client: Client) -> Layout | None:
    """What the FlowFabric server wrote down on its first start, if it did."""
    fields = "num_execution_partitions", "num_flow_partitions"
    try:
        in_old_layout, in_new_layout = await client.execute("HMGET", CONFIG_KEY, *fields)
    except ServerError as error:
        if error.code != "WRONGTYPE":
            raise
        raise _bad_count(b"no hash") from None
    count = in_old_layout or in_new_layout
    if not count:
        return None
    if not count.isdigit() or len(count) > 9 or not 0 < int(count) <= MAX_PARTITIONS:
        raise _bad_count(count)
    return Layout("p" if in_old_layout else "fp", int(count))


def _bad_count(count: bytes) -> Error:
    return Error(
        f"{CONFIG_KEY.decode()} gives {printable(count[:40])!r} as the partition count; "
        f"correct it to a number from 1 to {MAX_PARTITIONS:,}"
    )


async def _confirm(client: Client, declared: Layout, candidates: list[Layout]) -> Layout:
    """A deployment that has declared itself may be empty, but its data must not lie elsewhere."""
    with contextlib.suppress(NodeError):  # The partitions will report that.
        if await _in_use(client, [declared]):
            return declared
        other = await _in_use(client, [each for each in candidates if each != declared])
        if other:
            raise ConfigError(
                f"{CONFIG_KEY.decode()} is that of the layout {{{declared.prefix}:N}}, but the "
                f"data lies under {{{other[0].prefix}:N}}; choose with tag_prefix"
            )
        log.warning("FlowFabric is set up here, but no partition lists an execution")
    return declared


async def _in_use(client: Client, candidates: list[Layout]) -> list[Layout]:
    """Those of the layouts in which some partition has an index."""
    found: set[Layout] = set()
    errors: list[Exception] = []

    async def probe(layout: Layout, keys: Keys) -> None:
        commands = [("EXISTS", keys.index(name)) for name in (ALL_EXECUTIONS, SUSPENSION_TIMEOUT)]
        values = (await client.batch(commands, key=keys.tag)).values
        errors.extend(value for value in values if isinstance(value, Exception))
        if 1 in values:
            found.add(layout)
            if len(found) == len(candidates):
                nursery.cancel_scope.cancel()

    async with open_nursery() as nursery:
        for layout in candidates:
            for partition in range(layout.partitions):
                nursery.start_soon(probe, layout, layout.keys(partition))
    if errors and not found:
        raise errors[0]
    return list(found)
