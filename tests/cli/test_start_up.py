"""A command's code is loaded when it is used, and help and completion do not suffer for it."""

import subprocess
import sys

import pytest

from tests.support.running import cli

COMMANDS = [
    "check",
    "compare",
    "delete",
    "demo",
    "expire",
    "prune",
    "restore",
    "run",
    "scan",
    "stats",
    "timers",
]
TELLING = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from ffscan.__main__ import main
main()
"""


def loaded_by(*arguments):
    command = [sys.executable, "-c", TELLING, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    return set(result.stderr.splitlines()[-1].split())


def test_help_loads_no_command():
    loaded = loaded_by("--help")
    assert "click" in loaded
    assert not loaded & {"attrs", "redis", "rich", "trio", "ffscan.state", "ffscan._cli.options"}


def test_a_scan_loads_no_scanner_and_without_a_terminal_no_progress_bar(server):
    loaded = loaded_by("scan", server.url)
    assert "ffscan._scan.driver" in loaded
    assert not loaded & {
        "ffscan._deadlines",
        "ffscan._flowfabric",
        "ffscan._runner",
        "ffscan._demo",
    }
    assert not loaded & {"rich", "tomllib", "psycopg", "prometheus_client"}


def test_help_lists_every_command_with_a_summary():
    rows = cli("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [row.split()[0] for row in rows] == COMMANDS
    assert all(row.endswith(".") for row in rows)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(name):
    result = cli(name, "--help")
    assert result.returncode == 0
    assert result.stdout.startswith(f"Usage: ffscan {name} [OPTIONS]")
    assert ("--password-file" in result.stdout) == (name not in ("demo", "timers"))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ffscan s", ["scan", "stats"]),
        ("ffscan delete --y", ["--yes"]),
        ("ffscan scan --format j", ["jsonl"]),
    ],
)
def test_the_shell_completes_commands_options_and_values(typed, offered):
    position = str(typed.count(" "))
    result = cli(
        env={"_FFSCAN_COMPLETE": "bash_complete", "COMP_WORDS": typed, "COMP_CWORD": position}
    )
    assert result.stdout.split() == [f"plain,{word}" for word in offered]
