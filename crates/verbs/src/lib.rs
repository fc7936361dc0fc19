//! Finds a connection's queue pair in one process, and disables it from another.
//!
//! An RDMA adapter serves remote access while its process is stopped. So the process finds each
//! [`QueuePair`] beforehand, and passes the descriptor of its [`Context`] to the agent.

mod context;
mod queue_pair;

pub use context::Context;
pub use queue_pair::QueuePair;
