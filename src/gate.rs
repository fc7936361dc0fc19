//! The gate: `FI_EP_MSG` over the core provider, with every connection authorized.
//!
//! Event queues and passive endpoints are wrappers. Endpoints are the core's own, with their
//! control tables replaced.

mod connections;
pub mod core;
pub mod endpoint;
pub mod flush;
mod line;
pub mod mailbox;
pub mod passive;
pub mod queue;
mod requests;
pub mod shared_receive;
