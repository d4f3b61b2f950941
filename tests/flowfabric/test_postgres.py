import contextlib
import os
import signal
import sys
import time
import uuid

import pytest

import ffscan
from ffscan._demo.executions import BEHAVIORS, FUTURE
from ffscan._flowfabric.postgres import expiry, sql
from ffscan._io.postgres.session import Session
from tests.support.postgres import PASSWORD, TABLES, Postgres
from tests.support.running import cli, reports_of, run, running, started, total
from tests.support.servers import free_port, now_ms, wait_until

NAME = "suspension_timeout"
QUICK = ffscan.SuspensionTimeoutScanner(interval=0.05)
EVENTS = "SELECT count(*) FROM ff_completion_event"
OURS = "FROM pg_stat_activity WHERE application_name = 'ffscan'"


def has(row, **fields):
    return {name: row[name] for name in fields} == fields


@pytest.mark.parametrize(
    ("behavior", "action", "outcome"),
    [
        ("fail", "fail", "failed"),
        (None, "fail", "failed"),
        ("odd", "fail", "failed"),
        ("cancel", "cancel", "cancelled"),
        ("expire", "expire", "expired"),
    ],
)
def test_an_ending(postgres, behavior, action, outcome):
    (id,) = postgres.plant(1, behavior)
    assert run(postgres).outcomes == {outcome: 1}
    suspensions, (core,), (event,), attempts, waitpoints = postgres.dump().values()
    now = core["terminal_at_ms"]
    assert abs(now - now_ms()) < 60_000
    assert has(
        core,
        lifecycle_phase="terminal",
        ownership_state="unowned",
        attempt_state="attempt_terminal",
        public_state=outcome,
        cancellation_reason=f"suspension_timeout_{action}",
    )
    assert core["raw_fields"] == {
        "namespace": "acme",
        "tags": {},
        "last_failure_message": "suspension_timeout",
    }
    assert has(
        event,
        execution_id=id,
        flow_id=id,
        outcome=outcome,
        namespace="acme",
        instance_tag=None,
        occurred_at_ms=now,
    )
    assert [(each["outcome"], each["terminal_at_ms"]) for each in attempts] == [
        (None, None),
        (outcome, now),
    ]
    assert (suspensions, waitpoints) == ([], [])


@pytest.mark.parametrize("behavior", ["auto_resume", "auto_resume_with_timeout_signal"])
def test_resuming(postgres, behavior):
    postgres.plant(1, behavior)
    postgres.run(
        """UPDATE ff_suspension_current SET member_map = '{"w": [1], "__timeout__": [2]}'"""
    )
    assert run(postgres).outcomes == {"resumed": 1}
    (suspension,), (core,), (event,), attempts, waitpoints = postgres.dump().values()
    earlier, signal = suspension["member_map"].pop("__timeout__")
    assert (earlier, suspension["member_map"], suspension["timeout_at_ms"]) == (2, {"w": [1]}, None)
    assert uuid.UUID(signal.pop("signal_id"))
    assert signal == {
        "signal_name": "timeout",
        "payload": None,
        **dict.fromkeys(["accepted_at", "delivered_at_ms"], event["occurred_at_ms"]),
        **dict.fromkeys(["source", "source_type"], "suspension_timeout"),
    }
    assert has(
        core, lifecycle_phase="runnable", eligibility_state="eligible_now", public_state="resumable"
    )
    assert has(event, outcome="resumable", flow_id=None)
    assert (waitpoints, attempts[1]["outcome"]) == ([], None)


def test_escalating(postgres):
    postgres.plant(1, "escalate")
    expected = postgres.dump()
    expected["ff_suspension_current"][0].update(
        timeout_at_ms=None, timeout_behavior=None, reason_code="waiting_for_operator_review"
    )
    assert (run(postgres).outcomes, postgres.dump()) == ({"escalated": 1}, expected)


@pytest.mark.parametrize("phase", ["runnable", "active", "cancelled", "no core"])
def test_what_was_signalled_or_cancelled_only_loses_its_old_deadline(postgres, phase):
    postgres.plant(phase=phase), postgres.plant(timeout=FUTURE)
    postgres.run("DELETE FROM ff_exec_core WHERE lifecycle_phase = 'no core'")
    expected = postgres.dump()
    next(row for row in expected["ff_suspension_current"] if row["timeout_at_ms"] < FUTURE)[
        "timeout_at_ms"
    ] = None
    assert (run(postgres).outcomes, postgres.dump()) == ({"cleaned": 1}, expected)


@pytest.mark.parametrize(
    "table", ["ff_suspension_current", "ff_exec_core", "ff_attempt", "ff_waitpoint_pending"]
)
def test_a_locked_row_is_left_for_the_next_tick_and_holds_up_no_other(postgres, table):
    locked, *_ = postgres.plant(10)
    earlier = (log := postgres.folder / "log").read_text()
    with postgres.connect() as writer, writer.transaction():
        writer.execute(f"SELECT FROM {table} WHERE execution_id = %s FOR UPDATE", [locked])
        report = run(postgres)[NAME]
    assert (report.outcomes, report.backlog, report.stuck) == ({"failed": 9, "locked": 1}, 1, ())
    assert (report.complete, report.waiting, report.clean) == (True, 1, False)
    assert "lock timeout" not in log.read_text().removeprefix(earlier)
    assert run(postgres).outcomes == {"failed": 1}


def test_a_run_is_unclean_only_if_its_last_cycle_leaves_a_due_row(postgres):
    postgres.plant(2)
    assert run(postgres, dry_run=True).clean
    with postgres.connect() as writer:
        writer.execute("BEGIN; SELECT FROM ff_exec_core LIMIT 1 FOR UPDATE")
        result = cli("run", postgres.url, "--once")
        assert result.returncode == 3
        assert "1 locked, 1 still due and left for the next run" in result.stdout + result.stderr
        summary = run(postgres, QUICK, cycles=2, on_report=lambda _: writer.execute("COMMIT"))
    assert summary.outcomes == {"locked": 1, "failed": 1}
    assert summary.clean


def test_a_lock_that_is_held_for_a_moment_is_waited_out(postgres, monkeypatch):
    postgres.plant(1)
    real = expiry.expire

    def expire_and_then_unlock(*args, **kwargs):
        results = real(*args, **kwargs)
        writer.execute("COMMIT")
        return results

    monkeypatch.setattr(expiry, "expire", expire_and_then_unlock)
    with postgres.connect() as writer:
        writer.execute("BEGIN; SELECT FROM ff_exec_core FOR UPDATE")
        assert run(postgres).outcomes == {"failed": 1}


def test_bad_rows_are_stuck_and_rest_while_the_others_go_through(postgres):
    refused, malformed, *_ = postgres.plant(300)
    postgres.run("UPDATE ff_exec_core SET raw_fields = '[]' WHERE execution_id = %s", [malformed])
    postgres.run(
        f"ALTER TABLE ff_completion_event ADD CONSTRAINT no CHECK (execution_id <> '{refused}')"
    )
    try:
        reports = reports_of(postgres, QUICK, cycles=4)
    finally:
        postgres.run("ALTER TABLE ff_completion_event DROP CONSTRAINT no")
    assert (reports[0].outcomes, reports[3].outcomes) == (
        {"failed": 298, "error": 1, "malformed": 1},
        {"resting": 2},
    )
    assert {each.member.decode() for each in reports[3].stuck} == {str(refused), str(malformed)}
    assert (
        postgres.value("SELECT count(*) FROM ff_exec_core WHERE lifecycle_phase = 'suspended'") == 2
    )


def test_other_tenants_starve_nobody_and_events_name_the_tenant(postgres):
    tags = {"app": "o'; --"}
    postgres.plant(3000, timeout=1, namespace="other", tags=tags), postgres.plant(2000, timeout=1)
    postgres.plant(10, tags=tags), postgres.plant(phase="no core")
    postgres.run("DELETE FROM ff_exec_core WHERE lifecycle_phase = 'no core'")
    report = run(
        postgres,
        ffscan.SuspensionTimeoutScanner(namespace="acme", instance_tag=("app", tags["app"])),
    )[NAME]
    assert (report.outcomes, report.backlog) == (
        {"failed": 10, "foreign": 5000, "unattributed": 1},
        0,
    )
    assert postgres.run("SELECT DISTINCT namespace, instance_tag FROM ff_completion_event") == [
        {"namespace": "acme", "instance_tag": "app=o'; --"}
    ]


def test_a_dry_run_and_shards(postgres):
    postgres.plant(10, *BEHAVIORS, partitions=2)
    before = postgres.dump()
    assert sorted(each.action for each in run(postgres, dry_run=True).planned) == sorted(
        BEHAVIORS * 2
    )
    assert postgres.dump() == before
    assert [sum(run(postgres, shard=(i, 2)).outcomes.values()) for i in (0, 0, 1)] == [5, 0, 5]


def test_due_rows_beyond_the_partition_count_are_not_passed_over(postgres):
    postgres.plant(300, partitions=300)
    assert "partition 299" in str(run(postgres, partitions=256)[NAME].errors[-1])
    assert run(postgres).outcomes == {"failed": 44}


def test_an_idle_cycle_is_one_query_between_begin_and_commit(postgres, monkeypatch):
    postgres.plant(256, partitions=256, timeout=FUTURE)
    queries, counts, real = [], [], Session._query
    monkeypatch.setattr(Session, "_query", lambda *args: queries.append(args) or real(*args))
    assert run(postgres, QUICK, cycles=3, on_report=lambda _: counts.append(len(queries))).clean
    assert counts[2] - counts[1] == counts[1] - counts[0] == 3


def test_partitions_with_few_rows_share_their_read_and_their_transactions(postgres, monkeypatch):
    postgres.plant(60, *BEHAVIORS, partitions=60)
    queries, real = [], Session._query
    monkeypatch.setattr(Session, "_query", lambda *args: queries.append(args[1]) or real(*args))
    outcomes = run(postgres).outcomes
    assert outcomes == dict.fromkeys(["failed", "cancelled", "expired", "resumed", "escalated"], 12)
    assert sql.PAGE not in queries
    assert postgres.value("SELECT count(DISTINCT xmin::text) FROM ff_completion_event") <= 10
    at_home = f"{EVENTS} JOIN ff_exec_core USING (partition_key, execution_id)"
    assert postgres.value(f"{at_home} WHERE outcome = public_state") == postgres.value(EVENTS) == 48


def test_a_bad_row_holds_up_no_partition_that_shares_its_transaction(postgres):
    refused, *_ = postgres.plant(10, partitions=10)
    postgres.run(
        f"ALTER TABLE ff_attempt ADD CONSTRAINT no CHECK (execution_id <> '{refused}') NOT VALID"
    )
    try:
        report = run(postgres)[NAME]
    finally:
        postgres.run("ALTER TABLE ff_attempt DROP CONSTRAINT no")
    assert (report.outcomes, postgres.value(EVENTS)) == ({"failed": 9, "error": 1}, 9)
    assert [each.member.decode() for each in report.stuck] == [str(refused)]


@pytest.mark.parametrize(("timeout", "ended"), [(1000, 4), (FUTURE, 3)])
def test_an_id_that_two_partitions_have_is_two_executions(postgres, timeout, ended):
    first, *_ = postgres.plant(3, partitions=3)
    twin, other = postgres.plant(2, partitions=2, timeout=timeout)[::-1]
    for table in TABLES:
        postgres.run(f"UPDATE {table} SET execution_id = %s WHERE execution_id = %s", [first, twin])
        postgres.run(f"DELETE FROM {table} WHERE execution_id = %s", [other])
    assert run(postgres).outcomes == {"failed": ended}
    terminal = "SELECT count(*) FROM ff_exec_core WHERE lifecycle_phase = 'terminal'"
    assert postgres.value(terminal) == postgres.value(EVENTS) == ended


def test_four_processes_draining_10_000_rows_write_one_event_each_over_few_connections(postgres):
    postgres.plant(10_000, "fail", "cancel", "expire", "auto_resume", partitions=256)
    connections = 0
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started("run", postgres.url, "--once")) for _ in range(4)]
        while any(each.poll() is None for each in processes):
            connections = max(connections, postgres.value(f"SELECT count(*) {OURS}"))
            time.sleep(0.2)
        assert [each.returncode for each in processes] == [0] * 4
    assert (
        postgres.value(EVENTS)
        == postgres.value("SELECT count(DISTINCT execution_id) FROM ff_completion_event")
        == 10_000
    )
    assert 0 < connections <= 16


def test_a_writer_that_locks_core_then_suspension_is_never_deadlocked(postgres):
    postgres.plant(1, "escalate", timeout=FUTURE)
    with postgres.connect() as writer, running(postgres, QUICK) as reports:
        for _ in range(10):
            with writer.transaction():
                writer.execute("SELECT FROM ff_exec_core WHERE partition_key = 0 FOR UPDATE")
                met = total(reports, "locked")
                postgres.run("UPDATE ff_suspension_current SET timeout_at_ms = 1")
                wait_until(lambda met=met: total(reports, "locked") > met, "the scanner to come by")
                writer.execute("UPDATE ff_suspension_current SET timeout_at_ms = NULL")
    assert not any(each.errors for each in reports)
    assert "deadlock" not in (postgres.folder / "log").read_text()


@pytest.mark.parametrize("table", ["ff_completion_event", "ff_suspension_current"])
def test_a_locked_table_fails_the_cycle_and_is_not_waited_for(postgres, table):
    postgres.plant(256, partitions=256)
    with postgres.connect() as migration, migration.transaction():
        migration.execute(f"LOCK {table}")
        report = run(postgres, partitions=256)[NAME]
    assert (report.complete, report.stuck, "a table is locked" in str(report.errors[0])) == (
        False,
        (),
        True,
    )


def test_one_locked_partition_of_a_table_fails_no_other(postgres):
    postgres.plant(64, partitions=64)
    child = postgres.value(
        "SELECT tableoid::regclass::text FROM ff_attempt WHERE partition_key = 0"
    )
    held = postgres.value(f"SELECT count(DISTINCT partition_key) FROM {child}")
    with postgres.connect() as migration, migration.transaction():
        migration.execute(f"LOCK {child}")
        report = run(postgres)[NAME]
    assert (len(report.errors), report.outcomes) == (held, {"failed": 64 - held})


def test_a_row_whose_event_waits_for_a_lock_holds_up_no_other(stack):
    postgres = Postgres(stack, children=2)
    held, *_ = postgres.plant(4)
    postgres.run("CREATE TABLE parent (id uuid PRIMARY KEY)")
    postgres.run("INSERT INTO parent SELECT execution_id FROM ff_exec_core")
    postgres.run("ALTER TABLE ff_completion_event ADD FOREIGN KEY (execution_id) REFERENCES parent")
    with postgres.connect() as writer, writer.transaction():
        writer.execute("SELECT FROM parent WHERE id = %s FOR UPDATE", [held])
        assert run(postgres).outcomes == {"failed": 3, "locked": 1}


def test_a_core_that_row_security_hides_is_not_taken_for_absent(stack):
    postgres = Postgres(stack, children=2)
    postgres.plant(3)
    postgres.run(
        f"CREATE USER app PASSWORD '{PASSWORD}'; GRANT ALL ON ALL TABLES IN SCHEMA public TO app"
    )
    postgres.run("ALTER TABLE ff_exec_core ENABLE ROW LEVEL SECURITY")
    before, report = postgres.dump(), run(postgres.url.replace("//ff", "//app"))[NAME]
    assert ("BYPASSRLS" in str(report.errors[0]), postgres.dump()) == (True, before)


@contextlib.contextmanager
def events_hang(postgres):
    """The last statement of each transaction sleeps, after all its other writes."""
    postgres.run(
        "CREATE OR REPLACE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN PERFORM pg_sleep(100); RETURN NULL; END'"
    )
    postgres.run("CREATE TRIGGER hang AFTER INSERT ON ff_completion_event EXECUTE FUNCTION hang()")
    try:
        yield lambda: postgres.value(f"SELECT count(*) {OURS} AND wait_event = 'PgSleep'")
    finally:
        postgres.run(f"SELECT pg_terminate_backend(pid) {OURS}")
        postgres.run("DROP TRIGGER hang ON ff_completion_event")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stop_in_mid_batch_leaves_nothing_half_done(postgres, stop):
    postgres.plant(50, *BEHAVIORS)
    before = postgres.dump()
    with events_hang(postgres) as hanging, started("run", postgres.url) as process:
        wait_until(hanging, "the batch")
        process.send_signal(stop)
        assert process.wait(10) == (0 if stop == signal.SIGTERM else -9)
        if stop == signal.SIGTERM:
            wait_until(lambda: not hanging(), "the query to be cancelled", 10)
    assert postgres.dump() == before
    assert (sum(run(postgres).outcomes.values()), postgres.value(EVENTS)) == (50, 40)


def test_a_restart_is_waited_out_and_a_frozen_database_holds_up_no_stop(stack):
    postgres = Postgres(stack, children=2)
    with contextlib.ExitStack() as thaw:
        with running(postgres, QUICK) as reports:
            wait_until(lambda: reports, "a cycle")
            postgres.stop()
            wait_until(lambda: reports[-1].errors, "the outage")
            postgres.start()
            postgres.plant(5)
            wait_until(lambda: total(reports, "failed") == 5, "the rows")
            for pid in (
                postgres.process.pid,
                *(row["pid"] for row in postgres.run(f"SELECT pid {OURS}")),
            ):
                os.kill(pid, signal.SIGSTOP)
                thaw.callback(os.kill, pid, signal.SIGCONT)
            wait_until(lambda: reports[-1].pending, "a hanging query")
            began = time.monotonic()
        assert time.monotonic() - began < 10
    assert not any(each.stuck for each in reports)

    postgres.run("ALTER TABLE ff_exec_core DROP COLUMN public_state; DROP TABLE ff_attempt")
    with pytest.raises(
        ffscan.Error, match=r"no table ff_attempt, no column ff_exec_core\.public_state; run"
    ):
        run(postgres)


def test_a_wrong_url_is_one_line_without_the_password(postgres):
    for url, cause in [
        (postgres.url.replace(PASSWORD, PASSWORD + "x"), "user or password"),
        (postgres.url + "x", "no such database"),
        (postgres.url.replace(str(postgres.port), str(free_port())), "refused"),
        (postgres.url + "?sslmod=require", "unknown option"),
        (postgres.url.replace(PASSWORD, PASSWORD + "%zz"), "malformed"),
        (postgres.url.replace(PASSWORD, f"x@{PASSWORD}"), "%40"),
    ]:
        with pytest.raises(ffscan.Error, match=cause) as caught:
            run(url)
        assert PASSWORD not in repr((caught.value, caught.value.__context__))
        assert "\n" not in str(caught.value)


@pytest.mark.parametrize("command", ["check", "scan"])
def test_what_needs_redis_refuses_a_postgres_url(command):
    result = cli(command, "postgresql://h/db")
    assert (result.returncode, "PostgreSQL has no" in result.stderr) == (2, True)


def test_without_the_extra_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ffscan._io.postgres.endpoint", None)
    with pytest.raises(ffscan.ConfigError, match=r"pip install .*\[postgres\]"):
        ffscan.Config("postgresql://h/db")
