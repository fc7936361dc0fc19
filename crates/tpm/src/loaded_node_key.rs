//! A TPM that keeps a node's keys loaded, for a process that lives long.

use authkey_trust::boot::{PcrSelection, Quote};
use authkey_trust::{NodeSigner, PublicKey, enrol};
use aws_lc_rs::digest::{SHA256, digest};
use tss_esapi::handles::KeyHandle;
use tss_esapi::structures::{AttestInfo, SignatureScheme};

use crate::error::{During, Error};
use crate::keys::{self, BY_PASSWORD, KeySeed};
use crate::{Tpm, node_key, pcrs};

/// How often to quote before giving up on PCRs that keep changing.
const MAX_QUOTES: usize = 4;

/// A TPM with the node key and the attestation key loaded, until this is dropped.
///
/// A signature is one TPM command. So is a quote, while its PCRs hold what they last did.
#[derive(Debug)]
pub struct LoadedNodeKey {
    /// Its context flushes both keys when it is dropped.
    tpm: Tpm,
    node: KeyHandle,
    ak: KeyHandle,
    public: PublicKey,
    /// The PCR values that were read last.
    values: Vec<[u8; 32]>,
}

impl LoadedNodeKey {
    /// Loads the keys that `seed` selects.
    pub fn new(mut tpm: Tpm, seed: &KeySeed) -> Result<Self, Error> {
        let node = keys::node_key(&mut tpm.context, seed)?;
        let public = enrol::public_key(&node.public).ok_or(Error::Unusable("node key"))?;
        let ak = keys::attestation_key(&mut tpm.context, seed)?;
        Ok(Self { tpm, node: node.handle, ak: ak.handle, public, values: Vec::new() })
    }

    /// The public half of the node key.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// Has the attestation key vouch for the PCRs in `selection`.
    pub fn quote(&mut self, nonce: &[u8; 32], selection: PcrSelection) -> Result<Quote, Error> {
        for _ in 0..MAX_QUOTES {
            let (attestation, signature) = self
                .tpm
                .context
                .execute_with_session(BY_PASSWORD, |context| {
                    let list = pcrs::list(selection.indexes())?;
                    context.quote(self.ak, nonce[..].try_into()?, SignatureScheme::Null, list)
                })
                .during("quote its PCRs")?;
            let AttestInfo::Quote { info } = attestation.attested() else {
                return Err(Error::Unusable("quote"));
            };
            let are_quoted = |values: &[[u8; 32]]| {
                values.len() == selection.indexes().count()
                    && digest(&SHA256, values.as_flattened()).as_ref() == info.pcr_digest().value()
            };
            if !are_quoted(&self.values) {
                self.values = pcrs::read(&mut self.tpm.context, selection)?;
            }
            if are_quoted(&self.values) {
                return Ok(Quote {
                    attestation: keys::marshal(&attestation)?,
                    signature: keys::der_signature(&signature)?,
                    values: self.values.clone(),
                });
            }
        }
        Err(Error::UnsteadyPcrs(selection))
    }
}

impl NodeSigner for LoadedNodeKey {
    type Error = Error;

    fn sign(&mut self, message: &[u8]) -> Result<Vec<u8>, Error> {
        node_key::sign(&mut self.tpm, self.node, message)
    }
}
