//! Starts and stops a node's agent.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::{io, thread};

use authkey_audit::Event;
use authkey_authority_client::{Error, REQUEST_TIMEOUT, enrolment, lock_state, sync};
use authkey_cluster::config::Config;
use authkey_cluster::wire::JoinToken;
use authkey_io::Worker;
use authkey_io::file::FileError;
use authkey_io::file_lock::FileLock;
use authkey_telemetry::Exporter;
use tracing::error;

use super::cache::CachedState;
use super::node::Node;
use super::{control, credential_manager, ipsec, reporter};
use crate::server;

/// A running agent. It stops when dropped, and leaves its socket for its successor.
#[derive(Debug)]
pub struct NodeAgent {
    node: Arc<Node>,
    credential_manager: Worker,
    summaries: Worker,
    ipsec: Option<Worker>,
    server: Option<Worker>,
    _exporter: Option<Exporter>,
    _lock: FileLock,
}

impl NodeAgent {
    /// Starts to serve, even if the node is not enrolled or the authority is away.
    pub fn start(config: Config) -> Result<Self, Error> {
        let _lock = lock_state(&config)?;
        let node = Arc::new(Node::open(config)?);
        let exported = node.clone();
        let _exporter = node.client.export_metrics(move || control::metrics(&exported))?;
        let listener = bind(&node.client.config.agent.socket)?;
        node.client.audit_best_effort(node.client.record(Event::Start).detailed("agent"));
        let credential_manager = credential_manager::start(node.clone())?;
        let counted = node.clone();
        let summaries =
            Worker::spawn_with("authkey-summary", node.summaries.waker.clone(), move |context| {
                counted.summaries.run(context, |record| counted.client.audit_for_cluster(record));
            })?;
        let mut agent = Self {
            node: node.clone(),
            credential_manager,
            summaries,
            ipsec: node
                .client
                .config
                .ipsec
                .is_on()
                .then(|| ipsec::start(node.clone()))
                .transpose()?,
            server: None,
            _exporter,
            _lock,
        };
        // These threads are never joined, since they may be waiting for the authority. Once the agent
        // has stopped, they do nothing more.
        let reported = node.clone();
        thread::Builder::new()
            .name("authkey-report".into())
            .spawn(move || reporter::run(&reported))?;
        thread::Builder::new()
            .name("authkey-sync".into())
            .spawn(move || sync(&node.client, &*node))?;
        agent.server = Some(server::start(listener, agent.node.clone())?);
        Ok(agent)
    }
}

impl Drop for NodeAgent {
    fn drop(&mut self) {
        self.server = None;
        self.ipsec = None;
        self.node.update(|state| state.is_stopping = true);
        self.credential_manager.stop();
        if let Err(why) = self.node.cache_writer.flush(REQUEST_TIMEOUT) {
            error!("{why}");
        }
        self.summaries.stop();
        self.node.client.trail.flush();
        if let Some(trail) = &self.node.client.cluster_trail {
            trail.flush();
        }
    }
}

/// Enrols a node whose agent is not running, and gives its addresses.
pub fn enrol_alone(config: &Config, token: Option<JoinToken>) -> Result<Vec<IpAddr>, Error> {
    let _lock = lock_state(config)?;
    let cache = CachedState::load(config)?;
    enrolment::enrol(config, cache.roots(), credential_manager::host_addresses()?, token, |_| {})
}

/// The socket replaces its predecessor's in one step, so that a process never finds none.
fn bind(path: &Path) -> Result<UnixListener, Error> {
    if UnixStream::connect(path).is_ok() {
        return Err(Error::Running(path.into()));
    }
    if fs::symlink_metadata(path).is_ok_and(|file| !file.file_type().is_socket()) {
        return Err(FileError::new(path, "it is not a socket; remove it").into());
    }
    let draft = path.with_extension("new");
    let replace = || {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let _ = fs::remove_file(&draft);
        let listener = UnixListener::bind(&draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
        fs::rename(&draft, path).map(|()| listener)
    };
    Ok(replace().map_err(FileError::at::<io::Error>(path))?)
}
