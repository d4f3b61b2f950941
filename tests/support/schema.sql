-- The part of FlowFabric's schema that suspension timeouts touch.

CREATE TABLE ff_partition_config (num_flow_partitions integer NOT NULL);
INSERT INTO ff_partition_config VALUES (256);

CREATE TABLE ff_suspension_current (
    partition_key smallint,
    execution_id uuid,
    suspension_id uuid NOT NULL,
    suspended_at_ms bigint NOT NULL,
    timeout_at_ms bigint,
    reason_code text,
    condition jsonb NOT NULL,
    satisfied_set jsonb NOT NULL DEFAULT '[]',
    member_map jsonb NOT NULL DEFAULT '{}',
    timeout_behavior text,
    PRIMARY KEY (partition_key, execution_id)
) PARTITION BY HASH (partition_key);
CREATE INDEX ON ff_suspension_current (partition_key, timeout_at_ms) WHERE timeout_at_ms IS NOT NULL;

CREATE TABLE ff_exec_core (
    partition_key smallint,
    execution_id uuid,
    flow_id uuid,
    lane_id text NOT NULL,
    attempt_index integer NOT NULL DEFAULT 0,
    lifecycle_phase text NOT NULL,
    ownership_state text NOT NULL,
    eligibility_state text NOT NULL,
    public_state text NOT NULL,
    attempt_state text NOT NULL,
    blocking_reason text,
    cancellation_reason text,
    cancelled_by text,
    priority integer NOT NULL DEFAULT 0,
    created_at_ms bigint NOT NULL,
    terminal_at_ms bigint,
    raw_fields jsonb NOT NULL DEFAULT '{}',
    PRIMARY KEY (partition_key, execution_id)
) PARTITION BY HASH (partition_key);

CREATE TABLE ff_completion_event (
    partition_key smallint,
    event_id bigint GENERATED ALWAYS AS IDENTITY,
    execution_id uuid NOT NULL,
    flow_id uuid,
    outcome text NOT NULL,
    namespace text,
    instance_tag text,
    occurred_at_ms bigint NOT NULL,
    committed_at_ms bigint NOT NULL DEFAULT extract(epoch FROM clock_timestamp()) * 1000,
    dispatched_at_ms bigint,
    PRIMARY KEY (partition_key, event_id)
) PARTITION BY HASH (partition_key);

CREATE FUNCTION notify_completion() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('ff_completion', NEW.event_id::text);
    RETURN NULL;
END $$;
CREATE TRIGGER notify AFTER INSERT ON ff_completion_event
    FOR EACH ROW EXECUTE FUNCTION notify_completion();

CREATE TABLE ff_attempt (
    partition_key smallint,
    execution_id uuid,
    attempt_index integer,
    outcome text,
    terminal_at_ms bigint,
    PRIMARY KEY (partition_key, execution_id, attempt_index)
) PARTITION BY HASH (partition_key);

CREATE TABLE ff_waitpoint_pending (
    partition_key smallint,
    waitpoint_id uuid,
    execution_id uuid NOT NULL,
    PRIMARY KEY (partition_key, waitpoint_id)
) PARTITION BY HASH (partition_key);
