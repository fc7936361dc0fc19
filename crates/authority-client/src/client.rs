//! What an agent and an enforcer have in common, as enrolled clients of the authority.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use authkey_audit::{AuditSink, AuditTrail, Event, Origin, Record, TrailSettings};
use authkey_cluster::SteadyClock;
use authkey_cluster::config::Config;
use authkey_cluster::wire::{
    MAX_NODE_REQUEST_LEN, NodeSnapshot, Receipt, Refusal, Request, Response,
};
use authkey_io::file::{self, Access, FileError};
use authkey_io::file_lock::{self, FileLock};
use authkey_io::host::{self, SystemClock};
use authkey_io::{frame, lock};
use authkey_proto::{Clock, Denial, DenyReason, NodeName};
use authkey_telemetry::{Exporter, Metrics};
use authkey_trust::Roots;
use authkey_trust::mtls::ClientCredential;
use tracing::{info, warn};

use crate::connection::{CallError, Connection, Connector, Instances};
use crate::error::Error;

/// A service's audit trail, its copy of the authority's clock, and whether it is online.
#[derive(Debug)]
pub struct Client {
    pub config: Config,
    /// The name that the service is enrolled under.
    pub name: NodeName,
    pub trail: AuditTrail,
    /// The records that go to the authority, which a job's own connections can't push out. Only an agent
    /// has this second trail.
    pub cluster_trail: Option<AuditTrail>,
    /// The authority's time, as this host counts it between answers.
    pub clock: Arc<SteadyClock>,
    /// What the log calls the service: "node" or "enforcer".
    role: &'static str,
    authority: Instances,
    origin: Origin,
    offline_reason: Mutex<Option<Refusal>>,
    has_heard_time: AtomicBool,
}

/// Takes the state folder, which one agent or enforcer has at a time.
pub fn lock_state(config: &Config) -> Result<FileLock, Error> {
    let state = &config.agent.state;
    file::create_folder(state, Access::PrivateOrRoot)?;
    file_lock::own_folder(state)?.ok_or_else(|| Error::Running(state.clone()))
}

impl Client {
    /// Opens the trail and the clock. The caller holds the [state folder](lock_state).
    pub fn open(config: Config, role: &'static str) -> Result<Self, Error> {
        let authority = config.cluster.authority.clone().ok_or(Error::NoAuthority)?;
        // A random first choice spreads the nodes over the instances.
        let authority = Instances::new(authority, usize::from_ne_bytes(host::random()?));
        let name = config.agent.node_name()?;
        let origin = Origin { job: None, uid: host::uid(), node: name.to_string() };
        let audit = &config.agent.audit;
        file::create_folder(audit, Access::PrivateOrRoot)?;
        let trail = AuditTrail::open(audit, origin.clone(), config.audit.settings())
            .map_err(FileError::at(audit))?;
        let clock =
            SteadyClock::open(Arc::new(SystemClock), config.agent.state.join("clock"), None).into();
        let starting =
            Refusal::new(DenyReason::NoAuthority, "the agent is starting; wait a moment");
        Ok(Self {
            config,
            name,
            trail,
            cluster_trail: None,
            clock,
            role,
            authority,
            origin,
            offline_reason: Some(starting).into(),
            has_heard_time: false.into(),
        })
    }

    pub fn cluster_trail_folder(&self) -> PathBuf {
        self.config.agent.audit.join("cluster")
    }

    pub fn with_cluster_trail(self) -> Result<Self, Error> {
        let (folder, own) = (self.cluster_trail_folder(), self.config.audit.settings());
        let settings = TrailSettings { file_size: own.file_size / 4, syslog: None, ..own };
        let trail = AuditTrail::open(&folder, self.origin.clone(), settings)
            .map_err(FileError::at(&folder))?;
        Ok(Self { cluster_trail: Some(trail), ..self })
    }

    pub fn connect(
        &self,
        roots: &Roots,
        credential: &ClientCredential,
        timeout: Duration,
    ) -> Result<Connection, CallError> {
        Connector::new(self.authority.clone(), roots, Some(credential))?.connect(timeout)
    }

    /// Makes a request that waits for a change, and sets the clock by the answer. It also gives how
    /// far the clock moved.
    ///
    /// If the authority's database has gone back, it first hands back what `last_received` gives.
    pub fn watch(
        &self,
        connection: &mut Connection,
        request: impl Fn() -> Request,
        last_received: impl FnOnce() -> Option<(Receipt, Option<Box<NodeSnapshot>>)>,
    ) -> Result<(Response, Duration), CallError> {
        let mut asked = self.clock.uptime();
        let mut response = connection.call(request());
        if let Some(recover) = recover_request(&response, last_received) {
            match connection.call(recover) {
                // The node was revoked or forgotten on purpose, so the first refusal stands.
                Err(CallError::Failed(_)) if response.is_err() => {}
                Err(error) => return Err(error),
                // Only a new connection is taken for the node's, now that it is enrolled again.
                Ok(_) if response.is_err() => {
                    let why = "it was restored from a backup, and has just recovered this node";
                    return Err(CallError::Unavailable(
                        self.authority.preferred().clone(),
                        why.into(),
                    ));
                }
                Ok(_) => {
                    asked = self.clock.uptime();
                    response = connection.call(request());
                }
            }
        }
        let response = response?;
        let (Response::NodeUpdate(_, time)
        | Response::FilterPolicy(.., time)
        | Response::Unchanged(time)) = response
        else {
            return Err(CallError::UnexpectedResponse);
        };
        let moved = self.clock.follow(time, asked);
        self.has_heard_time.store(true, Ordering::Relaxed);
        Ok((response, moved))
    }

    /// By how many milliseconds the authority's clock is ahead of this host's wall clock.
    pub fn skew(&self) -> Option<i64> {
        let skew = match self.clock.now().duration_since(SystemTime::now()) {
            Ok(ahead) => ahead.as_millis() as i64,
            Err(behind) => -(behind.duration().as_millis() as i64),
        };
        self.has_heard_time.load(Ordering::Relaxed).then_some(skew)
    }

    /// Why the service is not in touch with the authority, if it isn't.
    pub fn offline_reason(&self) -> Option<Refusal> {
        lock(&self.offline_reason).clone()
    }

    /// Gives whether the reason changed. A change is logged, and audited if it is a denial.
    pub fn set_offline_reason(&self, reason: Option<Refusal>) -> bool {
        if std::mem::replace(&mut *lock(&self.offline_reason), reason.clone()) == reason {
            return false;
        }
        let Some(why) = reason else {
            info!(
                "{} {} is connected to the authority at {}",
                self.role,
                self.name,
                self.authority.preferred()
            );
            return true;
        };
        warn!("{why}");
        if why.reason != DenyReason::NoAuthority {
            self.audit_denial(self.record(Event::Deny), &why);
        }
        true
    }

    pub fn record(&self, event: Event) -> Record {
        Record::new(SystemTime::now(), event, &self.origin)
    }

    /// After an error, whatever `record` would have permitted must not happen.
    pub fn audit(&self, record: Record) -> io::Result<()> {
        let copy = record.is_for_cluster().then(|| record.clone());
        let is_right = record.event == Event::Allow;
        let outcome = self.trail.write(record);
        if let Some(copy) = copy.filter(|_| outcome.is_ok() || !is_right) {
            self.audit_for_cluster(copy);
        }
        outcome
    }

    /// Records something in the cluster's trail alone. That trail accounts for what it can't write.
    pub fn audit_for_cluster(&self, record: Record) {
        if let Some(trail) = &self.cluster_trail {
            let _ = trail.write(record);
        }
    }

    /// Records something that holds even if it can't be written. The trail's health shows a
    /// failure.
    pub fn audit_best_effort(&self, record: Record) {
        let _ = self.audit(record);
    }

    pub fn audit_denial(&self, record: Record, refusal: &Refusal) {
        let detail = refusal.detail.clone().or(record.detail.clone());
        self.audit_best_effort(Record { detail, ..record.because(Denial::ours(refusal.reason)) });
    }

    pub fn metrics(&self) -> Metrics {
        let skew = self.skew().unwrap_or_default() as f64 / 1000.0;
        let is_online = self.offline_reason().is_none();
        Metrics::new(&self.trail)
            .flag("authority_up", "Whether the authority is answering", is_online)
            .seconds("clock_skew_seconds", "How far the authority's clock is ahead", skew)
    }

    /// Serves what `render` gives, if the configuration names an address for metrics.
    pub fn export_metrics(
        &self,
        render: impl Fn() -> String + Send + Sync + 'static,
    ) -> Result<Option<Exporter>, Error> {
        let Some(address) = self.config.agent.metrics else { return Ok(None) };
        Exporter::start(address, render).map(Some).map_err(|why| Error::Metrics(address, why))
    }
}

/// The request that hands back a receipt, if `response` may be that of a restored authority.
fn recover_request(
    response: &Result<Response, CallError>,
    last_received: impl FnOnce() -> Option<(Receipt, Option<Box<NodeSnapshot>>)>,
) -> Option<Request> {
    match response {
        Ok(Response::ReceiptWanted) => {
            let (receipt, snapshot) = last_received()?;
            let len = frame::encode(&(&receipt, &snapshot)).map_or(usize::MAX, |bytes| bytes.len());
            Some(Request::Recover(receipt, snapshot.filter(|_| len < MAX_NODE_REQUEST_LEN)))
        }
        Err(CallError::Refused(why)) if why.ends_enrolment() => {
            Some(Request::Recover(last_received()?.0, None))
        }
        _ => None,
    }
}
