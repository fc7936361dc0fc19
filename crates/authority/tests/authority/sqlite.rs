//! The authority as its clients see it: over mutual TLS on loopback, with simulated nodes.

mod bad_input;
mod clock;
mod cluster;
mod cluster_audit;
mod contents;
mod enforcers;
mod enrolment;
mod fixture;
mod health;
mod keys;
mod outages;
mod repeats;
mod restore;
mod revocations;
mod rights;
mod schedulers;
mod sqlite_file;

const USES_POSTGRESQL: bool = false;
