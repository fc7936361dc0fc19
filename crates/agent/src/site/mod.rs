//! The agent of a cluster's node, which serves every job on it.
//!
//! The `sync` thread gets the node's jobs from the authority. The thread of the
//! `credential_manager` owns the TPM, and runs the `renewer`, which gets each job its grant and its
//! key. On a client's thread, the `attestor` finds which job the process is in, and `job_lookup`
//! gives that job's service or a denial. From there on, requests are answered as in embedded mode.
//! `summaries` sums up the jobs' connections, and the `reporter` sends those and the node's `health`.
//! The thread of `ipsec` hands the `ipsec_plan` to the service that drives strongSwan.

mod agent;
mod attestor;
mod cache;
mod cache_writer;
mod client_handler;
mod control;
mod credential_manager;
mod health;
mod ipsec;
mod ipsec_plan;
mod job;
mod job_lookup;
mod job_source;
mod node;
mod renewer;
mod reporter;
mod state;
mod summaries;
mod sync;

pub use self::agent::{NodeAgent, enrol_alone};
