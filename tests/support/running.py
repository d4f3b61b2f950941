"""Running the product: as a library, and as a command."""

import contextlib
import http.client
import os
import pty
import subprocess
import sys
import threading

import redis
import trio
from prometheus_client.parser import text_string_to_metric_families

import ffscan


def run(deployment, *scanners, cycles=1, **options):
    url = getattr(deployment, "url", deployment)
    cfg = ffscan.Config(url, scanners=scanners or None, cycles=cycles, **options)
    return trio.run(ffscan.run_scanners, cfg)


def reports_of(deployment, *scanners, **options):
    reports = []
    run(deployment, *scanners, on_report=reports.append, **options)
    return reports


@contextlib.contextmanager
def running(deployment, *scanners, **options):
    """Run without end on another thread. Yields the list of reports so far."""
    reports, stop, errors = [], threading.Event(), []
    cfg = ffscan.Config(
        deployment.url, scanners=scanners or None, on_report=reports.append, **options
    )

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ffscan.run_scanners, cfg)
            await trio.to_thread.run_sync(stop.wait, abandon_on_cancel=True)
            nursery.cancel_scope.cancel()

    def work():
        try:
            trio.run(main)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield reports
    finally:
        stop.set()
        thread.join()
        assert not errors


def total(reports, outcome):
    return sum(report.outcomes[outcome] for report in list(reports))


def command(*arguments):
    return [sys.executable, "-m", "ffscan", *map(str, arguments)]


def cli(*arguments, env=None, text=True):
    env = {**os.environ, **(env or {})}
    return subprocess.run(command(*arguments), capture_output=True, text=text, env=env, timeout=100)


@contextlib.contextmanager
def started(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    with subprocess.Popen(command(*arguments), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def completions(server):
    """Yields a list that holds the completion messages once the block has ended."""
    messages, channel = [], "ff:dag:completions"
    link = redis.Connection("127.0.0.1", server.port, protocol=2)
    try:
        link.send_command("SUBSCRIBE", channel)
        link.read_response()
        yield messages
        while link.can_read(0.2):
            messages.append(link.read_response()[2])
    finally:
        link.disconnect()


def usage(pid="self"):
    """A process's resident megabytes, threads and descriptors, on Linux."""
    with open(f"/proc/{pid}/status") as file:
        status = dict(line.split(":", 1) for line in file)
    megabytes = int(status["VmRSS"].split()[0]) / 1024
    return megabytes, int(status["Threads"]), len(os.listdir(f"/proc/{pid}/fd"))


def on_terminal(*arguments):
    """Everything that a command writes when both its streams are a terminal."""
    ours, theirs = pty.openpty()
    screen, env = b"", {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with (
        started(*arguments, stdout=theirs, stderr=theirs, env=env),
        open(ours, "rb", 0) as terminal,
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):
            while data := terminal.read(65536):
                screen += data
    return screen


def scrape(port):
    """Metrics by name, scanner and any other label. Empty if nothing is served yet."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/metrics")
        except ConnectionRefusedError:
            return {}
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        (
            each.name,
            *(each.labels[name] for name in sorted(each.labels, key="scanner".__ne__)),
        ): each.value
        for family in families
        for each in family.samples
    }
