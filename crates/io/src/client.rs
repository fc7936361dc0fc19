//! A process's connections to its agent.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse};
use authkey_proto::{DenyReason, Epoch, JobId, ProverError};

use crate::{frame, host, lock};

/// Where a node's agent listens.
pub const SITE_AGENT: &str = "/run/authkey/agent.sock";
/// Only root, or whoever made the container, can put a socket there.
const SITE_FOLDER: &str = "/run/authkey";
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);
/// This is long enough for a loaded node, and short enough that a denial comes within 5 s.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
/// This is longer than the agent waits for the ledger's lock and a slow disk.
const KEY_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("no agent answers at {0:?} ({1})")]
    Unreachable(PathBuf, io::Error),
    #[error("the agent refused this process: {cause}; {remedy}", cause = .0.cause(), remedy = .0.remedy())]
    Refused(DenyReason),
}

/// Carries one request at a time to the agent, and reconnects after a failure.
#[derive(Debug)]
pub struct AgentClient {
    path: PathBuf,
    /// The request that opens a connection.
    hello: Request,
    /// The stream and the pid that opened it. A forked child would read its parent's responses.
    stream: Mutex<Option<(UnixStream, u32)>>,
}

impl AgentClient {
    pub fn connect(path: &Path) -> Result<Self, AgentError> {
        let client = Self::new(path, Request::Hello { version: rpc::VERSION });
        retry_during_restart(path, || client.ensure_connected())?;
        Ok(client)
    }

    /// A client of the same agent with a connection of its own, so that neither waits for the other's
    /// calls. It connects at its first call, and the agent writes no second `open` record for it.
    ///
    /// It serves only [`Request::Renew`]. The agent tracks handshakes and allowed connections by the
    /// connection that they came on, so all else must go through the first client.
    pub fn renewal_client(&self) -> Self {
        Self::new(&self.path, Request::Renewals { version: rpc::VERSION })
    }

    fn new(path: &Path, hello: Request) -> Self {
        Self { path: path.to_owned(), hello, stream: Mutex::default() }
    }

    pub fn call(&self, request: &Request) -> Result<Response, AgentError> {
        // A request that a dying agent took is safe to repeat, since its successor knows no session.
        retry_during_restart(&self.path, || {
            // The stream is put back only after a whole exchange, so a panic can't leave half of one.
            let mut slot = lock(&self.stream);
            let stream = self.take_stream(&mut slot)?;
            let response = exchange(&self.path, &stream, request)?;
            *slot = Some((stream, process::id()));
            Ok(response)
        })
    }

    /// Connects now, if it has no connection. A node's agent takes no new connection from a job that
    /// has ended, and only an existing one is told exactly why.
    pub fn ensure_connected(&self) -> Result<(), AgentError> {
        let mut slot = lock(&self.stream);
        *slot = Some((self.take_stream(&mut slot)?, process::id()));
        Ok(())
    }

    fn take_stream(&self, slot: &mut Option<(UnixStream, u32)>) -> Result<UnixStream, AgentError> {
        if let Some((stream, owner)) = slot.take()
            && owner == process::id()
        {
            return Ok(stream);
        }
        match open(&self.path, &self.hello, REQUEST_TIMEOUT, None)? {
            (stream, Response::Welcome(_)) => Ok(stream),
            (_, other) => Err(unexpected(other)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens a second connection, on which the agent announces each new epoch.
    pub fn watch_epochs(&self) -> Result<EpochStream, AgentError> {
        match open(&self.path, &Request::Watch { version: rpc::VERSION }, REQUEST_TIMEOUT, None)? {
            (stream, Response::Epoch(epoch)) => Ok(EpochStream { stream, epoch }),
            (_, other) => Err(unexpected(other)),
        }
    }
}

/// A connection for managing keys. A change may wait for a disk, and must not delay any proof.
#[derive(Debug)]
pub struct KeyClient {
    path: PathBuf,
    stream: UnixStream,
    job: Option<JobId>,
}

impl KeyClient {
    pub fn connect(path: &Path) -> Result<Self, AgentError> {
        let hello = Request::Manage { version: rpc::VERSION };
        let opened = retry_during_restart(path, || open(path, &hello, KEY_REQUEST_TIMEOUT, None))?;
        let (stream, job) = match opened {
            (stream, Response::Welcome(job)) => (stream, Some(job)),
            (stream, Response::OutsideJob) => (stream, None),
            (_, other) => return Err(unexpected(other)),
        };
        Ok(Self { path: path.to_owned(), stream, job })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The job that the agent has found this process in.
    pub fn job(&self) -> Option<&JobId> {
        self.job.as_ref()
    }

    pub fn ask(&self, request: KeyRequest) -> Result<Result<KeyResponse, KeyError>, AgentError> {
        match exchange(&self.path, &self.stream, &Request::Keys(request))? {
            Response::Keys(outcome) => Ok(outcome),
            other => Err(unexpected(other)),
        }
    }
}

/// The agent's epoch, which the agent sends each time that it changes.
#[derive(Debug)]
pub struct EpochStream {
    stream: UnixStream,
    epoch: Epoch,
}

impl EpochStream {
    /// The last epoch that was read.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Reads what has arrived. After an error nothing more will.
    pub fn read_pending(&mut self) -> io::Result<()> {
        while frame::is_readable(&self.stream) {
            match frame::receive(&self.stream)? {
                Response::Epoch(epoch) => self.epoch = epoch,
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }
}

/// The descriptor is readable when there is something for [`EpochStream::read_pending`].
impl AsFd for EpochStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// Opens a connection for the control messages of a node's agent.
pub fn control(path: &Path, timeout: Duration) -> Result<UnixStream, AgentError> {
    let hello = Request::Control { version: rpc::VERSION };
    match retry_during_restart(path, || open(path, &hello, timeout, None))? {
        (stream, Response::Done) => Ok(stream),
        (_, other) => Err(unexpected(other)),
    }
}

/// The addresses in the certificate of the node whose agent is at `path`. It does not retry.
pub fn certified_addresses(path: &Path) -> Result<Vec<IpAddr>, AgentError> {
    match open(path, &Request::Addresses, REQUEST_TIMEOUT, None)? {
        (_, Response::Addresses(addresses)) => Ok(addresses),
        (_, other) => Err(unexpected(other)),
    }
}

/// Has the agent at `path` audit that traffic of `job` is unprotected, as `detail` says.
pub fn report_unprotected(path: &Path, job: &JobId, detail: &str) -> Result<(), AgentError> {
    let hello = Request::Manage { version: rpc::VERSION };
    let (stream, _) =
        retry_during_restart(path, || open(path, &hello, REQUEST_TIMEOUT, Some(job)))?;
    let request = Request::Unprotected(detail.chars().take(rpc::MAX_DETAIL).collect());
    match exchange(path, &stream, &request)? {
        Response::Done => Ok(()),
        other => Err(unexpected(other)),
    }
}

/// Repeats `call` for a few seconds while a node's agent restarts, since MPI aborts at one denial.
/// Any other agent is never restarted, so its callers fail at once.
fn retry_during_restart<T>(
    path: &Path,
    call: impl Fn() -> Result<T, AgentError>,
) -> Result<T, AgentError> {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    loop {
        let outcome = call();
        let Err(AgentError::Unreachable(_, error)) = &outcome else { return outcome };
        let has_stopped = matches!(
            error.kind(),
            BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof
        );
        if !has_stopped || !is_in_site_folder(path) || Instant::now() >= deadline {
            return outcome;
        }
        thread::sleep(RECONNECT_INTERVAL);
    }
}

fn is_in_site_folder(path: &Path) -> bool {
    let rest = path.strip_prefix(SITE_FOLDER).map(|rest| rest.components().collect::<Vec<_>>());
    matches!(rest.as_deref(), Ok([Component::Normal(_)]))
}

/// Connects and sends `hello`. This process claims to be in `job`, or else in `FI_AUTHKEY_JOB`.
pub(crate) fn open(
    path: &Path,
    hello: &Request,
    timeout: Duration,
    job: Option<&JobId>,
) -> Result<(UnixStream, Response), AgentError> {
    let stream = connect(path, timeout).map_err(|why| AgentError::Unreachable(path.into(), why))?;
    let mut response = exchange(path, &stream, hello)?;
    if let Response::Challenge(nonce) = response {
        let job = job.cloned().or_else(|| env::var("FI_AUTHKEY_JOB").ok()?.parse().ok());
        response = exchange(path, &stream, &Request::Echo(nonce, job))?;
    }
    match response {
        Response::Refused(_) => Err(unexpected(response)),
        _ => Ok((stream, response)),
    }
}

/// Connects to an agent's socket, if it is root's, this user's or the node's.
fn connect(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(path)?;
    // The agent makes every decision, and anyone can make a socket in a shared folder.
    let (owner, _) = host::peer(&stream)?;
    if owner != 0 && owner != host::uid() && !is_in_site_folder(path) {
        let why = format!("what listens there belongs to another user, uid {owner}");
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
    }
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    Ok(stream)
}

fn exchange(path: &Path, stream: &UnixStream, request: &Request) -> Result<Response, AgentError> {
    let response = frame::send(stream, request).and_then(|()| frame::receive(stream));
    response.map_err(|why| AgentError::Unreachable(path.into(), why))
}

/// A response of the wrong kind is either a denial or comes from another release.
pub(crate) fn unexpected(response: Response) -> AgentError {
    match response {
        Response::Refused(ProverError::Denied(reason)) => AgentError::Refused(reason),
        _ => AgentError::Refused(DenyReason::Version),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sites_folder_vouches_for_a_socket() {
        assert!(is_in_site_folder(SITE_AGENT.as_ref()));
        for path in
            ["/run/authkey/../../tmp/s", "/run/authkey/..", "/run/authkey-x/s", "run/authkey/s"]
        {
            assert!(!is_in_site_folder(path.as_ref()), "{path}");
        }
    }
}
