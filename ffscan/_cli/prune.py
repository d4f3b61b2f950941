"""`ffscan prune`: flags and output around the job that mends indexes. leaks.py finds them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ffscan._cli import formats, leaks, options
from ffscan._cli.preview import ROWS, TableRow, family_table, shown_example
from ffscan._cli.status import Status
from ffscan._cli.writing import (
    StrictCommand,
    WritingCommand,
    cap_and_pace,
    claim_files,
    require_narrowing,
)
from ffscan._errors import ConfigError
from ffscan._io.client import Client
from ffscan._io.endpoint import Endpoint
from ffscan._jobs.prune.job import GRACE, OnPruned, Pruning
from ffscan._jobs.prune.result import IndexFamily, Pruned
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options
from ffscan._text import plural, printable
from ffscan.state import ScanState

_ONLY_FOR_MENDING = (
    "yes",
    "all_keys",
    "limit",
    "members_per_second",
    "force",
    "grace",
    "backup",
    "checkpoint",
)
_MAX_NAMED = 10


@click.command(cls=StrictCommand)
@options.selection
@click.option(
    "--target",
    type=options.TEXT,
    metavar="TEMPLATE",
    help="The key that a member names, such as 'cache:{member}'.",
)
@cap_and_pace("Remove", "members")
@click.option("--force", is_flag=True, help="Also prune a family in which no member has a key.")
@click.option(
    "--grace",
    type=options.SECONDS,
    default=GRACE,
    show_default=True,
    help="Put a member back if its key appears within so long.",
)
@click.option("--backup", type=options.PATH, help="Save each member here, for `restore`.")
@options.checkpoint
@click.option(
    "--format",
    "style",
    type=click.Choice(["table", "lines", "nul", "jsonl"], False),
    help="Leaks are a table or jsonl. Members are lines, nul or jsonl.",
)
@options.tuning
@options.endpoint
def prune(
    *,
    endpoint: Endpoint,
    selection: Selection,
    target: str | None,
    yes: bool,
    all_keys: bool,
    limit: int | None,
    members_per_second: float | None,
    force: bool,
    grace: float,
    backup: Path | None,
    checkpoint: Path | None,
    style: str | None,
    **tuning: Any,
) -> Status:
    """Find the indexes that name keys which are gone, or take those members out.

    Without --target, it looks for leaks and writes nothing. With it, it prints each member whose
    key does not exist, and with --yes removes it.
    """
    if target is None:
        _refuse_flags_for_mending(style)
        return leaks.find(endpoint, selection, Options(**tuning), style or "table")
    if style == "table":
        raise ConfigError("members cannot be listed as a table; choose lines, nul or jsonl")
    claim_files(backup, checkpoint)
    require_narrowing("prune", selection, all_keys)
    job = Pruning(
        selection=selection,
        target=target,
        options=Options(**tuning),
        limit=limit,
        members_per_second=members_per_second,
        dry_run=not yes,
        all_keys=all_keys,
        force=force,
        grace=grace,
        backup=backup,
    )
    return _PruneCommand(job, style or "lines").carry_out(endpoint, checkpoint)


def _refuse_flags_for_mending(style: str | None) -> None:
    ctx = click.get_current_context()
    given = [
        flag.opts[0]
        for flag in ctx.command.params
        if flag.name in _ONLY_FOR_MENDING
        and ctx.get_parameter_source(flag.name) is ParameterSource.COMMANDLINE
    ]
    if style in ("lines", "nul"):
        given.append(f"--format {style}")
    if given:
        raise ConfigError(
            f"{given[0]} needs --target, without which prune only looks for leaks; leave it out, "
            "and each leak comes with the command that mends it"
        )


class _PruneCommand(WritingCommand[Pruning, Pruned]):
    noun = "member"
    past = "removed"

    def __init__(self, job: Pruning, style: str) -> None:
        super().__init__(job, Pruned(state=job.selection.start), style)

    @property
    def _changed(self) -> int:
        return self._so_far.removed

    def _identity(self) -> tuple[str, dict[str, Any]]:
        return "prune", {"target": self._job.target, "force": self._job.force}

    async def _run_job(
        self, job: Pruning, client: Client, state: ScanState, on_progress: OnPruned
    ) -> Pruned:
        return await job.run(client, state, on_progress, file=self._backup)

    async def _show(self, client: Client, progress: Pruned) -> int:
        members = [member for _, some in progress.removals for member in some]
        if members and not self._is_for_reading:
            indexes = [index for index, some in progress.removals for _ in some]
            terminal = self._out.is_terminal
            await self._print(
                formats.render_members(indexes, members, self._style, terminal=terminal)
            )
        return len(members)

    def _table(self) -> str:
        families, unresolved = self._so_far.families, self._so_far.unresolved
        if not (self._is_for_reading and families):
            return ""
        rows = [_row(each, each.pattern in unresolved) for each in families[:ROWS]]
        if rest := families[ROWS:]:
            rows.append(TableRow(f"({len(rest):,} more)", _figures(rest)))
        footer = f"{self._work()}. Send the output to a file to list every member."
        return family_table(("Indexes", "Members", "Dead"), rows, footer)

    def _tally(self) -> str:
        so_far = self._so_far
        put_back = f" and {so_far.put_back:,} put back" if so_far.put_back else ""
        return f"{max(0, so_far.examined - so_far.spent - so_far.put_back):,} left alone{put_back}"

    def _shortfall(self) -> str | None:
        if not (unresolved := self._so_far.unresolved):
            return None
        names = ", ".join(printable(each) for each in unresolved[:_MAX_NAMED])
        if rest := unresolved[_MAX_NAMED:]:
            names += f" and {plural(len(rest), 'other')}"
        return f"left out {names}, where no member has a key; check --target, or add --force"


def _row(family: IndexFamily, is_left_alone: bool) -> TableRow:
    notes = []
    if family.example:
        index, member, key = map(shown_example, family.example)
        notes.append(f"{index} has {member}, and there is no key {key}")
    if is_left_alone:
        notes.append("left alone, since no member has a key")
    return TableRow(family.pattern, _figures([family]), notes)


def _figures(families: Sequence[IndexFamily]) -> list[str]:
    counts = [(each.indexes, each.members, each.dead) for each in families]
    return [f"{sum(column):,}" for column in zip(*counts, strict=True)]
