//! The certificates with which nodes prove themselves in IKEv2.
//!
//! A node's TPM certifies a short-lived key. Its peer has the node's own key from the authority, but
//! strongSwan trusts only certificates. So the peer wraps that key in one, under a root of its own.

use std::fmt;
use std::time::{Duration, SystemTime};

use rcgen::{IsCa, SanType};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::certificate::{Issuer, make_ca, params, pem};
use crate::credential::issue_as_node;
use crate::key::PrivateKey;
use crate::{CredentialError, Error, NodeSigner, PublicKey};

const ROOT_NAME: &str = "authkey peers";

/// The IKE identity of the node that has this key. It changes when the node enrols again.
pub fn identity(node_key: &PublicKey) -> String {
    format!("{}.authkey", &node_key.fingerprint().to_string()[..32])
}

/// A key that exists only in memory, and its certificate. Both are in PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub identity: String,
    pub key: Zeroizing<String>,
    pub certificate: String,
}

impl Credential {
    pub const LIFETIME: Duration = Duration::from_secs(2 * 60 * 60);

    /// Has `signer`, which holds `node_key`, sign once. strongSwan checks the dates by the `wall` clock.
    pub fn new<S: NodeSigner>(
        node_key: &PublicKey,
        signer: &mut S,
        wall: SystemTime,
    ) -> Result<Self, CredentialError<S::Error>> {
        let (key, identity) = (PrivateKey::generate().map_err(Error::from)?, identity(node_key));
        let certificate = issue_as_node(&identity, node_key, signer, |issuer| {
            let mut params = params("authkey IKE", wall, Self::LIFETIME)?;
            params.subject_alt_names = vec![SanType::DnsName(identity.as_str().try_into()?)];
            params.is_ca = IsCa::ExplicitNoCa;
            issuer.issue(params, &key.public())
        })?;
        let key = pem("PRIVATE KEY", key.0.to_pkcs8v1().map_err(Error::from)?.as_ref()).into();
        Ok(Self { identity, key, certificate: pem("CERTIFICATE", &certificate) })
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Credential").field(&self.identity).finish()
    }
}

/// The root under which one node vouches for its peers' keys, to its own strongSwan alone.
#[derive(Debug)]
pub struct PeerRoot(PrivateKey);

impl PeerRoot {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(PrivateKey::generate()?))
    }

    pub fn certificate(&self) -> Result<String, Error> {
        self.issue(ROOT_NAME, &self.0.public(), 1)
    }

    /// The issuer of the credentials of the node that has this key.
    pub fn certify(&self, node_key: &PublicKey) -> Result<String, Error> {
        self.issue(&identity(node_key), node_key, 0)
    }

    fn issue(&self, name: &str, key: &PublicKey, depth: u8) -> Result<String, Error> {
        let mut params = params(name, SystemTime::UNIX_EPOCH, Duration::MAX)?;
        make_ca(&mut params, depth);
        let issuer =
            Issuer::new(ROOT_NAME, self.0.public(), |message| self.0.signature(message).ok());
        Ok(pem("CERTIFICATE", &issuer.issue(params, key)?))
    }
}
