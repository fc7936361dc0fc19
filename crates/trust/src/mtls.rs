//! Mutual TLS between the authority and those who call it.
//!
//! A client trusts the authority's [`Roots`], or a key that they have named as their successor.
//! The authority lets any client finish TLS, and checks its [`Claim`] afterwards, so that a refusal
//! can carry its reason.

mod claim;
mod client_identity;
#[cfg(test)]
mod tests;
mod verify;

use std::sync::Arc;

use rustls::time_provider::DefaultTimeProvider;
use rustls::{ClientConfig, ServerConfig};

pub use self::claim::{Claim, ClientCredential, NodeClaim};
pub use self::client_identity::ClientIdentity;
pub use self::verify::MAX_ROTATIONS;
use self::verify::{AUTHORITY, AnyCertificate, SUCCESSOR, Succession};
use crate::certificate::TitledCertificate;
use crate::credential::certified_key;
use crate::key::PrivateKey;
use crate::{Error, Root, Roots, SigningAuthority, tls};

/// The ALPN name, which versions the messages.
const PROTOCOL: &[u8] = b"authkey-authority/2";

/// A client without a `credential` is anonymous.
pub fn client(roots: &Roots, credential: Option<&ClientCredential>) -> Result<ClientConfig, Error> {
    let ours = credential.map(|credential| credential.0.clone());
    Ok(tls::client(PROTOCOL, ours, Succession(roots.clone()), Arc::new(DefaultTimeProvider))?)
}

/// Whether `later` is `earlier`, or has taken its place by the certificates in `succession`.
pub fn succeeds(later: &Root, earlier: &Root, succession: &[Vec<u8>]) -> bool {
    Succession(earlier.clone().into()).latest_keys(succession).contains(&later.key)
}

impl SigningAuthority {
    /// A certificate by which those who trust this authority come to trust `next`.
    pub fn certify_successor(&self, next: &Root) -> Result<Vec<u8>, Error> {
        Ok(TitledCertificate::issue(SUCCESSOR, &next.key, &Root::issuer(&self.key))?.to_vec())
    }

    /// `succession` has its predecessors' [certificates](Self::certify_successor), the oldest first.
    pub fn server(&self, succession: &[Vec<u8>]) -> Result<ServerConfig, Error> {
        let key = PrivateKey::generate()?;
        let own = TitledCertificate::issue(AUTHORITY, &key.public(), &Root::issuer(&self.key))?;
        let recent = &succession[succession.len().saturating_sub(MAX_ROTATIONS)..];
        let chain = [own].into_iter().chain(recent.iter().cloned().map(Into::into)).collect();
        let ours = certified_key(&key, chain)?;
        Ok(tls::server(PROTOCOL, ours, AnyCertificate, Arc::new(DefaultTimeProvider))?)
    }
}
