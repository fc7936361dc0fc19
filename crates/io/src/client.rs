//! A process's connection to its agent.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{io, process};

use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::{DenyReason, Refusal};

use crate::{frame, host, lock};

/// Long enough for a loaded node, and short enough that a denial comes within 5 s.
const TIMEOUT: Duration = Duration::from_secs(4);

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
}

fn greet(path: &Path) -> Result<UnixStream, AgentError> {
    let open = || {
        let stream = UnixStream::connect(path)?;
        // The agent's word decides everything, and anyone can make a socket in a shared folder.
        let owner = rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw();
        if owner != 0 && owner != host::uid() {
            let why = format!("what listens there belongs to another user, uid {owner}");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
        }
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        let response = exchange(&stream, &Request::Hello { version: rpc::VERSION })?;
        Ok((stream, response))
    };
    match open().map_err(|error| AgentError::Unreachable(path.to_owned(), error))? {
        (stream, Response::Welcome(_)) => Ok(stream),
        (_, Response::Refused(Refusal::Denied(reason))) => Err(AgentError::Refused(reason)),
        _ => Err(AgentError::Refused(DenyReason::Version)),
    }
}

fn exchange(stream: &UnixStream, request: &Request) -> io::Result<Response> {
    frame::send(stream, request)?;
    frame::receive(stream)
}
