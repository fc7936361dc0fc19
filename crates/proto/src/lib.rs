//! authkey's protocol, with no I/O: bytes and a clock go in, actions come out.
//!
//! A connection is authorized in four messages, which `docs/protocol.md` specifies:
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
mod key;
pub mod key_file;
mod lease;
pub mod listener;
mod method;
mod name;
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
pub use key::{BadKey, Key};
pub use lease::{Epoch, Identity, Lease};
pub use method::{BadMethods, Method, Methods};
pub use name::{BadJobId, BadJobPrefix, BadLabel, BadNodeName, JobId, JobPrefix, Label, NodeName};
pub use peer_table::{PeerTable, PendingPeer};
pub use proof::{Attempt, Authorized, Proved, Prover, ProverError, Role, Secret, Statement, Step};
pub use rate_limiter::RateLimiter;
pub use wire::{Mac, Nonce, SessionId, Ticket};
