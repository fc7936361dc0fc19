//! Files and sockets that the provider, the agent and the `authkey` program share.

pub mod adapters;
mod audit_log;
mod client;
pub mod frame;
pub mod host;
pub mod key_file;
pub mod listener_label;
pub mod rank;
pub mod regular_file;
pub mod site;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use audit_log::{AuditLog, AuditSink};
pub use client::{
    AgentClient, AgentError, KeyClient, SITE_AGENT, Tidings, certified_addresses, control,
    report_unprotected,
};

/// Locks `mutex` even after a panic, so that objects can still be closed. A half-done step can't
/// authorize anything: only a finished check allows a connection.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
