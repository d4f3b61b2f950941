"""What ffscan needs of FlowFabric's tables. It never creates or migrates them."""

from typing import TYPE_CHECKING

from ffscan._errors import Error
from ffscan._flowfabric.layout import DEFAULT_PARTITIONS
from ffscan._runner.context import check_partitions

if TYPE_CHECKING:
    from ffscan._io.postgres.database import Database

_NEEDED = {
    "ff_suspension_current": "timeout_at_ms timeout_behavior reason_code member_map",
    "ff_exec_core": "flow_id attempt_index lifecycle_phase ownership_state eligibility_state "
    "public_state attempt_state blocking_reason cancellation_reason terminal_at_ms raw_fields",
    "ff_completion_event": "flow_id outcome namespace instance_tag occurred_at_ms",
    "ff_attempt": "attempt_index outcome terminal_at_ms",
    "ff_waitpoint_pending": "waitpoint_id",
}
_CONFIG = "ff_partition_config"
_COLUMNS = """
    SELECT name, array_agg(attname::text) FROM unnest(%(tables)s::text[]) AS name
    JOIN pg_attribute ON attrelid = to_regclass(name) AND NOT attisdropped
    GROUP BY name
"""


async def count_partitions(database: "Database", given: int | None) -> int:
    """Check that the tables are there, and say how many partitions to scan."""
    found = dict[str, list[str]](await database.read(_COLUMNS, {"tables": [*_NEEDED, _CONFIG]}))
    missing = [f"table {table}" for table in _NEEDED if table not in found] + [
        f"column {table}.{column}"
        for table, columns in _NEEDED.items()
        for column in ("partition_key", "execution_id", *columns.split())
        if column not in found.get(table, [column])
    ]
    if missing:
        raise Error(
            f"the database has no {', no '.join(missing)}; "
            "run FlowFabric's migrations, and check the URL's database and search_path"
        )
    if given:
        return given
    declared = None
    if "num_flow_partitions" in found.get(_CONFIG, ()):
        ((declared,),) = await database.read(f"SELECT max(num_flow_partitions) FROM {_CONFIG}", {})
    # FlowFabric's server takes its count from its own settings, so the rows have a say too.
    ((highest,),) = await database.read("SELECT max(partition_key) FROM ff_suspension_current", {})
    count: int = max(declared or DEFAULT_PARTITIONS, (highest or 0) + 1)
    check_partitions("the database's partition count", count)
    return count
