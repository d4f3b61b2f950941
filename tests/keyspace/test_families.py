"""Families fold ids and crowds of words, and their totals stay exact."""

import base64
import random
import string
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffscan._jobs.stats import families
from ffscan._jobs.stats.families import Families, Totals, outlines_of, patterns_of
from ffscan._jobs.stats.tally import _hashed_parts
from ffscan.state import matches
from ffscan.state._slots import hash_tag

RNG = random.Random(1)


@pytest.fixture(autouse=True)
def _same_keys_in_any_order_of_tests():
    RNG.seed(1)


def word(length=8):
    return "".join(RNG.choices(string.ascii_lowercase, k=length)).encode()


def table_of(keys):
    table = Families()
    for pattern in patterns_of(outlines_of(keys)) if keys else []:
        table.add(pattern, Totals(1, 10))
    return {pattern: totals.keys for pattern, totals in table.rows()}


MAKERS = {
    "user:*:cart": lambda n: b"user:%d:cart" % n,
    "user:*:profile": lambda n: b"user:%d:profile" % n,
    "session:*": lambda n: b"session:%s" % str(uuid.UUID(int=RNG.getrandbits(128))).encode(),
    "cache:page:*": lambda n: b"cache:page:%s" % RNG.randbytes(16).hex().encode(),
    "token:*": lambda n: b"token:%s" % base64.b64encode(RNG.randbytes(18), b"xY"),
    "login:*:tries": lambda n: b"login:%s.%s@%s.org:tries" % (word(), word(), word()),
    "feed:*:items": lambda n: b"feed:%s:items" % word(),
    "{*}:inbox": lambda n: b"{%s}:inbox" % word(),
    "limit:*:*": lambda n: b"limit:10.0.%d.%d:2031-04-%02d" % (n // 256, n % 256, n % 28),
    "blob:*": lambda n: b"blob:\xff%s" % RNG.randbytes(12),
    "order*": lambda n: b"order%d" % n,
    "visitor*": lambda n: b"visitor%s" % word(),
    "*": lambda n: word(12),
}


@pytest.mark.parametrize("pattern", MAKERS)
@pytest.mark.parametrize("count", [60, 1000])
def test_one_kind_of_key_is_one_family(pattern, count):
    assert table_of([MAKERS[pattern](n) for n in range(count)]) == {pattern: count}


@pytest.mark.parametrize("rows", [10_000, 1000])
def test_mixed_kinds_stay_apart_however_often_the_table_fills(monkeypatch, rows):
    monkeypatch.setattr(families, "MAX_ROWS", rows)
    keys = [make(n) for n in range(2000) for make in MAKERS.values()]
    assert table_of(keys) == dict.fromkeys(MAKERS, 2000)


def test_nearly_all_tokens_with_separators_in_them_fold():
    keys = [b"token:%s" % base64.urlsafe_b64encode(RNG.randbytes(18)) for _ in range(1000)]
    assert table_of(keys)["token:*"] >= 990


def test_a_small_family_is_found_among_countless_prefixes():
    keys = [b"%s:data" % word() for _ in range(30_000)]
    keys += [b"user:%d:cart" % n for n in range(100)]
    RNG.shuffle(keys)
    assert table_of(keys) == {"*:data": 30_000, "user:*:cart": 100}


def test_dozens_of_real_families_are_no_crowd():
    names = [word() for _ in range(60)]
    assert len(table_of([b"app:%s:%d" % (name, n) for name in names for n in range(20)])) == 60


def test_keys_that_no_folding_joins_still_fit_the_table(monkeypatch):
    monkeypatch.setattr(families, "MAX_ROWS", 200)
    table = table_of([bytes(RNG.choices(b":/|#=", k=12)) for _ in range(3000)])
    assert len(table) <= 200
    assert sum(table.values()) == 3000


AWKWARD = st.lists(st.sampled_from([*map(str.encode, "ab19:{}\n*[\\?@.-é\x1b"), b"\xff"]))
KEYS = st.lists(AWKWARD.map(b"".join) | st.binary(max_size=300), max_size=40)


@given(KEYS)
def test_any_keys_are_all_counted_under_printable_globs_that_match_them(keys):
    table = table_of(keys)
    assert sum(table.values()) == len(keys)
    assert all(pattern.isprintable() for pattern in table)
    assert all(any(matches(each.encode(), key) for each in table) for key in keys if key)


@given(KEYS)
def test_a_page_is_hashed_as_its_keys_are(keys):
    assert _hashed_parts(keys) == [hash_tag(key) or key for key in keys]
