//! The thread that owns the filter. A new policy comes first, then maintenance, then renewals.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use authkey_audit::Event;
use authkey_authority_client::{Client, StaleCache};
use authkey_cluster::wire::Bindings;
use authkey_filter::{Error, Filter, MAX_PATHS};
use authkey_io::WorkerContext;
use authkey_net::Interface;
use tracing::{error, info};

use crate::cache::CachedState;
use crate::clock_offset::{AuthorityTime, ClockOffset};
use crate::drop_audit::{DropAudit, MAX_RECORD_BACKOFF};
use crate::path_sync::PathSync;
use crate::policy::ResolvedPolicy;
use crate::settings;
use crate::shared::Shared;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) enum Message {
    /// The authority has answered, with a new policy or none. The sender is dropped once the
    /// reconciler has acted on that.
    Answer(Option<ResolvedPolicy>, AuthorityTime, Sender<()>),
    /// The authority no longer honours the enrolment, so the enforcer would miss any revocation.
    EnrolmentEnded,
}

enum Target {
    /// Until the first policy comes, the paths of an earlier process go on until they end.
    Inherited,
    Policy(Box<ResolvedPolicy>),
    AllClosed,
}

pub(crate) struct Reconciler {
    shared: Arc<Shared>,
    paths: PathSync,
    target: Target,
    authority_time: AuthorityTime,
    offset: ClockOffset,
    drops: DropAudit,
    cache: CachedState,
    is_cache_dirty: bool,
    stale_cache: Option<StaleCache>,
    /// Why the kernel may not hold the policy. Only maintenance that succeeds clears it.
    failure: Option<Error>,
}

impl Reconciler {
    pub(crate) fn new(shared: Arc<Shared>, filter: Filter, cache: CachedState) -> Self {
        Self {
            authority_time: AuthorityTime::read(&shared.client.clock),
            shared,
            paths: PathSync::new(filter),
            target: Target::Inherited,
            offset: ClockOffset::default(),
            drops: DropAudit::default(),
            cache,
            is_cache_dirty: false,
            stale_cache: None,
            failure: None,
        }
    }

    pub(crate) fn run(mut self, messages: &Receiver<Message>, context: &WorkerContext) {
        let mut next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
        loop {
            self.publish_status();
            // A revocation that has arrived is still applied, since the rules outlast the process.
            let is_stopping = context.is_stopping();
            match messages.try_recv() {
                Ok(Message::Answer(policy, time, _done)) => {
                    self.authority_time = time;
                    match policy {
                        Some(policy) => self.apply(policy),
                        None => self.enforce(),
                    }
                    self.publish_status();
                }
                Ok(Message::EnrolmentEnded) => {
                    self.target = Target::AllClosed;
                    self.enforce();
                }
                Err(_) if is_stopping => break,
                Err(_) if self.failure.is_none() && self.paths.has_renewals(SystemTime::now()) => {
                    self.failure = self.paths.renew(SystemTime::now()).err();
                }
                Err(_) => {
                    context.wait_until(&[], Some(next_maintenance));
                }
            }
            if next_maintenance <= Instant::now() {
                self.maintain();
                next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
            }
        }
        self.count_drops();
        self.audit_drops(Instant::now() + MAX_RECORD_BACKOFF);
    }

    fn apply(&mut self, policy: ResolvedPolicy) {
        let started = Instant::now();
        let bindings = policy.bindings();
        if bindings != self.cache.bindings || policy.policy.roots != self.cache.roots {
            self.rebind(&bindings);
            self.cache.bindings = bindings;
            self.cache.roots = policy.policy.roots.clone();
            self.is_cache_dirty = true;
            self.store_cache();
        }
        self.target = Target::Policy(policy.into());
        self.enforce();
        self.shared.apply_latency.observe(started.elapsed());
    }

    /// Bindings are stored only once the kernel has them. Otherwise a restart could give a port's
    /// new host the paths of its old one.
    fn store_cache(&mut self) {
        if self.is_cache_dirty && self.failure.is_none() {
            self.stale_cache =
                CachedState::file(&self.shared.client.config).store(&self.cache).err();
            self.is_cache_dirty = self.stale_cache.is_some();
        }
    }

    fn rebind(&mut self, new: &Bindings) {
        // The same settings gave a layout at the start, so this does not fail.
        let Ok(layout) = settings::layout(&self.shared.client.config, new) else { return };
        // A new layout resets the counters, so they are read first.
        self.count_drops();
        let has_new_host = |port: &Interface| {
            self.cache.bindings.get(port).map(|old| &old.host) != new.get(port).map(|new| &new.host)
        };
        let outcome = self.paths.change_layout(&self.shared.client, layout, has_new_host);
        self.note_failure(outcome);
    }

    fn enforce(&mut self) {
        let client = &self.shared.client;
        let outcome = match &self.target {
            Target::Inherited => Ok(()),
            Target::Policy(policy) => {
                let now = SystemTime::now();
                self.offset.update(self.authority_time.now(&client.clock), now);
                self.paths.enforce(client, |port| policy.access(port, self.offset, now))
            }
            Target::AllClosed => self.paths.enforce(client, |_| None),
        };
        self.note_failure(outcome);
    }

    fn maintain(&mut self) {
        self.failure = self.paths.filter.maintain().err();
        if self.failure.is_none() {
            self.store_cache();
            self.enforce();
            self.count_drops();
        }
        self.audit_drops(Instant::now());
    }

    fn count_drops(&mut self) {
        let drops = match self.paths.filter.drops() {
            Ok(drops) => drops,
            Err(error) => return self.note_failure(Err(error)),
        };
        let mut status = self.shared.status();
        for (kind, packets) in &drops.counts {
            let total = status.dropped.entry(kind.clone()).or_default();
            *total = total.saturating_add(*packets);
        }
        self.drops.add(drops, Instant::now());
    }

    fn audit_drops(&mut self, due_by: Instant) {
        let client = &self.shared.client;
        for record in self.drops.take_due(due_by, &client.record(Event::Drop)) {
            client.audit_best_effort(record);
        }
    }

    fn note_failure(&mut self, outcome: Result<(), Error>) {
        if let Err(error) = outcome {
            self.failure = Some(error);
        }
    }

    fn publish_status(&self) {
        let worst = self.worst_error();
        let mut status = self.shared.status();
        let last_error = worst.or(status.config_fault.clone());
        status.paths = self.paths.filter.paths().len();
        if status.last_error != last_error {
            match &last_error {
                Some(why) => error!("{why}"),
                None => info!("the whole policy is in force again"),
            }
            status.last_error = last_error;
        }
    }

    fn worst_error(&self) -> Option<String> {
        let Client { config, name, trail, .. } = &self.shared.client;
        let is_unguarded = |port: &&Interface| !config.enforcer.ports.contains(port);
        if let Some(error) = self.failure.as_ref().or(self.paths.filter.last_error().as_ref()) {
            Some(error.to_string())
        } else if let Some(port) = self.cache.bindings.keys().find(is_unguarded) {
            Some(format!(
                "{port} is bound but not guarded; add it to `ports` under [enforcer] on {name}, \
                 or unbind it"
            ))
        } else if let Some(why) = trail.health().failing {
            Some(format!(
                "no path opens while the audit trail can't be written ({why}); make room for it"
            ))
        } else if self.paths.is_full() {
            Some(format!(
                "its ports need more than {MAX_PATHS} paths; share them among more enforcers"
            ))
        } else {
            self.stale_cache.as_ref().map(StaleCache::to_string)
        }
    }
}
