//! What a node keeps of its enrolment.

use authkey_tpm::KeySeed;
use authkey_trust::enrol::Enrolment;
use authkey_trust::{Format, FormatError};
use zeroize::Zeroizing;

/// A host's enrolment, with the seed from which its TPM derives the enrolled key.
#[derive(Debug)]
pub struct Enrolled {
    pub(crate) record: Enrolment,
    pub(crate) seed: KeySeed,
    pub(crate) is_new: bool,
}

impl Enrolled {
    const FORMAT: Format =
        Format { name: "stored enrolment", tag: *b"AKND", version: 1, max_len: 1024 };

    /// The record from which an authority issues certificates and grants.
    pub fn record(&self) -> &Enrolment {
        &self.record
    }

    /// Whether it was made just now.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    pub(crate) fn to_bytes(&self) -> Result<Zeroizing<Vec<u8>>, FormatError> {
        Ok(Self::FORMAT.encode(&(self.seed.as_bytes(), self.record.to_bytes()?))?.into())
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        let (seed, record): (_, &[u8]) = Self::FORMAT.decode(bytes)?;
        let seed = KeySeed::from_bytes(seed);
        Ok(Self { record: Enrolment::from_bytes(record)?, seed, is_new: false })
    }
}
