//! The attestation key and the node key, and the encoding of their signatures.

use std::fmt;

use tss_esapi::Context;
use tss_esapi::attributes::ObjectAttributesBuilder;
use tss_esapi::handles::{KeyHandle, ObjectHandle};
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{
    EccParameter, EccPoint, EccScheme, HashScheme, Public, PublicBuilder,
    PublicEccParametersBuilder, Signature,
};
use tss_esapi::traits::Marshall;
use zeroize::Zeroizing;

use crate::error::{During, Error};

/// Authorizes by password, which is empty unless it is a hierarchy's and [was given](crate::Tpm::unlock).
pub(crate) const BY_PASSWORD: Option<AuthSession> = Some(AuthSession::Password);

/// A secret that, with a TPM's own seed, determines a node's keys.
///
/// It is useless without that TPM. It keeps others who can open the TPM from loading the same keys.
pub struct KeySeed(Zeroizing<[u8; 32]>);

impl KeySeed {
    pub fn generate() -> Result<Self, Error> {
        let mut bytes = Zeroizing::new([0; 32]);
        aws_lc_rs::rand::fill(&mut *bytes).map_err(|_| Error::Random)?;
        Ok(Self(bytes))
    }

    pub fn from_bytes(bytes: Zeroizing<[u8; 32]>) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Debug for KeySeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeySeed").finish_non_exhaustive()
    }
}

/// A key that takes up some of the TPM's little memory until it is [flushed](flush).
pub(crate) struct LoadedKey {
    pub(crate) handle: KeyHandle,
    pub(crate) public: Public,
}

pub(crate) fn attestation_key(context: &mut Context, seed: &KeySeed) -> Result<LoadedKey, Error> {
    signing_template(seed, true)
        .and_then(|template| primary(context, Hierarchy::Endorsement, template))
        .during("derive the attestation key")
}

/// The node key is in the owner's hierarchy, so clearing the TPM destroys it.
pub(crate) fn node_key(context: &mut Context, seed: &KeySeed) -> Result<LoadedKey, Error> {
    signing_template(seed, false)
        .and_then(|template| primary(context, Hierarchy::Owner, template))
        .during("derive the node key")
}

pub(crate) fn primary(
    context: &mut Context,
    hierarchy: Hierarchy,
    template: Public,
) -> tss_esapi::Result<LoadedKey> {
    let created = context.execute_with_session(BY_PASSWORD, |context| {
        context.create_primary(hierarchy, template, None, None, None, None)
    })?;
    Ok(LoadedKey { handle: created.key_handle, public: created.out_public })
}

/// Unloads a key or a session. If that fails, the context tries again when it is dropped.
pub(crate) fn flush(context: &mut Context, handle: impl Into<ObjectHandle>) {
    let _ = context.flush_context(handle.into());
}

fn signing_template(seed: &KeySeed, restricted: bool) -> tss_esapi::Result<Public> {
    let attributes = ObjectAttributesBuilder::new()
        .with_fixed_tpm(true)
        .with_fixed_parent(true)
        .with_sensitive_data_origin(true)
        .with_user_with_auth(true)
        // Without this, a few unclean restarts lock the TPM out.
        .with_no_da(true)
        .with_sign_encrypt(true)
        .with_restricted(restricted)
        .build()?;
    let scheme = EccScheme::EcDsa(HashScheme::new(HashingAlgorithm::Sha256));
    let parameters =
        PublicEccParametersBuilder::new_unrestricted_signing_key(scheme, EccCurve::NistP256)
            .with_restricted(restricted)
            .build()?;
    // The TPM mixes this field into the key, then overwrites it with the public point.
    let unique = EccPoint::new(seed.0.as_slice().try_into()?, EccParameter::default());
    PublicBuilder::new()
        .with_public_algorithm(PublicAlgorithm::Ecc)
        .with_name_hashing_algorithm(HashingAlgorithm::Sha256)
        .with_object_attributes(attributes)
        .with_ecc_parameters(parameters)
        .with_ecc_unique_identifier(unique)
        .build()
}

/// An ECDSA signature as X.509 encodes it.
pub(crate) fn der_signature(signature: &Signature) -> Result<Vec<u8>, Error> {
    let Signature::EcDsa(signature) = signature else {
        return Err(Error::Unusable("signature"));
    };
    Ok(yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            for integer in [signature.signature_r(), signature.signature_s()] {
                writer.next().write_bigint_bytes(integer, true);
            }
        });
    }))
}

pub(crate) fn marshal(value: &impl Marshall) -> Result<Vec<u8>, Error> {
    value.marshall().during("return a valid structure")
}
