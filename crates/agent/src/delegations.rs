//! The connections that one process has delegated, and the leases behind them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use authkey_proto::rpc::{Delegation, DelegationId, Transport};
use authkey_proto::{DenyReason, Epoch, Identity, Key};
use authkey_verbs::Context;
use rustix::net::{connect_unspec, ipproto, sockopt};

use crate::service::JobService;

/// How long a process has to cut for itself, which lets it tell its application the cause first.
const CUT_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a lease is asked for when it is about to end, or has been refused.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// No lease is trusted for longer than this without being asked for again.
const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_PER_PROCESS: usize = 1 << 16;
/// This keeps one job from using up the descriptors of a node's agent.
const MAX_DESCRIPTORS_PER_JOB: usize = 8192;

/// The job's right to a key, and the peer's too if one is named.
pub(crate) type Right = (Key, Option<Identity>);

pub(crate) struct Delegations<'a> {
    job: &'a JobService,
    connections: HashMap<DelegationId, Connection>,
    /// Each connection shares the key of its lease.
    leases: HashMap<Rc<Right>, Lease>,
    /// The epoch before the leases were last renewed.
    epoch: Option<Epoch>,
    /// The process's device contexts, by its own descriptors for them.
    contexts: HashMap<RawFd, Rc<Counted<Context>>>,
}

struct Lease {
    until: Instant,
    due: Instant,
}

pub(crate) struct Connection {
    pub(crate) delegation: Delegation,
    right: Rc<Right>,
    handle: Option<Handle>,
}

/// What the agent cuts a connection with.
enum Handle {
    QueuePair(Rc<Counted<Context>>, u32),
    Socket(Counted<OwnedFd>),
}

/// A descriptor that counts towards its job's limit.
struct Counted<T> {
    descriptor: T,
    _token: Arc<()>,
}

impl<'a> Delegations<'a> {
    pub(crate) fn new(job: &'a JobService) -> Self {
        Self {
            job,
            connections: HashMap::new(),
            leases: HashMap::new(),
            epoch: None,
            contexts: HashMap::new(),
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        // The leases of withdrawn connections stay until the next renewal.
        self.connections.len() >= MAX_PER_PROCESS || self.leases.len() >= 2 * MAX_PER_PROCESS
    }

    pub(crate) fn add(&mut self, id: DelegationId, delegation: Delegation, sent: Option<OwnedFd>) {
        let right = (delegation.attempt.key, delegation.peer.clone());
        let lease = Lease { until: instant_at(self.job, delegation.until), due: Instant::now() };
        let entry = self.leases.entry(Rc::new(right));
        let right = entry.key().clone();
        entry.or_insert(lease);
        let handle = self.handle(delegation.transport, sent);
        self.connections.insert(id, Connection { delegation, right, handle });
    }

    /// Keeps the descriptor that the process has `sent`, if it is of the kind that `transport` needs.
    fn handle(&mut self, transport: Transport, sent: Option<OwnedFd>) -> Option<Handle> {
        let _token = self.job.descriptor_token.clone();
        let sent = sent.filter(|_| Arc::strong_count(&_token) <= MAX_DESCRIPTORS_PER_JOB);
        match transport {
            Transport::QueuePair { context, handle } => {
                if let Some(descriptor) = sent.and_then(Context::new) {
                    self.contexts.insert(context, Rc::new(Counted { descriptor, _token }));
                }
                Some(Handle::QueuePair(self.contexts.get(&context)?.clone(), handle))
            }
            Transport::Socket(_) => {
                let is_tcp = |fd: &OwnedFd| sockopt::socket_protocol(fd) == Ok(Some(ipproto::TCP));
                Some(Handle::Socket(Counted { descriptor: sent.filter(is_tcp)?, _token }))
            }
            Transport::Unknown => None,
        }
    }

    pub(crate) fn withdraw(&mut self, id: DelegationId) {
        self.connections.remove(&id);
    }

    /// Renews the leases that are due, as the process's lease monitor would. Gives the rights that
    /// ended so long ago that the process should have cut their connections.
    pub(crate) fn renew_due(&mut self) -> HashMap<Right, DenyReason> {
        let authorizer = &self.job.authorizer;
        let (epoch, _) = authorizer.policy.policy_cache().read();
        let is_new_epoch = self.epoch.replace(epoch) != Some(epoch);
        let began = Instant::now();
        let mut ended = HashMap::new();
        self.leases.retain(|right, _| Rc::strong_count(right) > 1);
        for (right, lease) in &mut self.leases {
            if began < lease.due && !is_new_epoch {
                continue;
            }
            let (key, peer) = &**right;
            let mut wait = RETRY_INTERVAL;
            match authorizer.renew(key, peer.as_ref()) {
                Ok(renewed) => {
                    lease.until = instant_at(self.job, renewed.until);
                    wait = wait.max(lease.until.saturating_duration_since(began) / 2);
                }
                Err(reason) => {
                    if !reason.is_outage() {
                        lease.until = lease.until.min(began);
                    }
                    if lease.until.elapsed() >= CUT_TIMEOUT {
                        ended.insert(Right::clone(right), reason);
                    }
                }
            }
            lease.due = began + wait;
        }
        ended
    }

    /// When to call [`renew_due`](Self::renew_due), unless the epoch changes first.
    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.leases.values().map(|lease| lease.due).min()
    }

    /// Takes the connections of the rights that have `ended`.
    pub(crate) fn take(
        &mut self,
        ended: &HashMap<Right, DenyReason>,
    ) -> Vec<(Connection, DenyReason)> {
        let mut taken = Vec::new();
        if !ended.is_empty() {
            for (_, connection) in
                self.connections.extract_if(|_, each| ended.contains_key(&each.right))
            {
                let reason = ended[&connection.right];
                taken.push((connection, reason));
            }
        }
        taken
    }
}

impl Connection {
    pub(crate) fn cut(&self) -> io::Result<()> {
        match &self.handle {
            Some(Handle::QueuePair(context, handle)) => {
                context.descriptor.disable_queue_pair(*handle)
            }
            // Unlike `shutdown`, this discards what the socket has received (`tcp_disconnect`).
            Some(Handle::Socket(socket)) => Ok(connect_unspec(&socket.descriptor)?),
            None => Err(io::Error::other("it has neither its queue pair nor its socket")),
        }
    }
}

/// The moment at which the wall clock will show `time`, or the present if it has already.
fn instant_at(job: &JobService, time: SystemTime) -> Instant {
    let left = time.duration_since(job.authorizer.clock.wall()).unwrap_or_default();
    Instant::now() + left.min(MAX_LEASE)
}
