//! The kinds of X.509 certificate: root, node and job, and the plain ones of a link.

mod job;
mod node;
mod plain;
mod root;

use std::time::{Duration, SystemTime};

use authkey_proto::{CLOCK_SKEW, since_epoch};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyUsagePurpose,
    SanType, SigningKey,
};
use time::OffsetDateTime;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

pub(crate) use self::job::JobCertificate;
pub use self::node::NodeCertificate;
pub(crate) use self::plain::Plain;
pub use self::root::{Root, Roots};
use crate::{Error, PublicKey};

/// 9999-12-31T23:59:59Z, which RFC 5280 reserves for "no expiry".
const END_OF_TIME: Duration = Duration::from_secs(253_402_300_799);

/// What all kinds have in common.
fn params(subject: &str, now: SystemTime, lifetime: Duration) -> Result<CertificateParams, Error> {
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
fn make_ca(params: &mut CertificateParams, depth: u8) {
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(depth));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
}

pub(crate) fn issuer<K: SigningKey>(subject: &str, key: K) -> Issuer<'static, K> {
    let mut params = CertificateParams::default();
    params.distinguished_name = common_name(subject);
    Issuer::new(params, key)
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
struct Parsed<'a>(X509Certificate<'a>);

impl<'a> Parsed<'a> {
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
