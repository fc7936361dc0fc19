//! Mutual TLS between the authority and those who call it.
//!
//! A caller trusts the authority's [`Roots`], or a key that they have named as their successor.
//! The authority lets any caller finish TLS, and then judges its [`Claim`], so that a refusal can
//! carry its reason.

mod client_identity;
#[cfg(test)]
mod tests;
mod verify;

use std::sync::Arc;

use authkey_proto::NodeName;
use rustls::client::Resumption;
use rustls::pki_types::CertificateDer;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};

pub use self::client_identity::ClientIdentity;
use crate::certificate::{Plain, issuer};
use crate::credential::{Remote, certified_key};
use crate::enrol::Enrolment;
use crate::handshake::config::provider;
use crate::key::PrivateKey;
use crate::{
    CredentialError, Error, Fingerprint, NodeSigner, PublicKey, Root, Roots, SigningAuthority,
};

/// The most rotations that a caller's roots may be behind.
pub const MAX_ROTATIONS: usize = 64;

/// The ALPN name, which versions the messages.
const PROTOCOL: &[u8] = b"authkey-authority/1";
const AUTHORITY: &str = "authority";
const SUCCESSOR: &str = "successor";
const AGENT: &str = "agent:";
const BADGE: &str = "badge";

/// A key in memory, with the certificates that a caller shows for it.
#[derive(Clone, Debug)]
pub struct ClientCredential(Arc<CertifiedKey>);

impl ClientCredential {
    /// For the agent of the node `name`. `signer`, which holds `node_key`, signs exactly once.
    pub fn for_node<S: NodeSigner>(
        name: &NodeName,
        node_key: &PublicKey,
        signer: &mut S,
    ) -> Result<Self, CredentialError<S::Error>> {
        let key = PrivateKey::generate().map_err(Error::from)?;
        let signer = Remote::new(node_key, signer);
        let title = format!("{AGENT}{name}");
        let certificate = Plain::issue(&title, &key.public(), &issuer(name.as_str(), &signer))
            .map_err(|error| signer.blame(error))?;
        Ok(Self(certified_key(&key, vec![certificate])?))
    }
}

/// Whose key a caller has proved that it holds. Only the authority's records make it anybody.
#[derive(Clone, Debug)]
pub enum Claim {
    /// It showed no certificate of ours.
    Anonymous,
    /// It says that it is a node's agent.
    Node(NodeClaim),
    /// It holds the [`ClientIdentity`] with this fingerprint.
    ClientIdentity(Fingerprint),
}

/// A key that claims to be certified by a node's TPM.
#[derive(Clone, Debug)]
pub struct NodeClaim(NodeName, Plain);

impl Claim {
    /// Reads the certificates of a caller that has finished TLS.
    pub fn read(certificates: Option<&[CertificateDer<'_>]>) -> Self {
        let Some([der]) = certificates else { return Self::Anonymous };
        let Some(plain) = Plain::parse(der) else { return Self::Anonymous };
        match plain.title.strip_prefix(AGENT).map(str::parse) {
            Some(Ok(name)) => Self::Node(NodeClaim(name, plain)),
            None if plain.title == BADGE => Self::ClientIdentity(plain.key.fingerprint()),
            _ => Self::Anonymous,
        }
    }
}

impl NodeClaim {
    /// The node that it names.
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

/// The settings of a caller, which is nobody without a `credential`.
pub fn client(roots: &Roots, credential: Option<&ClientCredential>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verify::Lineage(roots.clone())));
    let mut config = match credential {
        Some(ours) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(ours.0.clone())))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![PROTOCOL.into()];
    config.resumption = Resumption::disabled();
    Ok(config)
}

impl SigningAuthority {
    /// A certificate by which those who trust this authority come to trust `next`.
    pub fn certify_successor(&self, next: &Root) -> Result<Vec<u8>, Error> {
        Ok(Plain::issue(SUCCESSOR, &next.key, &Root::issuer(&self.key))?.to_vec())
    }

    /// The settings of its listener. `lineage` is what its predecessors
    /// [said](Self::certify_successor), the oldest first.
    pub fn server(&self, lineage: &[Vec<u8>]) -> Result<ServerConfig, Error> {
        let key = PrivateKey::generate()?;
        let ours = Plain::issue(AUTHORITY, &key.public(), &Root::issuer(&self.key))?;
        let recent = &lineage[lineage.len().saturating_sub(MAX_ROTATIONS)..];
        let chain = [ours].into_iter().chain(recent.iter().cloned().map(Into::into)).collect();
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(verify::Possession))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified_key(&key, chain)?)));
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}
