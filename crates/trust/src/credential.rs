//! A job's key on one node.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::SystemTime;

use authkey_proto::{Identity, JobId};
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::certificate::{Issuer, JobCertificate};
use crate::key::PrivateKey;
use crate::{Error, NodeCertificate, PublicKey};

/// The holder of a node's private key: its TPM.
pub trait NodeSigner {
    type Error;

    /// The DER-encoded ECDSA P-256 signature of the SHA-256 digest of `message`.
    fn sign(&mut self, message: &[u8]) -> Result<Vec<u8>, Self::Error>;
}

/// Why a [`JobCredential`] could not be made.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError<E> {
    #[error(transparent)]
    Signer(E),
    #[error(transparent)]
    Other(#[from] Error),
}

/// A key that exists only in memory, with the chain that ties it to a job, a user and a node.
#[derive(Clone, Debug)]
pub struct JobCredential {
    identity: Identity,
    node: NodeCertificate,
    pub(crate) certified: Arc<CertifiedKey>,
}

impl JobCredential {
    /// Makes a key and has `signer`, which should hold `node`'s key, sign exactly once.
    pub fn new<S: NodeSigner>(
        node: NodeCertificate,
        signer: &mut S,
        job: JobId,
        uid: u32,
        now: SystemTime,
    ) -> Result<Self, CredentialError<S::Error>> {
        let key = PrivateKey::generate().map_err(Error::from)?;
        // During a grace, peers check the chain as of the end of the node's certificate.
        let from = now.min(node.expires());
        let certificate = issue_as_node(node.name().as_str(), node.key(), signer, |issuer| {
            JobCertificate { job: job.clone(), uid }.issue(&key.public(), issuer, from)
        })?;
        let certified = certified_key(&key, vec![certificate, node.der().to_vec().into()])?;
        Ok(Self { identity: Identity { job, uid, node: node.name().clone() }, node, certified })
    }

    /// The same key with a renewed certificate of its node, which costs the TPM nothing.
    pub fn with_node(&self, node: NodeCertificate) -> Self {
        let mut certified = CertifiedKey::clone(&self.certified);
        certified.cert.splice(1.., [node.der().to_vec().into()]);
        Self { identity: self.identity.clone(), node, certified: certified.into() }
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn node(&self) -> &NodeCertificate {
        &self.node
    }
}

pub(crate) fn certified_key(
    key: &PrivateKey,
    chain: Vec<CertificateDer<'static>>,
) -> Result<Arc<CertifiedKey>, Error> {
    let pkcs8 = key.0.to_pkcs8v1()?;
    let key = any_ecdsa_type(&PrivateKeyDer::Pkcs8(pkcs8.as_ref().into()))?;
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}

/// Runs `issue` with a node's TPM as the issuer. rcgen's errors have no room for the TPM's own, so
/// that is kept aside.
pub(crate) fn issue_as_node<S: NodeSigner>(
    name: &str,
    node_key: &PublicKey,
    signer: &mut S,
    issue: impl FnOnce(&Issuer<'_>) -> Result<CertificateDer<'static>, Error>,
) -> Result<CertificateDer<'static>, CredentialError<S::Error>> {
    let signer = RefCell::new(signer);
    let failure = Cell::new(None);
    let issued = issue(&Issuer::new(name, node_key.clone(), |message| {
        signer.borrow_mut().sign(message).map_err(|error| failure.set(Some(error))).ok()
    }));
    issued.map_err(|error| failure.take().map_or(error.into(), CredentialError::Signer))
}
