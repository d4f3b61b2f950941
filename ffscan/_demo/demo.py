"""The demo: start a throwaway cluster, tell its story chapter by chapter, and clean up."""

import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable

import trio
from rich.console import Console
from rich.text import Text

from ffscan._demo import cache, chapters, flowfabric
from ffscan._demo.binaries import find_server
from ffscan._demo.lines import Line, Statement
from ffscan._demo.servers import Cluster, Server
from ffscan._io.client import Client, connect
from ffscan._jobs.stats.result import KeyStats
from ffscan._text import log, plural

_Chapter = Callable[[Cluster, Client], Awaitable[list[Line]]]

_STORY: list[tuple[str, str, _Chapter]] = [
    ("Miss no key while slots move", "ffscan scan", chapters.scan_while_slots_move),
    ("Find the family that is to blame", "ffscan stats", chapters.find_the_family),
    ("Mend a leaking index", "ffscan prune", chapters.mend_the_index),
    ("Delete, and undo it", "ffscan delete --backup, ffscan restore", chapters.delete_and_undo),
    ("Run timers", "ffscan.DeadlineScanner", chapters.run_timers),
    ("Look after FlowFabric", "ffscan run, ffscan check", flowfabric.sweep_and_audit),
]
"""Each chapter's title, what a user would call to do the same, and its code."""


def run_demo(show: Callable[[KeyStats], None] = lambda _: None) -> int:
    """Print the story as it happens, `show` its statistics, and return the exit status."""
    # SIGTERM becomes Ctrl-C, which Trio knows how to deliver safely.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    log.setLevel(logging.WARNING)  # The story says what was repaired.
    console = Console(highlight=False, markup=False, soft_wrap=True)
    program = find_server()
    started = time.monotonic()
    console.print(f"A shop's cache is nearly full. It runs on three {program.name} primaries,")
    console.print("started here for this demo. Each 'ok' is checked against the planted data.")
    statements: list[Statement] = []
    with contextlib.ExitStack() as stack:
        try:
            with console.status("Starting the servers on loopback, and filling them"):
                servers = [Server(stack, program, "--cluster-enabled", "yes") for _ in range(3)]
                for server in servers:
                    server.start()
                cluster = Cluster(servers)
                cluster.wait_until_ok()
                cache.fill(cluster)
            for number, (title, usage, chapter) in enumerate(_STORY, 1):
                heading = (f"\n{number}. {title}", "bold"), (f"  ({usage})", "cyan")
                console.print(Text.assemble(*heading))
                with console.status(""):
                    lines = trio.run(_play, chapter, cluster)
                for line in lines:
                    _print(line, console, show)
                statements += (line for line in lines if isinstance(line, Statement))
        finally:
            # A second Ctrl-C must not leave servers behind.
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, signal.SIG_IGN)

    if wrong := sum(not statement.holds for statement in statements):
        console.print(f"\n{plural(wrong, 'result')} did not match what was planted.", style="red")
        return 1
    took = time.monotonic() - started
    console.print(f"\nEvery result matches ({took:.1f} s). The servers are gone.", style="green")
    console.print("To look at your own server without changing it: ffscan stats redis://HOST:PORT")
    return 0


async def _play(chapter: _Chapter, cluster: Cluster) -> list[Line]:
    async with connect(cluster.url) as client:
        return await chapter(cluster, client)


def _print(line: Line, console: Console, show: Callable[[KeyStats], None]) -> None:
    match line:
        case Statement(sentence, holds=True):
            console.print(Text.assemble(("   ok  ", "green"), sentence))
        case Statement(sentence):
            console.print(f"WRONG  {sentence}", style="bold red")
        case KeyStats():
            console.print()
            show(line)
            console.print()
        case _:
            console.print(f"   {line}")
