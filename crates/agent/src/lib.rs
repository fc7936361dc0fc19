//! The agent: it keeps a job's secrets on one node, and proves and verifies for its processes.
//!
//! [`Agent`] serves [`authkey_proto::rpc`] from a credential, a source of grants, a trusted root
//! and a clock. [`embedded`] makes all of those from a state folder, for `authkey run`.

mod auditor;
mod client;
pub mod embedded;
mod handshakes;
mod server;
mod service;
mod sessions;

use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use authkey_io::{AuditLog, lock};
use authkey_trust::{Clock, Grant, JobCredential, Root};

use crate::server::Server;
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

/// What an agent is made of. Whether the parts fit together is for its peers to judge.
#[derive(Debug)]
pub struct Config {
    /// The path of the socket to create.
    pub socket: PathBuf,
    /// What it shows to peers.
    pub credential: JobCredential,
    /// Its grants, which also name the one user whom it serves.
    pub grants: Arc<dyn GrantSource>,
    /// The authority that peers must be enrolled with.
    pub root: Root,
    /// The time by which it judges certificates and grants.
    pub clock: Arc<dyn Clock>,
    /// Where its decisions go.
    pub audit: Arc<AuditLog>,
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
    server: Server,
}

impl Agent {
    /// Starts to serve. Clients may connect as soon as this returns.
    pub fn start(config: Config) -> Result<Self, Error> {
        let Config { socket, credential, grants, root, clock, audit } = config;
        let service = Service::new(credential, grants, root, clock, audit)?;
        Ok(Self { server: Server::start(socket, service)? })
    }

    /// The path of its socket.
    pub fn socket(&self) -> &Path {
        self.server.path()
    }
}
