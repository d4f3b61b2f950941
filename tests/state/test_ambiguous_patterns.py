"""`[!k]` means "not k" to a shell and "! or k" to a server, so ffscan takes neither for granted."""

import itertools
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ffscan
from ffscan.state import KeyFilter, MemberState, ScanState
from ffscan.state._patterns import unambiguous
from tests.support.running import cli

AMBIGUOUS, LITERAL, NEGATED = "tmp:[!k]*", r"tmp:[\!k]*", "tmp:[^k]*"
NAMES = ["tmp:keep:1", "tmp:old:1"]
# Release 0.2.0 wrote these for AMBIGUOUS. The second is of a walk through the key `s`.
SCAN_TOKEN = "ffs1.lgfW2SvWeJyLVirJLbCKVsyO1VLSySvNydGJVjJQ0kHDsTrRsTolRaWpOmmJOcWpYIWxANluEKM"
WALK_TOKEN = "ffm1.oCcBs8rkWyJzIiwidG1wOlsha10qIixudWxsLFtdLGZhbHNlLG51bGxd"


@pytest.fixture
def filled(server):
    server.pipe([*(("SET", name, 1) for name in NAMES), ("SADD", "s", *NAMES)])
    return server


def shows_both(message):
    return f"'{NEGATED}'" in message and f"'{LITERAL}'" in message


@pytest.mark.parametrize("command", ["scan", "stats", "delete --yes", "expire --yes --ttl 1h"])
def test_a_command_refuses_it_and_shows_both_spellings(filled, command):
    """It is a usage error, and no key is touched."""
    result = cli(*command.split(), filled.url, "--match", AMBIGUOUS)
    assert (result.returncode, shows_both(result.stderr)) == (2, True)
    assert [filled.call("TTL", name) for name in NAMES] == [-1, -1]


async def test_the_library_refuses_it(filled):
    """Every call that takes a glob does, for keys and for members, and with a saved state too."""
    async with ffscan.connect(filled.url) as client:
        for call in (
            lambda match: ffscan.scan(client, match=match).__aenter__(),
            lambda match: ffscan.scan(
                client, match=match, resume=ScanState.from_token(SCAN_TOKEN)
            ).__aenter__(),
            lambda match: ffscan.scan_members(client, "s", match=match).__aenter__(),
            lambda match: ffscan.key_stats(client, match=match),
            lambda match: ffscan.delete_keys(client, match=match.encode()),
            lambda match: ffscan.expire_keys(client, match=match, ttl=60),
        ):
            with pytest.raises(ffscan.ConfigError, check=lambda error: shows_both(str(error))):
                await call(AMBIGUOUS)


@pytest.mark.parametrize(
    "table", ['"delete"', '"expire"\nttl = "1h"', '"keyspace"\nname = "k"\nhandler = "os:getenv"']
)
def test_a_config_file_is_refused_for_it(tmp_path, table):
    """That happens when the file is read, and so before any run."""
    path = tmp_path / "ffscan.toml"
    path.write_text(f'[[scanners]]\nmatch = "{AMBIGUOUS}"\nkind = {table}')
    with pytest.raises(ffscan.ConfigError, check=lambda error: shows_both(str(error))):
        ffscan.load_config(path, url="redis://127.0.0.1")


@pytest.mark.parametrize("pattern", [rb"a\[!k]", b"[k!]", b"[^!k]", b"[a[!]", b"a!", rb"[\!k]"])
def test_a_mark_that_opens_no_class_is_accepted(pattern):
    """A shell would not take any of these for a negation."""
    assert KeyFilter(pattern).match == pattern


def test_each_spelling_means_what_the_refusal_says(filled):
    """One leaves the character out, and the other takes it."""
    assert list(ffscan.scan_keys(filled.url, match=NEGATED)) == [b"tmp:old:1"]
    assert list(ffscan.scan_keys(filled.url, match=LITERAL)) == [b"tmp:keep:1"]


def test_the_literal_spelling_selects_the_same_keys_on_a_server(server):
    """So a stored scan keeps its meaning, even where the `!` begins a range."""
    alphabet = [bytes([byte]) for byte in b" !#-]^\\a"]
    keys = [b"".join(key) for size in (1, 2) for key in itertools.product(alphabet, repeat=size)]
    server.pipe(("SET", key, 1) for key in keys)

    def selected(pattern):
        return set(server.call("SCAN", 0, "COUNT", 100_000, "MATCH", pattern)[1])

    @settings(max_examples=500)
    @given(st.lists(st.sampled_from([*alphabet, b"[", b"[!", b"[!", b"*"]), max_size=6))
    @example([b"[!-a]"])
    @example([b"[!-]"])
    @example([b"[!-"])
    def same(pieces):
        pattern = b"".join(pieces)
        KeyFilter(literal := unambiguous(pattern))
        assert selected(literal) == selected(pattern)

    same()


@pytest.mark.parametrize("match", [None, LITERAL])
async def test_a_released_token_resumes(filled, match):
    """It needs no pattern or the literal spelling, and selects what it selected before."""
    async with ffscan.connect(filled.url) as client:
        async with ffscan.scan(client, match=match, resume=ScanState.from_token(SCAN_TOKEN)) as it:
            assert [key async for page in it for key in page.keys] == [b"tmp:keep:1"]
        state = MemberState.from_token(WALK_TOKEN)
        async with ffscan.scan_members(client, "s", match=match, resume=state) as it:
            assert [each async for page in it for each in page.members] == [b"tmp:keep:1"]


def test_a_released_checkpoint_resumes_with_the_literal_spelling_alone(filled, tmp_path):
    """The other spelling is another selection, and its refusal shows the one to type."""
    path = tmp_path / "checkpoint"
    fields = {"command": "delete", "terms": {}, "counters": {}, "token": SCAN_TOKEN}
    path.write_text(json.dumps({"ffscan_checkpoint": 1, **fields}))
    delete = "delete", filled.url, "--yes", "--checkpoint", path, "--match"
    refused = cli(*delete, NEGATED)
    assert (refused.returncode, f"'{LITERAL}'" in refused.stderr) == (2, True)
    assert cli(*delete, LITERAL).returncode == 0
    assert [filled.call("EXISTS", name) for name in NAMES] == [0, 1]
