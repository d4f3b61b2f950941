"""TLS, addresses and credentials, and what is said when one of them is wrong."""

import itertools
import subprocess
import time
import traceback

import pytest
import redis
import trustme

import ffscan
from ffscan._service.config import endpoint_of
from ffscan.state import key_slot
from tests.support.mock import forwarding, listening
from tests.support.running import cli, command
from tests.support.servers import everywhere, fill, free_port, wait_until

SECRET = "hunter2-pw"


def scanned(url, **access):
    return set(ffscan.scan_keys(url, count=50, **access))


def refused(url, message, **access):
    started = time.monotonic()
    with pytest.raises(ffscan.Error, match=message) as caught:
        scanned(url, **access)
    assert time.monotonic() - started < 20
    assert "\n" not in str(caught.value)
    assert "hunter" not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.fixture
def pki(tmp_path):
    """A CA, a server certificate that names no IP, and a client certificate."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in "server", "client":
        ca.issue_cert(f"{name}.test").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / f"{name}.pem"
        )
    return tmp_path


def test_tls_to_a_cluster_that_announces_ip_addresses(new_cluster, pki, monkeypatch):
    files = (
        "--tls-cert-file",
        pki / "server.pem",
        "--tls-key-file",
        pki / "server.pem",
        "--tls-ca-cert-file",
        pki / "ca.pem",
    )
    keys = fill(cluster := new_cluster(*files), 300)
    ports = [free_port() for _ in cluster.primaries]
    for server, port in zip(cluster.primaries, ports, strict=True):
        server.call("CONFIG", "SET", "tls-port", port)
    base = f"rediss://127.0.0.1:{ports[0]}"
    ca, name, client = (
        f"ssl_ca_certs={pki}/ca.pem",
        "ssl_server_name=server.test",
        f"ssl_certfile={pki}/client.pem",
    )

    def works():
        try:
            return scanned(f"{base}?{ca}&{name}&{client}", patience=1) == keys
        except ffscan.Error:
            return False  # The nodes have yet to hear of each other's TLS ports.

    wait_until(works, "TLS", 60)
    assert scanned(f"{base}?ssl_cert_reqs=none&{client}") == keys
    refused(f"{base}?{name}&{client}", "set ssl_ca_certs")
    refused(f"{base}?{ca}&{client}", "set ssl_server_name")
    trustme.CA().cert_pem.write_to_path(pki / "other.pem")
    monkeypatch.setenv("SSL_CERT_FILE", f"{pki}/ca.pem")  # The URL's authority replaces these.
    refused(f"{base}?ssl_ca_certs={pki}/other.pem&{name}&{client}", "set ssl_ca_certs")
    refused(f"{base}?{ca}&{name}", "ssl_certfile")
    refused(f"{base}?ssl_ca_certs={pki}/none.pem", "cannot load ssl_ca_certs")
    refused(f"redis://127.0.0.1:{ports[0]}?socket_timeout=1", "rediss://")
    refused(
        f"rediss://{cluster.primaries[0].address}?socket_timeout=1", "redis:// if it has no TLS"
    )


def announce(cluster, setting, values, shows):
    for server, value in zip(cluster.primaries, values, strict=True):
        server.call("CONFIG", "SET", setting, value)

    def known():
        listings = everywhere(cluster, "CLUSTER", "NODES")
        return all((shows % value).encode() in each for value in values for each in listings)

    wait_until(known, "gossip")


async def test_an_address_map_covers_surveys_and_redirects(new_cluster):
    keys = fill(cluster := new_cluster(), 300)
    closed = [free_port() for _ in cluster.primaries]
    mapping = {
        f"127.0.0.1:{port}": each.address
        for port, each in zip(closed, cluster.primaries, strict=True)
    }
    announce(
        cluster,
        "cluster-announce-port",
        [each.port for each in cluster.primaries[:2]] + closed[2:],
        ":%d@",
    )
    refused(cluster.url, f"127.0.0.1:{closed[2]}.*announces.*address_map")
    announce(cluster, "cluster-announce-port", closed, ":%d@")
    refused(cluster.url, "announces.*address_map")
    refused(
        cluster.url,
        "correct that entry",
        address_map=dict.fromkeys(mapping, f"127.0.0.1:{free_port()}"),
    )
    assert scanned(cluster.url, address_map=mapping) == keys
    flags = [part for pair in mapping.items() for part in ("--map", "=".join(pair))]
    assert len(cli("scan", cluster.url, *flags).stdout.split()) == 300
    async with ffscan.connect(cluster.url, address_map=mapping) as client:
        cluster.open_migration(key_slot("a"), cluster.primaries[0])
        assert await client.execute("INCR", "a") == 1
        cluster.finish_migration(key_slot("a"), cluster.primaries[0])
        assert await client.execute("INCR", "a") == 2


def test_announced_host_names_are_used(new_cluster):
    keys = fill(cluster := new_cluster(), 300)
    announce(cluster, "cluster-announce-hostname", ["localhost"] * 3, ",%s")
    wait_until(
        lambda: all(
            each.count(b",localhost") == 3 for each in everywhere(cluster, "CLUSTER", "NODES")
        ),
        "names",
    )
    nowhere = {each.address: f"127.0.0.1:{free_port()}" for each in cluster.primaries}
    assert scanned(cluster.url, address_map=nowhere) == keys


def test_ipv6_unix_sockets_and_a_database_number(new_server, new_cluster, tmp_path):
    server = new_server("--unixsocket", "sock", "--bind", "127.0.0.1", "::1")
    server.pipe([("SELECT", 3), ("SET", "three", 1), ("SELECT", 0), ("SET", "zero", 1)])
    assert scanned(f"valkey://[::1]:{server.port}/3") == {b"three"}
    assert scanned(f"unix://{server.folder}/sock?db=3") == {b"three"}
    assert scanned(f"unix://{server.folder}/sock") == {b"zero"}
    keys = fill(
        cluster := new_cluster("--bind", "127.0.0.1", "::1", "--cluster-announce-ip", "::1"), 300
    )
    assert b" ::1:" in cluster.primaries[0].call("CLUSTER", "NODES")
    assert scanned(cluster.url) == keys


def test_several_seeds_and_one_that_lands_on_another_node_each_time(cluster):
    keys, nodes = fill(cluster, 300), itertools.cycle(cluster.primaries)
    assert scanned(f"redis://127.0.0.1:{free_port()},{cluster.primaries[1].address}") == keys
    with forwarding(lambda: next(nodes).port) as port:
        assert [scanned(f"redis://127.0.0.1:{port}") for _ in range(3)] == [keys] * 3


@pytest.fixture
def guarded(server):
    server.call("ACL", "SETUSER", "app", "on", f">{SECRET}", f">{SECRET}/@#", "~*", "+@all")
    fill(server, 1)
    return f"redis://app@{server.address}"


def test_a_password_comes_from_the_url_the_environment_or_a_file(guarded, monkeypatch, tmp_path):
    (file := tmp_path / "password").write_text(SECRET + "\r\n")
    assert scanned(guarded.replace("@", f":{SECRET}%2F%40%23@")) == {b"key:0"}
    assert (
        cli("scan", guarded, "--password-file", file, env={"FFSCAN_PASSWORD": "wrong"}).stdout
        == "key:0\n"
    )
    piped = subprocess.run(
        command("scan", guarded, "--password-file", "/dev/stdin"),
        input=SECRET,
        capture_output=True,
        text=True,
    )
    assert piped.stdout == "key:0\n"
    monkeypatch.setenv("FFSCAN_PASSWORD", SECRET)
    assert scanned(guarded) == {b"key:0"}


async def test_a_credential_provider_is_asked_on_each_connection(server, guarded):
    class Rotating(redis.CredentialProvider):
        password = SECRET

        def get_credentials(self):
            return "app", self.password

    async with ffscan.connect(server.url, credential_provider=(provider := Rotating())) as client:
        assert await client.execute("ACL", "WHOAMI") == b"app"
        server.pipe(
            [("ACL", "SETUSER", "app", "resetpass", ">new"), ("CLIENT", "KILL", "USER", "app")]
        )
        provider.password = "new"
        time.sleep(0.1)
        assert await client.execute("ACL", "WHOAMI") == b"app"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://app:{secret}@{address}", "scheme"),
        ("app:{secret}@{address}", "scheme"),
        ("redis://app:{secret}x@{address}", "user name or password"),
        ("redis://:{secret}@{address}", "has no password"),
        ("redis://app:{secret}@{address}/99", "no database 99"),
        ("redis://app:{secret}@{address}/abc", "database must be a number"),
        ("redis://app:{secret}@{address}?socket_timout=1", "did you mean 'socket_timeout'"),
        ("redis://app:{secret}@{address}?ssl_ca_certs=x", "rediss://"),
        ("redis://app:{secret}/x@{address}", "%2F"),
        ("redis://app:{secret}#x@{address}", "%23"),
        ("redis://app:{secret}", "host or port"),
        ("redis://{address}?password=a&{secret}", "unknown option"),
        ("redis://{address}?password:{secret}", "unknown option"),
        ("rediss://{address}?ssl_ca_certs=%00", "cannot load"),
        ("redis://app:{secret}@127.0.0.1:99999", "port from 1 to 65535"),
        ("redis://app:{secret}@127.0.0.1:{closed}", "nothing listens"),
        ("unix://app:{secret}@/no/such/socket", "nothing listens"),
    ],
)
def test_a_wrong_url_is_one_line_with_the_cure_and_no_password(server, guarded, url, message):
    refused(url.format(secret=SECRET, address=server.address, closed=free_port()), message)


def test_a_missing_password_and_a_port_that_speaks_something_else(new_server):
    (server := new_server()).call("CONFIG", "SET", "requirepass", SECRET)
    refused(server.url, "needs a password")
    with listening(
        lambda client: (
            client.recv(999),
            client.sendall(b"HTTP/1.1 400 No\r\n\r\n"),
            client.recv(999),
        )
    ) as port:
        for userinfo in "", f":{SECRET}@":
            refused(f"redis://{userinfo}127.0.0.1:{port}", "check the port")


def test_no_password_is_in_a_repr_or_a_usage_error():
    url = f"redis://u:{SECRET}@h"
    cfg = ffscan.Config(url, password=SECRET)
    misuses = (
        [url],
        ["scan", "x", url],
        ["run", "--config", url],
        ["scan", url, "--map", f"a={url}"],
    )
    assert SECRET not in repr((cfg, endpoint_of(cfg))) + "".join(
        cli(*each).stderr for each in misuses
    )
