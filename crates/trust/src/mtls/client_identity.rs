//! The key of an administrator or a scheduler.

use authkey_proto::FormatError;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use zeroize::Zeroizing;

use super::claim::{ClientCredential, IDENTITY};
use crate::certificate::{Issuer, TitledCertificate, pem};
use crate::credential::certified_key;
use crate::key::PrivateKey;
use crate::{Error, Fingerprint, Roots};

const HEADING: &str = "authkey identity, version 1. Keep it secret.\n";

/// A key that the authority knows by its fingerprint, so that it outlasts the authority's own,
/// and the roots by which its holder knows the authority.
#[derive(Debug)]
pub struct ClientIdentity {
    key: PrivateKey,
    roots: Roots,
}

impl ClientIdentity {
    /// A new identity has no rights until the authority is told its fingerprint.
    pub fn generate(roots: Roots) -> Result<Self, Error> {
        Ok(Self { key: PrivateKey::generate()?, roots })
    }

    pub fn from_pem(text: &[u8]) -> Result<Self, FormatError> {
        let key = PrivatePkcs8KeyDer::from_pem_slice(text).ok().map(Zeroizing::new);
        let key = key.and_then(|der| PrivateKey::from_pkcs8(der.secret_pkcs8_der()));
        let key = key.ok_or(FormatError::Malformed { name: "identity" })?;
        Ok(Self { key, roots: Roots::from_pem(text)? })
    }

    pub fn to_pem(&self) -> Result<Zeroizing<String>, Error> {
        let key = Zeroizing::new(pem("PRIVATE KEY", self.key.0.to_pkcs8v1()?.as_ref()));
        Ok([HEADING, &key, &self.roots.to_pem()].concat().into())
    }

    pub fn with_roots(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    pub fn roots(&self) -> &Roots {
        &self.roots
    }

    /// What the authority knows it by.
    pub fn fingerprint(&self) -> Fingerprint {
        self.key.public().fingerprint()
    }

    pub fn credential(&self) -> Result<ClientCredential, Error> {
        let issuer =
            Issuer::new(IDENTITY, self.key.public(), |bytes| self.key.signature(bytes).ok());
        let certificate = TitledCertificate::issue(IDENTITY, &self.key.public(), &issuer)?;
        certified_key(&self.key, vec![certificate]).map(ClientCredential)
    }
}
