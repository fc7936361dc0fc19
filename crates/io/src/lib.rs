//! Files, sockets and threads that the provider, the agent and the `authkey` program share.

pub mod adapters;
mod client;
mod delegation_stream;
pub mod file;
pub mod file_lock;
pub mod file_spare;
pub mod frame;
pub mod host;
pub mod key_file;
pub mod listener_label;
pub mod rank;
pub mod site;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use client::{
    AgentClient, AgentError, EpochStream, KeyClient, SITE_AGENT, certified_addresses, control,
    report_unprotected,
};
pub use delegation_stream::DelegationStream;
pub use worker::{Waker, Wakeup, Worker, WorkerContext};

/// Locks `mutex` even after a panic, so that objects can still be closed. A half-done step can't
/// authorize anything: only a finished check allows a connection.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
