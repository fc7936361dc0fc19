//! rustls, cut down to one version, suite, group and signature scheme, and with no resumption.

use std::fmt::Debug;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};
use webpki::KeyUsage;
use webpki::aws_lc_rs::ECDSA_P256_SHA256;

pub(crate) static SIGNATURES: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: &[ECDSA_P256_SHA256],
    mapping: &[(SignatureScheme::ECDSA_NISTP256_SHA256, &[ECDSA_P256_SHA256])],
};

fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![kx_group::X25519],
        signature_verification_algorithms: SIGNATURES,
        ..default_provider()
    })
}

/// Decides whether a peer's certificates are acceptable. rustls checks that it holds their key.
pub(crate) trait ChainCheck: Debug + Send + Sync + 'static {
    /// Whether a client must show a certificate.
    const IS_MANDATORY: bool = true;

    fn check(
        &self,
        chain: Chain<'_>,
        usage: KeyUsage,
        now: UnixTime,
    ) -> Result<(), CertificateError>;
}

/// A peer's own certificate, and the others that it sent.
pub(crate) type Chain<'a> = (&'a CertificateDer<'a>, &'a [CertificateDer<'a>]);

pub(crate) fn client(
    protocol: &[u8],
    ours: Option<Arc<CertifiedKey>>,
    check: impl ChainCheck,
    time: Arc<dyn TimeProvider>,
) -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::builder_with_details(provider(), time)
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier(check)))
        .with_no_client_auth();
    if let Some(ours) = ours {
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(ours));
    }
    config.alpn_protocols = vec![protocol.into()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

pub(crate) fn server(
    protocol: &[u8],
    ours: Arc<CertifiedKey>,
    check: impl ChainCheck,
    time: Arc<dyn TimeProvider>,
) -> Result<ServerConfig, Error> {
    let mut config = ServerConfig::builder_with_details(provider(), time)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(Arc::new(Verifier(check)))
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(ours)));
    config.alpn_protocols = vec![protocol.into()];
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

#[derive(Debug)]
struct Verifier<C>(C);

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

impl<C: ChainCheck> ServerCertVerifier for Verifier<C> {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.check((end_entity, issuers), KeyUsage::server_auth(), now)?;
        Ok(ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl<C: ChainCheck> ClientCertVerifier for Verifier<C> {
    fn client_auth_mandatory(&self) -> bool {
        C::IS_MANDATORY
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.0.check((end_entity, issuers), KeyUsage::client_auth(), now)?;
        Ok(ClientCertVerified::assertion())
    }

    signature_methods!();
}
