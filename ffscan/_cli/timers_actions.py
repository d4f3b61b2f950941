"""What the commands of `ffscan timers` do once they are connected, and what they say about it."""

import contextlib
import datetime
import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Self, TypeVar

from ffscan._cli import timers_screen as screens
from ffscan._cli.logs import say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._cli.timers_members import for_shell
from ffscan._cli.timers_target import Target
from ffscan._deadlines import eviction
from ffscan._deadlines.overview import Overview, Size, Timer, TimerSet
from ffscan._errors import AccessError, ConfigError, NoDataError, ServerError
from ffscan._io.client import Client
from ffscan._tasks import open_nursery
from ffscan._text import plural, printable

T = TypeVar("T")
R = TypeVar("R")

_RECORDS = 10_000
"""How many records `show` asks for, shared among the partitions."""
_FEWEST_RECORDS = 200
"""What each partition gets, however many there are."""
_SETS_AT_ONCE = 8
_REVIVALS_AT_ONCE = 100


class Actions:
    """A member is looked for in every partition, since a producer may have a rule of its own."""

    def __init__(self, client: Client, target: Target, sizes: dict[TimerSet, Size]) -> None:
        self._client = client
        self._target = target
        self._sizes = {each: size for each, size in sizes.items() if size.exists}
        self._now_ms = max(size.now_ms for size in sizes.values())
        self._out = Stdout()

    @classmethod
    async def start(cls, client: Client, target: Target) -> Self:
        """Measure the sorted sets. Raises `ConfigError` if there are more than the target says."""
        keys, unit_ms = target.keys, target.scanner.unit_ms
        beyond = target.key_of(len(keys))
        with contextlib.suppress(AccessError):  # A user may be granted the real partitions alone.
            if beyond not in keys and (await TimerSet(client, beyond, unit_ms).size()).exists:
                raise ConfigError(
                    f"{printable(beyond)} has timers too, so there are more than "
                    f"{plural(len(keys), 'partition')}; give their real number"
                )
        sets = [TimerSet(client, key, unit_ms) for key in keys]
        sizes = await _map(TimerSet.size, sets, _SETS_AT_ONCE)
        return cls(client, target, dict(zip(sets, sizes, strict=True)))

    async def show(self, top: int, *, every: bool, as_json: bool) -> Status:
        self._require_data()
        most_records = max(_FEWEST_RECORDS, _RECORDS // len(self._sizes))

        async def read(each: TimerSet) -> Overview:
            return await each.overview(await each.size(), top=top, most_records=most_records)

        parts = await _map(read, list(self._sizes), _SETS_AT_ONCE)
        dead = await self._dead_letters(None if every else top)
        screen = screens.combine(parts, dead, top, self._now_ms)
        problems = screens.problems(screen) + await self._eviction_risks()
        if as_json:
            await self._out.write(screens.screen_as_json(screen, problems).encode())
        else:
            await self._out.write(screens.as_table(screen, str(self._target)).encode())
        for problem in problems:
            say(problem)
        return Status.UNCLEAN if problems else Status.CLEAN

    async def show_members(self, *, as_json: bool) -> Status:
        self._require_data()
        found = await self._find()
        timers = [timer for each in found.values() for timer in each]
        missing = [member for member, each in found.items() if not each]
        if as_json:
            await self._out.write(screens.members_as_json(timers, missing, self._now_ms).encode())
        else:
            await self._print(screens.rows(timers, self._now_ms))
        for member in missing:
            self._say_not_found(member)
        if missing:
            return Status.FAILED
        is_stuck = any(each.state in ("retrying", "dead", "held") for each in timers)
        return Status.UNCLEAN if is_stuck else Status.CLEAN

    async def add(self, after: float | None, at: datetime.datetime | None) -> Status:
        if risks := await self._eviction_risks():
            raise ServerError(f"{risks[0]} (here, with --allow-eviction)")
        found = await self._find()
        self._check_unit(sum(t.state == "held" for each in found.values() for t in each))
        due_ms = at.timestamp() * 1000 if at else self._now_ms + (after or 0) * 1000
        for member, timers in found.items():
            scanner = self._target.scanner_of(timers[0].key) if timers else self._target.scanner
            await scanner.schedule(self._client, member, after=after, at=at)
            verb = "moved" if any(each.state != "dead" for each in timers) else "added"
            due = screens.when(due_ms, self._now_ms)
            await self._print([f"{verb} {for_shell(member)}, due {due}"])
        if not self._sizes:
            say(f"{self._target} had no timers before; if it should have, check the key and URL")
        return Status.CLEAN

    async def cancel(self) -> Status:
        self._require_data()
        status = Status.CLEAN
        for member, timers in (await self._find()).items():
            scanners = map(self._target.scanner_of, {each.key for each in timers})
            if any([await scanner.cancel(self._client, member) for scanner in scanners]):
                await self._print([f"cancelled {for_shell(member)}"])
            else:
                self._say_not_found(member)
                status = Status.FAILED
            if any(each.state == "running" for each in timers):
                say(f"the handler of {for_shell(member)} has already started, and goes on")
        return status

    async def retry(self) -> Status:
        self._require_data()
        self._check_unit()
        status = Status.CLEAN
        for member, timers in (await self._find()).items():
            others = [each for each in timers if each.state != "dead"]
            scanners = [self._target.scanner_of(t.key) for t in timers if t.state == "dead"]
            if any([await scanner.revive(self._client, member) for scanner in scanners]):
                kept = ", which was filed again and keeps that deadline" if others else ""
                await self._print([f"revived {for_shell(member)}{kept}"])
                continue
            status = Status.FAILED
            if others:
                say(
                    f"error: {for_shell(member)} is {others[0].state}, and not a dead letter; "
                    "to make it due now, use `ffscan timers add --after 0s`"
                )
            else:
                self._say_not_found(member)
        return status

    async def retry_all(self) -> Status:
        self._require_data()
        self._check_unit()
        total, revived = sum(size.dead for size in self._sizes.values()), 0

        async def revive(call: Callable[[bytes], Awaitable[bool]], letter: Timer) -> None:
            nonlocal revived
            if await call(letter.member):
                revived += 1

        try:
            with ProgressBar() as bar:
                for each in self._with_dead_letters():
                    call = functools.partial(self._target.scanner_of(each.key).revive, self._client)
                    async with contextlib.aclosing(each.dead_letters()) as pages:
                        async for page in pages:
                            await _map(functools.partial(revive, call), page, _REVIVALS_AT_ONCE)
                            bar.show(min(1, revived / total), f"{revived:,} revived")
        except BaseException:
            say(f"stopped after reviving at least {revived:,} of {total:,}; run it again to go on")
            raise
        await self._print([f"revived {plural(revived, 'dead letter')}"])
        return Status.CLEAN

    async def _find(self) -> dict[bytes, list[Timer]]:
        """Each member that was named, and what there is of it."""
        members = self._target.members
        found: dict[bytes, list[Timer]] = {member: [] for member in members}
        sets = list(self._sizes)
        for timers in await _map(lambda s: s.find(members, self._now_ms), sets, _SETS_AT_ONCE):
            for timer in timers:
                found[timer.member].append(timer)
        return found

    async def _dead_letters(self, most: int | None) -> list[Timer]:
        letters: dict[tuple[bytes, bytes], Timer] = {}
        for each in self._with_dead_letters():
            async with contextlib.aclosing(each.dead_letters()) as pages:
                async for page in pages:
                    letters.update({(letter.member, letter.key): letter for letter in page})
                    if most and len(letters) >= most:
                        return [letters[name] for name in sorted(letters)[:most]]
        return [letters[name] for name in sorted(letters)]

    async def _eviction_risks(self) -> list[str]:
        """A sentence for each node that may evict the timers, unless that is allowed."""
        if self._target.scanner.allow_eviction:
            return []
        risks = []
        for key in {self._client.node_for(key): key for key in self._target.keys}.values():
            replies = await self._client.batch([eviction.ASK], key=key)
            if why := eviction.why_evictable(replies.node, replies.values[0]):
                risks.append(why)
        return risks

    def _with_dead_letters(self) -> list[TimerSet]:
        return [each for each, size in self._sizes.items() if size.dead]

    def _require_data(self) -> None:
        if not self._sizes:
            raise NoDataError(
                f"found no timers and no dead letters for {self._target}. Either all are done, "
                "since a server keeps no empty set, or the key or the database is wrong"
            )

    def _check_unit(self, being_mended: int = 0) -> None:
        """Refuse to write scores in a unit that all of the set's other scores contradict."""
        filed = sum(size.filed for size in self._sizes.values()) - being_mended
        held = sum(size.held for size in self._sizes.values()) - being_mended
        unit = self._target.scanner.unit
        if held > 0 and held >= filed and self._target.unit_is_typed:
            raise ConfigError(
                f"no score of {self._target} looks like {unit}, so nothing was changed; "
                "give the scanner's own --unit, or its --config"
            )
        if held > 0:
            say(f"found {plural(held, 'score')} in another unit than {unit}; see `timers show`")

    def _say_not_found(self, member: bytes) -> None:
        say(f"error: {for_shell(member)} was not found in {self._target}")

    async def _print(self, lines: Iterable[str]) -> None:
        await self._out.write("".join(line + "\n" for line in lines).encode())


async def _map(call: Callable[[T], Awaitable[R]], items: Sequence[T], at_once: int) -> list[R]:
    """The result of `call` for each item, in order. The first error ends the other calls."""
    results: dict[int, R] = {}
    queue = enumerate(items)

    async def work() -> None:
        for index, item in queue:
            results[index] = await call(item)

    async with open_nursery() as nursery:
        for _ in range(min(at_once, len(items))):
            nursery.start_soon(work)
    return [results[index] for index in range(len(items))]
