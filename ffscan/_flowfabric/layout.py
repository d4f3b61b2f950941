"""FlowFabric's key names, and finding out which layout a deployment uses."""

import contextlib
import functools
import re

import attrs

from ffscan._errors import ConfigError, Error, NoDataError, NodeError, ServerError
from ffscan._io.client import Client
from ffscan._runner.context import MAX_PARTITIONS
from ffscan._tasks import open_nursery
from ffscan._text import log, printable

DEFAULT_PARTITIONS = 256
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
        return _UUID.fullmatch(id.removeprefix(self.tag + b":")) is not None


@attrs.frozen
class Layout:
    prefix: str
    """`fp`, or `p` in the old layout."""
    partitions: int

    def keys(self, partition: int) -> Keys:
        return Keys(f"{{{self.prefix}:{partition}}}".encode())


async def find_layout(client: Client, partitions: int | None, prefix: str | None) -> Layout:
    """Learn what was not given. Raises `NoDataError` if there is no sign of FlowFabric."""
    try:
        declared = await declared_layout(client)
    except NodeError as error:
        if not partitions:
            message = f"cannot read {CONFIG_KEY.decode()}: {error}, or set partitions"
            raise type(error)(message, code=error.code, node=error.node) from None
        declared = None
    if declared and partitions and partitions < declared.partitions:
        raise ConfigError(
            f"partitions is {partitions}, but the deployment has {declared.partitions}, and the "
            "rest would go unscanned; leave it out, or split the work with shard"
        )
    count = partitions or (declared.partitions if declared else DEFAULT_PARTITIONS)
    candidates = [Layout(each, count) for each in ([prefix] if prefix else ["fp", "p"])]
    if declared and prefix in (None, declared.prefix):
        return await _confirm(client, Layout(declared.prefix, count), candidates)
    match await _in_use(client, candidates):
        case [layout]:
            return layout
        case []:
            tags = " or ".join(f"{{{each.prefix}:N}}" for each in candidates)
            raise NoDataError(
                f"found no FlowFabric data (no partition index under {tags}); "
                "check the URL, its database number and tag_prefix"
            )
    raise ConfigError("there is data under both {fp:N} and {p:N}; choose with tag_prefix")


async def declared_layout(client: Client) -> Layout | None:
    """What the FlowFabric server wrote down on its first start, if it did."""
    fields = "num_execution_partitions", "num_flow_partitions"
    try:
        old, new = await client.execute("HMGET", CONFIG_KEY, *fields)
    except ServerError as error:
        if error.code != "WRONGTYPE":
            raise
        old, new = None, b"no hash"
    if not (count := old or new):
        return None
    if not count.isdigit() or len(count) > 9 or not 0 < int(count) <= MAX_PARTITIONS:
        raise Error(
            f"{CONFIG_KEY.decode()} gives {printable(count[:40])!r} as the partition count; "
            f"correct it to a number from 1 to {MAX_PARTITIONS:,}"
        )
    return Layout("p" if old else "fp", int(count))


async def _confirm(client: Client, declared: Layout, candidates: list[Layout]) -> Layout:
    """A deployment that has declared itself may be empty, but its data must not lie elsewhere."""
    with contextlib.suppress(NodeError):  # The partitions will report that.
        if await _in_use(client, [declared]):
            return declared
        if other := await _in_use(client, [each for each in candidates if each != declared]):
            raise ConfigError(
                f"{CONFIG_KEY.decode()} is that of the layout {{{declared.prefix}:N}}, but the "
                f"data lies under {{{other[0].prefix}:N}}; choose with tag_prefix"
            )
        log.warning("FlowFabric is set up here, but no partition lists an execution")
    return declared


async def _in_use(client: Client, candidates: list[Layout]) -> list[Layout]:
    found: set[Layout] = set()
    errors: list[Exception] = []

    async def probe(layout: Layout, keys: Keys) -> None:
        commands = [("EXISTS", keys.index(name)) for name in (ALL_EXECUTIONS, SUSPENSION_TIMEOUT)]
        values = (await client._router.send(keys.tag, commands)).values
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
