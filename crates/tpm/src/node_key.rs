//! Signing with the node key.

use authkey_trust::{NodeSigner, PublicKey, enrol};
use aws_lc_rs::digest::{SHA256, digest};
use tss_esapi::constants::tss::{TPM2_RH_NULL, TPM2_ST_HASHCHECK};
use tss_esapi::handles::KeyHandle;
use tss_esapi::structures::SignatureScheme;
use tss_esapi::tss2_esys::TPMT_TK_HASHCHECK;

use crate::device::Tpm;
use crate::error::{During, Error};
use crate::keys::{self, BY_PASSWORD, KeySeed};

/// The node key, loaded in its TPM until this is dropped.
#[derive(Debug)]
pub struct NodeKey<'a> {
    tpm: &'a mut Tpm,
    handle: KeyHandle,
    public: PublicKey,
}

impl Tpm {
    /// Loads the node key that `seed` selects.
    pub fn node_key(&mut self, seed: &KeySeed) -> Result<NodeKey<'_>, Error> {
        let key = keys::node_key(&mut self.context, seed)?;
        let Some(public) = enrol::public_key(&key.public) else {
            keys::flush(&mut self.context, key.handle);
            return Err(Error::Unusable("node key"));
        };
        Ok(NodeKey { tpm: self, handle: key.handle, public })
    }
}

impl NodeKey<'_> {
    pub fn public(&self) -> &PublicKey {
        &self.public
    }
}

impl NodeSigner for NodeKey<'_> {
    type Error = Error;

    fn sign(&mut self, message: &[u8]) -> Result<Vec<u8>, Error> {
        sign(self.tpm, self.handle, message)
    }
}

impl Drop for NodeKey<'_> {
    fn drop(&mut self) {
        keys::flush(&mut self.tpm.context, self.handle);
    }
}

pub(crate) fn sign(tpm: &mut Tpm, key: KeyHandle, message: &[u8]) -> Result<Vec<u8>, Error> {
    // An unrestricted key needs no proof that the TPM computed the digest.
    let no_ticket = TPMT_TK_HASHCHECK {
        tag: TPM2_ST_HASHCHECK,
        hierarchy: TPM2_RH_NULL,
        digest: Default::default(),
    };
    let signature = tpm
        .context
        .execute_with_session(BY_PASSWORD, |context| {
            let digest = digest(&SHA256, message).as_ref().try_into()?;
            context.sign(key, digest, SignatureScheme::Null, no_ticket.try_into()?)
        })
        .during("sign")?;
    tpm.signatures += 1;
    keys::der_signature(&signature)
}
