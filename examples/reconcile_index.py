"""Reconcile an index with what its records say, while the application goes on writing.

python examples/reconcile_index.py redis://localhost:6379 [--repair] [--max-repairs N] [--dry-run]

The data is a shop's orders, in 8 partitions. In partition 3:

    order:{3}:ID    a hash, whose field `status` is "open" or something else
    open:{3}        a sorted set of the ids of the open orders

It finds open orders that the index lacks, and closed ones that it has. An id whose order is gone
needs no code, and is left to `ffscan prune`.

The application changes an order and its entry together, in one MULTI or script. The scanner
reads the two together as well, in one script, so it never sees half of a change. The listings
only say which ids to look at, and it does no harm if they are out of date.
"""

import argparse
import dataclasses
import sys

import trio

import ffscan
from ffscan.state import MemberState

PAGE_SIZE = 200

# Returns the kind of fault that one id has, or nil. With "repair", it also mends that fault.
COMPARE = """
local order, index, id, mode = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local is_open = redis.call('HGET', order, 'status') == 'open'
local is_listed = redis.call('ZSCORE', index, id) ~= false
if is_open == is_listed or redis.call('EXISTS', order) == 0 then
  return nil
end
if is_open then
  if mode == 'repair' then redis.call('ZADD', index, 0, id) end
  return 'open_but_unlisted'
end
if mode == 'repair' then redis.call('ZREM', index, id) end
return 'listed_but_closed'
"""


def order_prefix(partition: int) -> bytes:
    return b"order:{%d}:" % partition


def index_key(partition: int) -> bytes:
    return b"open:{%d}" % partition


def keys_of(partition: int, order_id: bytes) -> list[bytes]:
    return [order_prefix(partition) + order_id, index_key(partition)]


@dataclasses.dataclass
class Cycle:
    """What all partitions have in common during one cycle."""

    repairs_left: int
    reported: set[tuple[int, bytes]] = dataclasses.field(default_factory=set)
    """Both listings can name an id, and a scan can repeat a key. Each is reported once."""


@dataclasses.dataclass
class OpenOrders:
    repair: bool = False
    max_repairs: int = 100
    """For each cycle, in all partitions together. It limits the harm of a wrong rule."""

    name = "open_orders"
    interval = 60.0
    partitions = 8
    supported_backends = ("redis",)
    supports_dry_run = True
    quiet_outcomes = frozenset({"compared", "capped"})  # They are no reason for a log line.

    async def scan_partition(self, ctx: ffscan.ScanContext) -> None:
        # The position says where to go on, if the last visit ran out of time: a scan's state
        # while the orders are being listed, and then the state of the walk through the index.
        if not isinstance(ctx.position, MemberState):
            await self.walk_orders(ctx)
        await self.walk_index(ctx)
        ctx.record(position=None)  # The next cycle starts afresh.

    async def walk_orders(self, ctx: ffscan.ScanContext) -> None:
        prefix = order_prefix(ctx.partition)
        scan = ffscan.scan(ctx.client, match=prefix + b"*", count=PAGE_SIZE, resume=ctx.position)
        async with scan as pages:
            async for page in pages:
                await self.compare(ctx, [key.removeprefix(prefix) for key in page.keys])
                ctx.record(position=page.state)

    async def walk_index(self, ctx: ffscan.ScanContext) -> None:
        index = index_key(ctx.partition)
        resume = ctx.position if isinstance(ctx.position, MemberState) else None
        async with ffscan.scan_members(ctx.client, index, count=PAGE_SIZE, resume=resume) as pages:
            async for page in pages:
                await self.compare(ctx, page.members)
                ctx.record(position=page.state)

    async def compare(self, ctx: ffscan.ScanContext, ids: list[bytes]) -> None:
        calls = [(keys_of(ctx.partition, order_id), [order_id, "look"]) for order_id in ids]
        kinds = await ctx.client.eval_many(COMPARE, calls, repeatable=True)
        for order_id, kind in zip(ids, kinds, strict=True):
            if isinstance(kind, Exception):
                raise kind  # The partition is then reported as failed, and not as clean.
            if kind is not None:
                await self.handle_fault(ctx, order_id, kind)
        ctx.record(compared=len(ids))

    async def handle_fault(self, ctx: ffscan.ScanContext, order_id: bytes, kind: bytes) -> None:
        cycle = await ctx.once_per_cycle("cycle", lambda: Cycle(self.max_repairs))
        if (ctx.partition, order_id) in cycle.reported:
            return
        cycle.reported.add((ctx.partition, order_id))

        if not self.repair:
            report(ctx, order_id, kind)
            return
        if cycle.repairs_left <= 0:
            report(ctx, order_id, kind)
            ctx.record(capped=1)
            return
        cycle.repairs_left -= 1  # Before the await, during which other partitions run.

        if ctx.dry_run:
            report(ctx, order_id, kind)
            step = ffscan.Planned(partition=ctx.partition, action="repair", target=order_id)
            ctx.record(ffscan.ScanResult(planned=[step]))
            return
        # The visit's deadline must not fall between a repair and its report.
        with ctx.without_deadline():
            keys = keys_of(ctx.partition, order_id)
            mended = await ctx.client.eval(COMPARE, keys, [order_id, "repair"])
            if mended is None:
                cycle.repairs_left += 1  # The application has put it right in the meantime.
            else:
                report(ctx, order_id, mended, repaired=True)


def report(ctx: ffscan.ScanContext, order_id: bytes, kind: bytes, repaired: bool = False) -> None:
    order_key = order_prefix(ctx.partition) + order_id
    finding = ffscan.Finding(
        kind=kind.decode(),
        partition=ctx.partition,
        key=order_key.decode(errors="backslashreplace"),
        repaired=repaired,
    )
    ctx.record(ffscan.ScanResult(findings=[finding]))


def main() -> int:
    parser = argparse.ArgumentParser(description="Reconcile the index of open orders.")
    parser.add_argument("url")
    parser.add_argument("--repair", action="store_true")
    parser.add_argument("--max-repairs", type=int, default=OpenOrders.max_repairs)
    parser.add_argument("--dry-run", action="store_true", help="say what --repair would do")
    arguments = parser.parse_args()

    scanner = OpenOrders(arguments.repair or arguments.dry_run, arguments.max_repairs)
    cfg = ffscan.Config(arguments.url, scanners=[scanner], cycles=1, dry_run=arguments.dry_run)
    summary = trio.run(ffscan.run_scanners, cfg)
    for finding in summary.findings:
        print(finding.kind, repr(finding.key), "repaired" if finding.repaired else "found")
    for step in summary.planned:
        print("would", step.action, step.target)
    for partition, error in summary[scanner.name].errors.items():
        print(f"partition {partition} was not covered: {error}", file=sys.stderr)
    if not summary.complete:
        return 1
    return 0 if summary.clean else 3


if __name__ == "__main__":
    sys.exit(main())
