//! Who may talk to whom, with no I/O: `docs/identity.md` is the specification.
//!
//! ```text
//! Authority --certifies--> node key (in a TPM) --certifies--> job key (in memory)
//!     `-------grants-----> that job, for one user, on that node, for a short while
//! ```
//!
//! [`enrol`] puts a node's key on record. The [`Authority`] issues a [`NodeCertificate`] and
//! [`Grant`]s from that record, and the node's TPM signs a [`JobCredential`]. Two agents show each
//! other these in a [`handshake`], which gives them a [`Session`](handshake::Session).
//! The [`ledger`] says which keys they may use with each other, and for how long.
//! On a cluster, agents and administrators reach the authority over a [`link`].

mod authority;
pub mod boot;
mod certificate;
mod clock;
mod credential;
pub mod enrol;
mod error;
mod format;
mod grant;
pub mod handshake;
mod key;
pub mod ledger;
pub mod link;

pub use authkey_proto::{BadNodeName, Identity, NodeName};
pub use authority::Authority;
pub use certificate::{NodeCertificate, Root, Roots};
pub use clock::{CLOCK_JITTER, CLOCK_SKEW, Clock, SystemClock};
pub use credential::{CredentialError, JobCredential, NodeSigner};
pub use error::Error;
pub use format::{Format, FormatError};
pub use grant::Grant;
pub use key::{BadFingerprint, Fingerprint, HeldKey, PublicKey};
