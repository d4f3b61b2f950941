"""Each recipe does its job when it is followed from the page's own text, on its example data.

A test takes the steps that the page leaves to the reader, such as editing a list.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import everywhere, free_port, wait_until

PAGE = (Path(__file__).parent.parent / "docs/recipes.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))


def blocks(title, language):
    return re.findall(f"```{language}\n(.*?)```", SECTIONS[title], re.S)


class Reader:
    """Types the commands of one recipe into a shell, in their order."""

    def __init__(self, title):
        self.title = title
        self.lines = "".join(blocks(title, "sh")).splitlines()
        self.addresses = {}
        """The test's own address for each of the page's."""

    def next_line(self):
        line = self.lines.pop(0)
        for theirs, ours in self.addresses.items():
            line = line.replace(theirs, ours)
        if line.startswith("export "):
            name, _, value = line.removeprefix("export ").partition("=")
            os.environ[name] = value
            return self.next_line()
        return re.sub("^(?=ffscan|uvicorn)", f"{shlex.quote(sys.executable)} -m ", line)

    def run(self, status=0):
        result = subprocess.run(self.next_line(), shell=True, capture_output=True, text=True)
        assert result.returncode == status, result
        return result.stdout


@pytest.fixture
def reader(request, cluster, tmp_path, monkeypatch):
    """A reader of the recipe that the test is named after, who must get to its end."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(re.search(r"export (\w+)=redis://localhost:6379", PAGE)[1], cluster.url)
    fill()
    (title,) = [title for title in SECTIONS if name_of_test(title) == request.node.name]
    reader = Reader(title)
    yield reader
    assert reader.lines == []


def fill():
    (program,) = blocks("A server to try things on", "python")
    exec(program, {})


def name_of_test(title):
    return "test_" + re.sub(r"\W+", "_", title.lower())


def keys_of(deployment, pattern):
    return {key for keys in everywhere(deployment, "KEYS", pattern) for key in keys}


def values_of(deployment, pattern):
    keys = sorted(keys_of(deployment, pattern))
    return dict(zip(keys, deployment.pipe(("GET", key) for key in keys), strict=True))


def test_each_recipe_has_a_test():
    *recipes, _example_data = SECTIONS
    assert set(map(name_of_test, recipes)) <= globals().keys()


def test_find_out_why_my_cache_is_full(reader, cluster):
    def ttls():
        return cluster.pipe(("TTL", f"session:{i}") for i in range(8000))

    def first_family(table):
        """Its name, keys, share without a TTL and type. Sizes depend on the server."""
        return re.search(r"^Families.*\n(\S+) +(\S+) .* (\S+) +(\S+) *$", table, re.M).groups()

    assert first_family(reader.run()) == first_family(blocks(reader.title, "text")[0])
    assert len(reader.run().splitlines()) == ttls().count(-1) == 6000
    reader.run()
    new = [ttl for ttl in ttls() if not 0 < ttl <= 3600]
    assert len(new) == 6000
    assert 86_000 < min(new) < max(new) - 3000 < 87_000


def test_clean_up_with_exceptions_and_undo(reader, cluster):
    before, kept = values_of(cluster, "tmp:*"), keys_of(cluster, "tmp:keep:*")
    assert (len(before), len(kept)) == (400, 40)
    reader.run()
    listed = Path("to-delete.txt")
    listed.write_text(listed.read_text().replace("tmp:17\n", ""))
    reader.run()
    assert keys_of(cluster, "tmp:*") == {*kept, b"tmp:17"}
    reader.run()
    assert values_of(cluster, "tmp:*") == before


def test_mend_a_leaking_index(reader, cluster):
    def members():
        tags = cluster.pipe(("SMEMBERS", f"tag:{i}") for i in range(20))
        return {page for tag in tags for page in tag}

    assert reader.lines[1] in reader.run(status=3)
    assert (len(reader.run().splitlines()), len(members())) == (3600, 4000)
    reader.run()
    assert members() == {b"page:%d" % i for i in range(400)}


def test_check_a_migration(reader, cluster, server, monkeypatch):
    def copy(keys):
        dumps = cluster.pipe(("DUMP", key) for key in keys)
        ttls = cluster.pipe(("PTTL", key) for key in keys)
        copies = zip(keys, ttls, dumps, strict=True)
        server.pipe(("RESTORE", key, max(ttl, 0), dump, "REPLACE") for key, ttl, dump in copies)

    monkeypatch.setenv("NEW_URL", "")  # So that the recipe's own value is taken back afterwards.
    reader.addresses = {"redis://localhost:6380": server.url}
    copy(list(keys_of(cluster, "*")))
    server.pipe(
        [("DEL", "tmp:1"), ("SREM", "tag:3", "page:3"), ("PERSIST", "page:5"), ("SET", "stray", 1)]
    )
    reader.run(status=3)
    records = map(json.loads, Path("differences.jsonl").read_text().splitlines())
    found = {each["key"]: each["difference"] for each in records}
    assert found == {"tmp:1": "missing", "tag:3": "value", "page:5": "ttl", "stray": "extra"}
    copy(["tmp:1", "tag:3", "page:5"])
    server.call("DEL", "stray")
    reader.run()


def test_keep_a_policy(reader, cluster):
    reader.run()
    policy = Path("policy.toml")
    entries = re.split(r"^(?=\[\[families\]\])", policy.read_text(), flags=re.M)
    (drafted,) = [entry for entry in entries if 'match = "session:*"' in entry]
    assert "durable = true" in drafted
    policy.write_text(policy.read_text().replace(drafted, blocks(reader.title, "toml")[0]))
    reader.lines *= 2  # The check runs again and again.
    assert re.search(r"1 violation\.\nsession:\* +no_ttl: 6,000", reader.run(status=3))
    cluster.pipe(("EXPIRE", f"session:{i}", 86_400) for i in range(8000))
    reader.run()


def test_run_timers_in_a_web_application(reader, cluster, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    reader.addresses = {"8000": str(free_port())}
    Path("shop.py").write_text(blocks(reader.title, "python")[0])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(shlex.split(reader.next_line()), **pipes) as app:
        try:
            assert any("Uvicorn running" in line for line in app.stderr)
            reader.run()
            reader.run()
            wait_until(lambda: cluster.call("ZRANGE", "reminders", 0, -1) == [b"18"], "a reminder")
            assert re.search(r"1 waiting|waiting +1\b", reader.run())
        finally:
            app.terminate()
        output, log = app.communicate()
    assert re.findall("Reminding .*", output) == ["Reminding 17"]
    assert "Application shutdown complete" in log
