//! Between an administrator and the authority. Nodes are named by a [list](crate::NodeList).

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use authkey_net::Interface;
use authkey_proto::{JobId, JobPrefix, Label, NodeName};
use authkey_trust::Fingerprint;
use authkey_trust::boot::{PcrSelection, PcrValues};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{AuditQuery, Binding, NodeState};

/// A query gives the response of the same name. A change is made whole or not at all, and gives
/// `NoChange` if all was so already, or else `Done` unless something else is named.
#[derive(Debug, Serialize, Deserialize)]
pub enum AdminRequest {
    Overview,
    Metrics,
    Nodes,
    Jobs,
    Heads(NodeName),
    /// Pins and admits TPMs, or changes nodes' addresses. Always gives `Admitted`.
    Admit(Vec<Admission>),
    /// Lifts a node's revocation, and makes the admission.
    Reinstate(Admission),
    /// Admits the one TPM that has applied under each name.
    Approve {
        nodes: String,
        /// Whether a TPM needs no manufacturer's certificate.
        pin: bool,
    },
    /// Makes a token for each node that has no TPM yet. Always gives `Tokens`.
    Tokens {
        nodes: String,
        /// Whether nodes that have a TPM get one too, with which another takes its place.
        replace: bool,
        /// Whether a TPM needs no manufacturer's certificate.
        pin: bool,
        lifetime: Duration,
    },
    /// Takes nodes out of their jobs, and refuses their TPMs from now on.
    Revoke(String),
    /// Forgets revoked nodes, which frees their names, TPMs and addresses.
    Forget(String),
    Boot,
    /// Allows the state that a node is in now. Gives `Boot`, with that state alone.
    RecordBoot {
        name: Label,
        node: NodeName,
        selection: PcrSelection,
    },
    RemoveBoot(Label),
    Roots,
    /// Makes a new signing key. Gives `Overview`.
    Rotate {
        /// Whether to stop trusting the old one at once.
        now: bool,
    },
    Identities,
    AddIdentity(IdentityInfo),
    RemoveIdentity(Label),
    RevokeKeys(u32),
    /// Revokes any user's job for at least this long, and then until it ends. Gives `Keys`.
    RevokeJob(JobId, Duration),
    /// Lifts a job's revocation, whoever made it.
    ReinstateJob(JobId),
    Enforcers,
    /// Sets which hosts are behind ports of enforcers, replacing earlier bindings.
    Bind(Vec<(NodeName, Interface, Binding)>),
    /// Closes a port of an enforcer.
    Unbind(NodeName, Interface),
    UnusedTokens,
    CancelTokens(String),
    /// Allows states that were exported.
    ImportBoot(Vec<BootState>),
    /// Gives `AuditPage`.
    Audit(AuditQuery),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    pub name: NodeName,
    /// `None` leaves the endorsement key as it is.
    pub ek: Option<Fingerprint>,
    /// An empty list leaves the addresses as they are.
    pub addresses: Vec<IpAddr>,
}

/// Admits one TPM under one name, once.
#[derive(Clone, Serialize, Deserialize)]
pub struct JoinToken(pub Zeroizing<[u8; 32]>);

impl JoinToken {
    const PREFIX: &str = "authkey-token-1-";

    /// The token's text, which is secret.
    pub fn reveal(&self) -> String {
        format!("{}{}", Self::PREFIX, hex::encode(*self.0))
    }
}

impl FromStr for JoinToken {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = Zeroizing::new([0; 32]);
        match text.strip_prefix(Self::PREFIX) {
            Some(digits) if hex::decode_to_slice(digits, &mut *bytes).is_ok() => Ok(Self(bytes)),
            _ => Err(
                "a token is `authkey-token-1-` and 64 digits, as `authkey node token` prints it",
            ),
        }
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JoinToken(..)")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientRole {
    /// Manage nodes, policy, keys and identities.
    Admin,
    /// Make grants for any user.
    Scheduler,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdentityInfo {
    pub name: Label,
    pub role: ClientRole,
    pub key: Fingerprint,
    /// That of a scheduler's jobs. Without one, they are Slurm's and named by their bare numbers.
    pub prefix: Option<JobPrefix>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: NodeName,
    pub state: NodeState,
    pub ek: Option<Fingerprint>,
    /// The node's addresses, or the one that it applied from.
    pub addresses: Vec<IpAddr>,
    /// These two are what its agent last reported. See [`NodeHealth`](super::NodeHealth).
    pub version: Option<String>,
    pub skew: Option<i64>,
    pub last_contact: Option<SystemTime>,
    /// Why it can't serve jobs, with the remedy.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenInfo {
    pub node: NodeName,
    pub expires: SystemTime,
    pub pin: bool,
    pub replace: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    pub job: JobId,
    pub uid: u32,
    pub nodes: Vec<NodeName>,
    /// When the job's grants expire unless it is renewed.
    pub until: SystemTime,
    pub is_revoked: bool,
    /// Whether the job has used the provider.
    pub used: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BootState {
    pub name: Label,
    /// The node that it was recorded from.
    pub node: NodeName,
    pub state: PcrValues,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overview {
    /// The key that signs.
    pub key: Fingerprint,
    pub key_in_tpm: bool,
    /// During a rotation, when the new key begins to sign and when the old one is dropped.
    pub rotation: Option<(SystemTime, SystemTime)>,
    /// How long a grant lasts.
    pub lease: Duration,
    pub grace: Duration,
    /// The instances that share the database and are alive. With SQLite there are none.
    pub instances: Vec<NodeName>,
    pub enrolled: u64,
    /// How many enrolled nodes are connected.
    pub online: u64,
    pub pending_nodes: u64,
    pub jobs: u64,
    /// How many jobs have not been renewed in time, and are in their grace.
    pub lapsed_jobs: u64,
    /// When the scheduler last listed its jobs.
    pub reconciled: Option<SystemTime>,
    /// Why the scheduler's jobs are not being renewed.
    pub scheduler_failure: Option<String>,
    /// Why changes can't be stored.
    pub database_failure: Option<String>,
    pub audit_failure: Option<String>,
    /// Why the nodes' audit records and health can't be stored.
    pub cluster_audit_failure: Option<String>,
}
