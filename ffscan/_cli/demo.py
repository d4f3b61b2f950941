"""`ffscan demo`: a tour on servers of its own."""

import click

from ffscan._cli.status import Status
from ffscan._demo.demo import run_demo
from ffscan._reports.screen import print_families


@click.command()
def demo() -> int:
    """See it all work on a throwaway cluster."""
    try:
        return run_demo(show=print_families)
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):
            return Status.INTERRUPTED
        raise
