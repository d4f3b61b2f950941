"""Metrics and probes over HTTP, from the command and from a `Monitor`."""

import contextlib
import http.client
import logging
import subprocess
import sys
import threading

import pytest
from prometheus_client import REGISTRY, CollectorRegistry

import ffscan
from ffscan._demo.executions import config_hash
from tests.support.running import run, started
from tests.support.servers import Server, free_port, wait_until

URL = "redis://127.0.0.1:1"
COMPLETE = ffscan.Report(scanner="suspension_timeout", cycle=1, complete=True)

IMPATIENT = """
import time
from ffscan._service import probes

probes._BLIP, probes._LATE = 0.2, 2

class Own:
    name, interval, partitions = "own", 0.05, 1

    async def scan_partition(self, ctx):
        if await ctx.client.execute("GET", "block"):
            time.sleep(60)
"""


def get(port, path, method="GET"):
    """The status and the text, or zero and nothing if nobody listens."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as link:
        try:
            link.request(method, path)
        except ConnectionRefusedError:
            return 0, ""
        response = link.getresponse()
        return response.status, response.read().decode()


def test_the_command_is_ready_once_there_is_data_and_serves_its_paths(server):
    port = free_port()
    with started("run", server.url, "--metrics-port", port):
        wait_until(lambda: "no FlowFabric data" in get(port, "/readyz")[1], "a look")
        assert get(port, "/readyz")[0] == 503
        assert get(port, "/healthz") == (200, "ok\n")
        server.pipe([config_hash(2)])
        wait_until(lambda: get(port, "/readyz?verbose") == (200, "ok\n"), "a covering")
        assert get(port, "/readyz", "HEAD") == (200, "")
        for path in "/", "/metrics":
            assert "ff_scanner_cycle_total" in get(port, path)[1]
            assert "process_resident_memory_bytes" in get(port, path)[1]
        assert get(port, "/health")[0] == 404


def test_an_outage_makes_the_command_unready_and_a_blocked_loop_unhealthy(tmp_path):
    (tmp_path / "impatient.py").write_text(IMPATIENT)
    (config := tmp_path / "ffscan.toml").write_text('[[scanners]]\nkind = "impatient:Own"')
    port = free_port()
    with contextlib.ExitStack() as stack:
        server = Server(stack, "--user", "u", "on", ">secret", "~*", "+@all")
        url = server.url.replace("//", "//u:secret@")
        stack.enter_context(started("run", url, "--config", config, "--metrics-port", port))
        wait_until(lambda: get(port, "/readyz")[0] == 200, "a covering")

        server.kill()
        wait_until(lambda: "keeps failing in 1 partition" in get(port, "/readyz")[1], "the outage")
        status, reason = get(port, "/readyz")
        assert status == 503
        assert server.address in reason
        assert "secret" not in reason
        assert get(port, "/healthz")[0] == 200

        server.restart()
        wait_until(lambda: get(port, "/readyz")[0] == 200, "the recovery")
        server.call("SET", "block", 1)
        wait_until(lambda: get(port, "/healthz")[0] == 503, "the blocked loop")
        assert "own: no report for" in get(port, "/healthz")[1]


def test_monitors_share_a_registry_or_have_their_own():
    cfg, own = ffscan.Config(URL), CollectorRegistry()
    series = "ff_scanner_cycle_total", {"scanner": "suspension_timeout"}
    monitors = [ffscan.Monitor(cfg), ffscan.Monitor(cfg), ffscan.Monitor(cfg, registry=own)]
    before = REGISTRY.get_sample_value(*series)
    for monitor in monitors:
        monitor(COMPLETE)
    assert REGISTRY.get_sample_value(*series) == before + 2
    assert own.get_sample_value(*series) == 1
    with pytest.raises(ffscan.ConfigError, match="knows no scanner 'other'"):
        monitors[0](ffscan.Report(scanner="other", cycle=1))


def test_serving_ends_with_its_block():
    monitor = ffscan.Monitor(ffscan.Config(URL), registry=CollectorRegistry())
    monitor(COMPLETE)
    port = free_port()
    with monitor.serve(port):
        assert get(port, "/readyz") == (
            503,
            "index_reconciler: has not covered its partitions yet\n",
        )
    assert "ffscan monitor" not in [thread.name for thread in threading.enumerate()]
    monitor.serve(port).close()


def test_the_answers_need_no_prometheus_client():
    code = (
        "import sys; sys.modules['prometheus_client'] = None; import ffscan\n"
        f"monitor = ffscan.Monitor(ffscan.Config({URL!r}))\n"
        "monitor(ffscan.Report(scanner='index_reconciler', cycle=1))\n"
        "print(monitor.health().ok, monitor.readiness().ok)\n"
        f"monitor.serve({free_port()})"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "True False\n"
    assert "ConfigError: metrics need prometheus-client" in result.stderr


def test_the_log_names_new_dead_letters_as_text(server, caplog):
    async def handler(ctx, item):
        raise ValueError("no\nluck")

    server.pipe(("ZADD", "due", 1_700_000_000, f"cart\n{number:02}") for number in range(30))
    options = {"key": "due", "partitions": 1, "unit": "seconds", "lease": 5, "max_attempts": 1}
    with caplog.at_level(logging.WARNING, "ffscan"):
        run(server, ffscan.DeadlineScanner(name="carts", handler=handler, **options))
    named = [line for line in caplog.messages if "is now a dead letter" in line]
    assert len(named) == 30
    for line in named:
        assert line.startswith(r"carts: cart\n")
        assert line.endswith(r" in partition 0 is now a dead letter: ValueError: no\nluck")
    assert "carts: has 30 dead letters; dead() lists them" in caplog.messages
