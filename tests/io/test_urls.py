"""What a URL means, as people paste it."""

import os
import ssl
import struct
import traceback
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ffscan
from ffscan._io.endpoint import parse_endpoint
from ffscan._service.config import endpoint_of
from tests.support.mock import listening
from tests.support.running import cli
from tests.support.servers import fill, free_port


def test_a_sentinel_url_names_the_sentinels_the_service_and_two_logins():
    endpoint = parse_endpoint(
        "rediss+sentinel://app:data@a,b:5000/main/2?sentinel_username=watch&sentinel_password=own"
    )
    assert endpoint.seeds == ("a:26379", "b:5000")
    assert endpoint.sentinel.service == "main"
    assert endpoint.db == 2
    assert endpoint.tls
    assert endpoint.credentials.get_credentials() == (b"app", b"data")
    assert endpoint.sentinel.credentials.get_credentials() == (b"watch", b"own")


def test_the_data_servers_password_is_never_the_sentinels(monkeypatch):
    def login():
        endpoint = parse_endpoint("valkey+sentinel://:data@a/main", password="data")
        return endpoint.sentinel.credentials.get_credentials()

    monkeypatch.setenv("FFSCAN_PASSWORD", "data")
    assert login() == ()
    monkeypatch.setenv("FFSCAN_SENTINEL_PASSWORD", "own")
    assert login() == (b"own",)


@pytest.mark.parametrize(
    "url",
    [
        "sentinel://a:26379;sentinel://b:26379",
        "redis+sentinel://a:26379",
        "redis://a?sentinel_password=x",
        "redis+sentinel://a/0/main",
    ],
)
def test_a_sentinel_url_of_another_form_is_shown_the_right_one(url):
    with pytest.raises(ffscan.ConfigError, match=r"redis\+sentinel://.*/service"):
        parse_endpoint(url)


@pytest.mark.parametrize(
    ("pasted", "clean"),
    [
        ('"redis://:pw@a/1"', "redis://:pw@a/1"),
        (" 'redis://a'\r\n", "redis://a"),
        ("\u201credis://a\u201d", "redis://a"),
        ('REDIS_URL="redis://default:pw@a:6379"', "redis://default:pw@a"),
        ('"REDIS_URL=redis://a"', "redis://a"),
        ("export CELERY_RESULT_BACKEND=redis://a/1", "redis://a/1"),
        ("broker_url = 'redis://a?password=x'", "redis://:x@a"),
        ("redis://a?health_check_interval=30&socket_keepalive=True&db=2", "redis://a/2"),
        ("redis://a?ssl=False", "redis://a"),
        ("redis+unix:///run/r.sock?db=3", "unix:///run/r.sock?db=3"),
        ("redis+socket://:pw@/run/r.sock?virtual_host=3", "unix://:pw@/run/r.sock?db=3"),
        ("redis://:pw@a:1/2, redis://:pw@b:2/2", "redis://:pw@a:1,b:2/2"),
        ("redis://a;redis://b", "redis://a,b"),
        ('"postgresql+psycopg://u:pw@a/db"', "postgresql://u:pw@a/db"),
    ],
)
def test_a_pasted_url_means_the_same_as_its_clean_form(pasted, clean):
    assert endpoint_of(ffscan.Config(pasted)) == endpoint_of(ffscan.Config(clean))


@pytest.mark.parametrize(
    ("url", "verify_mode", "checks_name"),
    [
        ("rediss://a?ssl_cert_reqs=CERT_REQUIRED", ssl.CERT_REQUIRED, True),
        ("rediss://a?ssl_cert_reqs=CERT_OPTIONAL", ssl.CERT_REQUIRED, True),
        ("rediss://a?ssl_cert_reqs=CERT_NONE", ssl.CERT_NONE, False),
        ("rediss://a?ssl_check_hostname=false", ssl.CERT_REQUIRED, False),
        ("redis://a?ssl=true", ssl.CERT_REQUIRED, True),
    ],
)
def test_other_clients_tls_options_verify_what_they_say(url, verify_mode, checks_name):
    context = parse_endpoint(url).tls
    assert context.verify_mode == verify_mode
    assert context.check_hostname is checks_name


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("a:6380,password=x,ssl=True,abortConnect=False", "rediss://:password@host:port"),
        ("redis://127.0.0.1:7001,password=Top@Secret1", "redis://:password@host:port"),
        ("redis-cli --tls -u redis://default:x@a:6379", "rediss://:password@host:port"),
        ("clustercfg.a.cache.example:6379", "redis://host:6379"),
        ("rediss://a,redis://b", "differ in more than their hosts"),
        ("redis://a/0,redis://b/1", "differ in more than their hosts"),
        ("rediss://a?ssl=false", "drop one"),
        ("redis+sentinel://a/main?ssl_ca_certs=x", r"start it with rediss\+sentinel://"),
        ("redis://a?ssl=maybe", "true or false"),
        ("rediss://a?ssl_cert_reqs=", "required or none"),
        ("redis://:\ud800@a", "not valid Unicode"),
        ("postgresql://u:%ff@a/db", "not UTF-8"),
        ("postgresql://u:x\0@a/db", "NUL"),
    ],
)
def test_a_url_that_cannot_be_used_is_told_its_cure(url, message):
    with pytest.raises(ffscan.ConfigError, match=message):
        ffscan.Config(url)


PLACES = [
    "redis://:{}@host",
    "redis://user:{}@host:1/0",
    "redis://{}@host",
    "redis://host?password={}",
    "redis://:{0}@host,redis://:{0}@other",
    "unix://:{}@/socket",
    "redis+sentinel://:{}@host/service",
    "redis+sentinel://host/service?sentinel_password={}",
    "postgresql://user:{}@host/db",
    "postgresql://host/db?password={}",
]
WRONG_PLACES = [
    "host:1,password={},ssl=True",
    "redis://host:1,password={}",
    "redis://host:1,ssl=True, Password={}",
    "redis://host:1;pwd={}",
    "redis://host:1&password={}",
    "redis://host:1 -a {}",
    "redis-cli -u redis://:{}@host",
    "sentinel://:{0}@host;sentinel://:{0}@other",
    "redis+sentinel://host/service,password={}",
    "postgresql://host,password={}",
    "postgresql://host/db&password={}",
    "postgresql://host/db password={}",
]
MARK = "zqx"
PUNCTUATION = [*"@:/?#&,;=%[] '\"\\\n\udcff", "", ":1", "://", ",redis://", "%40", "?db="]
passwords = st.lists(st.sampled_from(PUNCTUATION), max_size=4).map(
    lambda marks: MARK + "".join(each + MARK for each in marks)
)


@settings(max_examples=1000)
@given(st.sampled_from(PLACES + WRONG_PLACES), passwords, st.sampled_from(["", '"']))
@example("redis://host:1,password={}", f"{MARK}@{MARK}", "")
@example("redis://host?password={}", f"{MARK},redis://{MARK}", "")
def test_no_part_of_a_password_becomes_a_host_or_reaches_a_message(place, password, quotes):
    """The password is not encoded, so the URL is either refused or read with all of it hidden."""
    try:
        endpoint = endpoint_of(ffscan.Config(quotes + place.format(password) + quotes))
    except ffscan.ConfigError as error:
        visible = "".join(traceback.format_exception(error, limit=0))
    else:
        visible = repr((endpoint, getattr(endpoint, "options", None)))
    assert MARK not in visible


@given(st.binary(min_size=1), st.sampled_from(["redis://:{}@host", "redis://host?password={}"]))
def test_any_bytes_can_be_a_password_once_percent_encoded(password, place):
    endpoint = parse_endpoint(place.format(quote(password, safe="")))
    assert endpoint.credentials.get_credentials() == (password,)


def test_the_command_hides_a_misplaced_password_wherever_the_url_comes_from(tmp_path):
    url = f"redis://127.0.0.1:{free_port()},password={MARK}@127.0.0.1:{free_port()}"
    (file := tmp_path / "ffscan.toml").write_text(f'url = "{url}"')
    for result in (
        cli("scan", url),
        cli("scan", env={"FFSCAN_URL": url}),
        cli("run", "--config", file),
    ):
        assert result.returncode == 2
        assert "password after its address" in result.stderr
        assert MARK not in result.stderr


def test_a_password_without_its_colon_is_shown_the_right_form(new_server):
    (server := new_server()).call("CONFIG", "SET", "requirepass", MARK)
    result = cli("scan", f"redis://{MARK}@{server.address}")
    assert result.returncode != 0
    assert "redis://:password@host" in result.stderr
    assert MARK not in result.stderr


def test_a_password_that_is_not_utf8_works_from_every_source(server, monkeypatch, tmp_path):
    raw = b"caf\xe9"
    text = os.fsdecode(raw)
    server.call("ACL", "SETUSER", "app", "on", b">" + raw, "~*", "+@all")
    keys = fill(server, 1)
    url = f"redis://app@{server.address}"
    (file := tmp_path / "password").write_bytes(raw)

    class Provider:
        def get_credentials(self):
            return "app", text

    for written in text, "caf%E9":
        assert set(ffscan.scan_keys(url.replace("@", f":{written}@"))) == keys
        assert set(ffscan.scan_keys(f"{url}?password={written}")) == keys
    assert set(ffscan.scan_keys(url, password=text)) == keys
    assert set(ffscan.scan_keys(url, password_file=file)) == keys
    assert set(ffscan.scan_keys(url, credential_provider=Provider())) == keys
    monkeypatch.setenv("FFSCAN_PASSWORD", text)
    assert set(ffscan.scan_keys(url)) == keys


async def test_postgres_says_that_it_cannot_send_such_a_password():
    cfg = ffscan.Config(f"postgresql://u@127.0.0.1:{free_port()}/db", password="\udce9", cycles=1)
    with pytest.raises(ffscan.AccessError, match="password is not UTF-8"):
        await ffscan.run_scanners(cfg)


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("no such database: nodb", ffscan.AccessError),
        ("no such database: passwords", ffscan.AccessError),
        ("unsupported startup parameter: options", ffscan.AccessError),
        ("client_login_timeout (server down)", ffscan.NodeError),
    ],
)
async def test_pgbouncers_refusal_is_given_in_its_own_words(words, kind):
    """The replies are those of PgBouncer 1.18, which gives 08P01 as the code of each."""

    def refuse(client):
        client.recv(999)
        body = f"SFATAL\0C08P01\0M{words}\0\0".encode()
        client.sendall(b"E" + struct.pack("!i", len(body) + 4) + body)

    with listening(refuse) as port:
        url = f"postgresql://u@127.0.0.1:{port}/nodb?sslmode=disable&gssencmode=disable"
        with pytest.raises(ffscan.Error) as caught:
            await ffscan.run_scanners(ffscan.Config(url, cycles=1))
    assert words in str(caught.value)
    assert type(caught.value) is kind
