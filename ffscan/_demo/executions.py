"""Sample FlowFabric executions, stored as FlowFabric stores them.

    fabric = Fabric(partitions=8)                      # prefix="p" is the old key layout
    due = fabric.execution("suspended", timeout_at=PAST, behavior="cancel", flow=True)
    fabric.load(cluster, [due, *(fabric.execution(state) for state in STATES)])
    cluster.send([("ZREM", due.lane_key, due.id)])     # plant some drift

This shares no code with the scanners, so that it can be used to judge them. A keyspace is
`{key: {"type": ..., "value": ...}}`, where the value is a dict for a hash or a zset, a list for
a set, a list or a stream (of `[id, fields]`), and text for a string.
"""

import binascii
import itertools
import json
import random
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import attrs

from ffscan._demo.servers import Command

Keyspace = dict[str, dict[str, Any]]

PAST, FUTURE, NEVER = 1_700_000_000_000, 4_102_444_800_000, 9_999_999_999_999
BEHAVIORS = ("fail", "cancel", "expire", "auto_resume", "escalate")
TOKEN = "sample:5ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2"
"""The credential in every waitpoint."""


class _State(NamedTuple):
    phase: str
    index: str | None
    public: str
    reason: str = "none"
    eligibility: str = "not_applicable"
    ownership: str = "unowned"
    attempt: str = "attempt_interrupted"
    outcome: str = "none"


def _runnable(index: str | None, public: str, reason: str, eligibility: str) -> _State:
    return _State("runnable", index, public, reason, eligibility, attempt="pending_first_attempt")


def _blocked(cause: str, reason: str, public: str = "rate_limited") -> _State:
    return _runnable(f"blocked:{cause}", public, reason, f"blocked_by_{cause}")


def _unleased(ownership: str) -> _State:
    return _State("active", "active", "active", "waiting_for_worker", ownership=ownership)


def _terminal(public: str, outcome: str) -> _State:
    return _State("terminal", "terminal", public, attempt="attempt_terminal", outcome=outcome)


_STATES = {
    "eligible": _runnable("eligible", "waiting", "waiting_for_worker", "eligible_now"),
    "delayed": _runnable("delayed", "delayed", "waiting_for_delay", "not_eligible_until_time"),
    "resume_delayed": _State(
        "runnable", "delayed", "delayed", "waiting_for_resume_delay", "not_eligible_until_time"
    ),
    "blocked_dependencies": _blocked("dependencies", "waiting_for_children", "waiting_children"),
    "blocked_budget": _blocked("budget", "waiting_for_budget"),
    "blocked_quota": _blocked("quota", "waiting_for_quota"),
    "blocked_route": _blocked("route", "waiting_for_capable_worker"),
    "blocked_operator": _blocked("operator", "paused_by_operator"),
    "blocked_lane_state": _blocked("lane_state", "paused_by_policy")._replace(index=None),
    "leased": _State("active", "active", "active", ownership="leased", attempt="running_attempt"),
    "lease_expired": _unleased("lease_expired_reclaimable"),
    "lease_revoked": _unleased("lease_revoked"),
    "suspended": _State("suspended", "suspended", "suspended", "waiting_for_signal"),
    "escalated": _State("suspended", "suspended", "suspended", "paused_by_operator"),
    "completed": _terminal("completed", "success"),
    "failed": _terminal("failed", "failed"),
    "cancelled": _terminal("cancelled", "cancelled"),
    "expired": _terminal("expired", "expired"),
    "skipped": _terminal("skipped", "skipped"),
}
STATES = tuple(_STATES)
"""Every healthy state. All but `blocked_lane_state` call for a lane index."""


class Deployment(Protocol):
    def send(self, commands: Iterable[Command]) -> list[Any]: ...


@attrs.frozen(kw_only=True)
class Execution:
    """One healthy execution. `attrs.evolve` gives the same one in another state."""

    id: str
    partition: int
    tag: str
    state: str = attrs.field(validator=attrs.validators.in_(_STATES))
    lane: str = "default"
    namespace: str = "default"
    tags: Mapping[str, str] = attrs.field(factory=dict)
    priority: int = 0
    created_at: int = PAST - 60_000
    changed_at: int = PAST - 30_000
    """The last transition: when it was blocked, suspended or completed."""
    until: int = FUTURE
    """The end of a delay or of a live lease."""
    timeout_at: int | None = FUTURE
    """A suspension's deadline, None for none. For `escalated`, the one that has passed."""
    behavior: str | None = "fail"
    """None leaves the field out."""
    extra_waitpoints: int = 0
    """Above 0, the suspension also has the three keys of a multi-signal condition."""
    attempt: int = 0
    stream: bool = False
    """Whether the attempt wrote output."""
    flow: bool = False
    core: Mapping[str, str] = attrs.field(factory=dict)
    """Core fields to overwrite. The indexes take no notice."""

    def key(self, suffix: str) -> str:
        return f"ff:exec:{self.tag}:{self.id}:{suffix}"

    def index_key(self, name: str) -> str:
        """An index of the partition, such as `suspension_timeout` or `all_executions`."""
        return f"ff:idx:{self.tag}:{name}"

    def lane_index_key(self, kind: str, lane: str | None = None) -> str:
        """A lane index, such as `eligible` or `blocked:quota`, by default in its own lane."""
        return self.index_key(f"lane:{lane or self.lane}:{kind}")

    @property
    def core_key(self) -> str:
        return self.key("core")

    @property
    def suspension_key(self) -> str:
        return self.key("suspension:current")

    @property
    def attempt_key(self) -> str:
        return f"ff:attempt:{self.tag}:{self.id}:{self.attempt}"

    @property
    def stream_key(self) -> str:
        return f"ff:stream:{self.tag}:{self.id}:{self.attempt}:meta"

    @property
    def waitpoint_ids(self) -> list[str]:
        """The main one first."""
        return [self._related(16 + n) for n in range(1 + self.extra_waitpoints)]

    @property
    def waitpoint_keys(self) -> list[str]:
        return [f"ff:wp:{self.tag}:{id}" for id in self.waitpoint_ids]

    @property
    def flow_id(self) -> str:
        return self._related(1) if self.flow else ""

    @property
    def lane_key(self) -> str | None:
        """The lane index that its state calls for."""
        kind = _STATES[self.state].index
        return self.lane_index_key(kind) if kind else None

    @property
    def entries(self) -> dict[str, int]:
        """Its score in each sorted set that it belongs in."""
        entries = {key: self._lane_score()} if (key := self.lane_key) else {}
        if self.state == "suspended" and self.timeout_at:
            entries[self.index_key("suspension_timeout")] = self.timeout_at
        if self.state in ("leased", "lease_expired"):
            entries[self.index_key("lease_expiry")] = self._lease_end()
        return entries

    def records(self) -> Keyspace:
        """The keys that are its own, which is all but the indexes."""
        state = _STATES[self.state]
        claimed = state.attempt != "pending_first_attempt"
        records = {self.core_key: _hash(self._core(state, claimed))}
        if self.tags:
            records[self.key("tags")] = _hash(dict(self.tags))
        if state.phase == "suspended":
            records |= self._suspension()
        if claimed and self.stream:
            records[self.stream_key] = _hash({"closed_at": "", "closed_reason": ""})
        return records

    def _related(self, number: int) -> str:
        """A uuid for something that belongs to this execution."""
        return f"{number:08x}{self.id[-28:]}"

    def _lease_end(self) -> int:
        return self.changed_at if self.state == "lease_expired" else self.until

    def _lane_score(self) -> int:
        match _STATES[self.state].index:
            case "eligible":
                return self.created_at - self.priority * 10**12
            case "delayed":
                return self.until
            case "active":
                return self._lease_end()
            case "suspended":
                return self.timeout_at or NEVER
            case "blocked:dependencies":
                return self.created_at
        return self.changed_at

    def _core(self, state: _State, claimed: bool) -> dict[str, str]:
        suspended, detail = state.phase == "suspended", ""
        if self.state == "resume_delayed":
            detail = f"resume delay {self.until - self.changed_at}ms after signal go"
        elif self.state == "escalated":
            detail = f"suspension escalated: timeout at {self.timeout_at}"
        return {
            "execution_id": self.id,
            "namespace": self.namespace,
            "lane_id": self.lane,
            "current_lane": self.lane,
            "priority": str(self.priority),
            "flow_id": self.flow_id,
            "lifecycle_phase": state.phase,
            "ownership_state": state.ownership,
            "eligibility_state": state.eligibility,
            "blocking_reason": state.reason,
            "blocking_detail": detail,
            "terminal_outcome": state.outcome,
            "attempt_state": state.attempt,
            "public_state": state.public,
            "current_attempt_index": str(self.attempt) if claimed else "",
            "current_suspension_id": self._related(2) if suspended else "",
            "current_waitpoint_id": self._related(16) if suspended else "",
            "created_at": str(self.created_at),
            "last_transition_at": str(self.changed_at),
            "last_mutation_at": str(self.changed_at),
            "completed_at": str(self.changed_at) if state.phase == "terminal" else "",
            "delay_until": str(self.until) if self.state == "delayed" else "",
            "lease_expires_at": str(self._lease_end()) if state.phase == "active" else "",
            **self.core,
        }

    def _suspension(self) -> Keyspace:
        id, (main, *others) = self._related(2), self.waitpoint_ids
        suspension = {
            "suspension_id": id,
            "waitpoint_id": main,
            "attempt_index": str(self.attempt),
            "reason_code": "waiting_for_signal",
            "timeout_at": "" if self.timeout_at is None else str(self.timeout_at),
            "closed_at": "",
            "close_reason": "",
        }
        if self.behavior is not None:
            suspension["timeout_behavior"] = self.behavior
        if self.state == "escalated":
            suspension.update(
                reason_code="waiting_for_operator_review", timeout_at="", timeout_behavior=""
            )
        if not self.tag.startswith("{p:"):
            listed = [{"waitpoint_id": each, "waitpoint_key": f"wpk:{each}"} for each in others]
            suspension["additional_waitpoints_json"] = json.dumps(listed) if listed else "[]"
        elif others:
            raise ValueError("the old layout has no additional waitpoints")
        attempt = {"suspended_at": str(self.changed_at), "suspension_id": id}
        records = {
            self.suspension_key: _hash(suspension),
            self.attempt_key: _hash({"attempt_state": "suspended", **attempt}),
        }
        waitpoint = {"execution_id": self.id, "state": "active", "waitpoint_token": TOKEN}
        for key in self.waitpoint_keys:
            records[key] = _hash(dict(waitpoint))
            records[f"{key}:condition"] = _hash({"closed": "0"})
        if others:
            satisfied = f"{self.suspension_key}:satisfied_set"
            records[satisfied] = {"type": "set", "value": [f"wp:wpk:{main}"]}
            records[f"{satisfied}:signals"] = {"type": "set", "value": [self._related(3)]}
            records[f"{self.suspension_key}:member_map"] = _hash({f"wp:wpk:{main}": "members[0]"})
        return records


class Fabric:
    """A FlowFabric installation: its key layout, and a seeded source of execution ids."""

    def __init__(self, *, partitions: int = 256, prefix: str = "fp", seed: int = 0) -> None:
        self.partitions, self.prefix = partitions, prefix
        self._random = random.Random(seed)

    def execution(self, state: str, *, partition: int | None = None, **fields: Any) -> Execution:
        """A new execution in one of `STATES`. `fields` are those of `Execution`."""
        if partition is not None and not 0 <= partition < self.partitions:
            raise ValueError(f"there is no partition {partition} among {self.partitions}")
        while True:
            name = uuid.UUID(int=self._random.getrandbits(128), version=4)
            hashed = binascii.crc_hqx(name.bytes, 0) % self.partitions
            # The old layout derives the partition from the id, so draw until one fits.
            if self.prefix != "p" or partition in (None, hashed):
                break
        number = hashed if partition is None else partition
        tag = f"{{{self.prefix}:{number}}}"
        id = str(name) if self.prefix == "p" else f"{tag}:{name}"
        return Execution(id=id, partition=number, tag=tag, state=state, **fields)

    def settings(self, lanes: Iterable[str] = ("default",)) -> Keyspace:
        """The keys that FlowFabric's server writes as it starts."""
        counts = {"num_flow_partitions": str(self.partitions)}
        if self.prefix == "p":
            counts = {"num_execution_partitions": str(self.partitions), "num_flow_partitions": "64"}
        return {
            "ff:config:partitions": _hash(counts),
            "ff:idx:lanes": {"type": "set", "value": sorted(lanes)},
        }

    def load(self, deployment: Deployment, executions: Iterable[Execution] = ()) -> None:
        """Store the settings and any number of executions, beside whatever is there."""
        store(deployment, self.settings())
        rest = iter(executions)
        while batch := list(itertools.islice(rest, 2000)):
            store(deployment, keyspace(batch))


def keyspace(executions: Iterable[Execution]) -> Keyspace:
    """The executions' records and indexes, without the settings."""
    keys: Keyspace = {}
    for execution in executions:
        keys |= execution.records()
        listing = execution.index_key("all_executions")
        keys.setdefault(listing, {"type": "set", "value": []})["value"].append(execution.id)
        for key, score in execution.entries.items():
            keys.setdefault(key, {"type": "zset", "value": {}})["value"][execution.id] = score
    for entry in keys.values():
        if entry["type"] == "set":
            entry["value"].sort()
    return keys


def store(deployment: Deployment, keys: Keyspace) -> None:
    """Write a keyspace, adding to keys that exist."""
    deployment.send(_writes(keys))


def _writes(keys: Keyspace) -> Iterator[Command]:
    flat = itertools.chain.from_iterable
    for key, entry in keys.items():
        kind, value = entry["type"], entry["value"]
        if kind == "string":
            yield "SET", key, value
        elif kind == "stream":
            yield from (("XADD", key, id, *flat(fields.items())) for id, fields in value)
        elif not value:
            continue
        elif kind == "hash":
            yield "HSET", key, *flat(value.items())
        elif kind == "zset":
            yield "ZADD", key, *flat(zip(value.values(), value, strict=True))
        else:
            yield {"set": "SADD", "list": "RPUSH"}[kind], key, *value


def _hash(fields: dict[str, str]) -> dict[str, Any]:
    return {"type": "hash", "value": fields}
