"""Draining on PostgreSQL, with fsync on, against a transaction per row."""

import functools
import time

import psycopg

from ffscan._demo.executions import BEHAVIORS
from tests.benchmarks.measure import delayed, print_ratio, race
from tests.benchmarks.scanners import for_a_while
from tests.support.postgres import Postgres
from tests.support.running import run

ROWS = 20_000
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
