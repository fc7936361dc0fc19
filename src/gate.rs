//! The gate: `FI_EP_MSG` over the core provider, with every connection authorized.
//!
//! Event queues and passive endpoints are wrappers. Domains and endpoints are the core's own, with
//! their control tables replaced; completion queues, counters and regions are not touched at all.

mod connections;
pub mod core;
pub mod domain;
mod endpoint;
mod mailbox;
pub mod passive;
pub mod queue;
mod requests;
