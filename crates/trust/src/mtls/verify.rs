//! What the authority and a client each ask of the other's certificates.

use rustls::CertificateError;
use rustls::pki_types::UnixTime;
use webpki::KeyUsage;

use crate::certificate::TitledCertificate;
use crate::tls::{Chain, ChainCheck};
use crate::{PublicKey, Roots};

/// The most rotations that a client's roots may be behind.
pub const MAX_ROTATIONS: usize = 64;

/// The titles of the authority's certificates.
pub(super) const AUTHORITY: &str = "authority";
pub(super) const SUCCESSOR: &str = "successor";

/// Accepts the authority of these roots, or of their successors.
#[derive(Debug)]
pub(super) struct Succession(pub(super) Roots);

impl Succession {
    /// The keys that are trusted after the certificates of `successors`.
    pub(super) fn latest_keys(&self, successors: &[impl AsRef<[u8]>]) -> Vec<PublicKey> {
        let mut trusted: Vec<_> = self.0.iter().map(|root| root.key.clone()).collect();
        for der in successors.iter().take(MAX_ROTATIONS) {
            // A key that has named its successor is not trusted for the rest of the chain.
            if let Some(successor) = certified_key(der.as_ref(), SUCCESSOR, &trusted) {
                trusted = vec![successor];
            }
        }
        trusted
    }
}

impl ChainCheck for Succession {
    fn check(&self, chain: Chain<'_>, _: KeyUsage, _: UnixTime) -> Result<(), CertificateError> {
        let (server, successors) = chain;
        let trusted = self.latest_keys(successors);
        certified_key(server, AUTHORITY, &trusted).map(drop).ok_or(CertificateError::UnknownIssuer)
    }
}

/// The key in `der`, if one of the `trusted` keys has given it this `title`.
fn certified_key(der: &[u8], title: &str, trusted: &[PublicKey]) -> Option<PublicKey> {
    let certificate = TitledCertificate::parse(der).filter(|parsed| parsed.title == title)?;
    trusted.iter().any(|key| certificate.is_signed_by(key)).then_some(certificate.key)
}

/// Accepts any certificate, or none. The authority checks the client's claim after the handshake.
#[derive(Debug)]
pub(super) struct AnyCertificate;

impl ChainCheck for AnyCertificate {
    const IS_MANDATORY: bool = false;

    fn check(&self, _: Chain<'_>, _: KeyUsage, _: UnixTime) -> Result<(), CertificateError> {
        Ok(())
    }
}
