"""The claims that this process holds in one sorted set: taking, running and renewing them.

lease.lua holds the protocol, and claims.py decides how each claim ends. A visit takes claims, each
handler has a task, and while there are any, one more task renews and settles them.
"""

import math
import random
import secrets

import attrs
import trio

from ffscan._deadlines.claims import PAUSE, Claim, Ending, LeaseTerms, Settlement, arrears, settle
from ffscan._deadlines.courier import Courier, report_error
from ffscan._deadlines.lease_store import NOT_OWNER, LeaseStore
from ffscan._deadlines.workers import DueItem, Workers
from ffscan._errors import ServerError
from ffscan._runner.context import ScanContext
from ffscan._runner.handlers import Result
from ffscan._tasks import back_off

_LOOKS_PER_NODE = 256
"""At once. While a node does not know the script, each look carries a copy of it."""
_SILENCE = 0.5
"""Seconds for which places are kept, at first, while a node does not answer."""
_AT_A_GUESS = 16
"""How many members an extra visit claims before it knows how many are due."""
_UNWIND = 0.25
_CLEAN_UP = 0.45
"""Seconds after the grace by which handlers should have ended, and claims been released."""
_LOST = (
    "its lease was lost while its handler ran; keep async handlers from blocking, and set a lease "
    "that outlasts pauses and failovers"
)


@attrs.define
class _Held:
    """The members that this process answers for."""

    running: dict[Claim, trio.CancelScope] = attrs.field(factory=dict)
    """Each scope's deadline is the time until which the lease is trusted."""
    overstaying: dict[Claim, Settlement] = attrs.field(factory=dict)
    """Handlers that have timed out and still run. Their failures are sent once they end."""
    lost: set[bytes] = attrs.field(factory=set)
    """Members whose lease was lost. The server does not know that they are stuck."""
    renew_at: float = math.inf


class LeaseHolder:
    """One partition of a `DeadlineScanner`."""

    def __init__(self, ctx: ScanContext, key: bytes, terms: LeaseTerms, workers: Workers) -> None:
        self._ctx = ctx
        self._terms = terms
        self._workers = workers
        self._store = LeaseStore(
            ctx.client,
            key,
            unit_ms=terms.unit_ms,
            lease=terms.lease,
            max_attempts=terms.max_attempts,
        )
        self._courier = Courier(ctx, self._store, terms.name)
        self._held = _Held()
        self._looked_in = 0
        """The latest cycle in which the set was looked over to its end."""
        self._is_claiming = False
        self._has_keeper = False
        self._is_in_trouble = False
        """Whether the server has lately failed to confirm a renewal or a settlement."""
        self._sending = trio.Lock()
        self._news = trio.lowlevel.ParkingLot()
        """Where the keeper and the visit wait for a handler to end."""

    async def visit(self) -> None:
        """Claim what is due and start its handlers, which outlive the visit."""
        ctx, store, held = self._ctx, self._store, self._held
        held.lost = {member for member in held.lost if self._still_runs(member)}
        if self._is_behind or held.overstaying:
            await self._send()
        # An extra visit is there to meet a deadline, and looking first would make it late.
        is_extra = self._looked_in == ctx.cycle and self._workers.is_ready and not self._is_behind
        places = min(_AT_A_GUESS, self._terms.batch - len(held.running)) if is_extra else 0
        if not places:
            await self._look()
        # Waiting for a place is no sign of a hung visit, and each command has its own time limit.
        with ctx.without_deadline():
            try:
                if not places or await self._claim(places, math.inf):
                    await self._claim_what_is_due()
            finally:
                self._is_claiming = False
                self._news.unpark_all()
        if store.standing is None:
            ctx.wake_in(0)
        elif store.standing.next_score is not None:
            # The server's clock is read in whole milliseconds.
            wait_ms = store.standing.next_score * self._terms.unit_ms - store.standing.now_ms
            ctx.wake_in(math.ceil(min(wait_ms, 1e15)) / 1000)
        if held.running or held.overstaying:
            # A run waits for its tasks, and a thread may never end. So visits mind those that
            # overstay, whenever there is no other reason to have a keeper.
            ctx.wake_in(self._minding_interval)

    @property
    def _is_behind(self) -> bool:
        """Whether something must reach the server before anything new is claimed."""
        return self._is_in_trouble or bool(self._courier.unanswered)

    @property
    def _minding_interval(self) -> float:
        return min(self._terms.lease / 6, PAUSE)

    def _still_runs(self, member: bytes) -> bool:
        return (self._store.key, member) in self._workers.running

    async def _look(self) -> None:
        ctx = self._ctx
        node = ctx.client.node_for(self._store.key)
        async with ctx.shared((LeaseStore, node), lambda: trio.Semaphore(_LOOKS_PER_NODE)):
            if await self._store.look():
                ctx.wake_in(0)
            else:
                self._looked_in = ctx.cycle
        self._report()

    async def _claim_what_is_due(self) -> None:
        """What is filed or falls due meanwhile is left to the next visit, so that this one ends."""
        store, running = self._store, self._held.running
        cutoff_ms = store.now_ms
        left = store.standing.due if store.standing else 0
        while (standing := store.standing) and standing.oldest_score is not None:
            if left <= 0 or standing.oldest_score > cutoff_ms / self._terms.unit_ms:
                self._ctx.wake_in(0)
                return
            while len(running) >= self._terms.batch:
                await self._news.park()
            taken = await self._claim(
                min(self._terms.batch - len(running), standing.due), cutoff_ms
            )
            if not taken:
                return
            left -= taken

    async def _claim(self, wanted: int, cutoff_ms: float) -> int:
        """Wait for places, and fill them. Returns how many, or 0 if no more members are due."""
        self._is_claiming = True
        self._start_keeper()
        patience = _SILENCE
        while True:
            places = await self._workers.reserve(wanted)
            if self._is_behind:
                self._workers.unreserve(places)
            else:
                # While this node is silent, other partitions get the places.
                with trio.move_on_after(patience):
                    return places if await self._fill(places, cutoff_ms) == places else 0
                patience *= 2
            await self._send()

    async def _fill(self, places: int, cutoff_ms: float) -> int:
        """Fill places that are reserved, and give back the rest. Returns how many were due."""
        ctx, terms, held = self._ctx, self._terms, self._held
        token = secrets.token_hex(8).encode()
        sent_at = trio.current_time()
        scope = trio.CancelScope(deadline=terms.trusted_until(sent_at))
        items: dict[Claim, DueItem] = {}
        try:
            claims, buried = await self._courier.claim(token, places, cutoff_ms)
            is_too_late = trio.current_time() >= scope.deadline
            for member, score, attempt in claims:
                claim = Claim(member, token, attempt)
                if is_too_late or self._still_runs(member):
                    self._post(Settlement(claim.release(0 if is_too_late else PAUSE)))
                else:
                    items[claim] = DueItem(self._store.key, member, score, attempt)
                    held.running[claim] = scope
                    held.lost.discard(member)
        finally:
            self._workers.unreserve(places - len(items))
        if items:
            ctx.start_task(self._handle_all, items, scope)
        held.renew_at = min(held.renew_at, terms.renew_at(sent_at))
        self._report()
        self._news.unpark_all()
        return len(claims) + buried

    async def _handle_all(self, items: dict[Claim, DueItem], scope: trio.CancelScope) -> None:
        """What was claimed together is renewed together, and is lost together in a failover."""
        claims = {claim.member: claim for claim in items}

        def on_result(item: DueItem, result: Result) -> None:
            self._finish(claims[item.member], "" if result is None else result)

        def on_cancel(item: DueItem) -> None:
            self._finish(claims[item.member], None)

        if self._ctx.stopping or trio.current_time() >= scope.deadline:
            for claim in items:
                self._finish(claim, None)
            return
        with scope:
            await self._workers.call(self._ctx, items.values(), on_result, on_cancel)

    def _finish(self, claim: Claim, ending: Ending) -> None:
        self._workers.release(1)
        scope = self._held.running.pop(claim)
        if trio.current_time() < scope.deadline:
            self._conclude(claim, ending)
        else:
            self._lose(claim)
        if self._news:
            self._news.unpark_all()

    def _conclude(self, claim: Claim, ending: Ending) -> None:
        still_runs = self._still_runs(claim.member)
        backoff, jitter = self._terms.backoff, random.random()
        settlement = settle(claim, ending, still_runs=still_runs, backoff=backoff, jitter=jitter)
        if settlement.fault:
            self._ctx.start_task(report_error, settlement.fault)
        if settlement.error is not None:
            self._ctx.record(error=1)
            if still_runs:  # It keeps its lease, so that it does not run elsewhere as well.
                self._held.overstaying[claim] = settlement
                self._report()
                return
        self._post(settlement)

    def _lose(self, claim: Claim) -> None:
        """Whatever the handler did no longer counts. If the node is to blame, nor does the try."""
        self._ctx.record(lease_lost=1)
        self._held.lost.add(claim.member)
        if self._is_in_trouble or self._sending.locked():
            self._is_in_trouble = True
            self._post(Settlement(claim.release(0)))
        elif not self._held.running:
            self._report()  # No settlement is to come that would report it.

    def _post(self, settlement: Settlement) -> None:
        self._courier.unsent.append(settlement)

    def _report(self) -> None:
        """Tell the runner the backlog, as of the server's latest reply."""
        ctx, standing = self._ctx, self._store.standing
        if standing is None:
            return
        errors = dict.fromkeys(self._held.lost, _LOST)
        errors |= {claim.member: each.error or "" for claim, each in self._held.overstaying.items()}
        total, overdue, stuck, count = arrears(standing, errors, self._terms.unit_ms, ctx.partition)
        if total:
            ctx.report_backlog(
                total, overdue=overdue, stuck=stuck, stuck_count=count, dead=standing.dead
            )
        else:
            ctx.report_backlog(0, dead=standing.dead)

    def _start_keeper(self) -> None:
        if not self._has_keeper:
            self._has_keeper = True
            self._ctx.start_task(self._keep)

    async def _keep(self) -> None:
        try:
            await self._keep_until_idle()
        except trio.Cancelled:
            # The grace is over, and the handlers are being cancelled. Release their claims.
            with trio.move_on_after(_CLEAN_UP, shield=True):
                with trio.move_on_after(_UNWIND):
                    while self._held.running:
                        await self._news.park()
                await self._send()
            raise
        finally:
            self._has_keeper = False

    async def _keep_until_idle(self) -> None:
        """What an outage leaves unsent after a whole lease is left to the next visit."""
        held, courier, lease = self._held, self._courier, self._terms.lease
        misses = 0
        give_up_at = math.inf
        while True:
            has_mail = courier.unsent or courier.unanswered
            # A run with `cycles` makes no visits while it waits for other partitions' handlers.
            is_needed = (
                held.running or self._is_claiming or (held.overstaying and self._workers.busy)
            )
            if not is_needed and (not has_mail or trio.current_time() >= give_up_at):
                return
            if not has_mail and trio.current_time() < held.renew_at:
                mind_in = self._minding_interval if held.overstaying else math.inf
                with trio.move_on_at(min(held.renew_at, trio.current_time() + mind_in)) as wait:
                    await self._news.park()
                if not wait.cancelled_caught:
                    continue
            try:
                await self._send()
            except ServerError as error:
                self._ctx.start_task(report_error, error)
                give_up_at = min(give_up_at, trio.current_time() + lease)
                misses += 1
                await trio.sleep(min(back_off(misses), lease / 10))
            else:
                misses = 0
                give_up_at = math.inf

    async def _send(self) -> None:
        """Send the renewals that are due, and every settlement. What fails is kept for later."""
        held = self._held
        async with self._sending:
            for claim in [each for each in held.overstaying if not self._still_runs(each.member)]:
                self._post(held.overstaying.pop(claim))
            try:
                if trio.current_time() >= held.renew_at:
                    await self._renew()
                await self._courier.flush()
            except ServerError:
                self._is_in_trouble = True
                raise
            # A lease that was lost meanwhile has left a release, which must go before any claim.
            self._is_in_trouble = self._is_in_trouble and bool(self._courier.unsent)
            self._report()

    async def _renew(self) -> None:
        held = self._held
        sent_at = trio.current_time()
        claims = [claim for claim, scope in held.running.items() if sent_at < scope.deadline]
        claims += held.overstaying
        held.renew_at = self._terms.renew_at(sent_at) if claims else math.inf
        try:
            verdicts = await self._store.update([claim.update(b"renew") for claim in claims])
        except BaseException:
            held.renew_at = sent_at
            raise
        now = trio.current_time()
        for claim, verdict in zip(claims, verdicts, strict=True):
            is_ours = verdict != NOT_OWNER
            if not is_ours and claim in held.overstaying:
                del held.overstaying[claim]
                held.lost.add(claim.member)
            elif (scope := held.running.get(claim)) and now < scope.deadline:
                scope.deadline = self._terms.trusted_until(sent_at) if is_ours else -math.inf
