"""A comparison of two deployments, as a job on the walk.

It walks the first side and looks at each key on both. Then it walks the second, where only a key
that the first side lacks is news. `bookmark` says how those walks follow each other.
"""

import collections
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import attrs
import trio

from ffscan import _checks
from ffscan._errors import ScanError, ServerError, TokenError
from ffscan._io import faults
from ffscan._io.client import Client, check_client
from ffscan._jobs.compare.bookmark import Bookmark
from ffscan._jobs.compare.databases import Databases
from ffscan._jobs.compare.findings import DifferenceTable, Reported
from ffscan._jobs.compare.inquiry import Inquiry
from ffscan._jobs.compare.pair import DatabasePair
from ffscan._jobs.compare.reigns import begin_reign, refuse_same_keys, with_full_credit
from ffscan._jobs.compare.result import Compared, Difference
from ffscan._jobs.compare.suspects import Settling
from ffscan._keyspace.selection import Selection
from ffscan._keyspace.selector import open_selector
from ffscan._keyspace.walk import WalkHints, open_walk
from ffscan._scan.hints import check_excludes
from ffscan._scan.observe import patient_survey
from ffscan._scan.options import Options
from ffscan._tasks import back_off, open_nursery, require_trio
from ffscan._text import log, plural
from ffscan.state import ALL_SLOTS, ScanState, SlotSet, Topology, review
from ffscan.state._work import Repeats

TTL_TOLERANCE = 5.0
_DATABASES_AT_ONCE = 8
"""A database stays open until its suspects are settled, while later ones are walked."""
_UNLISTED = (
    "a slot has no primary that says in INFO which databases hold keys, so some may be left out; "
    "restore the slot, allow INFO, or name a database in the URL"
)
_LISTED_ELSEWHERE = (
    "some listed keys are of a database that was not compared; "
    "compare all databases, or take those keys off the list"
)

OnDifference = Callable[[Difference], object]
OnCompared = Callable[[Compared], object]


class Comparison:
    """One run. It has a result also after it has failed or been cancelled.

    Making one raises `ConfigError` for a wrong argument, and `TokenError` if `resume` is of
    another selection or other settings.
    """

    def __init__(
        self,
        selection: Selection,
        options: Options,
        *,
        every_db: bool = False,
        names_only: bool = False,
        ttl_tolerance: float = TTL_TOLERANCE,
        resume: Bookmark | None = None,
    ) -> None:
        _checks.flag("every_db", every_db)
        _checks.flag("names_only", names_only)
        _checks.number(0, "seconds")("ttl_tolerance", ttl_tolerance)
        where = selection.where
        settings = every_db, names_only, ttl_tolerance, where.no_ttl, where.idle_for
        terms = json.dumps([float(each or 0) for each in (*settings, where.larger_than)])
        if resume and resume.terms != terms:
            raise TokenError(
                "the saved comparison has other conditions, databases, names_only or "
                "ttl_tolerance; resume it with its own, or start a new comparison"
            )
        for reign in resume.reigns if resume else ():
            selection.state_from(reign)
        self._selection, self._options = selection, options
        self._every_db, self._names_only, self._tolerance = every_db, names_only, ttl_tolerance
        self._settled = resume or Bookmark(terms=terms)
        self._ahead = self._settled
        """Where the walk stands. Its counts are not kept up."""
        self._so_far = Compared(state=self._settled, earlier=self._settled.counts)
        self._reported, self._table = Reported(), DifferenceTable()
        self._hints = WalkHints(selection, (self._settled.reigns or [selection.start])[0])
        self._trusted = set[str](), set[str]()
        self._on_difference: OnDifference | None = None
        self._on_progress: OnCompared | None = None

    def so_far(self) -> Compared:
        """The result without its families, which is quick enough for a progress bar."""
        mark = self._settled
        return attrs.evolve(
            self._so_far, state=mark, keys=mark.keys, other_keys=mark.other_keys, counts=mark.counts
        )

    def result(self) -> Compared:
        return attrs.evolve(self.so_far(), families=self._table.families())

    async def run(
        self,
        client: Client,
        other: Client,
        on_difference: OnDifference | None = None,
        on_progress: OnCompared | None = None,
    ) -> Compared:
        """Do it. Each difference is passed on before any `state` that is past it.

        Raises:
            ConfigError: Both clients lead to the same keys.
            ScanError: A fault outlasted all patience. Its `state` is a `Bookmark`.
        """
        require_trio()
        check_client(client)
        check_client(other)
        check_excludes(self._selection.start.filter.exclude, writes=False)
        self._on_difference, self._on_progress = on_difference, on_progress
        try:
            await self._go_round((client, other))
        except ScanError as error:
            error.state = self._settled  # type: ignore[assignment]
            raise
        except ServerError as error:
            if not faults.may_pass(error):
                raise
            raise ScanError(str(error), self._settled) from error  # type: ignore[arg-type]
        self._hints.give()
        return self.result()

    async def _go_round(self, clients: tuple[Client, Client]) -> None:
        keys, repeats = self._selection.keys, Repeats(self._options.patience)
        if keys:
            await trio.to_thread.run_sync(keys.load, abandon_on_cancel=True)
        databases = Databases(clients, keys.dbs if keys else (), every_db=self._every_db)
        await self._take_up(clients, databases.lowest)
        while True:
            if self._ahead.due:
                await self._compare_databases(databases)
            surveys = await self._survey(clients)
            reigns = tuple(map(review, self._ahead.reigns, surveys))
            due = reigns[0].remaining | reigns[1].remaining
            repeats = repeats.after(reigns[0].without(due), trio.current_time())
            self._move(reigns=tuple(map(with_full_credit, reigns)), due=due, is_repeat=True)
            self._move(db=databases.lowest, side=0, walked=None)
            if due and repeats.are_in_vain:
                self._leave_out(due, "primaries keep changing; go on when they have settled")
                self._move(due=SlotSet())
            if not self._ahead.due:
                break
            log.warning(
                "comparing %s again, since a failover may have lost writes or they were left out",
                plural(len(due), "slot"),
            )
            await self._close(self._ahead)
            await trio.sleep(back_off(repeats.misses))
        self._so_far = attrs.evolve(self._so_far, progress=1.0, complete=not self._ahead.gaps)
        await self._close(self._ahead)

    async def _take_up(self, clients: tuple[Client, Client], lowest_db: int) -> None:
        """The slots that an earlier run has left out are due in the next round."""
        mark, surveys = self._ahead, await self._survey(clients)
        reigns = [
            begin_reign(client, survey, self._selection, saved).without(mark.gaps)
            for client, survey, saved in zip(
                clients, surveys, mark.reigns or (None, None), strict=True
            )
        ]
        self._move(reigns=tuple(reigns), gaps=SlotSet(), db=max(mark.db, lowest_db))
        await self._close(self._ahead)

    async def _survey(self, clients: tuple[Client, Client]) -> list[Topology]:
        """A failover can make the two sides one, so that is checked each time."""
        surveys = [await patient_survey(each, self._options.patience) for each in clients]
        await refuse_same_keys(*surveys, every_db=self._every_db)
        self._note(assumed=[each.value for survey in surveys for each in sorted(survey.assumed)])
        return surveys

    async def _compare_databases(self, databases: Databases) -> None:
        """The rest of a round. It returns when every suspect is settled."""
        self._so_far = attrs.evolve(self._so_far, progress=0.0)
        room = trio.CapacityLimiter(_DATABASES_AT_ONCE)

        async def compare(task_status: trio.TaskStatus[None]) -> None:
            async with room, databases.open(self._ahead.db) as clients:
                await self._walk_both(clients, databases, inquiry)
                closed = inquiry.all_closed
                task_status.started()
                await closed.wait()

        await databases.hear()
        if databases.omits_listed_keys:
            self._leave_out(self._ahead.due, _LISTED_ELSEWHERE)
        async with open_nursery() as nursery:
            inquiry = Inquiry(nursery, Settling(self._tolerance, self._options.patience))
            while True:
                await nursery.start(compare)
                if not await databases.hear():
                    self._leave_out(self._ahead.due, _UNLISTED)
                if (db := databases.after(self._ahead.db)) is None:
                    break
                self._move(db=db, side=0, walked=None)

    async def _walk_both(
        self, clients: tuple[Client | None, ...], databases: Databases, inquiry: Inquiry
    ) -> None:
        db, selection, options = self._ahead.db, self._selection, self._options
        pair = await DatabasePair.begin(
            db,
            clients,
            tolerance=self._tolerance,
            names_only=self._names_only,
            patience=options.patience,
        )
        self._note(dbs=[db], touched=list(pair.sides.touched) if pair.sides else [])
        if selection.keys:
            selection = attrs.evolve(selection, keys=selection.keys.of_database(db))
        # A key that meets the conditions on the second side alone has not been looked at.
        has_conditions = selection.where or selection.start.filter.type
        for side in range(self._ahead.side, 2):
            if side != self._ahead.side:
                self._move(side=side, walked=None)
            if not (client := clients[side]):
                continue
            first_look = pair.look_for_extras if side and not has_conditions else pair.look
            start = self._ahead.walked or _only_in(selection.start, self._ahead.due)
            async with (
                open_selector(client, selection, self._trusted[side]) as selector,
                open_walk(selector, start, options, hints=self._hints) as walk,
            ):
                async for batch in walk:
                    self._move(walked=walk.state)
                    close = functools.partial(self._close, self._ahead, len(batch.facts.keys))
                    await inquiry.add(pair, batch.facts.keys, first_look, close)
                    share = databases.progress(db, side, batch.scanned.progress)
                    if share > self._so_far.progress:
                        self._so_far = attrs.evolve(self._so_far, progress=share)
                if gaps := walk.state.gaps:
                    where = f"database {db} of the {('first', 'second')[side]} side"
                    reason = f"slots {gaps} of {where} are left out; go on when they have settled"
                    self._leave_out(gaps, *(selector.unvouched or [reason]))

    async def _close(
        self, reached: Bookmark, keys: int = 0, differences: list[Difference] | None = None
    ) -> None:
        """Report what a batch has come to, and move the bookmark past it."""
        news = list(filter(self._reported.is_new, differences or ()))
        if self._on_difference:
            for each in news:
                if (result := self._on_difference(each)) and inspect.isawaitable(result):
                    await result
        self._table.add(news)
        before, counts = self._settled, collections.Counter[str](each.kind for each in news)
        counts.update(before.counts)
        keys = 0 if reached.is_repeat else keys
        self._settled = attrs.evolve(
            reached,
            keys=before.keys + (0 if reached.side else keys),
            other_keys=before.other_keys + (keys if reached.side else 0),
            counts=dict(sorted(counts.items())),
        )
        if self._on_progress and inspect.isawaitable(result := self._on_progress(self.so_far())):
            await result

    def _move(self, **changes: Any) -> None:
        self._ahead = attrs.evolve(self._ahead, **changes)

    def _leave_out(self, slots: SlotSet, *reasons: str) -> None:
        self._move(gaps=self._ahead.gaps | slots)
        self._note(left_out=list(reasons))

    def _note(self, **more: list[Any]) -> None:
        """Add to some tuples of the result what they do not hold yet."""
        joined: dict[str, Any] = {
            name: tuple(dict.fromkeys([*getattr(self._so_far, name), *items]))
            for name, items in more.items()
        }
        self._so_far = attrs.evolve(self._so_far, **joined)


def _only_in(start: ScanState, slots: SlotSet) -> ScanState:
    return attrs.evolve(start, slots=start.slots.credit(ALL_SLOTS - slots))
