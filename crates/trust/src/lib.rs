//! Who may talk to whom, with no I/O: `docs/identity.md` is the specification.
//!
//! ```text
//! Authority --certifies--> node key (in a TPM) --certifies--> job key (in memory)
//!     `-------grants-----> that job, for one user, on that node, for a short while
//! ```
//!
//! [`enrol`] puts a node's key on record. The [`SigningAuthority`] issues a [`NodeCertificate`] and
//! [`Grant`]s from that record, and the node's TPM signs a [`JobCredential`]. Two agents show each
//! other these in a [`handshake`], which gives them a [`Session`](handshake::Session).
//! `authkey-policy` says which keys they may use with each other, and for how long.
//! On a cluster, agents and administrators reach the authority over [`mtls`].

pub mod boot;
mod certificate;
mod credential;
pub mod enrol;
mod error;
mod grace;
mod grant;
pub mod handshake;
pub mod ike;
mod key;
pub mod mtls;
mod signing_authority;
mod tls;

pub use certificate::{NodeCertificate, Root, Roots};
pub use credential::{CredentialError, JobCredential, NodeSigner};
pub use error::Error;
pub use grace::Grace;
pub use grant::Grant;
pub use key::{BadFingerprint, ExternalKey, Fingerprint, PublicKey};
pub use signing_authority::SigningAuthority;
