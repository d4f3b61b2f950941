"""Writes that a failover undoes are made again, and a flag cannot be given twice."""

import functools
import json
import zlib

import pytest

import ffscan
from tests.support.running import cli
from tests.support.servers import fill


def test_a_resumed_job_starts_over_if_its_server_has_lost_the_writes(new_cluster, tmp_path):
    fill(cluster := new_cluster(size=1), 1000)
    (server,) = cluster.primaries
    server.call("SAVE")
    job = "delete", cluster.url, "--match=key:*", "--yes", "--count=50"
    checkpoint = "--checkpoint", tmp_path / "checkpoint"
    assert cli(*job, *checkpoint, "--max=600").returncode == 3
    server.kill()
    server.restart()
    cluster.wait_until_ok()
    assert cli(*job, *checkpoint).returncode == 0
    assert server.call("DBSIZE") == 0


@pytest.mark.parametrize("has_restarted", [False, True])
def test_a_checkpoint_of_the_second_release_goes_on(new_cluster, tmp_path, has_restarted):
    """Its credit stands while its fingerprint of the primaries does."""
    fill(cluster := new_cluster(size=1), 1000)
    (server,) = cluster.primaries
    *_, last = ffscan.scan_pages(cluster.url, match="key:*")
    epoch = int(server.call("CLUSTER", "NODES").split()[6])
    primaries = [(server.id, epoch, server.info("server", "run_id"))]
    fields = {
        "ffscan_checkpoint": 1,
        "command": "delete",
        "terms": {},
        "counters": {"primaries": 1 + zlib.crc32(repr(primaries).encode()), "spent": 5},
        "token": last.state.to_token(),
    }
    (checkpoint := tmp_path / "checkpoint").write_text(json.dumps(fields))
    if has_restarted:
        server.restart()
        cluster.wait_until_ok()
    job = "delete", cluster.url, "--match=key:*", "--yes", "--checkpoint", checkpoint, "--max=105"
    preview = [word for word in job if word != "--yes"]
    for command in preview, job:
        assert ("already complete" in cli(*command).stderr) is not has_restarted
    assert server.call("DBSIZE") == (900 if has_restarted else 1000)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--type", "hash", "--type", "string"], "--type is given twice"), (["--match="], "is empty")],
)
def test_a_selection_that_was_not_meant_is_refused(server, flags, cause):
    fill(server, 20)
    result = cli("delete", server.url, "--yes", *flags)
    assert result.returncode == 2
    assert cause in result.stderr
    assert server.call("DBSIZE") == 20


@pytest.mark.parametrize("where", [None, ffscan.Where(no_ttl=True)])
async def test_what_a_resumed_preview_has_covered_is_still_deleted(cluster, where):
    fill(cluster, 300)
    async with ffscan.connect(cluster.url) as client:
        delete = functools.partial(ffscan.delete_keys, client, match="key:*", where=where)
        begun = await delete(limit=50)
        preview = await delete(resume=begun.state, dry_run=True)
        rest = await delete(resume=preview.state.to_token())
    assert (preview.changed, rest.changed, rest.complete) == (250, 250, True)


def test_a_preview_of_a_finished_job_shows_the_keys_that_are_back(new_cluster, tmp_path):
    keys = fill(cluster := new_cluster(size=1), 100)
    (server,) = cluster.primaries
    server.call("SAVE")
    job = "delete", cluster.url, "--match=key:*", "--checkpoint", tmp_path / "checkpoint"
    assert cli(*job, "--yes").returncode == 0
    server.kill()
    server.restart()
    cluster.wait_until_ok()
    preview = cli(*job)
    assert "already complete" not in preview.stderr
    assert len(preview.stdout.split()) == len(keys)


def test_a_finished_job_is_not_called_complete_while_its_server_is_down(new_cluster, tmp_path):
    fill(cluster := new_cluster(size=1), 10)
    job = "delete", cluster.url, "--match=key:*", "--yes", "--checkpoint", tmp_path / "checkpoint"
    assert cli(*job).returncode == 0
    cluster.primaries[0].kill()
    assert cli(*job).stderr.splitlines()[-1].startswith("ffscan: incomplete: ")
