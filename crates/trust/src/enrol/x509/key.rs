//! Public keys and algorithms, compared by meaning and not by encoding.

use x509_parser::asn1_rs::Tag;

use super::ber::Values;

/// rsaEncryption, 1.2.840.113549.1.1.1.
const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
/// id-RSAES-OAEP, 1.2.840.113549.1.1.7.
const RSA_OAEP: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x07";

/// An `AlgorithmIdentifier`.
#[derive(PartialEq)]
pub(super) struct Algorithm<'a> {
    oid: &'a [u8],
    /// Empty if they are absent or NULL.
    parameters: &'a [u8],
}

impl<'a> Algorithm<'a> {
    pub(super) fn parse(mut fields: Values<'a>) -> Option<Self> {
        let oid = fields.take(Tag::Oid)?;
        let parameters = if fields.0.is_empty() { &[] } else { fields.any()?.data };
        Some(Self { oid, parameters })
    }

    fn is(&self, identifier: &[u8]) -> bool {
        Algorithm::parse(Values(identifier)).is_some_and(|other| *self == other)
    }
}

/// A `SubjectPublicKeyInfo`.
pub(in crate::enrol) struct Key<'a> {
    algorithm: Algorithm<'a>,
    bits: &'a [u8],
}

impl<'a> Key<'a> {
    pub(in crate::enrol) fn parse(encoded: &'a [u8]) -> Option<Self> {
        let mut fields = Values(encoded).sequence()?;
        Some(Self { algorithm: Algorithm::parse(fields.sequence()?)?, bits: fields.bits()? })
    }

    /// Whether this key made `signature`, or `None` if webpki has no such algorithm for it.
    pub(super) fn signed(&self, by: &Algorithm, message: &[u8], signature: &[u8]) -> Option<bool> {
        let verifier = webpki::ALL_VERIFICATION_ALGS.iter().find(|verifier| {
            self.algorithm.is(&verifier.public_key_alg_id()) && by.is(&verifier.signature_alg_id())
        })?;
        Some(verifier.verify_signature(self.bits, message, signature).is_ok())
    }

    /// The length of an elliptic curve's uncompressed point, or `None` for an RSA key.
    pub(in crate::enrol) fn point_len(&self) -> Option<usize> {
        self.rsa().is_none().then_some(self.bits.len())
    }

    /// The modulus and exponent of an RSA key.
    fn rsa(&self) -> Option<(&'a [u8], &'a [u8])> {
        if ![RSA, RSA_OAEP].contains(&self.algorithm.oid) {
            return None;
        }
        let mut fields = Values(self.bits).sequence()?;
        Some((fields.unsigned()?, fields.unsigned()?))
    }
}

impl PartialEq for Key<'_> {
    fn eq(&self, other: &Self) -> bool {
        match (self.rsa(), other.rsa()) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.algorithm == other.algorithm && self.bits == other.bits,
        }
    }
}
