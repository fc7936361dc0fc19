//! An agent that serves a single job.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
use std::{fs, io};

use authkey_audit::AuditFile;
use authkey_io::{Worker, WorkerContext, frame};
use authkey_proto::Clock;
use authkey_proto::rpc::{Request, Response};
use authkey_trust::{JobCredential, Root};

use crate::authorizer::Authorizer;
use crate::requests::RequestHandler;
use crate::server::{self, ClientHandler, ClientProcess};
use crate::service::JobService;
use crate::{Error, GrantSource, PolicySource};

/// The parts of an agent. It is the agent's peers that check whether they fit together.
#[derive(Debug)]
pub struct Config {
    pub socket: PathBuf,
    pub credential: JobCredential,
    /// The grants also name the one user whom the agent serves.
    pub grants: Arc<dyn GrantSource>,
    pub policy: Arc<dyn PolicySource>,
    /// The authority that peers must be enrolled with.
    pub root: Root,
    pub clock: Arc<dyn Clock>,
    pub audit: Arc<AuditFile>,
}

/// A running agent. Dropping it removes its socket, disconnects its clients and joins its threads.
#[derive(Debug)]
pub struct Agent {
    socket: SocketFile,
    _server: Worker,
}

impl Agent {
    /// Clients may connect as soon as this returns.
    pub fn start(config: Config) -> Result<Self, Error> {
        let Config { socket, credential, grants, policy, root, clock, audit } = config;
        let authorizer = Authorizer::new(grants, policy, clock);
        let service = JobService::new(credential, root.into(), authorizer, audit.clone())?;
        let listener =
            UnixListener::bind(&socket).map_err(|error| Error::Bind(socket.clone(), error))?;
        let socket = SocketFile(socket);
        Ok(Self { _server: server::start(listener, SingleJob { service, audit })?, socket })
    }

    pub fn socket(&self) -> &Path {
        &self.socket.0
    }
}

#[derive(Debug)]
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

struct SingleJob {
    service: JobService,
    audit: Arc<AuditFile>,
}

impl ClientHandler for SingleJob {
    fn has_job(&self, uid: u32) -> bool {
        self.service.authorizer.is_job_user(uid)
    }

    fn serve(&self, client: ClientProcess, server: &WorkerContext) -> io::Result<()> {
        let opening = frame::receive(&client.stream)?;
        if opening == Request::Addresses {
            let addresses = self.service.tls().credential().node().addresses().to_vec();
            return frame::send(&client.stream, &Response::Addresses(addresses));
        }
        let mut handler = RequestHandler::new(&self.service, &client);
        let outcome = handler.serve(&opening, || {
            if self.audit.deadline().is_some() {
                server.waker().wake();
            }
        });
        handler.on_disconnect();
        outcome
    }

    fn flush_due(&self) -> Option<Instant> {
        // A denial holds even if its count can't be written.
        let _ = self.audit.flush_due();
        self.audit.deadline()
    }
}

impl Drop for SingleJob {
    fn drop(&mut self) {
        let _ = self.audit.flush();
    }
}
