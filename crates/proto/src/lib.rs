//! authkey's protocol, with no I/O: bytes and a clock go in, actions come out.
//!
//! A connection is authorized in five messages, which `docs/protocol.md` specifies:
//!
//! ```text
//! caller                      listener
//!   | -- Knock ---------------> |   in quarantine
//!   | <--------------- Answer -- |
//!   | -- Connect -------------> |   on the application's endpoint
//!   | <----- Accept or Reject -- |
//! ```
//!
//! [`caller`] and [`listener`] hold the two sides. Neither sees a secret: they ask a [`Prover`]
//! to make and check the proof of each [`Statement`].

pub mod caller;
mod clock;
mod deny;
mod format;
pub mod fragments;
mod identity;
mod job;
mod key;
pub mod key_file;
mod lease;
pub mod listener;
mod method;
mod peer_table;
mod proof;
mod rate_limiter;
pub mod rpc;
pub mod shared;
pub mod text;
pub mod wire;

pub use clock::{CLOCK_JITTER, CLOCK_SKEW, Clock, since_epoch};
pub use deny::{Denial, DenyReason};
pub use format::{Format, FormatError};
pub use identity::{BadNodeName, Identity, NodeName};
pub use job::{BadJobId, BadLabel, JobId, Label};
pub use key::{BadKey, Key};
pub use lease::{Epoch, Lease, Proved};
pub use method::{BadMethods, Method, Methods};
pub use peer_table::{PeerTable, PendingPeer};
pub use proof::{
    Attempt, Authorized, Mac, Nonce, Prover, ProverError, Role, Secret, SessionId, Statement, Step,
    Ticket,
};
pub use rate_limiter::RateLimiter;
