//! What the `authkey` program asks of its node's agent, after `rpc::Request::Control`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use authkey_audit::{ChainHead, Event};
use authkey_io::{AgentError, frame};
use authkey_proto::{JobId, NodeName};
use authkey_trust::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::config::Level;
use crate::wire::{AuditPage, AuditQuery, JobRef, JoinToken, Refusal};

pub const MAX_REQUEST: usize = 64 * 1024;
/// This is longer than the agent waits for the authority.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// A TPM may take a minute to derive an RSA key.
pub const ENROL_TIMEOUT: Duration = Duration::from_secs(180);

/// What the program asks. Those before `Status` are for root and the agent's own user.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Gets ready for a scheduler's job. Gives [`Response::Done`].
    Prepare(JobRef),
    /// Ends Slurm's job of this number on this node. Gives [`Response::Done`].
    Finish(u32),
    /// Enrols the node now. Gives [`Response::Enrolled`].
    Enrol(Option<JoinToken>),
    /// Gives [`Response::Heads`], from the authority.
    Heads,
    Metrics,
    /// Audits what the monitor has found. Gives [`Response::Done`].
    AuditStep(Box<StepFinding>),
    /// Gives [`Response::NodeAt`], from the authority.
    FindNode(IpAddr),
    Status,
    /// Audits that the asker's step has chosen this level. Gives [`Response::Done`].
    AuditLevelChoice(Level),
    /// Asks the authority for the asker's own records. Gives [`Response::AuditPage`].
    Audit(AuditQuery),
    /// Starts or renews a job of the user's own. Gives [`Response::UserJobRegistered`].
    RegisterUserJob {
        name: JobId,
        /// Tells apart the runs of one job.
        run_id: u32,
        /// The other [nodes](crate::NodeList).
        nodes: String,
    },
    /// Ends one run of a user's own job. Gives [`Response::Used`].
    ReleaseUserJob(JobId, u32),
    /// Waits until IPsec is up between this node and the others of the asker's job, if the node uses it.
    /// Gives [`Response::Done`].
    AwaitIpsec(JobId),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    /// Any request may be refused.
    Refused(Refusal),
    Done,
    /// The node is enrolled, with these addresses.
    Enrolled(Vec<IpAddr>),
    /// What the authority has kept of this node's audit trail, the newest last.
    Heads(Vec<ChainHead>),
    Metrics(String),
    Status(Box<Status>),
    /// The job has this name, and must be registered again within this time.
    UserJobRegistered(JobId, Duration),
    /// Whether any node has seen the job use the provider.
    Used(bool),
    NodeAt(Option<NodeName>),
    AuditPage(AuditPage),
}

/// How one step of a scheduler's job has moved data between nodes outside authkey.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepFinding {
    /// `Unprotected`, `Protectable` or `Unprotectable`.
    pub event: Event,
    pub job: JobId,
    pub uid: u32,
    pub step: Option<String>,
    pub pid: u32,
    pub peer: Option<SocketAddr>,
    pub peer_node: Option<NodeName>,
    pub detail: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub node: NodeName,
    pub version: String,
    /// The TPM's endorsement key, once known.
    pub ek: Option<Fingerprint>,
    pub tpm_failure: Option<String>,
    /// Why the agent is not connected to the authority.
    pub offline_reason: Option<Refusal>,
    /// By how many milliseconds the authority's clock is ahead of the node's.
    pub skew: Option<i64>,
    /// When the node's certificate ends, and the addresses in it.
    pub certificate: Option<(SystemTime, Vec<IpAddr>)>,
    /// Why the authority last refused the node's boot state, unless it has accepted it since.
    pub boot_failure: Option<String>,
    pub audit_failure: Option<String>,
    /// Why the node can't serve jobs, the gravest reason first. An outage of the authority is not one.
    pub problems: Vec<String>,
    /// There is none if the node does not use IPsec.
    pub ipsec: Option<IpsecStatus>,
    /// The asker's jobs, or for root all.
    pub jobs: Vec<JobStatus>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct IpsecStatus {
    /// Those of the node's addresses that are protected.
    pub addresses: Vec<IpAddr>,
    pub associations: u64,
    /// How many nodes share a job or a key with this one, and those of them that lack an association.
    pub peers: u64,
    pub peers_down: Vec<NodeName>,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: JobId,
    pub uid: u32,
    /// Whether its grant has expired, so that it can connect only within itself.
    pub is_in_grace: bool,
    /// When the job's grant or its grace ends, or why it can't connect.
    pub valid_until: Result<SystemTime, Refusal>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

pub fn ask(socket: &Path, request: &Request) -> Result<Response, Error> {
    let exchange = |stream: UnixStream| -> io::Result<Response> {
        if matches!(request, Request::Enrol(_)) {
            stream.set_read_timeout(Some(ENROL_TIMEOUT + REQUEST_TIMEOUT))?;
        }
        frame::write(&stream, request)?;
        frame::read(&stream, frame::MAX_LEN)
    };
    let response = exchange(authkey_io::control(socket, REQUEST_TIMEOUT)?);
    match response.map_err(|error| AgentError::Unreachable(PathBuf::from(socket), error))? {
        Response::Refused(refusal) => Err(refusal.into()),
        response => Ok(response),
    }
}
