"""Config files as people write them, and the `Config` that they give."""

import pickle

import pytest

import ffscan
from ffscan._service.config import endpoint_of
from tests.support.running import cli

FILE = """\
url = "redis://u:filed-secret@from-file"
partitions = 8
timeout = "1m"
shard = "1/2"
namespace = "acme"

[address_map]
"10.0.0.1:7000" = "localhost:17000"

[[scanners]]
kind = "suspension_timeout"
interval = "500ms"
via = "script"

[[scanners]]
kind = "index_reconciler"
interval = 45
repair = true
lanes = ["mail"]
namespace = "other"
"""
EXPECTED = ffscan.Config(
    "redis://u:filed-secret@from-file",
    partitions=8,
    timeout=60,
    shard=(1, 2),
    address_map={"10.0.0.1:7000": "localhost:17000"},
    scanners=[
        ffscan.SuspensionTimeoutScanner(interval=0.5, via="script", namespace="acme"),
        ffscan.IndexReconciler(repair=True, lanes=["mail"], namespace="other"),
    ],
)


@pytest.fixture
def load(tmp_path):
    def load(text, **overrides):
        (path := tmp_path / "ffscan.toml").write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
        return ffscan.load_config(path, **overrides)

    return load


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n"),
        FILE.replace('= "', '= " ').replace('"\n', ' " \n'),
        FILE.replace("script", "Script")
        .replace("500ms", "500 MS")
        .replace("index_rec", "INDEX_REC"),
        FILE.replace("true", '"TRUE"').replace("= 8", '= "8"').replace("= 45", '= "0.75m"'),
    ],
    ids=["clean", "bom", "crlf", "spaces", "case", "quoted"],
)
def test_files_as_people_save_them_give_the_same_config(load, text):
    assert load(text) == EXPECTED


def test_a_file_in_utf_16_is_refused_with_the_cure(load):
    with pytest.raises(ffscan.ConfigError, match="is not UTF-8; save it in that encoding"):
        load(FILE.encode("utf-16"))


def test_arguments_beat_the_environment_which_beats_the_file(load, monkeypatch, tmp_path):
    def login(cfg):
        endpoint = endpoint_of(cfg)
        return endpoint.seeds[0], endpoint.credentials.get_credentials()[-1]

    (tmp_path / "password").write_text("in-password-file\n")
    with_file = 'password_file = "password"\n' + FILE
    assert login(load(FILE)) == ("from-file:6379", b"filed-secret")
    assert login(load(with_file)) == ("from-file:6379", b"in-password-file")
    assert login(load(with_file, url="redis://:flag@from-flag")) == ("from-flag:6379", b"flag")
    monkeypatch.setenv("FFSCAN_PASSWORD", "env")
    assert login(load(FILE)) == login(load(with_file)) == ("from-file:6379", b"env")
    monkeypatch.setenv("FFSCAN_URL", "redis://from-env")
    assert login(load(FILE)) == ("from-env:6379", b"env")
    assert login(load(FILE, url="redis://:flag@from-flag")) == ("from-flag:6379", b"flag")
    assert [each.namespace for each in load(FILE, namespace="flag").scanners] == ["flag", "flag"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("partitions", "partitons", r"toml:2: .*'partitons'; did you mean 'partitions'"),
        ("repair", "repiar", r"toml:18: scanners\[1\] .*did you mean 'repair'"),
        ('"10.0.0.1:7000" = "localhost:17000"', 'dry_run = "true"', "toml:8: .*above that table"),
        ("suspension_timeout", "builtins:dict", "makes no scanner"),
        ("via =", "url =", r"toml:13: .*above the first"),
        ("suspension_timeout", "suspension", "did you mean 'suspension_timeout'"),
        ('kind = "index_reconciler"', "", "needs a kind"),
        ('"500ms"', '"5 parsecs"', "toml:12: .*interval must be a number of seconds"),
        ('"500ms"', '"1ms"', "interval .* at least 0.01"),
        ('"500ms"', "true", "interval must"),
        ("= 8", "= 100000", "toml:2: .*partitions .* 16,384"),
        ('"1m"', "0", "toml:3: .*timeout .* at least"),
        ('"acme"', '""', "toml:5: .*namespace .* not empty"),
        ('namespace = "acme"', 'instance_tag = "blue"', "toml:5: .*key=value"),
        ("url =", "```toml\nurl =", "not valid TOML.*line 1.*Markdown"),
        ("= 8", "= 8.5", "whole number"),
        ("true", "True", "not valid TOML.*line 18.*lower case"),
        ("true", '"no"', "true or false"),
        ('["mail"]', '"mail"', "list"),
        ('"1/2"', '"2/2"', "shard must be"),
        ("suspension_timeout", "no_such_module:Scanner", "cannot be imported"),
        ("[address_map]", "# " + "x" * 300_000, "larger than 256 KiB"),
        ('-file"', "-file", "not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_place_and_no_password(load, old, new, message):
    with pytest.raises(ffscan.ConfigError, match=message) as caught:
        load(FILE.replace(old, new))
    assert "secret" not in str(caught.value)


def test_the_file_is_blamed_only_for_a_value_that_it_gave(load):
    with pytest.raises(ffscan.ConfigError, match=r"^partitions must"):
        load(FILE, partitions=0)
    assert load(FILE.replace("= 8", "= 0"), partitions=8) == EXPECTED


def test_users_own_scanners_and_handlers_are_found_beside_the_file(server, tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Count:\n"
        "    name, partitions = 'count', 1\n"
        "    def __init__(self, interval, by): self.interval, self.by = interval, by\n"
        "    async def scan_partition(self, ctx): ctx.record(counted=self.by)\n"
        "async def handle(ctx, item): return 'seen'\n"
    )
    (tmp_path / "ffscan.toml").write_text(
        f'url = "{server.url}"\n'
        '[[scanners]]\nkind = "mine:Count"\ninterval = "2s"\nby = 3\n'
        '[[scanners]]\nkind = "deadline"\nname = "due"\nkey = "due"\nunit = "seconds"\n'
        'handler = "mine:handle"\n'
    )
    server.call("ZADD", "due", 1, "a")
    result = cli("run", "--config", tmp_path / "ffscan.toml", "--once")
    assert (result.stdout, result.returncode) == (
        "count: clean: 3 counted\ndue: clean: 1 seen\n",
        0,
    )


@pytest.mark.parametrize(
    "source", ["raise SystemExit(0)", "def make(): raise SystemExit(0)"], ids=["import", "call"]
)
def test_a_module_that_exits_is_a_mistake_and_no_success(server, tmp_path, source):
    (tmp_path / "leaving.py").write_text(source)
    (tmp_path / "ffscan.toml").write_text('[[scanners]]\nkind = "leaving:make"')
    result = cli("run", server.url, "--config", tmp_path / "ffscan.toml", "--once")
    assert result.returncode == 2
    assert "SystemExit" in result.stderr


def test_a_config_can_be_pickled(load):
    assert pickle.loads(pickle.dumps(load(FILE, password="p"))) == load(FILE, password="p")


class OwnScanner:
    name, interval = "own", 1

    def __init__(self, **attributes):
        vars(self).update(attributes)

    async def scan_partition(self, ctx): ...


@pytest.mark.parametrize(
    ("scheme", "attributes", "message"),
    [
        ("postgresql", {"supported_backends": ("redis",)}, "own works on Redis keys"),
        ("redis", {"supported_backends": ("postgres",)}, "own works on PostgreSQL"),
        (
            "redis",
            {"supported_backends": "redis"},
            r"scanners\[0\].supported_backends must be a tuple",
        ),
        ("redis", {"quiet_outcomes": "seen"}, "quiet_outcomes must be a set"),
        (
            "redis",
            {"find_partitioning": lambda site: None},
            "find_partitioning must be an async function",
        ),
    ],
)
def test_a_scanner_is_held_to_what_it_says_of_itself(scheme, attributes, message):
    with pytest.raises(ffscan.ConfigError, match=message):
        ffscan.Config(f"{scheme}://127.0.0.1", scanners=[OwnScanner(**attributes)])


def test_a_scanner_may_refuse_the_settings():
    def check_run_config(*, backend, partitions):
        raise ffscan.ConfigError(f"not {partitions} on {backend}")

    scanner = OwnScanner(check_run_config=check_run_config)
    with pytest.raises(ffscan.ConfigError, match=r"scanners\[0\]: not 7 on redis"):
        ffscan.Config("redis://127.0.0.1", scanners=[scanner], partitions=7)
