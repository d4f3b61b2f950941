"""The statements. Each names its partitions, so that the planner prunes the rest.

Planning for a partition of a table costs more than the work on it. So a statement about given
executions names one table, once, and is told what earlier ones have read.
"""

NOW = "(extract(epoch FROM statement_timestamp()) * 1000)::bigint"


def _its(values: str, kind: str) -> str:
    """The row's own item of a parameter that has one for each of `ids`."""
    return f"(%({values})s::{kind}[])[array_position(%(ids)s, execution_id)]"


_HERE = "partition_key = %(partition)s"
_THESE = f"""
    partition_key = ANY(%(partitions)s) AND execution_id = ANY(%(ids)s)
    AND partition_key = {_its("homes", "int")}
"""
_MATCHES = """
    coalesce(
        (%(namespace)s::text IS NULL OR c.raw_fields ->> 'namespace' = %(namespace)s)
        AND (%(tag)s::text IS NULL OR c.raw_fields -> 'tags' ->> %(tag)s = %(tag_value)s),
        false)
"""
# A lookup per row, and not a join: under stale statistics the planner makes a join quadratic.
_ITS_CORE = """
    FROM ff_exec_core c WHERE c.partition_key = t.partition_key AND c.execution_id = t.execution_id
"""
_ITS_CORE_HERE = f"{_ITS_CORE} AND c.{_HERE}"


def _ours(core: str) -> str:
    """NULL where there is no core. Without a filter, the planner drops the lookup."""
    return f"""
        CASE WHEN coalesce(%(namespace)s::text, %(tag)s::text) IS NULL THEN true
        ELSE (SELECT {_MATCHES} {core}) END
    """


# It lists the rows of each partition that has few, which then needs no read of its own.
# It reads the clock when it has its answer, since planning it takes longer than a deadline allows.
OVERVIEW = f"""
    WITH near AS MATERIALIZED (
        SELECT partition_key, execution_id, timeout_at_ms, timeout_at_ms <= {NOW} AS due,
            {_ours(_ITS_CORE)} AS ours
        FROM ff_suspension_current t WHERE timeout_at_ms <= {NOW} + %(horizon_ms)s
    ), few AS (
        SELECT partition_key FROM near WHERE ours GROUP BY 1 HAVING count(*) <= %(listed)s
    )
    SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint, counts.*
    FROM (VALUES (1)) AS one LEFT JOIN (
        SELECT partition_key,
            count(*) FILTER (WHERE due AND ours), count(*) FILTER (WHERE due AND NOT ours),
            count(*) FILTER (WHERE due), min(timeout_at_ms) FILTER (WHERE ours AND NOT due),
            string_agg(timeout_at_ms || ' ' || execution_id, ',')
                FILTER (WHERE ours AND partition_key = ANY(ARRAY(TABLE few)))
        FROM near GROUP BY partition_key
    ) AS counts ON true
"""

# The rows that follow the due ones say when to come back.
PAGE = f"""
    SELECT timeout_at_ms, execution_id, {NOW}
    FROM ff_suspension_current t
    WHERE {_HERE} AND {_ours(_ITS_CORE_HERE)}
        AND timeout_at_ms BETWEEN %(after_ms)s AND {NOW} + %(horizon_ms)s
        AND (timeout_at_ms, execution_id) > (%(after_ms)s, %(after_id)s)
    ORDER BY timeout_at_ms, execution_id
    LIMIT %(limit)s
"""

SUSPENSIONS = f"""
    SELECT execution_id, {NOW}, timeout_behavior,
        jsonb_typeof(member_map) = 'object'
            AND coalesce(jsonb_typeof(member_map -> '__timeout__'), 'array') = 'array'
    FROM ff_suspension_current WHERE {_THESE} AND timeout_at_ms <= {NOW}
"""
CORES = f"""
    SELECT execution_id, {_MATCHES}, lifecycle_phase, jsonb_typeof(raw_fields) = 'object',
        attempt_index, flow_id, raw_fields ->> 'namespace'
    FROM ff_exec_core c WHERE {_THESE}
"""
_CURRENT_ATTEMPTS = f"{_THESE} AND attempt_index = {_its('attempts', 'int')}"
ATTEMPTS = f"SELECT execution_id FROM ff_attempt WHERE {_CURRENT_ATTEMPTS}"
LOCKING = " FOR UPDATE SKIP LOCKED"

# An execution has any number of waitpoints. This locks what it can, and says whose it could not.
_WAITPOINTS = f"FROM ff_waitpoint_pending WHERE {_THESE}"
LOCK_WAITPOINTS = f"""
    WITH taken AS MATERIALIZED (SELECT partition_key, waitpoint_id {_WAITPOINTS} {LOCKING})
    SELECT execution_id {_WAITPOINTS} AND (partition_key, waitpoint_id) NOT IN (TABLE taken)
"""

# Whatever makes a shared transaction wait should soon be left to its own partition.
IMPATIENT = "SET LOCAL lock_timeout = '100ms'; SET LOCAL statement_timeout = '1s'"

CLEAN = [f"UPDATE ff_suspension_current SET timeout_at_ms = NULL WHERE {_THESE}"]

# The core is left alone: FlowFabric would never clear a blocking_reason.
ESCALATE = [
    f"""
    UPDATE ff_suspension_current
    SET timeout_at_ms = NULL, timeout_behavior = NULL, reason_code = 'waiting_for_operator_review'
    WHERE {_THESE}
    """,
]

_DELETE_WAITPOINTS = f"DELETE {_WAITPOINTS}"

RESUME = [
    # Workers read their signals from member_map, and drop one that has no id.
    f"""
    UPDATE ff_suspension_current
    SET timeout_at_ms = NULL,
        member_map = jsonb_set(
            member_map,
            '{{__timeout__}}',
            coalesce(member_map -> '__timeout__', '[]') || jsonb_build_object(
                'signal_id', gen_random_uuid(), 'signal_name', 'timeout', 'payload', NULL,
                'accepted_at', %(now_ms)s, 'delivered_at_ms', %(now_ms)s,
                'source', 'suspension_timeout', 'source_type', 'suspension_timeout'))
    WHERE {_THESE}
    """,
    f"""
    UPDATE ff_exec_core
    SET lifecycle_phase = 'runnable', eligibility_state = 'eligible_now', public_state = 'resumable'
    WHERE {_THESE}
    """,
    _DELETE_WAITPOINTS,
]

_OUTCOME = _its("outcomes", "text")

END = [
    f"""
    UPDATE ff_exec_core
    SET lifecycle_phase = 'terminal', ownership_state = 'unowned',
        eligibility_state = 'not_applicable', attempt_state = 'attempt_terminal',
        public_state = {_OUTCOME}, terminal_at_ms = %(now_ms)s,
        cancellation_reason = 'suspension_timeout_' || {_its("actions", "text")},
        raw_fields = raw_fields || '{{"last_failure_message": "suspension_timeout"}}'
    WHERE {_THESE}
    """,
    f"""
    UPDATE ff_attempt SET outcome = {_OUTCOME}, terminal_at_ms = %(now_ms)s
    WHERE {_CURRENT_ATTEMPTS}
    """,
    f"DELETE FROM ff_suspension_current WHERE {_THESE}",
    _DELETE_WAITPOINTS,
]

# With a flow id, the dependants of a resumed execution would read its event as a failure.
ANNOUNCE = """
    INSERT INTO ff_completion_event
        (partition_key, execution_id, flow_id, outcome, namespace, instance_tag, occurred_at_ms)
    SELECT home, id, CASE WHEN outcome <> 'resumable' THEN flow END, outcome, namespace,
        %(tag)s::text || '=' || %(tag_value)s::text, %(now_ms)s
    FROM unnest(
        %(homes)s::int[], %(ids)s::uuid[], %(flows)s::uuid[], %(outcomes)s::text[],
        %(namespaces)s::text[]
    ) AS v (home, id, flow, outcome, namespace)
"""
