//! Between an administrator and the authority. Nodes are named by a [list](crate::NodeList).

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use authkey_net::Interface;
use authkey_proto::{JobId, Label, NodeName};
use authkey_trust::Fingerprint;
use authkey_trust::boot::{PcrSelection, PcrValues};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::Binding;

/// What an administrator asks. A change is made whole or not at all, and gives `Done` unless
/// something else is named.
#[derive(Debug, Serialize, Deserialize)]
pub enum AdminRequest {
    /// Gives `Overview`.
    Overview,
    /// Gives `Metrics`.
    Metrics,
    /// Gives `Nodes`.
    Nodes,
    /// Gives `Jobs`.
    Jobs,
    /// Gives `Heads`.
    Heads(NodeName),
    /// Pins and admits TPMs, or changes nodes' addresses.
    Admit(Vec<Admission>),
    /// Admits the one TPM that has applied under each name.
    Approve {
        /// The nodes.
        nodes: String,
        /// Whether a TPM needs no manufacturer's certificate.
        pin: bool,
    },
    /// Gives `Tokens`.
    Tokens {
        /// The nodes.
        nodes: String,
        /// Whether a TPM needs no manufacturer's certificate.
        pin: bool,
        /// How long the tokens last.
        lifetime: Duration,
    },
    /// Takes nodes out of their jobs, and refuses their TPMs from now on.
    Revoke(String),
    /// Forgets revoked nodes, which frees their names, TPMs and addresses.
    Forget(String),
    /// Gives `Boot`.
    Boot,
    /// Allows the state that a node is in now. Gives `Boot`, with that state alone.
    RecordBoot {
        /// What to call the state.
        name: Label,
        /// The node.
        node: NodeName,
        /// The PCRs that count.
        selection: PcrSelection,
    },
    /// Stops allowing a state.
    RemoveBoot(Label),
    /// Gives `Roots`.
    Roots,
    /// Makes a new signing key. Gives `Overview`.
    Rotate {
        /// Whether to stop trusting the old one at once.
        now: bool,
    },
    /// Gives `Identities`.
    Identities,
    /// Adds an identity.
    AddIdentity(IdentityInfo),
    /// Removes one.
    RemoveIdentity(Label),
    /// Revokes every shared key of this user.
    RevokeKeys(u32),
    /// Gives `Enforcers`.
    Enforcers,
    /// Says who is behind ports of enforcers, in place of what was said before.
    Bind(Vec<(NodeName, Interface, Binding)>),
    /// Closes a port of an enforcer.
    Unbind(NodeName, Interface),
}

/// An administrator's word on one node.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    /// Its name.
    pub name: NodeName,
    /// Its endorsement key, if that is to be set.
    pub ek: Option<Fingerprint>,
    /// Its addresses, if those are to be set.
    pub addresses: Vec<IpAddr>,
}

/// Admits one TPM under one name, once.
#[derive(Clone, Serialize, Deserialize)]
pub struct JoinToken(pub Zeroizing<[u8; 32]>);

impl JoinToken {
    const PREFIX: &str = "authkey-token-1-";

    /// Its text, which is secret.
    pub fn reveal(&self) -> String {
        format!("{}{}", Self::PREFIX, hex::encode(*self.0))
    }
}

impl FromStr for JoinToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = Zeroizing::new([0; 32]);
        (text.strip_prefix(Self::PREFIX))
            .and_then(|digits| hex::decode_to_slice(digits, &mut *bytes).ok())
            .ok_or(
                "a token is `authkey-token-1-` and 64 digits, as `authkey node token` prints it",
            )?;
        Ok(Self(bytes))
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// What an identity may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientRole {
    /// Manage nodes, policy, keys and identities.
    Admin,
    /// Make grants for any user.
    Scheduler,
}

/// An administrator or a scheduler.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IdentityInfo {
    /// Its name in the audit trail.
    pub name: Label,
    /// What it may do.
    pub role: ClientRole,
    /// Its key.
    pub key: Fingerprint,
}

/// Where a node stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// It has applied, with a trusted manufacturer's certificate.
    Pending,
    /// It has applied without one.
    Uncertified,
    /// It may enrol.
    Admitted,
    /// It is enrolled, and its agent is not listening.
    Offline,
    /// It is enrolled, and its agent is listening.
    Online,
    /// It was revoked.
    Revoked,
}

/// A node, or an applicant.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    /// Its name.
    pub name: NodeName,
    /// Where it stands.
    pub state: NodeState,
    /// Its endorsement key, once known.
    pub ek: Option<Fingerprint>,
    /// Its addresses, or the one that it applied from.
    pub addresses: Vec<IpAddr>,
}

/// A running job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    /// Its name.
    pub job: JobId,
    /// Its user.
    pub uid: u32,
    /// The nodes that it has now.
    pub nodes: Vec<NodeName>,
    /// When it ends unless it is renewed.
    pub until: SystemTime,
    /// Whether it has used the provider.
    pub used: bool,
}

/// An allowed state of measured boot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BootState {
    /// What the administrator calls it.
    pub name: Label,
    /// The node that it was recorded from.
    pub node: NodeName,
    /// The PCRs.
    pub state: PcrValues,
}

/// The state of the whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overview {
    /// The key that signs.
    pub key: Fingerprint,
    /// Whether it is in a TPM.
    pub key_in_tpm: bool,
    /// During a rotation, when the new key begins to sign and when the old one is dropped.
    pub rotation: Option<(SystemTime, SystemTime)>,
    /// How long a grant lasts.
    pub lease: Duration,
    /// How many nodes are enrolled.
    pub enrolled: u64,
    /// How many of them are listening.
    pub online: u64,
    /// How many TPMs wait to be admitted.
    pub pending_nodes: u64,
    /// How many jobs run.
    pub jobs: u64,
    /// When the scheduler last listed its jobs.
    pub reconciled: Option<SystemTime>,
    /// Why the audit trail can't be written, if it can't.
    pub audit_failure: Option<String>,
}
