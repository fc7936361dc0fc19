//! The endorsement key, and whether to admit it.

use std::time::SystemTime;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::{agreement, rsa, signature};
use rustls::pki_types::CertificateDer;
use tss_esapi::interface_types::algorithm::HashingAlgorithm::{Sha256, Sha384};
use tss_esapi::interface_types::ecc::EccCurve::{NistP256, NistP384};
use tss_esapi::structures::{EccPoint, Public};
use webpki::{EndEntityCert, KeyUsage};

use super::EnrolError;
use super::attested::{uncompressed, unmarshal};
use super::make_credential::{HIGH_RANGE, LOW_RANGE, Suite};
use crate::Fingerprint;
use crate::clock::unix_time;

/// tcg-kp-EKCertificate, 2.23.133.8.1.
const EK_CERTIFICATE_USAGE: &[u8] = &[0x67, 0x81, 0x05, 0x08, 0x01];

/// Which TPMs may enrol.
#[derive(Clone, Debug)]
pub enum EkPolicy {
    /// Those with an EK certificate from one of these manufacturers.
    Certified {
        /// The trusted roots.
        roots: Vec<CertificateDer<'static>>,
        /// Certificates that may link an EK certificate to a root.
        intermediates: Vec<CertificateDer<'static>>,
    },
    /// The one with this endorsement key. Its certificate, if any, need only match the key.
    Pinned(Fingerprint),
}

impl EkPolicy {
    pub(super) fn admit(
        &self,
        ek: &EndorsementKey,
        stored_certificate: Option<&[u8]>,
        now: SystemTime,
    ) -> Result<(), EnrolError> {
        let certificate =
            stored_certificate.map(|stored| ek.own_certificate(stored)).transpose()?;
        match self {
            Self::Pinned(pin) if *pin == ek.fingerprint() => Ok(()),
            Self::Pinned(_) => Err(EnrolError::EkNotPinned(ek.fingerprint())),
            Self::Certified { roots, intermediates } => {
                let certificate = certificate.ok_or(EnrolError::NoEkCertificate)?;
                check_chain(&certificate, intermediates, roots, now)
                    .map_err(EnrolError::UntrustedEkCertificate)
            }
        }
    }
}

fn check_chain(
    certificate: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    roots: &[CertificateDer<'_>],
    now: SystemTime,
) -> Result<(), webpki::Error> {
    let anchors =
        roots.iter().map(webpki::anchor_from_trusted_cert).collect::<Result<Vec<_>, _>>()?;
    EndEntityCert::try_from(certificate)?.verify_for_usage(
        webpki::ALL_VERIFICATION_ALGS,
        &anchors,
        intermediates,
        unix_time(now),
        KeyUsage::required_if_present(EK_CERTIFICATE_USAGE),
        None,
        None,
    )?;
    Ok(())
}

/// An endorsement key made from one of the TCG's templates.
///
/// Nothing vouches for the attributes in its public area, so they are not checked: trust comes
/// from the certificate or the pin, which cover the key itself.
pub(super) struct EndorsementKey {
    pub(super) material: Material,
    pub(super) suite: &'static Suite,
    subject_public_key_info: Vec<u8>,
}

pub(super) enum Material {
    Rsa(rsa::PublicEncryptingKey),
    Ecc(agreement::UnparsedPublicKey<Vec<u8>>),
}

impl EndorsementKey {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, EnrolError> {
        let public: Public = unmarshal(bytes, "endorsement key")?;
        let key = match (&public, public.name_hashing_algorithm()) {
            (Public::Rsa { parameters, unique, .. }, Sha256)
                if unique.len() == 256 && matches!(parameters.exponent().value(), 0 | 65537) =>
            {
                Self::rsa(unique)
            }
            (Public::Ecc { parameters, unique, .. }, hash) => {
                match (parameters.ecc_curve(), hash) {
                    (NistP256, Sha256) => Self::ecc(unique, &P256),
                    (NistP384, Sha384) => Self::ecc(unique, &P384),
                    _ => None,
                }
            }
            _ => None,
        };
        key.ok_or(EnrolError::UnsupportedEk)
    }

    fn rsa(modulus: &[u8]) -> Option<Self> {
        let components = rsa::PublicKeyComponents { n: modulus, e: &[1, 0, 1] };
        let key: rsa::PublicEncryptingKey = components.try_into().ok()?;
        Some(Self {
            subject_public_key_info: key.as_der().ok()?.as_ref().to_vec(),
            material: Material::Rsa(key),
            suite: &LOW_RANGE,
        })
    }

    fn ecc(point: &EccPoint, curve: &Curve) -> Option<Self> {
        let point = uncompressed(point, curve.coordinate_len)?;
        let parsed = signature::ParsedPublicKey::new(curve.ecdsa, &point).ok()?;
        Some(Self {
            subject_public_key_info: parsed.as_der().ok()?.as_ref().to_vec(),
            material: Material::Ecc(agreement::UnparsedPublicKey::new(curve.ecdh, point)),
            suite: curve.suite,
        })
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.subject_public_key_info)
    }

    /// The certificate at the start of `stored`, without padding, provided that it is this key's.
    fn own_certificate<'a>(&self, stored: &'a [u8]) -> Result<CertificateDer<'a>, EnrolError> {
        let (padding, certificate) = x509_parser::parse_x509_certificate(stored)
            .map_err(|_| EnrolError::Malformed("EK certificate"))?;
        if certificate.public_key().raw != self.subject_public_key_info {
            return Err(EnrolError::CertificateForAnotherEk);
        }
        Ok(stored[..stored.len() - padding.len()].into())
    }
}

struct Curve {
    coordinate_len: usize,
    ecdh: &'static agreement::Algorithm,
    /// Used only to validate and encode a point.
    ecdsa: &'static signature::EcdsaVerificationAlgorithm,
    suite: &'static Suite,
}

static P256: Curve = Curve {
    coordinate_len: 32,
    ecdh: &agreement::ECDH_P256,
    ecdsa: &signature::ECDSA_P256_SHA256_ASN1,
    suite: &LOW_RANGE,
};

static P384: Curve = Curve {
    coordinate_len: 48,
    ecdh: &agreement::ECDH_P384,
    ecdsa: &signature::ECDSA_P384_SHA384_ASN1,
    suite: &HIGH_RANGE,
};
