//! A caller that holds an enrolled node's key, and so can show any job certificate it likes.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use authkey_proto::DenyReason;
use authkey_trust::handshake::{Session, TlsEndpoint};
use rcgen::{CertificateParams, DistinguishedName, DnType, Issuer, SanType};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group, sign};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme};

use crate::samples::*;

static JOB_KEY: LazyLock<Signer> = LazyLock::new(|| Signer::new(7));

/// What the node signs for the job that has the grant.
pub fn honest_claim() -> Vec<u8> {
    let mut job = CertificateParams::default();
    let mut issuer = CertificateParams::default();
    job.subject_alt_names = vec![SanType::URI("authkey:v1:job:42:1000".try_into().unwrap())];
    issuer.distinguished_name = DistinguishedName::new();
    issuer.distinguished_name.push(DnType::CommonName, node().as_str());
    signed_part(job.signed_by(&*JOB_KEY, &Issuer::new(issuer, &*NODE_KEY)).unwrap().der())
}

/// Calls `listener` with a job certificate that says `claim`, and with a true grant.
pub fn call(listener: &TlsEndpoint, claim: &[u8]) -> Result<Session, DenyReason> {
    let chain = vec![NODE_KEY.certificate(claim).into(), node_certificate().der().to_vec().into()];
    let key = JOB_KEY.0.to_pkcs8v1().unwrap();
    let key = sign::any_ecdsa_type(&PrivateKeyDer::Pkcs8(key.as_ref().into())).unwrap();
    let provider = CryptoProvider { kx_groups: vec![kx_group::X25519], ..default_provider() };
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AcceptAnyServer))
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key))));
    config.alpn_protocols = vec![b"authkey/1".into()];
    let mut tls = ClientConnection::new(config.into(), IP.into()).unwrap();

    let (answering, second) = listener.answer(IP, &flight(&mut tls))?;
    tls.read_tls(&mut &second[..]).unwrap();
    tls.process_new_packets().unwrap();
    tls.writer().write_all(&grant().to_bytes().unwrap()).unwrap();
    Ok(answering.finish(listener, &flight(&mut tls), grant(), |_: &_| Ok(()))?.0)
}

fn flight(tls: &mut ClientConnection) -> Vec<u8> {
    let mut bytes = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut bytes).unwrap();
    }
    bytes
}

/// Only the listener's checks are under test.
#[derive(Debug)]
struct AcceptAnyServer;

impl ServerCertVerifier for AcceptAnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}
