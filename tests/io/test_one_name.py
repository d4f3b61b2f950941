"""One name that leads now to this server and now to that one, as a DNS name does in a failover."""

import pytest

import ffscan
from ffscan._scan.observe import survey
from tests.support.mock import forwarding
from tests.support.servers import fill, free_port


@pytest.fixture
def name(stack, new_server):
    """A URL, and two servers. New connections go to the first in the list."""
    servers = [new_server(), new_server()]
    port = stack.enter_context(forwarding(lambda: servers[0].port))
    return f"redis://127.0.0.1:{port}", servers


async def test_a_demoted_primary_fails_a_survey_and_the_next_finds_the_new_one(name):
    url, servers = name
    old, new = servers
    async with ffscan.connect(url) as client:
        old.call("REPLICAOF", "127.0.0.1", free_port())
        for _ in range(2):
            with pytest.raises(ffscan.NodeError, match="is now a replica"):
                await survey(client)
        servers.reverse()
        (node,) = (await survey(client)).nodes
    assert node.process == new.info("server", "run_id")


async def test_writes_follow_the_surveys_to_another_process(name):
    """The old server still takes writes, so only the survey shows that it is the wrong one."""
    url, servers = name
    old, new = servers
    async with ffscan.connect(url) as client:
        await client.execute("SET", "before", 1)
        servers.reverse()
        old.call("REPLICAOF", "127.0.0.1", free_port())
        with pytest.raises(ffscan.NodeError):
            await survey(client)
        old.call("REPLICAOF", "NO", "ONE")
        await survey(client)
        await client.execute("SET", "after", 1)
    assert (old.call("KEYS", "*"), new.call("KEYS", "*")) == ([b"before"], [b"after"])


def test_a_server_that_was_a_replica_from_the_start_is_scanned(new_server):
    keys = fill(server := new_server(), 50)
    server.call("REPLICAOF", "127.0.0.1", free_port())
    assert set(ffscan.scan_keys(server.url)) == keys


@pytest.mark.parametrize("hides_cluster", [False, True])
async def test_a_survey_says_whether_it_met_a_proxy(new_server, hides_cluster):
    server = new_server(*["--rename-command", "CLUSTER", "HIDDEN"] * hides_cluster)
    async with ffscan.connect(server.url) as client:
        assert (await survey(client)).is_proxy is hides_cluster
