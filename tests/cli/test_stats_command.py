"""`ffscan stats` on real servers: the screen, the JSON and the exit status."""

import base64
import json
import signal

import pytest

from tests.io.test_acl import user
from tests.keyspace.test_stats import plant
from tests.support.running import cli, on_terminal, started
from tests.support.servers import everywhere, fill, wait_until


@pytest.mark.parametrize(
    ("command", "column"), [("memory|usage", "bytes"), ("pttl", "ttl"), ("type", "type")]
)
def test_it_goes_on_without_a_denied_column(cluster, command, column):
    plant(cluster)
    result = cli("stats", user(cluster, "connect", "scan", "stats", f"-{command}"))
    assert result.returncode == 0
    assert "user:*:cart" in result.stdout
    assert f"Left out: {column}" in result.stdout
    assert f"+{command}" in result.stderr


def test_json_has_the_figures_and_every_name_whole(cluster):
    plant(cluster)
    cluster.call("SET", b"raw\xff", "x" * 100_000)
    record = json.loads(cli("stats", cluster.url, "--format", "json", "--top", 2).stdout)
    assert record["keys"] == 1002
    assert record["families"][0].keys() >= {"pattern", "keys", "bytes", "without_ttl"}
    assert record["biggest"][0]["key"] == "{acme}:report"
    assert base64.b64decode(record["biggest"][1]["key_base64"]) == b"raw\xff"
    assert sum(each["bytes"] for each in record["nodes"]) == record["bytes"]


def test_piped_it_is_plain_and_fits_a_screen(cluster):
    plant(cluster)
    screen = cli("stats", cluster.url).stdout
    assert screen.isascii()
    assert "\x1b" not in screen
    assert max(map(len, screen.splitlines())) <= 100
    assert len(screen.splitlines()) <= 40


def test_an_empty_server_says_so(server):
    assert cli("stats", server.url).stdout == "0 keys, 0 B on 1 node.\nThis is database 0.\n"


def test_names_take_no_effect_on_a_terminal(cluster):
    names = b"[blink]a[/blink]", b":smile:", b"{\x1b]0;title\x07}", "\x9b2J\u202e".encode()
    cluster.pipe(("SET", name, "x") for name in names)
    screen = on_terminal("stats", cluster.url)
    assert b"[blink]a[/blink]" in screen
    assert b":smile:" in screen
    assert [each for each in ("\x1b]", "\x07", "\x9b", "\u202e") if each.encode() in screen] == []


def test_ctrl_c_prints_what_it_has_as_partial(server):
    fill(server, 5000)
    before = server.calls("pttl")
    with started("stats", server.url, "--count", 10, "--rate", 20) as process:
        wait_until(lambda: server.calls("pttl") > before + 50, "some pages")
        process.send_signal(signal.SIGINT)
        screen = process.communicate()[0].decode()
    assert process.returncode == 130
    assert screen.startswith("PARTIAL")
    assert "key:*" in screen


@pytest.mark.parametrize(("flags", "status"), [(["--allow-non-covered-slots"], 3), ([], 1)])
def test_a_slot_that_nobody_serves_does_not_look_complete(new_cluster, flags, status):
    cluster = new_cluster("--cluster-require-full-coverage", "no")
    fill(cluster, 100)
    everywhere(cluster, "CLUSTER", "DELSLOTS", 7)
    result = cli("stats", cluster.url, "--format", "json", "--patience", 0.5, *flags)
    assert result.returncode == status
    assert json.loads(result.stdout)["complete"] is False
    assert "partial" in result.stderr
