"""What a preview shows in a terminal."""

import re

from ffscan._cli.preview import Preview
from tests.support.running import cli, on_terminal


def test_a_terminal_gets_families_and_a_total_where_a_pipe_gets_every_key(server):
    server.call("DEBUG", "POPULATE", 3000, "tmp:job", 1000)
    server.call("DEBUG", "POPULATE", 20, "tmp:[b]", 10)
    server.call("DEBUG", "POPULATE", 5, "tmp:keep")
    arguments = "delete", server.url, "--match", "tmp:*", "--exclude", "tmp:keep:*"
    screen = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", on_terminal(*arguments).decode())
    size = sum(server.pipe(("MEMORY", "USAGE", key) for key in server.call("KEYS", "tmp:[^k]*")))
    assert re.search(
        r"tmp:job:\* +3,000 +3\.\d MB\s+(tmp:job:\d+\s+){3}tmp:\\\[b\]:\* +20 ", screen
    )
    assert re.search(rf"3,020 keys of {size / 1e6:.1f} MB would be freed", screen)
    assert "keep" not in screen
    assert len(cli(*arguments).stdout.splitlines()) == 3020
    assert server.call("DBSIZE") == 3025


def test_a_pattern_wider_than_the_terminal_stays_on_one_line(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    prefix = "views.decorators.cache.cache_header.shop.catalogue.products:"
    preview = Preview()
    preview.add([f"{prefix}1".encode()], [10])
    assert f"{prefix}*" in preview.render("would be freed")
