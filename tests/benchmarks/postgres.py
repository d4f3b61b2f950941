"""Suspensions on PostgreSQL, with fsync on: draining a backlog, and meeting deadlines."""

import functools
import time

import psycopg

from ffscan._demo.executions import BEHAVIORS, FUTURE
from tests.benchmarks.measure import cpu_seconds, delayed, print_ratio, race
from tests.benchmarks.scanners import for_a_while
from tests.benchmarks.sweepers import describe, sleep_until, sweepers
from tests.support.postgres import Postgres
from tests.support.running import run
from tests.support.servers import now_ms, wait_until

ROWS = 20_000
ANY_LEFT = "SELECT 1 FROM ff_suspension_current LIMIT 1"
ROW = "partition_key = %(partition)s AND execution_id = %(id)s"
# What FlowFabric's own scanner does for a row that ends, which is less than ffscan does.
PER_ROW = [
    f"SELECT timeout_behavior FROM ff_suspension_current WHERE {ROW} FOR UPDATE",
    "UPDATE ff_exec_core SET lifecycle_phase = 'terminal', ownership_state = 'unowned', "
    "attempt_state = 'attempt_terminal', terminal_at_ms = 1, "
    """raw_fields = raw_fields || '{"last_failure_message": "suspension_timeout"}' """
    f"WHERE {ROW}",
    f"DELETE FROM ff_suspension_current WHERE {ROW}",
    "INSERT INTO ff_completion_event "
    "(partition_key, execution_id, flow_id, outcome, occurred_at_ms) "
    f"SELECT partition_key, execution_id, flow_id, 'expired', 1 FROM ff_exec_core WHERE {ROW}",
]


def plant(postgres, rows):
    postgres.reset()
    postgres.plant(rows, *BEHAVIORS[:3], partitions=256)
    postgres.run("VACUUM ANALYZE")


def a_transaction_per_row(url, **options):
    due = (
        "SELECT execution_id FROM ff_suspension_current "
        "WHERE partition_key = %s AND timeout_at_ms < %s"
    )
    with psycopg.connect(url, autocommit=True, **options) as connection:
        for partition in range(256):
            for (id,) in connection.execute(due, [partition, int(time.time() * 1000)]).fetchall():
                with connection.transaction():
                    for statement in PER_ROW:
                        connection.execute(statement, {"partition": partition, "id": id})
                yield


def drain(stack):
    postgres = Postgres(stack, durable=True)
    (front,) = stack.enter_context(delayed(postgres.port))

    def check(share):
        assert postgres.value("SELECT count(*) FROM ff_completion_event") == round(ROWS * share)

    for route, url in (
        ("loopback", postgres.url),
        ("through the proxy", postgres.url.replace(str(postgres.port), str(front))),
    ):
        print(route)
        unprepared = functools.partial(a_transaction_per_row, url, prepare_threshold=None)
        contenders = {
            "ffscan": lambda url=url: sum(run(url).outcomes.values()) / ROWS,
            "per row": lambda loop=unprepared: for_a_while(loop(), ROWS),
            "per row, prepared": lambda url=url: for_a_while(a_transaction_per_row(url), ROWS),
        }
        times = race(contenders, rounds=3, prepare=lambda: plant(postgres, ROWS), check=check)
        print_ratio(times, *contenders)


def spread_deadlines(postgres, first, per_second):
    """Give the suspensions evenly spaced deadlines, in random order. Returns them by execution."""
    rows = postgres.run(
        "WITH plan AS (SELECT execution_id AS id, %s + row_number() OVER (ORDER BY random()) "
        "* %s AS due FROM ff_suspension_current) "
        "UPDATE ff_suspension_current SET timeout_at_ms = due FROM plan "
        "WHERE execution_id = id RETURNING id, due",
        [first, 1000 // per_second],
    )
    return {row["id"]: row["due"] for row in rows}


def meet_deadlines(postgres, per_second, count):
    """Prints the lateness of the events, and the database's CPU time from the first deadline on."""
    postgres.reset()
    postgres.plant(count, "cancel", partitions=256, timeout=FUTURE)
    # Filing takes a while, over so many tables. A trial run shows how much notice to give.
    started = now_ms()
    spread_deadlines(postgres, FUTURE, per_second)
    first = now_ms() + 2 * (now_ms() - started) + 3000
    due = spread_deadlines(postgres, first, per_second)
    assert now_ms() < first - 2200, "filing the deadlines took too long"
    sleep_until(first - 50)
    before = cpu_seconds(postgres.process.pid)
    sleep_until(max(due.values()) + 100)
    wait_until(lambda: not postgres.run(ANY_LEFT), "the last timeout", 120)
    spent = cpu_seconds(postgres.process.pid) - before
    events = postgres.run("SELECT execution_id, committed_at_ms FROM ff_completion_event")
    late = [row["committed_at_ms"] - due[row["execution_id"]] for row in events]
    assert len(late) == count
    print(f"    {count:,} at {per_second} a second: {describe(late)}, database CPU {spent:.2f} s")


def twice(stack, per_second, count):
    """A connection is slower until it has met each table, so one sweeper does the job twice."""
    postgres = Postgres(stack, durable=True)
    with sweepers(postgres.url, 1):
        for state in "just started", "running on":
            print(f"  {state}", flush=True)
            meet_deadlines(postgres, per_second, count)


def lateness(stack):
    twice(stack, 500, 4000)


def trickle(stack):
    """The trickle of tests/real_flowfabric/measure.py, on the tests' own tables."""
    twice(stack, 50, 200)
