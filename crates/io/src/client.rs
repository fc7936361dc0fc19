//! A process's connection to its agent.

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
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::{frame, host, lock};

/// Where a node's agent listens.
pub const SITE_AGENT: &str = "/run/authkey/agent.sock";
/// Only root, or whoever made the container, can put a socket there.
const SITE_FOLDER: &str = "/run/authkey";
/// The pause between calls to a node's agent that may be restarting.
const REDIAL: Duration = Duration::from_millis(50);

/// Long enough for a loaded node, and short enough that a denial comes within 5 s.
const TIMEOUT: Duration = Duration::from_secs(4);

/// Longer than the agent waits for the ledger's lock and a slow disk.
const MANAGING_TIMEOUT: Duration = Duration::from_secs(30);

/// Why the agent is of no use.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// Nothing answers on the socket.
    #[error("no agent answers at {0:?} ({1})")]
    Unreachable(PathBuf, io::Error),
    /// The agent turned this process away.
    #[error("the agent refused this process: {cause}; {remedy}", cause = .0.cause(), remedy = .0.remedy())]
    Refused(DenyReason),
}

/// Carries one request at a time to the agent, and reconnects after a failure.
#[derive(Debug)]
pub struct AgentClient {
    path: PathBuf,
    greeting: Request,
    /// With the process that opened it. A forked child would read its parent's responses.
    stream: Mutex<Option<(UnixStream, u32)>>,
}

impl AgentClient {
    /// Connects to the agent at `path`, and greets it.
    pub fn connect(path: &Path) -> Result<Self, AgentError> {
        let greeting = Request::Hello { version: rpc::VERSION };
        let stream = patiently(path, || greet(path, &greeting))?;
        Ok(Self {
            path: path.to_owned(),
            greeting,
            stream: Mutex::new(Some((stream, process::id()))),
        })
    }

    /// A client of the same agent with a connection of its own, so that neither waits for the other's
    /// calls. It connects at its first call, and the agent writes no second `open` record for it.
    ///
    /// It serves only [`Request::Renew`]. The agent tracks handshakes and allowed connections by the
    /// connection that they came on, so all else must go through the first client.
    pub fn renewal_client(&self) -> Self {
        Self {
            path: self.path.clone(),
            greeting: Request::Renewals { version: rpc::VERSION },
            stream: Mutex::default(),
        }
    }

    /// Sends `request` and waits for its response.
    pub fn call(&self, request: &Request) -> Result<Response, AgentError> {
        // A request that a dying agent took is safe to repeat: its successor knows no session.
        patiently(&self.path, || {
            // A stream is put back only between exchanges, so a poisoned lock guards nothing torn.
            let mut slot = lock(&self.stream);
            let stream = self.take_stream(&mut slot)?;
            let response = exchange(&stream, request)
                .map_err(|error| AgentError::Unreachable(self.path.clone(), error))?;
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
        match slot.take() {
            Some((stream, owner)) if owner == process::id() => Ok(stream),
            _ => greet(&self.path, &self.greeting),
        }
    }

    /// Where the agent listens.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens a second connection, on which the agent tells of changes.
    pub fn watch_epochs(&self) -> Result<EpochStream, AgentError> {
        match open(&self.path, &Request::Watch { version: rpc::VERSION }, TIMEOUT)? {
            (stream, Response::Epoch(epoch)) => Ok(EpochStream { stream, epoch }),
            _ => Err(AgentError::Refused(DenyReason::Version)),
        }
    }
}

/// A connection for managing keys. A change may wait for a disk, and must hold up no proof.
#[derive(Debug)]
pub struct KeyClient {
    path: PathBuf,
    stream: UnixStream,
    job: Option<JobId>,
}

impl KeyClient {
    /// Connects to the agent at `path`.
    pub fn connect(path: &Path) -> Result<Self, AgentError> {
        let greeting = Request::Manage { version: rpc::VERSION };
        let (stream, job) = match patiently(path, || open(path, &greeting, MANAGING_TIMEOUT))? {
            (stream, Response::Welcome(job)) => (stream, Some(job)),
            (stream, Response::OutsideJob) => (stream, None),
            _ => return Err(AgentError::Refused(DenyReason::Version)),
        };
        Ok(Self { path: path.to_owned(), stream, job })
    }

    /// Where the agent listens.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The job that the agent has found this process in.
    pub fn job(&self) -> Option<&JobId> {
        self.job.as_ref()
    }

    /// Sends `request` and waits for its outcome.
    pub fn ask(&self, request: KeyRequest) -> Result<Result<KeyResponse, KeyError>, AgentError> {
        match exchange(&self.stream, &Request::Keys(request)) {
            Ok(Response::Keys(outcome)) => Ok(outcome),
            Ok(Response::Refused(ProverError::Denied(reason))) => Err(AgentError::Refused(reason)),
            Ok(_) => Err(AgentError::Refused(DenyReason::Version)),
            Err(error) => Err(AgentError::Unreachable(self.path.clone(), error)),
        }
    }
}

/// What the agent says unasked: its epoch, each time that changes.
#[derive(Debug)]
pub struct EpochStream {
    stream: UnixStream,
    epoch: Epoch,
}

impl EpochStream {
    /// The last that was heard.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Reads what has arrived. After an error nothing more will.
    pub fn read_pending(&mut self) -> io::Result<()> {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        while rustix::net::recv(&self.stream, &mut [0], flags).err() != Some(Errno::AGAIN) {
            match frame::receive(&self.stream)? {
                Response::Epoch(epoch) => self.epoch = epoch,
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }
}

/// Readable when there is something for [`EpochStream::read_pending`].
impl AsFd for EpochStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// Opens a conversation about the node with its agent.
pub fn control(path: &Path, timeout: Duration) -> Result<UnixStream, AgentError> {
    match patiently(path, || open(path, &Request::Control { version: rpc::VERSION }, timeout))? {
        (stream, Response::Done) => Ok(stream),
        _ => Err(AgentError::Refused(DenyReason::Version)),
    }
}

/// The addresses in the certificate of the node whose agent is at `path`. It asks only once.
pub fn certified_addresses(path: &Path) -> Result<Vec<IpAddr>, AgentError> {
    match open(path, &Request::Addresses, TIMEOUT)? {
        (_, Response::Addresses(addresses)) => Ok(addresses),
        _ => Err(AgentError::Refused(DenyReason::Version)),
    }
}

/// Has the agent at `path` audit that traffic of `job` is unprotected, as `detail` says.
pub fn report_unprotected(path: &Path, job: &JobId, detail: &str) -> Result<(), AgentError> {
    let greeting = Request::Manage { version: rpc::VERSION };
    let (stream, _) = patiently(path, || open_as(path, &greeting, TIMEOUT, Some(job.clone())))?;
    let request = Request::Unprotected(detail.chars().take(rpc::MAX_DETAIL).collect());
    match exchange(&stream, &request) {
        Ok(Response::Done) => Ok(()),
        Ok(Response::Refused(ProverError::Denied(reason))) => Err(AgentError::Refused(reason)),
        Ok(_) => Err(AgentError::Refused(DenyReason::Version)),
        Err(error) => Err(AgentError::Unreachable(path.to_owned(), error)),
    }
}

/// Repeats `call` for a few seconds while a node's agent is away, since MPI aborts at one denial.
/// That agent leaves its socket behind, and is started again; no other is.
fn patiently<T>(
    path: &Path,
    mut call: impl FnMut() -> Result<T, AgentError>,
) -> Result<T, AgentError> {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match call() {
            Err(AgentError::Unreachable(_, error))
                if matches!(
                    error.kind(),
                    BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof
                ) && is_sites(path)
                    && Instant::now() < deadline =>
            {
                thread::sleep(REDIAL)
            }
            outcome => return outcome,
        }
    }
}

fn is_sites(path: &Path) -> bool {
    let rest = path.strip_prefix(SITE_FOLDER).map(|rest| rest.components().collect::<Vec<_>>());
    matches!(rest.as_deref(), Ok([Component::Normal(_)]))
}

fn greet(path: &Path, greeting: &Request) -> Result<UnixStream, AgentError> {
    match open(path, greeting, TIMEOUT)? {
        (stream, Response::Welcome(_)) => Ok(stream),
        _ => Err(AgentError::Refused(DenyReason::Version)),
    }
}

fn open(
    path: &Path,
    greeting: &Request,
    timeout: Duration,
) -> Result<(UnixStream, Response), AgentError> {
    let job = env::var("FI_AUTHKEY_JOB").ok().and_then(|name| name.parse().ok());
    open_as(path, greeting, timeout, job)
}

/// `job` is the one that this process claims to be in.
fn open_as(
    path: &Path,
    greeting: &Request,
    timeout: Duration,
    job: Option<JobId>,
) -> Result<(UnixStream, Response), AgentError> {
    let open = || {
        let stream = dial(path, timeout)?;
        let mut response = exchange(&stream, greeting)?;
        if let Response::Challenge(nonce) = response {
            response = exchange(&stream, &Request::Echo(nonce, job))?;
        }
        Ok((stream, response))
    };
    match open().map_err(|error| AgentError::Unreachable(path.to_owned(), error))? {
        (_, Response::Refused(ProverError::Denied(reason))) => Err(AgentError::Refused(reason)),
        opened => Ok(opened),
    }
}

/// Connects to an agent's socket, if it is root's, this user's or the node's.
fn dial(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(path)?;
    // The agent's word decides everything, and anyone can make a socket in a shared folder.
    let (owner, _) = host::peer(&stream)?;
    if owner != 0 && owner != host::uid() && !is_sites(path) {
        let why = format!("what listens there belongs to another user, uid {owner}");
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
    }
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    Ok(stream)
}

fn exchange(stream: &UnixStream, request: &Request) -> io::Result<Response> {
    frame::send(stream, request)?;
    frame::receive(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sites_folder_vouches_for_a_socket() {
        assert!(is_sites(SITE_AGENT.as_ref()));
        for path in
            ["/run/authkey/../../tmp/s", "/run/authkey/..", "/run/authkey-x/s", "run/authkey/s"]
        {
            assert!(!is_sites(path.as_ref()), "{path}");
        }
    }
}
