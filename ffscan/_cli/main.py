"""The `ffscan` command: its subcommands, and the exit status for each kind of error."""

import gc
import importlib
import io

import click

from ffscan._cli.logs import log_to_stderr, write_line
from ffscan._cli.status import Status, status_of_error
from ffscan._cli.usage import with_suggestions
from ffscan._errors import Error, describe
from ffscan._io.passwords import may_hold_password
from ffscan._text import log


class _Listed(click.Command):
    """Stands for a command in `ffscan --help` and in completion, which load none of its code."""

    def __init__(self, name: str, module: str, summary: str) -> None:
        super().__init__(name, short_help=summary)
        self._module = f"ffscan._cli.{module}"

    def load(self) -> click.Command:
        # Imports make many objects and little garbage, so the collector is told to pass them by.
        gc.disable()
        try:
            module = importlib.import_module(self._module)
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, str(self.name))
        return command


class _Group(click.Group):
    """Loads a command once the command line has named it."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        return name, command.load() if isinstance(command, _Listed) else command, rest


@click.group(
    cls=_Group,
    commands=[
        _Listed("check", "check", "Audit FlowFabric's indexes once, both ways."),
        _Listed("compare", "compare", "Name every key that differs between two deployments."),
        _Listed("delete", "cleaning", "Delete the selected keys. Without --yes, only preview."),
        _Listed("demo", "demo", "See it all work on a throwaway cluster."),
        _Listed("expire", "cleaning", "Shorten keys' lives. Without --yes, only preview."),
        _Listed("prune", "prune", "Find the indexes that leak, or take out their dead members."),
        _Listed("restore", "restore", "Put back what was saved. Without --yes, only preview."),
        _Listed("run", "run", "Run background scanners, as a service or for one cycle."),
        _Listed("scan", "scan", "Print every selected key, at least once."),
        _Listed("stats", "stats", "Show what fills a server or a cluster."),
        _Listed("timers", "timers", "Show, add, cancel and retry timers."),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="ffscan")
def ffscan() -> None:
    """Scan Redis or Valkey without missing a key, and run background scanners.

    \b
    Exit status: 0 complete and clean; 1 failed; 2 bad usage, configuration or
    checkpoint; 3 finished with gaps, stuck items, dead letters or findings;
    130 interrupted.
    """


def run_command() -> int:
    """Run the command that `sys.argv` gives, and return its exit status."""
    log_to_stderr()
    try:
        return int(ffscan.main(prog_name="ffscan", standalone_mode=False))
    except (click.Abort, KeyboardInterrupt):
        return Status.INTERRUPTED
    except click.ClickException as error:
        write_line(_usage_error(error))
        return Status.BAD_USAGE
    except Error as error:
        log.error("%s", describe(error))
        return status_of_error(error)


def _usage_error(error: click.ClickException) -> str:
    """Click's message, unless it quotes an argument that may be a password or a piece of one."""
    if isinstance(error, click.NoSuchOption):
        error = with_suggestions(error)
    # Nothing marks the tail of a password that a shell has split off at a space.
    is_surplus = error.message.startswith("Got unexpected extra argument")
    if is_surplus or may_hold_password(error.message):
        message = (
            "an argument is out of place, and is not shown since it may hold a password; give one "
            "URL, after the command (compare takes two), and put quotes around a URL or a pattern "
            "with spaces or a *"
        )
        error = click.UsageError(message, getattr(error, "ctx", None))
    text = io.StringIO()
    error.show(text)
    return text.getvalue().rstrip()
