//! Starts and stops an enforcer.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::{process, thread};

use authkey_audit::Event;
use authkey_authority_client::{Client, Error as ClientError, lock_state, sync};
use authkey_cluster::config::Config;
use authkey_cluster::wire::Bindings;
use authkey_filter::{Backend, Filter};
use authkey_io::file_lock::FileLock;
use authkey_io::{Waker, Worker};
use authkey_telemetry::Exporter;

use crate::cache::CachedState;
use crate::reconciler::Reconciler;
use crate::shared::Shared;
use crate::sync::PolicySubscriber;
use crate::{Error, settings};

/// A running enforcer. It stops when dropped, and leaves its rules, whose paths end on time.
#[derive(Debug)]
pub struct Enforcer {
    shared: Arc<Shared>,
    reconciler: Worker,
    _exporter: Option<Exporter>,
    _lock: FileLock,
}

impl Enforcer {
    /// Guards the configured ports, even if it is not enrolled or the authority is away.
    pub fn start(config: Config) -> Result<Self, Error> {
        let backend = settings::backend(&config.enforcer)?;
        Self::start_with(config, backend)
    }

    pub fn start_with(config: Config, backend: Box<dyn Backend>) -> Result<Self, Error> {
        let state = match lock_state(&config) {
            Err(error @ ClientError::Running(_)) => return Err(error.into()),
            lock => lock.and_then(|lock| Ok((lock, CachedState::load(&config)?))),
        };
        // The ports are guarded before any other failure is returned.
        let no_bindings = Bindings::new();
        let bindings = state.as_ref().map_or(&no_bindings, |(_, cache)| &cache.bindings);
        let filter = Filter::start(backend, settings::layout(&config, bindings)?)?;
        let (lock, cache) = state?;
        Ok(Self::spawn(config, filter, cache, lock)?)
    }

    fn spawn(
        config: Config,
        filter: Filter,
        cache: CachedState,
        _lock: FileLock,
    ) -> Result<Self, ClientError> {
        let shared = Arc::new(Shared::new(Client::open(config, "enforcer")?));
        let exported = shared.clone();
        let _exporter = shared.client.export_metrics(move || exported.metrics())?;
        shared.client.audit_best_effort(shared.client.record(Event::Start).detailed("enforcer"));

        let (sender, messages) = mpsc::channel();
        let waker = Waker::new()?;
        let roots = cache.roots.clone();
        let reconciler = Reconciler::new(shared.clone(), filter, cache);
        let reconciler = Worker::spawn_with("authkey-filter", waker.clone(), move |context| {
            abort_on_panic(|| reconciler.run(&messages, context))
        })?;
        let enforcer = Self { shared: shared.clone(), reconciler, _exporter, _lock };
        // This thread is never joined, since it may be waiting for the authority. Once the enforcer
        // has stopped, it does nothing more.
        thread::Builder::new().name("authkey-sync".into()).spawn(move || {
            let subscriber = PolicySubscriber::new(&shared, roots, sender, waker);
            abort_on_panic(|| sync(&shared.client, subscriber))
        })?;
        Ok(enforcer)
    }

    pub(crate) fn report_config_fault(&self, why: String) {
        self.shared.status().config_fault = Some(why);
    }

    /// The metrics are in Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.shared.metrics()
    }
}

/// With one thread dead, an enforcer would silently miss revocations. It is better restarted.
fn abort_on_panic(work: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
        process::abort();
    }
}

impl Drop for Enforcer {
    fn drop(&mut self) {
        self.shared.status().is_stopping = true;
        self.reconciler.stop();
        self.shared.client.trail.flush();
    }
}
