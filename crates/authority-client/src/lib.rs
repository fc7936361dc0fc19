//! How agents, enforcers and commands talk to a cluster's authority.
//!
//! A command opens one [`Connection`]. A service holds a [`Client`], [enrols](enrolment) its TPM,
//! and runs [`sync`] in a thread. Its [`StateCache`] lets it restart while the authority is away.

mod backoff;
mod cache;
mod client;
mod connection;
pub mod enrolment;
mod error;
mod head_reporter;
mod sync;

pub use backoff::Backoff;
pub use cache::{StaleCache, StateCache};
pub use client::{Client, lock_state};
pub use connection::{CallError, Connection, Connector, Instances, REQUEST_TIMEOUT};
pub use error::Error;
pub use head_reporter::HeadReporter;
pub use sync::{Subscriber, sync};
