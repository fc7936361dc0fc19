//! A process's connection to its agent.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{io, process};

use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse};
use authkey_proto::{DenyReason, Epoch, Refusal};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::{frame, host, lock};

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
    /// With the process that opened it. A forked child would read its parent's responses.
    stream: Mutex<Option<(UnixStream, u32)>>,
}

impl AgentClient {
    /// Connects to the agent at `path`, and greets it.
    pub fn connect(path: &Path) -> Result<Self, AgentError> {
        Ok(Self { path: path.to_owned(), stream: Mutex::new(Some((greet(path)?, process::id()))) })
    }

    /// Sends `request` and waits for its response.
    pub fn call(&self, request: &Request) -> Result<Response, AgentError> {
        // A stream is put back only between exchanges, so a poisoned lock guards nothing torn.
        let mut slot = lock(&self.stream);
        let stream = match slot.take() {
            Some((stream, owner)) if owner == process::id() => stream,
            _ => greet(&self.path)?,
        };
        let response = exchange(&stream, request)
            .map_err(|error| AgentError::Unreachable(self.path.clone(), error))?;
        *slot = Some((stream, process::id()));
        Ok(response)
    }

    /// Where the agent listens.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens a second connection, on which the agent tells of changes.
    pub fn tidings(&self) -> Result<Tidings, AgentError> {
        match open(&self.path, &Request::Watch { version: rpc::VERSION }, TIMEOUT)? {
            (stream, Response::Epoch(epoch)) => Ok(Tidings { stream, epoch }),
            _ => Err(AgentError::Refused(DenyReason::Version)),
        }
    }
}

/// A connection for managing keys. A change may wait for a disk, and must hold up no proof.
#[derive(Debug)]
pub struct KeyClient {
    path: PathBuf,
    stream: UnixStream,
}

impl KeyClient {
    /// Connects to the agent at `path`.
    pub fn connect(path: &Path) -> Result<Self, AgentError> {
        match open(path, &Request::Manage { version: rpc::VERSION }, MANAGING_TIMEOUT)? {
            (stream, Response::Welcome(_)) => Ok(Self { path: path.to_owned(), stream }),
            _ => Err(AgentError::Refused(DenyReason::Version)),
        }
    }

    /// Sends `request` and waits for its outcome.
    pub fn ask(&self, request: KeyRequest) -> Result<Result<KeyResponse, KeyError>, AgentError> {
        match exchange(&self.stream, &Request::Keys(request)) {
            Ok(Response::Keys(outcome)) => Ok(outcome),
            Ok(Response::Refused(Refusal::Denied(reason))) => Err(AgentError::Refused(reason)),
            Ok(_) => Err(AgentError::Refused(DenyReason::Version)),
            Err(error) => Err(AgentError::Unreachable(self.path.clone(), error)),
        }
    }
}

/// What the agent says unasked: its epoch, each time that changes.
#[derive(Debug)]
pub struct Tidings {
    stream: UnixStream,
    epoch: Epoch,
}

impl Tidings {
    /// The last that was heard.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Reads what has arrived. After an error nothing more will.
    pub fn catch_up(&mut self) -> io::Result<()> {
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

/// Readable when there is something for [`Tidings::catch_up`].
impl AsFd for Tidings {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn greet(path: &Path) -> Result<UnixStream, AgentError> {
    match open(path, &Request::Hello { version: rpc::VERSION }, TIMEOUT)? {
        (stream, Response::Welcome(_)) => Ok(stream),
        _ => Err(AgentError::Refused(DenyReason::Version)),
    }
}

fn open(
    path: &Path,
    greeting: &Request,
    timeout: Duration,
) -> Result<(UnixStream, Response), AgentError> {
    let open = || {
        let stream = dial(path, timeout)?;
        let response = exchange(&stream, greeting)?;
        Ok((stream, response))
    };
    match open().map_err(|error| AgentError::Unreachable(path.to_owned(), error))? {
        (_, Response::Refused(Refusal::Denied(reason))) => Err(AgentError::Refused(reason)),
        opened => Ok(opened),
    }
}

/// Connects to an agent's socket, if it is root's or this user's.
pub fn dial(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(path)?;
    // The agent's word decides everything, and anyone can make a socket in a shared folder.
    let owner = rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw();
    if owner != 0 && owner != host::uid() {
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
