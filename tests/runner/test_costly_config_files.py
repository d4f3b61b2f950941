"""No config file within the size limit takes much time or memory to read."""

import tomllib
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffscan
from ffscan._service.toml_limits import why_too_costly

DEEP = ".".join("a" * 3000)
PARTS = ".".join("a" * 15)
COSTLY = {
    "key": (f"{DEEP} = 1", "16 dotted parts on line 1"),
    "key without a value": (DEEP, "16 dotted parts"),
    "spaced and quoted key": ("""a . "=" .\t',' . """ * 1000 + "a = 1", "16 dotted parts"),
    "table": (f"x = '''\n'''\n[{DEEP}]", "16 dotted parts on line 3"),
    "list of tables": (f"[[{DEEP}]]", "16 dotted parts"),
    "inline table": (f'x = {{y = "#", {DEEP} = 1}}', "16 dotted parts"),
    "many keys": ("".join(f"{i}.{PARTS}=1\n" for i in range(6000)), "10,000 tables"),
    "many tables": ("".join(f"[{i}]\n" for i in range(30_000)), "10,000 tables"),
    "nested lists": ("x = " + "[" * 5000, "not valid TOML"),
    "nested tables": ("timeout = " + f"{{{PARTS} = " * 150 + "1" + "}" * 150, "timeout "),
    "long number": ("timeout = " + "1" * 10_000, "not valid TOML"),
    "long duration": ('timeout = "' + "1" * 260_000 + 'x"', "must be a number of seconds"),
}


@pytest.mark.parametrize(("text", "message"), COSTLY.values(), ids=COSTLY)
def test_a_costly_file_is_refused_in_little_memory(tmp_path, text, message):
    """Each is a `ConfigError` that names the cause."""
    (path := tmp_path / "ffscan.toml").write_text(text)
    load = ffscan.load_config
    tracemalloc.start()
    try:
        with pytest.raises(ffscan.ConfigError, match=message):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


DOTS = "." * 20
PIECES = [DOTS, "#", '"', "'", '""', "''", "\\", '\\"', "\\\\", "\n", "a"]


@settings(max_examples=3000)
@given(st.sampled_from(['"', "'", '"""', "'''"]), st.lists(st.sampled_from(PIECES), max_size=5))
def test_text_ends_where_the_parser_ends_it(quote, pieces):
    """So dots in text or in a comment never count, and a key after the text always does."""
    text = quote + "".join(pieces) + quote
    try:
        tomllib.loads(f"x = {{y = {text}, z = 1}}")
    except ValueError:
        return
    assert not why_too_costly(f"x = {{y = {text}, z = 1}} # {DOTS}")
    assert why_too_costly(f"x = {{y = {text}, {PARTS}.a.a = 1}}")
