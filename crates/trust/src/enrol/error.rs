//! Why a node was not enrolled.

use aws_lc_rs::error::Unspecified;

use super::x509::ChainError;
use crate::Fingerprint;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum EnrolError {
    #[error("the {0} in the enrolment request is malformed")]
    Malformed(&'static str),
    #[error("the endorsement key is not a standard RSA-2048, P-256 or P-384 one")]
    UnsupportedEk,
    #[error("no manufacturer's root certificate is trusted; add one or pin the endorsement key")]
    NoManufacturers,
    #[error("the TPM's EK certificate can't be parsed; pin its endorsement key instead")]
    UnreadableEkCertificate,
    #[error(
        "the TPM has no EK certificate; get it from the manufacturer, or pin the endorsement key"
    )]
    NoEkCertificate,
    #[error(
        "the EK certificate does not chain to a trusted manufacturer ({0}); \
         trust its issuer or pin the endorsement key"
    )]
    UntrustedEkCertificate(ChainError),
    #[error(
        "the manufacturer has revoked the EK certificate or its issuer's; update the TPM's firmware, or replace it"
    )]
    RevokedEkCertificate,
    #[error("the EK certificate is for another endorsement key; pin the TPM's own instead")]
    CertificateForAnotherEk,
    #[error("endorsement key {0} is not the pinned one; pin it if the TPM was replaced")]
    EkNotPinned(Fingerprint),
    #[error("the attestation key is not a restricted P-256 signing key confined to its TPM")]
    WeakAttestationKey,
    #[error("the node key is not a noDA P-256 signing key confined to its TPM")]
    WeakNodeKey,
    #[error("the attestation key has not certified the node key")]
    NodeKeyNotCertified,
    #[error("wrong answer to the challenge: the keys are not in the endorsement key's TPM")]
    WrongResponse,
    #[error("could not encrypt a challenge to the endorsement key")]
    Crypto(#[from] Unspecified),
}
