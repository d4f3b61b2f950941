import base64
import json
import re
import select
import signal
import time

import pytest

import ffscan
from tests.support.running import cli, on_terminal, started, usage
from tests.support.servers import everywhere, fill, wait_until

AWKWARD = {
    b"plain",
    b"",
    b"a\nb",
    b"a\rb",
    b"a\0b",
    b"\xff\xfe",
    b'"x"',
    b"a\\x41",
    b"\x1b[2J",
    "é\u2028".encode(),
    "é".encode(),
}


def unquote(record):
    if not record.startswith(b'"'):
        return record
    return re.sub(rb"\\x(..)", lambda found: bytes.fromhex(found[1].decode()), record[1:-1])


def from_json(line):
    record = json.loads(line)
    return record["key"].encode() if "key" in record else base64.b64decode(record["key_base64"])


@pytest.mark.parametrize("keys", [AWKWARD, {b"a", b"b c"}])
@pytest.mark.parametrize(
    ("style", "end", "parse"),
    [("lines", b"\n", unquote), ("nul", b"\0", unquote), ("jsonl", b"\n", from_json)],
)
def test_every_format_is_lossless_with_one_record_per_key(server, keys, style, end, parse):
    server.pipe(("SET", key, 1) for key in keys)
    result = cli("scan", server.url, "--format", style, text=False)
    *records, rest = result.stdout.split(end)
    assert (sorted(map(parse, records)), rest, result.returncode) == (sorted(keys), b"", 0)
    assert b"complete: %d keys" % len(keys) in result.stderr


@pytest.mark.parametrize("style", ["lines", "nul", "jsonl"])
def test_on_a_terminal_no_key_can_send_a_control_character(server, style):
    server.call("SET", b"\x1b]0;evil\x07\xc2\x9b", 1)
    screen = on_terminal("scan", server.url, "--format", style)
    assert b"evil" in screen
    assert not re.search(rb"\x1b\]|\x07|\xc2\x9b", screen)


def test_the_bar_moves_on_empty_pages_too(server):
    fill(server, 3000)
    screen = on_terminal("scan", server.url, "--match", "nothing*", "--count", 100, "--rate", 30)
    assert len(set(re.findall(rb"\d+%", screen))) > 3
    assert re.search(rb"0 keys, 0/s.*left", screen)


def saved(path):
    return ffscan.ScanState.from_token(path.read_text())


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)]
)
def test_the_same_command_goes_on_after_a_signal(cluster, tmp_path, stop, status):
    keys, checkpoint, out = fill(cluster, 6000), tmp_path / "checkpoint", tmp_path / "out"
    command = "scan", cluster.url, "--count", 20, "--checkpoint", checkpoint
    with out.open("ab") as file, started(*command, "--rate", 10, stdout=file) as process:
        wait_until(lambda: checkpoint.exists() and saved(checkpoint).progress > 0, "a checkpoint")
        process.send_signal(stop)
        assert process.wait() == status
    second = cli(*command, text=False)
    assert (set((out.read_bytes() + second.stdout).split()), second.returncode) == (keys, 0)
    assert len(second.stdout.split()) < len(keys)
    third = cli(*command)
    assert (third.stdout, third.returncode, "already complete" in third.stderr) == ("", 0, True)


def test_keys_left_in_a_closed_pipe_come_again(server, tmp_path):
    keys = fill(server, 50_000)
    command = "scan", server.url, "--count", 100, "--checkpoint", tmp_path / "checkpoint"
    with started(*command, bufsize=0) as process:
        taken = b"".join(process.stdout.readline() for _ in range(1000))
        time.sleep(1.2)  # The pipe fills up, and a checkpoint falls due.
        process.stdout.close()
        assert (process.wait(), b"Traceback" in process.stderr.read()) == (1, False)
    assert set((taken + cli(*command, text=False).stdout).split()) == keys


def test_a_torn_record_is_not_glued_to_the_next(server, tmp_path):
    fill(server, 1)
    (checkpoint := tmp_path / "checkpoint").write_text(ffscan.ScanState.start().to_token())
    (out := tmp_path / "out").write_bytes(b"ke")
    with (
        out.open("ab") as file,
        started("scan", server.url, "--checkpoint", checkpoint, stdout=file) as process,
    ):
        assert process.wait() == 0
    assert out.read_bytes() == b"ke\t(cut short)\nkey:0\n"


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(server, cluster, tmp_path):
    checkpoint, notes = tmp_path / "checkpoint", tmp_path / "notes"
    notes.write_text("my notes")
    cli("scan", server.url, "--match", "a*", "--checkpoint", checkpoint)
    before = checkpoint.read_text()
    for arguments, reason in [
        ((server.url, "--checkpoint", checkpoint), "has match 'a*'"),
        ((server.url + "/1", "--match", "a*", "--checkpoint", checkpoint), "database 0"),
        ((cluster.url, "--match", "a*", "--checkpoint", checkpoint), "standalone"),
        ((server.url, "--checkpoint", notes), "scan token"),
        ((server.url, "--checkpoint", tmp_path / "no" / "folder"), "cannot write"),
    ]:
        result = cli("scan", *arguments)
        assert (result.returncode, result.stdout, reason in result.stderr) == (2, "", True), result
    assert (checkpoint.read_text(), notes.read_text()) == (before, "my notes")


def test_gaps_are_named_and_have_their_own_status(new_cluster):
    everywhere(cluster := new_cluster(), "CLUSTER", "DELSLOTSRANGE", 5, 9)
    for flags, status in ([], 1), (["--allow-non-covered-slots"], 3):
        result = cli("scan", *flags, env={"FFSCAN_URL": cluster.url})
        assert (result.returncode, "slots 5-9 are missing" in result.stderr) == (status, True)


def test_memory_stays_flat_behind_a_slow_reader(new_server):
    (server := new_server()).call("DEBUG", "POPULATE", 2_000_000)
    with started("scan", server.url) as process:
        lines = process.stdout.read(1_000_000).count(b"\n")
        at_first = peak = usage(process.pid)[0]
        while lines < 1_800_000:
            time.sleep(0.05)
            lines += process.stdout.read(1_000_000).count(b"\n")
            peak = max(peak, usage(process.pid)[0])
        assert lines + process.stdout.read().count(b"\n") == 2_000_000
    assert peak - at_first < 10


def test_a_reader_that_takes_nothing_of_a_short_scan_loses_nothing(server, tmp_path):
    keys, command = fill(server, 100), ("scan", server.url, "--checkpoint", tmp_path / "checkpoint")
    with started(*command) as process:
        select.select([process.stdout], [], [])
        process.stdout.close()
        assert (process.wait(), b"incomplete" in process.stderr.read()) == (1, True)
    assert set(cli(*command, text=False).stdout.split()) == keys


def test_a_full_disk_is_a_failure_that_names_the_missing_slots(server):
    fill(server, 100)
    with open("/dev/full", "w") as full, started("scan", server.url, stdout=full) as process:
        assert (process.wait(), b"slots 0-16383 are missing" in process.stderr.read()) == (1, True)


def test_the_summary_says_when_replicas_were_read(new_cluster, tmp_path):
    fill(cluster := new_cluster(replicas=True), 3000)
    cluster.settle()
    command = "scan", cluster.url, "--read-from", "replica"
    assert "replica" not in cli("scan", cluster.url).stderr
    for flags in ["--count", 20], ["--count", 100_000], ["--match", "nothing*"]:
        assert "(replicas were read)" in cli(*command, *flags).stderr
    assert all(replica.calls("scan") for replica in cluster.replicas.values())

    checkpoint = tmp_path / "checkpoint"
    with (
        (tmp_path / "out").open("ab") as file,
        started(*command, "--count", 10, "--rate", 10, "--checkpoint", checkpoint, stdout=file),
    ):
        wait_until(lambda: checkpoint.exists() and saved(checkpoint).progress > 0, "a checkpoint")
    resumed = cli("scan", cluster.url, "--checkpoint", checkpoint)
    assert re.search("replicas were read|an earlier run may have read replicas", resumed.stderr)

    for replica in cluster.replicas.values():
        replica.call("ACL", "SETUSER", "default", "-scan")
    refused = cli(*command)
    assert refused.returncode == 0
    assert "replicas were read" not in refused.stderr


def test_the_summary_names_no_replicas_where_there_are_none(deployment):
    fill(deployment, 100)
    result = cli("scan", deployment.url, "--read-from", "replica")
    assert re.search(r"complete: 100 keys in [\d.]+ s$", result.stderr)
