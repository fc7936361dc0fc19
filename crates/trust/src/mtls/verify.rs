//! What each end of a link asks of the other's certificates.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::verify_tls13_signature;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    SignatureScheme,
};

use super::{AUTHORITY, MAX_ROTATIONS, SUCCESSOR};
use crate::certificate::Plain;
use crate::handshake::config::{SIGNATURES, signature_methods};
use crate::{PublicKey, Roots};

/// Accepts the authority of these roots, or of their successors.
#[derive(Debug)]
pub(super) struct Lineage(pub(super) Roots);

impl ServerCertVerifier for Lineage {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        lineage: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let vouched = |der: &[u8], title: &str, trusted: &[PublicKey]| {
            let plain = Plain::parse(der).filter(|plain| plain.title == title)?;
            trusted.iter().any(|key| plain.is_signed_by(key)).then_some(plain.key)
        };
        let mut trusted: Vec<_> = self.0.iter().map(|root| root.key.clone()).collect();
        for der in lineage.iter().take(MAX_ROTATIONS) {
            // A key that has named its successor speaks no more in this chain.
            if let Some(successor) = vouched(der, SUCCESSOR, &trusted) {
                trusted = vec![successor];
            }
        }
        vouched(server, AUTHORITY, &trusted).ok_or(CertificateError::UnknownIssuer)?;
        Ok(ServerCertVerified::assertion())
    }

    signature_methods!();
}

/// Asks only that a caller holds the key of the certificate that it shows, if it shows one.
#[derive(Debug)]
pub(super) struct Possession;

impl ClientCertVerifier for Possession {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    signature_methods!();
}
