//! The enforcer, as `docs/enforcer.md` describes it.
//!
//! ```text
//! authority --orders--> sync --policy--> keeper --> guard --paths--> filter --> kernel
//! ```
//!
//! The *sync* thread owns the link and the *keeper* owns the filter, so that neither an absent
//! authority nor a slow kernel holds up the other. Nothing is taken from a guarded host.

mod chores;
mod drops;
mod guard;
mod keeper;
mod lag;
mod memory;
mod policy;
mod post;
mod settings;
mod station;
mod sync;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::{process, thread};

use authkey_audit::Event;
use authkey_authority_client::{Client, Error as ClientError, ServiceKind, lock_state};
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::Bindings;
use authkey_filter::{Backend, Filter};
use authkey_io::file_lock::FileLock;
use authkey_io::{Waker, Worker};
use authkey_telemetry::Exporter;

pub use self::chores::{dry_run, enrol, expire, heads, remove};
use self::keeper::{Inbox, Keeper};
use self::memory::Memory;
use self::station::Station;
use self::sync::EnforcerSubscriber;

/// Why the enforcer could not start, or a chore not be done.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The `[enforcer]` table can't be used as it is.
    #[error("under [enforcer]: {0}")]
    Settings(String),
    /// The kernel, or the NIC, did not take the rules.
    #[error(transparent)]
    Filter(#[from] authkey_filter::Error),
    /// What it shares with a node's agent failed: its files, its TPM or its enrolment.
    #[error(transparent)]
    Client(#[from] ClientError),
}

/// A running enforcer. It stops when dropped, and leaves its rules, whose paths end on time.
#[derive(Debug)]
pub struct Enforcer {
    station: Arc<Station>,
    keeper: Worker,
    _exporter: Option<Exporter>,
    _lock: FileLock,
}

impl Enforcer {
    /// Guards the configured ports, whether or not it is enrolled and the authority is there.
    pub fn start(config: Config) -> Result<Self, Error> {
        let backend = settings::backend(&config.enforcer)?;
        Self::start_with(config, backend)
    }

    /// The same, with a back end of the caller's.
    pub fn start_with(config: Config, backend: Box<dyn Backend>) -> Result<Self, Error> {
        let state = match lock_state(&config) {
            Err(rival @ ClientError::Running(_)) => return Err(rival.into()),
            lock => lock.and_then(|lock| {
                let anchors = pem::read_roots(&config.cluster.root)?;
                Ok((lock, Memory::load(&config.agent.state, anchors)))
            }),
        };
        // The ports are guarded before anything else may fail.
        let unknown = Bindings::new();
        let bindings = state.as_ref().map_or(&unknown, |(_, memory)| &memory.bindings);
        let filter = Filter::start(backend, settings::layout(&config.enforcer, bindings)?)?;
        let (lock, memory) = state?;
        Ok(Self::serve(
            Station::new(Client::open(config, ServiceKind::Enforcer)?).into(),
            filter,
            memory,
            lock,
        )?)
    }

    fn serve(
        station: Arc<Station>,
        filter: Filter,
        memory: Memory,
        _lock: FileLock,
    ) -> Result<Self, ClientError> {
        let exported = station.clone();
        let _exporter = station.client.export_metrics(move || exported.metrics())?;
        station.client.audit_best_effort(station.client.record(Event::Start).detailed("enforcer"));

        let (sender, messages) = mpsc::channel();
        let waker = Waker::new()?;
        let inbox = Inbox { sender, waker: waker.clone() };
        let subscriber = EnforcerSubscriber::new(station.clone(), memory.roots.clone(), inbox);
        let keeper = Keeper::new(station.clone(), filter, memory);
        let keeper = Worker::spawn_with("authkey-keeper", waker, move |context| {
            abort_on_panic(|| keeper.run(&messages, context))
        })?;
        let enforcer = Self { station, keeper, _exporter, _lock };
        // It is not joined: it may be waiting for the authority, and then does nothing more.
        thread::Builder::new()
            .name("authkey-sync".into())
            .spawn(|| abort_on_panic(|| subscriber.run()))?;
        Ok(enforcer)
    }

    /// Its metrics, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.station.metrics()
    }
}

/// A panic ends the process, to be started again. Half an enforcer would miss revocations unseen.
fn abort_on_panic(work: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
        process::abort();
    }
}

impl Drop for Enforcer {
    fn drop(&mut self) {
        self.station.state().stopping = true;
        self.keeper.stop();
        self.station.client.trail.flush();
    }
}
