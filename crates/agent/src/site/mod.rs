//! The agent of a cluster's node, which serves every job on it.
//!
//! The *sync* thread waits for the authority's news. The *keeper* owns the TPM, and gets what each job
//! needs. The *reception* finds a calling process's job, and hands it to that job's service, which
//! is the same as the embedded agent's.

mod cache_writer;
mod control;
mod job;
mod keeper;
mod memory;
mod node;
mod reception;
mod sync;

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use authkey_audit::Event;
use authkey_authority_client::{Error, REQUEST_TIMEOUT, enrolment, lock_state};
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::JoinToken;
use authkey_io::file::FileError;
use authkey_io::file_lock::FileLock;
use authkey_io::{Worker, WorkerContext};
use authkey_telemetry::Exporter;

use self::keeper::Keeper;
use self::memory::Memory;
use self::node::Node;
use crate::server::Server;

/// A running agent. It stops when dropped, and leaves its socket for its successor.
#[derive(Debug)]
pub struct NodeAgent {
    node: Arc<Node>,
    keeper: Option<Worker>,
    server: Option<Server>,
    _exporter: Option<Exporter>,
    _lock: FileLock,
}

impl NodeAgent {
    /// Starts to serve, whether or not the node is enrolled and the authority is there.
    pub fn start(config: Config) -> Result<Self, Error> {
        let _lock = lock_state(&config)?;
        let node = Arc::new(Node::open(config)?);
        let exported = node.clone();
        let _exporter = node.client.export_metrics(move || exported.metrics())?;
        let listener = bind(&node.client.config.agent.socket)?;
        node.client.audit_best_effort(node.client.record(Event::Start).detailed("agent"));
        let mut agent = Self { node: node.clone(), keeper: None, server: None, _exporter, _lock };
        let (keeping, listening) = (node.clone(), node.clone());
        let keep = |context: &WorkerContext| Keeper::new(keeping).run(context);
        agent.keeper = Some(Worker::spawn_with("authkey-keeper", node.keeper_waker.clone(), keep)?);
        // It is not joined: it may be waiting for the authority, and then does nothing more.
        thread::Builder::new().name("authkey-sync".into()).spawn(|| sync::run(listening))?;
        agent.server = Some(Server::start(listener, Arc::new(reception::Reception(node)))?);
        Ok(agent)
    }
}

impl Drop for NodeAgent {
    fn drop(&mut self) {
        self.server = None;
        self.node.change(|state| state.stopping = true);
        self.keeper = None;
        self.node.cache_writer.flush(REQUEST_TIMEOUT);
        self.node.client.trail.flush();
    }
}

/// Enrols a node whose agent is not running, and gives its addresses.
pub fn enrol_alone(config: &Config, token: Option<JoinToken>) -> Result<Vec<IpAddr>, Error> {
    let _lock = lock_state(config)?;
    let memory = Memory::load(&config.agent.state, pem::read_roots(&config.cluster.root)?);
    enrolment::enrol(config, memory.roots(), keeper::host_addresses()?, token, |_| {})
}

/// The socket replaces its predecessor's in one step, so that a caller never finds none.
fn bind(path: &Path) -> Result<UnixListener, Error> {
    if UnixStream::connect(path).is_ok() {
        return Err(Error::Running(path.into()));
    }
    if fs::symlink_metadata(path).is_ok_and(|it| !it.file_type().is_socket()) {
        return Err(FileError::new(path, "it is not a socket; remove it").into());
    }
    let draft = path.with_extension("new");
    let open = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        let _ = fs::remove_file(&draft);
        let listener = UnixListener::bind(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
        fs::rename(&draft, path).map(|()| listener)
    };
    Ok(open().map_err(FileError::at::<io::Error>(path))?)
}
