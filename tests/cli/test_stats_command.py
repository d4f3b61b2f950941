"""`ffscan stats` on real servers: the screen, the JSON and the exit status."""

import base64
import json
import re
import shlex
import signal
import subprocess

import attrs
import pytest
import trio

from ffscan._reports.html import render_html
from ffscan._reports.report import StatsReport
from ffscan._reports.screen import render_screen
from tests.io.test_acl import user
from tests.keyspace.test_stats import plant, stats_of
from tests.reports.shop import HOSTILE
from tests.support.running import cli, command, on_terminal, started
from tests.support.servers import everywhere, fill, wait_until


@pytest.mark.parametrize(
    ("denied", "column"), [("memory|usage", "bytes"), ("pttl", "ttl"), ("type", "type")]
)
def test_it_goes_on_without_a_denied_column(cluster, denied, column):
    plant(cluster)
    result = cli("stats", user(cluster, "connect", "scan", "stats", f"-{denied}"))
    assert result.returncode == 0
    assert "user:*:cart" in result.stdout
    assert f"Left out: {column}" in result.stdout
    assert f"+{denied}" in result.stderr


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
    assert len(screen.splitlines()) <= 45


def test_an_empty_server_says_so(server):
    assert cli("stats", server.url).stdout.endswith("0 keys, 0 B on 1 node.\nThis is database 0.\n")


def test_it_opens_with_the_memory_and_finds_a_leak_in_another_database(new_server):
    server = new_server("--maxmemory", 50_000_000, "--maxmemory-policy", "volatile-lru")
    fill(server, 10)
    server.pipe([("SELECT", 3), ("RPUSH", "celery", *["x" * 1000] * 1234), ("SELECT", 0)])
    screen = cli("stats", server.url).stdout
    assert re.match(r"Memory: .* of maxmemory 50.0 MB .*volatile-lru.\nThe keys do not exp", screen)
    assert re.search(r"^celery +3 +1 +1\.\d MB", screen, re.M)
    assert re.search(r"^celery +3 +1,234 +1\.\d MB", screen, re.M)
    assert "celery" not in cli("stats", f"{server.url}/0").stdout


def test_the_flags_of_a_family_can_be_copied_into_a_shell(server):
    prefix = "it's-a-$HOME-of-" + "long-words-" * 8
    server.pipe(("SET", f"{prefix}:{n}", 1) for n in range(50))
    fill(server, 5)
    lines = cli("stats", server.url).stdout.splitlines()
    assert f"{prefix}:*" in lines
    flags = next(line for line in lines if line.startswith("  --match"))
    line = f"{shlex.join(command('scan', server.url))} {flags}"
    assert len(subprocess.check_output(line, shell=True).splitlines()) == 50


def test_an_estimate_is_marked_on_the_screen_and_on_the_page(server):
    plant(server)
    stats = trio.run(stats_of, server)
    guess = attrs.evolve(stats.biggest[0], bytes=69_000_000, is_estimate=True)
    report = StatsReport(whole=attrs.evolve(stats, biggest=(guess,), estimated_keys=1), top=5)
    for text in render_screen(report, terminal=False), render_html(report):
        assert "~69.0 MB" in text
        assert "an estimate (~) for 1 key" in text


def test_the_page_holds_names_as_text_and_refers_to_nothing(server):
    server.pipe(("SET", name, 1) for name in HOSTILE)
    page = cli("stats", server.url, "--format", "html").stdout
    assert "&lt;script&gt;window.hacked=true&lt;/script&gt;" in page
    assert page.count("<script") == 1
    assert not re.search(r"<img|<link|href=|url\(|https?:", page)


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


@pytest.mark.parametrize("style", ["table", "json", "html"])
@pytest.mark.parametrize(("denied", "cure"), [("-info", "+info"), ("-select", "+select")])
def test_a_database_out_of_sight_passes_no_policy(server, tmp_path, style, denied, cure):
    server.pipe([("SELECT", 3), ("SET", "leak", 1), ("SELECT", 0), ("SET", "fine", 1)])
    (policy := tmp_path / "policy.toml").write_text('[[families]]\nmatch = "fine"\ndurable = true')
    url = user(server, "connect", "scan", "stats", denied)
    result = cli("stats", url, "--policy", policy, "--format", style)
    assert result.returncode == 3
    assert ('"complete": false' if style == "json" else "PARTIAL") in result.stdout
    assert cure in result.stdout
    assert "NOT PASSED" in result.stderr


def test_any_top_lists_so_many_big_keys_and_keeps_every_family(server, tmp_path):
    names = [
        "cart",
        "user",
        "feed",
        "mail",
        "lock",
        "rate",
        "page",
        "geo",
        "club",
        "shop",
        "team",
        "chat",
        "task",
        "note",
        "file",
        "item",
    ]
    server.pipe(("SET", f"{name}:{n}", 1) for name in names for n in range(30))
    flags = "stats", server.url, "--format", "json", "--top", 12
    (old := tmp_path / "old.json").write_text(cli(*flags).stdout)
    record = json.loads(cli(*flags, "--since", old).stdout)
    assert (len(record["biggest"]), len(record["families"]), record["other_families"]) == (
        12,
        12,
        4,
    )
    assert [each["trend"] for each in record["growth"]["changes"]] == ["kept"] * 16
