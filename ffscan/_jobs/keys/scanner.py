"""A ready-made scanner that scans the whole keyspace on a schedule."""

from collections.abc import Callable, Iterable
from typing import ClassVar

import attrs

from ffscan import _checks
from ffscan._errors import ConfigError
from ffscan._jobs.cycle import scan_cycle
from ffscan._jobs.dry_run import DryRun
from ffscan._runner.again import Again
from ffscan._runner.context import ScanContext, check_interval
from ffscan._runner.handlers import call_handler
from ffscan._scan.driver import Page
from ffscan._scan.hints import check_excludes
from ffscan._scan.options import Options
from ffscan.state import ScanState
from ffscan.state._filter import Patterns


def _lasting(patterns: Patterns) -> Patterns:
    """Every cycle reads the patterns, and an iterator would give them only once."""
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, bytes | str)
    return tuple(patterns) if is_several else patterns  # type: ignore[arg-type]


@attrs.frozen(kw_only=True)
class KeyspaceScanner:
    """Scans every key that matches, and calls `handler(ctx, page)` for each page that has keys.

    `match`, `exclude`, `type`, `count` and `rate` are those of `scan`. A bad argument raises
    `ConfigError`. The handler is async, or a plain function, which runs in a thread.

    Delivery is at least once. If the handler raises, or takes longer than `handler_timeout`, the
    scan goes on with the other pages and the cycle is then reported as failed. The next cycle
    delivers those keys again. Slots that nobody serves fail the cycle too, after the keys of all
    others have been delivered. Cancelling the run cancels the handler. A handler that is
    blocked in a thread is left behind, and may then run beside the calls for later pages.

    A dry run calls no handler, so it is not clean if there are keys. It counts them all as
    `planned`, lists the first 1,000 of each cycle, and counts the rest as `unlisted` too.
    """

    name: str = _checks.field(_checks.text)
    handler: Callable[[ScanContext, Page], object] = _checks.field(_checks.handler)
    match: Patterns = attrs.field(default=None, converter=_lasting)
    exclude: Patterns = attrs.field(default=None, converter=_lasting)
    type: str | None = None
    count: int | None = None
    rate: float | None = None
    """The most SCAN calls per second on each node."""
    interval: float = _checks.field(check_interval, 60.0)
    handler_timeout: float = _checks.field(_checks.seconds, 30.0)

    partitions: ClassVar[int] = 1
    runs_on_trio: ClassVar[bool] = True
    supports_dry_run: ClassVar[bool] = True
    supported_backends: ClassVar[tuple[str, ...]] = ("redis",)
    quiet_outcomes: ClassVar[frozenset[str]] = frozenset({"keys", "error", "planned", "unlisted"})

    def __attrs_post_init__(self) -> None:
        # These two check the scan's arguments, so that a mistake shows before the run.
        start = ScanState.start(match=self.match, exclude=self.exclude, type=self.type)
        Options(count=self.count, rate=self.rate)
        check_excludes(start.filter.exclude, writes=True)  # The handler may write.

    async def scan_partition(self, ctx: ScanContext) -> None:
        """Make one scan. Then raise if it left slots out, or if the handler failed."""
        dry_run = DryRun(ctx, "handle")

        async def handle(page: Page) -> None:
            if ctx.dry_run:
                dry_run.plan(page.keys)
            elif page.keys:
                await self._handle(ctx, page)

        await scan_cycle(
            ctx,
            ScanState.start(match=self.match, exclude=self.exclude, type=self.type),
            Options(count=self.count, rate=self.rate),
            handle,
        )

    async def _handle(self, ctx: ScanContext, page: Page) -> None:
        try:
            if isinstance(await call_handler(self.handler, ctx, page, self.handler_timeout), Again):
                raise ConfigError(
                    "the handler returned ffscan.Again, which repeats only a DeadlineScanner's "
                    "timer; return nothing, and the next scan delivers these keys again"
                )
        except Exception:
            ctx.record(error=len(page.keys))
            raise
        ctx.record(keys=len(page.keys))
