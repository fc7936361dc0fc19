//! The endorsement key.

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::kdf::{KbkdfCtrHmacAlgorithmId, SskdfDigestAlgorithmId};
use aws_lc_rs::{agreement, cipher, hmac, rsa, signature};
use tss_esapi::interface_types::algorithm::HashingAlgorithm::{Sha256, Sha384};
use tss_esapi::interface_types::ecc::EccCurve::{NistP256, NistP384};
use tss_esapi::structures::{EccPoint, Public};

use super::EnrolError;
use super::attested::{uncompressed, unmarshal};
use super::x509::Key;
use crate::Fingerprint;

/// The fingerprint by which the endorsement key with this `TPMT_PUBLIC` can be pinned.
pub fn ek_fingerprint(ek_public: &[u8]) -> Result<Fingerprint, EnrolError> {
    Ok(EndorsementKey::parse(ek_public)?.fingerprint())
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

    pub(super) fn matches(&self, certified: &Key) -> bool {
        Key::parse(&self.subject_public_key_info).is_some_and(|own| own == *certified)
    }
}

/// The hash and cipher that an endorsement key's template prescribes.
pub(super) struct Suite {
    pub(super) digest_len: usize,
    pub(super) hmac: &'static hmac::Algorithm,
    pub(super) kdf_a: KbkdfCtrHmacAlgorithmId,
    pub(super) kdf_e: SskdfDigestAlgorithmId,
    pub(super) cipher: &'static cipher::Algorithm,
    pub(super) cipher_key_len: usize,
}

/// For RSA-2048 and P-256.
static LOW_RANGE: Suite = Suite {
    digest_len: 32,
    hmac: &hmac::HMAC_SHA256,
    kdf_a: KbkdfCtrHmacAlgorithmId::Sha256,
    kdf_e: SskdfDigestAlgorithmId::Sha256,
    cipher: &cipher::AES_128,
    cipher_key_len: cipher::AES_128_KEY_LEN,
};

/// For P-384.
static HIGH_RANGE: Suite = Suite {
    digest_len: 48,
    hmac: &hmac::HMAC_SHA384,
    kdf_a: KbkdfCtrHmacAlgorithmId::Sha384,
    kdf_e: SskdfDigestAlgorithmId::Sha384,
    cipher: &cipher::AES_256,
    cipher_key_len: cipher::AES_256_KEY_LEN,
};

struct Curve {
    coordinate_len: usize,
    ecdh: &'static agreement::Algorithm,
    /// This is used only to validate and encode a point.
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
