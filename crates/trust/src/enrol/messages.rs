//! What a node and the authority say to each other, and what the authority keeps.

use std::fmt;

use authkey_proto::{Format, FormatError, NodeName};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{EnrolError, ek_fingerprint};
use crate::{Fingerprint, PublicKey};

/// A node's request to be enrolled. TPM structures are in the TPM's own encoding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// The endorsement key's `TPMT_PUBLIC`.
    pub ek_public: Vec<u8>,
    /// Its certificate as the TPM stores it, padding included.
    pub ek_certificate: Option<Vec<u8>>,
    /// The certificates that the node has of that one's issuers, in DER, one after another.
    pub ek_issuers: Vec<u8>,
    /// The attestation key's `TPMT_PUBLIC`.
    pub ak_public: Vec<u8>,
    /// The node key's `TPMT_PUBLIC`.
    pub node_public: Vec<u8>,
    /// The `TPMS_ATTEST` in which the attestation key certifies the node key.
    pub attestation: Vec<u8>,
    /// The attestation key's DER-encoded ECDSA signature of it.
    pub signature: Vec<u8>,
}

impl Request {
    const FORMAT: Format =
        Format { name: "enrolment request", tag: *b"AKEQ", version: 2, max_len: 12288 };

    /// The fingerprint by which this request's endorsement key can be pinned.
    pub fn ek_fingerprint(&self) -> Result<Fingerprint, EnrolError> {
        ek_fingerprint(&self.ek_public)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        Self::FORMAT.encode(self)
    }

    /// Decodes a request. Nothing is verified yet.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::FORMAT.decode(bytes)
    }
}

/// A secret that only a TPM holding both the endorsement and the attestation key can recover.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Challenge {
    /// The contents of `TPM2_ActivateCredential`'s `credentialBlob`.
    pub credential_blob: Vec<u8>,
    /// The contents of its `secret`.
    pub encrypted_seed: Vec<u8>,
}

impl Challenge {
    const FORMAT: Format =
        Format { name: "enrolment challenge", tag: *b"AKEC", version: 1, max_len: 1024 };

    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        Self::FORMAT.encode(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::FORMAT.decode(bytes)
    }
}

/// The secret that the TPM recovered from a [`Challenge`].
#[derive(Serialize, Deserialize)]
pub struct Response(pub(super) Zeroizing<Vec<u8>>);

impl Response {
    const FORMAT: Format =
        Format { name: "enrolment response", tag: *b"AKER", version: 1, max_len: 128 };

    /// Wraps the output of `TPM2_ActivateCredential`.
    pub fn new(secret: &[u8]) -> Self {
        Self(Zeroizing::new(secret.to_vec()))
    }

    pub fn to_bytes(&self) -> Result<Zeroizing<Vec<u8>>, FormatError> {
        Self::FORMAT.encode(self).map(Zeroizing::new)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::FORMAT.decode(bytes)
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Response").finish_non_exhaustive()
    }
}

/// The authority's record that a node's key lives in an admitted TPM.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct Enrolment {
    pub(crate) name: NodeName,
    pub(crate) ek: Fingerprint,
    pub(crate) attestation_key: PublicKey,
    pub(crate) node_key: PublicKey,
}

impl Enrolment {
    const FORMAT: Format =
        Format { name: "enrolment record", tag: *b"AKEN", version: 1, max_len: 512 };

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    /// The fingerprint of its TPM's endorsement key.
    pub fn ek(&self) -> Fingerprint {
        self.ek
    }

    pub fn node_key(&self) -> &PublicKey {
        &self.node_key
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        Self::FORMAT.encode(self)
    }

    /// Decodes a record. It is not signed: read it only from the authority's own storage.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::FORMAT.decode(bytes)
    }
}
