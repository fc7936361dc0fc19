//! The kinds of X.509 certificate: root, node and job, and the titled ones that clients
//! and the authority show each other.

mod job;
mod node;
mod root;
mod titled;

use std::time::{Duration, SystemTime};

use authkey_proto::{CLOCK_SKEW, since_epoch};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyUsagePurpose,
    PublicKeyData, SanType, SigningKey,
};
use rustls::pki_types::CertificateDer;
use time::OffsetDateTime;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

pub(crate) use self::job::JobCertificate;
pub use self::node::NodeCertificate;
pub use self::root::{Root, Roots};
pub(crate) use self::titled::TitledCertificate;
use crate::{Error, PublicKey};

/// 9999-12-31T23:59:59Z, which RFC 5280 reserves for "no expiry".
const END_OF_TIME: Duration = Duration::from_secs(253_402_300_799);

/// The fields that all kinds have in common.
pub(crate) fn params(
    subject: &str,
    now: SystemTime,
    lifetime: Duration,
) -> Result<CertificateParams, Error> {
    let date = |time: Duration| OffsetDateTime::UNIX_EPOCH + time.min(END_OF_TIME);
    let mut serial = [0; 16];
    aws_lc_rs::rand::fill(&mut serial)?;
    let mut params = CertificateParams::default();
    params.distinguished_name = common_name(subject);
    params.serial_number = Some(serial.to_vec().into());
    params.not_before = date(since_epoch(now).saturating_sub(CLOCK_SKEW));
    params.not_after = date(since_epoch(now).saturating_add(lifetime));
    Ok(params)
}

/// Lets the subject issue certificates, with at most `depth` more issuers below it.
pub(crate) fn make_ca(params: &mut CertificateParams, depth: u8) {
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(depth));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
}

/// The name and the key that sign a certificate, wherever that key is held.
pub(crate) struct Issuer<'a> {
    name: DistinguishedName,
    key: PublicKey,
    sign: Box<SignFn<'a>>,
}

type SignFn<'a> = dyn Fn(&[u8]) -> Option<Vec<u8>> + 'a;

impl<'a> Issuer<'a> {
    pub(crate) fn new(
        name: &str,
        key: PublicKey,
        sign: impl Fn(&[u8]) -> Option<Vec<u8>> + 'a,
    ) -> Self {
        Self { name: common_name(name), key, sign: Box::new(sign) }
    }

    pub(crate) fn issue(
        &self,
        params: CertificateParams,
        key: &PublicKey,
    ) -> Result<CertificateDer<'static>, Error> {
        let mut own = CertificateParams::default();
        own.distinguished_name = self.name.clone();
        Ok(params.signed_by(key, &rcgen::Issuer::new(own, self))?.into())
    }
}

impl PublicKeyData for Issuer<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.key.der_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        self.key.algorithm()
    }
}

impl SigningKey for Issuer<'_> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        (self.sign)(message).ok_or(rcgen::Error::RemoteKeyError)
    }
}

fn common_name(name: &str) -> DistinguishedName {
    let mut distinguished = DistinguishedName::new();
    distinguished.push(DnType::CommonName, name);
    distinguished
}

fn uri(uri: String) -> Result<SanType, Error> {
    Ok(SanType::URI(uri.try_into()?))
}

pub(crate) fn pem(label: &str, der: &[u8]) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), unix)
}

/// The fields of a certificate that name its subject. Parsing verifies nothing.
struct ParsedCertificate<'a>(X509Certificate<'a>);

impl<'a> ParsedCertificate<'a> {
    fn new(der: &'a [u8]) -> Option<Self> {
        match x509_parser::parse_x509_certificate(der) {
            Ok(([], certificate)) => Some(Self(certificate)),
            _ => None,
        }
    }

    fn key(&self) -> PublicKey {
        PublicKey(self.0.public_key().subject_public_key.data.to_vec())
    }

    fn expires(&self) -> Option<SystemTime> {
        let seconds = self.0.validity().not_after.timestamp().try_into().ok()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
    }

    /// What follows `prefix` in the first alternative name, and the other alternative names.
    fn names(&self, prefix: &str) -> Option<(&str, &[GeneralName<'a>])> {
        match &self.0.subject_alternative_name().ok()??.value.general_names[..] {
            [GeneralName::URI(uri), others @ ..] => Some((uri.strip_prefix(prefix)?, others)),
            _ => None,
        }
    }
}
