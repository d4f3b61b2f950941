"""The pure comparison: equal data is the same however it is told, and any one change is found."""

from hypothesis import given
from hypothesis import strategies as st

from ffscan._jobs.compare.values import meaning

WORDS = st.binary(max_size=70) | st.sampled_from([b"0", b"-0", b"1", b"01", b"1.0", b"4294967296"])
ITEMS = {
    "set": st.just(1),
    "hash": WORDS,
    "zset": st.floats(allow_nan=False, allow_subnormal=False),
    "stream": st.tuples(WORDS, WORDS),
}


@st.composite
def changed_values(draw):
    """A type, a value, and that value with one item added, removed, replaced or moved."""
    type = draw(st.sampled_from(["string", "list", *ITEMS]))
    if type in ITEMS:
        names = st.integers(1, 99) if type == "stream" else WORDS
        value = draw(st.dictionaries(names, ITEMS[type], min_size=1, max_size=20))
        edits = st.tuples(names | st.sampled_from(list(value)), ITEMS[type])
        name, item = draw(edits.filter(lambda edit: value.get(edit[0]) != edit[1]))
        changed = value | {name: item}
    else:
        items = st.integers(0, 255) if type == "string" else WORDS
        value = draw(st.lists(items, min_size=1, max_size=40))
        at, changed = draw(st.integers(0, len(value) - 1)), list(value)
        match draw(st.sampled_from(["add", "replace", "move"])):
            case "replace":
                changed[at] = draw(items)
            case "move":
                changed.append(changed.pop(at))
        if changed == value:
            changed.insert(at, draw(items))
        if type == "string":
            value, changed = bytes(value), bytes(changed)
    return type, *draw(st.permutations([value, changed]))


def reply_with(type, value, random):
    """The value as some server tells it, with its own order, digits and extra fields."""
    if type in ("string", "list"):
        return value
    if type == "stream":
        entries = [[b"%d-0" % id, list(value[id])] for id in sorted(value)]
        pending = [[b"1-0", b"c", random.randrange(10**12), random.randrange(9)]]
        group = [b"name", b"g", b"last-delivered-id", b"1-0", b"pending", pending]
        extra = random.choice([[], [b"entries-added", random.randrange(99)]])
        return [b"last-generated-id", b"99-0", *extra, b"entries", entries, b"groups", [group]]
    names = random.sample(list(value), len(value))
    if type == "set":
        return names
    if type == "zset":
        value = {name: random.choice([b"%.17g", b"%r"]) % score for name, score in value.items()}
    return [word for name in names for word in (name, value[name])]


def told(type, value, random):
    return meaning.content_of(type, reply_with(type, value, random))


@given(changed_values(), st.randoms(use_true_random=False))
def test_equal_data_is_the_same_however_it_is_told(case, random):
    type, value, _ = case
    assert meaning.disparity(type, told(type, value, random), told(type, value, random)) is None


@given(changed_values(), st.randoms(use_true_random=False))
def test_any_single_change_is_found_and_looks_the_same_each_time(case, random):
    type, *values = case
    once, again = (
        meaning.disparity(type, *[told(type, value, random) for value in values]) for _ in range(2)
    )
    assert once.kind == "value"
    assert once == again
    assert not meaning.are_plainly_equal(type, *[reply_with(type, each, random) for each in values])


def test_payloads_prove_equality_across_versions_only_for_types_that_all_servers_share():
    def payloads(version):
        return [bytes([type]) + b"body" + bytes([version]) * 10 for type in (0, 16, 7, 22)]

    assert meaning.unequal_payloads(payloads(12), payloads(12)) == []
    assert meaning.unequal_payloads(payloads(12), payloads(80)) == [3]
    assert meaning.unequal_payloads([None, b"\0a" + bytes(10)], [b"\0b" + bytes(10)] * 2) == [0, 1]


@given(st.integers(0, 10**12), st.integers(0, 60_000), st.integers(0, 9000), st.integers(1, 9000))
def test_the_time_between_two_readings_neither_makes_nor_hides_a_difference(ttl, wait, slack, over):
    first = [ttl + wait] * 3 + [meaning.NO_TTL] * 2
    second = [ttl + slack, ttl + slack + over, meaning.NO_TTL, ttl, meaning.NO_TTL]
    assert meaning.unequal_ttls(first, second, -wait, slack) == [1, 2, 3]
    assert meaning.unequal_ttls(second, first, wait, slack) == [1, 2, 3]
