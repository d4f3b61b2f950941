"""A throwaway PostgreSQL on loopback, with FlowFabric's tables."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from ffscan._demo.binaries import fetch
from tests.support.servers import free_port, wait_until

TABLES = (
    "ff_suspension_current",
    "ff_exec_core",
    "ff_completion_event",
    "ff_attempt",
    "ff_waitpoint_pending",
)
PASSWORD = "pg-s3cret"
ROOT = os.geteuid() == 0

PLANT = """
WITH new AS (
    SELECT (n %% %(partitions)s)::smallint AS p, gen_random_uuid() AS id,
        (%(behaviors)s::text[])[1 + n %% cardinality(%(behaviors)s::text[])] AS behavior
    FROM generate_series(0, %(count)s - 1) AS n
), core AS (
    INSERT INTO ff_exec_core (partition_key, execution_id, flow_id, lane_id, attempt_index,
        lifecycle_phase, ownership_state, eligibility_state, public_state, attempt_state,
        created_at_ms, raw_fields)
    SELECT p, id, id, 'default', 1, %(phase)s, 'released', 'not_applicable', 'suspended',
        'attempt_interrupted', 1, %(raw_fields)s FROM new
), attempts AS (
    INSERT INTO ff_attempt SELECT p, id, n FROM new, generate_series(0, 1) AS n
), waitpoints AS (
    INSERT INTO ff_waitpoint_pending SELECT p, gen_random_uuid(), id FROM new
)
INSERT INTO ff_suspension_current (partition_key, execution_id, suspension_id, suspended_at_ms,
    timeout_at_ms, condition, timeout_behavior)
SELECT p, id, id, 1, %(timeout)s, '{}', behavior FROM new RETURNING execution_id
"""


def programs():
    """The folder of an installed PostgreSQL, or else of conda-forge's."""
    on_path = [Path(found).resolve() for found in [shutil.which("postgres")] if found]
    installed = on_path or sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    # The unprivileged user that root hands over to cannot enter root's own cache.
    cache = Path("/var/cache/ffscan") if ROOT else None
    return (installed[-1] if installed else fetch("postgresql", "postgres", cache)).parent


class Postgres:
    def __init__(self, stack, *, durable=False, children=256):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ffscan-")))
        self.port, self._bin, self._durable = free_port(), programs(), durable
        self._as = {"cwd": self.folder, "stdout": subprocess.DEVNULL}
        (self.folder / "password").write_text(PASSWORD)
        if ROOT:
            self._as["user"] = "nobody"
            shutil.chown(self.folder, "nobody")
        options = "--no-sync --no-locale -E UTF8 -U ff -A scram-sha-256 --pwfile password data"
        subprocess.run([self._bin / "initdb", *options.split()], check=True, **self._as)
        self.start()
        stack.callback(self.stop)
        self.run(Path(__file__).with_name("schema.sql").read_text())
        for table in TABLES:
            bounds = f"PARTITION OF {table} FOR VALUES WITH (MODULUS {children}, REMAINDER"
            self.run(";".join(f"CREATE TABLE {table}_{n} {bounds} {n})" for n in range(children)))

    @property
    def url(self):
        return f"postgresql://ff:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def start(self):
        command = [
            self._bin / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
        ]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command + ["-F"] * (not self._durable), stderr=log, **self._as
            )

        def ready():
            try:
                self._connection = self.connect()
            except psycopg.OperationalError:
                return False
            return True

        wait_until(ready, "PostgreSQL")

    def stop(self):
        self._connection.close()
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def connect(self):
        return psycopg.connect(
            self.url, autocommit=True, prepare_threshold=None, row_factory=dict_row
        )

    def run(self, sql, parameters=None):
        cursor = self._connection.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else None

    def value(self, sql, parameters=None):
        return next(iter(self.run(sql, parameters)[0].values()))

    def reset(self):
        self.run(";".join(f"DELETE FROM {table}" for table in TABLES))

    def dump(self):
        return {table: self.run(f"SELECT * FROM {table} ORDER BY 1, 2, 3") for table in TABLES}

    def plant(
        self,
        count=1,
        *behaviors,
        partitions=1,
        timeout=1000,
        phase="suspended",
        namespace="acme",
        tags=None,
    ):
        """Suspended executions, on their second attempt and in a flow. Returns their ids."""
        rows = self.run(
            PLANT,
            {
                "count": count,
                "behaviors": list(behaviors or ["fail"]),
                "partitions": partitions,
                "timeout": timeout,
                "phase": phase,
                "raw_fields": Jsonb({"namespace": namespace, "tags": tags or {}}),
            },
        )
        return [row["execution_id"] for row in rows]
