//! What a client shows the authority, and how the authority reads it.

use std::sync::Arc;

use authkey_proto::NodeName;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;

use crate::certificate::TitledCertificate;
use crate::credential::{certified_key, issue_as_node};
use crate::enrol::Enrolment;
use crate::key::PrivateKey;
use crate::{CredentialError, Error, Fingerprint, NodeSigner, PublicKey};

/// The titles of clients' certificates. An agent's is followed by its node's name.
const AGENT: &str = "agent:";
pub(super) const IDENTITY: &str = "badge";

/// A key in memory, with the certificates that a client shows for it.
#[derive(Clone, Debug)]
pub struct ClientCredential(pub(super) Arc<CertifiedKey>);

impl ClientCredential {
    /// For the agent of the node `name`. `signer`, which holds `node_key`, signs exactly once.
    pub fn for_node<S: NodeSigner>(
        name: &NodeName,
        node_key: &PublicKey,
        signer: &mut S,
    ) -> Result<Self, CredentialError<S::Error>> {
        let key = PrivateKey::generate().map_err(Error::from)?;
        let certificate = issue_as_node(name.as_str(), node_key, signer, |issuer| {
            TitledCertificate::issue(&format!("{AGENT}{name}"), &key.public(), issuer)
        })?;
        Ok(Self(certified_key(&key, vec![certificate])?))
    }
}

/// Whose key a client has proved that it holds. The authority must check this in its records.
#[derive(Clone, Debug)]
pub enum Claim {
    /// It showed no certificate of ours.
    Anonymous,
    Node(NodeClaim),
    /// It holds the identity with this fingerprint.
    ClientIdentity(Fingerprint),
}

/// A key that claims to be certified by a node's TPM.
#[derive(Clone, Debug)]
pub struct NodeClaim(NodeName, TitledCertificate);

impl Claim {
    /// Reads the certificates of a client that has finished TLS.
    pub fn read(certificates: Option<&[CertificateDer<'_>]>) -> Self {
        let Some([der]) = certificates else { return Self::Anonymous };
        let Some(certificate) = TitledCertificate::parse(der) else { return Self::Anonymous };
        match certificate.title.strip_prefix(AGENT).map(str::parse) {
            Some(Ok(name)) => Self::Node(NodeClaim(name, certificate)),
            None if certificate.title == IDENTITY => {
                Self::ClientIdentity(certificate.key.fingerprint())
            }
            _ => Self::Anonymous,
        }
    }
}

impl NodeClaim {
    pub fn name(&self) -> &NodeName {
        &self.0
    }

    /// The key itself, which lasts as long as the agent's process.
    pub fn key(&self) -> Fingerprint {
        self.1.key.fingerprint()
    }

    /// Whether the TPM of `enrolment` certified it.
    pub fn is_certified_by(&self, enrolment: &Enrolment) -> bool {
        self.0 == *enrolment.name() && self.1.is_signed_by(enrolment.node_key())
    }
}
