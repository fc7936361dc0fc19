//! What a node keeps of its enrolment.

use authkey_proto::{Format, FormatError};
use authkey_trust::enrol::Enrolment;
use zeroize::Zeroizing;

use crate::KeySeed;

/// A host's enrolment, with the seed from which its TPM derives the enrolled key.
#[derive(Debug)]
pub struct StoredEnrolment {
    /// The record from which an authority issues certificates and grants.
    pub record: Enrolment,
    pub seed: KeySeed,
    /// Whether it was made just now.
    pub is_new: bool,
}

impl StoredEnrolment {
    const FORMAT: Format =
        Format { name: "stored enrolment", tag: *b"AKND", version: 1, max_len: 1024 };

    pub fn to_bytes(&self) -> Result<Zeroizing<Vec<u8>>, FormatError> {
        Ok(Self::FORMAT.encode(&(self.seed.as_bytes(), self.record.to_bytes()?))?.into())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        let (seed, record): (_, &[u8]) = Self::FORMAT.decode(bytes)?;
        let seed = KeySeed::from_bytes(seed);
        Ok(Self { record: Enrolment::from_bytes(record)?, seed, is_new: false })
    }
}
