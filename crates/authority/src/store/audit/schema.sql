-- Version 1 of the cluster's audit, for both SQLite and PostgreSQL. Times are nanoseconds since 1970
-- by the wall clock.

-- The one row is locked for each change to audit_records.
CREATE TABLE IF NOT EXISTS audit_store (
    id BIGINT PRIMARY KEY CHECK (id = 1),
    version BIGINT NOT NULL,
    -- About how much space audit_records takes.
    bytes BIGINT NOT NULL,
    -- Earlier records were removed, or never sent.
    complete_since BIGINT NOT NULL
);

-- A row has the records that one source wrote in a row and within a second, and that agree in these
-- columns. They are lines of JSON without the null fields, as one LZ4 block after its length.
CREATE TABLE IF NOT EXISTS audit_records (
    time BIGINT NOT NULL,
    id BIGINT NOT NULL,
    is_from_node BOOLEAN NOT NULL,
    event TEXT NOT NULL,
    job TEXT,
    uid BIGINT NOT NULL,
    -- These two are null where they are the same as job and uid.
    peer_job TEXT,
    peer_uid BIGINT,
    records BYTEA NOT NULL,
    PRIMARY KEY (time, id)
);
CREATE INDEX IF NOT EXISTS audit_by_event ON audit_records (event, time, id);
CREATE INDEX IF NOT EXISTS audit_by_job ON audit_records (job, time, id);
CREATE INDEX IF NOT EXISTS audit_by_uid ON audit_records (uid, time, id);
CREATE INDEX IF NOT EXISTS audit_by_peer_job ON audit_records (peer_job, time, id)
    WHERE peer_job IS NOT NULL;
CREATE INDEX IF NOT EXISTS audit_by_peer_uid ON audit_records (peer_uid, time, id)
    WHERE peer_uid IS NOT NULL;

-- The last record that is stored of each node's or instance's trail.
CREATE TABLE IF NOT EXISTS audit_sources (
    is_node BOOLEAN NOT NULL,
    name TEXT NOT NULL,
    chain TEXT,
    seq BIGINT,
    has_more BOOLEAN NOT NULL,
    PRIMARY KEY (is_node, name)
);

CREATE TABLE IF NOT EXISTS node_health (
    node TEXT PRIMARY KEY,
    last_contact BIGINT NOT NULL,
    version TEXT,
    skew_ms BIGINT,
    problem TEXT
);
