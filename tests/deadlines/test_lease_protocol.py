"""The lease protocol: its promises as pure transitions, and the Lua against those transitions."""

import random
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffscan
from ffscan._deadlines import lease_store
from ffscan._deadlines.claims import retry_delay
from ffscan._deadlines.lease_store import LeaseStore, Update, lease_keys
from ffscan.state import key_slot
from tests.support import lease_model as model

START = 1_800_000_000_000
MEMBERS = [b"a", b"b c", b"\xff\n", b""]
KINDS = ["zadd"] * 3 + ["claim"] * 5 + ["wait"] * 4 + ["update"] * 7
KINDS += ["zrem", "look", "abandon", "forget", "revive"]


def history(seed, length=150):
    """Random steps, stale and repeated ones among them, with the states before and after."""
    dice = random.Random(seed)
    state, now, tickets = model.State(), START, [(b"a", b"stranger")]
    for number in range(length):
        kind, member, before, reply = dice.choice(KINDS), dice.choice(MEMBERS), state, None
        arguments = (member,)
        if kind == "wait":
            now += dice.choice([1, 400, model.LEASE - 1, model.LEASE, model.LEASE + 1])
            continue
        if kind == "zadd":
            scores = [1, float("-inf"), now - 0.123, now + model.LEASE, float("inf")]
            arguments = (member, dice.choice(scores))
        elif kind == "look":
            arguments = ()
        elif kind == "claim":
            arguments = (b"t%d" % number, dice.randint(1, 3))
        elif kind == "abandon":
            arguments = (dice.choice(tickets[-4:])[1],)
        elif kind == "update":
            verb = dice.choice(["renew", "done", "release", "fail", "fail", "after", "at"])
            arguments = (*dice.choice(tickets[-3:]), verb, dice.choice([0, 300]), f"no {number}")
        if kind in ("zadd", "zrem"):
            state = getattr(model, kind)(state, *arguments)
        else:
            state, reply = getattr(model, kind)(state, now, *arguments)
        if kind == "claim":
            tickets += [(claimed, arguments[0]) for claimed, _, _ in reply[0]]
        yield types.SimpleNamespace(
            kind=kind, arguments=arguments, now=now, before=before, reply=reply, after=state
        )


def for_many_histories(test):
    return settings(max_examples=100)(given(seed=st.integers())(test))


@for_many_histories
def test_nobody_claims_a_member_while_a_lease_on_it_holds(seed):
    leases = {}
    for step in history(seed):
        if step.kind == "claim":
            for member, _, _ in step.reply[0]:
                assert leases.get(member, (None, 0))[1] <= step.now
                leases[member] = (step.arguments[0], step.now + model.LEASE)
        elif step.kind == "update" and step.reply != model.NOT_OWNER:
            member, token, verb, *_ = step.arguments
            assert leases.pop(member)[0] == token
            if verb == "renew":
                leases[member] = (token, step.now + model.LEASE)
        elif step.kind == "abandon":
            leases = {key: held for key, held in leases.items() if held[0] != step.arguments[0]}


@for_many_histories
def test_a_filing_ends_only_by_a_claim_that_came_after_it(seed):
    """Until then the member stays in the set, and a cancelled one never comes back."""
    owed = {}
    for step in history(seed):
        if step.kind == "zadd" or (step.kind == "revive" and step.reply):
            owed[step.arguments[0]] = set()
        elif step.kind == "zrem":
            owed.pop(step.arguments[0], None)
        elif step.kind == "claim":
            for member, _, _ in step.reply[0]:
                owed[member].add(step.arguments[0])
        for member in owed.keys() - step.after.scores.keys():
            tokens = owed.pop(member)
            if member in step.after.dead:
                assert len(tokens) >= model.MAX_ATTEMPTS
            else:
                assert step.arguments[2] == "done"
                assert step.arguments[1] in tokens
        assert owed.keys() == step.after.scores.keys()


@for_many_histories
def test_a_step_whose_reply_was_lost_can_be_sent_again(seed):
    for step in history(seed):
        if step.kind in ("update", "abandon", "look", "forget", "revive"):
            again, _ = getattr(model, step.kind)(step.after, step.now, *step.arguments)
            assert again == step.after


@for_many_histories
def test_no_record_outlasts_the_work(seed):
    *_, last = history(seed)
    state = last.after
    for member in MEMBERS:
        state = model.zrem(state, member)
    state, _ = model.look(state, last.now + 100 * model.LEASE)
    assert state == model.State(dead=state.dead)


def stored(server, keys):
    """What the server holds, read as docs/leases.md describes it, and the stuck members."""
    reads = [
        ("ZRANGE", key, 0, -1, "WITHSCORES") for key in (keys.members, keys.checks, keys.stuck)
    ]
    replies = server.pipe([*reads, ("HGETALL", keys.claims), ("HGETALL", keys.dead)])
    scores, checks, stuck, claims, dead = (dict(zip(r[::2], r[1::2], strict=True)) for r in replies)

    def record(text):
        owner, attempts, due, parked, ends, error = text.split(b" ", 5)
        owner = None if owner == b"-" else owner
        return model.Record(
            owner, int(attempts), float(due), float(parked), int(ends), error.decode()
        )

    def letter(text):
        attempts, error = text.split(b" ", 1)
        return int(attempts), error.decode()

    parts = zip((scores, claims, checks, dead), (float, record, float, letter), strict=True)
    return model.State(*({m: read(v) for m, v in part.items()} for part, read in parts)), set(stuck)


async def perform(store, client, step):
    match step.kind, *step.arguments:
        case "zadd", member, score:
            await client.execute("ZADD", "due", repr(score), member)
        case "zrem", member:
            await client.execute("ZREM", "due", member)
        case "claim", token, room:
            return await store.claim(token, room, step.now)
        case "abandon", token:
            return await store.abandon(token, START)
        case "update", member, token, verb, delay, error:
            detail = f"{delay} {error}" if verb == "fail" else str(delay)
            return (await store.update([Update(member, token, verb.encode(), detail.encode())]))[0]
        case _:
            return await getattr(store, step.kind)(*step.arguments)
    return None


@pytest.mark.parametrize("seed", range(12))
async def test_the_lua_does_what_the_model_does(server, monkeypatch, seed):
    """The script is the real one, except that it reads the time from a key."""
    script = lease_store.SCRIPT.replace(b"call('TIME')", b"call('HMGET', 'clock', 's', 'us')")
    monkeypatch.setattr(lease_store, "SCRIPT", script)
    async with ffscan.connect(server.url) as client:
        store = LeaseStore(
            client, b"due", lease=model.LEASE / 1000, max_attempts=model.MAX_ATTEMPTS
        )
        for step in history(seed, 250):
            server.call("HSET", "clock", "s", step.now // 1000, "us", step.now % 1000 * 1000)
            assert await perform(store, client, step) == step.reply, step
            state, stuck = stored(server, lease_keys(b"due"))
            assert state == step.after, step
            assert stuck == {member for member, each in state.records.items() if each.error}


KEY_NAMES = st.lists(st.sampled_from([b"{", b"}", b"a", b":", b"0", b"\xff"]), max_size=6).map(
    b"".join
)


@given(KEY_NAMES)
def test_side_keys_lie_in_the_slot_of_their_set(key):
    assert {key_slot(each) for each in lease_keys(key)} == {key_slot(key)}


@given(KEY_NAMES)
def test_sets_of_one_slot_share_no_side_key(key):
    assert not set(lease_keys(key)) & set(lease_keys(b"{%b}" % key))


@pytest.mark.parametrize(
    ("key", "claims"),
    [
        (b"due", b"ffscan:lease1:{due}:claims:due"),
        (b"carts:{3}", b"ffscan:lease1:{3}:claims:carts:{3}"),
        (b"", b"ffscan:lease1:{3560}:claims:"),
    ],
)
def test_the_names_of_version_1_stay_as_they_are(key, claims):
    assert lease_keys(key).claims == claims


@pytest.mark.parametrize(
    ("backoff", "attempt", "jitter", "delay"),
    [(1, 1, 0, 1), (1, 4, 0, 8), (1, 4, 1, 12), (1, 10**6, 0, 3600), (7200, 3, 0, 7200)],
)
def test_the_delay_doubles_up_to_an_hour(backoff, attempt, jitter, delay):
    assert retry_delay(backoff, attempt, jitter) == delay
