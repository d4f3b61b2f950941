"""`ffscan run` as an operator sees it: logs, metrics and signals."""

import fcntl
import json
import os
import re
import signal
import subprocess
import time
import types
from pathlib import Path

import pytest

import ffscan
from ffscan._demo.executions import PAST, Execution, config_hash, storing
from tests.support.running import cli, running, scrape, started
from tests.support.servers import fill, free_port, wait_until


def test_metrics(server):
    drifted = Execution(1, "eligible")
    server.pipe([config_hash(2), *storing([Execution(0, timeout_at=PAST), drifted])])
    server.pipe(
        [
            ("DEL", drifted.lane_index("eligible")),
            ("ZADD", drifted.index("suspension_timeout"), PAST, "junk"),
        ]
    )
    port, last_full = free_port(), "ffscan_last_full_cycle_timestamp_seconds"
    with started("run", server.url, "--metrics-port", port):
        wait_until(lambda: scrape(port).get((last_full, "index_reconciler")), "a full cycle")
        samples = scrape(port)
        assert f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
        taken = cli("run", server.url, "--metrics-port", port)
    assert (taken.returncode, "cannot serve metrics" in taken.stderr) == (2, True)
    sweeper = "suspension_timeout"
    assert (
        samples["ff_scanner_cycle_total", sweeper]
        == samples["ff_scanner_cycle_duration_seconds_count", sweeper]
        > 0
    )
    assert samples["ffscan_outcomes_total", sweeper, "failed"] == 1
    assert samples["ffscan_due_backlog", sweeper] == samples["ffscan_stuck_items", sweeper] == 1
    assert samples["ffscan_oldest_overdue_seconds", sweeper] > 86_400
    assert samples["ffscan_findings_total", "index_reconciler", "missing_entry"] == 1
    assert samples["ffscan_unrepaired_findings", "index_reconciler"] == 2
    assert samples["ffscan_interval_seconds", "index_reconciler"] == 45
    assert samples[last_full, sweeper] == pytest.approx(time.time(), abs=100)
    manual = (Path(__file__).parents[2] / "docs/operating.md").read_text()
    # The families' gauges need a policy, and are tested with the policies.
    for name in re.findall(r"\bff(?:scan|_scanner)_(?!family_|undeclared)\w+", manual):
        assert any(key[0].startswith(name) for key in samples), name


def test_metrics_count_a_failed_visit_and_no_full_cycle(server, tmp_path):
    (tmp_path / "failing.py").write_text(
        "import ffscan\n"
        "class Failing:\n"
        "    name, interval, partitions = 'failing', 0.05, 1\n"
        "    async def scan_partition(self, ctx):\n"
        "        finding = ffscan.Finding(kind='own', partition=0, key='k', repaired=True)\n"
        "        ctx.record(ffscan.ScanResult(findings=[finding]))\n"
        "        raise RuntimeError\n"
    )
    config = tmp_path / "ffscan.toml"
    config.write_text('[[scanners]]\nkind = "failing:Failing"')
    port = free_port()
    with started("run", server.url, "--config", config, "--metrics-port", port):
        wait_until(lambda: scrape(port).get(("ffscan_errors_total", "failing"), 0) > 1, "errors")
        samples = scrape(port)
    assert samples["ffscan_last_full_cycle_timestamp_seconds", "failing"] == 0
    assert samples["ffscan_findings_total", "failing", "own"] > 0
    assert samples["ffscan_repairs_total", "failing"] > 0


@pytest.mark.parametrize("style", ["text", "json"])
def test_text_from_the_server_forges_no_line_and_is_said_once(server, tmp_path, style):
    forged = "x\n2030-01-01 error forged \x1b[31m[red]"
    server.pipe([config_hash(1), ("ZADD", Execution(0).index("suspension_timeout"), 1, forged)])
    (config := tmp_path / "ffscan.toml").write_text(
        '[[scanners]]\nkind = "suspension_timeout"\ninterval = "10ms"'
    )
    with started("run", server.url, "--config", config, "--log-format", style) as process:
        wait_until(lambda: server.calls("time") > 60, "many cycles")
        process.terminate()
        _, stuck = process.communicate()[1].decode().splitlines()
    message = json.loads(stuck)["message"] if style == "json" else stuck
    assert r"x\n2030-01-01 error forged \x1b[31m[red] in partition 0 is stuck" in message


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("command", [["run"], ["check"], ["scan", "--count", 1, "--rate", 50]])
def test_a_signal_ends_each_command_against_a_frozen_server(server, command, stop):
    fill(server, 1000)
    server.pipe([config_hash(1), ("SADD", Execution(0).index("all_executions"), *range(20_000))])
    with started(
        *command, server.url + "?socket_timeout=100", stdout=subprocess.DEVNULL
    ) as process:
        wait_until(lambda: server.calls("scan") + server.calls("sscan"), "the work to begin")
        with server.frozen():
            time.sleep(0.1)
            process.send_signal(stop)
            status = process.wait(20)
        assert b"Traceback" not in process.stderr.read()
    assert status == (0 if (command, stop) == (["run"], signal.SIGTERM) else 130)


def test_a_signal_ends_a_scan_behind_a_reader_that_does_not_read(server):
    fill(server, 50_000)
    with started("scan", server.url) as process:
        process.stdout.read(1)
        time.sleep(0.3)
        process.terminate()
        assert process.wait(20) == 130


def test_a_run_keeps_looking_until_there_is_data(server):
    with started("run", server.url) as process:
        wait_until(lambda: server.calls("hmget") >= 2 and server.calls("exists") >= 2048, "a look")
        server.pipe((it := Execution(7, timeout_at=PAST)).commands())
        wait_until(lambda: server.call("EXISTS", it.lane_index("terminal")), "the timeout")
        process.terminate()
        assert b"found no FlowFabric data" in process.communicate()[1]


def test_a_log_reader_that_has_stalled_stops_neither_the_work_nor_the_exit(server):
    server.pipe((it := Execution(0, timeout_at=PAST)).commands())
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb", 0) as pipe:
        pipe.write(b"x" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
        with started("run", server.url, stderr=pipe) as process:
            wait_until(lambda: server.call("EXISTS", it.lane_index("terminal")), "the timeout")
            process.terminate()
            assert process.wait(20) == 0


def test_a_second_missing_grant_is_logged_once_the_first_is_given(server, caplog):
    server.pipe(
        [
            *Execution(0, timeout_at=PAST).commands(),
            ("ACL", "SETUSER", "u", "on", ">p", "~*", "+@all", "-@scripting"),
        ]
    )
    as_user = types.SimpleNamespace(url=server.url.replace("//", "//u:p@"))
    with running(as_user, ffscan.SuspensionTimeoutScanner(interval=0.05)) as reports:
        wait_until(lambda: len(reports) > 3 and "+fcall" in caplog.text, "some cycles")
        server.call("ACL", "SETUSER", "u", "+fcall")
        wait_until(lambda: "+evalsha" in caplog.text, "the next cause")
    warnings = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert [each.rpartition("grant ")[2] for each in warnings] == ["+fcall", "+evalsha"]
