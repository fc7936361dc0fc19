//! The same tests as in `sqlite.rs` with the database in PostgreSQL, and those of several instances.

mod bad_input;
mod clock;
mod cluster;
mod cluster_audit;
mod contents;
mod enforcers;
mod enrolment;
mod fixture;
mod health;
mod instances;
mod keys;
mod outages;
mod repeats;
mod restore;
mod revocations;
mod rights;
mod schedulers;

const USES_POSTGRESQL: bool = true;
