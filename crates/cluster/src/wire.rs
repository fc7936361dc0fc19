//! What the authority is asked, and answers. The authority speaks first, with [`Response::Ready`]
//! or [`Response::Unavailable`]. Then each [`Request`] gets one [`Response`], perhaps after some
//! keepalives.
//!
//! The ALPN name carries the version. Variants are encoded by position: add new ones at the end.

mod admin;
mod audit;
mod enforcer;
mod node;
mod scheduler;

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_audit::{ChainHead, Position};
use authkey_proto::shared::{KeyError, KeyResponse};
use authkey_proto::{DenyReason, JobId, JobPrefix, NodeName};
use authkey_trust::enrol::{self, Challenge, Enrolment};
use authkey_trust::{Grant, Roots};
use serde::{Deserialize, Serialize};

pub use self::admin::{
    AdminRequest, Admission, BootState, ClientRole, IdentityInfo, JobInfo, JoinToken, NodeInfo,
    Overview, TokenInfo,
};
pub use self::audit::{AuditPage, AuditQuery, Gap, PageMark};
pub use self::enforcer::{
    Binding, Bindings, EnforcerInfo, EnforcerRequest, FilterPolicy, JobAddresses, PeerAccess,
    PortPolicy,
};
pub use self::node::{
    Evidence, JobAssignment, JobNodes, NodeHealth, NodeReport, NodeRequest, NodeSnapshot,
    NodeState, NodeUpdate, PeerNode, Peers, QuoteChallenge, Receipt, Revision,
};
pub use self::scheduler::{
    JobAttempt, JobComponent, JobListing, JobRef, JobState, SchedulerRequest,
};

/// The authority answers [`NodeRequest::Watch`] within this time, even if nothing has changed.
pub const WATCH_TIMEOUT: Duration = Duration::from_secs(30);
/// How often an instance that shares its database says that it is still at work on a request.
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// The most that a node may send in one request.
pub const MAX_NODE_REQUEST_LEN: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Anyone may begin an enrolment. Gives [`Response::Challenge`].
    Enrol(Box<JoinRequest>),
    /// Completes the enrolment begun on this connection. Gives [`Response::Enrolled`].
    Activate(enrol::Response),
    Node(NodeRequest),
    Scheduler(SchedulerRequest),
    Admin(AdminRequest),
    Enforcer(EnforcerRequest),
    /// Hands back what a node was last sent, to an authority whose database has gone back. A node
    /// that the authority has forgotten may ask this too, without the snapshot. Gives
    /// [`Response::Done`].
    Recover(Receipt, Option<Box<NodeSnapshot>>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub name: NodeName,
    /// The node's addresses, which count only if the authority has none for it.
    pub addresses: Vec<IpAddr>,
    /// The token with which an administrator has admitted the node.
    pub token: Option<JoinToken>,
    pub request: enrol::Request,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    /// The instance takes requests.
    Ready {
        sends_keepalives: bool,
    },
    /// The response has yet to come.
    Keepalive,
    /// This instance can't serve now, though another may. The text has cause and remedy.
    Unavailable(String),
    /// Any request may be refused, which is audited.
    Refused(Refusal),
    /// Any request may fail. The text has cause and remedy.
    Failed(String),
    /// It was carried out, and is on disk.
    Done,
    /// Only the enrolling node's TPM can answer this.
    Challenge(Challenge),
    /// The node is enrolled, with these addresses.
    Enrolled(Enrolment, Vec<IpAddr>),
    /// What a node needs to know, and the authority's clock.
    NodeUpdate(Box<NodeUpdate>, SystemTime),
    /// Nothing has changed for a watcher. This is the authority's clock.
    Unchanged(SystemTime),
    /// The watcher knows of changes that the authority has lost, and must send [`Request::Recover`].
    ReceiptWanted,
    /// The node's certificate, and the [`NodeSnapshot::certificate`] that it was made for.
    Certificate(Vec<u8>, u64),
    Grant(Grant),
    /// Ask again on this connection, with a quote.
    QuoteChallenge(QuoteChallenge),
    Followed {
        /// How long a grant lasts.
        lease: Duration,
        /// That of the scheduler's identity.
        prefix: Option<JobPrefix>,
        /// The jobs whose end the authority waits to hear of.
        numbers: Vec<u32>,
    },
    /// The admissions were made, except those of the nodes whose revocations stand.
    Admitted {
        /// How many nodes were not so already.
        changed: u64,
        left_revoked: Vec<NodeName>,
    },
    /// A user's own job has this name, and must be registered again within this time.
    UserJobRegistered(JobId, Duration),
    /// Whether any node has seen the job use the provider.
    Used(bool),
    Keys(Result<KeyResponse, KeyError>),
    /// The heads that a node has reported of its audit trail, the newest last.
    Heads(Vec<ChainHead>),
    Roots(Roots),
    Overview(Overview),
    Nodes(Vec<NodeInfo>),
    Jobs(Vec<JobInfo>),
    Tokens(Vec<(NodeName, JoinToken)>),
    Boot(Vec<BootState>),
    Identities(Vec<IdentityInfo>),
    Metrics(String),
    /// What an enforcer needs to know, and the authority's clock.
    FilterPolicy(FilterPolicy, JobAddresses, Receipt, SystemTime),
    /// Enforcers that have a bound port.
    Enforcers(Vec<EnforcerInfo>),
    /// What an administrator has asked for was so already.
    NoChange,
    UnusedTokens(Vec<TokenInfo>),
    /// The last of the node's records that the authority has.
    Stored(Option<Position>),
    /// Whether the node's clock is wrong, and not the authority's.
    ClockIsWrong(bool),
    AuditPage(AuditPage),
    NodeAt(Option<NodeName>),
    /// Those of the named jobs that were not running. The request was carried out for the others.
    NotRunning(Vec<JobId>),
}

/// A denial, with what more there is to say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Refusal {
    pub reason: DenyReason,
    /// The cause and the remedy in this case, if those of the reason are not enough.
    pub detail: Option<String>,
}

impl Refusal {
    pub fn new(reason: DenyReason, detail: impl fmt::Display) -> Self {
        Self { reason, detail: Some(detail.to_string()) }
    }

    /// Whether the refusal means that the caller is no longer enrolled.
    pub fn ends_enrolment(&self) -> bool {
        use DenyReason::{NodeRevoked, NotAdmitted, WrongTpm};
        matches!(self.reason, NodeRevoked | NotAdmitted | WrongTpm)
    }
}

impl From<DenyReason> for Refusal {
    fn from(reason: DenyReason) -> Self {
        Self { reason, detail: None }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detail {
            Some(detail) => f.write_str(detail),
            None => write!(f, "{}; {}", self.reason.cause(), self.reason.remedy()),
        }
    }
}

impl From<NodeRequest> for Request {
    fn from(request: NodeRequest) -> Self {
        Self::Node(request)
    }
}

impl From<SchedulerRequest> for Request {
    fn from(request: SchedulerRequest) -> Self {
        Self::Scheduler(request)
    }
}

impl From<EnforcerRequest> for Request {
    fn from(request: EnforcerRequest) -> Self {
        Self::Enforcer(request)
    }
}

impl From<AdminRequest> for Request {
    fn from(request: AdminRequest) -> Self {
        Self::Admin(request)
    }
}
