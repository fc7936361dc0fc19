//! The issuer of node certificates and grants.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_proto::{Format, FormatError, JobId};
use zeroize::Zeroizing;

use crate::enrol::Enrolment;
use crate::key::{PrivateKey, Signer};
use crate::{Error, ExternalKey, Grant, NodeCertificate, Root};

/// A signing key and its root certificate.
pub struct SigningAuthority {
    pub(crate) key: Signer,
    root: Root,
}

impl SigningAuthority {
    const FORMAT: Format = Format { name: "authority", tag: *b"AKAU", version: 1, max_len: 2048 };

    pub fn generate(now: SystemTime) -> Result<Self, Error> {
        let key = Signer::Memory(PrivateKey::generate()?);
        Ok(Self { root: Root::issue(&key, now)?, key })
    }

    /// An authority whose key is held elsewhere, with the `root` that it had before, if any.
    pub fn with_external_key(
        key: Box<dyn ExternalKey>,
        root: Option<Root>,
        now: SystemTime,
    ) -> Result<Self, Error> {
        let key = Signer::External(key);
        match root {
            Some(root) if root.key != key.public() => Err(Error::OtherKey),
            Some(root) => Ok(Self { key, root }),
            None => Ok(Self { root: Root::issue(&key, now)?, key }),
        }
    }

    /// Encodes the authority, private key included, for storage.
    pub fn to_bytes(&self) -> Result<Zeroizing<Vec<u8>>, Error> {
        let Signer::Memory(key) = &self.key else { return Err(Error::NotExportable) };
        let pkcs8 = key.0.to_pkcs8v1()?;
        Ok(Self::FORMAT.encode(&(pkcs8.as_ref(), self.root.der()))?.into())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        let (pkcs8, root): (&[u8], &[u8]) = Self::FORMAT.decode(bytes)?;
        let root = Root::from_der(root)?;
        let key = PrivateKey::from_pkcs8(pkcs8)
            .filter(|key| key.public() == root.key)
            .ok_or(Self::FORMAT.malformed())?;
        Ok(Self { key: Signer::Memory(key), root })
    }

    /// The certificate that agents trust.
    pub fn root(&self) -> &Root {
        &self.root
    }

    /// Certifies that `node` may use `addresses` for `lifetime` from `now`.
    pub fn certify(
        &self,
        node: &Enrolment,
        addresses: &[IpAddr],
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<NodeCertificate, Error> {
        NodeCertificate::issue(&self.key, node, addresses, now, lifetime)
    }

    /// Signs a grant that lets `uid` run `job` on `node` for `lifetime` from `now`.
    pub fn sign_grant(
        &self,
        node: &Enrolment,
        job: JobId,
        uid: u32,
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Grant, Error> {
        Grant::sign(&self.key, node, job, uid, now, lifetime)
    }
}

impl fmt::Debug for SigningAuthority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SigningAuthority").field(&self.root.key.fingerprint()).finish()
    }
}
