//! rustls, cut down to one version, suite, group and signature scheme.

use std::sync::Arc;
use std::time::SystemTime;

use authkey_proto::{Clock, since_epoch};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, OtherError,
    PeerIncompatible, ServerConfig, SignatureScheme,
};
use webpki::KeyUsage;
use webpki::aws_lc_rs::ECDSA_P256_SHA256;

use super::verify;
use crate::{JobCredential, Roots};

/// The ALPN name, which versions the handshake.
pub(super) const PROTOCOL: &[u8] = b"authkey/1";

pub(crate) static SIGNATURES: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: &[ECDSA_P256_SHA256],
    mapping: &[(SignatureScheme::ECDSA_NISTP256_SHA256, &[ECDSA_P256_SHA256])],
};

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![kx_group::X25519],
        signature_verification_algorithms: SIGNATURES,
        ..default_provider()
    })
}

pub(super) fn configs(
    credential: &JobCredential,
    roots: &Roots,
    clock: &Arc<dyn Clock>,
) -> Result<(ClientConfig, ServerConfig), Error> {
    let provider = provider();
    let time = Arc::new(Time(clock.clone()));
    let verifier = Arc::new(Verifier(roots.clone()));
    let ours = Arc::new(SingleCertAndKey::from(credential.certified.clone()));

    let mut client = ClientConfig::builder_with_details(provider.clone(), time.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(ours.clone());
    client.alpn_protocols = vec![PROTOCOL.into()];
    client.resumption = Resumption::disabled();

    let mut server = ServerConfig::builder_with_details(provider, time)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(ours);
    server.alpn_protocols = vec![PROTOCOL.into()];
    server.session_storage = Arc::new(NoServerSessionStorage {});
    server.send_tls13_tickets = 0;
    Ok((client, server))
}

#[derive(Debug)]
struct Time(Arc<dyn Clock>);

impl TimeProvider for Time {
    fn current_time(&self) -> Option<UnixTime> {
        Some(unix_time(self.0.now()))
    }
}

/// Checks chains with [`verify::chain`]. The stock verifiers would look for the peer's address in
/// the job's certificate, which the node signs, instead of the node's, which the authority does.
#[derive(Debug)]
struct Verifier(Roots);

impl Verifier {
    fn check(
        &self,
        job: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        usage: KeyUsage,
        now: UnixTime,
    ) -> Result<(), Error> {
        verify::chain(&self.0, job, issuers, usage, now)
            .map_err(|reason| CertificateError::Other(OtherError(Arc::new(reason))).into())
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &SIGNATURES)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            SIGNATURES.supported_schemes()
        }
    };
}
pub(crate) use signature_methods;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        job: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(job, issuers, KeyUsage::server_auth(), now)?;
        Ok(ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        job: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(job, issuers, KeyUsage::client_auth(), now)?;
        Ok(ClientCertVerified::assertion())
    }

    signature_methods!();
}

pub(crate) fn unix_time(time: SystemTime) -> UnixTime {
    UnixTime::since_unix_epoch(since_epoch(time))
}
