//! P-256 keys and their fingerprints.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair,
    UnparsedPublicKey,
};
use rcgen::PublicKeyData;
use serde::{Deserialize, Serialize};

/// A NIST P-256 public key, as an uncompressed SEC 1 point.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct PublicKey(pub(crate) Vec<u8>);

impl PublicKey {
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.subject_public_key_info())
    }

    /// Whether `signature` is this key's DER-encoded ECDSA signature of `message`.
    pub(crate) fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &self.0).verify(message, signature).is_ok()
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// A P-256 private key in memory. aws-lc wipes it on drop, and prints only its public half.
#[derive(Debug)]
pub(crate) struct PrivateKey(pub(crate) EcdsaKeyPair);

impl PrivateKey {
    pub(crate) fn generate() -> Result<Self, Unspecified> {
        EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).map(Self)
    }

    pub(crate) fn from_pkcs8(der: &[u8]) -> Option<Self> {
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, der).ok().map(Self)
    }

    pub(crate) fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().to_vec())
    }

    pub(crate) fn signature(&self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        Ok(self.0.sign(&SystemRandom::new(), message)?.as_ref().to_vec())
    }
}

/// A P-256 key that something else holds, such as a TPM.
pub trait ExternalKey: Send + Sync {
    fn public(&self) -> PublicKey;

    /// The DER-encoded ECDSA signature of the SHA-256 digest of `message`. The holder reports its
    /// own failures.
    fn sign(&self, message: &[u8]) -> Option<Vec<u8>>;
}

/// An authority's key.
pub(crate) enum Signer {
    Memory(PrivateKey),
    External(Box<dyn ExternalKey>),
}

impl Signer {
    pub(crate) fn public(&self) -> PublicKey {
        match self {
            Self::Memory(key) => key.public(),
            Self::External(key) => key.public(),
        }
    }

    pub(crate) fn signature(&self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        match self {
            Self::Memory(key) => key.signature(message),
            Self::External(key) => key.sign(message).ok_or(Unspecified),
        }
    }
}

/// The SHA-256 digest of a key's DER-encoded SubjectPublicKeyInfo.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Fingerprint([u8; 32]);

#[derive(Debug, thiserror::Error)]
#[error("a fingerprint is 64 hexadecimal digits, as `authkey enroll --show` prints it")]
pub struct BadFingerprint;

/// Takes either case, and the colons that OpenSSL prints.
impl FromStr for Fingerprint {
    type Err = BadFingerprint;

    fn from_str(text: &str) -> Result<Self, BadFingerprint> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.replace(':', ""), &mut bytes).map_err(|_| BadFingerprint)?;
        Ok(Self(bytes))
    }
}

impl Fingerprint {
    pub(crate) fn of(subject_public_key_info: &[u8]) -> Self {
        Self(digest(&SHA256, subject_public_key_info).as_ref().try_into().expect("it has 32 bytes"))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
