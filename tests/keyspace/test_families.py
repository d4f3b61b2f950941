"""Families are named as a person would name them, and their flags select just their keys."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffscan._jobs.stats.families import Families, shapes, table
from ffscan._jobs.stats.tally import _hashed_parts
from ffscan._keyspace.facts import Facts
from ffscan._scan.hints import check_excludes
from ffscan.state._patterns import matcher
from ffscan.state._slots import hash_tag
from tests.keyspace import naming
from tests.keyspace.naming import keys_of, mixed, rows_of


def keys_for(counts):
    rng = random.Random(1)
    return {template: keys_of(template, count, rng) for template, count in counts.items()}


def table_of(families):
    return {row.pattern: row.totals.keys for row in rows_of(mixed(families))}


def assert_flags_select_just_their_keys(keys):
    rows = rows_of(keys)
    selected = []
    for pattern, exclude, totals in rows:
        assert all(glob.isprintable() for glob in (pattern, *exclude))
        excludes = tuple(glob.encode() for glob in exclude)
        check_excludes(excludes, writes=True)
        fitting = list(filter(matcher((pattern.encode(),)), keys))
        own = list(itertools.filterfalse(matcher(excludes), fitting)) if excludes else fitting
        assert len(own) == totals.keys, pattern
        assert set(totals.examples) <= set(own)
        if len(keys) <= table._SAMPLE:
            assert all(any(map(matcher((glob,)), fitting)) for glob in excludes)
        selected += own
    assert sorted(selected) == sorted(keys)


IDS = {
    "s3:<n>": "s3:*",
    "session:<n>": "session:*",
    "2fa:<n>": "2fa:*",
    "product:v1:<n>": "product:v1:*",
    "product:v2:<n>": "product:v2:*",
    "device:<mac>": "device:*",
    "geo:<ip6>": "geo:*",
    "club:<signed>:member": "club:*:member",
    "token:<base64>": "token:*",
    "fetch:<url>": "fetch:http*",
    "dns:<host>": "dns:*",
    "\xac\xed\0\5t\0\7goods:<n>": "*goods:*",
    "\xac\xed\0\5t\0\7login:<n>": "*login:*",
    "\xac\xed\0\5t\0\x2cbaskets:<uuid>": "*baskets:*",
    "zc:k:c48_GLOBAL_PLUGIN_LIST": "zc:k:c48_GLOBAL_PLUGIN_LIST",
    "sess:<rand32>": "sess:*",
    "user:<n>:cart": "user:*:cart",
    "{user:<n>}:inbox": "{user:*}:inbox",
    "blob:<binary>": "blob:*",
    "order<time>": "order*",
}
WORDS = {
    "page:/product/<slug>": "page:/product/*",
    "report:<month>:<n>": "report:*",
    "link:<short>": "link:*",
    "reset_password_<email>": "reset_password_*",
    "feed:<letters>:items": "feed:*:items",
    "visitor<letters>": "visitor*",
    ":1:django.contrib.sessions.cache<rand32>": ":1:django.contrib.sessions.cache*",
    "<letters>": "*",
}


@pytest.mark.parametrize("count", [1, 3, 300])
def test_an_id_names_no_family_however_few_its_keys(count):
    families = keys_for(dict.fromkeys(IDS, count))
    assert table_of(families) == {IDS[each]: len(keys) for each, keys in families.items()}


@pytest.mark.parametrize("template", WORDS)
@pytest.mark.parametrize("count", [60, 1000])
def test_words_that_vary_make_one_family(template, count):
    families = keys_for({template: count})
    assert table_of(families) == {WORDS[template]: len(families[template])}


@pytest.mark.parametrize("rows", [table.MAX_ROWS, 1500])
def test_families_keep_their_rows_in_a_mix_however_often_the_table_fills(monkeypatch, rows):
    monkeypatch.setattr(table, "MAX_ROWS", rows)
    names = IDS | WORDS
    families = keys_for(dict.fromkeys(names, 1000))
    assert table_of(families) == {names[each]: len(keys) for each, keys in families.items()}


@pytest.mark.parametrize("prefix", ["", "app:"])
def test_dozens_of_tidy_prefixes_are_no_crowd_even_beside_one(prefix):
    tidy = {f"{prefix}{word}:<n>": 20 for word in naming.WORDS}
    found = table_of(
        keys_for(tidy | {prefix + "device:<mac>": 3000, prefix + "<letters>:data": 3000})
    )
    assert found.keys() == {
        prefix + "*:data",
        *(f"{prefix}{w}:*" for w in [*naming.WORDS, "device"]),
    }


def test_a_heavy_key_is_not_lost_among_names_without_a_prefix():
    keys = [*keys_for({"<letters>": 500})["<letters>"], b"mailings"]
    families = Families()
    families.add(Facts(keys, sizes=[50] * 500 + [69_000_000]))
    assert [row[:2] for row in families.rows()] == [("mailings", ()), ("*", ("mailings",))]


def test_totals_count_types_and_what_never_expires():
    families = Families()
    keys = [b"a:1", b"a:22", b"a:3"]
    families.add(Facts(keys, [b"set", b"hash", b"set"], [-1, 5, -1], [10, 200, 3000]))
    [(_, _, totals)] = families.rows()
    assert (totals.keys, totals.size, totals.without_ttl, totals.without_ttl_size) == (
        3,
        3210,
        2,
        3010,
    )
    assert totals.types == {b"set": 2, b"hash": 1}


def test_an_exclude_that_another_covers_is_left_out():
    families = keys_for(dict.fromkeys(["a:<n>", "a:b:<n>", "a:b:<n>:c", "d:<n>"], 20))
    found = {row.pattern: row.exclude for row in rows_of(mixed(families))}
    assert found == {"a:*": ("a:b:*",), "a:b:*": ("a:b:*:c",), "a:b:*:c": (), "d:*": ()}


@pytest.mark.parametrize(
    ("template", "late"),
    [
        ("fetch:<url>", b"fetch:https://shop.example/goods:7"),
        ("blob:<binary>", b"blob:\xff\0goods:7"),
        ("page:<slug>", b"page:red-goods:7"),
        ("query:<n>", b"query:" + b"x" * 300 + b"goods:7"),
    ],
)
def test_flags_spare_a_key_of_another_family_that_no_sample_saw(monkeypatch, template, late):
    monkeypatch.setattr(table, "_SAMPLE", 100)
    monkeypatch.setattr(table, "MAX_ROWS", 400)
    families = keys_for({template: 2000, "\xac\xed\0\5t\0\7goods:<n>": 50})
    assert_flags_select_just_their_keys([*mixed(families), late])


def test_flags_spare_an_unsampled_hash_that_begins_like_a_family(monkeypatch):
    monkeypatch.setattr(table, "_SAMPLE", 100)
    families = keys_for({"<md5>": 2000, "cafe<letters>": 300, "order<n>": 50})
    keys = [*mixed(families), b"cafe" + b"0a" * 14]
    excludes = {row.pattern: row.exclude for row in rows_of(keys)}
    assert excludes == {"*": ("cafe*", "order*"), "cafe*": ("?" * 32,), "order*": ()}
    check_excludes((b"?" * 32,), writes=True)


def test_families_of_plain_ids_need_no_excludes_however_few_keys_were_sampled(monkeypatch):
    monkeypatch.setattr(table, "_SAMPLE", 10)
    families = keys_for(dict.fromkeys(["shop:<n>:order:<uuid>", "shop:<n>:visit:<rand32>"], 500))
    assert [row.exclude for row in rows_of(mixed(families))] == [(), ()]


@pytest.mark.parametrize("seed", range(10))
def test_a_dozen_short_random_ids_make_one_family(seed):
    rng = random.Random(seed)
    keys = [f"pin:{naming.chars(naming.BASE36, 5)(rng)}".encode() for _ in range(12)]
    assert [row.pattern for row in rows_of(keys)] == ["pin:*"]


def test_a_few_words_of_one_length_are_no_ids():
    keys = [b"queue:" + word for word in b"sms pdf csv xml s3a".split()]
    assert len(rows_of(keys)) == len(keys)


@pytest.mark.parametrize("template", ["page:/product/<slug>", "page:/product/<slug>-<n>"])
def test_a_family_that_filled_the_table_does_not_fill_it_again(monkeypatch, template):
    """Folding is slow, so the later keys must go straight to their family."""
    monkeypatch.setattr(table, "MAX_ROWS", 900)
    folds = []
    shrink = Families._shrink
    monkeypatch.setattr(Families, "_shrink", lambda self: folds.append(shrink(self)))
    assert list(table_of(keys_for({template: 6000}))) == ["page:/product/*"]
    assert len(folds) == 1


WORDY = st.lists(st.sampled_from([*"-_:/ ", "ab", "fcab", "abcdef", "http", "shoe", "xkcdqrst"]))


@given(WORDY.map("".join).map(str.encode))
def test_the_short_cut_for_keys_of_plain_words_changes_no_shape(key):
    assert shapes.shapes_of([key]) == shapes._with_marks([key])


def test_the_corpus_is_named_rightly_in_any_order_with_flags_that_select_each_family():
    families = naming.corpus(naming.TUNED + naming.HELD_OUT, seed=0)
    keys = mixed(families)
    rows = rows_of(keys)
    assert len(naming.misses(families, rows)) <= len(families) * 0.03
    assert len(rows) <= len(families) * 1.03
    counts = [(row.pattern, row.totals.keys) for row in rows]
    assert [(row.pattern, row.totals.keys) for row in rows_of(sorted(keys))] == counts
    assert_flags_select_just_their_keys(keys)


def test_keys_that_no_folding_joins_still_fit_the_table(monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 200)
    rng = random.Random(1)
    rows = rows_of([bytes(rng.choices(b":/|#=", k=12)) for _ in range(3000)])
    assert len(rows) <= 200
    assert sum(row.totals.keys for row in rows) == 3000


PIECES = [*map(str.encode, "ab19:{}\n*[]\\?@.-é\x1b|$^%,' "), b"\xff", b"user", b"\\d", b"\\x41"]
AWKWARD = st.lists(st.sampled_from(PIECES))
KEYS = st.lists(AWKWARD.map(b"".join) | st.binary(max_size=300), max_size=40, unique=True)


@given(KEYS)
def test_the_flags_of_each_family_select_just_its_keys_whatever_they_are(keys):
    assert_flags_select_just_their_keys(keys)


@given(KEYS)
def test_a_page_is_hashed_as_its_keys_are(keys):
    assert _hashed_parts(keys) == [hash_tag(key) or key for key in keys]
