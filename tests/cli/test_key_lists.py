"""`--keys-from`: what was printed reads back exactly, and what is unclear is refused."""

import codecs
import os
import pty

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ffscan import ConfigError
from ffscan._cli import formats
from ffscan._cli.key_lists import read_keys
from ffscan._keyspace.facts import Facts
from tests.cli.shell import shell
from tests.support.servers import fill

PIECES = [
    *(b"a", b" ", b"\t", b"\n", b"\r", b"\0", b'"', b"\\", b"\\x41", b"{", b"[", b"\xc3\xa9"),
    *(b'{"key": "a"}', b"\t-1", b"\tstring", b"\t12", formats.TORN),
    *(codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
]
KEYS = st.lists(st.sampled_from(PIECES), max_size=3).map(b"".join) | st.binary(max_size=6)
RUNS = st.tuples(
    st.lists(KEYS, max_size=4), st.lists(st.sampled_from(formats.COLUMNS), unique=True)
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "list").write_bytes(content)
        return list(read_keys(str(tmp_path / "list")))

    return read


@pytest.mark.parametrize("style", ["lines", "nul", "jsonl"])
@settings(max_examples=150)
@given(runs=st.lists(RUNS, max_size=3))
@example(runs=[([piece], []) for piece in reversed(PIECES)])
@example(runs=[([b"a\n" * 100_000, b"b"], [])])
def test_whatever_was_printed_reads_back_also_over_several_runs(read, style, runs):
    printed = b""
    for keys, columns in runs:
        facts = Facts(keys, [b"ReJSON-RL"] * len(keys), [-1] * len(keys), [56] * len(keys))
        printed += formats.render_facts(facts, columns, style, terminal=False)
    assert read(printed) == [key for keys, _ in runs for key in keys]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_list_saved_on_windows(read, encoding):
    text = '\ufeff{a}:é\r\n\r\n"b "\thash\r\n{"db": 0, "key": "c"}\r\n  \r\nd e'
    assert read(text.encode(encoding)) == ["{a}:é".encode(), b"b ", (0, b"c"), b"d e"]


@pytest.mark.parametrize("end", [b"\n", b"\0"])
def test_a_record_that_is_marked_as_torn_is_no_key(read, end):
    assert read(end.join([b"a", b"user:1" + formats.TORN, b"user:12", b""])) == [b"a", b"user:12"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a\n\nb \n", "line 3: a space"),
        (b"a\tnote\n", "line 1: a tab"),
        (b"a\rb\r", "line 1: an invisible"),
        (b"caf\xe9\n", "line 1: .* save the list as UTF-8"),
        (b'"a\\nb"\n', "line 1: it begins with a quote"),
        (b'["a", "b"]\n', "line 1: .* JSON array"),
        (b'{"key": "a\n', "line 1: it looks like JSON"),
        (b'{"name": "a"}\n', "line 1: it looks like JSON"),
        (b'{"key": "a", "key_base64": "Yg=="}\n', "line 1: it looks like JSON"),
        (b"a\0b\nc\n", "record 2: lines are mixed"),
        (b"a\nb\n" + formats.TORN + b"\0c\0", "record 1: lines are mixed"),
        ("ab\n".encode("utf-16-le"), "record 3: .* another encoding"),
        ("ab\n".encode("utf-32"), "record 1: .* another encoding"),
        ("ab\n".encode("utf-16")[:-1], "begins as UTF-16"),
    ],
)
def test_an_unclear_record_is_refused_with_its_number(read, content, words):
    with pytest.raises(ConfigError, match=words):
        read(content)


def test_what_is_no_list_is_refused(tmp_path):
    ends = pty.openpty()
    (file := tmp_path / "list").write_text("a\n")
    for name, words in [
        (tmp_path / "absent", "No such file"),
        (tmp_path, "Is a directory"),
        (os.ttyname(ends[1]), "is a terminal"),
        (file, "the same file"),
    ]:
        with pytest.raises(ConfigError, match=words):
            list(read_keys(str(name), [file]))
    for end in ends:
        os.close(end)


def test_a_preview_can_be_piped_to_a_delete(cluster, tmp_path):
    fill(cluster, 50, b"tmp:%d \n")
    kept = fill(cluster, 50, b"tmp:%d")
    line = "ffscan delete --match 'tmp:* ?' --format nul | ffscan delete --keys-from - --yes"
    assert shell(line, cluster, tmp_path).returncode == 0
    assert {key for each in cluster.primaries for key in each.call("KEYS", "*")} == kept


def test_a_delete_from_a_list_goes_on_from_its_checkpoint(cluster, tmp_path):
    keys = sorted(fill(cluster, 300))
    (tmp_path / "l").write_bytes(b"\n".join(keys[1:]))
    line = "ffscan delete --keys-from l --checkpoint c --count 20 --yes --max "
    first, second = (shell(line + most, cluster, tmp_path) for most in ("150", "300"))
    assert (first.returncode, second.returncode) == (3, 0)
    assert sorted((first.stdout + second.stdout).encode().split()) == keys[1:]
    assert cluster.call("EXISTS", keys[0])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("echo a > l; scan --keys-from l > l", "has emptied it"),
        ("printf 'a\\nb \\n' | ffscan delete --keys-from - --yes", "line 2"),
        (
            "for key in a b; do echo $key | scan --keys-from - --checkpoint c; done",
            "another list",
        ),
    ],
)
def test_a_bad_list_is_status_2_and_changes_nothing(server, tmp_path, line, words):
    server.call("SET", "a", 1)
    result = shell(line, server, tmp_path)
    assert (result.returncode, server.call("EXISTS", "a")) == (2, 1)
    assert words in result.stderr
