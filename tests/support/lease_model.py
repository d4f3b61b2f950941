"""The lease protocol as pure transitions, for a set scored in milliseconds.

Each step takes a `State` and the time, and returns a new state and the step's reply.
"""

import attrs
from attrs import evolve

LEASE = 1000
MAX_ATTEMPTS = 3
LAPSED = "its lease ended while its handler ran: the process died, paused or was cut off"
NOT_OWNER, APPLIED, BURIED = range(3)


@attrs.frozen
class Record:
    owner: bytes | None
    attempts: int
    due: float
    parked: float
    ends: int
    error: str = ""

    def is_leased(self, now):
        return self.owner is not None and now < self.ends


@attrs.frozen
class State:
    scores: dict = attrs.field(factory=dict)
    records: dict = attrs.field(factory=dict)
    checks: dict = attrs.field(factory=dict)
    dead: dict = attrs.field(factory=dict)

    def is_parked(self, member):
        return self.scores.get(member) == self.records[member].parked

    def is_orphan(self, member, now):
        record = self.records.get(member)
        return record is not None and not record.is_leased(now) and not self.is_parked(member)


def without(mapping, member):
    return {key: value for key, value in mapping.items() if key != member}


def zadd(state, member, score):
    return evolve(state, scores={**state.scores, member: score})


def zrem(state, member):
    return evolve(state, scores=without(state.scores, member))


def save(state, member, record):
    checks = {**state.checks, member: record.ends}
    return evolve(state, records={**state.records, member: record}, checks=checks)


def park(state, member, record, until):
    record = evolve(record, ends=until, parked=until + 0.3715)
    return save(zadd(state, member, record.parked), member, record)


def erase(state, member):
    records = without(state.records, member)
    return evolve(state, records=records, checks=without(state.checks, member))


def bury(state, member, error):
    dead = {**state.dead, member: (state.records[member].attempts, error)}
    return evolve(erase(zrem(state, member), member), dead=dead)


def look(state, now):
    for member, record in state.records.items():
        is_timed = state.checks[member] <= now
        if (is_timed or record.error) and state.is_orphan(member, now):
            state = erase(state, member)
        elif is_timed:
            state = evolve(state, checks={**state.checks, member: now + LEASE})
    return state, False


def claim(state, now, token, room):
    claims, buried = [], []
    for score, member in sorted((score, member) for member, score in state.scores.items()):
        record = state.records.get(member)
        if score > now or len(claims + buried) == room or (record and record.is_leased(now)):
            continue
        if record is None or not state.is_parked(member):
            record = Record(None, 0, score, 0, 0)
        if record.attempts >= MAX_ATTEMPTS:
            buried.append((member, LAPSED if record.owner else record.error))
            state = bury(state, *buried[-1])
            continue
        record = evolve(record, owner=token, attempts=record.attempts + 1)
        state = evolve(park(state, member, record, now + LEASE), dead=without(state.dead, member))
        claims.append((member, record.due, record.attempts))
    return state, (claims, buried)


def update(state, now, member, token, verb, delay=0, error=""):
    record = state.records.get(member)
    if record is None or record.owner != token:
        return state, NOT_OWNER
    if verb == "renew" and state.is_parked(member):
        return park(state, member, record, now + LEASE), APPLIED
    if verb == "renew":
        return save(state, member, evolve(record, ends=now + LEASE)), APPLIED
    if not state.is_parked(member):
        return erase(state, member), APPLIED
    if verb == "done":
        return erase(zrem(state, member), member), APPLIED
    if verb in ("at", "after"):
        return erase(zadd(state, member, delay + (now if verb == "after" else 0)), member), APPLIED
    if verb == "release" and record.attempts == 1 and not delay:
        return erase(zadd(state, member, record.due), member), APPLIED
    if verb == "release":
        record = evolve(record, owner=None, attempts=record.attempts - 1)
        return park(state, member, record, now + delay), APPLIED
    if record.attempts >= MAX_ATTEMPTS:
        return bury(state, member, error), BURIED
    return park(state, member, evolve(record, owner=None, error=error), now + delay), APPLIED


def abandon(state, now, token):
    for member in state.records:
        state, _ = update(state, now, member, token, "release")
    return state, None


def forget(state, now, member):
    if state.is_orphan(member, now):
        state = erase(state, member)
    return evolve(state, dead=without(state.dead, member)), member in state.dead


def revive(state, now, member):
    was_dead = member in state.dead
    if was_dead and member not in state.scores:
        state = zadd(state, member, now)
    return evolve(state, dead=without(state.dead, member)), was_dead
