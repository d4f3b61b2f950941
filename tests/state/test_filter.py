import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffscan
from ffscan.state import KeyType, ScanState, key_slot, matches, pinned_slot

# Each piece of a pattern, with text that it matches.
PIECES = {
    **{char: [char] for char in (b"a", b"b", b"{", b"}")},
    b"\\{": [b"{"],
    b"\\}": [b"}"],
    b"\\*": [b"*"],
    b"?": [b"a", b"{", b"}"],
    b"[{}a]": [b"a", b"{", b"}"],
    b"*": [b"", b"{x}", b"}", b"{", b"b"],
}


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(list(PIECES)), min_size=1, max_size=7), st.data())
def test_a_pinned_pattern_matches_no_key_outside_its_slot(pieces, data):
    pattern = b"".join(pieces)
    key = b"".join(data.draw(st.sampled_from(PIECES[piece])) for piece in pieces)
    assert matches(pattern, key) or not key
    assert pinned_slot(pattern) in (None, key_slot(key))


@pytest.mark.parametrize(
    "pattern", ["{user*}:x", "*{a}*", "ff:idx:{p:?}:*", "{}{a}*", "a*", "[{]a}*"]
)
def test_a_tag_that_is_not_certain_does_not_pin(pattern):
    assert pinned_slot(pattern) is None


@pytest.mark.parametrize(("pattern", "like"), [("{a}*", "a"), (r"\{a\}*", "a"), ("plain", "plain")])
def test_a_certain_tag_pins(pattern, like):
    assert list(ScanState.start(match=pattern).remaining) == [key_slot(like)]


def test_many_stars_do_not_take_exponential_time():
    assert not matches(b"a*" * 60 + b"b", b"a" * 5000)


@pytest.mark.parametrize("name", ["ZSET", "zSet", KeyType.ZSET])
def test_a_built_in_type_may_have_any_letter_case(name):
    assert ScanState.start(type=name).filter.type is KeyType.ZSET


@pytest.mark.parametrize("name", ["ReJSON-RL", "MBbloom--", "vectorset", "TSDB-TYPE", "tairhash-"])
def test_a_module_type_passes_through(name):
    assert ScanState.start(type=name).filter.type == name


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("strng", "string"),
        ("hashes", "hash"),
        ("sortdsets", "zset"),
        ("sortedset", "zset"),
        ("HashTable", "hash"),
        ("streamsss", "stream"),
    ],
)
def test_a_misspelt_type_is_refused_with_the_right_one(name, meant):
    with pytest.raises(ffscan.ConfigError, match=f"did you mean '{meant}'"):
        ScanState.start(type=name)
