//! The agent keeps a job's secrets on one node, and proves and verifies for the job's processes.
//!
//! [`Agent`] serves one job from the parts in its [`Config`]. [`embedded`] makes those parts from a
//! state folder, for `authkey run`. [`site`] serves every job on a node of a cluster.
//!
//! In both, `server` accepts a process and `requests` answers it. Whether the job has the right to
//! a key and a peer is decided in `authorizer`, and `auditor` records each decision.

mod agent;
mod auditor;
mod authorizer;
mod delegations;
pub mod embedded;
mod error;
mod handshakes;
mod policy_cache;
mod requests;
mod server;
mod service;
mod sessions;
mod single_flight;
pub mod site;
mod source;

pub use agent::{Agent, Config};
pub use error::Error;
pub use policy_cache::PolicyCache;
pub use source::{GrantSource, PolicySource};
