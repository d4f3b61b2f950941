"""What becomes of a claim, and what a partition reports. No I/O and no clock."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from ffscan._deadlines.lease_store import Standing, Update
from ffscan._deadlines.units import why_held
from ffscan._errors import NodeError, describe
from ffscan._runner.again import Again
from ffscan._runner.handlers import SetupError
from ffscan._runner.results import Stuck

PAUSE = 1.0
"""The seconds for which a member is put off when it cannot run now through no fault of its own."""
_LONGEST_BACKOFF = 3600.0

Ending = str | Again | Exception | None
"""What a handler returned ("" for nothing), what it raised, or None if it was cancelled."""


@attrs.frozen(kw_only=True)
class LeaseTerms:
    """The settings of a `DeadlineScanner` that its claims depend on."""

    name: str
    unit_ms: int
    lease: float
    max_attempts: int
    backoff: float
    batch: int

    def trusted_until(self, sent_at: float) -> float:
        """When to cancel a handler whose lease was asked for at `sent_at`.

        The server began to count later than that, and a tenth is left for the handler to unwind.
        So it has ended before anybody else can claim its member, even if the server is silent.
        """
        return sent_at + self.lease * 0.9

    def renew_at(self, sent_at: float) -> float:
        """When to renew a lease that was asked for at `sent_at`."""
        return sent_at + self.lease / 3


class Claim(NamedTuple):
    """A member that this process has taken."""

    member: bytes
    token: bytes
    attempt: int

    def update(self, verb: bytes, detail: bytes = b"") -> Update:
        return Update(self.member, self.token, verb, detail)

    def release(self, delay: float) -> Update:
        """Gives the member back, and its attempt too."""
        return self.update(b"release", b"%d" % (delay * 1000))


class Settlement(NamedTuple):
    """How a claim ends."""

    update: Update
    outcome: str = ""
    """What to count once the server has confirmed the update."""
    fault: Exception | None = None
    """Trouble that is not the member's, and fails the partition."""
    error: str | None = None
    """Why the attempt failed, if it did."""


def settle(
    claim: Claim, ending: Ending, *, still_runs: bool, backoff: float, jitter: float
) -> Settlement:
    """What to tell the server about a claim whose lease held until `ending`.

    `still_runs` says that the handler was cancelled and goes on, as a thread does.
    """
    if isinstance(ending, str):
        return Settlement(claim.update(b"done"), ending or "handled")
    if isinstance(ending, Again):
        if ending.at is not None:
            return Settlement(claim.update(b"at", b"%f" % (ending.at.timestamp() * 1e3)), "handled")
        return Settlement(claim.update(b"after", b"%f" % ((ending.after or 0) * 1e3)), "handled")
    if ending is None:
        return Settlement(claim.release(PAUSE if still_runs else 0))
    if isinstance(ending, SetupError):
        return Settlement(claim.release(PAUSE), fault=ending)
    if isinstance(ending, NodeError):
        return Settlement(claim.release(backoff or PAUSE), fault=ending)
    error, delay = describe(ending), retry_delay(backoff, claim.attempt, jitter)
    detail = b"%d %b" % (delay * 1000, error.encode(errors="replace"))
    return Settlement(claim.update(b"fail", detail), error=error)


def retry_delay(backoff: float, attempt: int, jitter: float) -> float:
    """The seconds to wait after this attempt has failed. `jitter`, from 0 to 1, adds up to half."""
    doubled = backoff * 2.0 ** min(attempt - 1, 64)
    return min(doubled, max(backoff, _LONGEST_BACKOFF)) * (1 + jitter / 2)


class Arrears(NamedTuple):
    """The arguments of `ScanContext.report_backlog`."""

    total: int
    overdue: float | None
    stuck: list[Stuck]
    stuck_count: int


def arrears(
    standing: Standing, own_errors: Mapping[bytes, str], unit_ms: int, partition: int
) -> Arrears:
    """What is overdue in a set. `own_errors` are the stuck members that the server cannot see."""
    now_ms = standing.now_ms
    errors = {each.member: each.error for each in standing.failing}
    for member, score in standing.misfiled:
        errors[member] = why_held(score, unit_ms, now_ms) or "held for the unit of its score"
    stuck_count = standing.failing_count + standing.misfiled_count
    stuck_count += len(own_errors.keys() - errors.keys())
    counted_twice = sum(each.retry_score * unit_ms <= now_ms for each in standing.failing)
    scores = [each.score for each in standing.failing]
    if standing.oldest_score is not None:
        scores.append(standing.oldest_score)
    return Arrears(
        total=max(standing.due + stuck_count - counted_twice, stuck_count),
        overdue=(now_ms - max(0, min(scores)) * unit_ms) / 1000 if scores else None,
        stuck=[
            Stuck(partition=partition, member=member, error=error)
            for member, error in {**errors, **own_errors}.items()
        ],
        stuck_count=stuck_count,
    )
