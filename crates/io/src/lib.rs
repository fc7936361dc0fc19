//! Files and sockets that the provider, the agent and the `authkey` program share.

mod audit_log;
mod client;
pub mod frame;
pub mod host;
pub mod key_file;

pub use audit_log::AuditLog;
pub use client::{AgentClient, AgentError};
