"""Auditing one partition: from `all_executions` to the indexes, and from each index back.

The way there finds entries that are missing or have a wrong score. It also keeps, for each index,
a digest of the entries that it found right. The way back finds entries that should not be there.
If an index's members have that same digest, it holds nothing else and no core is read again.
"""

import contextlib
from collections.abc import AsyncIterator, Collection, Mapping

import attrs
import trio

from ffscan._errors import NodeError, ServerError
from ffscan._flowfabric import rules
from ffscan._flowfabric.examine import Examiner
from ffscan._flowfabric.layout import ALL_EXECUTIONS, Command, lane_index
from ffscan._flowfabric.rules import Problem
from ffscan._flowfabric.screening import QuickLook
from ffscan._tasks import Throttle, for_each
from ffscan.state._replies import parse_page

_PAGE_SIZE = 400
_PAGES_PER_NODE = 4
"""Pages of one node whose cores are in memory at the same time."""
_FEW = 20
"""A page of no more members than this is cheap enough to need no turn."""
_LANES_AT_ONCE = 20
_SMALL_INDEX = 150
"""An index with up to so many members comes in one page."""
_SMALL_INDEXES_AT_ONCE = 20
_SUSPECTS_AT_ONCE = 20
_RETENTION_WAIT = 1.0
"""Seconds that retention gets to finish deleting an execution whose core is gone."""
_MAX_CORELESS = 5000
"""With so many ids that await a second look, they get it before more is read."""


@attrs.frozen(kw_only=True)
class AuditPosition:
    """How far the audit of one partition has got. It is the position that a visit records."""

    queue: tuple[bytes, ...] = (ALL_EXECUTIONS, *rules.DEADLINE_INDEXES)
    """The indexes still to be read. `cursor` is within the first."""
    cursor: str = "0"
    connection: str = ""
    """The connection, and with it the server process, that `cursor` came from."""
    lanes: frozenset[bytes] = frozenset()
    """The lanes whose indexes have been queued."""
    verified: Mapping[bytes, int] = attrs.field(factory=dict)
    """For each index, the digest of the entries that were found right from `all_executions`."""
    digest: int = 0
    """The digest of the first index's members up to `cursor`."""
    coreless: Mapping[bytes, tuple[bytes, ...]] = attrs.field(factory=dict)
    """Ids without a core that await a second look, with the indexes that they were seen in."""


def _digest(ids: Collection[bytes]) -> int:
    """Equal for equal sets, however they are split into pages. Hashes have 64 random bits."""
    return sum(map(hash, ids)) + len(ids)  # The count is for the empty id, which hashes to 0.


def _compare_digests(
    progress: AuditPosition, ids: list[bytes], cursor: str, connection: str
) -> AuditPosition:
    """Add a page to the first index's digest, and after its last page compare the two digests.

    If they differ, the index stays in the queue, and is read once more with its cores.
    """
    digest = progress.digest + _digest(ids)
    if cursor != "0":
        return attrs.evolve(progress, cursor=cursor, connection=connection, digest=digest)
    verified = dict(progress.verified)
    expected = verified.pop(progress.queue[0])
    queue = progress.queue[1:] if digest == expected else progress.queue
    return attrs.evolve(progress, queue=queue, cursor="0", digest=0, verified=verified)


class Audit:
    """The steps of one partition's audit. All that lasts between steps is in `AuditPosition`."""

    def __init__(self, examiner: Examiner, lanes: set[bytes]) -> None:
        """`lanes` is shared by all partitions, and grows with each lane that a core names."""
        self._examiner = examiner
        self._lanes = lanes
        self._ctx = examiner.ctx
        self._client = examiner.ctx.client
        self._keys = examiner.keys
        self._quick_look = QuickLook(self._client, examiner.keys, examiner.tenant)

    async def step(self, progress: AuditPosition) -> AuditPosition | None:
        """Do one bounded piece of work. Returns None when the partition is covered."""
        if len(progress.coreless) < _MAX_CORELESS:
            if progress.queue:
                return await self._read_page(progress)
            new_lanes = sorted(self._lanes - progress.lanes)
            if new_lanes:
                return await self._queue_lanes(progress, new_lanes[:_LANES_AT_ONCE])
        if not progress.coreless:
            return None
        with self._ctx.without_deadline():
            await trio.sleep(_RETENTION_WAIT)
            await self._examine(progress.coreless, waited=True)
        return attrs.evolve(progress, coreless={})

    async def check_listed(self, ids: list[bytes]) -> None:
        """Examine those of these executions that `all_executions` lacks."""
        unlisted = await self._quick_look.unlisted(ids)
        await self._examine(dict.fromkeys(unlisted, ()), waited=False)

    async def _queue_lanes(self, progress: AuditPosition, lanes: list[bytes]) -> AuditPosition:
        """Queue those indexes of these lanes that are neither empty nor plainly healthy."""
        indexes = [lane_index(lane, kind) for lane in lanes for kind in rules.LANE_KINDS]
        commands = [("ZCARD", self._keys.index(index)) for index in indexes]
        replies = await self._client.batch(commands, key=self._keys.tag)
        # A key of the wrong type has an error for its size. It is queued, and reported from there.
        sizes = dict(zip(indexes, replies.checked(NodeError), strict=True))
        filled = {index: size for index, size in sizes.items() if size}
        healthy = await self._small_and_healthy(filled, progress.verified)
        queue = tuple(index for index in filled if index not in healthy)
        return attrs.evolve(progress, queue=queue, lanes=progress.lanes.union(lanes))

    async def _small_and_healthy(
        self, sizes: Mapping[bytes, int], verified: Mapping[bytes, int]
    ) -> set[bytes]:
        """Most indexes are small and hold just what was verified. One round trip shows that."""
        small = [
            index
            for index, size in sizes.items()
            if isinstance(size, int) and size <= _SMALL_INDEX and index in verified
        ]
        del small[_SMALL_INDEXES_AT_ONCE:]
        commands = [self._page_command(index, "0") for index in small]
        healthy = set()
        async with self._turn(sum(sizes[index] for index in small)):
            pages = await self._client.batch(commands, key=self._keys.tag)
            for index, page in zip(small, pages.values, strict=True):
                cursor, members_and_scores = parse_page(page)
                if cursor == "0" and _digest(members_and_scores[::2]) == verified[index]:
                    healthy.add(index)
        return healthy

    async def _read_page(self, progress: AuditPosition) -> AuditPosition:
        """Read and check the next page of the first index in the queue."""
        index = progress.queue[0]
        is_set = index == ALL_EXECUTIONS
        command = self._page_command(index, progress.cursor)
        replies = await self._client.batch([command], key=self._keys.tag)
        (reply,) = replies.checked(NodeError)
        if isinstance(reply, ServerError) and reply.code == "WRONGTYPE":
            detail = "the key is not a set" if is_set else "the key is not a sorted set"
            self._examiner.report(None, Problem("unknown_state", index, detail))
            reply = [b"0", []]
        elif progress.cursor != "0" and replies.connection != progress.connection:
            # Another process accepts any cursor, and silently skips members.
            return attrs.evolve(progress, cursor="0", digest=0)

        cursor, items = parse_page(reply)
        ids = list(dict.fromkeys(items if is_set else items[::2]))
        if index in progress.verified:
            return _compare_digests(progress, ids, cursor, replies.connection)
        if ids:
            async with self._turn(len(ids)):
                progress = await self._check_page(progress, index, ids)
        queue = progress.queue[1:] if cursor == "0" else progress.queue
        return attrs.evolve(progress, queue=queue, cursor=cursor, connection=replies.connection)

    async def _check_page(
        self, progress: AuditPosition, index: bytes, ids: list[bytes]
    ) -> AuditPosition:
        """Take a quick look at `ids`, which are members of `index`, and examine the suspects."""
        verified = dict(progress.verified)
        if index == ALL_EXECUTIONS:
            page = await self._quick_look.check_entries(ids)
            self._lanes |= page.lanes
            self._ctx.record(checked=page.checked, foreign=page.foreign)
            suspects = page.suspects
            for name, members in page.verified.items():
                verified[name] = verified.get(name, 0) + _digest(members)
        else:
            suspects = await self._quick_look.check_members(index, ids)

        coreless = progress.coreless
        postponed = await self._examine(dict.fromkeys(suspects, (index,)), waited=False)
        if postponed:
            seen_in = {id: (*coreless.get(id, ()), index) for id in postponed}
            coreless = {**coreless, **seen_in}
        return attrs.evolve(progress, verified=verified, coreless=coreless)

    def _page_command(self, index: bytes, cursor: str) -> Command:
        name = "SSCAN" if index == ALL_EXECUTIONS else "ZSCAN"
        return name, self._keys.index(index), cursor, "COUNT", _PAGE_SIZE

    @contextlib.asynccontextmanager
    async def _turn(self, members: int) -> AsyncIterator[None]:
        """Wait until the node has room for another page. A few members need no turn.

        Waiting for a turn is not hanging, so the visit's deadline is held off.
        """
        with self._ctx.without_deadline():
            if members <= _FEW:
                yield
                return
            node = self._client.node_for(self._keys.tag)
            turns = self._ctx.shared(("turns", node), lambda: Throttle(_PAGES_PER_NODE))
            async with turns.take():
                yield

    async def _examine(
        self, suspects: Mapping[bytes, Collection[bytes]], *, waited: bool
    ) -> list[bytes]:
        """Examine suspects, each with the indexes it was seen in. Returns the postponed ones."""
        postponed = []

        async def examine(id: bytes) -> None:
            if not await self._examiner.examine(id, suspects[id], waited=waited):
                postponed.append(id)

        await for_each(sorted(suspects), examine, at_once=_SUSPECTS_AT_ONCE)
        return postponed
