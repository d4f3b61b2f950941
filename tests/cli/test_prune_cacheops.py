"""`ffscan prune` beside the real django-cacheops, whose invalidation sets leak."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import cli
from tests.support.servers import wait_until

SHOP = Path(__file__).parents[1] / "support" / "cacheops_shop.py"


class Shop(subprocess.Popen):
    def begin(self, step):
        print(step, file=self.stdin, flush=True)

    def answer(self):
        return json.loads(self.stdout.readline().replace("None", "null"))

    def do(self, step):
        self.begin(step)
        return self.answer()


@pytest.fixture
def shop(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Shop([sys.executable, "-P", SHOP, server.url], text=True, **pipes) as process:
        yield process
        process.kill()


def test_its_leak_is_found_and_mended_under_load_and_invalidation_still_works(server, shop):
    def listed():
        return set(server.call("SUNION", *server.call("KEYS", "conj:*")))

    def cached():
        return set(server.call("KEYS", "q:*"))

    leaked = shop.do("leak")
    wait_until(lambda: len(listed() - cached()) == leaked, "results to expire")

    looked = cli("prune", server.url, "--format", "jsonl")
    assert looked.returncode == 3, looked.stderr
    (leak,) = map(json.loads, looked.stdout.splitlines())
    assert (leak["match"][:5], leak["target"]) == ("conj:", "{member}")

    cached_before = cached()
    shop.begin("serve")
    rule = "--match", leak["match"], "--target", leak["target"]
    pruned = cli("prune", server.url, *rule, "--yes", "--grace", 0.5, "--members-per-second", 1000)
    shop.begin("change_prices_unseen")
    assert (shop.answer() > 0, shop.answer()) == (True, None)
    assert pruned.returncode == 0, pruned.stderr
    assert len(pruned.stdout.splitlines()) >= 400
    assert listed() == cached() > cached_before

    served_from_cache = len(cached())
    assert shop.do("count_stale") == served_from_cache
    shop.do("save_products")
    assert shop.do("count_stale") == 0
