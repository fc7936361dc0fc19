//! The agent: it keeps a job's secrets on one node, and proves and verifies for its processes.
//!
//! [`Agent`] serves [`authkey_proto::rpc`] from a credential, sources of grants and of the ledger,
//! a trusted root and a clock. [`embedded`] makes all of those from a state folder, for
//! `authkey run`. [`site`] gets them from a cluster's authority, for every job on a node.

mod auditor;
mod client;
pub mod embedded;
mod handshakes;
mod policy_cache;
mod rights;
mod server;
mod service;
mod sessions;
pub mod site;
mod turns;

use std::fmt::Debug;
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use authkey_audit::AuditFile;
use authkey_io::{frame, lock};
use authkey_proto::Clock;
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, SharedKey};
use authkey_telemetry::LatencyHistogram;
use authkey_trust::{Grant, JobCredential, Root};

use crate::client::Caller;
pub use crate::policy_cache::PolicyCache;
use crate::rights::Rights;
use crate::server::{Host, Server, Signals};
use crate::service::Service;

/// Where an agent gets its job's grant.
pub trait GrantSource: Debug + Send + Sync {
    /// The newest grant. Every request asks, so this must not wait on a network.
    fn current(&self, now: SystemTime) -> Grant;
}

/// A grant that is never renewed.
impl GrantSource for Grant {
    fn current(&self, _: SystemTime) -> Grant {
        self.clone()
    }
}

/// Where an agent learns of shared keys, revocations and other jobs.
pub trait PolicySource: Debug + Send + Sync {
    /// What is known now. Every request reads it, and the source posts to it from its own thread.
    fn policy_cache(&self) -> &PolicyCache;

    /// Lets news that is on its way reach the bulletin, waiting at most a second. The agent may
    /// call this before it refuses, never on the way to a yes about a connection.
    fn catch_up(&self);

    /// Has the authority carry out and audit a request of the job's user. A change is on the
    /// bulletin when this returns.
    fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError>;

    /// Hears, again and again, that the job uses `key` by right. It must not wait on a network.
    fn uses(&self, _key: SharedKey) {}
}

/// What an agent is made of. Whether the parts fit together is for its peers to judge.
#[derive(Debug)]
pub struct Config {
    /// The path of the socket to create.
    pub socket: PathBuf,
    /// What it shows to peers.
    pub credential: JobCredential,
    /// Its grants, which also name the one user whom it serves.
    pub grants: Arc<dyn GrantSource>,
    /// Its ledger.
    pub policy: Arc<dyn PolicySource>,
    /// The authority that peers must be enrolled with.
    pub root: Root,
    /// The time by which it judges certificates and grants.
    pub clock: Arc<dyn Clock>,
    /// Where its decisions go.
    pub audit: Arc<AuditFile>,
}

/// Why an agent could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The socket could not be created.
    #[error(
        "cannot create the agent's socket {path:?}: {source}; \
         name a new file in a writable folder, in at most 107 bytes"
    )]
    Bind {
        /// The socket's path.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// The system refused a thread, a descriptor or randomness.
    #[error("cannot start the agent: {0}; check the limits on open files and processes")]
    System(#[from] io::Error),
    /// The credential is unusable.
    #[error(transparent)]
    Trust(#[from] authkey_trust::Error),
}

/// A running agent. Dropping it hangs up on its clients, joins its threads and removes its socket.
#[derive(Debug)]
pub struct Agent {
    socket: Socket,
    _server: Server,
}

impl Agent {
    /// Starts to serve. Clients may connect as soon as this returns.
    pub fn start(config: Config) -> Result<Self, Error> {
        let Config { socket, credential, grants, policy, root, clock, audit } = config;
        let rights = Rights::new(grants, policy, clock);
        let service = Service::new(
            credential,
            rights,
            root.into(),
            audit.clone(),
            LatencyHistogram::default(),
        )?;
        let listener = UnixListener::bind(&socket)
            .map_err(|source| Error::Bind { path: socket.clone(), source })?;
        let socket = Socket(socket);
        Ok(Self { _server: Server::start(listener, Arc::new(OneJob { service, audit }))?, socket })
    }

    /// The path of its socket.
    pub fn socket(&self) -> &Path {
        &self.socket.0
    }
}

/// Removes a socket when dropped.
#[derive(Debug)]
struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

#[derive(Debug)]
struct OneJob {
    service: Service,
    audit: Arc<AuditFile>,
}

impl Host for OneJob {
    fn serves(&self, uid: u32) -> bool {
        self.service.serves(uid)
    }

    fn converse(&self, caller: Caller, stream: &UnixStream, signals: &Signals) -> io::Result<()> {
        let wake = || self.audit.deadline().into_iter().for_each(|_| signals.wake());
        let opening = frame::receive(stream)?;
        if opening == Request::Addresses {
            return frame::send(stream, &Response::Addresses(self.service.addresses()));
        }
        let outcome = client::converse(&self.service, &caller, stream, &opening, wake);
        self.service.forget(&caller);
        outcome
    }

    fn folding(&self) -> Option<&AuditFile> {
        Some(&self.audit)
    }
}
