//! The authority's decisions.
//!
//! A request enters at `dispatch`. `access` refuses a client that may not make it, and the module
//! for its subject does the rest. For example, `grants` signs or refuses each grant.

mod access;
mod audit_queries;
mod audit_uploads;
mod boot_states;
mod connection;
mod dispatch;
mod enforcers;
mod enrolment;
mod grants;
mod health;
mod identities;
mod job_revocations;
mod jobs;
mod named_jobs;
mod nodes;
mod quota;
mod receipts;
mod recovery;
mod recovery_progress;
mod rotation;
mod shared_keys;
mod slurm_jobs;
mod status;
mod sweep;
mod tokens;
mod user_jobs;

use std::ops::{Deref, DerefMut};
use std::process;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use authkey_audit::{AuditSink, AuditTrail, Event, Origin, Record};
use authkey_cluster::SteadyClock;
use authkey_cluster::config::Config;
use authkey_cluster::wire::Refusal;
use authkey_io::file::{self, Access, FileError};
use authkey_io::file_lock::FileLock;
use authkey_io::{Waker, host, lock};
use authkey_proto::{Clock, DenyReason};
use authkey_telemetry::LatencyHistogram;
use authkey_trust::enrol::EkPolicy;
use tokio_rustls::rustls::ServerConfig;
use tracing::error;

pub use self::connection::Connection;
pub use self::dispatch::Reply;
use self::recovery_progress::Progress;
pub use self::sweep::Sweeper;
use crate::cluster_audit::ClusterAudit;
use crate::error::{Error, Result};
use crate::model::{Change, Revocation};
use crate::state::{Availability, State};
use crate::store::CLOCK_FILE;
use crate::{manufacturers, setup};

/// After `EX_SOFTWARE`, systemd starts the service again.
const EXIT_INTERNAL_ERROR: i32 = 70;

pub struct Api {
    pub config: Config,
    pub clock: Arc<SteadyClock>,
    pub availability: Arc<Availability>,
    state: Mutex<State>,
    tls_config: Arc<Mutex<Arc<ServerConfig>>>,
    recovery: Mutex<Progress>,
    manufacturers: EkPolicy,
    key_change_rates: Mutex<quota::ChangeRates>,
    trail: AuditTrail,
    cluster_audit: ClusterAudit,
    origin: Origin,
    grants_signed: AtomicU64,
    request_latency: LatencyHistogram,
    _folder_lock: FileLock,
}

/// The state, under its lock. Dropping it also lets other instances write again.
pub struct Locked<'a>(MutexGuard<'a, State>);

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.store.unlock();
    }
}

impl Api {
    /// `waker` is woken when another instance has made a change.
    pub fn open(config: Config, host_clock: Arc<dyn Clock>, waker: Waker) -> Result<Self> {
        let (folder, audit_folder) = (&config.authority.state, &config.authority.audit);
        let _folder_lock = setup::lock_folder(&config)?;
        file::create_folder(audit_folder, Access::PrivateOrRoot)?;
        let store = setup::open_or_create(&config, &*host_clock, waker)?;
        let origin = Origin { job: None, uid: host::uid(), node: host::node_name() };
        let trail = AuditTrail::open(audit_folder, origin.clone(), config.audit.settings());
        let clock = Arc::new(SteadyClock::open(host_clock, folder.join(CLOCK_FILE), None));
        let last_known = setup::last_revision(&config);
        let state = State::load(store, &config, clock.clone(), last_known.unwrap_or_default())?;
        let api = Self {
            cluster_audit: ClusterAudit::new(&config, &state, clock.wall()),
            trail: trail.map_err(FileError::at(audit_folder))?,
            manufacturers: manufacturers::load(&config.authority.manufacturers)?,
            key_change_rates: Mutex::default(),
            availability: state.availability.clone(),
            tls_config: state.tls_config.clone(),
            recovery: Progress::new(last_known).into(),
            state: state.into(),
            grants_signed: AtomicU64::default(),
            request_latency: LatencyHistogram::default(),
            config,
            clock,
            origin,
            _folder_lock,
        };
        api.audit_best_effort(api.record(Event::Start).detailed("authority"));
        api.recover_own_knowledge()?;
        api.provide_local_admin()?;
        Ok(api)
    }

    pub fn tls_config(&self) -> Arc<ServerConfig> {
        lock(&self.tls_config).clone()
    }

    /// A panic under this lock may have come between a commit and the update of memory, so that a
    /// revoked right would still be granted. Only a restart, which reads the store again, mends that.
    fn state(&self) -> Locked<'_> {
        Locked(self.state.lock().unwrap_or_else(|_| {
            error!(
                "the authority stops, since an internal error may have left its state incomplete; \
                 start it again, and report the error above"
            );
            process::exit(EXIT_INTERNAL_ERROR)
        }))
    }

    /// The state with every instance's changes, which no other can add to until the next commit.
    fn state_for_change(&self) -> Result<Locked<'_>> {
        let mut state = self.state();
        // Requests that have queued behind an outage must not each wait for the database in turn.
        self.availability.check().map_err(Error::Unavailable)?;
        state.begin()?;
        Ok(state)
    }

    fn grace(&self) -> Duration {
        self.config.authority.grace.0
    }

    fn lease(&self) -> Duration {
        self.config.authority.lease.0
    }

    fn record(&self, event: Event) -> Record {
        Record::new(self.clock.wall(), event, &self.origin)
    }

    /// Audits a change that gives a right, which must not happen unless it is on record.
    fn audit_or_refuse(&self, record: Record) -> Result<(), Refusal> {
        self.trail.write(record).map_err(|error| {
            let why = format!("the authority can't write its audit trail ({error}); make room");
            Refusal::new(DenyReason::AuditFailed, why)
        })
    }

    /// Takes rights away, even if neither the changes nor their `records` can be written.
    fn revoke(
        &self,
        state: &mut State,
        changes: Vec<Change>,
        records: impl IntoIterator<Item = Record>,
    ) -> Result<()> {
        state.commit_revocation(changes)?;
        for record in records {
            self.audit_best_effort(record);
        }
        state.check_stored()
    }

    /// The same for one revocation of an administrator's, which goes in the nodes' receipts too.
    fn revoke_and_remember(
        &self,
        state: &mut State,
        revocation: Revocation,
        record: Record,
    ) -> Result<()> {
        let mut changes = state.records.revocation_changes(&revocation, self.clock.now());
        changes.extend(state.remember([revocation]));
        self.revoke(state, changes, [record])
    }

    /// Audits something that must take effect even if the disk is full, such as a revocation.
    fn audit_best_effort(&self, record: Record) {
        let _ = self.trail.write(record);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::Command;
    use std::{env, thread};

    use super::*;

    const FOLDER: &str = "AUTHKEY_TEST_FOLDER";

    fn panic_under_the_lock(folder: &Path) {
        let mut config = Config::default();
        config.authority.state = folder.join("state");
        config.authority.audit = folder.join("audit");
        config.authority.manufacturers = folder.join("none");
        config.cluster.root = folder.join("none");
        let api = Api::open(config, Arc::new(host::SystemClock), Waker::new().unwrap()).unwrap();
        api.overview();
        println!("served before");
        let poison = || {
            let _state = api.state();
            panic!("between a commit and the update of memory");
        };
        thread::scope(|scope| scope.spawn(poison).join().unwrap_err());
        api.overview();
        println!("served after");
    }

    #[test]
    fn nothing_is_served_after_a_panic_under_the_lock() {
        if let Some(folder) = env::var_os(FOLDER) {
            return panic_under_the_lock(folder.as_ref());
        }
        let folder = tempfile::tempdir().unwrap();
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--nocapture", "--exact", thread::current().name().unwrap()]);
        let output = again.env(FOLDER, folder.path()).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(
            printed.contains("served before") && !printed.contains("served after"),
            "{printed}"
        );
        assert_eq!(output.status.code(), Some(EXIT_INTERNAL_ERROR));
    }
}
