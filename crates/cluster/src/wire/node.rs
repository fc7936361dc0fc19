//! Between a node's agent and the authority.

use std::collections::BTreeSet;
use std::time::SystemTime;

use authkey_audit::ChainHead;
use authkey_policy::{JobPolicy, Requester};
use authkey_proto::JobId;
use authkey_proto::shared::{KeyRequest, SharedKey};
use authkey_trust::boot::{PcrSelection, Quote};
use authkey_trust::{Grant, Roots};
use serde::{Deserialize, Serialize};

/// What an agent asks. The authority takes its word for a uid only in the node's own jobs, and
/// for users whom the administrator allows that node.
#[derive(Debug, Serialize, Deserialize)]
pub enum NodeRequest {
    /// Gives `NodeSnapshot` at once on a new link, and after that when there is any.
    Watch,
    /// Gives `Certificate`.
    Certify,
    /// Gives `Grant`, or `QuoteChallenge` if the site has a boot policy and the evidence won't do.
    Grant(JobId, Evidence),
    /// Asks whether the scheduler's job of this number is on this node. Gives `Done` if it is.
    CheckJob(u32),
    /// Gives `Done`.
    Report(NodeReport),
    /// Answers [`NodeSnapshot::quote_challenge`]. Gives `Done`.
    Attest(Quote),
    /// Gives `Keys`.
    Keys(Requester, KeyRequest),
    /// Starts or renews a job of a user's own, on this node and others. Gives `UserJobRegistered`.
    RegisterUserJob {
        /// The user.
        uid: u32,
        /// What the user calls it.
        name: JobId,
        /// Tells apart the runs that hold one job.
        run_id: u32,
        /// The other [nodes](crate::NodeList).
        nodes: String,
    },
    /// Ends a hold. Gives `Used`.
    ReleaseUserJob {
        /// The user.
        uid: u32,
        /// As `UserJobRegistered` named it.
        job: JobId,
        /// As in the hold.
        run_id: u32,
    },
    /// Gives `Heads` of this node.
    Heads,
    /// Says that the run of a job that began at this time uses a shared key, so that enforcers
    /// open paths to the key's other users. Gives `Done`.
    ReportKeyUse(JobId, SystemTime, SharedKey),
}

/// Why a node should be believed to have booted well.
#[derive(Debug, Serialize, Deserialize)]
pub enum Evidence {
    /// Nothing.
    None,
    /// It is in the job already.
    Grant(Grant),
    /// The answer to the last [`QuoteChallenge`] on this link.
    Quote(Quote),
}

/// What to quote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuoteChallenge {
    /// Makes the quote fresh.
    pub nonce: [u8; 32],
    /// The PCRs.
    pub selection: PcrSelection,
}

/// One run of one of the scheduler's numbers, by which a cgroup is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobAttempt {
    /// The number.
    pub id: u32,
    /// How often it has been requeued.
    pub run: u32,
}

/// Orders the news from one start of the authority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// Random for each start.
    pub start: u64,
    /// Greater in later news.
    pub serial: u64,
}

/// All that a node needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeSnapshot {
    /// The roots to trust.
    pub roots: Roots,
    /// Changes when the node needs a new certificate.
    pub certificate: u64,
    /// Its jobs.
    pub jobs: Vec<JobAssignment>,
    /// An administrator wants to record its state.
    pub quote_challenge: Option<QuoteChallenge>,
}

/// A job on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobAssignment {
    /// Its name.
    pub job: JobId,
    /// Its user.
    pub uid: u32,
    /// When this run of it began.
    pub since: SystemTime,
    /// The scheduler's numbers for it on this node. A user's own job has none.
    pub attempts: BTreeSet<JobAttempt>,
    /// What bears on its rights.
    pub job_policy: JobPolicy,
}

/// What a node has to tell. Telling it twice does no harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    /// Jobs that have used the provider.
    pub used: BTreeSet<JobId>,
    /// What the scheduler has ended on this node.
    pub finished: BTreeSet<JobAttempt>,
    /// The head of its audit trail.
    pub head: Option<ChainHead>,
}
