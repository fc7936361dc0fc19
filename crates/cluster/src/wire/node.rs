//! Between a node's agent and the authority.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use authkey_audit::{Batch, ChainHead};
use authkey_policy::{JobPolicy, Requester};
use authkey_proto::shared::{KeyRequest, SharedKey};
use authkey_proto::{JobId, NodeName};
use authkey_trust::boot::{PcrSelection, Quote};
use authkey_trust::{Grant, PublicKey, Roots};
use serde::{Deserialize, Serialize};

use super::audit::AuditQuery;
use super::scheduler::{JobAttempt, JobRef};

/// What an agent asks. The authority trusts the uid that it names only in the node's own jobs, and
/// for users whom the administrator allows that node.
#[derive(Debug, Serialize, Deserialize)]
pub enum NodeRequest {
    /// Names the latest revision that the node has. Gives `NodeUpdate` at once on a new connection,
    /// and after that when the snapshot changes. It may also give `Unchanged` or `ReceiptWanted`.
    Watch(Revision),
    /// Gives `Certificate`.
    Certify,
    /// Gives `Grant`, or `QuoteChallenge` if the site has a boot policy and the evidence won't do.
    Grant(JobId, Evidence),
    /// Asks whether a scheduler's job is on this node. Gives `Done` if it is.
    CheckJob(JobRef),
    /// Gives `Done`.
    Report(NodeReport),
    /// Answers [`NodeSnapshot::quote_challenge`]. Gives `Done`.
    Attest(Quote),
    /// Gives `Keys`.
    Keys(Requester, KeyRequest),
    /// Starts or renews a job of a user's own, on this node and others. Gives `UserJobRegistered`.
    RegisterUserJob {
        uid: u32,
        name: JobId,
        /// Tells apart the runs of one job.
        run_id: u32,
        /// The other [nodes](crate::NodeList).
        nodes: String,
    },
    /// Ends one run of a user's own job. Gives `Used`.
    ReleaseUserJob {
        uid: u32,
        /// As `UserJobRegistered` named it.
        job: JobId,
        run_id: u32,
    },
    /// Gives `Heads` of this node.
    Heads,
    /// Says that the run of a job that began at this time uses a shared key, so that enforcers
    /// open paths to the key's other users. Gives `Done`.
    ReportKeyUse(JobId, SystemTime, SharedKey),
    /// Asks whether the node could join a job as it has booted. Gives `Done` or `QuoteChallenge`.
    CheckBoot(Option<Quote>),
    /// Gives `ClockIsWrong`.
    ReportHealth(NodeHealth),
    /// Sends records for the cluster's audit. Gives `Stored`.
    Upload(Batch),
    /// Asks for this user's records. Gives `AuditPage`.
    Audit(u32, AuditQuery),
    /// Gives `NodeAt`, with the node that has this address.
    FindNode(IpAddr),
    /// As `Watch`, for a node that uses IPsec. The update has its [`peers`](NodeUpdate::peers) too.
    WatchWithPeers(Revision),
}

/// What a node says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeHealth {
    pub version: String,
    /// By how many milliseconds the authority's clock is ahead of the node's wall clock.
    pub skew: i64,
    /// Why it can't serve jobs, apart from its clock.
    pub problem: Option<String>,
}

impl NodeHealth {
    /// This is far above a network's delay, and far below what would break MUNGE.
    pub const MAX_SKEW: Duration = Duration::from_secs(30);

    pub fn is_skewed(skew: i64) -> bool {
        Duration::from_millis(skew.unsigned_abs()) > Self::MAX_SKEW
    }

    pub fn clock_problem(skew: i64) -> String {
        let direction = if skew > 0 { "behind" } else { "ahead of" };
        let limit = Self::MAX_SKEW.as_secs();
        format!("the node's clock is over {limit} s {direction} the cluster's; run NTP there")
    }
}

/// Why a node should be believed to have booted well.
#[derive(Debug, Serialize, Deserialize)]
pub enum Evidence {
    None,
    /// The node is in the job already.
    Grant(Grant),
    /// The answer to the last [`QuoteChallenge`] on this connection.
    Quote(Quote),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuoteChallenge {
    pub nonce: [u8; 32],
    pub selection: PcrSelection,
}

/// Orders the states of an authority's database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision {
    /// Grows each time that the database goes back to an earlier state.
    pub generation: u64,
    /// Grows with each change.
    pub serial: u64,
}

/// The authority's proof to itself of what it has told a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub revision: Revision,
    /// Only the authority reads this.
    pub contents: Vec<u8>,
    pub mac: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeUpdate {
    pub snapshot: NodeSnapshot,
    pub receipt: Receipt,
    /// How long a grant lasts.
    pub lease: Duration,
    /// How much longer it serves within its own job.
    pub grace: Duration,
    /// Changes with the boot states that are allowed.
    pub boot_policy: u64,
    /// The node's own jobs, and those that use a shared key together with one of them.
    pub peers: Peers,
}

pub type Peers = BTreeMap<JobId, Arc<JobNodes>>;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobNodes {
    pub uid: u32,
    pub nodes: Vec<PeerNode>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerNode {
    pub name: NodeName,
    /// The key that it has enrolled, which is in its TPM.
    pub key: PublicKey,
    pub addresses: Vec<IpAddr>,
    /// Whether measured boot lets it into the job. Until then it is waited for, and gets no association.
    pub has_booted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeSnapshot {
    pub roots: Roots,
    /// Changes when the node needs a new certificate.
    pub certificate: u64,
    pub jobs: Vec<JobAssignment>,
    /// An administrator wants to record the node's boot state.
    pub quote_challenge: Option<QuoteChallenge>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobAssignment {
    pub job: JobId,
    pub uid: u32,
    /// When this run of the job began.
    pub since: SystemTime,
    /// The scheduler's numbers for the job on this node. A user's own job has none.
    pub attempts: BTreeSet<JobAttempt>,
    pub job_policy: JobPolicy,
}

/// What a node reports. Sending a report twice does no harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    /// Jobs that have used the provider.
    pub used: BTreeSet<JobId>,
    /// What the scheduler has ended on this node.
    pub finished: BTreeSet<JobAttempt>,
    pub head: Option<ChainHead>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// The node has applied, with a trusted manufacturer's certificate.
    Pending,
    /// The node has applied without one.
    Uncertified,
    /// The node may enrol.
    Admitted,
    /// The node is enrolled, and its agent is not connected.
    Offline,
    /// The node is enrolled, and its agent is connected.
    Online,
    Revoked,
}
