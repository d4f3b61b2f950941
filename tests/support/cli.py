"""`ffscan` as a user runs it: in a process of its own.

    result = cli.run("scan", cluster.url)           # .returncode, .stdout, .stderr
    with cli.start("run", cluster.url) as process:  # a Popen, killed at the end if need be
        process.send_signal(signal.SIGTERM)
        stdout, stderr = process.communicate(timeout=10)

Output is text, or bytes with `text=False`. `env` adds to the environment. Other options, such
as `cwd` or `stdout`, go to `subprocess.Popen`.
"""

import contextlib
import os
import signal
import subprocess
import sys


def run(*args, timeout=60, **options):
    with start(*args, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextlib.contextmanager
def start(*args, env=None, **options):
    defaults = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "env": os.environ | {name: str(value) for name, value in (env or {}).items()},
    }
    command = [
        sys.executable,
        "-m",
        "ffscan",
        *(a if isinstance(a, bytes) else str(a) for a in args),
    ]
    with subprocess.Popen(command, **defaults | options) as process:
        try:
            yield process
        finally:
            process.kill()


def let_children_hear_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and children would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
