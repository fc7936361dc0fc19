//! What the authority is asked, and answers. Each [`Request`] gets one [`Response`].
//!
//! The ALPN name carries the version. Variants are encoded by position: add new ones at the end.

mod admin;
mod enforcer;
mod node;

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_audit::ChainHead;
use authkey_proto::shared::{KeyError, KeyResponse};
use authkey_proto::{DenyReason, JobId, NodeName};
use authkey_trust::enrol::{self, Challenge, Enrolment};
use authkey_trust::{Grant, Roots};
use serde::{Deserialize, Serialize};

pub use self::admin::{
    AdminRequest, Admission, BootState, ClientRole, IdentityInfo, JobInfo, JoinToken, NodeInfo,
    Overview,
};
pub use self::enforcer::{
    Binding, Bindings, EnforcerInfo, EnforcerRequest, FilterPolicy, JobAddresses, PeerAccess,
    PortPolicy,
};
pub use self::node::{
    Evidence, JobAssignment, JobAttempt, NodeReport, NodeRequest, NodeSnapshot, NodeState,
    QuoteChallenge, Revision,
};

/// The authority answers [`NodeRequest::Watch`] within this time, even if nothing has changed.
pub const WATCH_TIMEOUT: Duration = Duration::from_secs(30);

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
pub enum SchedulerRequest {
    /// A job is about to start. Gives [`Response::Done`].
    Start(JobComponent),
    /// Says that the scheduler is about to be asked for its jobs. Gives [`Response::Lease`].
    BeginReconcile,
    /// Every job that runs. They are renewed and the rest ended, except those that have started
    /// since `BeginReconcile`. Gives [`Response::Done`].
    Reconcile(Vec<JobComponent>),
}

/// One of the scheduler's jobs, or one component of a heterogeneous one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobComponent {
    /// The number of the whole job.
    pub job: u32,
    /// The component's own number, and which run of it this is.
    pub attempt: JobAttempt,
    pub uid: u32,
    /// A [list](crate::NodeList), or `None` if the job is completing and should only be kept alive.
    pub nodes: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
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
    /// What a node needs to know, if that has changed, and the authority's clock.
    NodeSnapshot(Option<(Revision, NodeSnapshot)>, SystemTime),
    /// The node's certificate, and the [`NodeSnapshot::certificate`] that it was made for.
    Certificate(Vec<u8>, u64),
    Grant(Grant),
    /// Ask again on this connection, with a quote.
    QuoteChallenge(QuoteChallenge),
    /// How long a grant lasts.
    Lease(Duration),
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
    FilterPolicy(FilterPolicy, JobAddresses, SystemTime),
    /// Enforcers that have a bound port.
    Enforcers(Vec<EnforcerInfo>),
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
