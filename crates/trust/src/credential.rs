//! A job's key on one node.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_proto::{Identity, JobId};
use rcgen::PublicKeyData;
use rustls::crypto::aws_lc_rs::sign::any_ecdsa_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::certificate::JobCertificate;
use crate::key::PrivateKey;
use crate::{Error, NodeCertificate, PublicKey};

/// The holder of a node's private key: its TPM.
pub trait NodeSigner {
    /// Why it could not sign.
    type Error;

    /// The DER-encoded ECDSA P-256 signature of the SHA-256 digest of `message`.
    fn sign(&mut self, message: &[u8]) -> Result<Vec<u8>, Self::Error>;
}

/// Why a [`JobCredential`] could not be made.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError<E> {
    /// The [`NodeSigner`] failed.
    #[error(transparent)]
    Signer(E),
    /// The key or the certificate could not be made.
    #[error(transparent)]
    Other(#[from] Error),
}

/// A key that exists only in memory, with the chain that ties it to a job, a user and a node.
#[derive(Clone)]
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
        let signer = Remote::new(node.key(), signer);
        let certificate = JobCertificate { job: job.clone(), uid }
            .issue(&key.public(), node.name(), &signer, now)
            .map_err(|error| signer.blame(error))?;
        let certified = certified_key(&key, vec![certificate, node.der().to_vec().into()])?;
        Ok(Self { identity: Identity { job, uid, node: node.name().clone() }, node, certified })
    }

    /// The same key with a renewed certificate of its node, which costs the TPM nothing.
    pub fn with_node(&self, node: NodeCertificate) -> Self {
        let mut certified = CertifiedKey::clone(&self.certified);
        certified.cert.splice(1.., [node.der().to_vec().into()]);
        Self { identity: self.identity.clone(), node, certified: certified.into() }
    }

    /// Whom it names.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The node's certificate.
    pub fn node(&self) -> &NodeCertificate {
        &self.node
    }
}

impl fmt::Debug for JobCredential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobCredential").field(&self.identity).finish()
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

/// Lends a [`NodeSigner`] to rcgen, whose errors have no room for the signer's own.
pub(crate) struct Remote<'a, S: NodeSigner> {
    public: &'a PublicKey,
    signer: RefCell<&'a mut S>,
    failure: Cell<Option<S::Error>>,
}

impl<'a, S: NodeSigner> Remote<'a, S> {
    pub(crate) fn new(public: &'a PublicKey, signer: &'a mut S) -> Self {
        Self { public, signer: RefCell::new(signer), failure: Cell::new(None) }
    }

    /// The signer's own error, if it caused `error`.
    pub(crate) fn blame(&self, error: Error) -> CredentialError<S::Error> {
        self.failure.take().map_or(error.into(), CredentialError::Signer)
    }
}

impl<S: NodeSigner> PublicKeyData for Remote<'_, S> {
    fn der_bytes(&self) -> &[u8] {
        self.public.der_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        self.public.algorithm()
    }
}

impl<S: NodeSigner> rcgen::SigningKey for Remote<'_, S> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.signer.borrow_mut().sign(message).map_err(|error| {
            self.failure.set(Some(error));
            rcgen::Error::RemoteKeyError
        })
    }
}
