//! Lets the agent cut connections while this process is stopped, and has no thread to do it with.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Instant;

use authkey_io::DelegationStream;
use authkey_proto::rpc::{Delegation, DelegationId, Transport};
use authkey_proto::{DenyReason, Key};
use authkey_verbs::QueuePair;
use libfabric::ep::Ep;

use super::table::{RETRY_INTERVAL, Right};
use crate::core_provider::Quirks;
use crate::credentials::Credentials;
use crate::settings;
use crate::sockets::Socket;

pub struct Delegations {
    credentials: &'static Credentials,
    /// They are kept for an agent that restarts.
    all: HashMap<DelegationId, Delegation>,
    /// It is opened for the first delegation.
    stream: Option<DelegationStream>,
    /// When next to try to open `stream`.
    connect_at: Instant,
}

impl Delegations {
    pub fn new(credentials: &'static Credentials) -> Self {
        Self { credentials, all: HashMap::new(), stream: None, connect_at: Instant::now() }
    }

    pub fn add(&mut self, id: DelegationId, delegation: Delegation) {
        if let Some(stream) = &mut self.stream {
            stream.delegate(id, &delegation);
        }
        self.all.insert(id, delegation);
        self.connect_if_due();
    }

    pub fn withdraw(&mut self, id: DelegationId) {
        if self.all.remove(&id).is_some()
            && let Some(stream) = &self.stream
        {
            stream.withdraw(id);
        }
    }

    /// When to call [`connect_if_due`](Self::connect_if_due).
    pub fn connect_deadline(&self) -> Option<Instant> {
        (self.stream.is_none() && !self.all.is_empty()).then_some(self.connect_at)
    }

    pub fn connect_if_due(&mut self) {
        if self.connect_deadline().is_none_or(|deadline| Instant::now() < deadline) {
            return;
        }
        let agent = self.credentials.agent();
        self.stream = agent.and_then(|agent| DelegationStream::open(agent.path()).ok());
        self.connect_at = Instant::now() + RETRY_INTERVAL;
        if let Some(stream) = &mut self.stream {
            for (id, delegation) in &self.all {
                stream.delegate(*id, delegation);
            }
        }
    }

    /// The next right whose connections the agent has cut. It may have been restored since.
    pub fn next_cut(&mut self) -> Option<(Right, DenyReason)> {
        let Ok(cut) = self.stream.as_ref()?.next_cut() else {
            self.stream = None;
            return None;
        };
        cut.map(|(key, peer, reason)| (Right { key, peer }, reason))
    }

    /// It is readable when there is something for [`next_cut`](Self::next_cut).
    pub fn descriptor(&self) -> Option<RawFd> {
        self.stream.as_ref().map(|stream| stream.as_fd().as_raw_fd())
    }
}

/// What the agent needs to cut the connection of `endpoint`, unless that is not to be delegated.
pub fn transport_of(endpoint: &Ep, right: &Right, quirks: &Quirks) -> Option<Transport> {
    if quirks.serves_while_stopped {
        return Some(match QueuePair::of_endpoint(endpoint.id().as_ptr().addr()) {
            Some(QueuePair { context, handle }) => Transport::QueuePair { context, handle },
            None => Transport::Unknown,
        });
    }
    // A process that is continued serves what its sockets have queued before its monitor can cut.
    // Each socket costs the agent a descriptor, which a job's own connections are too many for.
    let peer = right.peer.as_ref().filter(|_| matches!(right.key, Key::Shared(_)))?;
    if settings::JOB.get().is_some_and(|job| job == peer.job.as_str()) {
        return None;
    }
    Some(
        Socket::of_endpoint(endpoint)
            .map_or(Transport::Unknown, |socket| Transport::Socket(socket.fd)),
    )
}
