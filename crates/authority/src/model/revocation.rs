//! A right that was taken away, in a form that can be applied again after a restore.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use authkey_cluster::wire::Revision;
use authkey_net::Interface;
use authkey_proto::shared::Member;
use authkey_proto::{JobId, Label, NodeName};
use authkey_trust::Fingerprint;
use serde::{Deserialize, Serialize};

use super::job::Revoker;

/// Every node is sent this many of the administrators' latest revocations, so that it can hand them
/// back.
const MAX_RECENT: usize = 64;

/// Revocations that have not been lifted, each with the revision before it. The oldest comes first.
pub type RecentRevocations = Vec<(Revision, Revocation)>;

/// Adds `new` at the end of `recent`, and drops the oldest beyond the limit.
pub fn add_recent(
    recent: &mut RecentRevocations,
    new: impl IntoIterator<Item = (Revision, Revocation)>,
) {
    recent.extend(new);
    recent.drain(..recent.len().saturating_sub(MAX_RECENT));
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Revocation {
    Node(NodeName),
    /// This TPM is no longer the node's.
    Tpm(NodeName, Fingerprint),
    /// The node was last given this TPM, which spent its token and displaced any other TPM.
    OtherTpms(NodeName, Fingerprint),
    /// The node's token was replaced or cancelled.
    Token(NodeName),
    Identity(Label),
    BootState(Label),
    /// An enforcer's port was unbound.
    Port(NodeName, Interface),
    /// The shared key with this id was ended, or was denied to one member.
    Key(String, Option<Member>),
    Job(JobId, Revoker, SystemTime),
}

impl Revocation {
    /// Whether every node is told of it. Only administrators make those, and they hold in any order.
    pub fn goes_in_receipts(&self) -> bool {
        !matches!(
            self,
            Self::OtherTpms(..)
                | Self::Token(_)
                | Self::Key(..)
                | Self::Job(_, Revoker::Owner(_), _)
        )
    }

    /// The same in a form that doesn't depend on its source, which may know another time.
    pub fn normalized(&self) -> Self {
        match self {
            Self::Job(name, revoker, _) => Self::Job(name.clone(), *revoker, UNIX_EPOCH),
            other => other.clone(),
        }
    }

    /// Whether it keeps the node `name` from having the TPM `ek`.
    pub fn bars(&self, name: &NodeName, ek: Fingerprint) -> bool {
        match self {
            Self::Tpm(node, removed) => node == name && *removed == ek,
            Self::OtherTpms(node, last) => node == name && *last != ek,
            _ => false,
        }
    }
}

impl fmt::Display for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(f, "the revocation of node {name}"),
            Self::Tpm(name, ek) => write!(f, "the removal of TPM {ek} from {name}"),
            Self::OtherTpms(name, ek) => write!(f, "the replacement of the TPM of {name} by {ek}"),
            Self::Token(name) => write!(f, "the end of the token of {name}"),
            Self::Identity(name) => write!(f, "the removal of identity {name}"),
            Self::BootState(name) => write!(f, "the removal of boot state {name}"),
            Self::Port(enforcer, port) => write!(f, "the unbinding of {port} of {enforcer}"),
            Self::Key(id, None) => write!(f, "the revocation of {id}"),
            Self::Key(id, Some(member)) => write!(f, "the revocation of {id} for {member}"),
            Self::Job(name, ..) => write!(f, "the revocation of job {name}"),
        }
    }
}
