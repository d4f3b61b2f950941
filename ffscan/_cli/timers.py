"""`ffscan timers`: the arguments of its four commands."""

import datetime
from collections.abc import Awaitable, Callable
from typing import Any

import click

from ffscan._cli import options
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.timers_actions import Actions
from ffscan._cli.timers_target import Target, find_target
from ffscan._io.client import PATIENCE, open_client

_on_timers = options.all_of(
    click.option("--key", type=options.TEXT, metavar="K", help="The sorted set, or a template."),
    click.option(
        "--unit",
        type=click.Choice(["seconds", "milliseconds"], False),
        help="What its scores count.",
    ),
    click.option("--partitions", type=int, help="How many keys {partition} stands for."),
    click.option("--config", metavar="FILE", help="Take those three, and the URL, from here."),
    click.option("--name", type=options.TEXT, metavar="N", help="Which scanner of that file."),
    options.connection,
    click.argument("members", nargs=-1, metavar="[MEMBER]..."),
)
"""Gives a command the arguments of `find_target`."""


def _moment(_: click.Context, __: click.Parameter, text: str | None) -> datetime.datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.datetime.fromisoformat(text.replace(" UTC", "Z"))
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise click.BadParameter(
            "give a date and time with its zone, like 2030-01-31T09:00Z or 2030-01-31T10:00+01:00"
        )
    return moment


def _run(target: Target, action: Callable[[Actions], Awaitable[Status]]) -> Status:
    async def work() -> Status:
        async with open_client(target.endpoint, PATIENCE) as client:
            return await action(await Actions.start(client, target))

    return run_until_signal(work)


@click.group()
def timers() -> None:
    """Show, add, cancel and retry the timers of a DeadlineScanner.

    Name them with --key and --unit, or with --config. Write a member as `show` prints it.
    """


@timers.command()
@click.option(
    "--top",
    type=click.IntRange(1, 1000),
    default=10,
    metavar="N",
    show_default=True,
    help="How many timers of each kind to list.",
)
@click.option("--all", "every", is_flag=True, help="List every dead letter.")
@click.option("--format", "style", type=click.Choice(["table", "json"], False), default="table")
@_on_timers
def show(top: int, every: bool, style: str, **flags: Any) -> Status:
    """Show how the timers stand, or only those named."""
    target = find_target(**flags)
    if target.members:
        return _run(target, lambda actions: actions.show_members(as_json=style == "json"))
    return _run(target, lambda actions: actions.show(top, every=every, as_json=style == "json"))


@timers.command()
@click.option("--after", type=options.DURATION, help="Due after so long, such as 0s or 30m.")
@click.option("--at", metavar="TIME", callback=_moment, help="Due then, as in 2030-01-31T09:00Z.")
@click.option("--allow-eviction", is_flag=True, help="Although the server may evict the timers.")
@_on_timers
def add(after: float | None, at: datetime.datetime | None, **flags: Any) -> Status:
    """File timers, or move their deadlines."""
    target = find_target(**flags)
    if (after is None) == (at is None):
        raise click.UsageError("give either --after or --at")
    if not target.members:
        raise click.UsageError("name the members to add")
    return _run(target, lambda actions: actions.add(after, at))


@timers.command()
@_on_timers
def cancel(**flags: Any) -> Status:
    """Remove timers, or discard dead letters."""
    target = find_target(**flags)
    if not target.members:
        raise click.UsageError("name the members to cancel")
    return _run(target, Actions.cancel)


@timers.command()
@click.option("--all", "every", is_flag=True, help="Revive every dead letter.")
@_on_timers
def retry(every: bool, **flags: Any) -> Status:
    """File dead letters as due now, with no attempts used."""
    target = find_target(**flags)
    if every == bool(target.members):
        raise click.UsageError("either name the members to retry, or give --all")
    return _run(target, Actions.retry_all if every else Actions.retry)
