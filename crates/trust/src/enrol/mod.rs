//! Enrolment: the authority's proof that a node's key lives in an admitted TPM.
//!
//! The node sends a [`Request`]. [`PendingEnrolment::begin`] checks it and makes a [`Challenge`]. The
//! node's TPM turns that into a [`Response`], and [`PendingEnrolment::finish`] gives the [`Enrolment`].

mod attested;
mod endorsement;
mod make_credential;
mod messages;
mod policy;
#[cfg(test)]
mod tests;
mod x509;

use std::fmt;
use std::time::SystemTime;

use authkey_proto::NodeName;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rand;
use zeroize::Zeroizing;

pub use self::attested::public_key;
pub(crate) use self::attested::unmarshal;
use self::attested::{Role, TpmKey};
use self::endorsement::EndorsementKey;
pub use self::endorsement::ek_fingerprint;
pub use self::messages::{Challenge, Enrolment, Request, Response};
pub use self::policy::{BadManufacturer, EkPolicy};
pub use self::x509::ChainError;
use crate::Fingerprint;

/// An enrolment that waits for its [`Response`].
pub struct PendingEnrolment {
    secret: Zeroizing<[u8; 32]>,
    enrolment: Enrolment,
}

impl PendingEnrolment {
    /// Checks `request` and challenges its TPM.
    pub fn begin(
        name: NodeName,
        request: &Request,
        policy: &EkPolicy,
        now: SystemTime,
    ) -> Result<(Self, Challenge), EnrolError> {
        policy.check(request, now)?;
        Self::begin_without_policy(name, request)
    }

    /// Like [`begin`](Self::begin), but for any endorsement key, even one made up in software.
    ///
    /// The caller must decide whether to trust that key, as [`EkPolicy::check`] does, before it
    /// acts on the [`Enrolment`].
    pub fn begin_without_policy(
        name: NodeName,
        request: &Request,
    ) -> Result<(Self, Challenge), EnrolError> {
        let ek = EndorsementKey::parse(&request.ek_public)?;
        let ak = TpmKey::parse(&request.ak_public, Role::Attestation)?;
        let node = TpmKey::parse(&request.node_public, Role::Node)?;
        ak.check_certifies(&node, &request.attestation, &request.signature)?;

        let mut secret = Zeroizing::new([0; 32]);
        rand::fill(&mut *secret)?;
        let challenge = make_credential::challenge(&ek, &ak.name, &*secret)?;
        let enrolment =
            Enrolment { name, ek: ek.fingerprint(), attestation_key: ak.key, node_key: node.key };
        Ok((Self { secret, enrolment }, challenge))
    }

    /// Completes the enrolment. A challenge gets one answer.
    pub fn finish(self, response: &Response) -> Result<Enrolment, EnrolError> {
        verify_slices_are_equal(&*self.secret, &response.0)
            .map_err(|_| EnrolError::WrongResponse)?;
        Ok(self.enrolment)
    }
}

impl fmt::Debug for PendingEnrolment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("enrolment", &self.enrolment).finish_non_exhaustive()
    }
}

/// Why a node was not enrolled.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum EnrolError {
    /// The named part of the request could not be parsed.
    #[error("the {0} in the enrolment request is malformed")]
    Malformed(&'static str),
    /// The endorsement key is not of a standard kind.
    #[error("the endorsement key is not a standard RSA-2048, P-256 or P-384 one")]
    UnsupportedEk,
    /// The policy has no root.
    #[error("no manufacturer's root certificate is trusted; add one or pin the endorsement key")]
    NoManufacturers,
    /// The policy needs a certificate and what the TPM holds is none.
    #[error("the TPM's EK certificate can't be parsed; pin its endorsement key instead")]
    UnreadableEkCertificate,
    /// The policy needs a certificate and there is none.
    #[error("the TPM has no EK certificate; pin its endorsement key instead")]
    NoEkCertificate,
    /// The certificate does not chain to the policy's roots.
    #[error(
        "the EK certificate does not chain to a trusted manufacturer ({0}); \
         trust its issuer or pin the endorsement key"
    )]
    UntrustedEkCertificate(ChainError),
    /// The certificate names some other key.
    #[error("the EK certificate is for another endorsement key; pin the TPM's own instead")]
    CertificateForAnotherEk,
    /// The endorsement key is not the pinned one.
    #[error("endorsement key {0} is not the pinned one; pin it if the TPM was replaced")]
    EkNotPinned(Fingerprint),
    /// The attestation key could be exported, or could sign forged attestations.
    #[error("the attestation key is not a restricted P-256 signing key confined to its TPM")]
    WeakAttestationKey,
    /// The node key could be exported, or is of the wrong kind.
    #[error("the node key is not a noDA P-256 signing key confined to its TPM")]
    WeakNodeKey,
    /// The attestation key has not vouched for the node key.
    #[error("the attestation key has not certified the node key")]
    NodeKeyNotCertified,
    /// The challenge was not answered.
    #[error("wrong answer to the challenge: the keys are not in the endorsement key's TPM")]
    WrongResponse,
    /// The cryptographic library failed.
    #[error("could not encrypt a challenge to the endorsement key")]
    Crypto(#[from] Unspecified),
}
