//! What the `authkey` program asks of its node's agent, after `rpc::Request::Control`.

use std::io;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use authkey_audit::ChainHead;
use authkey_io::{AgentError, frame};
use authkey_proto::{JobId, NodeName};
use authkey_trust::Fingerprint;
use serde::{Deserialize, Serialize};

use crate::wire::{JoinToken, Refusal};

/// The longest request.
pub const MAX_REQUEST: usize = 64 * 1024;
/// Longer than the agent waits for the authority.
const TIMEOUT: Duration = Duration::from_secs(15);
/// A TPM may take a minute to derive an RSA key.
pub const ENROL_TIMEOUT: Duration = Duration::from_secs(180);

/// What the program asks. The first five are for root and the agent's own user.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Gets ready for the scheduler's job of this number. Gives [`Response::Done`].
    Prepare(u32),
    /// Ends it on this node. Gives [`Response::Done`].
    Finish(u32),
    /// Enrols the node now. Gives [`Response::Enrolled`].
    Enrol(Option<JoinToken>),
    /// Gives [`Response::Heads`], from the authority.
    Heads,
    /// Gives [`Response::Metrics`].
    Metrics,
    /// Gives [`Response::Status`].
    Status,
    /// Starts or renews a job of the user's own. Gives [`Response::UserJobRegistered`].
    RegisterUserJob {
        /// What the user calls it.
        name: JobId,
        /// Tells apart the runs that hold one job.
        run_id: u32,
        /// The other [nodes](crate::NodeList).
        nodes: String,
    },
    /// Ends a hold. Gives [`Response::Used`].
    ReleaseUserJob(JobId, u32),
}

/// What the agent answers.
#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    /// Any request may be refused.
    Refused(Refusal),
    /// It was carried out.
    Done,
    /// The node is enrolled, with these addresses.
    Enrolled(Vec<IpAddr>),
    /// What the authority has kept of this node's audit trail, the newest last.
    Heads(Vec<ChainHead>),
    /// Metrics in Prometheus's text format.
    Metrics(String),
    /// How the node stands.
    Status(Box<Status>),
    /// The job has this name, and must be held again within this time.
    UserJobRegistered(JobId, Duration),
    /// Whether any node has seen the job use the provider.
    Used(bool),
}

/// How a node stands.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Its name.
    pub node: NodeName,
    /// The agent's release.
    pub version: String,
    /// Its TPM's endorsement key, once known.
    pub ek: Option<Fingerprint>,
    /// Why the TPM can't be used, if it can't.
    pub tpm_failure: Option<String>,
    /// Why the authority is not being heard, if it isn't.
    pub offline_reason: Option<Refusal>,
    /// By how many milliseconds the authority's clock was last ahead of the node's.
    pub skew: Option<i64>,
    /// When the node's certificate ends, and the addresses in it.
    pub certificate: Option<(SystemTime, Vec<IpAddr>)>,
    /// Why the authority last refused the node's boot state, unless it has accepted it since.
    pub boot_failure: Option<String>,
    /// Why the audit trail can't be written, if it can't.
    pub audit_failure: Option<String>,
    /// The asker's jobs, or for root all.
    pub jobs: Vec<JobStatus>,
}

/// How a job stands on a node.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobStatus {
    /// Its name.
    pub job: JobId,
    /// Its user.
    pub uid: u32,
    /// When its grant ends, or why it can't connect.
    pub valid_until: Result<SystemTime, Refusal>,
}

/// Why a request came to nothing.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The agent can't be asked.
    #[error(transparent)]
    Agent(#[from] AgentError),
    /// It, or the authority, said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// Asks the agent at `socket`.
pub fn ask(socket: &Path, request: &Request) -> Result<Response, Error> {
    let exchange = |stream: UnixStream| -> io::Result<Response> {
        if matches!(request, Request::Enrol(_)) {
            stream.set_read_timeout(Some(ENROL_TIMEOUT + TIMEOUT))?;
        }
        frame::write(&stream, request)?;
        frame::read(&stream, frame::MAX_LEN)
    };
    let response = exchange(authkey_io::control(socket, TIMEOUT)?);
    match response.map_err(|error| AgentError::Unreachable(PathBuf::from(socket), error))? {
        Response::Refused(refusal) => Err(refusal.into()),
        response => Ok(response),
    }
}
