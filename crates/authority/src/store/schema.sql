-- Version 3 of the authority's database, for both SQLite and PostgreSQL.
--
-- Times are nanoseconds since 1970, by the cluster's steady clock unless a name says otherwise.
-- Fingerprints are hexadecimal. Lists and maps that are only ever read whole are JSON.

-- The one row is locked for each change.
CREATE TABLE cluster (
    id BIGINT PRIMARY KEY CHECK (id = 1),
    version BIGINT NOT NULL,
    generation BIGINT NOT NULL CHECK (generation >= 0),
    serial BIGINT NOT NULL CHECK (serial >= 0),
    changed BIGINT NOT NULL,
    changed_by_wall_clock BIGINT NOT NULL,
    -- In PostgreSQL this is encrypted. It is null until an authority is created.
    signing_keys BYTEA,
    -- Only a backup has this.
    clock BYTEA
);
INSERT INTO cluster VALUES (1, 3, 0, 0, 0, 0, NULL, NULL);

CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    ek TEXT UNIQUE,
    is_revoked BOOLEAN NOT NULL,
    revoked_ek TEXT,
    enrolment BYTEA,
    CHECK (enrolment IS NULL OR (ek IS NOT NULL AND NOT is_revoked))
);

CREATE TABLE node_addresses (
    address TEXT PRIMARY KEY,
    node TEXT NOT NULL REFERENCES nodes DEFERRABLE INITIALLY DEFERRED
);
CREATE INDEX node_addresses_by_node ON node_addresses (node);

CREATE TABLE tokens (
    node TEXT PRIMARY KEY REFERENCES nodes DEFERRABLE INITIALLY DEFERRED,
    digest BYTEA NOT NULL CHECK (length(digest) = 32),
    may_pin BOOLEAN NOT NULL,
    may_replace BOOLEAN NOT NULL,
    expires BIGINT NOT NULL
);

CREATE TABLE boot_checks (
    node TEXT PRIMARY KEY REFERENCES nodes DEFERRABLE INITIALLY DEFERRED,
    agent_key TEXT NOT NULL,
    passed BIGINT
);

CREATE TABLE audit_heads (
    node TEXT PRIMARY KEY REFERENCES nodes DEFERRABLE INITIALLY DEFERRED,
    heads TEXT NOT NULL
);

CREATE TABLE quote_requests (
    node TEXT PRIMARY KEY REFERENCES nodes DEFERRABLE INITIALLY DEFERRED,
    challenge TEXT NOT NULL,
    answer BYTEA
);

CREATE TABLE boot_states (
    name TEXT PRIMARY KEY,
    recorded_from TEXT NOT NULL,
    pcrs BYTEA NOT NULL
);

CREATE TABLE identities (
    name TEXT PRIMARY KEY,
    role TEXT NOT NULL CHECK (role IN ('admin', 'scheduler')),
    fingerprint TEXT NOT NULL UNIQUE,
    prefix TEXT
);

CREATE TABLE bindings (
    enforcer TEXT NOT NULL REFERENCES nodes DEFERRABLE INITIALLY DEFERRED,
    port TEXT NOT NULL,
    host TEXT NOT NULL REFERENCES nodes DEFERRABLE INITIALLY DEFERRED,
    macs TEXT NOT NULL,
    addresses TEXT NOT NULL,
    vlans TEXT NOT NULL,
    PRIMARY KEY (enforcer, port),
    CHECK (host <> enforcer)
);
CREATE INDEX bindings_by_host ON bindings (host);

CREATE TABLE jobs (
    name TEXT PRIMARY KEY,
    uid BIGINT NOT NULL CHECK (uid BETWEEN 0 AND 4294967295),
    is_user_job BOOLEAN NOT NULL,
    runs TEXT NOT NULL,
    since BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    is_lapsed BOOLEAN NOT NULL,
    finishing BIGINT,
    ended BIGINT,
    started_at BIGINT NOT NULL,
    is_used BOOLEAN NOT NULL,
    is_end_audited BOOLEAN NOT NULL
);

-- The scheduler may give a job a node that the authority doesn't know.
CREATE TABLE allocations (
    job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    node TEXT NOT NULL,
    components TEXT NOT NULL,
    is_revoked BOOLEAN NOT NULL,
    PRIMARY KEY (job, node)
);

CREATE TABLE key_uses (
    job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    node TEXT NOT NULL,
    shared_key TEXT NOT NULL,
    run_since BIGINT NOT NULL,
    PRIMARY KEY (job, node, shared_key)
);

CREATE TABLE shared_keys (
    shared_key TEXT PRIMARY KEY,
    creator_uid BIGINT NOT NULL CHECK (creator_uid BETWEEN 0 AND 4294967295),
    creator_job TEXT,
    ends BIGINT NOT NULL,
    is_revoked BOOLEAN NOT NULL
);

CREATE TABLE key_members (
    shared_key TEXT NOT NULL REFERENCES shared_keys ON DELETE CASCADE,
    kind TEXT NOT NULL CHECK (kind IN ('job', 'uid')),
    member TEXT NOT NULL,
    -- This is null if the member is revoked.
    expires BIGINT,
    PRIMARY KEY (shared_key, kind, member)
);

CREATE TABLE job_revocations (
    job TEXT NOT NULL,
    -- This is the uid of the job's owner, or -1 for an administrator.
    revoker BIGINT NOT NULL CHECK (revoker BETWEEN -1 AND 4294967295),
    expires BIGINT NOT NULL,
    PRIMARY KEY (job, revoker)
);

CREATE TABLE recent_revocations (
    ordinal BIGINT PRIMARY KEY,
    generation BIGINT NOT NULL,
    serial BIGINT NOT NULL,
    revocation TEXT NOT NULL
);

-- The prefix is empty for the Slurm that has none.
CREATE TABLE schedulers (
    prefix TEXT PRIMARY KEY,
    heard BIGINT,
    due BIGINT,
    failure TEXT,
    CHECK ((heard IS NULL) = (due IS NULL))
);

CREATE TABLE recovery (
    id BIGINT PRIMARY KEY CHECK (id = 1),
    cause TEXT NOT NULL,
    kept_generation BIGINT NOT NULL,
    kept_serial BIGINT NOT NULL,
    kept_changed BIGINT NOT NULL,
    kept_changed_by_wall_clock BIGINT NOT NULL,
    began BIGINT
);

CREATE TABLE recovered_nodes (node TEXT PRIMARY KEY);
CREATE TABLE recovered_revocations (revocation TEXT PRIMARY KEY);

-- The last minute's changes, encrypted, from which other instances update their memory.
CREATE TABLE changes (
    serial BIGINT PRIMARY KEY,
    changed BIGINT NOT NULL,
    -- The time of the change before it, which shows whether that is the one that an instance knows.
    previously_changed BIGINT NOT NULL,
    changes BYTEA NOT NULL
);

CREATE TABLE instances (
    name TEXT PRIMARY KEY,
    heard BIGINT NOT NULL,
    heard_by_database_clock BIGINT NOT NULL,
    report_version BIGINT NOT NULL,
    report BYTEA NOT NULL
);
