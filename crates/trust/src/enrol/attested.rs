//! The attestation key, the node key, and what the one says of the other.

use aws_lc_rs::digest::{SHA256, digest};
use tss_esapi::constants::tss::{TPM2_ALG_SHA256, TPM2_GENERATED_VALUE};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::structures::{Attest, AttestInfo, EccPoint, Public};
use tss_esapi::traits::{Marshall, UnMarshall};

use super::EnrolError;
use crate::PublicKey;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Attestation,
    Node,
}

/// A signing key whose public area says that it can't leave its TPM.
pub(super) struct TpmKey {
    pub(super) key: PublicKey,
    /// The TPM's name for the key, which covers its attributes.
    pub(super) name: Vec<u8>,
}

impl TpmKey {
    pub(super) fn parse(bytes: &[u8], role: Role) -> Result<Self, EnrolError> {
        let (what, weak) = match role {
            Role::Attestation => ("attestation key", EnrolError::WeakAttestationKey),
            Role::Node => ("node key", EnrolError::WeakNodeKey),
        };
        let public: Public = unmarshal(bytes, what)?;
        let attributes = public.object_attributes();
        let sound = public.name_hashing_algorithm() == HashingAlgorithm::Sha256
            && attributes.fixed_tpm()
            && attributes.fixed_parent()
            && attributes.sensitive_data_origin()
            && attributes.no_da()
            && attributes.sign_encrypt()
            && !attributes.decrypt()
            && attributes.restricted() == (role == Role::Attestation);
        let key = public_key(&public).filter(|_| sound).ok_or(weak)?;
        let name = [&TPM2_ALG_SHA256.to_be_bytes(), digest(&SHA256, bytes).as_ref()].concat();
        Ok(Self { key, name })
    }

    /// Checks that `attestation` is this key's `TPM2_Certify` of `other`.
    pub(super) fn check_certifies(
        &self,
        other: &Self,
        attestation: &[u8],
        signature: &[u8],
    ) -> Result<(), EnrolError> {
        // A restricted key signs outside data too, but never data that starts with this value.
        let from_tpm = attestation.starts_with(&TPM2_GENERATED_VALUE.to_be_bytes());
        if !from_tpm || !self.key.signed(attestation, signature) {
            return Err(EnrolError::NodeKeyNotCertified);
        }
        match unmarshal::<Attest>(attestation, "attestation")?.attested() {
            AttestInfo::Certify { info } if info.name().value() == other.name => Ok(()),
            _ => Err(EnrolError::NodeKeyNotCertified),
        }
    }
}

/// The key in a TPM public area, if it is a P-256 one.
pub fn public_key(public: &Public) -> Option<PublicKey> {
    match public {
        Public::Ecc { parameters, unique, .. } if parameters.ecc_curve() == EccCurve::NistP256 => {
            uncompressed(unique, 32).map(PublicKey)
        }
        _ => None,
    }
}

/// The SEC 1 form of `point`, whose coordinates may lack their leading zeros.
pub(super) fn uncompressed(point: &EccPoint, coordinate_len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![4];
    for coordinate in [point.x().value(), point.y().value()] {
        let padding = coordinate_len.checked_sub(coordinate.len())?;
        bytes.resize(bytes.len() + padding, 0);
        bytes.extend(coordinate);
    }
    Some(bytes)
}

/// Parses a TPM structure, insisting that what was checked is all of what was hashed or signed.
pub(crate) fn unmarshal<T: Marshall + UnMarshall>(
    bytes: &[u8],
    what: &'static str,
) -> Result<T, EnrolError> {
    T::unmarshall(bytes)
        .ok()
        .filter(|value| value.marshall().is_ok_and(|again| again == bytes))
        .ok_or(EnrolError::Malformed(what))
}

#[cfg(test)]
mod tests {
    use tss_esapi::constants::tss::{TPM2_ST_ATTEST_CERTIFY, TPM2_ST_ATTEST_CREATION};

    use super::*;
    use crate::key::PrivateKey;

    /// A software key signs what a TPM would refuse to.
    #[test]
    fn only_a_tpms_own_certify_counts() {
        let private = PrivateKey::generate().unwrap();
        let key = TpmKey { key: private.public(), name: b"name".to_vec() };
        let check = |magic: u32, kind: u16| {
            // No signer, extra data, clock or firmware; then a name and an empty field.
            let body = [&[0; 29][..], b"\0\x04name\0\0"].concat();
            let attestation = [&magic.to_be_bytes()[..], &kind.to_be_bytes(), &body].concat();
            key.check_certifies(&key, &attestation, &private.signature(&attestation).unwrap())
        };
        assert_eq!(check(TPM2_GENERATED_VALUE, TPM2_ST_ATTEST_CERTIFY), Ok(()));
        let refused = Err(EnrolError::NodeKeyNotCertified);
        assert_eq!(check(TPM2_GENERATED_VALUE - 1, TPM2_ST_ATTEST_CERTIFY), refused);
        assert_eq!(check(TPM2_GENERATED_VALUE, TPM2_ST_ATTEST_CREATION), refused);
    }
}
