//! The connection on which a process lets its agent cut for it. See [`Request::Delegations`].

use std::collections::HashSet;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use authkey_proto::rpc::{self, Delegation, DelegationId, Request, Response, Transport};
use authkey_proto::{DenyReason, Identity, Key};

use crate::client::{self, AgentError};
use crate::frame;

/// A hung agent holds up a close or a cut for this long, and then the stream ends.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct DelegationStream {
    stream: UnixStream,
    /// The device contexts that the agent has been sent.
    contexts: HashSet<RawFd>,
}

impl DelegationStream {
    pub fn open(agent: &Path) -> Result<Self, AgentError> {
        match client::open(agent, &Request::Delegations { version: rpc::VERSION }, TIMEOUT, None)? {
            (stream, Response::Welcome(_)) => Ok(Self { stream, contexts: HashSet::new() }),
            (_, other) => Err(client::unexpected(other)),
        }
    }

    pub fn delegate(&mut self, id: DelegationId, delegation: &Delegation) {
        let descriptor = match delegation.transport {
            Transport::QueuePair { context, .. } => {
                self.contexts.insert(context).then_some(context)
            }
            Transport::Socket(socket) => Some(socket),
            Transport::Unknown => None,
        };
        self.send(&Request::Delegate(id, delegation.clone()), descriptor);
    }

    pub fn withdraw(&self, id: DelegationId) {
        self.send(&Request::Withdraw(id), None);
    }

    /// An agent that has missed a request might cut the wrong connection, so a failure ends the stream.
    fn send(&self, request: &Request, descriptor: Option<RawFd>) {
        if frame::send_with_descriptor(&self.stream, request, descriptor).is_err() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }

    /// The next right whose connections the agent has cut, if any. An error is the stream's end.
    pub fn next_cut(&self) -> io::Result<Option<(Key, Option<Identity>, DenyReason)>> {
        if !frame::is_readable(&self.stream) {
            return Ok(None);
        }
        match frame::receive(&self.stream)? {
            Response::Cut(key, peer, reason) => Ok(Some((key, peer, reason))),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// The descriptor is readable when there is something for [`DelegationStream::next_cut`].
impl AsFd for DelegationStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
